"""The rule-based rewards (Eq. 3). They see the completion only, never the prompt."""

import math
import re

from cr3.errors import UserError

TAG = re.compile(r"</?(?:think|answer)>")
ANSWER = re.compile(r"<answer>(.*)</answer>", re.DOTALL)
# Such as "<think>Red is on the left.</think> <answer>B</answer>".
LAYOUT = re.compile(r"\s*<think>.*</think>\s*<answer>.*</answer>\s*", re.DOTALL)


def read_answer(completion: str) -> str | None:
    """What the only <answer> block holds. Two blocks are a hedge, and count as none.

    >>> read_answer("<think>Red is on the left.</think> <answer> B </answer>")
    'B'
    """
    if completion.count("<answer>") != 1 or completion.count("</answer>") != 1:
        return None
    match = ANSWER.search(completion)
    return match[1].strip() if match else None


def accuracy_reward(completion: str, answer: str) -> float:
    """1 if the answer block equals the gold answer, ignoring case."""
    given = read_answer(completion)
    if not given:
        return 0.0
    return float(given.casefold() == answer.strip().casefold())


def format_reward(completion: str) -> float:
    """1 for one <think> block, then one <answer> block, with only white space around them."""
    if len(TAG.findall(completion)) != 4:
        return 0.0
    return float(LAYOUT.fullmatch(completion) is not None)


def score(completion: str, answer: str, format_weight: float = 1.0) -> dict[str, float]:
    """Eq. 3, as "reward", and its terms. `format_weight` is λ. Training logs the mean of every entry.

    If you add a term: Eq. 1 scales each group to a deviation of 1, so where the rest tie, a tiny term acts in full.

    >>> score("<think>Hm.</think><answer>No</answer>", "Yes", format_weight=0.5)
    {'accuracy': 0.0, 'format': 1.0, 'reward': 0.5}
    """
    terms = {}
    terms["accuracy"] = accuracy_reward(completion, answer)
    terms["format"] = format_reward(completion)
    terms["reward"] = terms["accuracy"] + format_weight * terms["format"]
    for name, value in terms.items():
        if not math.isfinite(value):
            raise UserError(f"the {name} reward is {value} for the completion {completion!r}")
    return terms
