"""Cutting a step's work into batches that fit in memory."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tqdm import tqdm

from internals.collectives import rank, world_size
from tasks import Question

if TYPE_CHECKING:
    from learner import Sample


def pack(samples: Sequence["Sample"], budget: int) -> list[list["Sample"]]:
    """Whole groups into micro-batches of at most `budget` tokens. A longer group is split, and its prompt repeated."""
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


def validation_size(completions_a_step: int) -> int:
    """The prompts that a rank answers at one time."""
    return max(8, completions_a_step // 2)


def validation_batches(questions: Sequence[Question], completions_a_step: int) -> Iterator[Sequence[Question]]:
    """This rank's batches: as many on every rank, so the last may be empty.

    They hold prompts of like length, and are the same on any number of ranks.
    """
    size = validation_size(completions_a_step)
    ordered = sorted(questions, key=lambda question: (len(question.images), len(question.text)))
    rounds = range(0, len(ordered), size * world_size())
    for round_start in tqdm(rounds, "validation", leave=False, delay=5, disable=rank() > 0):
        start = round_start + size * rank()
        yield ordered[start : start + size]
