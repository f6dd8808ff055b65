"""filter.png: both histograms with their thresholds, above a column of example pairs for each outcome."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from cr3.data.images import load_image
from cr3.data.records import Record
from cr3.filtering.progress import EXAMPLES
from cr3.outputs import Folder

SIDE = 256  # of an example's image, in pixels
GAP = 8
PAIR_SIZE = (2 * SIDE + GAP, SIDE)


def save_figure(
    scores: dict[str, list[float]], thresholds: dict[str, float], examples: dict[str, list[Record]], out: Path
) -> None:
    from matplotlib.figure import Figure

    figure: Any = Figure(figsize=(12, 8), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=(2, 5))
    for axes, kind in zip(top.subplots(1, 2), scores, strict=True):
        draw_histogram(axes, kind, scores[kind], thresholds[kind])

    columns = bottom.subplots(EXAMPLES, 3).T
    for column, outcome in zip(columns, examples, strict=True):
        for axes in column:
            axes.set_axis_off()
        for axes, record in zip(column, examples[outcome], strict=False):
            draw_pair(axes, record, outcome, out)
            label_pair(axes, record, outcome, kinds=scores.keys())
    with Folder(out, "filter").writing("filter.png") as file:
        figure.savefig(file, dpi=100)


def draw_histogram(axes: Any, kind: str, scores: Sequence[float], threshold: float) -> None:
    lowest = min([0, *scores])
    axes.hist(scores, bins=50, range=(lowest, 1))
    axes.axvline(threshold, color="crimson", label=f"threshold {threshold}")
    axes.set(title=f"{kind} similarity of {len(scores):,} pairs")
    axes.legend()


def draw_pair(axes: Any, record: Record, outcome: str, out: Path) -> None:
    if outcome == "dropped by text":
        axes.imshow(Image.new("RGB", PAIR_SIZE, "#eeeeee"))
        axes.text(SIDE + GAP // 2, SIDE // 2, "images not decoded", ha="center", color="grey")
        return
    pair = Image.new("RGB", PAIR_SIZE, "white")
    for key, left in (("image", 0), ("neg_image", SIDE + GAP)):
        image = load_image(out / record[key])
        pair.paste(image.resize((SIDE, SIDE)), (left, 0))
    axes.imshow(pair)


def label_pair(axes: Any, record: Record, outcome: str, kinds: Iterable[str]) -> None:
    """The outcome and the scores above it, and the captions below."""
    scores = []
    for kind in kinds:
        key = f"{kind}_score"
        if key in record:
            scores.append(f"{kind} {record[key]:.2f}")
    axes.set_title(f"{outcome} ({', '.join(scores)})", fontsize=10)

    captions = []
    for key in ("caption", "neg_caption"):
        short = textwrap.shorten(record[key], 110)
        captions.append(textwrap.fill(short, 60))
    axes.text(0, SIDE + GAP, "\n".join(captions), va="top", fontsize=8, parse_math=False)
