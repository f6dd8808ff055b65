"""The rows of a run that release 0.1 or 0.2 began, as that release read and split them.

Such a run stored only a fingerprint of its rows. To check that, and to hold out the same rows, they are made once more
as they were. The run then goes on with today's reading of each.
"""

import contextlib
import math
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cr3.data import cells, convert, dataset, keys, pictures, rows
from cr3.data.columns import LAYOUTS, REPLY, Columns, normalised
from cr3.data.data_sets import TRAIN, read_source
from cr3.data.dataset import Digests
from cr3.data.files import Source
from cr3.data.options import Options, cells_in, lettered, lines_for
from cr3.data.records import Record
from cr3.errors import UserError
from cr3.reading.values import same_value
from cr3.training import splitting
from rewards import ANSWER, read_answer
from tasks import Question, Row, Triplet, shuffled

ROLES = {  # each row took the first of these columns that it filled
    "prompt": "prompt problem question conversations messages query instruction",
    "answer": "answer answers solution reward_model ground_truth completion",
    "images": "images image image_path",
    "system": "system",
    "task": "task",
    "id": "id",
}


def source_of(path: Path, split: Sequence[str]) -> Source:
    return read_source(path, ("train",) if split == TRAIN else ("validation", "val", "dev", "test"), takes_any=True)


def column_of(record: Mapping[str, Any], candidates: str) -> str:
    """The first that is filled, or else the last that is there. In cr3's own layout, only lower case counted."""
    spellings = {} if is_own_layout(record) else {normalised(name): name for name in record}
    names = [name if name in record else spellings.get(name, "") for name in candidates.split()]
    present = [name for name in names if name and convert.answer_in(record, name) is not None]
    return next((name for name in present if not cells.is_blank(record[name])), present[-1] if present else "")


class ColumnsByRow(Columns):
    def filled(self, record: Mapping[str, Any], role: str) -> str:
        name = column_of(record, ROLES[role]) if role in ROLES else super().filled(record, role)
        return "" if cells.is_blank(record.get(name)) else name


def for_a_reward(stored: Sequence[Row]) -> dataset.OwnColumns:
    """The columns that played no role, and the answer's."""
    kind = Columns([row.columns for row in stored]).kind
    roles = [names for role, names in (ROLES if kind == "questions" else LAYOUTS[kind]).items() if role != "answer"]
    return lambda row: row.columns.keys() - {column_of(row.columns, candidates) for candidates in roles}


def parse_rows(source: Source, release: str, needs_answers: bool) -> list[Row | ValueError]:
    records = [record for _, record in source.records]
    if not all(isinstance(record, dict) for record in records) or Columns(records).kind != "questions":
        return dataset.parse_rows(source)
    columns = ColumnsByRow(records)
    columns.beside_answers = set()
    columns.roles["reply"] = columns.matching(f"{REPLY}|ground_truth|correct_choice_idx")
    if release == "0.1":
        columns.roles = {role: names for role, names in columns.roles.items() if role in ROLES}
    kinds = kinds_of_key(records, columns)

    def question(place: str, record: Record) -> Question:
        row: Record = convert.chat_in(record, columns) | {"id": convert.id_of(record, columns, place)}
        others = row["replies"][1:]
        if column_of(record, ROLES["answer"]) and not columns.filled(record, "answer"):
            row["replies"] = []
        if release != "0.1":
            convert.fill_placeholders(row, columns.cell(record, "objects"))
            row["replies"] = list(map(convert.with_answer_block, row["replies"]))
        convert.read_answers(row, columns, has_reward=True, needs_answer=needs_answers)
        choices = offer(row, record, columns, kinds, needs_answers)
        row["reply"] = ""
        if release != "0.1":
            pictures.gather(row, record, columns)
            row["reply"] = taught_reply(row["replies"][:1] + others, row["answers"])
        if is_own_layout(record):  # markers that did not fit were text
            row["markers_are_text"] = "".join(row["turns"][::2]).count(rows.MARKER) != len(row["images"])
        return replace(rows.question(row, source.folder, place, record), choices=choices)

    return [dataset.attempt(question, place, record) for place, record in source.records]


def taught_reply(replies: list[Any], answers: list[str]) -> str:
    """The first with reasoning beside a right answer block."""
    for text in replies:
        said = read_answer(text) if isinstance(text, str) else None
        if said and any(same_value(said, answer) for answer in answers) and ANSWER.sub("", text).strip():
            return cells.text("reply", text)
    return ""


def is_own_layout(record: Mapping[str, Any]) -> bool:
    texts = (record.get("prompt"), record.get("answer"))
    return record.get("images") is not None and all(isinstance(text, str | bool) for text in texts)


def options_in(record: Record, columns: Columns, prompt: str) -> tuple[Options, str]:
    """Lettered by their places, and nan was one."""
    name, _, found = cells_in(record, columns)
    if not isinstance(found, list):
        written = "" if cells.is_blank(found) else cells.text(name, found)
        return {}, "" if written in prompt else f"\n{written}"
    options = lettered(name, string.ascii_uppercase, found, cells.is_blank)
    return options, lines_for(options, prompt)


def readings(key: str, options: Options) -> dict[str, str]:
    """A letter counted whatever text followed it."""
    return {kind: letter or key.lstrip("(")[0].upper() for kind, letter in keys.readings(key, options).items()}


def kinds_of_key(records: Sequence[Record], columns: Columns) -> list[str]:
    kinds = list(keys.KINDS)
    for record in records:
        with contextlib.suppress(ValueError):
            key = convert.answer_in(record, columns.filled(record, "answer"))
            found = readings(str(key).strip(), options_in(record, columns, "")[0])
            kinds = [kind for kind in kinds if kind in found or not found]
    return kinds


def offer(row: Record, record: Record, columns: Columns, kinds: list[str], needs_answer: bool) -> tuple[str, ...]:
    """Gives the row its options, and every spelling of a right one. Of a key's readings, the first was taken."""
    prompt = row["turns"][-1]
    options, lines = options_in(record, columns, prompt)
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
    if by_text and lines and keys.names_all(prompt, options.values()):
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


def apart_from(rows: list[Row], val_rows: list[Row], digests: Digests, release: str) -> list[Row]:
    """0.1 trained on all rows. Where each shared an image with --val-data, 0.2 took those not in it, or else all."""
    if release == "0.1":
        return rows
    held = {splitting.identity(row, digests) for row in val_rows}
    unequal = [row for row in rows if splitting.identity(row, digests) not in held]
    return splitting.apart_from(rows, val_rows, digests) or unequal or rows


def as_read_today(earlier: Sequence[Row], today: Sequence[Row | ValueError]) -> tuple[list[Row], set[str]]:
    """And what has changed. What SFT teaches stays, as does a row that is now refused or shows other images."""
    by_source = {row.source: row for row in today if isinstance(row, Question)}
    updated, changes = list(earlier), set()
    for index, was in enumerate(earlier):
        if isinstance(was, Triplet):
            continue
        now = by_source.get(was.source)
        if now is None or now.images != was.images or (was.answer and not now.answer):
            changes.add("rows that a new run would refuse, or show with other images, stay as they were")
            continue
        updated[index] = replace(now, reply=was.reply)
        for name, field in {"prompts": "parts", "system texts": "system", "tasks": "task", "answers": "answer"}.items():
            if getattr(was, field) != getattr(now, field):
                changes.add(f"some {name} differ")
    return updated, changes
