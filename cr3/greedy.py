"""Greedy replies to many prompts, without a whole batch waiting for its longest.

A batch is asked only to a short limit. Its unfinished replies are set aside, and continued together.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from cr3.model.prompts import Prompt, padded_batch
from policy import Policy
from rollout import Completion, rollout

Key = TypeVar("Key")

FIRST_LIMIT = 128  # tokens. It grows by half whenever a batch leaves more than FEW of its replies unfinished
FEW = 0.1


class Begun(NamedTuple):
    key: Any
    prompt: Prompt
    completion: Completion


def greedy(
    policy: Policy, batches: Iterable[Sequence[tuple[Key, Prompt]]], max_new_tokens: int
) -> Iterator[tuple[Key, Completion]]:
    """Each prompt's key with its reply, as they finish. No rollout is larger than the largest batch."""
    limit = min(FIRST_LIMIT, max_new_tokens)
    size = 0
    waiting: list[Begun] = []
    for batch in batches:
        size = max(size, len(batch))
        unfinished = []
        for (key, prompt), [completion] in zip(batch, rollout(policy, [each for _, each in batch], limit), strict=True):
            if completion.stopped or limit == max_new_tokens:
                yield key, completion
            elif policy.processor.placeholders.isdisjoint(completion.tokens):
                unfinished.append(Begun(key, prompt, completion))
            else:  # in a prompt, it would stand for an image
                unfinished.append(Begun(key, prompt, Completion(limit)))
        if len(unfinished) > FEW * len(batch):
            limit = min(limit * 3 // 2, max_new_tokens)
        waiting += unfinished
        if len(waiting) >= size:
            yield from continued(policy, waiting[:size], max_new_tokens)
            waiting = waiting[size:]
    yield from continued(policy, waiting, max_new_tokens)


def continued(policy: Policy, begun: Sequence[Begun], max_new_tokens: int) -> Iterator[tuple[Any, Completion]]:
    prompts = [
        Prompt(padded_batch([each.prompt], torch.tensor([each.completion.tokens]).long(), pad=0)) for each in begun
    ]
    limits = [max_new_tokens - len(each.completion.tokens) for each in begun]
    for (key, _, start), [rest] in zip(begun, rollout(policy, prompts, limits), strict=True):
        tokens = start.tokens + rest.tokens
        yield key, Completion(max_new_tokens, tokens, start.logp + rest.logp, rest.stopped, policy.text(tokens))
