"""decoding.decode_step() in fewer kernels, for long completions on a CPU in fp32. It differs only in rounding."""

from functools import partial

import torch
from torch import Tensor

from internals import kernels
from internals.cache import Cache
from policy import Policy

# The public call drops its second result: each query's *total*, which is log(sum(exp(scores))).
ATTENTION = torch._scaled_dot_product_flash_attention_for_cpu


class FusedStep:
    def __init__(self, policy: Policy, cache: Cache) -> None:
        self.policy = policy
        self.cache = cache
        self.forwards = kernels.forwards_for(policy.model.get_decoder())
        self.mask = torch.where(cache.padding, -torch.inf, 0.0)[:, None, None]

    def __call__(self, token: Tensor, position: Tensor, t: int) -> Tensor:
        """Feed each lane its token t; returns the next token's log-probs [lanes, vocabulary]."""
        places = self.cache.prompt * self.cache.most_siblings + self.cache.sibling  # [N], among Q * most siblings
        embeddings = self.policy.model.get_input_embeddings()(token[:, None])
        with kernels.borrowed(self.forwards):
            hidden = self.policy.decoder(embeddings, position[..., None], partial(self.attend, t, places))
        return self.policy.log_probs(hidden[:, 0])

    def attend(
        self, t: int, places: Tensor, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """Attend to the prompt and to the lane's own tokens apart, and mix the two by their totals."""
        keys = self.cache.keys[layer][:, :, : t + 1]
        values = self.cache.values[layer][:, :, : t + 1]
        keys[:, :, t:] = key
        values[:, :, t:] = value
        lanes, kv_heads, _, width = key.shape
        queries = query.reshape(lanes, kv_heads, -1, width)  # [N, kv heads, heads per kv head, d]
        own, own_total = ATTENTION(queries, keys, values, scale=scale)
        shared, shared_total = self.attend_to_prompts(queries, places, layer, scale).split([width, 1], -1)
        prompts_share = (shared_total - own_total[..., None]).sigmoid()
        return own.lerp(shared, prompts_share).reshape(query.shape)

    def attend_to_prompts(self, queries: Tensor, places: Tensor, layer: int, scale: float) -> Tensor:
        """A prompt's lanes are stacked into one matrix. Each result has its total as a last column."""
        siblings = self.cache.most_siblings
        stacked = queries.new_zeros(len(self.mask) * siblings, *queries.shape[1:]).index_copy_(0, places, queries)
        by_prompt = stacked.unflatten(0, (-1, siblings)).transpose(1, 2).flatten(2, 3)
        keys = self.cache.prompt_keys[layer]
        values = self.cache.prompt_values[layer]
        output, total = ATTENTION(by_prompt, keys, values, attn_mask=self.mask, scale=scale)
        both = torch.cat([output, total[..., None]], -1)
        by_place = both.unflatten(2, (siblings, -1)).transpose(1, 2).flatten(0, 1)
        return by_place.index_select(0, places)
