"""shared_prompt_attention() in a few calls a layer: texts of like length are padded into one batch.

L counts the tokens of the packed sequence, n the texts of a batch, T their most tokens, and S the most that one sees.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]  # layer, query, key, value, scale -> [B, heads, L, d]

SHORT = 32  # texts of up to this many tokens make one batch
ALIGNMENT = 16  # CUDA's attention would copy a mask whose rows are not a multiple of this


class Text(NamedTuple):
    """Where a prompt or a completion lies in the packed sequence."""

    start: int
    length: int
    prompt_start: int = 0  # of a completion's prompt
    prompt_length: int = 0


class BatchedAttention:
    """An Attend. The indices and masks are made once, for all layers."""

    def __init__(self, layout: list[list[int]], device: torch.device) -> None:
        self.batches = [PaddedTexts(texts, device) for texts in like_texts(layout)]
        total = sum(map(sum, layout))
        back = torch.empty(total, dtype=torch.long)  # each token's place among the batches' padded outputs
        place = 0
        for batch in self.batches:
            for text in batch.texts:
                torch.arange(place, place + text.length, out=back[text.start : text.start + text.length])
                place += batch.longest
        self.back = back.to(device, non_blocking=True)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))  # each [L, heads, d]
        outputs = [batch.attend(query, key, value, scale) for batch in self.batches]
        return torch.cat(outputs).index_select(0, self.back).transpose(0, 1)[None]


def like_texts(layout: list[list[int]]) -> list[list[Text]]:
    """Prompts apart from completions, and each by the next power of 2, so that padding at most doubles a long text.

    >>> [[text.length for text in texts] for texts in like_texts([[70, 3, 40], [100, 30]])]
    [[70, 100], [3, 30], [40]]
    """
    texts = []
    start = 0
    for prompt_length, *lengths in layout:
        prompt_start = start
        texts.append(Text(start, prompt_length))
        start += prompt_length
        for length in lengths:
            texts.append(Text(start, length, prompt_start, prompt_length))
            start += length
    by_kind = defaultdict(list)
    for text in texts:
        by_kind[text.prompt_length > 0, (max(text.length, SHORT) - 1).bit_length()].append(text)
    return list(by_kind.values())


class PaddedTexts:
    """Prompts, or completions. Each is padded on the right with its last token, which nothing before it sees."""

    def __init__(self, texts: Sequence[Text], device: torch.device) -> None:
        self.texts = texts
        self.longest = max(text.length for text in texts)
        self.are_prompts = texts[0].prompt_length == 0
        most_seen = max(text.prompt_length + text.length for text in texts)
        if not self.are_prompts:
            most_seen += -most_seen % ALIGNMENT

        start, length, prompt_start, prompt_length = torch.tensor(texts).T[..., None]  # each [n, 1]
        queries = start + torch.arange(self.longest).minimum(length - 1)
        column = torch.arange(most_seen)
        own = start + (column - prompt_length).minimum(length - 1)
        keys = torch.where(column < prompt_length, prompt_start + column, own)
        last_seen = prompt_length + torch.arange(self.longest)
        self.queries = queries.to(device, non_blocking=True)  # [n, T]: places in the packed sequence
        self.keys = keys.to(device, non_blocking=True)  # [n, S]: the prompt's, and then the text's own
        self.last_seen = last_seen.to(device, non_blocking=True)  # [n, T]: a column of `keys`
        self.mask: Tensor | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Each [L, heads, d] -> [n * T, heads, d]."""
        query = take(query, self.queries)
        key = take(key, self.keys)
        value = take(value, self.keys)
        sharing = query.shape[1] // key.shape[1]  # query heads a key head
        if self.are_prompts:  # enable_gqa would fall back to a slow kernel in fp32
            key, value = (x[:, :, None].expand(-1, -1, sharing, -1, -1).flatten(1, 2) for x in (key, value))
            output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
        else:
            if self.mask is None:
                unseen = torch.arange(key.shape[2], device=key.device) > self.last_seen.repeat(1, sharing)[..., None]
                self.mask = additive_mask(unseen[:, None], query.dtype)
            output = folded_attention(query, key, value, self.mask, scale)
        return output.transpose(1, 2).flatten(0, 1)


def take(x: Tensor, places: Tensor) -> Tensor:
    """[L, heads, d] and [n, T] -> [n, heads, T, d]."""
    return x.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)


def additive_mask(unseen: Tensor, dtype: torch.dtype) -> Tensor:
    """Attention would make this from a boolean mask again in every layer."""
    return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)


def folded_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Masked attention, [n, heads, T, d] -> the same. Its scores are fp32, whatever the inputs' precision.

    CUDA's kernel for masks wants as many key heads as query heads, so the query heads that share one are laid end to
    end. The mask is [n, 1, heads per key head * T, S].
    """
    count, heads, length, width = query.shape
    folded = query.reshape(count, key.shape[1], -1, width)
    output = F.scaled_dot_product_attention(folded, key, value, mask, scale=scale)
    by_token = output.unflatten(2, (-1, length)).permute(0, 3, 1, 2, 4)  # the order that the next layer wants
    return by_token.reshape(count, length, heads, width).transpose(1, 2)
