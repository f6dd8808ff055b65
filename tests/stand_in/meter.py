"""What the stand-in has done and holds."""

import contextlib
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(eq=False)
class Usage:
    launches: Counter = field(default_factory=Counter)  # by kernel; a graph's replay is one, and a view is none
    waits: Counter = field(default_factory=Counter)  # by "file:line cause"
    live: int = 0  # bytes of tensors, those from before the measurement included
    peak: int = 0


TOTAL = Usage()
running = [TOTAL]


@contextlib.contextmanager
def measure():
    """Yields a Usage that counts what happens inside. Measurements may be nested."""
    usage = Usage(live=TOTAL.live, peak=TOTAL.live)
    running.append(usage)
    try:
        yield usage
    finally:
        running.remove(usage)


def launch(name):
    for usage in running:
        usage.launches[name] += 1


def wait(cause):
    place = f"{caller()} {cause}"
    for usage in running:
        usage.waits[place] += 1


def allocate(size):
    """A negative size frees."""
    for usage in running:
        usage.live += size
        usage.peak = max(usage.peak, usage.live)


def caller():
    """The nearest line that is neither PyTorch's nor the stand-in's."""
    frame = sys._getframe()
    while frame.f_back and {"torch", "stand_in"} & set(Path(frame.f_code.co_filename).parts):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
