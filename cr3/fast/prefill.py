"""The prompts' pass, which fills a decoder's cache."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cr3.fast import kernels
from cr3.fast.network import Network
from cr3.fast.packing import parts_of
from cr3.model.prompts import Prompt

CPU_TOKENS = 1024  # of prompts, that go through the model at one time
GPU_TOKENS = 16384

Keep = Callable[[list[int], int, Tensor, Tensor], None]  # the prompts' lengths, layer, key, value [1, kv heads, L, d]


def run_prompts(policy: Network, prompts: Sequence[Prompt], keep: Keep) -> Tensor:
    """Their last hidden states [Q, D], from a few packed sequences. `keep` is shown each one's keys and values."""
    if len(set(prompts)) < len(prompts):
        raise ValueError("a Prompt may appear once in a rollout: raise group_size to sample it more often")
    fitting = (CPU_TOKENS if policy.device.type == "cpu" else GPU_TOKENS) // max(map(len, prompts))
    at_once = max(2, fitting // 2 * 2)  # even, so that mirrored questions stay together and share their pictures
    chunks = [prompts[start : start + at_once] for start in range(0, len(prompts), at_once)]
    return torch.cat([run_chunk(policy, chunk, keep) for chunk in chunks])


def run_chunk(policy: Network, prompts: Sequence[Prompt], keep: Keep) -> Tensor:
    lengths = [len(prompt) for prompt in prompts]
    attention = kernels.packed_attention([[length] for length in lengths], policy.device)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keep(lengths, layer, key, value)
        return attention(layer, query, key, value, scale)

    hidden = policy.run_sequence({prompt: [] for prompt in prompts}, attend)
    ends = torch.tensor(lengths).cumsum(0)
    return hidden[ends - 1]


def first_positions(policy: Network, prompts: Sequence[Prompt]) -> Tensor:
    """[axes, Q]: of each prompt's completions."""
    return torch.stack([parts_of(prompt, policy.model.config).next_position for prompt in prompts], 1)
