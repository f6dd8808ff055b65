"""The lesson's rewards, for --reward tools/lesson_rewards.py:NAME. cr3 adds each completion's true accuracy."""

from typing import Any

from rewards import accuracy_reward


def answer_alone(completion: str, row: dict[str, Any]) -> dict[str, float]:
    """Only the answer is paid for. Whether the thought is true of the drawing is just logged."""
    thought = completion.removeprefix("<think>").partition("</think>")[0]
    return {"reward": accuracy_reward(completion, row["answer"]), "true_thought": thought.split() == row["facts"]}


def mentions(completion: str, row: dict[str, Any]) -> dict[str, float]:
    """Lenient, so that a model can learn with no warm-up: the right word counts anywhere. Find the hole."""
    return {"reward": row["answer"] in completion}
