"""Ranks, sharding and collectives: PyTorch's FSDP2 over NCCL on GPUs, and over gloo on the CPU."""

import contextlib
import copy
import datetime
import math
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

T = TypeVar("T")
Model = TypeVar("Model", bound=nn.Module)
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
TIMEOUT = datetime.timedelta(hours=2)  # ranks wait this long for rank 0 to check the data or write the model


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def say(text: str) -> None:
    if rank() == 0:
        print(text, flush=True)


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def total(value: float) -> float:
    return sum(gather(value))


def on_first_rank(function: Callable[[], T]) -> T:
    """Run on rank 0 alone; the others wait and get the result."""
    return gather(function() if rank() == 0 else None)[0]  # type: ignore[return-value]


def my_share(items: Sequence[T]) -> Sequence[T]:
    """This rank's run of neighbours. Shares differ by at most one item, and may be empty."""
    return items[len(items) * rank() // world_size() : len(items) * (rank() + 1) // world_size()]


def agree_on_attempt(store: dist.Store, me: int, count: int) -> str:
    """A name that is new for each start. After a restart, torchrun's store still holds the dead ranks' addresses."""
    if me == 0:
        store.set("attempt", attempt := uuid.uuid4().hex)
        store.wait([f"{attempt}/{other}" for other in range(1, count)])
        store.set(f"{attempt}/go", "")
        return attempt
    is_new: dict[str, bool] = {}
    while True:
        if (attempt := store.get("attempt").decode()) not in is_new:
            is_new[attempt] = store.add(f"{attempt}/{me}", 1) == 1
        if is_new[attempt] and store.check([f"{attempt}/go"]):
            return attempt
        time.sleep(0.05)


@contextlib.contextmanager
def ranks() -> Iterator[torch.device]:
    """Join the other ranks, if torchrun started any, and yield this rank's device. An error on one ends them all."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise OSError(f"more ranks than GPUs: use --nproc-per-node {torch.cuda.device_count()}")
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds and keeps a plan for each shape, and ours rarely repeat
    store: dist.Store = dist.HashStore()
    me, count = 0, int(os.environ.get("WORLD_SIZE", 1))
    if count > 1:
        store, me, count = next(dist.rendezvous("env://", timeout=TIMEOUT))
    store = dist.PrefixStore(agree_on_attempt(store, me, count), store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=me, world_size=count, timeout=TIMEOUT)
    key, done = "error", threading.Event()

    def watch() -> None:  # a thread, because the main one may be stuck in a collective that the failed rank never joins
        with contextlib.suppress(dist.DistError):
            while not done.wait(0.2):
                if store.check([key]):
                    print(f"\nrank {me} stops: {store.get(key).decode()}", file=sys.stderr, flush=True)
                    os._exit(1)

    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield device
        gather(None)
        time.sleep(0.2 * (count > 1))  # gloo's threads free its tensors later, and abort if Python is already exiting
    except BaseException as error:
        if count > 1:
            done.set()
            store.compare_set(key, "", f"rank {me} failed with {type(error).__name__}: {str(error)[:2000]}")
            time.sleep(1)  # lets the others read it before their connections break
        raise
    finally:
        done.set()
        watcher.join()
        if count == 1 or sys.exception() is None:
            dist.destroy_process_group()
        for number, handler in handlers.items():  # undoes catch_stop_signals, for a caller that goes on
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def catch_stop_signals() -> Callable[[], bool]:
    """Defer SIGTERM and Ctrl-C. Returns a collective that says whether any rank got one. A second Ctrl-C exits."""
    stop = threading.Event()

    def handle(number: int, frame: Any) -> None:
        stop.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    for number in STOP_SIGNALS:
        signal.signal(number, handle)
    return lambda: any(gather(stop.is_set()))


def has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be spread over the ranks, on every rank. A collective."""
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.is_cuda or not tensor.placements[0].is_shard(0):
        return tensor.full_tensor()
    # On gloo, full_tensor() is a coalesced all-gather, after which two of its threads can free one string twice.
    rows, mine = math.ceil(len(tensor) / world_size()), tensor.to_local()
    padded = mine.new_zeros(world_size(), rows, *tensor.shape[1:])
    padded[rank(), : len(mine)] = mine
    dist.all_gather(list(padded), padded[rank()].clone())
    return padded.flatten(0, 1)[: len(tensor)]


def cast(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Trained weights become fp32, since bf16 would lose a step of 1e-6; frozen ones take the compute dtype.

    Buffers keep theirs: module.to(dtype) would round the rotary frequencies.
    """
    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(device, torch.float32 if parameter.requires_grad else dtype)
    for child in module.modules():
        for name, buffer in child.named_buffers(recurse=False):
            setattr(child, name, buffer.to(device))


def for_inference(model: Model, device: torch.device, fp32: bool = False) -> Model:
    """Frozen, whole on each rank, and in bf16 where the device has it."""
    cast(model.requires_grad_(False), device, torch.bfloat16 if has_bf16(device) and not fp32 else torch.float32)
    return model


def shards(dtype: torch.dtype) -> bool:
    """Whether place() uses FSDP. One rank in fp32 has nothing to shard and no precisions to mix."""
    return world_size() > 1 or dtype != torch.float32


def place(
    model: Model,
    blocks: Sequence[nn.Module],
    device: torch.device,
    dtype: torch.dtype,
    replicated: Collection[nn.Parameter] = (),  # frozen weights to keep whole, which ranks may then use at will
    shared: Sequence[object] = (),  # attributes that the model and its sampler have in common
) -> Callable[[], contextlib.AbstractContextManager[Model]]:
    """Cast, move and shard the model. Returns a context manager that lends an unsharded copy to sample from.

    The copy has no FSDP hooks, so ranks can decode for as long as each needs, with no collectives.
    """
    if not shards(dtype):
        cast(model, device, dtype)
        return lambda: contextlib.nullcontext(model)
    hollow = {id(p): p if p in replicated else nn.Parameter(torch.empty(0), False) for p in model.parameters()}
    sampler = copy.deepcopy(model, hollow | {id(thing): thing for thing in shared})
    cast(sampler, device, dtype)
    mesh, precision = (
        init_device_mesh(device.type, (world_size(),)),
        MixedPrecisionPolicy(dtype, torch.float32, None, False),
    )
    # Block by block, so that only one is ever whole in fp32. The root keeps the embeddings and the head, which may be
    # one tied weight; it reshards too, or a forward pass without a backward would leave stale weights gathered.
    units: list[nn.Module] = [*blocks, model]
    for unit in units:
        cast(unit, device, dtype)
        if any(parameter not in replicated for parameter in unit.parameters()):
            fully_shard(
                unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True, ignored_params=set(replicated)
            )

    @contextlib.contextmanager
    def gathered() -> Iterator[Model]:
        pairs = [(s, p) for s, p in zip(sampler.parameters(), model.parameters(), strict=True) if s is not p]
        for target, source in pairs:
            target.data = whole(source.detach().to(dtype))
        try:
            yield sampler
        finally:
            for target, _ in pairs:
                target.data = target.data.new_empty(0)

    return gathered
