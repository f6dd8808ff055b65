"""The filter's result: triplets.jsonl, filter.json and the counts that it prints."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cr3.data.records import Record
from cr3.filtering.progress import EXAMPLES, OUTCOMES, Rule
from cr3.filtering.sampling import Place
from cr3.filtering.saving import FORMAT_VERSION
from cr3.outputs import Folder

ERRORS_SHOWN = 5


@dataclass(frozen=True)
class Summary:
    counts: dict[str, int]  # of the entries read, and of each outcome
    kept: list[tuple[Place, str]]  # the lines of triplets.jsonl
    errors: list[str]
    scores: dict[str, list[float]]  # "text" and "image", for the histograms
    examples: dict[str, list[Record]]  # by outcome


def tally(sample: Iterable[tuple[Place, Record]], rule: Rule) -> Summary:
    summary = Summary(
        counts=dict.fromkeys(("read", *OUTCOMES), 0),
        kept=[],
        errors=[],
        scores={"text": [], "image": []},
        examples={"kept": [], "dropped by image": [], "dropped by text": []},
    )
    for place, record in sample:
        outcome = rule(record) or "unreadable"
        summary.counts["read"] += 1
        summary.counts[outcome] += 1
        add_scores(summary.scores, record, outcome)
        if outcome == "unreadable":
            summary.errors.append(record.get("error", ""))
        else:
            add_example(summary.examples[outcome], record, outcome)
        if outcome == "kept":
            line = json.dumps(record, ensure_ascii=False)
            summary.kept.append((place, line))
    return summary


def add_scores(scores: dict[str, list[float]], record: Record, outcome: str) -> None:
    if "text_score" in record:
        scores["text"].append(record["text_score"])
    # A pair that is dropped by text may have an image score from a run with a lower threshold.
    if "image_score" in record and outcome != "dropped by text":
        scores["image"].append(record["image_score"])


def add_example(examples: list[Record], record: Record, outcome: str) -> None:
    can_be_drawn = outcome == "dropped by text" or "image" in record
    if can_be_drawn and len(examples) < EXAMPLES:
        examples.append(record)


def save(summary: Summary, out: Path, settings: dict[str, Any]) -> None:
    lines = [line + "\n" for _, line in sorted(summary.kept)]
    folder = Folder(out, "filter")
    folder.write("triplets.jsonl", "".join(lines))
    content = {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "counts": summary.counts,
        "unreadable": summary.errors,
    }
    text = json.dumps(content, indent=2, default=str)
    folder.write("filter.json", text + "\n")


def show(summary: Summary, out: Path) -> None:
    for error in summary.errors[:ERRORS_SHOWN]:
        print(f"skipped {error}")
    for name, count in summary.counts.items():
        print(f"{name:17}{count:9,}")
    print(f"In {out}: triplets.jsonl, filter.png, and in filter.json what was skipped and why")
    if not summary.kept:
        print("warning: nothing was kept. Look at the histograms, and lower --text-threshold or --image-threshold")
