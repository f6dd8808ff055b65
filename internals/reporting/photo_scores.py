"""The tables of tools/photos.py, from whichever of its evaluations have finished."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from internals.reporting.comparison import resampled_metrics, results_of

UNTRAINED = "untrained"
WARMED_UP = "warm-up"
MAIN = "cr3"
REPLIES = "eval"
BLIND = "eval-blind"
LIKELIHOOD = "eval-likelihood"
TITLES = {"triplets": "pairs, group", "sugarcrepe": "SugarCrepe", "mmvp": "MMVP"}

Runs = dict[str, dict[int, Path]]  # variant -> seed -> folder
Evaluation = tuple[Path, str]  # a run's folder, and the evaluation's in it


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    lines: list[list[str]]


def folder_name(variant: str, seed: int) -> str:
    return variant if variant in (UNTRAINED, WARMED_UP) else f"{variant}-seed-{seed}"


def find_runs(out: Path, trained: Sequence[str]) -> Runs:
    """Those that have a score."""
    runs: Runs = {}
    for variant in (UNTRAINED, WARMED_UP, *trained):
        for folder in sorted(out.iterdir()):
            ending = folder.name.rpartition("-")[2]
            seed = int(ending) if ending.isdecimal() else 0
            if folder.name == folder_name(variant, seed) and results_of(folder):
                runs.setdefault(variant, {})[seed] = folder
    if not runs:
        raise ValueError(f"no evaluation in {out} has finished, so there is nothing to report")
    return runs


def tables(runs: Runs) -> list[Table]:
    folders = [folder for seeds in runs.values() for folder in seeds.values()]
    found = [replies_table(folders), likelihood_table(folders), differences_table(runs)]
    return [without_empty_columns(table) for table in found if table.lines]


def replies_table(folders: Sequence[Path]) -> Table:
    lines = []
    for folder in folders:
        for evaluation, name in ((REPLIES, folder.name), (BLIND, f"{folder.name}, blind")):
            results = results_of(folder, evaluation)
            if results:
                halves = [figure(results.get("triplets", {}), metric) for metric in ("text", "image")]
                scores = [with_interval(results.get(benchmark, {})) for benchmark in TITLES]
                lines.append([name, *halves, *scores])
    title = "Replies on photos that were never trained on, in percent, with 95% intervals. Blind: shown other photos."
    return Table(title, ["model", "pairs, text", "pairs, image", *TITLES.values()], lines)


def likelihood_table(folders: Sequence[Path]) -> Table:
    lines = []
    for folder in folders:
        scores = results_of(folder, LIKELIHOOD).get("triplets")
        if scores:
            ranked = [figure(scores, metric) for metric in ("ranked_text", "ranked_image")]
            lines.append([folder.name, with_interval(scores), *ranked])
    title = "The same pairs by likelihood. A favourite answer does not change how a pair is ranked."
    return Table(title, ["model", "group", "captions ranked rightly", "photos ranked rightly"], lines)


def differences_table(runs: Runs) -> Table:
    main = runs.get(MAIN, {})
    comparisons = {"its blind control": [((folder, REPLIES), (folder, BLIND)) for folder in main.values()]}
    for variant, seeds in runs.items():
        if variant in (UNTRAINED, WARMED_UP):  # one model stands beside every seed
            comparisons[variant] = [((folder, REPLIES), (seeds[0], REPLIES)) for folder in main.values()]
        elif variant != MAIN:
            comparisons[variant] = [((main[seed], REPLIES), (seeds[seed], REPLIES)) for seed in seeds if seed in main]
    lines = []
    for name, pairs in comparisons.items():
        cells = [difference(benchmark, pairs) for benchmark in TITLES]
        if any(cells):
            lines.append([name, *cells])
    title = "Differences, as a mean over the seeds that both sides have. A 95% interval is over examples, not seeds."
    return Table(title, [f"{MAIN} less", *TITLES.values()], lines)


def difference(benchmark: str, pairs: Sequence[tuple[Evaluation, Evaluation]]) -> str:
    """The mean of each pair's first score less its second, such as "+4.7 (-2.4 to +11.8), 2 seeds"."""
    gaps = []
    draws = []
    for one, other in pairs:
        if benchmark in results_of(*one) and benchmark in results_of(*other):
            gaps.append(results_of(*one)[benchmark]["score"] - results_of(*other)[benchmark]["score"])
            draws.append(resampled_metrics(benchmark, *one)["score"] - resampled_metrics(benchmark, *other)["score"])
    if not gaps:
        return ""
    low, high = np.percentile(np.mean(draws, 0), [2.5, 97.5])
    seeds = "1 seed" if len(gaps) == 1 else f"{len(gaps)} seeds"
    return f"{fmean(gaps):+.1f} ({low:+.1f} to {high:+.1f}), {seeds}"


def figure(scores: dict[str, float], metric: str) -> str:
    return f"{scores[metric]:.1f}" if metric in scores else ""


def with_interval(scores: dict[str, float]) -> str:
    if not scores:
        return ""
    return f"{scores['score']:.1f} ({scores['score_low']:.1f} to {scores['score_high']:.1f})"


def without_empty_columns(table: Table) -> Table:
    filled = [column for column in range(len(table.header)) if any(line[column] for line in table.lines)]
    header, *lines = ([line[column] for column in filled] for line in [table.header, *table.lines])
    return Table(table.title, header, lines)


def markdown(all_tables: Sequence[Table]) -> str:
    parts = []
    for table in all_tables:
        header, *lines = ("| " + " | ".join(cells) + " |" for cells in [table.header, *table.lines])
        rule = "|---" * len(table.header) + "|"
        parts.append("\n".join([table.title, "", header, rule, *lines, ""]))
    return "\n".join(parts)
