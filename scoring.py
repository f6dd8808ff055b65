"""Replies to scores. Every benchmark metric is the share of some groups with every answer right. No torch.

In order: reading which option a reply chooses, judging one reply, and scoring a benchmark.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rewards import read_answer
from tasks import Question

NUMBERS = (
    "zero one two three four five six seven eight nine ten"
    " eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty"
)
MME_REASONING = ("code_reasoning", "commonsense_reasoning", "numerical_calculation", "text_translation")
HEADLINE = {  # the metric reported as "score"
    "mmvp": "pair",
    "winoground": "group",
    "cola": "group",
    "triplets": "group",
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
BOOTSTRAP_SAMPLES = 2000
YES_NO = {"Yes": "", "No": ""}  # options whose labels say it all

Options = Mapping[str, str]  # label -> text
Verdict = tuple[str | None, bool]  # what a reply says (None if that cannot be read), and whether it is right


@dataclass(frozen=True)
class Item:
    question: Question
    unit: str  # the independent example that it is part of: what --limit keeps whole and intervals resample
    groups: dict[str, str]  # metric -> the group that it must be right with
    options: dict[str, str]  # label -> text
    rule: str = "option"  # or: number, exact, open, text, formula
    golds: Sequence[str] = ()  # for the last four: any one of these is right


def final_text(reply: str) -> str:
    """The answer block if there is one, else whatever follows the thinking."""
    if "<answer>" in reply:
        return read_answer(reply) or ""
    after_thinking = reply.split("</think>")[-1]
    return after_thinking.split("<think>")[0].strip()  # unfinished thinking is no answer


def only(found: Iterable[str]) -> str | None:
    """The one value that was found, however often. None if there are none or several."""
    distinct = set(found)
    return distinct.pop() if len(distinct) == 1 else None


def contains(text: str, phrase: str) -> bool:
    """As whole words or numbers: "1" is not in "12" or "1.5"."""
    if not phrase.strip(" ."):
        return False
    starts_whole = r"(?<!\w)(?<!\d[.,])"  # not the 5 of "15" or "1.5"
    not_negated = r"(?<!^-)(?<! -)"  # not the 5 of "-5"
    literal = re.escape(phrase.strip().rstrip("."))
    ends_whole = r"(?!\w|[.,]\d)"  # not the 5 of "50" or "5.1"
    pattern = starts_whole + not_negated + literal + ends_whole
    return re.search(pattern, text, re.IGNORECASE) is not None


# Reading an option. A rule gives the label that a text chooses, or None if it cannot tell.


def read_option(reply: str, options: Options) -> str | None:
    """The label that a reply chooses, or None if it chooses none or several.

    >>> [read_option(reply, {"A": "cat", "B": "dog"}) for reply in ("A.", "(b)", "It is a dog", "A or B")]
    ['A', 'B', 'B', None]
    >>> read_option("The second image.", {"First": "", "Second": ""})
    'Second'
    """
    text = final_text(reply).replace("*", "").strip()
    if any(len(label) > 1 for label in options):
        return named_word(text, options)
    rules = [  # the surest first
        letter_alone,
        stated_letter,
        leading_letter,
        closing_letter,
        pointed_letter,
        option_text,
    ]
    for rule in rules:
        label = rule(text, options)
        if label is not None:
            return label
    return None


def named_word(text: str, options: Options) -> str | None:
    """The labels are words, such as Yes and No, and the text holds just one of them.

    >>> named_word("Image 2 fits.", {"First": "", "Second": ""})
    'Second'
    """
    text = re.sub(r"(?i)\b(?:2nd|image 2)\b", "second", text)
    text = re.sub(r"(?i)\b(?:1st|image 1)\b", "first", text)
    return only(label for label in options if contains(text, label))


def letter_alone(text: str, options: Options) -> str | None:
    """The text is a letter, with at most some punctuation.

    >>> letter_alone("(b).", {"A": "cat", "B": "dog"})
    'B'
    """
    letter = any_letter(options)
    match = re.fullmatch(rf"(?i)\W*({letter})\W*", text)
    return match[1].upper() if match else None


def stated_letter(text: str, options: Options) -> str | None:
    """The text says what the answer is. If it says so twice, the last time counts.

    >>> stated_letter("A is wrong, so the answer is (b).", {"A": "cat", "B": "dog"})
    'B'
    >>> stated_letter("The answer is A large dog.", {"A": "cat", "B": "dog"}) is None
    True
    """
    letter = any_letter(options)
    subject = r"(?:answer|correct (?:option|choice))"
    opening = rf"(?i:{subject}(?: is| would be|:)[:\s]*(?:option )?)"  # "The answer is option "
    bracketed = rf"[(\[]((?i:{letter}))[)\]]"  # "(b)"
    punctuated = rf"((?i:{letter}))(?=[.):]\s|[.)]?$)"  # "b. " or a final "b"
    not_a_word = r"(?![AI] (?!is|because)[a-z])"  # not "A large dog" or "I think"
    capital = rf"({not_a_word}{letter})\b"  # "B"
    no_hedge = rf"(?![)\]]?\s*(?:,|/|or|and)\s*[(\[]?{letter}\b)"  # not before " or B"
    statement = rf"{opening}(?:{bracketed}|{punctuated}|{capital}){no_hedge}"
    stated = find_letters(statement, text)
    return stated[-1] if stated else None


def leading_letter(text: str, options: Options) -> str | None:
    """The text opens with a letter, and lists no other.

    >>> leading_letter("B. A cat is not there.", {"A": "cat", "B": "dog"})
    'B'
    """
    text = without_quoted_options(text, options)
    letter = any_letter(options)
    set_apart = r"(?:[.):](?:\s|$)|\n|\.(?=\w\w))"  # what follows the B of "B) dog", "B\ndog" or "B.dog"
    match = re.match(rf"(?i)(?:option )?\(?({letter}){set_apart}", text)
    if not match:
        return None
    label = match[1].upper()
    others = listed_letters(text, options) - {label}
    return None if others else label


def closing_letter(text: str, options: Options) -> str | None:
    """The text names just one letter, and has it among its last four words.

    >>> closing_letter("A dog is there, so B", {"A": "cat", "B": "dog"})
    'B'
    """
    text = without_quoted_options(text, options)
    label = only(named_letters(text, options))
    last_words = words_of(text)[-4:]
    return label if label in last_words else None


def pointed_letter(text: str, options: Options) -> str | None:
    """The text points at just one letter. It names no other, or else says that it "is option" so-and-so.

    >>> pointed_letter("I pick (B), the one with a tail in it", {"A": "cat", "B": "dog"})
    'B'
    """
    text = without_quoted_options(text, options)
    letter = any_letter(options)
    opens_a_line = rf"^({letter})[.)] "  # "B) "
    bracketed = rf"\(((?i:{letter}))\)"  # "(b)"
    after_option = rf"ption ({letter})\b"  # "Option B" or "option B"
    pointed = find_letters(rf"(?m){opens_a_line}|{bracketed}|{after_option}", text)
    label = only(pointed)
    if label is None:
        return None
    names_no_other = len(named_letters(text, options)) == 1
    if names_no_other or f"is option {label}" in text:
        return label
    return None


def option_text(text: str, options: Options) -> str | None:
    """The text quotes just one option. If it is long or names several letters, it must be that option alone.

    >>> option_text("It is a hot dog.", {"A": "dog", "B": "hot dog"})
    'B'
    """
    text = without_quoted_options(text, options)
    options_length = sum(map(len, options.values()))
    is_long = len(text) > max(2 * options_length, 60)
    if is_long or len(named_letters(text, options)) > 1:
        whole = text.lower().strip(" .")
        return only(label for label in options if options[label].lower().strip(" .") == whole)

    quoted = {}
    for label, option in options.items():
        if contains(text, option):
            quoted[label] = option.lower()
    longest = []  # whoever quotes "hot dog" has not chosen "dog"
    for label, option in quoted.items():
        others = set(quoted.values()) - {option}
        if not any(option in other for other in others):
            longest.append(label)
    return only(longest)


def any_letter(options: Options) -> str:
    """A pattern for one of the labels, such as "[ABCD]"."""
    return "[" + "".join(options) + "]"


def find_letters(pattern: str, text: str) -> list[str]:
    """The letter of each match, as a capital. Each of the pattern's alternatives captures it."""
    return ["".join(captured).upper() for captured in re.findall(pattern, text)]


def without_quoted_options(text: str, options: Options) -> str:
    """An option quoted after its label may itself hold letters, which choose nothing.

    >>> without_quoted_options("B. 600 C. E.", {"B": "600 C. E.", "C": "700 C. E."}).strip()
    'B.'
    """
    for label, option in options.items():
        quotation = rf"(\b{label}[.):] *){re.escape(option.strip())}"
        text = re.sub(quotation, r"\1 ", text)
    return text


def listed_letters(text: str, options: Options) -> set[str]:
    """The letters that are written as in a list of options."""
    letter = any_letter(options)
    punctuated = rf"(?:^|(?<=\s))\(?({letter})[.):](?:\s|$)"  # "B. " or "B) "
    bracketed = rf"\(((?i:{letter}))\)"  # "(b)"
    return set(find_letters(f"{punctuated}|{bracketed}", text))


def named_letters(text: str, options: Options) -> set[str]:
    """The letters that are listed, or stand as words."""
    as_words = set(words_of(text)) & set(options)
    return as_words | listed_letters(text, options)


def words_of(text: str) -> list[str]:
    """The words without their punctuation, and without an opening "A" that is the article."""
    article = r"^A (?!is\b|or\b|and\b|because\b)(?=[a-z])"  # "A cat", not "A is right"
    text = re.sub(article, "", text)
    return re.sub(r"[.()\[\],:;!#{}]", " ", text).split()


# Judging one reply.


def judge(item: Item, reply: str, bare_word: bool = False) -> Verdict:
    """What the reply says (None if that cannot be read), and whether it is right."""
    text = final_text(reply)
    if item.rule == "option" and bare_word:
        read = only(label for label in item.options if label.lower() == text.lower())
    elif item.rule == "option":
        read = read_option(reply, item.options)
    elif item.rule == "number":
        read = read_number(text)
    elif item.rule == "exact":
        return judge_exact(reply, item.golds)
    elif item.rule == "open":
        return judge_open(text, item.golds)
    else:
        return judge_ocr(text, item.golds, item.rule)
    return read, read == item.question.answer


def read_number(text: str) -> str | None:
    """The first number, in digits.

    >>> read_number("There are two, not 3.")
    '2'
    """
    number_words = NUMBERS.split()
    for word in re.findall(r"[0-9]{1,9}|[a-z]+", text.lower()):
        if word in number_words:
            return str(number_words.index(word))
        if word.isdigit():
            return str(int(word))
    return None


def judge_exact(reply: str, golds: Sequence[str]) -> Verdict:
    """As training's validation: the answer equals a gold one, ignoring case. Without tags it may end in a full stop.

    >>> judge_exact("Three.", ["3", "three"]), judge_exact("<answer>3 or 4</answer>", ["3"])
    (('Three.', True), ('3 or 4', False))
    """
    text = final_text(reply)
    forms = {text} if "<answer>" in reply else {text, text.removesuffix(".")}
    right = any(form.casefold() == gold.casefold() for form in forms for gold in golds)
    return text or None, right


def judge_open(text: str, golds: Sequence[str]) -> Verdict:
    """Right if a short text, or what follows "the answer is", holds a gold answer.

    >>> judge_open("So the answer is about 3.43.", ["24/7", "3.43"])
    ('about 3.43.', True)
    """
    stated = re.split(r"(?i)answer(?: is|:)", text)[-1].strip()
    for gold in golds:
        is_short = len(stated) <= 2 * len(gold) + 26  # a long text could hold the gold by chance
        if contains(stated, gold) and is_short:
            return stated or None, True
    return stated or None, False


def judge_ocr(text: str, golds: Sequence[str], rule: str) -> Verdict:
    """OCRBench: right if the text holds a gold answer. A formula ignores spaces, and other text ignores case.

    >>> judge_ocr("It reads x + 1", ["x+1"], "formula")
    ('It reads x + 1', True)
    """

    def plain(written: str) -> str:
        if rule == "formula":
            return re.sub(r"[ \n]", "", written)
        return written.lower().replace("\n", " ")

    right = any(plain(gold.strip()) in plain(text) for gold in golds)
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
    return results | chosen_shares(items, reads)


def tally(items: Sequence[Item], right: Sequence[bool]) -> tuple[list[str], np.ndarray]:
    """The metrics' names, and [units, metrics, 2]: the groups that are wholly right, and all groups."""
    wholly_right: dict[tuple[str, str, str], bool] = {}
    for item, correct in zip(items, right, strict=True):
        for metric, group in item.groups.items():
            key = (item.unit, metric, group)
            wholly_right[key] = wholly_right.get(key, True) and correct

    units = sorted({unit for unit, _, _ in wholly_right})
    unit_index = {unit: index for index, unit in enumerate(units)}
    metrics = list(dict.fromkeys(metric for _, metric, _ in wholly_right))
    counts = np.zeros((len(units), len(metrics), 2))
    for (unit, metric, _), correct in wholly_right.items():
        counts[unit_index[unit], metrics.index(metric)] += (correct, 1)
    return metrics, counts


def tally_replies(items: Sequence[Item], replies: Sequence[str]) -> tuple[Sequence[str], np.ndarray]:
    right = []
    for item, reply in zip(items, replies, strict=True):
        _, correct = judge(item, reply)
        right.append(correct)
    return tally(items, right)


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


def resampled_table_3(predictions: Mapping[str, tuple[Sequence[Item], Sequence[str]]]) -> np.ndarray:
    """Table 3's average on those samples, from the items and replies of its three benchmarks."""
    draws = {}
    for benchmark, (items, replies) in predictions.items():
        metrics, counts = tally_replies(items, replies)
        draws[benchmark] = resampled(benchmark, metrics, counts)
    seven = [draws[benchmark][metric] for benchmark, metric in TABLE_3]  # [7, samples]
    return np.mean(seven, 0)


def difference(benchmark: str, items: Sequence[Item], first: Sequence[str], second: Sequence[str]) -> tuple[float, ...]:
    """The second replies' score less the first's, and the ends of its paired 95% interval."""
    metrics, first_counts = tally_replies(items, first)
    _, second_counts = tally_replies(items, second)
    before = figures(benchmark, metrics, first_counts.sum(0))["score"]
    after = figures(benchmark, metrics, second_counts.sum(0))["score"]
    draws_before = resampled(benchmark, metrics, first_counts)["score"]
    draws_after = resampled(benchmark, metrics, second_counts)["score"]
    low, high = np.percentile(draws_after - draws_before, [2.5, 97.5])
    return float(after - before), float(low), float(high)
