"""A second device, "gpu", whose memory is the CPU's.

Each kernel checks its arguments' devices as CUDA would, is counted, and runs the CPU's kernel on the same memory.
"""

import types
import weakref
from functools import cache, partial

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from stand_in import meter

aten = torch.ops.aten
CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "view_as_real", "view_as_complex", "is_set_to"}
WAITS = {"_local_scalar_dense", "nonzero", "_unique2", "unique_consecutive", "masked_select", "equal", "bincount"}
INDEXING = {"index", "index_put_", "_index_put_impl_"}  # these may take indices from the CPU, by a copy that waits
# One kernel each on CUDA, whether or not this build of PyTorch lists one.
ALSO_KERNELS = {"copy_", "convolution", "convolution_backward", "_fused_rms_norm", "_fused_rms_norm_backward"}

recording = []  # the graph that is being captured, if one is
libraries = []  # registrations last as long as their library


# Memory


class Allocation:
    """The CPU memory behind a storage of the device. It counts as live for as long as that storage exists."""

    def __init__(self, host):
        self.host = host
        self.size = 0
        self.resize(host.nbytes())

    def resize(self, size):
        meter.allocate(size - self.size)
        self.size = size


def on_device(tensor):
    """A CPU tensor's memory, as a tensor of the device."""
    host = tensor.untyped_storage()
    address = host.data_ptr() or id(host)
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("gpu", 0), host.nbytes())
    storage.allocation = Allocation(host)
    weakref.finalize(storage, storage.allocation.resize, 0)
    return point_at(torch._C._acc.create_empty_tensor((0,), tensor.dtype), storage, tensor)


def point_at(tensor, storage, like):
    set_storage = aten.set_.source_Storage_storage_offset
    return set_storage.redispatch(CPU, tensor, storage, like.storage_offset(), like.shape, like.stride())


def on_host(tensor):
    """The reverse of on_device()."""
    if tensor.is_cpu:
        return tensor
    host = tensor.untyped_storage().allocation.host
    empty = torch.empty(0, dtype=tensor.dtype, device=host.device)
    return empty.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def let_fsdp_free_storages():
    """It frees gathered parameters in place. Here they turn to NaN, so that a late use shows."""
    stock_size = torch.UntypedStorage.size
    stock_resize = torch.UntypedStorage.resize_

    def size(storage):
        return storage.allocation.size if hasattr(storage, "allocation") else stock_size(storage)

    def resize(storage, size):
        if not hasattr(storage, "allocation"):
            return stock_resize(storage, size)
        storage.allocation.resize(size)
        if size == 0 and storage.allocation.host.device.type == "cpu":
            storage.allocation.host.fill_(255)
        return storage

    torch.UntypedStorage.size = size
    torch.UntypedStorage.resize_ = resize


# Kernels


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


def map_tensors(function, value):
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([item if type(item) is int else map_tensors(function, item) for item in value])
    if kind is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


def kernel(op, *args, **kwargs):
    name = op._opname
    if name in VIEWS:
        return op.redispatch(CPU, *args, **kwargs)
    tensors = tensors_in((args, kwargs))
    apply_rules(name, args, kwargs, tensors)
    only_allocates = name.startswith(("empty", "resize"))
    if not only_allocates:
        meter.launch(name)

    hosted = {id(tensor): on_host(tensor) for tensor in tensors}
    host_args, host_kwargs = map_tensors(lambda tensor: hosted[id(tensor)], (args, kwargs))
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    if recording and not only_allocates:
        result = recording[0].record(op, host_args, host_kwargs, tensors)
    else:
        result = compute(op, host_args, host_kwargs)

    originals = {}
    for tensor in tensors:
        host = hosted[id(tensor)]
        originals[id(host)] = tensor
        if host.shape != tensor.shape or host.stride() != tensor.stride():  # by out= or resize_()
            point_at(tensor, on_device(host).untyped_storage(), host)
    result = map_tensors(lambda host: originals[id(host)] if id(host) in originals else on_device(host), result)
    if recording:
        recording[0].own([tensor for tensor in tensors_in(result) if id(tensor) not in hosted])
    return result


def apply_rules(name, args, kwargs, tensors):
    """Raise where CUDA would, and count a wait where it would make the host wait."""
    strays = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]  # a CPU scalar may go anywhere
    if name == "copy_":
        target, source, *non_blocking = args
        if target.is_cpu != source.is_cpu and (recording or not any(non_blocking)):
            wait("copy to the host" if target.is_cpu else "copy to the device")
    elif name in INDEXING and {id(stray) for stray in strays} <= {id(index) for index in args[1]}:
        if strays or any(index.dtype == torch.bool for index in tensors_in(args[1])):
            wait(name)
    elif strays:
        raise RuntimeError(f"{name}: expected all tensors on one device, but one of {list(strays[0].shape)} is on cpu")
    elif name in WAITS or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        wait(name)
    if kwargs.get("generator") is not None and kwargs["generator"].device.type == "cpu":
        raise RuntimeError(f"{name}: expected a generator on the device, but it is on cpu")


def wait(cause):
    if recording:
        raise RuntimeError(f"{cause} is not permitted while a graph is being captured")
    meter.wait(cause)


def compute(op, args, kwargs):
    """Run the CPU's kernel. A dry run replaces this function."""
    if op._opname == "_fused_rms_norm_backward":
        return rms_norm_backward(*args)
    if any(type(args[place]) in (bool, int, float) for place in tensor_places(op)):  # as in x % 3
        return op.overloadpacket(*args, **kwargs)  # which chooses the overload again
    return op(*args, **kwargs)


@cache
def tensor_places(op):
    arguments = op._schema.arguments
    return [place for place, each in enumerate(arguments) if str(each.type) == "Tensor" and not each.kwarg_only]


def rms_norm_backward(gradient, x, shape, inverse_rms, weight, wanted):
    """The CPU has no such kernel."""
    normed = x.float() * inverse_rms
    scaled = gradient.float() * weight.float()
    for_x = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * inverse_rms
    for_weight = (gradient.float() * normed).reshape(-1, *shape).sum(0)
    return for_x.to(x.dtype) if wanted[0] else None, for_weight.to(weight.dtype) if wanted[1] else None


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One fused kernel, as on CUDA. An unknown device would get a dozen."""
    if key.shape[1] != query.shape[1] and not enable_gqa:
        raise RuntimeError("attention: the keys have fewer heads than the queries")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    if attn_mask is not None and attn_mask.dtype != query.dtype:
        raise RuntimeError("attention: the mask's dtype must be the query's")
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def to_copy(tensor, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    """The stock one would ask for pinned memory."""
    copy = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    return copy.copy_(tensor, non_blocking)


# Registering it


def register():
    """Call this once, before the process's first backward pass."""
    _setup_privateuseone_for_python_backend("gpu", device_module())
    torch.autograd.set_multithreading_enabled(False)
    let_fsdp_free_storages()

    library = torch.library.Library("aten", "IMPL")
    libraries.append(library)
    for op in ops_with_kernels():
        library.impl(op, partial(kernel, op), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("scaled_dot_product_attention", attention, key)
    library.impl("_to_copy", to_copy, "PrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")  # lets `x.data = y` move x
    return torch.device("gpu", 0)


def device_module():
    """torch.gpu, with the CPU's streams and events, which do nothing."""
    module = types.ModuleType("gpu")
    for name in ("Stream", "Event", "stream", "current_stream", "set_device", "synchronize"):
        setattr(module, name, getattr(torch.cpu, name))
    for name in vars(_DummyBackendModule):
        if not name.startswith("__"):
            setattr(module, name, getattr(_DummyBackendModule(), name))
    module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    module.Stream.synchronize = lambda _: None
    return module


def ops_with_kernels():
    """The other operators are made of these."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space == "aten" and (rest in ALSO_KERNELS or has_kernel(full_name, "CPU") or has_kernel(full_name, "CUDA")):
            yield getattr(getattr(aten, name), overload or "default")
