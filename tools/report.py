"""One self-contained HTML page for one or more runs, finished or not.

python tools/report.py runs/demo                  # writes runs/demo/report.html
python tools/report.py runs/a runs/b --out both.html
"""

import argparse
import base64
import contextlib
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
import tasks

Record = dict[str, Any]
CURVES = {
    "reward": "reward", "accuracy": "accuracy reward", "format": "format reward", "length": "tokens a completion",
    "tied_groups": "share of groups that tie", "entropy": "entropy (nats a token)", "cut_off": "share cut off",
    "grad_norm": "gradient norm", "loss": "loss of the warm-up or SFT",
}  # fmt: skip
SHARES = ("accuracy", "format", "tied_groups", "cut_off")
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
    steps: list[Record]
    checks: list[Record]
    groups: list[Record]


def read_run(folder: Path, name: str) -> Run:
    def records(file: Path) -> list[Record]:  # a last line without its newline is still being written
        return [json.loads(line) for line in file.read_text().split("\n")[:-1] if line.strip()] if file.exists() else []

    if not (folder / "config.json").exists() or not (folder / "metrics.jsonl").exists():
        raise ValueError(f"{folder} has no config.json and metrics.jsonl: give the --out folder of train.py")
    metrics = records(folder / "metrics.jsonl")
    steps, checks = ([line for line in metrics if key in line] for key in ("phase", "val"))
    return Run(name, json.loads((folder / "config.json").read_text()), steps, checks, records(folder / "samples.jsonl"))


def new_figure(rows: int, columns: int, height: float) -> tuple[Any, Any]:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
    figure = Figure(figsize=(11, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def image_tag(file: io.BytesIO, codec: str, description: str, style: str) -> str:
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img class="{style}" alt="{text(description)}" src="data:image/{codec};base64,{data}">'


def embed(figure: Any, description: str) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=130)
    return image_tag(png, "png", description, "chart")


def training_chart(runs: Sequence[Run]) -> str:
    figure, grid = new_figure(3, 3, 6)
    for axes, (key, title) in zip(grid.flat, CURVES.items(), strict=True):
        for number, run in enumerate(runs):
            steps = [s for s in run.steps if s.get(key) is not None and not (key == "loss" and s["phase"] == "grpo")]
            x, y, reach = [s["step"] for s in steps], [s[key] for s in steps], len(steps) // 20
            axes.plot(x, y, ".", color=f"C{number}", alpha=0.3, markersize=4)
            smooth = [mean(y[max(0, i - reach) : i + reach + 1]) for i in range(len(y))]
            axes.plot(x, smooth, color=f"C{number}", label=run.name if key == "reward" else None)
        axes.set_title(title, fontsize=10)
        if key in SHARES:
            axes.set_ylim(-0.03, 1.03)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("step", fontsize=10)
    return embed(figure, "Training curves")


def validation_chart(runs: Sequence[Run]) -> str:
    names = list(dict.fromkeys(task for run in runs for check in run.checks for task in check["mix"]))
    if not names:
        return "<p>No validation yet.</p>"
    figure, grid = new_figure(2, len(names), 3.8)
    for (above, below), task in zip(grid.T, names, strict=True):
        for number, run in enumerate(runs):
            for axes, key, style in ((above, "val", "default"), (below, "mix", "steps-post")):
                points = [(check["step"], check[key][task]) for check in run.checks if task in check[key]]
                axes.plot(
                    [x for x, _ in points],
                    [y for _, y in points],
                    "o-",
                    color=f"C{number}",
                    drawstyle=style,
                    markersize=4,
                )
                axes.set_ylim(-0.03, 1.03)
        above.set_title(task)
        below.set_xlabel("step")
    grid[0, 0].set_ylabel("held-out accuracy")
    grid[1, 0].set_ylabel("share of the mix")
    return embed(figure, "Validation accuracy and mix for each task")


def time_chart(runs: Sequence[Run]) -> str:
    figure, grid = new_figure(1, 1, 1.1 + 0.35 * len(runs))
    for row, run in enumerate(runs):
        seconds = {phase: sum(step.get(f"{phase}_s", 0) for step in run.steps) for phase in PHASES}
        seconds["warm-up, SFT, other"] = sum(step.get("step_s", 0) for step in run.steps) - sum(seconds.values())
        seconds["validation"], left = sum(check.get("val_s", 0) for check in run.checks), 0.0
        for number, (phase, spent) in enumerate(seconds.items()):
            grid[0, 0].barh(row, spent / 60, left=left, color=f"C{number}", label=None if row else phase)
            left += spent / 60
    grid[0, 0].set_yticks(range(len(runs)), [run.name for run in runs])
    grid[0, 0].set_xlabel("minutes")
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    return embed(figure, "Where the time goes")


def text(value: object) -> str:
    return html.escape(str(value))


def thumbnail(path: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        image = tasks.load_image(Path(path))
        image.thumbnail((320, 320))
        image.save(jpeg := io.BytesIO(), "JPEG", quality=88)
        return image_tag(jpeg, "jpeg", Path(path).name, "photo")
    return f"<p>(the image {text(path)} is no longer there)</p>"


def show_group(group: Record) -> str:
    rows = "".join(
        f'<tr class="{"up" if advantage > 0 else "down" if advantage < 0 else ""}"><td>{reward:.2f}</td>'
        f'<td>{advantage:+.2f}</td><td class="text">{text(completion)}</td></tr>'
        for completion, reward, advantage in zip(
            group["completions"], group["rewards"], group["advantages"], strict=True
        )
    )
    return (
        f'<div class="group"><p><b>Step {text(group["step"])}, {text(group["task"])}.</b> '
        f"Right answer: {text(group['answer'])}</p>"
        f'{"".join(map(thumbnail, group["images"]))}<p class="text">{text(group["question"])}</p>'
        f"<table><tr><th>reward</th><th>advantage</th><th>completion</th></tr>{rows}</table></div>"
    )


def page(runs: Sequence[Run]) -> str:
    parts = ["<h1>CR³ training report</h1>"]
    for run in runs:
        done, planned = len(run.steps), run.config.get("steps", 0) + run.config.get("format_warmup", 0)
        scores = " → ".join(f"{mean(check['val'].values()):.0%}" for check in run.checks[:1] + run.checks[1:][-1:])
        parts.append(f"<p><b>{text(run.name)}</b>: {text(run.config.get('model'))}, {done} of {planned} steps")
        parts.append(f", held-out accuracy {scores}.</p>" if scores else ".</p>")
    parts += [
        "<h2>Validation, and the task mix that it sets</h2>",
        validation_chart(runs),
        "<h2>Training</h2>",
        training_chart(runs),
    ]
    parts += ["<h2>Where the time goes</h2>", time_chart(runs)]
    for run in runs:
        for when, groups in (("Early", run.groups[:2]), ("Late", run.groups[2:][-2:])):
            parts += [f"<h2>{when} groups of {text(run.name)}</h2>", *map(show_group, groups)] if groups else []
        parts.append(f"<details><summary>Settings of {text(run.name)}</summary>")
        parts.append(f'<p class="text">{text(json.dumps(run.config, indent=2))}</p></details>')
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>CR³ training report</title>'
    body = "".join(parts)
    return f'<!doctype html><html lang="en"><head>{head}<style>{STYLE}</style></head><body>{body}</body></html>\n'


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder; several are overlaid")
    parser.add_argument("--out", type=Path, help="the page (default: report.html in the first run's folder)")
    args = parser.parse_args(argv)
    out, names = args.out or args.runs[0] / "report.html", [folder.resolve().name for folder in args.runs]
    try:
        runs = [
            read_run(f, name if names.count(name) == 1 else str(f)) for f, name in zip(args.runs, names, strict=True)
        ]
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page(runs), "utf-8", "replace")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"The report is in {out}")


if __name__ == "__main__":
    main()
