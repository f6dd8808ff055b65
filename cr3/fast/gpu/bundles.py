"""Decoding with one attention call a layer, in shapes that recur, so that a CUDA graph can replay it.

A *bundle* is up to WIDTH lanes of one prompt, which share a copy of its keys and values. Its entries in the cache are:

    the prompt, padded to the longest | token 0 of each lane | token 1 of each lane | ... | unused

B counts bundles, W their lanes, S their entries, and P the longest prompt's tokens. B, W and S are rounded up, and what
that adds is copies of real lanes, whose results nobody reads.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cr3.fast.gpu.attention import additive_mask, folded_attention
from cr3.fast.gpu.graphs import Graphs
from cr3.fast.network import Network
from cr3.fast.prefill import first_positions, run_prompts
from cr3.model.prompts import Prompt

WIDTH = 4  # more would copy a prompt less often, but a lane also reads its neighbours' entries, only to mask them
SPACING = 256  # S is a multiple of this
ROOM = 16  # tokens that a lane is given room for at a time


class Inputs(NamedTuple):
    """All that a step reads besides the cache. They are tensors, since a graph would freeze a Python number."""

    token: Tensor  # [B, W]: each lane's token t
    t: Tensor  # []
    first_position: Tensor  # [axes, B, W]
    first_entry: Tensor  # [W]: where token 0 is
    seen_from: Tensor  # [heads per key head * W, S]: the t from which a lane sees an entry
    padding: Tensor  # [B, 1, 1, S]: true between the prompt's end and P


def step(policy: Network, cache: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """The hidden states [B * W, D] after token t. The cache is [B, S, 2, kv heads, d] a layer: keys and values.

    It changes only token t's entries, so running it twice does no harm.
    """
    token, t, first_position, first_entry, seen_from, padding = inputs
    entries = first_entry.add(t, alpha=len(first_entry))
    mask = additive_mask(padding | (seen_from > t), cache[0].dtype)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = cache[layer].permute(2, 0, 3, 1, 4)  # each [B, kv heads, S, d]
        keys.index_copy_(2, entries, key)
        values.index_copy_(2, entries, value)
        return folded_attention(query, keys, values, mask, scale)

    embeddings = policy.model.get_input_embeddings()(token)
    return policy.decoder(embeddings, first_position + t, attend).flatten(0, 1)


class Lane(NamedTuple):
    prompt: int
    number: int  # among all B * W
    start: int  # its bundle's first entry, among all B * S


class Bundles:
    """In place of policy.Lanes. The layout is worked out on the host, and changes only every ROOM tokens."""

    run_step: Callable[[], Tensor]
    inputs: Inputs

    def __init__(self, policy: Network, prompts: Sequence[Prompt], group_size: int, graphs: Graphs | None) -> None:
        self.policy = policy
        self.graphs = graphs
        if graphs and not graphs.given_up:
            graphs.follow(policy.model.get_decoder())
        self.lengths = torch.tensor([len(prompt) for prompt in prompts])
        self.longest_prompt = int(self.lengths.max())
        self.first_position = first_positions(policy, prompts)
        hidden, self.cache = packed_prefill(policy, prompts)
        self.logits = policy.model.lm_head(hidden)
        self.prompt = torch.arange(len(prompts), device=policy.device)  # [lanes]

        self.t = 0  # the tokens that each lane holds
        self.room = 0  # and that it has room for

        # Until the first token is fed, a prompt is a bundle of one lane, for its whole group.
        self.shape = (len(prompts), 1, 0)
        starts = (self.lengths.cumsum(0) - self.lengths).tolist()
        self.lanes = [Lane(n, n, start) for n, start in enumerate(starts) for _ in range(group_size)]  # [n]
        self.lane_of = self.send(torch.tensor([lane.number for lane in self.lanes]))  # [n]

    def keep(self, kept: list[int]) -> None:
        self.lanes = [self.lanes[index] for index in kept]
        self.room = self.t  # a smaller shape may do now

    def feed(self, token: Tensor) -> None:
        if self.t == self.room:
            self.make_room()
        self.inputs.token.view(-1).index_copy_(0, self.lane_of, token)
        self.inputs.t.fill_(self.t)
        self.logits = self.policy.model.lm_head(self.run_step())
        self.t += 1

    def make_room(self) -> None:
        self.room = self.t + ROOM
        bundles, width = bundle(self.lanes)
        shape = cache_shape(len(bundles), width, self.longest_prompt, self.room)
        if shape != self.shape:
            self.lay_out(bundles, shape, self.t)
        self.lane_of = self.send(torch.tensor([lane.number for lane in self.lanes]))

    def lay_out(self, bundles: list[list[Lane]], shape: tuple[int, int, int], t: int) -> None:
        """Move the t tokens that each lane has into a cache of this shape."""
        count, width, entries = shape
        full = [lanes + lanes[:1] * (width - len(lanes)) for lanes in bundles]
        full += full[:1] * (count - len(full))
        prompt, old_number, old_start = torch.tensor(full).unbind(2)  # each [B, W]
        self.move_cache(self.sources(old_number, old_start, t, entries))
        self.inputs = self.make_inputs(prompt, entries)
        self.prompt = self.send(prompt.flatten())
        self.shape = shape
        self.lanes = []
        for index, lanes in enumerate(bundles):
            for place, lane in enumerate(lanes):
                self.lanes.append(Lane(lane.prompt, index * width + place, index * entries))

        self.run_step = partial(step, self.policy, self.cache, self.inputs)
        if self.graphs is None or self.graphs.given_up:
            return
        try:
            recording = self.graphs.load(partial(step, self.policy), self.cache, self.inputs)
        except torch.OutOfMemoryError:
            self.graphs.give_up("memory is short")
            return
        self.cache = list(recording.cache)
        self.inputs = Inputs(*recording.inputs)
        self.run_step = recording.replay

    def sources(self, old_number: Tensor, old_start: Tensor, t: int, entries: int) -> Tensor:
        """[B, S]: the old entry that each new one copies. An unused one copies any: masking a NaN would give NaN."""
        _, old_width, _ = self.shape
        old_entries = self.cache[0].shape[:-3].numel()
        prompt = (old_start[:, :1] + torch.arange(self.longest_prompt)).clamp(max=old_entries - 1)
        first_own = old_start + self.longest_prompt + old_number % old_width  # [B, W]
        own = first_own[:, None] + old_width * torch.arange(t)[:, None]  # [B, t, W]
        used = torch.cat([prompt, own.flatten(1)], 1)
        return F.pad(used, (0, entries - used.shape[1]))

    def move_cache(self, sources: Tensor) -> None:
        """Layer by layer, so that the old cache is freed as the new one grows."""
        flat = self.send(sources.flatten())
        for layer, old in enumerate(self.cache):
            self.cache[layer] = old.flatten(0, -4).index_select(0, flat).unflatten(0, sources.shape)

    def make_inputs(self, prompt: Tensor, entries: int) -> Inputs:
        """`prompt` is each lane's, [B, W]."""
        width = prompt.shape[1]
        place = torch.arange(width)
        entry = torch.arange(entries)
        own = entry - self.longest_prompt  # below 0 in the prompt
        visible = (own < 0) | (own % width == place[:, None])  # [W, S]
        seen_from = torch.where(visible, own // width, entries)  # t never reaches `entries`
        sharing = self.policy.model.config.text_config.num_attention_heads // self.cache[0].shape[3]
        padding = (entry >= self.lengths[prompt[:, :1]]) & (own < 0)  # [B, S]
        on_host = Inputs(
            token=torch.zeros_like(prompt, memory_format=torch.contiguous_format),
            t=torch.tensor(0),
            first_position=self.first_position[:, prompt],
            first_entry=self.longest_prompt + place,
            seen_from=seen_from.repeat(sharing, 1),
            padding=padding[:, None, None],
        )
        return Inputs(*map(self.send, on_host))

    def send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.policy.device, non_blocking=True)


def packed_prefill(policy: Network, prompts: Sequence[Prompt]) -> tuple[Tensor, list[Tensor]]:
    """The prompts' last hidden states [Q, D], and their entries end to end: [tokens, 2, kv heads, d] a layer."""
    pieces = defaultdict(list)

    def keep(lengths: list[int], layer: int, key: Tensor, value: Tensor) -> None:
        pieces[layer].append(torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], 1))

    hidden = run_prompts(policy, prompts, keep)
    return hidden, [torch.cat(pieces.pop(layer)) for layer in list(pieces)]


def bundle(lanes: Sequence[Lane]) -> tuple[list[list[Lane]], int]:
    """These lanes, in their order, as bundles; and W, which is a power of 2."""
    groups = [list(group) for _, group in itertools.groupby(lanes, lambda lane: lane.prompt)]
    width = min(WIDTH, round_up(max(map(len, groups)), steps=1))
    bundles = []
    for group in groups:
        bundles += [group[start : start + width] for start in range(0, len(group), width)]
    return bundles, width


def cache_shape(bundles: int, width: int, longest_prompt: int, tokens: int) -> tuple[int, int, int]:
    """B, W and S, with room for this many tokens in each lane."""
    entries = longest_prompt + tokens * width
    return round_up(bundles, steps=2), width, round_up(entries, steps=4, least=SPACING)


def round_up(number: int, steps: int, least: int = 1) -> int:
    """To one of few sizes: there are `steps` of them from one power of 2 to the next, at least `least` apart.

    >>> sorted({round_up(number, steps=2) for number in range(1, 33)})
    [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    """
    power = 2 ** (number.bit_length() - 1)
    spacing = max(least, power // steps)
    return number + -number % spacing
