"""One record of a data file as a triplet or a question. docs/data.md has the layouts."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cr3.data import chats, extras, options
from cr3.data.cells import clean_text, read_answers, read_image
from cr3.data.chats import MARKER, Chat
from cr3.data.columns import QUESTION, Columns, is_blank, is_own_layout, normalised, quoted
from cr3.data.records import Record, with_numbers
from cr3.errors import UserError
from cr3.reading.values import same_value
from rewards import ANSWER, read_answer
from tasks import ImageFile, ModelTurn, Question, Row, Triplet, make_question

TRIPLET_KEYS = ("image", "caption", "neg_image", "neg_caption")


@dataclass(frozen=True)
class Reading:
    """How a file's rows are to be read."""

    needs_answers: bool = True  # a reward of the user's own may do without
    has_reward: bool = False
    with_extras: bool = True  # those of extras.py and options.py; a run that began without them keeps its rows
    splits: tuple[str, ...] = ("train",)  # of a data set that has several, the first of these
    kinds_of_key: tuple[str, ...] = options.KINDS


USUAL = Reading()


def parse_row(record: Any, folder: Path, source: str, reading: Reading = USUAL) -> Row:
    """One record as a triplet or a question, or a ValueError that says what to mend."""
    if isinstance(record, ValueError):
        raise record
    if not isinstance(record, dict):
        raise UserError("expected a JSON object, {...}, with a name for each value")
    columns = Columns(record)
    line_number = re.split(r"[: ]", source)[-1]
    name = str(label(columns.get("id"), line_number))
    if columns.kind == "questions":
        return parse_question(columns, folder, name, source, reading)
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


def parse_question(columns: Columns, folder: Path, name: str, source: str, reading: Reading) -> Question:
    chat = chat_of(columns)
    if reading.with_extras:
        chat = extras.with_texts(chat, columns)
    answers = question_answers(columns, chat, reading.needs_answers)
    choices: tuple[str, ...] = ()
    if reading.with_extras:
        lines, answers, choices = options.offer(
            columns, chat.prompt, answers, reading.kinds_of_key, reading.needs_answers
        )
        chat = extras.with_images(replace(chat, prompt=chat.prompt + lines), columns)
        extras.refuse_unread(chat, columns, reading.has_reward)
        if not reading.has_reward and len(answers) > 1 and is_a_box(with_numbers(chat.reply)):
            raise UserError("its answer may be one box, or four accepted numbers; write it as one text, or as four")

    images = [read_image(columns.names.get("images", "images"), image, folder) for image in chat.images]
    turns = [clean_text(columns.names["prompt"], text) for text in (*chat.history, chat.prompt)]
    turns[1::2] = map(ModelTurn, turns[1::2])
    return Question(
        id=name,
        task=clean_text("task", label(columns.get("task"), "default")),
        parts=place_images(turns, images, strict=not is_own_layout(columns.record)),
        answer=answers[0],
        choices=choices,
        source=source,
        other_answers=tuple(answers[1:]),
        system=system_text(columns, chat),
        reply=written_reply(columns, chat, answers) if reading.with_extras else "",
        by_value=True,
        options=options.options_of(columns) if choices else {},  # type: ignore[arg-type]
        columns=columns.record,
    )


def chat_of(columns: Columns) -> Chat:
    """The row as a chat. Its columns of images and of answers win over what the chat itself holds."""
    if "prompt" not in columns.names:
        raise UserError(no_prompt(columns.record))
    value = columns.values["prompt"]
    if value and isinstance(value, dict | list) and not chats.is_chat(value):
        mend = 'give one text or a chat; if the file is saved by column, save it by row (orient="records")'
        raise UserError(f'"{columns.names["prompt"]}" holds several values; {mend}')
    chat = chats.read_chat(value) if chats.is_chat(value) else Chat(value)
    cell = columns.get("images")
    images = cell if isinstance(cell, list) or cell is None else [cell]
    prompt = clean_text(columns.names["prompt"], chat.prompt)
    return replace(chat, prompt=prompt, images=images or chat.images, reply=columns.values.get("answer", chat.reply))


def no_prompt(record: Mapping[str, Any]) -> str:
    """What a record that is no row seems to be, and what to change."""
    lists = [name for name, value in record.items() if chats.is_chat(value)]
    if lists:
        return f"this object is not a row, but holds a list under {quoted(lists)}; save only the list of rows"
    wanted = f"a question needs one named {' or '.join(QUESTION['prompt'])}, and a triplet {', '.join(TRIPLET_KEYS)}"
    return f"the filled columns are {quoted(name for name in record if record[name] is not None) or 'none'}; {wanted}"


def question_answers(columns: Columns, chat: Chat, needs_answer: bool) -> list[str]:
    """With a reward of the user's own, a row may have no answer that can be read. It is then ""."""
    name = columns.names.get("answer") or next(iter(columns.extra("reply")), columns.names["prompt"])
    try:
        if chat.reply is None:
            wanted = " or ".join(QUESTION["answer"])
            raise UserError(f"missing answer among {quoted(columns.record)}; name it {wanted}, or give --reward")
        return read_answers(name, chat.reply)
    except ValueError:
        if needs_answer:
            raise
        return [""]


def written_reply(columns: Columns, chat: Chat, answers: Sequence[str]) -> str:
    """The first text with reasoning beside a right answer: the answer's own, the chat's reply, or a like column's."""
    own = chats.read_chat(columns.values["prompt"]).reply if chats.is_chat(columns.values["prompt"]) else None
    alike = [
        cell for name, cell in columns.record.items() if normalised(name) in (*QUESTION["answer"], "response", "output")
    ]
    cells: list[Any] = [chat.reply, own, *alike]
    for cell in cells:
        text = chats.text_of(cell[0]) if chats.is_chat(cell) else cell
        said = read_answer(text) if isinstance(text, str) else None
        if said and any(same_value(said, answer) for answer in answers) and ANSWER.sub("", text).strip():
            return clean_text("reply", text)
    return ""


def is_a_box(value: Any) -> bool:
    match value:
        case [int() | float(), int() | float(), int() | float(), int() | float()]:
            return value[0] < value[2] and value[1] < value[3]
    return False


def system_text(columns: Columns, chat: Chat) -> str:
    """The chat's own, or else the column's."""
    value = columns.get("system") if is_blank(chat.system) else chat.system
    if value is None or (is_own_layout(columns.record) and not isinstance(value, str)):
        return ""
    return clean_text("system", value)


def place_images(turns: Sequence[str], images: Sequence[ImageFile], strict: bool) -> tuple[str | ImageFile, ...]:
    """Each image at its marker, or all before a chat with none. Unless `strict`, markers that do not fit are text.

    >>> place_images(["Is <image> in <image>?"], [b"cat", b"room"], strict=True)
    ('Is ', b'cat', ' in ', b'room', '?')
    """
    markers = sum(text.count(MARKER) for text in turns[::2])
    if markers and markers != len(images) and strict:
        raise UserError(f"the prompt places {markers} image(s), and the row has {len(images)}; mark each, or none")
    if markers != len(images):
        return (*images, *turns)
    left = iter(images)
    parts: list[str | ImageFile] = []
    for turn in turns:
        first, *texts = [turn] if isinstance(turn, ModelTurn) else turn.split(MARKER)
        parts.append(first)
        for text in texts:
            parts += [next(left), text]
    return tuple(part for part in parts if part != "")
