"""Passing values between ranks. A collective is a call that every rank must make, in the same order.

Each one here also passes its own name, so that ranks that have come to different calls stop with an error.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch.distributed as dist

T = TypeVar("T")
Arguments = ParamSpec("Arguments")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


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
    dist.all_gather_object(received, (call, value))
    calls, values = zip(*received, strict=True)
    for other, other_call in enumerate(calls):
        if other_call != calls[0]:
            raise RuntimeError(
                f"the ranks are out of step: rank 0 has come to {calls[0]}, and rank {other} to {other_call}. "
                "Every rank must make the calls marked `# every rank`, in the same order, even with nothing to pass. "
                "Look for a continue, break, return or if that only some ranks take"
            )
    return list(values)


def total(value: float) -> float:
    return sum(gather(value, "total()"))


def on_first_rank(function: Callable[[], T]) -> T:
    """Run on rank 0 alone; the others wait and get the result."""
    result: Any = function() if rank() == 0 else None
    return gather(result, "on_first_rank()")[0]


def meet(call: str) -> None:
    """Check that all ranks are here, before collectives that cannot check it themselves, such as FSDP's."""
    gather(None, call)


def every_rank(function: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Marks a function that every rank must call, and checks that they do."""

    @functools.wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        meet(f"{function.__name__}()")
        return function(*args, **kwargs)

    return checked
