"""The report's charts, each an <img> that holds its PNG. An experiment has one colour in all its curves."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cr3.report import curves
from cr3.report.curves import Curve
from cr3.report.markup import image_tag, shortened
from cr3.report.runs import Run
from cr3.report.seeds import Experiment, by_experiment, names_of

SHARES = ("accuracy", "format", "tied_groups", "cut_off")
SHARE_LIMITS = (-0.03, 1.03)  # 0 to 1, and room for a marker
COLUMNS = 3
TASK_COLUMNS = 4
MAX_TASKS = 12  # that get a chart
MAX_CURVES = 30


def training_chart(runs: Sequence[Run]) -> str:
    titles = curves.chart_titles(runs)
    if not titles:
        return "<p>No training step yet.</p>"
    keys = list(titles)[:MAX_CURVES]
    experiments = by_experiment(runs)
    lines = math.ceil(len(keys) / COLUMNS)
    figure, grid = new_figure(lines, COLUMNS, height=0.3 + 1.8 * lines + legend_height(experiments))
    for axes, key in zip(grid.flat, keys, strict=False):
        plot_training(axes, experiments, key)
        axes.set_title(drawable(titles[key]), fontsize=10)
    hide_unused(grid, len(keys))
    add_legend(figure, experiments)
    figure.supxlabel("step", fontsize=10)
    return embed(figure, "Training curves") + left_out(len(titles), MAX_CURVES, "figures")


def plot_training(axes: Any, experiments: Sequence[Experiment], key: str) -> None:
    for number, experiment in enumerate(experiments):
        logged = [curves.training_curve(run, key) for run in experiment]
        for curve in logged:
            plot_curve(axes, curve, color=f"C{number}", linestyle="", marker=".", alpha=dot_opacity(logged), ms=4)
        plot_seeds(axes, list(map(curves.smoothed, logged)), color=f"C{number}")
    if key in SHARES:
        show_0_to_1(axes)


def dot_opacity(logged: Sequence[Curve]) -> float:
    """Fainter as they get more, so that lines and bands show through."""
    dots = sum(map(len, logged))
    return max(0.04, 0.3 * 100 / max(dots, 100))


def validation_chart(runs: Sequence[Run]) -> str:
    """For each task: its held-out accuracy above, and its share of the mix below."""
    all_tasks = curves.validated_tasks(runs)
    if not all_tasks:
        return "<p>No validation yet.</p>"
    tasks = all_tasks[:MAX_TASKS]
    experiments = by_experiment(runs)
    columns = min(len(tasks), TASK_COLUMNS)
    lines = math.ceil(len(tasks) / columns)
    figure, grid = new_figure(2 * lines, columns, height=3.8 * lines + legend_height(experiments))
    upper = grid[0::2]
    lower = grid[1::2]
    for above, below, task in zip(upper.flat, lower.flat, tasks, strict=False):
        plot_checks(above, experiments, "val", task, steps=False)
        plot_checks(below, experiments, "mix", task, steps=True)
        above.set_title(drawable(task))
        below.set_xlabel("step")
    for line in range(lines):
        upper[line, 0].set_ylabel("held-out accuracy")
        lower[line, 0].set_ylabel("share of the mix")
    hide_unused(upper, len(tasks))
    hide_unused(lower, len(tasks))
    add_legend(figure, experiments)
    return embed(figure, "Validation accuracy and mix for each task") + left_out(len(all_tasks), MAX_TASKS, "tasks")


def held_out_chart(runs: Sequence[Run]) -> str:
    """The mean accuracy of the tasks, and beside it each term of a user's reward."""
    all_terms = curves.held_out_terms(runs)
    terms = all_terms[: TASK_COLUMNS - 1]
    if not terms and len(curves.validated_tasks(runs)) < 2:  # validation_chart() shows it all
        return ""
    experiments = by_experiment(runs)
    figure, grid = new_figure(1, 1 + len(terms), height=2.6 + legend_height(experiments))
    for number, experiment in enumerate(experiments):
        plot_seeds(grid[0, 0], list(map(curves.accuracy_curve, experiment)), color=f"C{number}", marker="o")
        for axes, term in zip(grid[0, 1:], terms, strict=True):
            logged = [curves.task_curve(run, "val_terms", term) for run in experiment]
            plot_seeds(axes, logged, color=f"C{number}", marker="o")
    for axes, title in zip(grid.flat, ["accuracy", *terms], strict=True):
        axes.set(title=f"held-out {drawable(title)}", xlabel="step")
        show_0_to_1(axes)
    add_legend(figure, experiments)
    return embed(figure, "Held-out accuracy, and the reward's terms") + left_out(len(all_terms), len(terms), "terms")


def plot_checks(axes: Any, experiments: Sequence[Experiment], key: str, task: str, steps: bool) -> None:
    for number, experiment in enumerate(experiments):
        logged = [curves.task_curve(run, key, task) for run in experiment]
        plot_seeds(axes, logged, color=f"C{number}", marker="o", steps=steps)
    show_0_to_1(axes)


def plot_seeds(axes: Any, seeds: Sequence[Curve], color: str, marker: str = "", steps: bool = False) -> None:
    """One run is a line. Several are a thin line each, their mean, and a band of one standard deviation each way."""
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    style = {"color": color, "marker": marker, "drawstyle": "steps-post" if steps else "default"}
    if len(seeds) == 1:
        plot_curve(axes, seeds[0], markersize=4, **style)
        return
    for curve in seeds:
        plot_curve(axes, curve, markersize=2, linewidth=0.6, **style)
    shared = curves.shared_steps(seeds)
    values = np.array([[curve[step] for step in shared] for curve in seeds], float)  # [runs, steps]
    mean = values.mean(0)
    spread = values.std(0, ddof=1)
    axes.plot(shared, mean, markersize=4, linewidth=2, zorder=3, **style)
    axes.fill_between(
        shared, mean - spread, mean + spread, color=color, alpha=0.2, lw=0, step="post" if steps else None
    )


def plot_curve(axes: Any, curve: Curve, **style: Any) -> None:
    axes.plot(np.array(list(curve), float), np.array(list(curve.values()), float), **style)


def show_0_to_1(axes: Any) -> None:
    """And more where a curve needs it: a user's reward may give these names any range."""
    low, high = SHARE_LIMITS
    for line in axes.lines:
        low = np.min(line.get_ydata() - 0.03, initial=low)
        high = np.max(line.get_ydata() + 0.03, initial=high)
    axes.set_ylim(low, high)


def time_chart(runs: Sequence[Run]) -> str:
    """A stacked bar for each run."""
    figure, grid = new_figure(1, 1, height=1.1 + 0.35 * len(runs))
    axes = grid[0, 0]
    for position, run in enumerate(runs):
        left = 0.0
        for number, (phase, seconds) in enumerate(curves.seconds_spent(run).items()):
            minutes = seconds / 60
            label = phase if position == 0 else None  # once in the legend
            axes.barh(position, minutes, left=left, color=f"C{number}", label=label)
            left += minutes
    axes.set_yticks(range(len(runs)), [drawable(run.name) for run in runs])
    axes.invert_yaxis()
    axes.set_xlabel("minutes")
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    return embed(figure, "Where the time goes")


def new_figure(rows: int, columns: int, height: float) -> tuple[Any, Any]:
    """A figure, and its grid of axes."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams["text.parse_math"] = False  # a name may hold dollar signs
    matplotlib.rcParams["text.usetex"] = False
    matplotlib.rcParams["axes.spines.top"] = False
    matplotlib.rcParams["axes.spines.right"] = False
    figure = Figure(figsize=(11, height), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    return figure, grid


def hide_unused(grid: Any, used: int) -> None:
    for axes in grid.flat[used:]:
        axes.set_axis_off()


def add_legend(figure: Any, experiments: Sequence[Experiment]) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], color=f"C{number}") for number in range(len(experiments))]
    legend = figure.legend(handles, ["name"] * len(handles), loc="outside upper center", ncols=2, frameon=False)
    for label, experiment in zip(legend.get_texts(), experiments, strict=True):
        name = drawable(names_of(experiment))
        if len(experiment) > 1:
            name += f" (mean ± s.d. of {len(experiment)} seeds)"
        label.set_text(name)  # legend() itself may leave out a name that starts with "_"


def legend_height(experiments: Sequence[Experiment]) -> float:
    return 0.25 * math.ceil(len(experiments) / 2)


def drawable(name: str) -> str:
    """A name that fits a chart. A character that the font lacks becomes its code, where it would be an empty box."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    font = get_font(findfont(FontProperties()))
    shown = ""
    for character in shortened(name, 36):
        in_font = character.isprintable() and font.get_char_index(ord(character))
        shown += character if in_font else ascii(character)[1:-1]
    return shortened(shown, 36)


def left_out(count: int, most: int, things: str) -> str:
    return f"<p>The first {most} of {count} {things} are charted.</p>" if count > most else ""


def embed(figure: Any, description: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    return image_tag(png, "png", description, "chart")
