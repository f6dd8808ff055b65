"""Two evaluated runs side by side. Each folder holds evaluate.py's --out as eval/, unless another is named."""

from pathlib import Path

import numpy as np

import benchmarks
import scoring
from internals.reporting.files import read_object
from internals.reporting.runs import is_figure

Results = dict[str, dict[str, float]]  # benchmark -> metric -> value


def results_of(folder: Path, evaluation: str = "eval") -> Results:
    file = folder / evaluation / "results.json"
    if not file.exists():
        return {}
    results = read_object(file)
    for name, scores in results.items():
        if not isinstance(scores, dict) or not is_figure(scores.get("score")):
            raise ValueError(f'{file}: "{name}" has no score. Remove that entry, and it is scored again')
    return results


def intervals(name: str, folder: Path, other: Path) -> tuple[str, str]:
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
    if gap is None:
        return score, ""
    low, high = np.percentile(ours - resampled_scores(name, other), [2.5, 97.5])
    return score, f"{gap:+.1f} ({low:+.1f} to {high:+.1f})"


def paired_gap(name: str, folder: Path, other: Path) -> float | None:
    """A run's score less the other's. None unless both were asked the same, and their replies were read alike."""
    if folder == other or name not in results_of(other):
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


def is_bare_word(benchmark: str, folder: Path, evaluation: str = "eval") -> bool:
    return bool(results_of(folder, evaluation).get(benchmark, {}).get("bare_word"))


def questions_asked(benchmark: str, folder: Path) -> list[str]:
    items, _ = predictions_of(benchmark, folder)
    return [item.question.text for item in items]


def predictions_of(benchmark: str, folder: Path, evaluation: str = "eval") -> tuple[list[scoring.Item], list[str]]:
    return benchmarks.read_predictions(without_label(benchmark), folder / evaluation / f"{benchmark}.tsv")


def without_label(benchmark: str) -> str:
    return benchmark.partition("-")[0]


def resampled_scores(name: str, folder: Path) -> np.ndarray:
    """The score on each bootstrap sample. Every run gets the same samples."""
    if name != "table3":
        return resampled_metrics(name, folder)["score"]
    draws = {benchmark: resampled_metrics(benchmark, folder) for benchmark in parts_of(name)}
    seven = [draws[benchmark][metric] for benchmark, metric in scoring.TABLE_3]  # [7, samples]
    return np.mean(seven, 0)


def resampled_metrics(benchmark: str, folder: Path, evaluation: str = "eval") -> dict[str, np.ndarray]:
    """With the replies read as they were for results.json."""
    items, replies = predictions_of(benchmark, folder, evaluation)
    bare_word = is_bare_word(benchmark, folder, evaluation)
    right = []
    for item, reply in zip(items, replies, strict=True):
        _, correct = scoring.judge(item, reply, bare_word)
        right.append(correct)
    metrics, counts = scoring.tally(items, right)
    return scoring.resampled(without_label(benchmark), metrics, counts)
