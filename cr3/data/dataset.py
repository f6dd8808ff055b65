"""A whole data file, checked: every row and every image, before a model is loaded."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from cr3.data import convert, keys
from cr3.data.columns import Columns
from cr3.data.data_sets import TRAIN, read_source
from cr3.data.files import Source
from cr3.data.image_digests import Known, digest_images
from cr3.errors import UserError
from tasks import ImageFile, Question, Row, Triplet

PROBLEMS_SHOWN = 100

Digests = dict[ImageFile, str]
OwnColumns = Callable[[Row], Collection[str]]
AnyRow = TypeVar("AnyRow", bound=Row)


def data_file(path: Path) -> Path:
    """A folder that has a triplets.jsonl stands for it."""
    return path / "triplets.jsonl" if (path / "triplets.jsonl").exists() else path


def read_data(
    path: Path, split: Sequence[str] = TRAIN, has_reward: bool = False, is_sft: bool = False
) -> tuple[list[Row], Digests]:
    """A file's rows, and a digest of each image."""
    source = read_source(path, split)
    return checked(path, source, parse_rows(source, has_reward, is_sft), known={})


def parse_rows(source: Source, has_reward: bool = False, is_sft: bool = False) -> list[Row | ValueError]:
    """Each record's row, or why it has none. No image is opened."""
    columns = Columns([record for _, record in source.records if isinstance(record, dict)])
    needs_answers = is_sft or not has_reward

    def converted(place: str, record: Any) -> Row:
        if not isinstance(record, dict):
            raise UserError(record if isinstance(record, ValueError) else "expected a JSON object, {...}")
        return convert.to_row(record, columns, source.folder, place, has_reward, needs_answers)

    rows = [attempt(converted, place, record) for place, record in source.records]
    if columns.kind != "questions":
        return rows
    questions = [row for row in rows if isinstance(row, Question)]
    answer_keys = keys.Keys(questions, columns, source.has_semicolons)
    spellings = task_spellings(questions)
    illustrated = {row.text for row in questions if row.images}
    del questions

    def settled(question: Question) -> Question:
        if not question.images and question.text in illustrated and columns.cell(question.columns, "images") is None:
            raise UserError("its image is blank, and the same question has one elsewhere; give it, or [] for none")
        question = answer_keys.settled(respelt(question, spellings), needs_answers)
        return keys.with_taught_reply(question, columns) if is_sft else question

    for index, row in enumerate(rows):
        rows[index] = attempt(settled, row) if isinstance(row, Question) else row
    return rows


def attempt(function: Callable[..., Row], *arguments: Any) -> Row | ValueError:
    try:
        return function(*arguments)
    except (ValueError, OSError, RecursionError) as error:
        return UserError(str(error))


def task_spellings(rows: Sequence[Row]) -> dict[str, str]:
    """Letter case makes no new task. Each is spelt as most of its rows spell it."""
    counts = Counter(row.task for row in rows if isinstance(row, Question))
    return {task.casefold(): task for task in sorted(counts, key=lambda task: (counts[task], task))}


def respelt(row: AnyRow, spellings: Mapping[str, str]) -> AnyRow:
    if isinstance(row, Question) and row.task != (task := spellings[row.task.casefold()]):
        return replace(row, task=task)
    return row


def checked(path: Path, source: Source, parsed: Sequence[Row | ValueError], known: Known) -> tuple[list[Row], Digests]:
    """The rows and their images' digests, or else all their problems together. New images are added to `known`."""
    if not parsed:
        raise UserError(f"{path} is empty: it needs one triplet or question a line, below the header if it is CSV")
    rows = [row for row in parsed if not isinstance(row, ValueError)]
    digests = digest_images(images_of(rows), known)
    problems = []
    for (place, _), row in zip(source.records, parsed, strict=True):
        errors = [row] if isinstance(row, ValueError) else image_errors(row, digests)
        problems += [(place, str(error)) for error in errors]
    if problems:
        raise UserError(list_problems(path, problems, len(parsed)))
    return rows, {image: str(digest) for image, digest in digests.items()}


def images_of(rows: Sequence[Row]) -> list[ImageFile]:
    """Each once."""
    return list(dict.fromkeys(image for row in rows for image in row.images))


def image_errors(row: Row, digests: Mapping[ImageFile, str | ValueError]) -> list[ValueError]:
    found = [digests[image] for image in row.images]
    errors = [digest for digest in found if isinstance(digest, ValueError)]
    if isinstance(row, Triplet) and not errors and found[0] == found[1]:
        return [UserError("the two images are equal; change one or drop the row")]
    if isinstance(row, Triplet) and errors and "pos cap" in row.columns and not any(map(os.path.exists, row.images)):
        mend = "move it beside the shards' folders, or read it with `cr3 filter --source FILE --images ROOT`"
        return [UserError(f"this is the CR³ authors' list, and has no images at SHARD/ID.image; {mend}")]
    return errors


def list_problems(path: Path, problems: Sequence[tuple[str, str]], records: int) -> str:
    """A line for each. A problem that every record has is the file's, and is said once."""
    source, first = problems[0]
    if len(problems) == records > 1 and all(problem == first for _, problem in problems):
        return f"{source}, as in all {records} rows: {first}"
    lines = [f"{path} has {len(problems)} problem(s):"]
    lines += [f"  {source}: {problem}" for source, problem in problems[:PROBLEMS_SHOWN]]
    if len(problems) > PROBLEMS_SHOWN:
        lines.append(f"  and {len(problems) - PROBLEMS_SHOWN} more")
    return "\n".join(lines)


def describe(path: Path, rows: Sequence[Row]) -> str:
    """What was read as what."""
    lines = [f"{path}: read {len(rows)} rows as {Columns([row.columns for row in rows]).describe()}"]
    if isinstance(first := rows[0], Question):
        shown = "".join(part if isinstance(part, str) else "[image]" for part in first.parts)
        lines.append(f"  the first asks {shown[:200]!r}, and accepts {' or '.join(map(repr, first.answers))[:200]}")
    return "\n".join(lines)


def fingerprint(
    rows: Sequence[Row],
    digests: Mapping[ImageFile, str],
    own_columns: OwnColumns | None = None,
    with_replies: bool = False,
) -> str:
    """A hash of what the rows show and say, and of their `own_columns`. Moving or renaming files does not change it."""
    content: list[list[Any]] = []
    for row in rows:
        shown = [digests[image] for image in row.images]
        if isinstance(row, Triplet):
            content.append([shown, row.caption, row.neg_caption])
        else:
            content.append([shown, row.task, row.text, row.answer, *layout_and_other_answers(row)])
        if with_replies and isinstance(row, Question) and row.reply:
            content[-1].append(row.reply)
        if own_columns:
            content[-1].append([[name, row.columns[name]] for name in sorted(own_columns(row))])
    return hashlib.sha256(json.dumps(content, default=repr).encode()).hexdigest()[:16]


def for_a_reward(rows: Sequence[Row]) -> OwnColumns:
    """A reward of the user's own can read every column. Only ids and paths may change."""
    roles = Columns([row.columns for row in rows]).roles
    free = {name for role in ("id", "images", "more images", "image", "neg_image") for name in roles.get(role, ())}
    return lambda row: row.columns.keys() - free


def layout_and_other_answers(question: Question) -> list[Any]:
    """Empty for images, then a prompt, with one answer: the stored fingerprints of such files must not change."""
    places = [len(part) if isinstance(part, str) else None for part in question.parts]
    images_first = places == [None] * len(question.images) + [len(question.text)]
    if images_first and not question.system and not question.other_answers:
        return []
    return [places, question.system, question.other_answers]
