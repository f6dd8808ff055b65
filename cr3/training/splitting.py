"""Which rows are held out for validation."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tasks import ImageFile, Row, Triplet, task_of

Digests = Mapping[ImageFile, str]


def split(rows: Sequence[Row], digests: Digests, val_size: int) -> tuple[list[Row], list[Row]]:
    """Training and validation rows that share no image and no question."""
    return held_out(clusters_of(rows, digests), val_size)


def clusters_of(rows: Sequence[Row], digests: Digests) -> list[list[Row]]:
    """In an order that only what the rows hold decides."""
    ordered = sorted(rows, key=lambda row: (identity(row, digests), task_of(row) or ""))
    return linked(ordered, lambda row: marks(row, digests))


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


def apart_from(rows: Sequence[Row], val_rows: Sequence[Row], digests: Digests) -> list[Row]:
    """The rows that can be trained on beside --val-data."""
    held = {mark for row in val_rows for mark in marks(row, digests)}
    return [row for row in rows if held.isdisjoint(marks(row, digests))]


def held_out(clusters: Sequence[list[Row]], val_size: int, excess: float = 2) -> tuple[list[Row], list[Row]]:
    """The first clusters that fit are for validation. A set of under twice val_size gives up a fifth instead.

    To give every task some validation, `excess` times as many rows may be held out.
    """
    rows = [row for cluster in clusters for row in cluster]
    wanted = val_size if 2 * val_size <= len(rows) else max(1, len(rows) // 5)
    left = Counter(map(task_of, rows))
    held = Counter[str | None]()
    chosen: dict[int, list[Row]] = {}

    def opens_a_task(counts: Counter[str | None]) -> bool:
        is_minority = 2 * counts.total() <= len(rows)
        has_room = wanted > 0 and held.total() + counts.total() <= excess * wanted
        return has_room and is_minority and any(held[task] == 0 for task in counts)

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
