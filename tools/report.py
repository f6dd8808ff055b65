"""One self-contained HTML page for one or more runs, finished or not.

python tools/report.py runs/demo                  # writes runs/demo/report.html
python tools/report.py runs/a runs/b --out both.html
"""

import argparse
import base64
import html
import io
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from internals.images import load_image

Record = dict[str, Any]
CURVES = {  # a key of metrics.jsonl -> its chart's title
    "reward": "reward",
    "accuracy": "accuracy reward",
    "format": "format reward",
    "length": "tokens a completion",
    "tied_groups": "share of groups that tie",
    "entropy": "entropy (nats a token)",
    "cut_off": "share cut off",
    "grad_norm": "gradient norm",
    "loss": "loss of the warm-up or SFT",
}
SHARES = ("accuracy", "format", "tied_groups", "cut_off")
SHARE_LIMITS = (-0.03, 1.03)  # 0 to 1, and room for a marker
PHASES = ("prepare", "prefill", "decode", "update")
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #222 }
.chart { width: 100% } h2 { margin: 1.2em 0 .3em } table { border-collapse: collapse }
td, th { padding: 2px 10px; text-align: left; vertical-align: top }
.group { border: 1px solid #ddd; border-radius: 6px; padding: .2em 1em .8em; margin: 1em 0 }
.group img { max-height: 160px; margin-right: 8px; border: 1px solid #ddd }
.text { white-space: pre-wrap; overflow-wrap: anywhere; font-family: ui-monospace, monospace; font-size: 13px }
.up { background: #e2f4e4 } .down { background: #fbe6e4 }
"""


@dataclass(frozen=True)
class Run:
    name: str
    config: Record
    steps: list[Record]  # the training steps of metrics.jsonl
    checks: list[Record]  # its validations
    groups: list[Record]  # samples.jsonl


def read_run(folder: Path, name: str) -> Run:
    config_file = folder / "config.json"
    metrics_file = folder / "metrics.jsonl"
    if not config_file.exists() or not metrics_file.exists():
        raise ValueError(f"{folder} has no config.json and metrics.jsonl: give the --out folder of train.py")
    metrics = read_log(metrics_file)
    return Run(
        name=name,
        config=json.loads(config_file.read_text()),
        steps=[record for record in metrics if "phase" in record],
        checks=[record for record in metrics if "val" in record],
        groups=read_log(folder / "samples.jsonl"),
    )


def read_log(file: Path) -> list[Record]:
    if not file.exists():
        return []
    lines = file.read_text().split("\n")
    finished = lines[:-1]  # a last line without its newline is still being written
    return [json.loads(line) for line in finished if line.strip()]


def new_figure(rows: int, columns: int, height: float) -> tuple[Any, Any]:
    """A figure, and its grid of axes."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams["text.parse_math"] = False  # a name may hold dollar signs
    matplotlib.rcParams["axes.spines.top"] = False
    matplotlib.rcParams["axes.spines.right"] = False
    figure = Figure(figsize=(11, height), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    return figure, grid


def image_tag(file: io.BytesIO, codec: str, description: str, style: str) -> str:
    data = base64.b64encode(file.getvalue()).decode()
    source = f"data:image/{codec};base64,{data}"
    return f'<img class="{style}" alt="{text(description)}" src="{source}">'


def embed(figure: Any, description: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    return image_tag(png, "png", description, "chart")


def training_chart(runs: Sequence[Run]) -> str:
    figure, grid = new_figure(3, 3, height=6)
    for axes, (key, title) in zip(grid.flat, CURVES.items(), strict=True):
        for number, run in enumerate(runs):
            color = f"C{number}"
            label = run.name if key == "reward" else None  # once in the legend
            steps, values = training_curve(run, key)
            axes.plot(steps, values, ".", color=color, alpha=0.3, markersize=4)
            axes.plot(steps, smoothed(values), color=color, label=label)
        axes.set_title(title, fontsize=10)
        if key in SHARES:
            axes.set_ylim(SHARE_LIMITS)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("step", fontsize=10)
    return embed(figure, "Training curves")


def training_curve(run: Run, key: str) -> tuple[list[int], list[float]]:
    """The steps that logged this key, and its values."""
    steps = []
    values = []
    for record in run.steps:
        if record.get(key) is None:
            continue
        if key == "loss" and record["phase"] == "grpo":
            continue
        steps.append(record["step"])
        values.append(record[key])
    return steps, values


def smoothed(values: Sequence[float]) -> list[float]:
    """A moving average over about a tenth of the values."""
    reach = len(values) // 20
    means = []
    for index in range(len(values)):
        start = max(0, index - reach)
        window = values[start : index + reach + 1]
        means.append(mean(window))
    return means


def validation_chart(runs: Sequence[Run]) -> str:
    """A column for each task: its held-out accuracy above, and its share of the mix below."""
    tasks = validated_tasks(runs)
    if not tasks:
        return "<p>No validation yet.</p>"
    figure, grid = new_figure(2, len(tasks), height=3.8)
    for (above, below), task in zip(grid.T, tasks, strict=True):
        plot_checks(above, runs, "val", task, drawstyle="default")
        plot_checks(below, runs, "mix", task, drawstyle="steps-post")
        above.set_title(task)
        below.set_xlabel("step")
    grid[0, 0].set_ylabel("held-out accuracy")
    grid[1, 0].set_ylabel("share of the mix")
    return embed(figure, "Validation accuracy and mix for each task")


def validated_tasks(runs: Sequence[Run]) -> list[str]:
    """Each task once, in the order first seen."""
    tasks = []
    for run in runs:
        for check in run.checks:
            tasks += check["mix"]
    return list(dict.fromkeys(tasks))


def plot_checks(axes: Any, runs: Sequence[Run], key: str, task: str, drawstyle: str) -> None:
    for number, run in enumerate(runs):
        steps = []
        values = []
        for check in run.checks:
            if task in check[key]:
                steps.append(check["step"])
                values.append(check[key][task])
        axes.plot(steps, values, "o-", color=f"C{number}", drawstyle=drawstyle, markersize=4)
    axes.set_ylim(SHARE_LIMITS)


def time_chart(runs: Sequence[Run]) -> str:
    """A stacked bar for each run."""
    figure, grid = new_figure(1, 1, height=1.1 + 0.35 * len(runs))
    axes = grid[0, 0]
    for position, run in enumerate(runs):
        left = 0.0
        for number, (phase, seconds) in enumerate(seconds_spent(run).items()):
            minutes = seconds / 60
            label = phase if position == 0 else None  # once in the legend
            axes.barh(position, minutes, left=left, color=f"C{number}", label=label)
            left += minutes
    names = [run.name for run in runs]
    axes.set_yticks(range(len(runs)), names)
    axes.set_xlabel("minutes")
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    return embed(figure, "Where the time goes")


def seconds_spent(run: Run) -> dict[str, float]:
    seconds = {}
    for phase in PHASES:
        seconds[phase] = total(run.steps, f"{phase}_s")
    in_phases = sum(seconds.values())
    seconds["warm-up, SFT, other"] = total(run.steps, "step_s") - in_phases
    seconds["validation"] = total(run.checks, "val_s")
    return seconds


def total(records: Sequence[Record], key: str) -> float:
    return sum(record.get(key, 0) for record in records)


def text(value: object) -> str:
    return html.escape(str(value))


def thumbnail(path: str) -> str:
    jpeg = io.BytesIO()
    try:
        image = load_image(Path(path))
        image.thumbnail((320, 320))
        image.save(jpeg, "JPEG", quality=88)
    except (OSError, ValueError):
        return f"<p>(the image {text(path)} is no longer there)</p>"
    return image_tag(jpeg, "jpeg", Path(path).name, "photo")


def show_group(group: Record) -> str:
    """A question, and a table of its completions."""
    rows = ""
    scored = zip(group["completions"], group["rewards"], group["advantages"], strict=True)
    for completion, reward, advantage in scored:
        rows += show_completion(completion, reward, advantage)
    images = "".join(map(thumbnail, group["images"]))
    return (
        '<div class="group">'
        f"<p><b>Step {text(group['step'])}, {text(group['task'])}.</b> "
        f"Right answer: {text(group['answer'])}</p>"
        f"{images}"
        f'<p class="text">{text(group["question"])}</p>'
        "<table><tr><th>reward</th><th>advantage</th><th>completion</th></tr>"
        f"{rows}"
        "</table></div>"
    )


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


def show_summary(run: Run) -> str:
    """The model, how far it got, and its first and last validation."""
    model = run.config.get("model")
    planned = run.config.get("steps", 0) + run.config.get("format_warmup", 0)
    summary = f"<b>{text(run.name)}</b>: {text(model)}, {len(run.steps)} of {planned} steps"
    checks = run.checks
    if len(checks) > 2:
        checks = [checks[0], checks[-1]]
    accuracies = []
    for check in checks:
        accuracy = mean(check["val"].values())
        accuracies.append(f"{accuracy:.0%}")
    if accuracies:
        summary += ", held-out accuracy " + " → ".join(accuracies)
    return f"<p>{summary}.</p>"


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


def page(runs: Sequence[Run]) -> str:
    parts = ["<h1>CR³ training report</h1>"]
    for run in runs:
        parts.append(show_summary(run))
    parts += [
        "<h2>Validation, and the task mix that it sets</h2>",
        validation_chart(runs),
        "<h2>Training</h2>",
        training_chart(runs),
        "<h2>Where the time goes</h2>",
        time_chart(runs),
    ]
    for run in runs:
        parts.append(show_samples(run))
        parts.append(show_settings(run))
    body = "".join(parts)
    head = (
        '<meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        "<title>CR³ training report</title>"
        f"<style>{STYLE}</style>"
    )
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>\n'


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder; several are overlaid")
    parser.add_argument("--out", type=Path, help="the page (default: report.html in the first run's folder)")
    args = parser.parse_args(argv)
    out = args.out or args.runs[0] / "report.html"
    names = [folder.resolve().name for folder in args.runs]
    try:
        runs = []
        for folder, name in zip(args.runs, names, strict=True):
            if names.count(name) > 1:
                name = str(folder)
            runs.append(read_run(folder, name))
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page(runs), "utf-8", "replace")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"The report is in {out}")


if __name__ == "__main__":
    main()
