"""How the filter's ranks tell each other a number."""

import contextlib
import functools
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from cr3.errors import UserError

RANK = int(os.environ.get("RANK", 0))
RANKS = int(os.environ.get("WORLD_SIZE", 1))
TIMEOUT = timedelta(hours=6)  # as long as one shard may take


@functools.cache
def store() -> Any:
    """torchrun's key-value store. A process group would add threads that can abort a rank as it exits."""
    import torch.distributed as dist

    rendezvous = dist.rendezvous("env://", timeout=TIMEOUT)
    shared, _rank, _ranks = next(rendezvous)
    return shared


def gather(name: str, value: int) -> list[int]:
    """Every rank's value. What a failed attempt left under a name is still true after torchrun restarts it."""
    if RANKS == 1:
        return [value]
    shared = store()
    shared.set(f"{name}/{RANK}", str(value))
    return [int(shared.get(f"{name}/{rank}")) for rank in range(RANKS)]


@contextlib.contextmanager
def follow_first_rank(complaint: str) -> Iterator[None]:
    """The other ranks wait here until rank 0 is through, and raise if it has raised."""
    if RANKS == 1:
        yield
        return
    from cr3.launch import agree_on_attempt

    name = f"first/{agree_on_attempt(store(), RANK, RANKS)}"  # what an earlier attempt was told no longer holds
    is_through = False
    try:
        yield
        is_through = True
    finally:
        first, *_ = gather(name, int(is_through))
    if not first:
        raise UserError(complaint)
