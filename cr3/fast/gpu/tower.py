"""Qwen's vision tower, with one attention call for all windows of a size. The stock one makes a call for each window.

L counts the patches of all pictures. A *window* is a run of patches that see each other: in some blocks, a picture.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

from cr3.fast.gpu.layers import rotate


def windowed_tower(tower: Any, hidden_states: Tensor, grid_thw: Tensor, **named: Any) -> Any:
    """The stock forward, with the layout worked out on the host. On the device, each of its steps would wait."""
    grid = grid_thw.cpu()
    positions = get_vision_position_ids(grid, tower.spatial_merge_size)
    order, ends = get_vision_window_index(grid, tower.spatial_merge_size, tower.window_size, tower.patch_size)
    named["position_ids"] = positions.to(hidden_states.device, non_blocking=True)
    named["window_index"] = order.to(hidden_states.device, non_blocking=True)
    named["cu_window_seqlens"] = ends
    return type(tower).forward(tower, hidden_states, grid_thw=grid, **named)


def embed_patches(embedding: Any, pixels: Tensor) -> Tensor:
    """The stock 3-D convolution has a kernel as large as its input, so it is a matrix product."""
    matrix = embedding.proj.weight.flatten(1)
    return F.linear(pixels.view(-1, matrix.shape[1]).to(matrix.dtype), matrix, embedding.proj.bias)


def window_attention(
    layer: Any, hidden_states: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
) -> Tensor:
    """[L, D] -> [L, D]. `cu_seqlens` has 0 and each window's end."""
    heads = layer.num_heads
    both, value = layer.qkv(hidden_states).unflatten(1, (3 * heads, -1)).split([2 * heads, heads], 1)
    both = rotate(both, *position_embeddings).to(value.dtype)  # queries and keys: [L, 2 * heads, d]

    windows = windows_by_size(cu_seqlens, hidden_states.device)
    outputs = []
    for same_size, values in zip(windows.batches(both), windows.batches(value), strict=True):
        queries, keys = same_size.chunk(2, 1)
        output = F.scaled_dot_product_attention(queries, keys, values, scale=layer.scaling)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return layer.proj(torch.cat(outputs).index_select(0, windows.back).flatten(1))


@dataclass(frozen=True)
class Windows:
    shapes: list[tuple[int, int]]  # for each size: how many windows have it, and the size
    order: Tensor  # [L]: the patches, with the windows of a size together
    back: Tensor  # [L]: undoes that order

    def batches(self, x: Tensor) -> list[Tensor]:
        """[L, heads, d] -> for each size, [windows, heads, size, d]."""
        runs = x.index_select(0, self.order).split([count * size for count, size in self.shapes])
        return [run.unflatten(0, shape).transpose(1, 2) for run, shape in zip(runs, self.shapes, strict=True)]


@functools.lru_cache(maxsize=2)  # by identity: a pass has one tensor for its windows, and one for its pictures
def windows_by_size(ends: Tensor, device: torch.device) -> Windows:
    starts = defaultdict(list)
    for start, end in pairwise(ends.tolist()):
        starts[end - start].append(start)
    patches = [torch.tensor(same_size)[:, None] + torch.arange(size) for size, same_size in starts.items()]
    order = torch.cat([batch.flatten() for batch in patches])
    shapes = [(len(same_size), size) for size, same_size in starts.items()]
    return Windows(shapes, order.to(device, non_blocking=True), order.argsort().to(device, non_blocking=True))


FORWARDS: dict[str, Callable[..., Any]] = {
    "Qwen2_5_VisionTransformerPretrainedModel": windowed_tower,
    "Qwen2_5_VisionPatchEmbed": embed_patches,
    "Qwen2_5_VLVisionAttention": window_attention,
    "Qwen3VLVisionPatchEmbed": embed_patches,
    "Qwen3VLVisionAttention": window_attention,
}
