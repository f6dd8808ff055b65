"""Replies to scores. Every benchmark metric is the share of some groups with every answer right. No torch."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rewards import read_answer
from tasks import Question

NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
NUMBERS += " seventeen eighteen nineteen twenty"
MME_REASONING = ("code_reasoning", "commonsense_reasoning", "numerical_calculation", "text_translation")
HEADLINE = {"mmvp": "pair", "winoground": "group", "cola": "group", "triplets": "group", "mmmu": "validation"}
TABLE_3 = [("mmvp", "pair"), *((name, m) for name in ("winoground", "cola") for m in ("text", "image", "group"))]


@dataclass(frozen=True)
class Item:
    question: Question
    unit: str  # the independent example that it is part of: what --limit keeps whole and intervals resample
    groups: dict[str, str]  # metric -> the group that it must be right with
    options: dict[str, str]  # label -> text
    rule: str = "option"  # or: number, open, text, formula
    golds: Sequence[str] = ()  # for the last three: any one of these is right


def final_text(reply: str) -> str:
    """The answer block if there is one, else whatever follows the thinking."""
    if "<answer>" in reply:
        return read_answer(reply) or ""
    return reply.split("</think>")[-1].split("<think>")[0].strip()


def only(found: Iterable[str]) -> str | None:
    distinct = set(found)
    return distinct.pop() if len(distinct) == 1 else None


def contains(text: str, phrase: str) -> bool:
    """As whole words or numbers: "1" is not in "12" or "1.5"."""
    pattern = rf"(?<!\w)(?<!\d[.,])(?<!^-)(?<! -){re.escape(phrase.strip().rstrip('.'))}(?!\w|[.,]\d)"
    return bool(phrase.strip(" .")) and re.search(pattern, text, re.IGNORECASE) is not None


def read_option(reply: str, options: Mapping[str, str]) -> str | None:
    """The label that a reply chooses, or None if it chooses none or several.

    >>> [read_option(reply, {"A": "cat", "B": "dog"}) for reply in ("A.", "(b)", "It is a dog", "A or B")]
    ['A', 'B', 'B', None]
    >>> read_option("The second image.", {"First": "", "Second": ""})
    'Second'
    """
    text = final_text(reply).replace("*", "").strip()
    if any(len(label) > 1 for label in options):  # words: Yes or No, First or Second
        text = re.sub(r"(?i)\b(?:1st|image 1)\b", "first", re.sub(r"(?i)\b(?:2nd|image 2)\b", "second", text))
        return only(label for label in options if contains(text, label))
    letters = f"[{''.join(options)}]"
    if alone := re.fullmatch(rf"(?i)\W*({letters})\W*", text):
        return alone[1].upper()
    hedge = rf"(?![)\]]?\s*(?:,|/|or|and)\s*[(\[]?{letters}\b)"
    # A bare capital before a word may be the article, as in "the answer is A large dog".
    marked = (
        rf"(?:[(\[]((?i:{letters}))[)\]]|((?i:{letters}))(?=[.):]\s|[.)]?$)|((?![AI] (?!is|because)[a-z]){letters})\b)"
    )
    stated = re.findall(
        rf"(?i:(?:answer|correct (?:option|choice))(?: is| would be|:)[:\s]*(?:option )?){marked}{hedge}", text
    )
    if stated:
        return "".join(stated[-1]).upper()
    for letter, option in options.items():  # an option quoted after its label may itself hold letters: "B. 600 C. E."
        text = re.sub(rf"(\b{letter}[.):] *){re.escape(option.strip())}", r"\1 ", text)
    listed = re.findall(rf"(?:^|(?<=\s))\(?({letters})[.):](?:\s|$)|\(((?i:{letters}))\)", text)
    leading = re.match(rf"(?i)(?:option )?\(?({letters})(?:[.):](?:\s|$)|\n|\.(?=\w\w))", text)
    if leading and {"".join(match).upper() for match in listed} <= {leading[1].upper()}:
        return leading[1].upper()
    words = re.sub(r"[.()\[\],:;!#{}]", " ", re.sub(r"^A (?!is\b|or\b|and\b|because\b)(?=[a-z])", "", text)).split()
    named = {word for word in words if word in options} | {"".join(match).upper() for match in listed}
    if (label := only(named)) and label in words[-4:]:
        return label
    pointed = re.findall(rf"(?m)^({letters})[.)] |\(((?i:{letters}))\)|ption ({letters})\b", text)
    label = only("".join(match).upper() for match in pointed)
    if label and (len(named) == 1 or f"is option {label}" in text):
        return label
    if len(named) > 1 or len(text) > max(2 * sum(map(len, options.values())), 60):
        return only(
            label for label, option in options.items() if option.lower().strip(" .") == text.lower().strip(" .")
        )
    quoted = {label: option.lower() for label, option in options.items() if contains(text, option)}
    return only(label for label, one in quoted.items() if not any(one != two and one in two for two in quoted.values()))


def judge(item: Item, reply: str, bare_word: bool = False) -> tuple[str | None, bool]:
    """What the reply says (None if that cannot be read), and whether it is right."""
    text, read = final_text(reply), None
    if item.rule == "option" and bare_word:
        read = only(label for label in item.options if label.lower() == text.lower())
    elif item.rule == "option":
        read = read_option(reply, item.options)
    elif item.rule == "number":
        values = {word: str(value) for value, word in enumerate(NUMBERS.split())}
        read = next(
            (
                values.get(w) or str(int(w))
                for w in re.findall(r"[0-9]{1,9}|[a-z]+", text.lower())
                if w in values or w.isdigit()
            ),
            None,
        )
    elif item.rule == "open":  # a long reply could hold the gold by chance
        text = re.split(r"(?i)answer(?: is|:)", text)[-1].strip()
        return text or None, any(contains(text, gold) and len(text) <= 2 * len(gold) + 26 for gold in item.golds)
    else:  # OCRBench
        squeeze = (
            (lambda s: re.sub(r"[ \n]", "", s)) if item.rule == "formula" else (lambda s: s.lower().replace("\n", " "))
        )
        return text or None, any(squeeze(gold.strip()) in squeeze(text) for gold in item.golds)
    return read, read == item.question.answer


def tally(items: Sequence[Item], right: Sequence[bool]) -> tuple[list[str], np.ndarray]:
    """The metrics' names, and [units, metrics, 2]: the groups that are wholly right, and all groups."""
    groups: dict[tuple[str, str, str], bool] = {}
    for item, correct in zip(items, right, strict=True):
        for metric, group in item.groups.items():
            groups[item.unit, metric, group] = groups.get((item.unit, metric, group), True) and correct
    units = {unit: row for row, unit in enumerate(sorted({key[0] for key in groups}))}
    metrics = list(dict.fromkeys(key[1] for key in groups))
    counts = np.zeros((len(units), len(metrics), 2))
    for (unit, metric, _), correct in groups.items():
        counts[units[unit], metrics.index(metric)] += (correct, 1)
    return metrics, counts


def tally_replies(items: Sequence[Item], replies: Sequence[str]) -> tuple[Sequence[str], np.ndarray]:
    return tally(items, [judge(item, reply)[1] for item, reply in zip(items, replies, strict=True)])


def figures(benchmark: str, metrics: Sequence[str], totals: np.ndarray) -> dict[str, Any]:
    """[..., metrics, 2] -> each metric in percent, and the headline figure as "score"."""
    shares = {metric: 100 * totals[..., m, 0] / np.maximum(totals[..., m, 1], 1) for m, metric in enumerate(metrics)}
    if benchmark == "mme":
        reasoning = sum(share for metric, share in shares.items() if metric.startswith(MME_REASONING))
        return {
            "score": sum(shares.values()),
            "perception": sum(shares.values()) - reasoning,
            "reasoning": reasoning,
            **shares,
        }
    if benchmark == "hallusionbench":
        return {"score": sum(shares.values()) / 3, **shares}
    return {"score": shares.get(HEADLINE.get(benchmark, ""), shares[metrics[0]]), **shares}


def resampled(benchmark: str, metrics: Sequence[str], counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each figure on 2,000 bootstrap samples of the units. The samples are fixed, so that two models' are paired."""
    rng = np.random.default_rng(list(benchmark.encode()))
    totals = np.stack([counts[rng.integers(len(counts), size=len(counts))].sum(0) for _ in range(2000)])
    return figures(benchmark, metrics, totals)


def resampled_table_3(predictions: Mapping[str, tuple[Sequence[Item], Sequence[str]]]) -> np.ndarray:
    """Table 3's average on those samples, from the items and replies of its three benchmarks."""
    draws = {name: resampled(name, *tally_replies(items, replies)) for name, (items, replies) in predictions.items()}
    return np.mean([draws[name][metric] for name, metric in TABLE_3], 0)


def wilson(right: float, total: float) -> tuple[float, float]:
    """The 95% interval of a share, in percent. Unlike the bootstrap's, it is not empty at 0 or 100.

    >>> [round(end, 1) for end in wilson(0, 10)]
    [0.0, 27.8]
    """
    z = 1.959964
    centre, spread = right + z * z / 2, z * math.sqrt(right * (total - right) / total + z * z / 4)
    return max(0.0, 100 * (centre - spread) / (total + z * z)), min(100.0, 100 * (centre + spread) / (total + z * z))


def score(benchmark: str, items: Sequence[Item], replies: Sequence[str], bare_word: bool = False) -> dict[str, float]:
    """A benchmark's entry in results.json. An unreadable reply is wrong, and stays in the denominator."""
    verdicts = [judge(item, reply, bare_word) for item, reply in zip(items, replies, strict=True)]
    metrics, counts = tally(items, [right for _, right in verdicts])
    results = {metric: float(value) for metric, value in figures(benchmark, metrics, counts.sum(0)).items()}
    if benchmark in ("mme", "hallusionbench"):
        low, high = np.percentile(resampled(benchmark, metrics, counts)["score"], [2.5, 97.5])
    else:
        headline = HEADLINE.get(benchmark, "")
        low, high = wilson(*counts.sum(0)[metrics.index(headline) if headline in metrics else 0])
    results |= {"score_low": float(low), "score_high": float(high), "questions": len(items)}
    results["unreadable"] = 100 * sum(read is None for read, _ in verdicts) / len(items)
    offered = Counter(label for item in items for label in item.options)
    chosen = Counter(read for item, (read, _) in zip(items, verdicts, strict=True) if item.options)
    return results | {f"chose_{label}": 100 * chosen[label] / offered[label] for label in offered}


def difference(benchmark: str, items: Sequence[Item], first: Sequence[str], second: Sequence[str]) -> tuple[float, ...]:
    """The second replies' score less the first's, and the ends of its paired 95% interval."""
    tallies = [tally_replies(items, replies) for replies in (first, second)]
    before, after = (figures(benchmark, metrics, counts.sum(0))["score"] for metrics, counts in tallies)
    gaps = resampled(benchmark, *tallies[1])["score"] - resampled(benchmark, *tallies[0])["score"]
    return float(after - before), *map(float, np.percentile(gaps, [2.5, 97.5]))
