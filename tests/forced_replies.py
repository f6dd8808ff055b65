"""Greedy replies of chosen lengths from a random model, for counting or timing a validation."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any
from unittest import mock

import torch

from cr3 import greedy
from rollout import rollout


def forced_replies(lengths: Iterable[int], steps: list[int]) -> contextlib.AbstractContextManager[object]:
    """Inside, greedy replies stop at these lengths, in the order asked. `steps` gets each rollout's decoding steps."""
    waiting = iter(lengths)
    begun: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by the tokens so far: how many are still to come

    def forced(policy: Any, prompts: Sequence[Any], limits: Any) -> Any:
        ids = [tuple(prompt.ids.tolist()) for prompt in prompts]
        wanted = [begun[each].pop(0) if begun[each] else next(waiting) for each in ids]
        groups = rollout(policy, prompts, torch.tensor(wanted).clamp(max=torch.tensor(limits)).tolist())
        for start, length, [completion] in zip(ids, wanted, groups, strict=True):
            completion.tokens = [
                100 if token in policy.processor.placeholders else token for token in completion.tokens
            ]
            completion.stopped = len(completion.tokens) == length
            if not completion.stopped:
                begun[(*start, *completion.tokens)].append(length - len(completion.tokens))
        steps.append(max((len(completion.tokens) for [completion] in groups), default=0))
        return groups

    return mock.patch.object(greedy, "rollout", forced)
