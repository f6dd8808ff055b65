"""The pictures of docs/lesson.ipynb."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from PIL import Image
from torch import Tensor

import grpo
from rollout import Completion
from tasks import Question

WORSE_TO_BETTER = plt.get_cmap("PiYG")  # not red and blue, which are answers
PALE = Normalize(-4, 4)  # so that text on the colour can be read
CURVES = {"reward": "mean reward of the samples", "held_out": "accuracy on held-out questions", "entropy": "entropy"}


def show_questions(questions: Sequence[Question]) -> None:
    _, panels = plt.subplots(1, len(questions), figsize=(11, 3), layout="constrained")
    for panel, question in zip(panels, questions, strict=True):
        draw_question(panel, question)
    plt.show()


def show_group(question: Question, group: Sequence[Completion], rewards: Sequence[float], advantages: Tensor) -> None:
    columns = {
        "reward": [f"{reward:.0f}" for reward in rewards],
        "advantage": [f"{advantage:+.2f}" for advantage in advantages],
    }
    show_table(question, group, advantages, columns)


def show_moves(
    question: Question, group: Sequence[Completion], advantages: Tensor, before: Tensor, after: Tensor
) -> None:
    """`before` and `after` are the completions' probabilities."""
    columns = {
        "advantage": [f"{advantage:+.2f}" for advantage in advantages],
        "probability": [f"{old:.3f} → {new:.3f}" for old, new in zip(before, after, strict=True)],
    }
    show_table(question, group, advantages, columns)


def show_table(
    question: Question, group: Sequence[Completion], advantages: Tensor, columns: Mapping[str, Sequence[str]]
) -> None:
    """The drawing, and beside it a row for each completion, coloured by its advantage."""
    _, (left, right) = plt.subplots(1, 2, figsize=(11, 3), width_ratios=(1, 3), layout="constrained")
    draw_question(left, question)
    texts = [ascii(completion.text)[1:-1] for completion in group]
    table = right.table(
        cellText=list(zip(texts, *columns.values(), strict=True)),
        cellColours=[[WORSE_TO_BETTER(PALE(advantage))] * 3 for advantage in advantages.tolist()],
        colLabels=["completion", *columns],
        colWidths=[0.64, 0.16, 0.2],
        cellLoc="center",
        bbox=(0, 0, 1, 1),
    )
    table.auto_set_font_size(False)
    for cell in table.get_celld().values():
        cell.set_edgecolor("white")
        cell.set_text_props(parse_math=False)
    right.axis("off")
    plt.show()


def draw_question(panel: Axes, question: Question) -> None:
    with Image.open(str(question.images[0])) as image:
        panel.imshow(image)
    panel.set_title(f"{question.text}\nThe right answer is {question.answer}.", fontsize=9)
    panel.axis("off")


def show_curves(runs: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """A run is a record a step. Only some steps have "held_out"."""
    _, panels = plt.subplots(1, len(CURVES), figsize=(11, 3), layout="constrained")
    for panel, (key, title) in zip(panels, CURVES.items(), strict=True):
        for number, (name, records) in enumerate(runs.items()):
            points = [(record["step"], record[key]) for record in records if key in record]
            panel.plot(*zip(*points, strict=True), "--" if number else "-", label=name)
        panel.set(title=title, xlabel="GRPO step")
    panels[1].set_ylim(0, 1.05)
    panels[1].axhline(0.5, color="grey", linestyle=":", label="guessing")
    panels[1].legend(loc="lower right")
    panels[2].set_ylim(bottom=0)
    plt.show()


def show_clip() -> None:
    """One token's objective, as grpo.py computes it."""
    ratios = torch.linspace(0.5, 1.5, 101)
    one = torch.ones(1, 1)
    _, panels = plt.subplots(1, 2, figsize=(9, 2.8), layout="constrained")
    for panel, advantage in zip(panels, (1, -1), strict=True):
        losses = [grpo.grpo_loss((ratio * one).log(), one.log(), advantage * one, one) for ratio in ratios]
        panel.plot(ratios, ratios * advantage, ":", color="grey", label="ρ A")
        panel.plot(ratios, -torch.stack(losses), color=WORSE_TO_BETTER(0.5 + 0.4 * advantage), label="with the clip")
        panel.set(title=f"A = {advantage:+}", xlabel="ratio ρ", ylabel="objective", xticks=(0.5, 0.8, 1, 1.2, 1.5))
        panel.legend()
    plt.show()
