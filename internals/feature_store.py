"""A frozen tower's outputs on disk, shared by every run and evaluation: set CR3_FEATURE_CACHE to a folder.

A file's name is a digest of all that its features depend on, so none goes stale, and none is ever deleted.
"""

import hashlib
import os
import uuid
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from torch import Tensor

from internals.folders import PARTIAL, flush

if TYPE_CHECKING:
    from internals.prompts import Picture
    from policy import Policy

VARIABLE = "CR3_FEATURE_CACHE"

TOWER_DIGESTS: "weakref.WeakKeyDictionary[Policy, str]" = weakref.WeakKeyDictionary()


def load(policy: "Policy", picture: "Picture") -> Tensor | None:
    file = file_of(policy, picture)
    if file is None or not file.exists():
        return None
    try:
        features = safetensors.torch.load(file.read_bytes())["features"]
    except (safetensors.SafetensorError, KeyError) as error:
        raise OSError(f"{file} is damaged: delete it, and it is computed again ({error})") from error
    return features.to(policy.device)


def save(policy: "Policy", picture: "Picture", features: Tensor) -> None:
    file = file_of(policy, picture)
    if file is None:
        return
    partial = file.with_name(f"{PARTIAL}{uuid.uuid4().hex}")  # several processes may save one picture at once
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(safetensors.torch.save({"features": features.cpu().contiguous()}))
        flush(partial)
        partial.replace(file)
    except OSError as error:
        raise OSError(f"cannot keep features in {file.parent}: set {VARIABLE} to another folder ({error})") from error


def file_of(policy: "Policy", picture: "Picture") -> Path | None:
    folder = os.environ.get(VARIABLE)
    if not folder:
        return None
    if policy not in TOWER_DIGESTS:
        TOWER_DIGESTS[policy] = tower_digest(policy)
    name = digest(picture.inputs.values())
    return Path(folder).expanduser() / TOWER_DIGESTS[policy] / f"{name}.safetensors"


def tower_digest(policy: "Policy") -> str:
    """A model and its export have one digest if they have one tower."""
    vision = policy.vision_parameters()
    parameters = [parameter for parameter in policy.parameters() if parameter in vision]
    return f"{policy.model.config.model_type}-{policy.device.type}-{digest(parameters)}"


def digest(tensors: Iterable[Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        hashed.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:32]
