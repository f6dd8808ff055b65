"""Evaluations side by side, as the tables of a grid. Each folder is an --out of evaluate.py."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cr3.data.records import read_json
from cr3.errors import UserError
from cr3.evaluation import scoring
from cr3.evaluation.benchmarks import kind
from cr3.evaluation.predictions import read_predictions
from cr3.evaluation.scoreboard import Results
from cr3.report import seeds
from cr3.report.runs import is_figure

Evaluations = Mapping[str, Mapping[int | None, Path]]  # variant -> seed -> folder. One folder may serve all seeds
Papers = Mapping[str, Mapping[str, str]]  # variant -> benchmark -> what the paper reports

UNTRAINED = ("base", "untrained")
METRICS = {  # shown in place of a benchmark's score
    **dict.fromkeys(("winoground", "cola", "triplets"), ("text", "image", "group")),
    "tallyqa": ("simple", "complex"),
}
RANKED = ("ranked_text", "ranked_image")  # shown beside them, by --likelihood
MEANS_TITLE = "Over seeds: the mean ± the sample standard deviation. A difference is taken seed by seed."
RUNS_TITLE = "Each run. An interval is over the test examples, not over seeds."


class Table(NamedTuple):
    title: str
    header: list[str]
    lines: list[list[str]]


def tables(evaluations: Evaluations, names: Sequence[str], against: str, papers: Papers) -> list[Table]:
    """A line for each benchmark and run that has results. With several seeds, their means come first."""
    means = Table(MEANS_TITLE, header("seeds", against), [])
    runs = Table(RUNS_TITLE, header("score, 95% interval", against), [])
    for name, variant in itertools.product([*names, "table3"], evaluations):
        scored = {seed: folder for seed, folder in evaluations[variant].items() if name in results_of(folder)}
        if not scored:
            continue
        reported = papers.get(variant, {}).get(name, "")
        others = [evaluations.get(against, {}).get(seed) for seed in scored]
        folders = list(dict.fromkeys(scored.values()))

        gaps = [paired_gap(name, folder, other) for folder, other in zip(scored.values(), others, strict=True)]
        known = [gap for gap in gaps if gap is not None]
        gap = seeds.mean_and_spread(known, sign="+") if known == gaps else ""
        count = "not trained" if variant in UNTRAINED else count_seeds(folders)
        label, ours = shown_metrics(name, folders)
        means.lines.append([label, variant, ours, reported, count, gap])
        for folder, other in zip(folders, others, strict=False):
            label, ours = shown_metrics(name, [folder])
            run = folder.parent.name + folder.name.removeprefix("eval").replace("-", ", ")  # as in "cr3, blind"
            runs.lines.append([label, run, ours, reported, *intervals(name, folder, other)])
    if any(len(by_seed) > 1 for by_seed in evaluations.values()):
        return [means, runs]
    return [runs._replace(title="")]


def header(fifth: str, against: str) -> list[str]:
    return ["benchmark", "variant", "ours", "the paper's", fifth, f"less {against}, paired"]


def markdown(all_tables: Sequence[Table]) -> str:
    parts = []
    for title, names, lines in all_tables:
        parts += [f"{title}\n"] * bool(title)
        parts.append(table_line(*names) + "|---" * len(names) + "|\n" + "".join(table_line(*line) for line in lines))
    return "\n".join(parts)


def table_line(*cells: str) -> str:
    """A benchmark's label is the user's text, so Markdown's own characters are written as their codes."""
    escaped = [re.sub(r"[|<&*`\[\\\n]", lambda found: f"&#{ord(found[0])};", cell) for cell in cells]
    return "| " + " | ".join(escaped) + " |\n"


def count_seeds(folders: Sequence[Path]) -> str:
    """With whatever else sets the runs apart: the code, say, may have changed between two seeds."""
    files = [folder.parent / "config.json" for folder in folders]
    differing = seeds.differences([read_json(file) for file in files if file.exists()])
    if differing:
        return f"{len(folders)}, which also differ in {', '.join(differing)}"
    return str(len(folders))


def shown_metrics(name: str, folders: Sequence[Path]) -> tuple[str, str]:
    """A line's label and figures, such as "tallyqa (simple / complex)" and "80.0 ± 1.4 / 60.0 ± 0.7"."""
    metrics: tuple[str, ...] | None = METRICS.get(kind(name))
    results = [results_of(folder)[name] for folder in folders]
    if metrics:
        metrics += tuple(metric for metric in RANKED if metric in results[0])
        label = f"{name} ({' / '.join(metrics)})"
    else:
        label = name
        metrics = ("score",)
    figures = []
    for metric in metrics:
        if all(metric in scores for scores in results):
            figures.append(seeds.mean_and_spread([scores[metric] for scores in results]))
    return label, " / ".join(figures)


def results_of(folder: Path) -> Results:
    file = folder / "results.json"
    if not file.exists():
        return {}
    results = read_json(file)
    for name, scores in results.items():
        if not isinstance(scores, dict) or not is_figure(scores.get("score")):
            raise UserError(f'{file}: "{name}" has no score. Remove that entry, and it is scored again')
    return results


def intervals(name: str, folder: Path, other: Path | None) -> tuple[str, str]:
    """A run's score, and its paired difference from the other if the two are comparable: with 95% intervals."""
    scores = results_of(folder)[name]
    ours = resampled_scores(name, folder)
    if name == "table3":
        low, high = np.percentile(ours, [2.5, 97.5])
    else:
        low = scores["score_low"]
        high = scores["score_high"]
    score = f"{scores['score']:.1f} ({low:.1f} to {high:.1f})"

    gap = paired_gap(name, folder, other)
    if other is None or gap is None:
        return score, ""
    low, high = np.percentile(ours - resampled_scores(name, other), [2.5, 97.5])
    return score, f"{gap:+.1f} ({low:+.1f} to {high:+.1f})"


def paired_gap(name: str, folder: Path, other: Path | None) -> float | None:
    """A run's score less the other's. None unless both were asked the same, and their replies were read alike."""
    if other is None or folder == other or name not in results_of(other):
        return None
    for benchmark in parts_of(name):
        if is_bare_word(benchmark, folder) != is_bare_word(benchmark, other):
            return None
        if questions_asked(benchmark, folder) != questions_asked(benchmark, other):
            return None
    return results_of(folder)[name]["score"] - results_of(other)[name]["score"]


def parts_of(name: str) -> list[str]:
    """The benchmark itself or, for "table3", its three."""
    return list(dict(scoring.TABLE_3)) if name == "table3" else [name]


def is_bare_word(benchmark: str, folder: Path) -> bool:
    return bool(results_of(folder).get(benchmark, {}).get("bare_word"))


def questions_asked(benchmark: str, folder: Path) -> list[str]:
    items, _ = predictions_of(benchmark, folder)
    return [item.question.text for item in items]


def predictions_of(benchmark: str, folder: Path) -> tuple[list[scoring.Item], list[str]]:
    return read_predictions(kind(benchmark), folder / f"{benchmark}.tsv")


def resampled_scores(name: str, folder: Path) -> np.ndarray:
    """The score on each bootstrap sample. Every run gets the same samples."""
    if name != "table3":
        return resampled_metrics(name, folder)["score"]
    draws = {benchmark: resampled_metrics(benchmark, folder) for benchmark in parts_of(name)}
    seven = [draws[benchmark][metric] for benchmark, metric in scoring.TABLE_3]  # [7, samples]
    return np.mean(seven, 0)


def resampled_metrics(benchmark: str, folder: Path) -> dict[str, np.ndarray]:
    """With the replies read as they were for results.json."""
    items, replies = predictions_of(benchmark, folder)
    bare_word = is_bare_word(benchmark, folder)
    right = []
    for item, reply in zip(items, replies, strict=True):
        _, correct = scoring.judge(item, reply, bare_word)
        right.append(correct)
    metrics, counts = scoring.tally(items, right)
    return scoring.resampled(kind(benchmark), metrics, counts)
