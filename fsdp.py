"""Training on several ranks (processes, one a GPU) with PyTorch's FSDP2: over NCCL on GPUs, over gloo on the CPU.

Each rank holds a shard of every parameter, of its gradient and of Adam's state, and takes a share of the questions.
The algorithm needs only these calls, which do the obvious thing on one rank:

    my_share(items)    this rank's part of a list that all ranks hold: 2 or 3 of 5 items on two ranks; maybe none
    gather(value)      a list of every rank's value, in the order of the ranks
    total(number)      the sum over the ranks

gather() and total() are collectives: every rank must make them, in the same order. So is each forward or backward pass
of a sharded model. The algorithm's files mark such lines `# every rank`, and such functions `@every_rank`. Ranks that
come to different ones stop with an error that names both.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from internals import kernels, sampler_copy
from internals.collectives import (  # noqa: F401
    T,
    every_rank,
    gather,
    meet,
    my_share,
    on_first_rank,
    rank,
    say,
    total,
    world_size,
)
from internals.launch import TIMEOUT, agree_on_attempt, ranks  # noqa: F401
from internals.sampler_copy import Model, join_shards
from internals.signals import STOP_SIGNALS, catch_stop_signals  # noqa: F401


def place(
    model: Model,
    blocks: Sequence[nn.Module],
    device: torch.device,
    dtype: torch.dtype,
    replicated: Collection[nn.Parameter] = (),  # frozen parameters to keep whole, which ranks may then use at will
    shared: Sequence[object] = (),  # attributes that the model and its sampler have in common
) -> Callable[[], contextlib.AbstractContextManager[Model]]:
    """Cast, move and shard the model. Returns a context manager that lends an unsharded copy to sample from."""
    kernels.install(model, device)
    if not shards(dtype):
        cast(model, device, dtype)
        return lambda: contextlib.nullcontext(model)

    sampler = sampler_copy.hollow_copy(model, replicated, shared)
    cast(sampler, device, dtype)

    mesh = init_device_mesh(device.type, (world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # Block by block, so that only one is ever whole in fp32. The root keeps the embeddings and the head, which may be
    # one tied parameter. It reshards too, or a forward pass without a backward would leave stale parameters gathered.
    units: list[nn.Module] = [*blocks, model]
    for unit in units:
        cast(unit, device, dtype)
        if all(parameter in replicated for parameter in unit.parameters()):
            continue
        fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True, ignored_params=set(replicated))
    meet_at_every_pass(model)
    return lambda: sampler_copy.filled(sampler, model, dtype)


def shards(dtype: torch.dtype) -> bool:
    """Whether place() uses FSDP. One rank in fp32 has nothing to shard and no precisions to mix."""
    return world_size() > 1 or dtype != torch.float32


def meet_at_every_pass(model: nn.Module) -> None:
    """FSDP's own collectives would wait for ever for a rank that skipped a pass, so check just before them."""

    def before_forward(*_: Any) -> None:
        meet("a forward pass" if torch.is_grad_enabled() else "a forward pass without gradients")

    def after_forward(_: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, Tensor) and output.requires_grad:
            output = output.view_as(output)  # a later node than the one that FSDP has hooked, so its hook runs first
            output.register_hook(lambda gradient: meet("a backward pass"))
        return output

    model.register_forward_pre_hook(before_forward, prepend=True)
    model.register_forward_hook(after_forward)


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be spread over the ranks, on every rank. A collective."""
    if isinstance(tensor, DTensor):
        meet("whole()")
    return join_shards(tensor)


def cast(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Trained parameters become fp32, since bf16 would lose a step of 1e-6; frozen ones take the compute dtype.

    Buffers keep theirs: module.to(dtype) would round the rotary frequencies.
    """
    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):
            stored = torch.float32 if parameter.requires_grad else dtype
            parameter.data = parameter.data.to(device, stored)
    for child in module.modules():
        for name, buffer in child.named_buffers(recurse=False):
            setattr(child, name, buffer.to(device))


def has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def infers_in_bf16(device: torch.device, fp32: bool, bf16: bool) -> bool:
    """If the GPU has it, unless told otherwise."""
    return bf16 or (has_bf16(device) and not fp32)


def for_inference(model: Model, device: torch.device, fp32: bool = False, bf16: bool = False) -> Model:
    """Frozen, whole on each rank, and in bf16 or fp32."""
    dtype = torch.bfloat16 if infers_in_bf16(device, fp32, bf16) else torch.float32
    kernels.install(model, device)
    cast(model.requires_grad_(False), device, dtype)
    return model
