"""The benchmarks that come as VLMEvalKit's TSV files, with that toolkit's prompts and groups."""

import base64
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cr3.data.records import Record
from cr3.data.tables import read_table
from cr3.errors import UserError
from cr3.evaluation.cells import (
    WHOLE,
    gold_answers,
    index_cell,
    letters_of,
    listed,
    one_of,
    option_key,
    text_cell,
    tidy,
    whole_number,
)
from cr3.evaluation.files import convert, image_finder, with_decimal_keys
from cr3.evaluation.items import Item
from cr3.reading.text import only
from cr3.reading.values import YES_NO
from tasks import ImageFile, Question

MME_REASONING = ("code_reasoning", "commonsense_reasoning", "numerical_calculation", "text_translation")
MME_PERCEPTION = "OCR artwork celebrity color count existence landmark position posters scene".split()
MMMU_SPLITS = ("validation", "dev", "test")
HALLUSION_INDEX = re.compile(r"([^_]+_[^_]+)_[^_]+_([^_]+)_([^_]+)_([^_]+)")  # VD_illusion_1_0_0_0
ROTATION = 1_000_000  # how far apart the indices of an MMBench question's rotations are


def vlmevalkit(name: str, file: Path) -> list[Item]:
    """The file holds its images in base64, or else names them."""
    rows = settled(read_table(file, "index", "question", "answer"))
    image_cells = {tidy(row["index"]).removesuffix(".0"): row.get("image", "") for _, row in rows}
    locate = image_finder(file, f"images/{file.stem}", "images")

    def to_items(row: Record, _: str) -> list[Item]:
        if "image" not in row:
            paths = [locate(image) for image in listed(row["image path"])]
            return [vlmevalkit_item(name, row, paths)]
        cell = row["image"].strip()
        if 0 < len(cell) <= 64:  # too short for an image: the index of the row that has it
            if index_cell(cell) not in image_cells:
                raise UserError(f"the image is {cell!r}, and should be base64 or the index of another row")
            cell = image_cells[index_cell(cell)]
        if not cell:
            return []
        images = [base64.b64decode(image) for image in listed(cell)]
        return [vlmevalkit_item(name, row, images)]

    return with_decimal_keys(convert(rows, to_items))


def settled(table: Iterable[tuple[str, Record]]) -> list[tuple[str, Record]]:
    """A cell that reads nan is empty, as pandas meant it. Numeric keys become letters, if the file shows how."""
    rows = list(table)
    for _, row in rows:
        row |= {name: "" for name, cell in row.items() if name != "prediction" and cell.strip().lower() == "nan"}
    choices = [row for _, row in rows if options_of(row)]
    numbered = [row for row in choices if WHOLE.fullmatch(tidy(row["answer"]))]
    readings = [[letter_of(row, first) for row in numbered] for first in (None, 0, 1)]
    if len(numbered) < len(choices):  # beside letters or texts, a number is no place, or else a slip
        readings = [] if any(map(all, readings[1:])) else readings[:1]
    fitting = {tuple(letters) for letters in readings if all(letters)}
    for row, letter in zip(numbered, fitting.pop() if len(fitting) == 1 else (), strict=False):
        row["answer"] = letter
    return rows


def letter_of(row: Record, first: int | None) -> str | None:
    """The option that a number names: as its place when counted from `first`, or else as its text."""
    number = int(index_cell(row["answer"]))
    options = options_of(row)
    if first is None:
        return only(letter for letter, text in options.items() if index_cell(text) == str(number))
    return only(letter for letter in options if ord(letter) - ord("A") + first == number)


def vlmevalkit_item(name: str, row: Record, images: Sequence[ImageFile]) -> Item:
    """One row of a VLMEvalKit TSV file, with that toolkit's prompt and groups."""
    index = index_cell(row["index"])
    answer = row["answer"].strip()
    if not answer:
        raise UserError("there is no answer; use a split that has them")
    text = row.get("question", "")
    question = Question(index, name, (*images, text), answer)
    return ITEM_MAKERS[name](question, row)


def mme_item(question: Question, row: Record) -> Item:
    """Each category counts its questions (acc), and its images with both questions right (acc+)."""
    image = text_cell("image_path", tidy(row["image path"]))
    question = replace(question, answer=option_key(question.answer, YES_NO))
    return mme_groups(question, row["category"], image.replace("\\", "/"))


def mme_groups(question: Question, category: str, image: str) -> Item:
    category = one_of("category", category, [*MME_PERCEPTION, *MME_REASONING])  # a new one would add 200 points
    groups = {f"{category}_acc": question.id, f"{category}_acc+": ""}
    return Item(question, f"{category}/{image}", groups, YES_NO)


def hallusion_item(question: Question, row: Record) -> Item:
    """It counts answers (aAcc), figures with every question right (fAcc), and questions right on each figure (qAcc)."""
    match = HALLUSION_INDEX.match(question.id)
    if not match:
        raise UserError(f"the index is {question.id[:40]!r}, and should read like VD_illusion_1_0_0_0")
    named_in_index, example, figure, asked = match.groups()
    category = letters_of(text_cell("l2-category", row["l2-category"]))
    if named_in_index.upper().startswith(("VD_", "VS_")):
        one_of("l2-category", row["l2-category"], [named_in_index])
    groups = {"aAcc": question.id, "fAcc": figure, "qAcc": asked}
    question = replace(question, answer=option_key(question.answer, YES_NO))
    return Item(question, f"{category}/{example}", groups, YES_NO)


def ocrbench_item(question: Question, row: Record) -> Item:
    category = letters_of(text_cell("category", row["category"]))
    rule = "formula" if category.startswith("handwrittenmathematical") else "text"
    golds = gold_answers(question.answer)
    return Item(question, question.id, {"accuracy": ""}, {}, rule, golds)


def mmbench_item(question: Question, row: Record) -> Item:
    """Circular: each rotation of a question's options is a row, and their indices are a million apart."""
    if row.get("g index", "").strip():
        unit = index_cell(row["g index"])
    else:
        question = replace(question, id=str(whole_number("index", question.id)))
        unit = str(int(question.id) % ROTATION)
    groups = {"circular": "", "accuracy": question.id}
    item = general_item(question, row)
    return replace(item, unit=unit, groups=groups)


def mmmu_item(question: Question, row: Record) -> Item:
    """Each split is a metric, and the images stand within the text."""
    groups = {mmmu_split(row["split"]): ""}
    item = general_item(question, row)
    parts = interleave(item.question.text, question.images)
    return replace(item, question=replace(item.question, parts=parts), groups=groups)


def mmmu_split(cell: str) -> str:
    return "validation" if letters_of(cell) == "val" else one_of("split", cell, MMMU_SPLITS)


def with_known_groups(name: str, item: Item) -> Item:
    """Release 0.1 saved MME's categories and MMMU's splits as the benchmark's file spelt them."""
    if name == "mme":
        category, _, image = item.unit.partition("/")
        return mme_groups(item.question, category, image)
    if name == "mmmu":
        return replace(item, groups={mmmu_split(split): "" for split in item.groups})
    return item


def general_item(question: Question, row: Record) -> Item:
    """A choice among the row's options or, if it has none, an open question."""
    options = options_of(row)
    prompt = general_prompt(question.text, row.get("hint", ""), options)
    question = replace(question, parts=(*question.images, prompt))
    groups = {"accuracy": ""}
    if not options:
        return Item(question, question.id, groups, {}, "open", gold_answers(question.answer))

    answer = option_key(question.answer, lost_options(row, options) | options)
    options = dict(sorted(({answer: ""} | options).items()))
    return Item(replace(question, answer=answer), question.id, groups, options)


def lost_options(row: Record, options: Mapping[str, str]) -> dict[str, str]:
    """The empty cells among the options, or just after them: pandas saves one that reads "None" or "NA" as empty."""
    count = string.ascii_uppercase.index(max(options)) + 2
    return {letter: "" for letter in string.ascii_uppercase[:count] if letter.lower() in row}


def options_of(row: Record) -> dict[str, str]:
    """The columns A, B and so on. After I, the first letter that has no column ends them: X may be something else."""
    options = {}
    for letter in string.ascii_uppercase:
        option = row.get(letter.lower())
        if option is None and letter > "I":
            break
        if option and option.strip():
            options[letter] = option
    return options


def general_prompt(text: str, hint: str, options: Mapping[str, str]) -> str:
    prompt = f"Hint: {hint}\n" if hint else ""
    prompt += f"Question: {text}\n"
    if options:
        prompt += "Options:\n"
        for letter, option in options.items():
            prompt += f"{letter}. {option}\n"
        prompt += "Please select the correct answer from the options above. \n"
    return prompt


def interleave(text: str, images: Sequence[ImageFile]) -> tuple[str | ImageFile, ...]:
    """Images stand where the text names them. Any that it does not name come first.

    >>> interleave("Is <image 2> it?", [b"one", b"two"])
    (b'one', 'Is ', b'two', ' it?')
    """
    if not images:
        return (text,)
    highest = min(len(images), 9)
    pieces = re.split(rf"<image ([1-{highest}])>", text)  # text, an image's number, text, ...
    named = pieces[1::2]
    parts: list[str | ImageFile] = []
    for number, image in enumerate(images, 1):
        if str(number) not in named:
            parts.append(image)
    for position, piece in enumerate(pieces):
        if position % 2 == 1:
            parts.append(images[int(piece) - 1])
        elif piece:
            parts.append(piece)
    return tuple(parts)


ITEM_MAKERS = {
    "mmbench": mmbench_item,
    "mme": mme_item,
    "mmmu": mmmu_item,
    "hallusionbench": hallusion_item,
    "mmstar": general_item,
    "ocrbench": ocrbench_item,
}
