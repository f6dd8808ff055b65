"""Our attention in the stock decoder: each call says who sees whom. docs/grpo.md has a picture of the pattern."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]  # layer, query, key, value, scale -> [B, heads, L, d]


def shared_prompt_attention(
    layout: list[list[int]], layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """Causal attention in which a completion sees its prompt and itself. `layout` has each group's lengths.

    No mask over the whole sequence is built, so the cost is linear in G. Prior art: Prefix Grouper, arXiv 2506.05433.
    """
    lengths = [length for group in layout for length in group]
    pieces = zip(query.split(lengths, 2), key.split(lengths, 2), value.split(lengths, 2), strict=True)
    attention = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    outputs = []
    for group in layout:
        prompt_query, prompt_key, prompt_value = next(pieces)  # each [1, heads, length, d]
        outputs.append(attention(prompt_query, prompt_key, prompt_value, is_causal=True))
        for own_query, own_key, own_value in itertools.islice(pieces, len(group) - 1):
            seen_key = torch.cat([prompt_key, own_key], 2)
            seen_value = torch.cat([prompt_value, own_value], 2)
            mask = causal_lower_right(own_query.shape[2], seen_key.shape[2])
            outputs.append(attention(own_query, seen_key, seen_value, mask))
    return torch.cat(outputs, 2)


def delegate_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """What each decoder layer calls in place of its stock attention."""
    output = attend(module.layer_idx, query, key, value, scaling)
    return output.transpose(1, 2), None


transformers.AttentionInterface.register("cr3", delegate_attention)


def install(model: Any) -> None:
    """From here on, each call of the model's decoder needs `attend=`."""
    model.set_attn_implementation({"text_config": "cr3"})
    assert model.get_decoder().config._attn_implementation == "cr3"
