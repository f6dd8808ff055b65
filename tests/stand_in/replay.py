"""torch.cuda's graphs on the stand-in, with the traps of the real ones.

A capture computes nothing. A replay runs the same kernels on the same memory, with the Python numbers of the capture.
Where CUDA would silently read memory that has been freed since, this raises.
"""

import weakref

import torch

from stand_in import device, meter
from stand_in.device import map_tensors, tensors_in


class Graph:
    """In place of torch.cuda.CUDAGraph."""

    def __init__(self):
        self.kernels = []
        self.made = weakref.WeakSet()  # the allocations of the capture itself
        self.borrowed = set()  # those from before it
        self.overwritten = []  # (tensor, what it held)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        device.wait("capture")
        device.recording.append(self)

    def capture_end(self):
        device.recording.clear()
        self.undo()

    def record(self, op, args, kwargs, tensors):
        """Note a kernel. It is also run, to learn its results' shapes, and undo() takes that back."""
        for tensor in tensors:
            if not tensor.is_cpu and tensor.untyped_storage().allocation not in self.made:
                self.borrowed.add(tensor.untyped_storage().allocation)
        if op._schema.is_mutable:
            self.overwritten += [(tensor, tensor.clone()) for tensor in tensors_in(kwargs.get("out", args[:1]))]
        scalars = {id(tensor) for tensor in tensors if tensor.is_cpu}  # passed by value
        args = map_tensors(lambda tensor: tensor.clone() if id(tensor) in scalars else tensor, args)
        result = device.compute(op, args, kwargs)
        self.kernels.append((op, args, kwargs, result))
        return result

    def own(self, tensors):
        self.made.update(tensor.untyped_storage().allocation for tensor in tensors)

    def undo(self):
        while self.overwritten:
            tensor, before = self.overwritten.pop()
            tensor.copy_(before)
        for op, _, _, result in self.kernels:
            if not op._schema.is_mutable:
                for tensor in tensors_in(result):
                    tensor.fill_(torch.nan if tensor.is_floating_point() else 0)

    def replay(self):
        if any(allocation.size < allocation.host.nbytes() for allocation in self.borrowed):
            raise RuntimeError("a stale graph: it uses memory that has been freed since its capture")
        meter.launch("graph")
        with torch.inference_mode():
            for op, args, kwargs, result in self.kernels:
                fresh = device.compute(op, args, kwargs)
                for old, new in zip(tensors_in(result), tensors_in(fresh), strict=True):
                    if new is not old:
                        old.copy_(new)

    def pool(self):
        return (0, 1)


def replace_cuda_graphs():
    torch.cuda.CUDAGraph = Graph
    for name in ("Stream", "stream", "current_stream"):
        setattr(torch.cuda, name, getattr(torch.cpu, name))
