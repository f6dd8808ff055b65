"""Telling a real gain from a shortcut: questions with the wrong images, and ranking by likelihood. No torch."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import mean

from cr3.errors import UserError
from cr3.evaluation.benchmarks import BENCHMARKS
from cr3.evaluation.items import Item
from cr3.outputs import digest_of
from tasks import ImageFile

MOST_OPTIONS = 26  # of a question whose options are all the answers that its task has

LogProbs = Mapping[str, float]  # by option


# --blind


def blinded(name: str, items: Sequence[Item]) -> list[Item]:
    """Each example with the images of another, with which it shares none. Its questions keep their ties to each other.

    The choice is random, and the same for every model.
    """
    shown: dict[str, dict[str, ImageFile]] = defaultdict(dict)  # by unit: its images, by their digests
    for item in items:
        for image in item.question.images:
            shown[item.unit][digest_of(image)] = image
    if not shown:
        raise UserError(f"--blind swaps images, and {name} has none: leave it out")

    units = list(shown)
    rng = random.Random(0)
    stand_ins: dict[tuple[str, str], ImageFile] = {}
    for unit, own in shown.items():
        start = rng.randrange(len(units))
        others = (shown[units[(start + step) % len(units)]] for step in range(len(units)))
        donor = next((list(other.values()) for other in others if own.keys().isdisjoint(other)), None)
        if donor is None:
            source = next(item.question.source for item in items if item.unit == unit)
            raise UserError(f"{source}: --blind finds no example of {name} with other images: give more examples")
        for place, image_digest in enumerate(own):
            stand_ins[unit, image_digest] = donor[place % len(donor)]

    def swapped(item: Item) -> Item:
        parts = [
            part if isinstance(part, str) else stand_ins[item.unit, digest_of(part)] for part in item.question.parts
        ]
        return replace(item, question=replace(item.question, parts=tuple(parts)))

    return list(map(swapped, items))


# --likelihood


def with_options(name: str, items: Sequence[Item]) -> list[Item]:
    """The items, each with the options to choose from as its question's `choices`."""
    chosen = []
    for item in items:
        options = item.question.choices or tuple(item.options)
        if not 2 <= len(options) <= MOST_OPTIONS:
            raise UserError(
                f"{item.question.source}: --likelihood chooses among 2 to {MOST_OPTIONS} options, and this question "
                f"of {name} has {len(options) or 'none'}: leave the flag out"
            )
        chosen.append(replace(item, question=replace(item.question, choices=options)))
    return chosen


def likeliest(log_probs: LogProbs) -> str:
    if any(map(math.isnan, log_probs.values())):
        raise UserError("the model's log-probs are not numbers: try --fp32")
    return max(log_probs, key=log_probs.__getitem__)


def ranking(benchmark: str, items: Sequence[Item], log_probs: Sequence[LogProbs]) -> dict[str, float]:
    """How often a pair is ranked rightly, in percent: overall as "ranked", and for each kind of pair.

    A favourite answer adds the same to the leads of both questions, so it cancels in their sum. A tie counts half.
    """
    by_metric = defaultdict(list)
    for one, other in pairs(items):
        answer = items[one].question.answer
        other_answer = items[other].question.answer
        lead = log_probs[one][answer] - log_probs[one][other_answer]
        other_lead = log_probs[other][other_answer] - log_probs[other][answer]
        right = 0.5 if lead + other_lead == 0 else float(lead + other_lead > 0)
        by_metric["ranked"].append(right)
        for metric, group in items[one].groups.items():
            if items[other].groups.get(metric) == group and metric != BENCHMARKS[benchmark].headline:
                by_metric[f"ranked_{metric}"].append(right)
    return {metric: 100 * mean(rights) for metric, rights in by_metric.items()}


def pairs(items: Sequence[Item]) -> Iterator[list[int]]:
    """The indices of two questions of one example that have the same two options, and opposite answers."""
    alike = defaultdict(list)
    for index, item in enumerate(items):
        alike[item.unit, item.question.choices].append(index)
    for (_, choices), indices in alike.items():
        answers = [items[index].question.answer for index in indices]
        if len(choices) == 2 and sorted(answers) == sorted(choices):
            yield indices
