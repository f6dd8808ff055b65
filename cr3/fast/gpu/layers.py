"""Forwards for the decoder's stock modules, in fewer launches. They use the modules' own parameters."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cr3.fast.gpu.attention import Attend
from cr3.model.lora import LoraLinear


def rms_norm(norm: Any, x: Tensor) -> Tensor:
    """One launch for eight."""
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def self_attention(layer: Any, hidden_states: Tensor, *, attend: Attend, **named: Any) -> tuple[Tensor, None]:
    """The stock steps, with queries and keys rotated together. [B, L, D] -> [B, L, D]."""
    is_adapted = isinstance(layer.q_proj, LoraLinear) and layer.q_proj.enabled
    has_biases = layer.q_proj.bias is not None and not hasattr(layer, "q_norm")
    both, value = (adapted_heads if is_adapted and has_biases else heads)(layer, hidden_states)
    both = rotate(both, *named["position_embeddings"])
    query, key = both.split([both.shape[1] - value.shape[1], value.shape[1]], 1)
    output = attend(layer.layer_idx, query, key, value, layer.scaling)
    return layer.o_proj(output.transpose(1, 2).flatten(2)), None


def heads(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The queries and then the keys, [B, heads + kv heads, L, d], and the values."""
    query, key, value = (each(x).unflatten(2, (-1, layer.head_dim)) for each in projections(layer))
    if hasattr(layer, "q_norm"):
        query = layer.q_norm(query)
        key = layer.k_norm(key)
    return torch.cat([query.transpose(1, 2), key.transpose(1, 2)], 1), value.transpose(1, 2)


def adapted_heads(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The same with adapters, which add their biases apart. The three share that sum, and the product with A."""
    three = projections(layer)
    lows = F.linear(x, torch.cat([each.lora_a for each in three])).chunk(3, 2)
    products = [each.product(x, low).unflatten(2, (-1, layer.head_dim)) for each, low in zip(three, lows, strict=True)]
    biases = torch.cat([each.bias for each in three]).view(-1, 1, layer.head_dim)
    every = torch.cat([product.transpose(1, 2) for product in products], 1) + biases
    kv_heads = products[2].shape[2]
    return every[:, :-kv_heads], every[:, -kv_heads:]


def projections(layer: Any) -> list[Any]:
    return [layer.q_proj, layer.k_proj, layer.v_proj]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding in two launches. x has its heads on axis 1, which cos and sin lack."""
    first, second = x.unflatten(-1, (2, -1)).split(1, -2)  # a head's halves, each [..., 1, d / 2]
    from_first, from_second = rotation(cos, sin)
    return torch.addcmul(first * from_first, second, from_second).flatten(-2)


@functools.lru_cache(maxsize=1)  # by identity: all layers of a pass get the same two tensors
def rotation(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The columns of [[cos, -sin], [sin, cos]]: what each half of a head adds to both halves. Each [..., 2, d / 2]."""
    cos_first, cos_second = cos.unsqueeze(1).chunk(2, -1)
    sin_first, sin_second = sin.unsqueeze(1).chunk(2, -1)
    return torch.stack([cos_first, sin_second], -2), torch.stack([-sin_first, cos_second], -2)


FORWARDS: dict[str, Callable[..., Any]] = {
    "LlamaRMSNorm": rms_norm,
    "LlamaAttention": self_attention,
    "Qwen2RMSNorm": rms_norm,
    "Qwen2Attention": self_attention,
    "Qwen2VLRMSNorm": rms_norm,
    "Qwen2VLAttention": self_attention,
    "Qwen2_5_VLRMSNorm": rms_norm,
    "Qwen2_5_VLAttention": self_attention,
    "Qwen3VLTextRMSNorm": rms_norm,
    "Qwen3VLTextAttention": self_attention,
}
