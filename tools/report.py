"""One self-contained HTML page for one or more runs, finished or not.

python tools/report.py runs/demo                  # writes runs/demo/report.html
python tools/report.py runs/a runs/b --out both.html
python tools/report.py runs/a runs/before runs/after   # folders of evaluate.py stand side by side

Runs that differ only in --seed are shown as their mean and standard deviation.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from statistics import fmean

from cr3 import outputs
from cr3.data.records import Record
from cr3.errors import reported
from cr3.outputs import user_path
from cr3.report import curves, seeds
from cr3.report.charts import held_out_chart, time_chart, training_chart, validation_chart
from cr3.report.curves import Curve
from cr3.report.evaluations import show_evaluations
from cr3.report.markup import document, shortened, table, text, thumbnail
from cr3.report.runs import Run, read_run
from cr3.report.seeds import Experiment
from cr3.stored.runs import is_run

TITLE = "CR³ training report"


def page(runs: Sequence[Run], evaluations: str = "") -> str:
    if not runs:
        return document(TITLE, evaluations)
    experiments = seeds.by_experiment(runs)
    parts = list(map(show_summary, runs))
    parts += map(show_seeds, seeds.alike(runs))
    parts += [
        show_differences(experiments),
        evaluations,
        "<h2>Validation, and the task mix that it sets</h2>",
        show_accuracies(experiments, curves.validated_tasks(runs)),
        show_terms(experiments),
        held_out_chart(runs),
        validation_chart(runs),
        "<h2>Training</h2>",
        training_chart(runs),
        "<h2>Where the time goes</h2>",
        time_chart(runs),
    ]
    for run in runs:
        parts.append(show_samples(run))
        parts.append(show_settings(run))
    return document(TITLE, "".join(parts))


def show_summary(run: Run) -> str:
    """The model, how far it got, and its first and last validation."""
    model = run.config.get("model")
    planned = (run.config.get("steps") or 0) + (run.config.get("format_warmup") or 0)
    summary = f"<b>{text(run.name)}</b>: {text(model)}, {len(run.steps)} of {planned} steps"
    curve = curves.accuracy_curve(run)
    accuracies = [f"{curve[step]:.0%}" for step in first_and_last(list(curve))]
    if accuracies:
        summary += ", held-out accuracy " + " → ".join(accuracies)
    return f"<p>{summary}.</p>"


def first_and_last(steps: Sequence[int]) -> Sequence[int]:
    return [steps[0], steps[-1]] if len(steps) > 2 else steps


def show_seeds(runs: Sequence[Run]) -> str:
    """How these runs, which have one recipe, are averaged, or why they are not."""
    if len(runs) == 1:
        return ""
    names = f"<b>{text(seeds.names_of(runs))}</b>"
    listed = text(", ".join(seeds.seeds_of(runs)))
    if seeds.repeats_a_seed(runs):
        return f"<p>{names} have the same settings, but are not averaged, because a seed is repeated ({listed}).</p>"
    return (
        f"<p>{names} differ only in seed ({listed}). They are shown as the mean of {len(runs)} runs ± their sample "
        "standard deviation, at the steps that all of them have logged. A thin line is one run.</p>"
    )


def show_differences(experiments: Sequence[Experiment]) -> str:
    configs = [experiment[0].config for experiment in experiments]
    lines = []
    for name in seeds.differences(configs):
        values = [str(seeds.recipe(config).get(name, "")) for config in configs]
        lines.append([name, *(shortened(value, 80) for value in values)])
    if not lines:
        return ""
    return "<h2>What differs</h2>" + table(["in config.json", *map(seeds.names_of, experiments)], lines)


def show_accuracies(experiments: Sequence[Experiment], tasks: Sequence[str]) -> str:
    """A column for each experiment, and a line for each task."""
    if not tasks:
        return ""
    overall = [list(map(curves.accuracy_curve, experiment)) for experiment in experiments]
    lines = [
        ["at step", *map(steps_compared, overall)],
        ["mean of the tasks", *map(before_and_after, overall)],
    ]
    for task in tasks:
        line = [task]
        for experiment in experiments:
            line.append(before_and_after([curves.task_curve(run, "val", task) for run in experiment]))
        lines.append(line)
    return table(["held-out accuracy, %", *map(seeds.names_of, experiments)], lines)


def show_terms(experiments: Sequence[Experiment]) -> str:
    """The held-out means of the terms of a user's reward."""
    lines = []
    for term in curves.held_out_terms([run for experiment in experiments for run in experiment]):
        lines.append([term])
        for experiment in experiments:
            by_seed = [curves.task_curve(run, "val_terms", term) for run in experiment]
            steps = first_and_last(curves.shared_steps(by_seed))
            lines[-1].append(" → ".join(f"{fmean(curve[step] for curve in by_seed):.3f}" for step in steps))
    return table(["held-out mean", *map(seeds.names_of, experiments)], lines) if lines else ""


def steps_compared(accuracies: Sequence[Curve]) -> str:
    steps = first_and_last(curves.shared_steps(accuracies))
    return " → ".join(map(str, steps))


def before_and_after(accuracies: Sequence[Curve]) -> str:
    """From a curve for each seed, such as "51.4 ± 2.0 → 86.1 ± 1.0"."""
    figures = []
    for step in first_and_last(curves.shared_steps(accuracies)):
        figures.append(seeds.mean_and_spread([100 * curve[step] for curve in accuracies]))
    return " → ".join(figures)


def show_samples(run: Run) -> str:
    """The first two groups, and the last two of the others."""
    early = run.groups[:2]
    late = run.groups[2:][-2:]
    parts = []
    for when, groups in (("Early", early), ("Late", late)):
        if groups:
            parts.append(f"<h2>{when} groups of {text(run.name)}</h2>")
            parts += map(show_group, groups)
    return "".join(parts)


def show_settings(run: Run) -> str:
    settings = json.dumps(run.config, indent=2)
    title = f"<summary>Settings of {text(run.name)}</summary>"
    return f'<details>{title}<p class="text">{text(settings)}</p></details>'


def show_group(group: Record) -> str:
    """A question, and a table of its completions."""
    rows = ""
    scored = zip(group["completions"], group["rewards"], group["advantages"], strict=True)
    for completion, reward, advantage in scored:
        rows += show_completion(completion, reward, advantage)
    images = "".join(map(thumbnail, group.get("images", [])))
    return (
        '<div class="group">'
        f"<p><b>Step {text(group['step'])}, {text(group['task'])}.</b> "
        f"Right answer: {show_answer(group['answer'])}</p>"
        f"{images}"
        f'<p class="text">{text(group["question"])}</p>'
        "<table><tr><th>reward</th><th>advantage</th><th>completion</th></tr>"
        f"{rows}"
        "</table></div>"
    )


def show_answer(answer: object) -> str:
    accepted = answer if isinstance(answer, list) else [answer]
    return " <i>or</i> ".join(map(text, accepted))


def show_completion(completion: str, reward: float, advantage: float) -> str:
    if advantage > 0:
        style = "up"
    elif advantage < 0:
        style = "down"
    else:
        style = ""
    return (
        f'<tr class="{style}">'
        f"<td>{reward:.2f}</td>"
        f"<td>{advantage:+.2f}</td>"
        f'<td class="text">{text(completion)}</td>'
        "</tr>"
    )


def titled(folders: Sequence[Path]) -> dict[str, Path]:
    """Each folder once, by its name or, where two share that, by its path."""
    given = {folder.resolve(): folder for folder in folders}
    names = [folder.name for folder in given]
    return {
        name if names.count(name) == 1 else str(folder): folder
        for folder, name in zip(given.values(), names, strict=True)
    }


@reported()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=user_path, nargs="+", metavar="RUN", help="an --out of train.py or of evaluate.py")
    parser.add_argument("--out", type=user_path, help="the page (default: report.html in the first run's folder)")
    args = parser.parse_args(argv)
    out = args.out or args.runs[0] / "report.html"
    outputs.Folder(out.parent, "report").check([out.name])
    given = titled(args.runs)
    scored = {title: folder for title, folder in given.items() if (folder / "results.json").exists()}
    runs = [read_run(folder, title) for title, folder in given.items() if title not in scored or is_run(folder)]
    outputs.write(out, page(runs, show_evaluations(scored)).encode("utf-8", "replace"), "report")
    print(f"The report is in {out}")


if __name__ == "__main__":
    main()
