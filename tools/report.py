"""One self-contained HTML page for one or more runs, finished or not. cr3/report/page.html is its template.

python tools/report.py runs/demo                  # writes runs/demo/report.html
python tools/report.py runs/a runs/b --out both.html
python tools/report.py runs/a runs/before runs/after   # folders of evaluate.py stand side by side

Runs that differ only in --seed are shown as their mean and standard deviation.
"""

import argparse
import base64
import io
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from cr3 import outputs
from cr3.data.images import load_image
from cr3.data.records import Record, read_json, read_text
from cr3.errors import UserError, reported
from cr3.evaluation.saved import ASKED, PROTOCOL
from cr3.outputs import user_path
from cr3.report import comparison
from cr3.report.comparison import differing_keys, is_figure, mean_and_spread, recipe
from cr3.stored.runs import is_run, overall_accuracy

COLOURS = "#1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #7f7f7f #bcbd22 #17becf".split()
PHASES = ("prepare_s", "prefill_s", "decode_s", "update_s")
UNCHARTED = (*"step lr skipped max_length logprob_gap clip_fraction peak_gb step_s".split(), *PHASES)
SHARES = ("accuracy", "format", "tied_groups", "cut_off")  # their charts show all of 0 to 1
SETTINGS = {*ASKED, *PROTOCOL, "reader"} - {"cut_off"}  # of an evaluation. The rest of results.json was scored
NUMBER = (int, float)
GROUP = {"step": NUMBER, "task": object, "question": object, "answer": object}  # a line of samples.jsonl
GROUP |= {"images": list, "completions": list, "rewards": list, "advantages": list}

Curve = dict[int, float]  # step -> value
Key = tuple[str, str]  # a curve's kind and name, such as ("training", "reward"), or ("val", "count") for a task
ACCURACY = ("overall", "accuracy")


@dataclass(frozen=True)
class Run:
    name: str
    config: Record
    curves: dict[Key, Curve]
    groups: list[Record]  # of samples.jsonl

    def curve(self, key: Key) -> Curve:
        return self.curves.get(key, {})


Experiment = list[Run]  # one run for each seed


# Reading a run


def read_run(folder: Path, name: str) -> Run:
    if not (folder / "config.json").exists() or not (folder / "metrics.jsonl").exists():
        mend = "give the --out folder of train.py, or of an evaluate.py that has finished"
        raise UserError(f"{folder} has no config.json and metrics.jsonl: {mend}")
    config = {"steps": 0, "format_warmup": 0} | read_json(folder / "config.json")
    check(f"{folder / 'config.json'}", config, {"steps": NUMBER, "format_warmup": NUMBER})

    curves: dict[Key, Curve] = defaultdict(dict)
    for source, record in read_log(folder / "metrics.jsonl"):
        check(source, record, {"step": NUMBER})
        for key, value in figures_of(source, record):
            if is_figure(value):
                curves[key][record["step"]] = value

    groups = []
    for source, group in read_log(folder / "samples.jsonl"):
        check(source, group, GROUP)
        for column in ("rewards", "advantages"):
            if [isinstance(value, NUMBER) for value in group[column]] != [True] * len(group["completions"]):
                raise UserError(f'{source}: "{column}" should hold a number for each completion. Mend that line')
        groups.append(group)
    return Run(name, config, dict(curves), groups)


def read_log(file: Path) -> Iterator[tuple[str, Any]]:
    """A missing file has no lines, and a last one that is still being written is passed over."""
    lines = read_text(file).split("\n") if file.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            yield f"{file}:{number}", json.loads(line)
        except (ValueError, RecursionError):
            is_torn = number == len(lines) and line.startswith("{")
            if line.strip() and not is_torn:
                raise UserError(f"{file}:{number}: not valid JSON. Mend or remove that line") from None


def check(source: str, record: Any, kinds: Mapping[str, Any]) -> None:
    if not isinstance(record, dict):
        raise UserError(f"{source}: not a JSON object. Mend or remove that line")
    for key, kind in kinds.items():
        if key not in record or not isinstance(record[key], kind):
            raise UserError(f'{source}: "{key}" is missing, or is not what train.py writes there. Mend it')


def figures_of(source: str, record: Record) -> Iterator[tuple[Key, Any]]:
    """What a line of metrics.jsonl adds to the curves. One with a phase is a step, and any other a validation."""
    if "phase" in record:
        yield from ((("seconds", name), record.get(name)) for name in ("step_s", *PHASES))
        for name, value in record.items():
            if name not in UNCHARTED and (name, record["phase"]) != ("loss", "grpo"):  # near 0 however the run goes
                yield ("training", name), value
        return
    record = {"val_terms": {}, "mix": {}} | record
    check(source, record, dict.fromkeys(("val", "val_count", "val_terms", "mix"), dict))
    try:
        yield ACCURACY, overall_accuracy(record)
    except (KeyError, TypeError, ZeroDivisionError):
        raise UserError(f'{source}: "val" and "val_count" should hold a number for each task. Mend that line') from None
    yield ("val_terms", "reward"), record.get("val_reward")
    yield ("val_terms", "format"), record.get("val_format")
    yield ("seconds", "val_s"), record.get("val_s")
    for kind in ("val", "val_terms", "mix"):
        yield from (((kind, name), value) for name, value in record[kind].items())


def by_experiment(runs: Sequence[Run]) -> list[Experiment]:
    """Runs with one recipe go together, unless a seed is repeated: then something else must set them apart."""
    by_recipe = defaultdict(list)
    for run in runs:
        by_recipe[recipe_of(run)].append(run)
    experiments = []
    for alike in by_recipe.values():
        seeds = {str(run.config.get("seed", 0)) for run in alike}
        experiments += [alike] if len(seeds) == len(alike) else [[run] for run in alike]
    return experiments


def recipe_of(run: Run) -> str:
    return json.dumps(recipe(run.config), sort_keys=True)


# What the template calls


def shared_steps(curves: Sequence[Curve]) -> list[int]:
    """Those that every curve has. A mean of fewer runs at later steps would jump where a run ends."""
    return [step for step in curves[0] if all(step in curve for curve in curves)]


def before_and_after(experiment: Experiment, key: Key) -> dict[str, str]:
    """The first and the last validation that all seeds have, and the change seed by seed. Accuracies are in %."""
    curves = [run.curve(key) for run in experiment]
    steps = shared_steps(curves)
    if len(steps) > 2:
        steps = [steps[0], steps[-1]]
    scale, digits = (1, ".3f") if key[0] == "val_terms" else (100, ".1f")
    values = [scale * np.array([curve[step] for curve in curves]) for step in steps]  # [2 at most][seeds]
    return {
        "steps": " → ".join(map(str, steps)),
        "values": " → ".join(mean_and_spread(each.tolist(), digits) for each in values),
        "change": mean_and_spread((values[1] - values[0]).tolist(), f"+{digits}") if len(steps) == 2 else "",
    }


def chart(experiments: Sequence[Experiment], key: Key) -> str:
    """A PNG. Its title and legend are in the page, so that no user's text is drawn."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.5, 2))
    axes = figure.add_axes((0.17, 0.13, 0.8, 0.84))
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(axis="x", integer=True, nbins=5, min_n_ticks=1)
    kind, name = key
    for number, experiment in enumerate(experiments):
        curves = [run.curve(key) for run in experiment]
        style = {"color": COLOURS[number % len(COLOURS)], "drawstyle": "steps-post" if kind == "mix" else "default"}
        if kind == "training":
            for curve in curves:
                opacity = max(0.04, 30 / max(len(curve) * len(curves), 100))  # fainter as the dots get more
                axes.plot(list(curve), list(curve.values()), ".", alpha=opacity, markersize=4, color=style["color"])
            plot_seeds(axes, list(map(smoothed, curves)), style)
        else:
            plot_seeds(axes, curves, style | {"marker": "."})
    if kind in ("val", "mix") or name in SHARES:
        axes.update_datalim([(0, 0), (0, 1)], updatex=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=150)
    return base64.b64encode(png.getvalue()).decode()


def plot_seeds(axes: Any, curves: Sequence[Curve], style: dict[str, str]) -> None:
    """Their mean. Several also get a thin line each, and a band of one standard deviation each way."""
    steps = shared_steps(curves)
    values = np.array([[curve[step] for step in steps] for curve in curves], float)  # [seeds, steps]
    mean = values.mean(0)
    if len(curves) > 1:
        for curve in curves:
            axes.plot(list(curve), list(curve.values()), linewidth=0.6, markersize=2, **style)
        spread = values.std(0, ddof=1)
        step = "post" if style["drawstyle"] == "steps-post" else None
        axes.fill_between(steps, mean - spread, mean + spread, color=style["color"], alpha=0.2, lw=0, step=step)
    axes.plot(steps, mean, linewidth=2, **style)


def smoothed(curve: Curve) -> Curve:
    """A moving average over about a tenth of the steps."""
    reach = len(curve) // 20
    sums = list(accumulate(curve.values(), initial=0.0))  # sums[n] is that of the first n values
    means = {}
    for index, step in enumerate(curve):
        start = max(0, index - reach)
        end = min(len(curve), index + reach + 1)
        means[step] = (sums[end] - sums[start]) / (end - start)
    return means


def thumbnail(path: str) -> str:
    """A JPEG, or nothing if the image is no longer there."""
    try:
        image = load_image(Path(path))
    except UserError:
        return ""
    image.thumbnail((320, 320))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=88)
    return base64.b64encode(jpeg.getvalue()).decode()


def evaluations_of(folders: Mapping[str, Path]) -> dict[str, dict[str, Record]]:
    """Benchmark -> folder's title -> its column. Differences are from the first folder that has the benchmark."""
    tables: dict[str, dict[str, Record]] = defaultdict(dict)
    for title, folder in folders.items():
        for name, result in comparison.results_of(folder).items():
            first = folders[next(iter(tables[name]), title)]
            score, gap = comparison.intervals(name, folder, first)
            scored = {key: result[key] for key in result if key not in SETTINGS and key.partition("_")[0] != "score"}
            tables[name][title] = {
                "score": score,
                "gap": gap or comparison.why_unpaired(name, folder, first),
                "scored": scored,
                "set": {key: result[key] for key in result if key in SETTINGS},
            }
    return tables


def unique(lists: Iterable[Iterable[Any]]) -> list[Any]:
    """Each item once, in the order first seen."""
    return list(dict.fromkeys(item for each in lists for item in each))


# The command


def page(runs: Sequence[Run], evaluations: Mapping[str, Path]) -> str:
    loader = jinja2.PackageLoader("cr3.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    for function in (before_and_after, chart, thumbnail, unique, product, recipe, differing_keys, json.dumps):
        environment.globals[function.__name__] = function
    experiments = by_experiment(runs)
    return environment.get_template("page.html").render(
        runs=runs,
        experiments=experiments,
        repeats_a_seed=len(experiments) > len(set(map(recipe_of, runs))),
        keys=unique(run.curves for run in runs),
        differences=comparison.differences([experiment[0].config for experiment in experiments]),
        evaluations=evaluations_of(evaluations),
        ACCURACY=ACCURACY,
        COLOURS=COLOURS,
        PHASES=PHASES,
    )


def titled(folders: Sequence[Path]) -> dict[str, Path]:
    """Each folder once, by its name or, where two share that, by its path."""
    given = {folder.resolve(): folder for folder in folders}
    names = [folder.name for folder in given]
    titles = {}
    for folder, name in zip(given.values(), names, strict=True):
        titles[name if names.count(name) == 1 else str(folder)] = folder
    return titles


@reported()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=user_path, nargs="+", metavar="RUN", help="an --out of train.py or of evaluate.py")
    parser.add_argument("--out", type=user_path, help="the page (default: report.html in the first run's folder)")
    args = parser.parse_args(argv)
    out = args.out or args.runs[0] / "report.html"
    outputs.Folder(out.parent, "report").check([out.name])
    given = titled(args.runs)
    evaluations = {title: folder for title, folder in given.items() if (folder / "results.json").exists()}
    runs = [read_run(folder, title) for title, folder in given.items() if title not in evaluations or is_run(folder)]
    outputs.write(out, page(runs, evaluations).encode("utf-8", "replace"), "report")
    print(f"The report is in {out}")


if __name__ == "__main__":
    main()
