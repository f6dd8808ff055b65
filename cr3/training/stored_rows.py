"""The rows of a run that release 0.1 or 0.2 began, as that release read and split them.

Such a run stored only a fingerprint of its rows. To check that, and to hold out the same rows, they are made once more
as they were. The run then goes on with today's reading of each.
"""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cr3.data import cells, convert, dataset, keys, pictures, rows
from cr3.data.columns import QUESTIONS, Columns, normalised
from cr3.data.data_sets import TEST, TRAIN, VALIDATION, read_source
from cr3.data.dataset import Digests
from cr3.data.files import Source
from cr3.data.records import Record
from cr3.errors import UserError
from cr3.reading.values import same_value
from cr3.training import splitting
from rewards import read_answer
from tasks import Question, Row, Triplet, shuffled

ROLES_OF_0_1 = ("prompt", "answer", "images", "system", "task", "id")


def source_of(path: Path, split: Sequence[str]) -> Source:
    """Any split stood in for the wanted one."""
    table = path / "metadata.csv"
    return read_source(table if table.exists() else path, (*split, *TEST, *TRAIN, *VALIDATION))


class ColumnsByRow(Columns):
    """Each row took the first column that it filled."""

    def __init__(self, records: Sequence[Record]) -> None:
        super().__init__(records)
        self.beside_answers = set()
        for role in self.roles.keys() & {"prompt", "answer", "images"}:
            self.roles[role] = [name for each in QUESTIONS[role].split() for name in self.matching(each)]


def parse_rows(source: Source, release: str, needs_answers: bool) -> list[Row | ValueError]:
    records = [record for _, record in source.records]
    if not all(isinstance(record, dict) for record in records) or Columns(records).kind != "questions":
        return dataset.parse_rows(source)
    columns = ColumnsByRow(records)
    if release == "0.1":
        columns.roles = {role: names for role, names in columns.roles.items() if role in ROLES_OF_0_1}
    kinds = kinds_of_key(source, columns)
    answer_columns = [name for name in columns.names if normalised(name) in QUESTIONS["answer"].split()]

    def question(place: str, record: Record) -> Question:
        row: Record = convert.chat_in(record, columns) | {"id": convert.id_of(record, columns, place), "options": {}}
        if release != "0.1":
            convert.fill_placeholders(row, columns.cell(record, "objects"))
            row["replies"] = list(map(convert.with_answer_block, row["replies"]))
        convert.read_answers(row, columns, has_reward=True, needs_answer=needs_answers)
        if not columns.filled(record, "answer") and any(record.get(each) == "" for each in answer_columns):
            row["answers"] = []
        choices = offer(row, record, columns, kinds, needs_answers)
        if release != "0.1":
            pictures.gather(row, record, columns)
        said = read_answer(row["reply"])
        is_taught = release != "0.1" and said and any(same_value(said, answer) for answer in row["answers"])
        row["reply"] = cells.text("reply", row["reply"]) if is_taught else ""
        if is_own_layout(
            record
        ):  # its other columns counted only in lower case, and markers that did not fit were text
            row["task"] = row["task"] if "task" in record else "default"
            row["system"] = row["system"] if "system" in record else ""
            row["markers_are_text"] = "".join(row["turns"][::2]).count(rows.MARKER) != len(row["images"])
        return replace(rows.question(row, source.folder, place, record), choices=choices)

    return [dataset.attempt(question, place, record) for place, record in source.records]


def is_own_layout(record: Mapping[str, Any]) -> bool:
    texts = (record.get("prompt"), record.get("answer"))
    return record.get("images") is not None and all(isinstance(text, str | bool) for text in texts)


def readings(key: str, options: Mapping[str, str]) -> dict[str, str]:
    """3.0 was not the text 3."""
    found = keys.readings(key, options)
    return {kind: found[kind] for kind in found if kind != "text" or options[found[kind]].casefold() == key.casefold()}


def kinds_of_key(source: Source, columns: Columns) -> list[str]:
    kinds = list(keys.KINDS)
    for _, record in source.records:
        with contextlib.suppress(ValueError):
            options, _ = convert.options_in(record, columns, "", cells.is_blank)
            found = readings(str(columns.cell(record, "answer")).strip(), options)
            kinds = [kind for kind in kinds if kind in found or not found]
    return kinds


def offer(row: Record, record: Record, columns: Columns, kinds: list[str], needs_answer: bool) -> tuple[str, ...]:
    """Gives the row its options, and every spelling of a right one. Of a key's readings, the first was taken."""
    prompt = row["turns"][-1]
    options, lines = convert.options_in(record, columns, prompt, cells.is_blank)
    row["turns"][-1] += lines
    row["options"] = options
    if not options:
        return ()
    meant = []
    for key in row["answers"] or [""]:
        found = readings(key, options)
        fitting = [kind for kind in kinds if kind in found] or [kind for kind in keys.KINDS[:2] if kind in found]
        if not fitting or fitting == ["from 0", "from 1"]:
            if needs_answer:
                raise UserError(f"the answer {key[:40]!r} is none of the options, as it was when the run began")
            row["answers"] = []
            return tuple(options)
        meant.append((fitting[0], found[fitting[0]]))

    by_text = meant[0][0] == "text"
    letters = [letter for _, letter in meant]
    texts = [options[letter] for letter in letters]
    if len({text.casefold() for text in options.values()}) < len(set(options.values())):
        row["answers"] = letters
        return tuple(options)
    if by_text and lines and all(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", prompt) for text in options.values()):
        row["turns"][-1], row["options"] = prompt, {}
        return tuple(options.values())
    answers = texts + letters if by_text else letters + texts
    if any(text.upper() in options for text in options.values()):
        answers, row["options"] = answers[: len(meant)], {}
    answers += [form.format(letter, options[letter]) for letter in letters for form in ("{}. {}", "({}) {}", "{}) {}")]
    row["answers"] = list(dict.fromkeys(answers))
    return tuple(options.values() if by_text else options)


def without_markers_and_system(row: Row) -> Row:
    """To the earliest runs a marker was text, and "system" a column of no meaning."""
    if isinstance(row, Triplet) or not is_own_layout(row.columns):
        return row
    return replace(row, parts=(*row.images, cells.text("prompt", row.columns["prompt"])), system="")


def split(rows: list[Row], digests: Digests, val_size: int, release: str, seed: int) -> tuple[list[Row], list[Row]]:
    """A cluster of any size could be held out. In 0.1 the seed ordered the rows, and only images linked them."""
    if release != "0.1":
        return splitting.held_out(splitting.clusters_of(rows, digests), val_size, excess=math.inf)
    ordered = [rows[index] for index in shuffled(len(rows), f"{seed}/split")]
    clusters = splitting.linked(ordered, lambda row: [digests[image] for image in row.images])
    return splitting.held_out(clusters, val_size, excess=math.inf)


def beside(rows: list[Row], val_rows: list[Row], digests: Digests) -> list[Row]:
    """Where every row shared an image with --val-data, the run trained on those that were not in it, or else on all."""
    held = {splitting.identity(row, digests) for row in val_rows}
    return [row for row in rows if splitting.identity(row, digests) not in held] or rows


def as_read_today(earlier: Sequence[Row], today: Sequence[Row | ValueError]) -> tuple[list[Row], set[str]]:
    """And what has changed. What SFT teaches stays, as does a row that is now refused or shows other images."""
    by_source = {row.source: row for row in today if isinstance(row, Question)}
    updated, changes = list(earlier), set()
    for index, was in enumerate(earlier):
        if isinstance(was, Triplet):
            continue
        now = by_source.get(was.source)
        if now is None or now.images != was.images:
            changes.add("rows that a new run would refuse, or show with other images, stay as they were")
            continue
        updated[index] = replace(now, reply=was.reply)
        for name, field in {"prompts": "parts", "system texts": "system", "tasks": "task", "answers": "answer"}.items():
            if getattr(was, field) != getattr(now, field):
                changes.add(f"some {name} differ")
    return updated, changes
