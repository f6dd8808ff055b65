"""One record of a data file as a triplet or a question. docs/data.md has the layouts."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cr3.data import chats
from cr3.data.cells import clean_text, read_answers, read_image
from cr3.data.chats import MARKER, Chat
from cr3.data.columns import IMAGE_ENDINGS, QUESTION, Columns, is_blank, is_plain_question, quoted
from cr3.data.records import Record
from cr3.errors import UserError
from tasks import ImageFile, Question, Row, Triplet, make_question

TRIPLET_KEYS = ("image", "caption", "neg_image", "neg_caption")


def parse_row(record: Any, folder: Path, source: str, needs_answer: bool = True) -> Row:
    """One record as a triplet or a question, or a ValueError that says what to mend."""
    if isinstance(record, ValueError):
        raise record
    if not isinstance(record, dict):
        raise UserError("expected a JSON object, {...}, with a name for each value")
    columns = Columns(record)
    line_number = re.split(r"[: ]", source)[-1]
    name = str(label(columns.get("id"), line_number))
    if columns.kind == "questions":
        return parse_question(columns, folder, name, source, needs_answer)
    if columns.kind == "choices between two captions":
        return parse_caption_choice(columns, folder, name, source)
    values = columns.values
    if columns.kind == "the authors' triplets":
        values = values | authors_images(name, values.get("shard", ""), folder)
    return replace(parse_triplet(values, folder, name, source), columns=record)


def label(value: Any, default: str) -> Any:
    """An id or a task, which may be the number 0."""
    return value if value or type(value) is int else default


# Triplets


def parse_triplet(values: Record, folder: Path, name: str, source: str) -> Triplet:
    missing = [key for key in TRIPLET_KEYS if values.get(key) is None]
    if missing:
        raise UserError(f"missing {', '.join(missing)}; a triplet needs {', '.join(TRIPLET_KEYS)}")
    caption = clean_text("caption", values["caption"])
    neg_caption = clean_text("neg_caption", values["neg_caption"])
    if caption.casefold().split() == neg_caption.casefold().split():
        raise UserError("the two captions are equal; change one or drop the row")
    image = read_image("image", values["image"], folder)
    neg_image = read_image("neg_image", values["neg_image"], folder)
    return Triplet(name, image, caption, neg_image, neg_caption, source)


def authors_images(key: str, shard: object, folder: Path) -> dict[str, str]:
    """The images of shard 5 are in shard-5/, or else in 5/."""
    subfolder = f"shard-{shard}"
    if not (folder / subfolder).is_dir():
        subfolder = str(shard) or "."
    return {"image": f"{subfolder}/{key}.image", "neg_image": f"{subfolder}/{key}.neg_image"}


def parse_caption_choice(columns: Columns, folder: Path, name: str, source: str) -> Question:
    """SugarCrepe's row has no second image, so of the three tasks it serves only vg-tcr."""
    values = columns.values | {"neg_image": columns.get("image")}  # which vg-tcr does not show
    triplet = replace(parse_triplet(values, folder, name, source), columns=columns.record)
    swap = zlib.crc32(triplet.neg_caption.encode()) % 2 == 1  # as good as random, and the same in every run
    return make_question(triplet, "vg-tcr", swap)


# Questions


def parse_question(columns: Columns, folder: Path, name: str, source: str, needs_answer: bool) -> Question:
    if "prompt" not in columns.names:
        raise UserError(no_prompt(columns.record))
    value = columns.values["prompt"]
    if value and isinstance(value, dict | list) and not chats.is_chat(value):
        mend = 'give one text or a chat; if the file is saved by column, save it by row (orient="records")'
        raise UserError(f'"{columns.names["prompt"]}" holds several values; {mend}')
    chat = chats.read_chat(value) if chats.is_chat(value) else Chat(value)
    prompt = clean_text(columns.names["prompt"], chat.prompt)
    images = question_images(columns, chat, folder)
    answer, *other_answers = question_answers(columns, chat, needs_answer)
    return Question(
        id=name,
        task=clean_text("task", label(columns.get("task"), "default")),
        parts=place_images(prompt, images, strict=not is_plain_question(columns.record)),
        answer=answer,
        source=source,
        other_answers=tuple(other_answers),
        system=system_text(columns, chat),
        columns=columns.record,
    )


def no_prompt(record: Mapping[str, Any]) -> str:
    """What a record that is no row seems to be, and what to change."""
    lists = [name for name, value in record.items() if chats.is_chat(value)]
    if lists:
        return f"this object is not a row, but holds a list under {quoted(lists)}; save only the list of rows"
    wanted = f"a question needs one named {' or '.join(QUESTION['prompt'])}, and a triplet {', '.join(TRIPLET_KEYS)}"
    return f"the filled columns are {quoted(name for name in record if record[name] is not None) or 'none'}; {wanted}"


def question_images(columns: Columns, chat: Chat, folder: Path) -> list[ImageFile]:
    cell = columns.get("images")
    if cell is None and not chat.images:
        refuse_unread_images(columns)
        return []
    listed = chat.images if cell is None else cell
    if not isinstance(listed, list):
        listed = [listed]
    return [read_image(columns.names.get("images", "images"), image, folder) for image in listed or chat.images]


def refuse_unread_images(columns: Columns) -> None:
    """A question may have no image. But one whose image is in a column of another name must not be asked blind."""
    for name in columns.others():
        cell = columns.record[name]
        first = cell[0] if isinstance(cell, list) and cell else cell
        is_embedded = isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)
        is_named = isinstance(first, str) and first.lower().endswith(IMAGE_ENDINGS)
        if is_embedded or is_named:
            raise UserError(f'"{name}" seems to hold an image, and is not read as one; name that column "images"')
        if name.lower() in ("video", "videos") and cell:
            raise UserError(f'"{name}" holds a video, and cr3 reads only images; give its frames as "images"')


def question_answers(columns: Columns, chat: Chat, needs_answer: bool) -> list[str]:
    """With a reward of the user's own, a row may have no answer that can be read. It is then ""."""
    role = "answer" if "answer" in columns.names else "prompt"
    value = columns.values.get("answer", chat.reply)
    try:
        if value is None:
            wanted = " or ".join(QUESTION["answer"])
            raise UserError(f"missing answer among {quoted(columns.record)}; name it {wanted}, or give --reward")
        return read_answers(columns.names[role], value)
    except ValueError:
        if needs_answer:
            raise
        return [""]


def system_text(columns: Columns, chat: Chat) -> str:
    """The chat's own, or else the column's."""
    value = columns.get("system") if is_blank(chat.system) else chat.system
    if value is None or (is_plain_question(columns.record) and not isinstance(value, str)):
        return ""
    return clean_text("system", value)


def place_images(prompt: str, images: Sequence[ImageFile], strict: bool) -> tuple[str | ImageFile, ...]:
    """Each image at its marker, or all before a prompt with none. Unless `strict`, markers that do not fit are text.

    >>> place_images("Is <image> in <image>?", [b"cat", b"room"], strict=True)
    ('Is ', b'cat', ' in ', b'room', '?')
    """
    markers = prompt.count(MARKER)
    if markers and markers != len(images) and strict:
        raise UserError(f"the prompt places {markers} image(s), and the row has {len(images)}; mark each, or none")
    if markers != len(images):
        return (*images, prompt)
    first, *texts = prompt.split(MARKER)
    parts: list[str | ImageFile] = [first]
    for image, text in zip(images, texts, strict=True):
        parts += [image, text]
    return tuple(part for part in parts if part != "")
