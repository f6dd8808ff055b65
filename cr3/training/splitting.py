"""Which rows are held out for validation."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tasks import ImageFile, Row, Triplet, task_of

Digests = Mapping[ImageFile, str]


def split(rows: Sequence[Row], digests: Digests, val_size: int) -> tuple[list[Row], list[Row]]:
    """Training and validation rows that share no image and no question. Only what the rows hold decides."""
    ordered = sorted(rows, key=lambda row: (identity(row, digests), task_of(row) or ""))
    return held_out(linked(ordered, lambda row: marks(row, digests)), val_size)


def identity(row: Row, digests: Digests) -> str:
    """A hash that is equal for rows that ask the same, whatever their ids and tasks, and for a triplet flipped."""
    shown = [digests[image] for image in row.images]
    if isinstance(row, Triplet):
        content: object = sorted(zip(shown, (row.caption, row.neg_caption), strict=True))
    else:
        content = shown, row.text.casefold().split()
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def marks(row: Row, digests: Digests) -> list[str]:
    """Two rows that share one of these go to the same side."""
    return [digests[image] for image in row.images] or [identity(row, digests)]


def apart_from(rows: Sequence[Row], val_rows: Sequence[Row], digests: Digests) -> tuple[list[Row], str]:
    """The rows that can be trained on beside --val-data, and a line to say what became of the others."""
    held_marks = {mark for row in val_rows for mark in marks(row, digests)}
    held_rows = {identity(row, digests) for row in val_rows}
    unrelated = [row for row in rows if held_marks.isdisjoint(marks(row, digests))]
    others = [row for row in rows if identity(row, digests) not in held_rows]
    if unrelated:
        count = len(rows) - len(unrelated)
        return unrelated, f"{count} rows are left out of training: they are in --val-data, or share an image" * bool(
            count
        )
    if others:
        return others, "warning: every training row shares an image with --val-data, so only equal rows are left out"
    return list(rows), "warning: every training row is in --val-data too, so validation shows only what is memorised"


def held_out(clusters: Sequence[list[Row]], val_size: int) -> tuple[list[Row], list[Row]]:
    """The first clusters that fit are for validation. A set of under twice val_size gives up a fifth instead."""
    rows = [row for cluster in clusters for row in cluster]
    wanted = val_size if 2 * val_size <= len(rows) else max(1, len(rows) // 5)
    left = Counter(map(task_of, rows))
    held = Counter[str | None]()
    chosen: dict[int, list[Row]] = {}

    def opens_a_task(counts: Counter[str | None]) -> bool:
        is_minority = 2 * counts.total() <= len(rows)
        return wanted > 0 and is_minority and any(held[task] == 0 for task in counts)

    def fits(counts: Counter[str | None]) -> bool:
        return held.total() + counts.total() <= wanted

    for is_wanted in (opens_a_task, fits):  # first give every task some validation, then fill up
        for number, cluster in enumerate(clusters):
            counts = Counter(map(task_of, cluster))
            leaves_training_rows = all(counts[task] < left[task] for task in counts)
            if number not in chosen and leaves_training_rows and is_wanted(counts):
                chosen[number] = cluster
                left -= counts
                held += counts

    train_rows: list[Row] = []
    for number, cluster in enumerate(clusters):
        if number not in chosen:
            train_rows += cluster
    val_rows = [row for cluster in chosen.values() for row in cluster]
    return train_rows, val_rows


def linked(rows: Sequence[Row], marks_of: Callable[[Row], Sequence[str]]) -> list[list[Row]]:
    """Clusters of rows, in the rows' order. No mark is in two of them."""
    parent: dict[object, object] = {}  # a union-find over rows' indices and marks

    def root(node: object) -> object:
        while parent.setdefault(node, node) != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for index, row in enumerate(rows):
        for mark in marks_of(row):
            parent[root(mark)] = root(index)
    clusters: dict[object, list[Row]] = {}
    for index, row in enumerate(rows):
        clusters.setdefault(root(index), []).append(row)
    return list(clusters.values())
