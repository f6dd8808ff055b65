"""What the filter knows of each entry of a shard. Each step adds only what a record lacks."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from PIL import Image

from cr3.data.records import Record
from cr3.filtering.shards import TripletOrError
from tasks import Triplet

OUTCOMES = ("dropped by text", "dropped by image", "unreadable", "kept")
EXAMPLES = 2  # pairs of each outcome in filter.png
IMAGE_KEYS = ("image", "neg_image")

# A Record has an id, captions, a text_score, an image_score, and image files or an error.
Rule = Callable[[Record], str | None]  # one of OUTCOMES, or None while the record needs more work
Scorer = Callable[[Sequence[Triplet]], Iterable[float | str]]  # each triplet's score, or why it has none
Triplets = dict[int, Triplet]  # by their index in the shard


def add_captions(records: Sequence[Record], entries: Sequence[TripletOrError], wanted: Sequence[int]) -> Triplets:
    """Give each wanted record its id and captions, or its error. Returns the wanted entries that are triplets."""
    triplets = {}
    for index in wanted:
        entry = entries[index]
        record = records[index]
        if isinstance(entry, Triplet):
            triplets[index] = entry
            record["id"] = entry.id
            record["caption"] = entry.caption
            record["neg_caption"] = entry.neg_caption
        else:
            record["error"] = entry
    return triplets


def add_text_scores(records: Sequence[Record], triplets: Triplets, scorer: Scorer) -> None:
    todo = {}
    for index, triplet in triplets.items():
        if "text_score" not in records[index]:
            todo[index] = triplet
    scores = scorer(list(todo.values()))
    for index, score in zip(todo, scores, strict=True):
        records[index]["text_score"] = score


def add_image_scores(records: Sequence[Record], triplets: Triplets, scorer: Scorer, rule: Rule) -> None:
    """Only where the rule cannot decide without one."""
    todo = {}
    for index, triplet in triplets.items():
        record = records[index]
        if rule(record) is None and "image_score" not in record:
            todo[index] = triplet
    scores = scorer(list(todo.values()))
    for index, score in zip(todo, scores, strict=True):
        key = "error" if isinstance(score, str) else "image_score"
        records[index][key] = score


def add_images(records: Sequence[Record], triplets: Triplets, rule: Rule, out: Path, folder: str) -> None:
    """Copy into out/folder the images of the pairs to keep, and of a few dropped ones for filter.png."""
    to_keep = []
    dropped = []
    for index in triplets:
        outcome = rule(records[index])
        if outcome is None:  # both scores pass, so only the images are missing
            to_keep.append(index)
        elif outcome == "dropped by image":
            dropped.append(index)

    for index in to_keep + dropped[:EXAMPLES]:
        (out / folder).mkdir(parents=True, exist_ok=True)
        for key in IMAGE_KEYS:
            original = getattr(triplets[index], key)
            name = f"{folder}/{index}-{key}.{extension_of(original)}"
            records[index][key] = name
            shutil.copyfile(original, out / name)


def extension_of(file: Path) -> str:
    """By the content, since a shard's file names do not tell."""
    with Image.open(file) as image:
        return (image.format or "img").lower()


def has_images(record: Record, out: Path) -> bool:
    """Whether both images were copied, and are still there."""
    if "image" not in record:
        return False
    return all((out / record[key]).exists() for key in IMAGE_KEYS)
