"""The choice between the CPU's kernels and the GPU's. Both give the same results, but for rounding.

                 CPU                              GPU
layers           stock, and cpu_linear.py         gpu/layers.py, gpu/tower.py
packed attention policy.py: a call a text         gpu/attention.py: a call for all texts of like length
decoding         lanes.py                         gpu/bundles.py, gpu/graphs.py
a frozen tower   a picture a call                 all pictures in one call
"""

from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from cr3.fast.cpu_linear import CpuLinear
from cr3.fast.gpu import layers, tower
from cr3.fast.gpu.attention import Attend, BatchedAttention
from cr3.model.loading import blocks, recompute_blocks
from policy import shared_prompt_attention

FORWARDS = layers.FORWARDS | tower.FORWARDS  # by the name of the class
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default  # slow to redo, and small to keep


def for_gpu(device: torch.device) -> bool:
    """Whether this device gets the GPU's kernels. Nothing else decides that."""
    return device.type != "cpu"


def install(model: Any, device: torch.device) -> None:
    """Give each module that we know a faster forward. Any other keeps its own."""
    if not for_gpu(device):
        for layer in nn.ModuleList([*blocks(model), model.lm_head]).modules():
            if type(layer) is nn.Linear:
                layer.__class__ = CpuLinear
        return
    for module in model.modules():
        if type(module).__name__ in FORWARDS:
            module.forward = MethodType(FORWARDS[type(module).__name__], module)


def packed_attention(layout: list[list[int]], device: torch.device) -> Attend:
    """shared_prompt_attention() for one packed sequence, in all of its layers."""
    if for_gpu(device):
        return BatchedAttention(layout, device)
    return partial(shared_prompt_attention, layout)


def shrink_tower_graphs(model: Any, device: torch.device) -> None:
    """For when a whole batch's are held at once: they keep only each block's input, and a CPU's attention."""
    options = {} if for_gpu(device) else {"context_fn": partial(create_selective_checkpoint_contexts, [CPU_ATTENTION])}
    recompute_blocks(model.get_encoder("image"), **options)
