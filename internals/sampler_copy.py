"""A whole copy of a sharded model, to sample from. It has no FSDP hooks, so each rank decodes as long as it needs."""

import contextlib
import copy
import math
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from internals.collectives import meet, rank, world_size
from internals.gpu.graphs import graphs_of

Model = TypeVar("Model", bound=nn.Module)


def hollow_copy(model: Model, replicated: Collection[nn.Parameter], shared: Sequence[object]) -> Model:
    """The model's structure with empty parameters. What is replicated or shared is not copied."""
    stand_ins: dict[int, object] = {id(thing): thing for thing in shared}
    for parameter in model.parameters():
        empty = nn.Parameter(torch.empty(0), requires_grad=False)
        stand_ins[id(parameter)] = parameter if parameter in replicated else empty
    return copy.deepcopy(model, stand_ins)


@contextlib.contextmanager
def filled(hollow: Model, model: Model, dtype: torch.dtype) -> Iterator[Model]:
    """Inside, the hollow copy is the model as it is now. Afterwards it keeps only the memory that CUDA graphs read."""
    meet("sampler()")
    copy_attributes(model, hollow)
    pairs = zip(hollow.parameters(), model.parameters(), strict=True)
    own = [(target, source) for target, source in pairs if target is not source]
    for target, source in own:
        fill(target, join_shards(source.detach().to(dtype)))
    try:
        yield hollow
    finally:
        graphs = graphs_of(hollow)
        for target, _ in own:
            if graphs is None or target not in graphs.parameters:
                target.data = target.data.new_empty(0)


def fill(parameter: nn.Parameter, values: Tensor) -> None:
    if parameter.numel() == 0:
        parameter.data = values
    elif parameter.data_ptr() != values.data_ptr():  # on one rank, a frozen parameter is its source's own memory
        parameter.data.copy_(values)


def join_shards(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    if not tensor.is_cpu or not tensor.placements[0].is_shard(0):
        return tensor.full_tensor()
    if world_size() == 1:  # gloo would start OpenMP threads of its own, after which ours sleep between all kernels
        return tensor.to_local()
    # On gloo, full_tensor() is a coalesced all-gather, after which two of its threads can free one string twice.
    mine = tensor.to_local()
    longest = math.ceil(len(tensor) / world_size())
    padded = mine.new_zeros(world_size(), longest, *tensor.shape[1:])
    padded[rank(), : len(mine)] = mine
    dist.all_gather(list(padded), padded[rank()].clone())
    return padded.flatten(0, 1)[: len(tensor)]


def copy_attributes(model: nn.Module, twin: nn.Module) -> None:
    """Whatever was set on the model since the copy was made, such as its temperature, holds for the twin too."""
    for source, target in zip(model.modules(), twin.modules(), strict=True):
        for name, value in vars(source).items():
            if not name.startswith("_") and not callable(value):  # a method would still be bound to the source
                vars(target)[name] = value
