"""The two layouts that cr3 knows, the triplet and the question. convert.py makes them from any other."""

from collections.abc import Sequence
from pathlib import Path

from cr3.data import cells
from cr3.data.records import Record
from cr3.errors import UserError
from tasks import ImageFile, ModelTurn, Question, Triplet

MARKER = "<image>"
TRIPLET = ("image", "caption", "neg_image", "neg_caption")


def triplet(row: Record, folder: Path, source: str, columns: Record) -> Triplet:
    """`row` has an id and the cells of TRIPLET. `columns` is the row as its file has it."""
    missing = [name for name in TRIPLET if cells.is_blank(row.get(name))]
    if missing:
        raise UserError(f"missing {', '.join(missing)}; in a file of triplets, each row needs {', '.join(TRIPLET)}")
    caption = cells.text("caption", row["caption"])
    neg_caption = cells.text("neg_caption", row["neg_caption"])
    if caption.casefold().split() == neg_caption.casefold().split():
        raise UserError("the two captions are equal; change one or drop the row")
    image = cells.image("image", row["image"], folder)
    neg_image = cells.image("neg_image", row["neg_image"], folder)
    return Triplet(row["id"], image, caption, neg_image, neg_caption, source, columns)


def question(row: Record, folder: Path, source: str, columns: Record) -> Question:
    """`row["turns"]` are the user's and the model's in turn, and end with the prompt. The answers are as typed."""
    images = [cells.image("images", cell, folder) for cell in row["images"]]
    turns = [ModelTurn(text) if number % 2 else text for number, text in enumerate(row["turns"])]
    answer, *other_answers = row["answers"] or [""]
    return Question(
        id=row["id"],
        task=row["task"],
        parts=(*images, *turns) if row["markers_are_text"] else place_images(turns, images),
        answer=answer,
        source=source,
        other_answers=tuple(other_answers),
        system=row["system"],
        reply=row["reply"],
        by_value=True,
        options=row["options"],
        columns=columns,
    )


def place_images(turns: Sequence[str], images: Sequence[ImageFile]) -> tuple[str | ImageFile, ...]:
    """Each image at its marker, or all before a chat with none.

    >>> place_images(["Is <image> in <image>?"], [b"cat", b"room"])
    ('Is ', b'cat', ' in ', b'room', '?')
    """
    markers = sum(text.count(MARKER) for text in turns[::2])
    if not markers:
        return (*images, *turns)
    if markers != len(images):
        raise UserError(f"the prompt places {markers} image(s), and the row has {len(images)}; mark each, or none")
    left = iter(images)
    parts: list[str | ImageFile] = []
    for turn in turns:
        first, *texts = [turn] if isinstance(turn, ModelTurn) else turn.split(MARKER)
        parts.append(first)
        for text in texts:
            parts += [next(left), text]
    return tuple(part for part in parts if part != "")
