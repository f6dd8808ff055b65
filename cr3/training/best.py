"""The best checkpoint: the one whose validation accuracy, averaged over the tasks, is highest."""

from collections.abc import Collection, Iterable
from pathlib import Path
from statistics import mean
from typing import Any

Accuracies = dict[int, float]  # by step


def accuracies_in(records: Iterable[dict[str, Any]]) -> Accuracies:
    """From lines of metrics.jsonl."""
    return {record["step"]: mean(record["val"].values()) for record in records if "val" in record}


def best_step(accuracies: Accuracies, candidates: Collection[int]) -> int | None:
    """Of equals, the earliest.

    >>> best_step({0: 0.9, 2: 0.5, 4: 0.7, 6: 0.7}, candidates=[2, 4, 5, 6])
    4
    """
    validated = sorted(step for step in accuracies if step in candidates)
    return max(validated, key=accuracies.__getitem__, default=None)


def announcement(accuracies: Accuracies, step: int, checkpoints: Path) -> str:
    line = f"The best checkpoint is {checkpoints / f'step-{step}'}, with {accuracies[step]:.1%} on validation"
    overall = best_step(accuracies, accuracies)
    if overall is None or accuracies[overall] == accuracies[step]:
        return line
    better = f"step {overall}, which was not kept," if overall else "the untrained model"
    return f"{line}; {better} had {accuracies[overall]:.1%}"
