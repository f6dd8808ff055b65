"""A whole data file, checked: every row and every image, before a model is loaded."""

import hashlib
import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cr3.data import datasets_library, options
from cr3.data.chats import MARKER
from cr3.data.columns import Columns
from cr3.data.files import read_entries
from cr3.data.image_digests import Known, digest_images
from cr3.data.rows import USUAL, Reading, parse_row
from cr3.errors import UserError
from tasks import ImageFile, Question, Row, Triplet

PROBLEMS_SHOWN = 100
READINGS_SHOWN = 5


def data_file(path: Path) -> Path:
    """A folder that has a triplets.jsonl stands for it."""
    return path / "triplets.jsonl" if (path / "triplets.jsonl").exists() else path


def read_data(
    path: Path, reading: Reading = USUAL, known: Known | None = None
) -> tuple[list[Row], dict[ImageFile, str]]:
    """A file's rows, and a digest of each image. All problems are raised together.

    Every image that is not `known` is decoded, and added to those.
    """
    entries = parse_rows(path, reading)
    rows = [row for _, row in entries if not isinstance(row, ValueError)]
    digests = digest_images(images_of(rows), {} if known is None else known)

    illustrated = {row.text for row in rows if isinstance(row, Question) and row.images and reading.with_extras}
    problems = []
    for source, row in entries:
        errors = [row] if isinstance(row, ValueError) else row_errors(row, rows[0], digests)
        if (
            isinstance(row, Question)
            and not row.images
            and row.text in illustrated
            and Columns(row.columns).get("images") is None
        ):
            errors.append(
                UserError("its image is blank, and the same question has one elsewhere; give it, or [] for none")
            )
        problems += [(source, str(error)) for error in errors]
    if problems:
        raise UserError(list_problems(path, problems, len(entries)))
    return rows, {image: str(digest) for image, digest in digests.items()}


def read_checked_data(path: Path, reading: Reading, digests: Sequence[str]) -> tuple[list[Row], dict[ImageFile, str]]:
    """read_data() of a file that another rank has checked, and whose images' digests it found."""
    rows = [row for _, row in parse_rows(path, reading) if not isinstance(row, ValueError)]
    images = images_of(rows)
    if len(images) != len(digests):
        raise UserError(f"{path} is not the same on every node: give all of them one file")
    return rows, dict(zip(images, digests, strict=True))


def parse_rows(path: Path, reading: Reading) -> list[tuple[str, Row | ValueError]]:
    """Where each entry stands, and its row or why it has none."""
    folder = path.absolute().parent
    if datasets_library.is_data_set(path):
        records, folder = datasets_library.read_entries(path, reading.splits)
    else:
        records = read_entries(path)
    reading = replace(reading, kinds_of_key=options.kinds_of_key(record for _, record in records))
    entries: list[tuple[str, Row | ValueError]] = []
    for source, record in records:
        try:
            entries.append((source, parse_row(record, folder, source, reading)))
        except (ValueError, OSError) as error:
            entries.append((source, UserError(error)))
    if not entries:
        raise UserError(f"{path} is empty: it needs one triplet or question a line, below the header if it is CSV")
    return entries


def images_of(rows: Sequence[Row]) -> list[ImageFile]:
    """Each once."""
    return list(dict.fromkeys(image for row in rows for image in row.images))


def row_errors(row: Row, first_row: Row, digests: Mapping[ImageFile, str | ValueError]) -> list[ValueError]:
    found = [digests[image] for image in row.images]
    errors = [digest for digest in found if isinstance(digest, ValueError)]
    if isinstance(row, Triplet) and not errors and found[0] == found[1]:
        return [UserError("the two images are equal; change one or drop the row")]
    if type(row) is not type(first_row):
        return [UserError("triplets and questions are mixed; keep one kind in a file")]
    if errors and Columns(row.columns).kind == "the authors' triplets" and not any(map(os.path.exists, row.images)):
        mend = "move it beside the shards' folders, or read it with `cr3 filter --source FILE --images ROOT`"
        return [UserError(f"this is the CR³ authors' list, and has no images at SHARD/ID.image; {mend}")]
    return errors


def list_problems(path: Path, problems: Sequence[tuple[str, str]], entries: int) -> str:
    """A line for each. A problem that every entry has is the file's, and is said once."""
    source, first = problems[0]
    if len(problems) == entries > 1 and all(problem == first for _, problem in problems):
        return f"{source}, as in all {entries} rows: {first}"
    lines = [f"{path} has {len(problems)} problem(s):"]
    lines += [f"  {source}: {problem}" for source, problem in problems[:PROBLEMS_SHOWN]]
    if len(problems) > PROBLEMS_SHOWN:
        lines.append(f"  and {len(problems) - PROBLEMS_SHOWN} more")
    return "\n".join(lines)


def with_choices(rows: Sequence[Row]) -> list[Row]:
    """A question without options gets all the answers that its task has in the file."""
    answers = defaultdict(set)
    for row in rows:
        if isinstance(row, Question):
            answers[row.task].add(row.answer)
    choices = {task: tuple(sorted(found)) for task, found in answers.items()}
    return [
        replace(row, choices=row.choices or choices[row.task]) if isinstance(row, Question) else row for row in rows
    ]


def describe(path: Path, rows: Sequence[Row]) -> str:
    """What was read as what."""
    readings = Counter(Columns(row.columns).describe() for row in rows)
    lines = [f"{path}: read {count} rows as {reading}" for reading, count in readings.most_common(READINGS_SHOWN)]
    questions = [row for row in rows if isinstance(row, Question)]
    if questions:
        first = questions[0]
        shown = "".join(part if isinstance(part, str) else "[image]" for part in first.parts)
        lines.append(f"  the first asks {shown[:200]!r}, and accepts {' or '.join(map(repr, first.answers))[:200]}")
    unplaced = [question.source for question in questions if MARKER in question.text]
    if unplaced:
        problem = f"{len(unplaced)} prompt(s), such as {unplaced[0]}, do not have one {MARKER} for each image"
        lines.append(f"warning: {problem}, so their markers stay text and their images come first")
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # a terminal may not show all that a file holds
    return "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)


def fingerprint(
    rows: Sequence[Row], digests: Mapping[ImageFile, str], own_columns: bool = False, with_replies: bool = False
) -> str:
    """A hash of what the rows show and say. Moving or renaming files does not change it.

    With `own_columns` it covers all else that a reward of the user's own can read.
    """
    content = []
    for row in rows:
        shown = [digests[image] for image in row.images]
        if isinstance(row, Triplet):
            content.append([shown, row.caption, row.neg_caption])
        else:
            content.append([shown, row.task, row.text, row.answer, *layout_and_other_answers(row)])
        if with_replies and isinstance(row, Question) and row.reply:
            content[-1].append(row.reply)
        if own_columns:
            content[-1].append(unshown_columns(row))
    return hashlib.sha256(json.dumps(content, default=repr).encode()).hexdigest()[:16]


def layout_and_other_answers(question: Question) -> list[Any]:
    """Empty for images, then a prompt, with one answer: the stored fingerprints of such files must not change."""
    places = [len(part) if isinstance(part, str) else None for part in question.parts]
    images_first = places == [None] * len(question.images) + [len(question.text)]
    if images_first and not question.system and not question.other_answers:
        return []
    return [places, question.system, question.other_answers]


def unshown_columns(row: Row) -> list[Any]:
    columns = Columns(row.columns)
    names = columns.others()
    if "answer" in columns.names:  # as it is in the file, which may be more than row.answer
        names.append(columns.names["answer"].split(".")[0])
    return [[name, row.columns.get(name)] for name in sorted(names)]
