"""Verdicts to scores. Every metric is the share of some groups of questions with every answer right. No torch."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from cr3.evaluation.benchmarks import BENCHMARKS
from cr3.evaluation.items import Item, is_taken, judge

TABLE_3 = [  # the seven figures that the paper averages
    ("mmvp", "pair"),
    ("winoground", "text"),
    ("winoground", "image"),
    ("winoground", "group"),
    ("cola", "text"),
    ("cola", "image"),
    ("cola", "group"),
]
BOOTSTRAP_SAMPLES = 2000


def score(benchmark: str, items: Sequence[Item], replies: Sequence[str], bare_word: bool = False) -> dict[str, float]:
    """A benchmark's entry in results.json. An unreadable reply is wrong, and stays in the denominator."""
    verdicts = [judge(item, reply, bare_word) for item, reply in zip(items, replies, strict=True)]
    reads, right = zip(*verdicts, strict=True)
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

    if combined := BENCHMARKS[benchmark].combined:
        return {**combined(shares), **shares}
    return {"score": shares[headline_metric(benchmark, metrics)], **shares}


def headline_metric(benchmark: str, metrics: Sequence[str]) -> str:
    """A file of MMMU's may lack the split that is its headline."""
    named = BENCHMARKS[benchmark].headline
    return named if named in metrics else metrics[0]


def chosen_shares(items: Sequence[Item], reads: Sequence[str | None]) -> dict[str, float]:
    """How often each label was chosen where it was offered, in percent. Not for a file with many labels."""
    offered = Counter(label for item in items for label in item.options)
    if len(offered) > 26:
        return {}
    chosen = Counter(read for item, read in zip(items, reads, strict=True) if item.options)
    return {f"chose_{label}": 100 * chosen[label] / offered[label] for label in offered}


def score_interval(benchmark: str, metrics: Sequence[str], counts: np.ndarray) -> tuple[float, float]:
    """The 95% interval of the headline figure."""
    if BENCHMARKS[benchmark].combined:  # made of several shares, and Wilson's interval is for one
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
