"""filter.png: both histograms with their thresholds, above a column of example pairs for each outcome."""

import itertools
import textwrap
from pathlib import Path
from typing import Any

from PIL import Image

from cr3.data.images import load_image
from cr3.data.records import Record
from cr3.filtering.saving import has_images
from cr3.outputs import Folder

EXAMPLES = 2  # pairs of each outcome
SIDE = 256  # of an example's image, in pixels
GAP = 8


def save_figure(by_outcome: dict[str, list[Record]], text_threshold: float, image_threshold: float, out: Path) -> None:
    from matplotlib.figure import Figure

    figure: Any = Figure(figsize=(12, 8), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=(2, 5))
    left, right = top.subplots(1, 2)
    draw_histogram(left, "text", list(itertools.chain(*by_outcome.values())), text_threshold)
    draw_histogram(right, "image", by_outcome["kept"] + by_outcome["dropped by image"], image_threshold)

    columns = bottom.subplots(EXAMPLES, 3).T
    for axes in columns.flat:
        axes.set_axis_off()
    for column, outcome in zip(columns, ("kept", "dropped by image", "dropped by text"), strict=True):
        drawable = (record for record in by_outcome[outcome] if outcome == "dropped by text" or has_images(record, out))
        for axes, record in zip(column, drawable, strict=False):
            draw_pair(axes, record, outcome, out)
    with Folder(out, "filter").writing("filter.png") as file:
        figure.savefig(file, dpi=100)


def draw_histogram(axes: Any, kind: str, records: list[Record], threshold: float) -> None:
    scores = [record[f"{kind}_score"] for record in records if f"{kind}_score" in record]
    axes.hist(scores, bins=50, range=(min([0, *scores]), 1))
    axes.axvline(threshold, color="crimson", label=f"threshold {threshold}")
    axes.set(title=f"{kind} similarity of {len(scores):,} pairs")
    axes.legend()


def draw_pair(axes: Any, record: Record, outcome: str, out: Path) -> None:
    """The outcome and the scores above it, and the captions below."""
    pair = Image.new("RGB", (2 * SIDE + GAP, SIDE), "#eeeeee")
    scores = f"text {record['text_score']:.2f}"
    if outcome == "dropped by text":
        axes.text(pair.width // 2, SIDE // 2, "images not decoded", ha="center", color="grey")
    else:
        scores += f", image {record['image_score']:.2f}"
        for key, left in (("image", 0), ("neg_image", SIDE + GAP)):
            pair.paste(load_image(out / record[key]).resize((SIDE, SIDE)), (left, 0))
    axes.imshow(pair)
    axes.set_title(f"{outcome} ({scores})", fontsize=10)
    captions = [textwrap.fill(record[key], 60, max_lines=2) for key in ("caption", "neg_caption")]
    axes.text(0, SIDE + GAP, "\n".join(captions), va="top", fontsize=8, parse_math=False)
