"""Decoding on a CPU: a prompt's keys and values are kept once, and completions that are still equal share a lane.

A *lane* holds one text that is being continued. Q counts prompts, N lanes, and P the longest prompt's tokens.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cr3.fast.gpu.attention import Attend
from cr3.fast.network import Network
from cr3.fast.prefill import first_positions, run_prompts
from cr3.model.prompts import Prompt


class SharedLanes:
    """In place of policy.Lanes."""

    def __init__(self, policy: Network, prompts: Sequence[Prompt], group_size: int) -> None:
        self.policy = policy
        hidden, self.cache = prefill(policy, prompts)
        self.logits = policy.model.lm_head(hidden)
        self.lane_of = torch.arange(len(prompts) * group_size) // group_size
        self.first_position = first_positions(policy, prompts)
        self.t = 0  # the tokens that each lane holds
        self.room = 0  # and that it has room for

    @property
    def prompt(self) -> Tensor:
        return self.cache.prompt

    def keep(self, kept: list[int]) -> None:
        self.lane_of = self.lane_of[kept]  # the others' lanes go when the cache next grows

    def feed(self, token: Tensor) -> None:
        if self.t == self.room:
            self.make_room(token)
        lane_token = torch.zeros_like(self.prompt).scatter_(0, self.lane_of, token)
        embeddings = self.policy.model.get_input_embeddings()(lane_token[:, None])
        position = self.first_position[:, self.prompt, None] + self.t
        hidden = self.policy.decoder(embeddings, position, self.cache.attention_at(torch.tensor([self.t])))
        self.logits = self.policy.model.lm_head(hidden[:, 0])
        self.t += 1

    def make_room(self, token: Tensor) -> None:
        more = max(1, self.t // 16)  # grows, so that copying the cache costs a constant a token
        kinds = torch.arange(len(token))
        if more == 1:  # equal completions cannot part within one token, so they may share a lane
            kinds = self.lane_of * self.logits.shape[1] + token  # equal just when the lane and its new token are
        self.room += more
        self.lane_of = self.cache.branch(self.lane_of, kinds, self.room)


class Cache:
    """One copy of each prompt's keys and values, shared by its lanes, and each lane's own.

    Keys are fp32: Qwen's attention scores are too large for bf16.
    """

    def __init__(self, keys: list[Tensor], values: list[Tensor], lengths: Tensor) -> None:
        self.prompt_keys = keys  # a layer each: [Q, kv heads, P, d], padded on the right
        self.prompt_values = values
        self.padding = torch.arange(keys[0].shape[2], device=lengths.device) >= lengths[:, None]  # [Q, P]
        self.prompt = torch.arange(len(lengths), device=lengths.device)  # [N]: each lane's prompt, in rising order
        self.sibling = torch.zeros_like(self.prompt)  # [N]: a lane's place among its prompt's
        self.most_siblings = 1
        self.keys = [layer[:, :, :0] for layer in keys]  # a layer each: [N, kv heads, room, d]
        self.values = [layer[:, :, :0] for layer in values]

    def branch(self, parents: Tensor, kinds: Tensor, room: int) -> Tensor:
        """Give each kind of completion one lane, which continues its parent lane. Returns each completion's lane.

        Shapes then stay fixed until the lanes hold `room` tokens.
        """
        kinds, lane_of = kinds.unique(return_inverse=True)
        parents = torch.empty_like(kinds).scatter_(0, lane_of, parents)
        self.prompt = self.prompt[parents]
        first_sibling = torch.searchsorted(self.prompt, self.prompt)
        self.sibling = torch.arange(len(kinds), device=kinds.device) - first_sibling
        self.most_siblings = int(self.sibling.max()) + 1
        for store in (self.keys, self.values):
            for layer, old in enumerate(store):
                more_room = room - old.shape[2]
                store[layer] = F.pad(old.index_select(0, parents), (0, 0, 0, more_room))
        return lane_of

    def attention_at(self, slot: Tensor) -> Attend:
        """The attention function for the token that goes into this slot."""
        future = torch.arange(self.keys[0].shape[2], device=slot.device) > slot  # [room]
        future = future.expand(len(self.prompt), -1)
        unseen = torch.cat([self.padding[self.prompt], future], 1)  # [N, P + room]
        return partial(self.attend, slot, unseen[:, None, None])

    def attend(
        self, slot: Tensor, unseen: Tensor, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        keys = self.keys[layer].index_copy_(2, slot, key.float())
        values = self.values[layer].index_copy_(2, slot, value)
        lanes, kv_heads, _, width = key.shape
        queries = query.reshape(lanes, kv_heads, -1, width).float() * scale  # [N, kv heads, heads per kv head, d]

        prompt_scores = self.times_prompt(queries, self.prompt_keys[layer].mT)
        scores = torch.cat([prompt_scores, queries @ keys.mT], -1)
        attention = scores.masked_fill_(unseen, -torch.inf).softmax(-1).to(value.dtype)
        on_prompt, on_own = attention.split([self.padding.shape[1], keys.shape[2]], -1)
        output = self.times_prompt(on_prompt, self.prompt_values[layer]) + on_own @ values
        return output.reshape(query.shape)

    def times_prompt(self, x: Tensor, shared: Tensor) -> Tensor:
        """x[n] @ shared[prompt[n]] without copying `shared`: a prompt's lanes are stacked into one matrix."""
        stacked = x.new_zeros(*shared.shape[:2], self.most_siblings, *x.shape[2:])
        stacked[self.prompt, :, self.sibling] = x
        product = stacked.flatten(2, 3) @ shared
        return product.unflatten(2, (self.most_siblings, -1))[self.prompt, :, self.sibling]


def prefill(policy: Network, prompts: Sequence[Prompt]) -> tuple[Tensor, Cache]:
    """Run each prompt once. Returns their last hidden states [Q, D], and the cache."""
    keys: dict[int, list[Tensor]] = defaultdict(list)  # by layer, a prompt each: [tokens, kv heads, d]
    values: dict[int, list[Tensor]] = defaultdict(list)

    def keep(lengths: list[int], layer: int, key: Tensor, value: Tensor) -> None:
        keys[layer] += key[0].transpose(0, 1).float().split(lengths)
        values[layer] += value[0].transpose(0, 1).split(lengths)

    hidden = run_prompts(policy, prompts, keep)
    all_lengths = torch.tensor([len(prompt) for prompt in prompts], device=policy.device)
    return hidden, Cache(stack(keys), stack(values), all_lengths)


def stack(by_layer: dict[int, list[Tensor]]) -> list[Tensor]:
    """[Q, kv heads, P, d] a layer. It empties `by_layer` as it goes, so that only one layer is ever held twice."""
    stacked = []
    for layer in list(by_layer):
        padded = pad_sequence(by_layer.pop(layer), batch_first=True)
        stacked.append(padded.transpose(1, 2).contiguous())
    return stacked
