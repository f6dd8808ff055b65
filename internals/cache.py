"""The keys and values that decoding keeps, and the prompts' pass that fills them.

A *lane* holds one text that is being continued. Q counts prompts, N lanes, and P the longest prompt's tokens.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from internals import kernels
from internals.attention import Attend
from internals.prompts import Prompt
from policy import Policy

PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}  # prompt tokens that go through the model at one time

Keep = Callable[[list[int], int, Tensor, Tensor], None]  # the prompts' lengths, layer, key, value [1, kv heads, L, d]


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

    def pin(self) -> None:
        """Promise torch.compile that these tensors stay where they are, so that a CUDA graph need not copy them."""
        for tensor in (*self.keys, *self.values, *self.prompt_keys, *self.prompt_values):
            torch._dynamo.mark_static_address(tensor, guard=False)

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


def prefill(policy: Policy, prompts: Sequence[Prompt]) -> tuple[Tensor, Cache]:
    """Run each prompt once. Returns their last hidden states [Q, D], and the cache."""
    keys: dict[int, list[Tensor]] = defaultdict(list)  # by layer, a prompt each: [tokens, kv heads, d]
    values: dict[int, list[Tensor]] = defaultdict(list)

    def keep(lengths: list[int], layer: int, key: Tensor, value: Tensor) -> None:
        keys[layer] += key[0].transpose(0, 1).float().split(lengths)
        values[layer] += value[0].transpose(0, 1).split(lengths)

    hidden = run_prompts(policy, prompts, keep)
    all_lengths = torch.tensor([len(prompt) for prompt in prompts], device=policy.device)
    return hidden, Cache(stack(keys), stack(values), all_lengths)


def run_prompts(policy: Policy, prompts: Sequence[Prompt], keep: Keep) -> Tensor:
    """Their last hidden states [Q, D], from a few packed sequences. `keep` is shown each one's keys and values."""
    if len(set(prompts)) < len(prompts):
        raise ValueError("a Prompt may appear once in a rollout: raise group_size to sample it more often")
    fitting = PREFILL_TOKENS[policy.device.type] // max(map(len, prompts))
    at_once = max(2, fitting // 2 * 2)  # even, so that mirrored questions stay together and share their pictures
    chunks = [prompts[start : start + at_once] for start in range(0, len(prompts), at_once)]
    return torch.cat([run_chunk(policy, chunk, keep) for chunk in chunks])


def run_chunk(policy: Policy, prompts: Sequence[Prompt], keep: Keep) -> Tensor:
    lengths = [len(prompt) for prompt in prompts]
    attention = kernels.packed_attention([[length] for length in lengths], policy.device)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keep(lengths, layer, key, value)
        return attention(layer, query, key, value, scale)

    hidden = policy.run_sequence({prompt: [] for prompt in prompts}, attend)
    ends = torch.tensor(lengths).cumsum(0)
    return hidden[ends - 1]


def stack(by_layer: dict[int, list[Tensor]]) -> list[Tensor]:
    """[Q, kv heads, P, d] a layer. It empties `by_layer` as it goes, so that only one layer is ever held twice."""
    stacked = []
    for layer in list(by_layer):
        padded = pad_sequence(by_layer.pop(layer), batch_first=True)
        stacked.append(padded.transpose(1, 2).contiguous())
    return stacked
