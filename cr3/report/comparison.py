"""Comparing runs: which are seeds of one experiment, paired differences of evaluations, and the tables of a grid."""

import itertools
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from cr3.data.records import Record, read_json
from cr3.errors import UserError
from cr3.evaluation import scoring
from cr3.evaluation.benchmarks import kind
from cr3.evaluation.saved import Results, stored_right
from cr3.stored.runs import upgraded
from cr3.training.settings import Settings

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

# What config.json says of where and how a run was kept and computed, and not of what it learns. Every other entry,
# such as the record of the code, makes another experiment: runs that are wrongly averaged would hide a result.
INCIDENTAL = {setting.name for setting in fields(Settings) if setting.metadata.get("free")} - {"data", "val_data"}
INCIDENTAL |= {"format_version", "device", "ranks", "versions", "model_files"}
DEFAULTS = {setting.name: setting.default for setting in fields(Settings) if setting.default is not MISSING}


def recipe(config: Record) -> Record:
    """What two runs must share to be seeds of one experiment."""
    entries = DEFAULTS | upgraded(config)  # an earlier release had fewer settings
    ignored = {"seed", *INCIDENTAL}
    if "data_fingerprint" in entries:  # which stands for the data, wherever its file is
        ignored.add("data")
    if "val_fingerprint" in entries:
        ignored.add("val_data")
    if entries["model_digests"]:
        ignored.add("model")
    if isinstance(entries.get("model"), str):
        entries["model"] = os.path.normpath(entries["model"])
    return {name: value for name, value in entries.items() if name not in ignored and value is not None}


def differences(configs: Sequence[Record]) -> list[str]:
    """The entries that keep these from being seeds of one experiment."""
    return differing_keys([recipe(config) for config in configs])


def differing_keys(records: Sequence[Record]) -> list[str]:
    keys = dict.fromkeys(key for record in records for key in record)
    return [key for key in keys if any(record.get(key) != records[0].get(key) for record in records)]


def mean_and_spread(values: Sequence[float], form: str = ".1f") -> str:
    """With the sample standard deviation. One value has none.

    >>> mean_and_spread([1, 2, 6]), mean_and_spread([4], "+.1f")
    ('3.0 ± 2.6', '+4.0')
    """
    mean = format(fmean(values), form)
    return f"{mean} ± {stdev(values):{form.lstrip('+')}}" if len(values) > 1 else mean


def is_figure(value: Any) -> bool:
    """Whether it can be averaged and drawn, which NaN cannot. A log has null where a figure was not finite."""
    return isinstance(value, int | float) and abs(value) < 1e100


# The tables of a grid


class Table(NamedTuple):
    title: str
    header: list[str]
    lines: list[list[str]]


def tables(evaluations: Evaluations, names: Sequence[str], against: str, papers: Papers) -> list[Table]:
    """A line for each benchmark and run that has results. With several seeds, their means come first."""
    check_readers([folder for by_seed in evaluations.values() for folder in by_seed.values()], names)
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
        gap = mean_and_spread(known, "+.1f") if known == gaps else ""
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


def check_readers(folders: Sequence[Path], names: Sequence[str]) -> None:
    """A reply that one version of the reader counts wrong, another may count right. So no table mixes them."""
    readers = {}
    for folder, name in itertools.product(folders, [*names, *parts_of("table3")]):
        if name in results_of(folder):
            readers[folder, name] = results_of(folder)[name].get("reader", 0)
    commands = []
    for (folder, name), reader in readers.items():
        if reader < max(readers.values()):
            flags = ["--bare-word"] * bool(results_of(folder)[name].get("bare_word"))
            words = ["--score", f"{name}={folder / name}.tsv", "--out", str(folder), *flags]
            commands.append(f"\n  python evaluate.py {shlex.join(words)}")
    if commands:
        raise UserError(
            "these evaluations were scored by an earlier reader of replies than the others, and cannot be compared. "
            f"Score their saved replies again, and then run the same command:{''.join(commands)}"
        )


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
    differing = differences([read_json(file) for file in files if file.exists()])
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
            figures.append(mean_and_spread([scores[metric] for scores in results]))
    return label, " / ".join(figures)


# One evaluation, an --out of evaluate.py, beside another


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
    score = f"{scores['score']:.1f}"
    if "score_low" in scores:
        score += f" ({scores['score_low']:.1f} to {scores['score_high']:.1f})"
    elif has_verdicts(name, folder):
        low, high = np.percentile(resampled_scores(name, folder), [2.5, 97.5])
        score += f" ({low:.1f} to {high:.1f})"

    gap = paired_gap(name, folder, other)
    if other is None or gap is None:
        return score, ""
    low, high = np.percentile(resampled_scores(name, folder) - resampled_scores(name, other), [2.5, 97.5])
    return score, f"{gap:+.1f} ({low:+.1f} to {high:+.1f})"


def paired_gap(name: str, folder: Path, other: Path | None) -> float | None:
    """A run's score less the other's, if the two are comparable."""
    if other is None or folder == other or name not in results_of(other) or why_unpaired(name, folder, other):
        return None
    return results_of(folder)[name]["score"] - results_of(other)[name]["score"]


def why_unpaired(name: str, folder: Path, other: Path) -> str:
    """Empty if both were asked the same, and their replies were read alike."""
    for benchmark in parts_of(name):
        ours, theirs = (results_of(each).get(benchmark, {}) for each in (folder, other))
        if ours.get("reader") != theirs.get("reader"):
            return "not comparable: another version read the replies. Score both again with evaluate.py --score"
        if ours.get("bare_word") != theirs.get("bare_word"):
            return "not comparable: only one was scored with --bare-word"
        if not has_verdicts(benchmark, folder) or not has_verdicts(benchmark, other):
            return f"not paired: a folder lacks the {benchmark}.tsv that gave its score"
        if questions_asked(benchmark, folder) != questions_asked(benchmark, other):
            return "not comparable: other questions"
    return ""


def parts_of(name: str) -> list[str]:
    """The benchmark itself or, for "table3", its three."""
    return list(dict(scoring.TABLE_3)) if name == "table3" else [name]


def has_verdicts(name: str, folder: Path) -> bool:
    """Whether NAME.tsv is there, and its column `right` adds up to the score in results.json."""
    for benchmark in parts_of(name):
        if benchmark not in results_of(folder) or not (folder / f"{benchmark}.tsv").exists():
            return False
        metrics, counts = tallied(benchmark, folder)
        score = scoring.figures(kind(benchmark), metrics, counts.sum(0))["score"]
        if abs(score - results_of(folder)[benchmark]["score"]) > 1e-3:
            return False
    return True


def tallied(benchmark: str, folder: Path) -> tuple[list[str], np.ndarray]:
    return scoring.tally(*stored_right(kind(benchmark), folder / f"{benchmark}.tsv"))


def questions_asked(benchmark: str, folder: Path) -> list[str]:
    items, _ = stored_right(kind(benchmark), folder / f"{benchmark}.tsv")
    return [item.question.text for item in items]


def resampled_scores(name: str, folder: Path) -> np.ndarray:
    """The score on each bootstrap sample. Every run gets the same samples."""
    draws = {part: scoring.resampled(kind(part), *tallied(part, folder)) for part in parts_of(name)}
    if name != "table3":
        return draws[name]["score"]
    seven = [draws[benchmark][metric] for benchmark, metric in scoring.TABLE_3]  # [7, samples]
    return np.mean(seven, 0)
