"""Folders of evaluate.py side by side, such as one from before training and one from after."""

from collections.abc import Mapping
from pathlib import Path

from cr3.report import comparison
from cr3.report.markup import table, text


def show_evaluations(folders: Mapping[str, Path]) -> str:
    """For each benchmark, a column for each folder that has it. Differences are from the first."""
    results = {title: comparison.results_of(folder) for title, folder in folders.items()}
    parts = []
    for name in dict.fromkeys(name for scores in results.values() for name in scores):
        titles = [title for title in results if name in results[title]]
        metrics = dict.fromkeys(key for title in titles for key in results[title][name] if not key.startswith("score_"))
        lines = [[metric, *(cell(results[title][name].get(metric, "")) for title in titles)] for metric in metrics]
        if all((folders[title] / f"{part}.tsv").exists() for title in titles for part in comparison.parts_of(name)):
            scores, gaps = zip(
                *(comparison.intervals(name, folders[title], folders[titles[0]]) for title in titles), strict=True
            )
            lines[:1] = [["score, 95% interval", *scores], [f"less {titles[0]}, paired", *gaps]]
        parts.append(f"<h2>Evaluation on {text(name)}</h2>{table(['', *titles], lines)}")
    return "".join(parts)


def cell(value: object) -> str:
    return f"{value:.3f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)
