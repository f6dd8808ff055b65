"""Training on several ranks (processes, one a GPU) with PyTorch's FSDP2: over NCCL on GPUs, over gloo on the CPU.

Each rank takes a share of the questions, and holds a shard of every parameter, of its gradient and of Adam's state
(sharding.py). The algorithm needs only the calls of this file, which do the obvious thing on one rank.

All but my_share() are collectives: every rank must make them, in the same order. Each also passes its own name, so that
ranks that have come to different calls stop with an error, and do not wait for ever.
"""

import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from cr3.errors import first_line, show

T = TypeVar("T")
STOPPING = "a stop"  # in place of a call's name
PATIENCE = 60  # seconds, at least, that a rank which has failed waits for the others


class Stopped(SystemExit):
    """All ranks end here at once, with this exit status. Whatever there was to say has been said."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def need_group(device: torch.device) -> None:
    """FSDP needs a process group even on one rank. Nothing else does, so a laptop's run in fp32 opens no socket."""
    if not dist.is_initialized():
        store = dist.FileStore(os.path.join(tempfile.gettempdir(), f"cr3-{uuid.uuid4().hex}"), 1)  # deletes its file
        dist.init_process_group(backend(device), store=store, rank=0, world_size=1)


def say(text: str) -> None:
    if rank() == 0:
        print(text, flush=True)


def my_share(items: Sequence[T]) -> Sequence[T]:
    """This rank's run of neighbours. Shares differ by at most one item, and may be empty."""
    start = len(items) * rank() // world_size()
    end = len(items) * (rank() + 1) // world_size()
    return items[start:end]


def gather(value: T, call: str = "gather()") -> list[T]:
    """Every rank's value, in rank order, on every rank. `call` names the place that all ranks must be at."""
    if world_size() == 1:
        return [value]
    received: list[Any] = [None] * world_size()
    try:
        dist.all_gather_object(received, (call, value))
    except RuntimeError as error:
        raise Stopped(f"rank {rank()} stops, for another rank has ended: {first_line(error)[-100:]}") from None
    calls, values = zip(*received, strict=True)
    if STOPPING in calls:
        statuses: list[Any] = [status if other == STOPPING else None for other, status in received]
        if call == STOPPING:
            return statuses
        raise Stopped(min(filter(None, statuses)))
    for other, other_call in enumerate(calls):
        if other_call != calls[0]:
            raise RuntimeError(
                f"the ranks are out of step: rank 0 has come to {calls[0]}, and rank {other} to {other_call}. "
                "Look for a continue, break, return or if that only some ranks take"
            )
    return list(values)


def total(value: float) -> float:
    return sum(gather(value, "total()"))


def over_all_ranks(function: Callable[[Tensor], Tensor], rows: Sequence[Any]) -> list[Any]:
    """Call the function on the rows of all ranks as one tensor, and return this rank's rows of its result."""
    shares = gather(list(rows), "over_all_ranks()")
    result = function(torch.tensor([row for share in shares for row in share]))
    start = sum(map(len, shares[: rank()]))
    return result[start : start + len(rows)].tolist()


def on_first_rank(function: Callable[[], T]) -> T:
    """Run on rank 0 alone; the others wait and get the result."""
    result: Any = function() if rank() == 0 else None
    return gather(result, "on_first_rank()")[0]


def meet(call: str) -> None:
    """Check that all ranks are here, before collectives that cannot check it themselves, such as FSDP's."""
    gather(None, call)


def stop_together(error: BaseException, patience: float = 0) -> BaseException:
    """Have every other rank raise Stopped at its next collective, so that all can save. Returns what to raise.

    The first rank that has failed shows its error. If the others do not come, it exits, and torchrun ends them.
    """
    if isinstance(error, Stopped):
        return error
    is_signal = isinstance(error, KeyboardInterrupt)
    if world_size() == 1:
        return Stopped(130) if is_signal else error

    def leave() -> None:
        show(error)
        os._exit(1)

    timer = threading.Timer(max(patience, PATIENCE), leave)
    if not is_signal:
        timer.start()
    try:
        statuses = gather(130 if is_signal else 1, STOPPING)
    except Stopped:  # another rank is gone
        return error
    finally:
        timer.cancel()
    if not is_signal and statuses.index(1) == rank():
        show(error)
    return Stopped(min(filter(None, statuses)))
