"""Keeping the filter's image encoder busy: threads decode the next batch while it works on this one."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from cr3.data.images import load_image
from cr3.errors import UserError
from tasks import Triplet

if TYPE_CHECKING:
    from torch import Tensor

MAX_THREADS = 8

Similarities = Callable[[list["Tensor"]], list[float]]  # a score for each pair of images


def score_in_batches(
    similarities: Similarities, processor: Any, triplets: Sequence[Triplet], batch_size: int
) -> Iterator[float | str]:
    """Each triplet's score, or why it has none."""
    decode = partial(decode_pair, processor)
    threads = min(MAX_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        ahead = pool.map(decode, triplets[:batch_size])
        for start in range(0, len(triplets), batch_size):
            batch = list(ahead)
            end = start + batch_size
            ahead = pool.map(decode, triplets[end : end + batch_size])
            yield from score_batch(similarities, batch)


def decode_pair(processor: Any, triplet: Triplet) -> "Tensor | str":
    """Both images as pixels [2, 3, H, W], or why they cannot be used."""
    try:
        image = load_image(triplet.image)
        neg_image = load_image(triplet.neg_image)
        if image.size == neg_image.size and image.tobytes() == neg_image.tobytes():
            raise UserError("the two images are equal")
        inputs = processor(images=[image, neg_image], return_tensors="pt")
        return inputs["pixel_values"]
    except Exception as error:  # each of Pillow's decoders has its own errors
        return f"{triplet.source}: {error}"


def score_batch(similarities: Similarities, batch: Sequence["Tensor | str"]) -> Iterator[float | str]:
    """A pair that was not decoded keeps its place, with its error instead of a score."""
    decoded = [pair for pair in batch if not isinstance(pair, str)]
    scores = similarities(decoded) if decoded else []
    for pair in batch:
        if isinstance(pair, str):
            yield pair
        else:
            yield scores.pop(0)
