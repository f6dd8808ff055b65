"""The choice between the CPU's kernels and the GPU's. Both give the same results, but for rounding.

                 CPU                              GPU
layers           stock, and cpu_linear.py         gpu/layers.py, gpu/tower.py
packed attention attention.py: a call a text      gpu/attention.py: a call for all texts of like length
decoding         decoding.Lanes, fused_step.py    gpu/bundles.py, gpu/graphs.py
a frozen tower   a picture a call                 all pictures in one call
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from types import MethodType

import torch
from torch import nn

from internals.attention import Attend, shared_prompt_attention
from internals.gpu import layers, tower
from internals.gpu.attention import BatchedAttention

FORWARDS = layers.FORWARDS | tower.FORWARDS  # by the name of the class


def for_gpu(device: torch.device) -> bool:
    """Whether this device gets the GPU's kernels. Nothing else decides that."""
    return device.type != "cpu"


def install(model: nn.Module, device: torch.device) -> None:
    """On a GPU, give each module that we know a forward with fewer launches. Any other keeps its own."""
    if for_gpu(device):
        for module, forward in forwards_for(model).items():
            module.forward = forward


def forwards_for(model: nn.Module) -> dict[nn.Module, MethodType]:
    known = [module for module in model.modules() if type(module).__name__ in FORWARDS]
    return {module: MethodType(FORWARDS[type(module).__name__], module) for module in known}


@contextlib.contextmanager
def borrowed(forwards: dict[nn.Module, MethodType]) -> Iterator[None]:
    """Inside, these modules have these forwards, unless one has been given its own."""
    plain = [module for module in forwards if "forward" not in vars(module)]
    for module in plain:
        vars(module)["forward"] = forwards[module]
    try:
        yield
    finally:
        for module in plain:
            del vars(module)["forward"]


def packed_attention(layout: list[list[int]], device: torch.device) -> Attend:
    """shared_prompt_attention() for one packed sequence, in all of its layers."""
    if for_gpu(device):
        return BatchedAttention(layout, device)
    return partial(shared_prompt_attention, layout)
