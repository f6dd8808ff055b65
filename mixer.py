"""How much of each task to train on: Eq. 4, and the fixed mixes that the paper compares it with."""

import math
import random
from collections.abc import Mapping
from statistics import mean

from cr3.errors import UserError


def task_proportions(scores: Mapping[str, float], alpha: float = 0.1) -> dict[str, float]:
    """Eq. 4: the worse a task's validation accuracy, the larger its share.

    Dividing the paper's fraction through by the product of all (s + alpha) leaves p_i ∝ 1 / (s_i + alpha).

    >>> task_proportions({"hard": 0.15, "fair": 0.4, "fine": 0.4}, alpha=0.1)
    {'hard': 0.5, 'fair': 0.25, 'fine': 0.25}
    """
    weights = {}
    for task, score in scores.items():
        weights[task] = 1 / max(score + alpha, 1e-12)  # with alpha = 0, the tasks that score 0 share everything
    return normalise(weights)


def remix(sizes: Mapping[str, int], accuracy: Mapping[str, float], alpha: float) -> dict[str, float]:
    """Eq. 4 for tasks with these numbers of rows: p_i ∝ n_i / (s_i + alpha). The paper's are equally large.

    A task without validation questions counts as average.

    >>> remix({"large": 90, "small": 10}, {"large": 0.5, "small": 0.5}, alpha=0.1)
    {'large': 0.9, 'small': 0.1}
    """
    average = mean(accuracy.values())
    scores = {task: accuracy.get(task, average) for task in sizes}
    shares = task_proportions(scores, alpha)
    return normalise({task: sizes[task] * shares[task] for task in sizes})


def first_mix(mixing: str, sizes: Mapping[str, int]) -> dict[str, float]:
    """The shares that --mixing starts with. A task that a fixed mix leaves out gets none.

    >>> first_mix("a=3,b=1", {"a": 10, "b": 10, "c": 10})
    {'a': 0.75, 'b': 0.25, 'c': 0.0}
    """
    if mixing == "dynamic":
        return normalise(sizes)
    if mixing == "uniform":
        return normalise(dict.fromkeys(sizes, 1.0))
    problem = f"--mixing {mixing}: give dynamic, uniform, or TASK=SHARE,... with tasks from {', '.join(sizes)}"
    spellings = {task.casefold(): task for task in sizes}
    weights = dict.fromkeys(sizes, 0.0)
    for entry in mixing.split(","):
        name, equals, number = entry.partition("=")
        try:
            task = spellings[name.strip().casefold()]
            weights[task] = float(number) if equals else 1.0
        except (KeyError, ValueError):
            raise UserError(problem) from None
    all_usable = all(0 <= weight < math.inf for weight in weights.values())
    if not (all_usable and any(weights.values())):
        raise UserError(problem)
    return normalise(weights)


def draw_tasks(mix: Mapping[str, float], count: int, rng: random.Random) -> list[str]:
    """`count` tasks, each within one of its expected number: evenly spaced points on the cumulative shares.

    >>> draw_tasks({"a": 0.75, "b": 0.25}, 4, random.Random(0))
    ['a', 'a', 'a', 'b']
    """
    drawn: list[str] = []
    edge = rng.random()  # where the points start
    for task, share in mix.items():
        edge += share * count
        points = int(edge) - len(drawn)
        drawn += [task] * points
    return drawn


def normalise(weights: Mapping[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {task: weight / total for task, weight in weights.items()}
