"""A whole data file, checked: every row and every image, before a model is loaded."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from internals.images import ImageFile, digest_image
from internals.records import read_records
from internals.rows import parse_row
from tasks import Question, Row, Triplet

PROBLEMS_SHOWN = 100


def read_data(path: Path) -> tuple[list[Row], dict[ImageFile, str]]:
    """A file's rows, and a digest of each image. Every image is decoded, and all problems are raised together."""
    entries = parse_rows(path)
    rows = [row for _, row in entries if not isinstance(row, ValueError)]
    digests = digest_images(rows)

    problems = []
    for source, row in entries:
        errors = [row] if isinstance(row, ValueError) else row_errors(row, rows[0], digests)
        problems += [f"  {source}: {error}" for error in errors]
    if problems:
        lines = [f"{path} has {len(problems)} problem(s):", *problems[:PROBLEMS_SHOWN]]
        if len(problems) > PROBLEMS_SHOWN:
            lines.append(f"  and {len(problems) - PROBLEMS_SHOWN} more")
        raise ValueError("\n".join(lines))
    return with_choices(rows), {image: str(digest) for image, digest in digests.items()}


def parse_rows(path: Path) -> list[tuple[str, Row | ValueError]]:
    """Where each entry stands, and its row or why it has none."""
    folder = path.absolute().parent
    entries: list[tuple[str, Row | ValueError]] = []
    for source, record in read_records(path):
        try:
            entries.append((source, parse_row(record, folder, source)))
        except (ValueError, OSError) as error:
            entries.append((source, ValueError(error)))
    if not entries:
        raise ValueError(f"{path} is empty: it needs one triplet or question a line")
    return entries


def digest_images(rows: Sequence[Row]) -> dict[ImageFile, str | ValueError]:
    images = dict.fromkeys(image for row in rows for image in row.images)
    with ThreadPoolExecutor() as pool:
        digests = pool.map(digest_image, images)
        progress = tqdm(digests, "checking images", len(images), delay=2, leave=False)
        return dict(zip(images, progress, strict=True))


def row_errors(row: Row, first_row: Row, digests: Mapping[ImageFile, str | ValueError]) -> list[ValueError]:
    found = [digests[image] for image in row.images]
    errors = [digest for digest in found if isinstance(digest, ValueError)]
    if isinstance(row, Triplet) and not errors and found[0] == found[1]:
        return [ValueError("the two images are equal; change one or drop the row")]
    if type(row) is not type(first_row):
        return [ValueError("triplets and questions are mixed; keep one kind in a file")]
    return errors


def with_choices(rows: Sequence[Row]) -> list[Row]:
    """A question's choices are all the answers that its task has in the file."""
    answers = defaultdict(set)
    for row in rows:
        if isinstance(row, Question):
            answers[row.task].add(row.answer)
    choices = {task: tuple(sorted(found)) for task, found in answers.items()}
    return [replace(row, choices=choices[row.task]) if isinstance(row, Question) else row for row in rows]


def fingerprint(rows: Sequence[Row], digests: Mapping[ImageFile, str]) -> str:
    """A hash of what the rows show and say. Moving or renaming files does not change it."""
    content = []
    for row in rows:
        shown = [digests[image] for image in row.images]
        if isinstance(row, Triplet):
            content.append([shown, row.caption, row.neg_caption])
        else:
            content.append([shown, row.task, row.text, row.answer])
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
