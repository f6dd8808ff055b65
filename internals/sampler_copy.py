"""A whole copy of a sharded model, to sample from. It has no FSDP hooks, so each rank decodes as long as it needs."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from internals.collectives import meet

Model = TypeVar("Model", bound=nn.Module)


def hollow_copy(model: Model, replicated: Collection[nn.Parameter], shared: Sequence[object]) -> Model:
    """The model's structure with empty parameters. What is replicated or shared is not copied."""
    stand_ins: dict[int, object] = {id(thing): thing for thing in shared}
    for parameter in model.parameters():
        empty = nn.Parameter(torch.empty(0), requires_grad=False)
        stand_ins[id(parameter)] = parameter if parameter in replicated else empty
    return copy.deepcopy(model, stand_ins)


@contextlib.contextmanager
def filled(hollow: Model, model: Model, dtype: torch.dtype, join: Callable[[Tensor], Tensor]) -> Iterator[Model]:
    """Inside, the hollow copy is the model as it is now. `join` makes a sharded tensor whole."""
    meet("sampler()")
    copy_attributes(model, hollow)
    pairs = zip(hollow.parameters(), model.parameters(), strict=True)
    own = [(target, source) for target, source in pairs if target is not source]
    for target, source in own:
        target.data = join(source.detach().to(dtype))
    try:
        yield hollow
    finally:
        for target, _ in own:
            target.data = target.data.new_empty(0)


def copy_attributes(model: nn.Module, twin: nn.Module) -> None:
    """Whatever was set on the model since the copy was made, such as its temperature, holds for the twin too."""
    for source, target in zip(model.modules(), twin.modules(), strict=True):
        for name, value in vars(source).items():
            if not name.startswith("_") and not callable(value):  # a method would still be bound to the source
                vars(target)[name] = value
