"""Where a step's time goes."""

import contextlib
import time
from collections.abc import Iterator

import torch

Timings = dict[str, float]  # seconds, by the name that they are logged under


@contextlib.contextmanager
def timed(timings: Timings | None, name: str) -> Iterator[None]:
    """Add the block's seconds to timings[name], those that a GPU still needs for it included."""
    started = time.perf_counter()
    yield
    if timings is not None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        timings[name] = timings.get(name, 0.0) + time.perf_counter() - started
