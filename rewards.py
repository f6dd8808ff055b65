"""The rule-based rewards (Eq. 3). They see the completion only, never the prompt."""

import math
import re

TAG = re.compile(r"</?(?:think|answer)>")
LAYOUT = re.compile(r"\s*<think>.*</think>\s*<answer>.*</answer>\s*", re.DOTALL)


def read_answer(completion: str) -> str | None:
    """What the only <answer> block holds. Two blocks are a hedge, and count as none.

    >>> read_answer("<think>Red is on the left.</think> <answer> B </answer>")
    'B'
    """
    if completion.count("<answer>") != 1 or completion.count("</answer>") != 1:
        return None
    match = re.search(r"<answer>(.*)</answer>", completion, re.DOTALL)
    return match[1].strip() if match else None


def accuracy_reward(completion: str, answer: str) -> float:
    """1 if the answer block equals the gold answer, ignoring case."""
    given = read_answer(completion)
    return float(given is not None and given != "" and given.casefold() == answer.strip().casefold())


def format_reward(completion: str) -> float:
    """1 for one <think> block, then one <answer> block, with only white space around them."""
    return float(len(TAG.findall(completion)) == 4 and LAYOUT.fullmatch(completion) is not None)


def score(completion: str, answer: str, format_weight: float = 1.0) -> dict[str, float]:
    """Eq. 3, as "reward", and its terms. Training logs the mean of every entry.

    >>> score("<think>Hm.</think><answer>No</answer>", "Yes", format_weight=0.5)
    {'accuracy': 0.0, 'format': 1.0, 'reward': 0.5}
    """
    terms = {"accuracy": accuracy_reward(completion, answer), "format": format_reward(completion)}
    terms["reward"] = terms["accuracy"] + format_weight * terms["format"]
    for name, value in terms.items():
        if not math.isfinite(value):
            raise ValueError(f"the {name} reward is {value} for the completion {completion!r}")
    return terms
