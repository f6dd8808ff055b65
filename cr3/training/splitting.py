"""Which rows are held out for validation."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tasks import ImageFile, Row, shuffled, task_of


def split(
    rows: Sequence[Row], digests: Mapping[ImageFile, str], val_size: int, seed: int
) -> tuple[list[Row], list[Row]]:
    """Training and validation rows that share no image. A set of under twice val_size gives up a fifth instead."""
    clusters = linked_by_images(rows, digests, seed)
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


def linked_by_images(rows: Sequence[Row], digests: Mapping[ImageFile, str], seed: int) -> list[list[Row]]:
    """Clusters of rows, in a seeded order. No image is in two of them."""
    parent: dict[object, object] = {}  # a union-find over rows' indices and images' digests

    def root(node: object) -> object:
        while parent.setdefault(node, node) != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for index, row in enumerate(rows):
        for image in row.images:
            parent[root(digests[image])] = root(index)
    clusters: dict[object, list[Row]] = {}
    for index in shuffled(len(rows), f"{seed}/split"):
        clusters.setdefault(root(index), []).append(rows[index])
    return list(clusters.values())
