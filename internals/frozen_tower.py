"""A frozen tower's outputs, of which the most recently used are kept."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from internals import feature_store, kernels
from internals.prompts import Picture

if TYPE_CHECKING:
    from policy import Policy


@torch.no_grad()
def cached_features(policy: "Policy", pictures: Sequence[Picture], most_bytes: int) -> list[Tensor]:
    """One [image tokens, D] for each of these distinct pictures."""
    kept = policy.features
    for picture in pictures:
        if picture.digest not in kept and (stored := feature_store.load(policy, picture)) is not None:
            kept[picture.digest] = stored
    missing = [picture for picture in pictures if picture.digest not in kept]
    for batch in tower_batches(missing, policy.device):
        for picture, features in zip(batch, policy.tower(batch), strict=True):
            kept[picture.digest] = features.clone()  # a view would keep its whole batch alive
            feature_store.save(policy, picture, features)
    found = []
    for picture in pictures:
        kept.move_to_end(picture.digest)
        found.append(kept[picture.digest])

    size = sum(features.nbytes for features in kept.values())
    while size > most_bytes and len(kept) > 1:
        _, oldest = kept.popitem(last=False)
        size -= oldest.nbytes
    return found


def tower_batches(pictures: list[Picture], device: torch.device) -> list[list[Picture]]:
    """A CPU gains nothing from a batch, and without one no rounding depends on what the cache held."""
    if pictures and kernels.for_gpu(device):
        return [pictures]
    return [[picture] for picture in pictures]
