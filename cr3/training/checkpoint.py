"""Saving. A checkpoint gets its real name only once it is whole, so a crash leaves the last one good.

DIR/checkpoints/step-N/ holds the trained parameters and Adam's state (torch.distributed.checkpoint) and progress.json.
Frozen parameters come from --model again; so does the KL reference, unless a warm-up has changed it.
"""

import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.futures import Future

from cr3 import folders, fsdp
from cr3.errors import UserError, first_line
from cr3.folders import digest_of
from cr3.model.checkpoint_files import SUMMED, first_failure
from cr3.publishing import publish
from cr3.training import disk
from cr3.training.pruning import ADAM

PIECE_BYTES = 1_000_000_000  # of tensors in one file, unless a single one is larger


def save(folder: Path, state: dict[str, Tensor], progress: dict[str, Any]) -> None:
    """Write folder/step-N."""
    target = folder / f"step-{progress['step']}"
    partial = folders.partial_path(folder / "step")

    def finish() -> None:
        write_progress(partial, progress)
        publish(partial, target, "checkpoint")

    fsdp.on_first_rank(lambda: folders.discard(partial))
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it warns when run as one process
            dcp.save(state, storage_writer=Writer(partial))
        fsdp.on_first_rank(finish)
    except (dcp.CheckpointException, OSError, UserError) as error:
        folders.discard(partial)
        cause = first_failure(error)
        raise UserError(
            f"could not write {target} ({first_line(cause)}). Earlier checkpoints are intact: "
            f"{disk.mend(cause)}, then add --resume"
        ) from None


class Writer(dcp.FileSystemWriter):
    """torch's writer holds a host copy of every tensor of a file until that file is closed, so this writes many."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, per_thread_copy_ahead=0)  # copying ahead pins memory, which is never given back

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[Any]]:
        results = []
        weights = [item for item in plan.items if "/" not in item.index.fqn]  # as Learner.state() names them
        others = [item for item in plan.items if "/" in item.index.fqn]
        files = [("", *each) for each in enumerate(pieces(weights))]
        files += [(ADAM, *each) for each in enumerate(pieces(others))]  # apart, so that they can be dropped
        for kind, number, items in files:
            names = replace(plan.storage_data, prefix=f"{kind}{plan.storage_data.prefix}{number or ''}")
            try:
                results += super().write_data(replace(plan, items=items, storage_data=names), planner).wait()
            except RuntimeError as error:  # only the outermost error reaches the other ranks
                raise root_cause(error) from None
        done: Future[list[Any]] = Future()
        done.set_result(results)
        return done


def pieces(items: Sequence[Any]) -> Iterator[list[Any]]:
    piece: list[Any] = []
    filled = 0
    for item in items:
        tensor = item.tensor_data
        size = tensor.chunk.sizes.numel() * tensor.properties.dtype.itemsize  # of this rank's shard
        if piece and filled + size > PIECE_BYTES:
            yield piece
            piece = []
            filled = 0
        piece.append(item)
        filled += size
    if piece:
        yield piece


def root_cause(error: BaseException) -> BaseException:
    """The system's error behind a library's, if there is one. torch.save calls a full disk an "unexpected pos"."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__context__
    return cause or error


def write_progress(folder: Path, progress: dict[str, Any]) -> None:
    (folder / "progress.json").write_text(json.dumps(progress))
    checksums = {name: digest_of(folder / name) for name in SUMMED}
    (folder / "checksums.json").write_text(json.dumps(checksums))
