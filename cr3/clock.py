"""Where a step's time goes."""

import contextlib
import time
from collections.abc import Iterator

import torch

SECONDS: dict[str, float] = {}  # since the last take(), by the name that they are logged under


@contextlib.contextmanager
def timed(name: str) -> Iterator[None]:
    """Count a block's or a function's seconds, those that a GPU still needs for it included."""
    started = time.perf_counter()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    SECONDS[name] = SECONDS.get(name, 0.0) + time.perf_counter() - started


def take() -> dict[str, float]:
    seconds = dict(SECONDS)
    SECONDS.clear()
    return seconds
