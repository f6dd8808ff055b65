"""The choice between the CPU's kernels and the GPU's. Both give the same results, but for rounding.

                 CPU                              GPU
layers           stock, and cpu_linear.py         gpu/layers.py, gpu/tower.py
packed attention attention.py: a call a text      gpu/attention.py: a call for all texts of like length
decoding         decoding.Lanes                   gpu/bundles.py, gpu/graphs.py
a frozen tower   a picture a call                 all pictures in one call
"""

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
    if not for_gpu(device):
        return
    for module in model.modules():
        forward = FORWARDS.get(type(module).__name__)
        if forward:
            module.forward = MethodType(forward, module)


def packed_attention(layout: list[list[int]], device: torch.device) -> Attend:
    """shared_prompt_attention() for one packed sequence, in all of its layers."""
    if for_gpu(device):
        return BatchedAttention(layout, device)
    return partial(shared_prompt_attention, layout)
