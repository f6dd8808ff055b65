"""The completions of an update, in micro-batches that fit in memory."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cr3.model.prompts import Prompt


@dataclass(frozen=True)
class Sample:
    """One completion to learn from."""

    prompt: Prompt
    tokens: list[int]
    weight: float  # of each of its tokens in the loss: grpo.token_weights
    advantage: float | Sequence[float] = 0.0  # one for the completion, or one for each token
    sampled_logp: Sequence[float] = ()  # only for the log


class Batch:
    """n samples, the longest of which has T tokens."""

    advantages: Tensor  # [n], or [n, T] if any sample has one for each token
    weights: Tensor  # [n]
    mask: Tensor  # [n, T]: false on padding
    old_logp: Tensor  # [n, T]: under the policy that sampled them
    ref_logp: Tensor | None = None  # [n, T]: under the KL reference

    def __init__(self, samples: Sequence[Sample], device: torch.device) -> None:
        self.samples = samples
        self.prompts = [sample.prompt for sample in samples]
        self.completions = [sample.tokens for sample in samples]
        lengths = torch.tensor([len(tokens) for tokens in self.completions])
        self.mask = (torch.arange(int(lengths.max())) < lengths[:, None]).to(device)
        self.weights = torch.tensor([sample.weight for sample in samples], dtype=torch.float32, device=device)
        self.advantages = advantages_of(samples).to(device)

    @property
    def counted(self) -> Tensor:
        """[n, T]: the mask, less the filler of weight 0 that a rank with too little to do is given."""
        return self.mask & (self.weights[:, None] != 0)

    def note(self, logp: Tensor, loss: Tensor, **own: Tensor) -> None:
        """Those of the latest update, for metrics.py. Each of your own is [n, T], and its mean is logged."""
        self.logp = logp.detach()
        self.loss = loss.detach()
        self.own = {name: values.detach() for name, values in own.items()}


def advantages_of(samples: Sequence[Sample]) -> Tensor:
    given = [torch.as_tensor(sample.advantage, dtype=torch.float32) for sample in samples]
    if all(advantage.ndim == 0 for advantage in given):
        return torch.stack(given)
    rows = []
    for advantage, sample in zip(given, samples, strict=True):
        length = len(sample.tokens)
        if advantage.shape not in ((), (length,)):
            raise ValueError(f"a completion of {length} tokens has advantages of shape {list(advantage.shape)}")
        rows.append(advantage.expand(length))
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def pack(samples: Sequence[Sample], budget: int) -> list[list[Sample]]:
    """For the fast policy: whole groups, up to `budget` tokens. A longer group is split, and its prompt repeated."""
    batches: list[list[Sample]] = []
    sizes: list[int] = []
    for prompt, group in itertools.groupby(samples, lambda sample: sample.prompt):
        equal: dict[tuple[int, ...], list[Sample]] = {}  # the policy runs equal completions once
        for sample in group:
            equal.setdefault(tuple(sample.tokens), []).append(sample)
        group_tokens = len(prompt) + sum(map(len, equal))
        if not batches or sizes[-1] + group_tokens > budget:
            batches.append([])
            sizes.append(0)
        sizes[-1] += len(prompt)
        limit = max(budget, 2 * len(prompt))  # so that a micro-batch is never mostly a repeated prompt
        for tokens, copies in equal.items():
            if batches[-1] and sizes[-1] + len(tokens) > limit:
                batches.append([])
                sizes.append(len(prompt))
            batches[-1] += copies
            sizes[-1] += len(tokens)
    # Longest first: its activations then peak before any gradient takes up memory.
    order = sorted(range(len(batches)), key=lambda index: -sizes[index])
    return [batches[index] for index in order]


def pack_padded(samples: Sequence[Sample], budget: int) -> list[list[Sample]]:
    """For the plain policy, in which each sample has its own prompt, and all are padded to the longest."""
    batches: list[list[Sample]] = [[]]
    for sample in samples:
        wider = [*batches[-1], sample]
        longest = max(len(each.prompt) for each in wider) + max(len(each.tokens) for each in wider)
        if batches[-1] and len(wider) * longest > budget:
            batches.append([])
        batches[-1].append(sample)
    return [batch for batch in batches if batch]
