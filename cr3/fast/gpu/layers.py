"""Forwards for the decoder's stock modules, in fewer launches. They use the modules' own parameters."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cr3.fast.gpu.attention import Attend


def rms_norm(norm: Any, x: Tensor) -> Tensor:
    """One launch for eight."""
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def self_attention(layer: Any, hidden_states: Tensor, *, attend: Attend, **named: Any) -> tuple[Tensor, None]:
    """The stock steps, with queries and keys rotated together. [B, L, D] -> [B, L, D]."""
    by_head = (*hidden_states.shape[:2], -1, layer.head_dim)
    query = layer.q_proj(hidden_states).view(by_head)
    key = layer.k_proj(hidden_states).view(by_head)
    value = layer.v_proj(hidden_states).view(by_head)
    if hasattr(layer, "q_norm"):
        query = layer.q_norm(query)
        key = layer.k_norm(key)

    both = torch.cat([query.transpose(1, 2), key.transpose(1, 2)], 1)  # [B, heads + kv heads, L, d]
    both = rotate(both, *named["position_embeddings"])
    query, key = both.split([query.shape[2], key.shape[2]], 1)
    output = attend(layer.layer_idx, query, key, value.transpose(1, 2), layer.scaling)
    return layer.o_proj(output.transpose(1, 2).flatten(2)), None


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
