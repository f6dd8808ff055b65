"""The page of tools/photos.py: its scores as a chart and as tables, and some test photos with the replies to them."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cr3.evaluation import benchmarks, scoring
from cr3.report.charts import new_figure, validation_chart
from cr3.report.comparison import Evaluations, Table, predictions_of, results_of
from cr3.report.markup import document, image_tag, table, text, thumbnail
from cr3.report.runs import read_run

EXAMPLES = 4  # pairs; the first ones, so that nobody has picked them
STAGES = {  # a variant of tools/photos.py -> its label and colour
    "untrained": ("untrained", "#999999"),
    "warm-up": ("format warm-up", "#999999"),
    "cr3": ("CR³", "#1f77b4"),
    "cr3, blind": ("CR³, wrong photos", "#aec7e8"),
}
PANELS = {
    "triplets": "Pairs of photos: all four questions right",
    "sugarcrepe": "SugarCrepe: right in both orders",
}


def page(out: Path, runs: Evaluations, tables: Sequence[Table], png: bytes) -> str:
    parts = [image_tag(io.BytesIO(png), "png", "Scores before and after training, and blind", "chart")]
    for each in tables:
        parts += [f"<p>{text(each.title)}</p>", table(each.header, each.lines)]
    parts += ["<h2>The first test pairs</h2>", show_examples(out, runs)]
    trained = [read_run(folder.parent, folder.parent.name) for folder in runs["cr3"].values() if results_of(folder)]
    if trained:
        parts += ["<h2>Validation, and the task mix that it sets</h2>", validation_chart(trained)]
    return document("CR³ on photos", "".join(parts))


def stages(runs: Evaluations, benchmark: str) -> list[tuple[str, Path, str]]:
    """Each one's label, evaluation and colour, if it has this benchmark's score. Of several seeds, the first."""
    found = []
    for variant, (label, colour) in STAGES.items():
        if benchmark in results_of(runs[variant][0]):
            found.append((label, runs[variant][0], colour))
    return found


def chart(runs: Evaluations) -> bytes:
    shown = [benchmark for benchmark in PANELS if stages(runs, benchmark)] or ["triplets"]
    figure, grid = new_figure(1, len(shown), height=2.6)
    for axes, benchmark in zip(grid.flat, shown, strict=True):
        draw_bars(axes, runs, benchmark)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    return png.getvalue()


def draw_bars(axes: Any, runs: Evaluations, benchmark: str) -> None:
    for label, evaluation, colour in stages(runs, benchmark):
        scores = results_of(evaluation)[benchmark]
        axes.barh(label, scores["score"], color=colour)
        axes.plot([scores["score_low"], scores["score_high"]], [label, label], color="black", linewidth=1)
        axes.text(scores["score_high"] + 1.5, label, f"{scores['score']:.0f}", verticalalignment="center")
    axes.set(title=PANELS[benchmark], xlim=(0, 100), xlabel="% on unseen photos, with its 95% interval")
    axes.invert_yaxis()


def show_examples(out: Path, runs: Evaluations) -> str:
    replies = {}
    for label, evaluation, _ in stages(runs, "triplets"):
        _, replies[label] = predictions_of("triplets", evaluation)
    count = min([4 * EXAMPLES, *map(len, replies.values())])
    items = benchmarks.load("triplets", out / "pairs/test.jsonl", limit=count)
    parts = []
    for start in range(0, len(items), 4):
        four = range(start, start + 4)
        images = max((items[index].question.images for index in four), key=len)
        lines = []
        for index in four:
            item = items[index]
            said = [marked(item, its_replies[index]) for its_replies in replies.values()]
            lines.append([asked(item, images), item.question.answer, *said])
        photos = "".join(thumbnail(str(image)) for image in images)
        parts.append(f'<div class="group"><p>{photos}</p>{table(["question", "answer", *replies], lines)}</div>')
    return "".join(parts)


def asked(item: scoring.Item, images: Sequence[object]) -> str:
    """A question in short, with its photos named by their places on the page."""
    lines = item.question.text.splitlines()
    if len(item.question.images) == 2:
        caption = next(line for line in lines if line.startswith("Caption: "))
        return f"Which photo? {caption}"
    place = "first" if item.question.images[0] == images[0] else "second"
    options = " ".join(line for line in lines if line.startswith(("A. ", "B. ")))
    return f"Which caption for the {place} photo? {options}"


def marked(item: scoring.Item, reply: str) -> str:
    _, right = scoring.judge(item, reply)
    return f"{'✓' if right else '✗'} {reply.strip()}"
