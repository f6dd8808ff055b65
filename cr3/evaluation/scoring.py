"""Replies to scores. Every benchmark metric is the share of some groups with every answer right. No torch.

In order: judging one reply, and scoring a benchmark. The rules that read a reply are in reading/.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from cr3.errors import UserError
from cr3.reading.free_form import Verdict, first_number, judge_open
from cr3.reading.options import read_option
from cr3.reading.text import contains, final_text, only
from cr3.reading.values import in_tags, same_value
from tasks import Question

MME_REASONING = ("code_reasoning", "commonsense_reasoning", "numerical_calculation", "text_translation")
HEADLINE = {  # the metric reported as "score"
    "mmvp": "pair",
    "winoground": "group",
    "cola": "group",
    "triplets": "group",
    "sugarcrepe": "both_orders",
    "mmmu": "validation",
}
TABLE_3 = [  # the seven figures that the paper averages
    ("mmvp", "pair"),
    ("winoground", "text"),
    ("winoground", "image"),
    ("winoground", "group"),
    ("cola", "text"),
    ("cola", "image"),
    ("cola", "group"),
]
TAKEN = (  # in results.json
    "accuracy questions unreadable cut_off limit bare_word blind likelihood"
    " think instruction max_pixels max_new_tokens bf16 reward_function"
).split()
BOOTSTRAP_SAMPLES = 2000
YES_NO = {"Yes": "", "No": ""}  # options whose labels say it all
OFFICIAL_YES_NO = ("mme", "hallusionbench")  # their own rule: one of the two words, anywhere, without the other


@dataclass(frozen=True)
class Item:
    question: Question
    unit: str  # the independent example that it is part of: what --limit keeps whole and intervals resample
    groups: dict[str, str]  # metric -> the group that it must be right with
    options: dict[str, str]  # label -> text
    rule: str = "option"  # or: number, exact, value, open, text, formula, reward
    golds: Sequence[str] = ()  # any one of these is right. For a reward, it is the reply that was judged
    terms: dict[str, float] = field(default_factory=dict)  # what a reward gave that reply


# Judging one reply.


def judge(item: Item, reply: str, bare_word: bool = False) -> tuple[str | None, float]:
    """What the reply says (None if that cannot be read), and whether it is right: by a reward, perhaps in part."""
    text = final_text(reply)
    if item.rule == "option" and bare_word:
        read = only(label for label in item.options if label.lower() == text.lower())
    elif item.rule == "option" and item.question.task in OFFICIAL_YES_NO:
        read = only(label for label in item.options if contains(text, label))
    elif item.rule == "option":
        read = read_option(reply, item.options)
    elif item.rule == "number":
        read = first_number(text)
    elif item.rule in ("exact", "value"):
        return judge_own(reply, item.golds, item.rule)
    elif item.rule == "reward":
        if reply.split() != item.golds[0].split():
            raise UserError(
                f"prediction {item.question.id} is not the one that its reward judged: ask with --model again"
            )
        return text or None, item.terms["accuracy"]
    elif item.rule == "open":
        return judge_open(text, item.golds, item.question.text)
    else:
        return judge_ocr(text, item.golds, item.rule)
    return read, read == item.question.answer


def judge_own(reply: str, golds: Sequence[str], rule: str) -> Verdict:
    """As training's validation: a triplet's question by Eq. 3, and a user's own by value too.

    >>> judge_own("Three.", ["3"], "value"), judge_own("<answer>A.</answer>", ["A"], "exact")
    (('Three.', True), ('A.', False))
    """
    text = final_text(reply)
    answer = final_text(in_tags(reply))
    is_exact = any(gold.casefold() in (text.casefold(), answer.casefold()) for gold in golds)
    return text or None, is_exact or (rule == "value" and any(same_value(answer, gold) for gold in golds))


def judge_ocr(text: str, golds: Sequence[str], rule: str) -> Verdict:
    """OCRBench: right if the text holds a gold answer. A formula ignores spaces, and other text ignores case.

    >>> judge_ocr("It reads x + 1", ["x+1"], "formula")
    ('It reads x + 1', True)
    """

    def squeezed(written: str) -> str:
        if rule == "formula":
            return re.sub(r"[ \n]", "", written)
        return written.lower().replace("\n", " ")

    right = any(squeezed(gold.strip()) in squeezed(text) for gold in golds)
    return text or None, right


# Scoring a benchmark.


def score(benchmark: str, items: Sequence[Item], replies: Sequence[str], bare_word: bool = False) -> dict[str, float]:
    """A benchmark's entry in results.json. An unreadable reply is wrong, and stays in the denominator."""
    reads = []
    right = []
    for item, reply in zip(items, replies, strict=True):
        read, correct = judge(item, reply, bare_word)
        reads.append(read)
        right.append(correct)
    metrics, counts = tally(items, right)

    results = {}
    for metric, value in figures(benchmark, metrics, counts.sum(0)).items():
        results[metric] = float(value)
    low, high = score_interval(benchmark, metrics, counts)
    results["score_low"] = float(low)
    results["score_high"] = float(high)
    results["questions"] = len(items)
    results["unreadable"] = 100 * reads.count(None) / len(items)
    results |= chosen_shares(items, reads)
    for term in dict.fromkeys(term for item in items for term in item.terms if term != "accuracy"):
        name = f"reward/{term}" if term in results or is_taken(term) else term
        results[name] = fmean(item.terms[term] for item in items if term in item.terms)
    return results


def is_taken(name: str) -> bool:
    """In results.json, by a figure of ours."""
    return name in TAKEN or name.startswith(("score", "chose_", "ranked"))


def tally(items: Sequence[Item], right: Sequence[float]) -> tuple[list[str], np.ndarray]:
    """The metrics' names, and [units, metrics, 2]: the groups that are wholly right, and all groups."""
    wholly_right: dict[tuple[str, str, str], float] = {}
    for item, correct in zip(items, right, strict=True):
        for metric, group in item.groups.items():
            key = (item.unit, metric, group)
            wholly_right[key] = min(wholly_right.get(key, 1), correct)

    units = sorted({unit for unit, _, _ in wholly_right})
    unit_index = {unit: index for index, unit in enumerate(units)}
    metrics = list(dict.fromkeys(metric for _, metric, _ in wholly_right))
    counts = np.zeros((len(units), len(metrics), 2))
    for (unit, metric, _), correct in wholly_right.items():
        counts[unit_index[unit], metrics.index(metric)] += (correct, 1)
    return metrics, counts


def figures(benchmark: str, metrics: Sequence[str], totals: np.ndarray) -> dict[str, Any]:
    """[..., metrics, 2] -> each metric in percent, and the headline figure as "score"."""
    shares = {}
    for index, metric in enumerate(metrics):
        right = totals[..., index, 0]
        groups = totals[..., index, 1]
        shares[metric] = 100 * right / np.maximum(groups, 1)

    total = sum(shares.values())
    if benchmark == "mme":
        reasoning = sum(shares[metric] for metric in shares if metric.startswith(MME_REASONING))
        perception = total - reasoning
        return {"score": total, "perception": perception, "reasoning": reasoning, **shares}
    if benchmark == "hallusionbench":
        return {"score": total / 3, **shares}
    headline = headline_metric(benchmark, metrics)
    return {"score": shares[headline], **shares}


def headline_metric(benchmark: str, metrics: Sequence[str]) -> str:
    named = HEADLINE.get(benchmark, "")
    return named if named in metrics else metrics[0]


def chosen_shares(items: Sequence[Item], reads: Sequence[str | None]) -> dict[str, float]:
    """How often each label was chosen where it was offered, in percent."""
    offered = Counter[str]()
    chosen = Counter[str | None]()
    for item, read in zip(items, reads, strict=True):
        for label in item.options:
            offered[label] += 1
        if item.options:
            chosen[read] += 1
    return {f"chose_{label}": 100 * chosen[label] / offered[label] for label in offered}


def score_interval(benchmark: str, metrics: Sequence[str], counts: np.ndarray) -> tuple[float, float]:
    """The 95% interval of the headline figure."""
    if benchmark in ("mme", "hallusionbench"):  # made of several shares, and Wilson's interval is for one
        scores = resampled(benchmark, metrics, counts)["score"]
        low, high = np.percentile(scores, [2.5, 97.5])
        return low, high
    headline = headline_metric(benchmark, metrics)
    totals = counts.sum(0)  # [metrics, 2]
    right, groups = totals[metrics.index(headline)]
    return wilson(right, groups)


def wilson(right: float, total: float) -> tuple[float, float]:
    """The 95% interval of a share, in percent. Unlike the bootstrap's, it is not empty at 0 or 100.

    >>> [round(end, 1) for end in wilson(0, 10)]
    [0.0, 27.8]
    """
    z = 1.959964  # 95% of a normal distribution is within z standard deviations
    centre = right + z * z / 2
    variance = right * (total - right) / total
    spread = z * math.sqrt(variance + z * z / 4)
    low = 100 * (centre - spread) / (total + z * z)
    high = 100 * (centre + spread) / (total + z * z)
    return max(0.0, low), min(100.0, high)


def resampled(benchmark: str, metrics: Sequence[str], counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each figure on 2,000 bootstrap samples of the units. The samples are fixed, so that two models' are paired."""
    rng = np.random.default_rng(list(benchmark.encode()))
    units = len(counts)
    totals = []
    for _ in range(BOOTSTRAP_SAMPLES):
        drawn = rng.integers(units, size=units)
        totals.append(counts[drawn].sum(0))  # [metrics, 2]
    return figures(benchmark, metrics, np.stack(totals))
