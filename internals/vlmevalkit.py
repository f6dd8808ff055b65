"""The benchmarks that come as VLMEvalKit's TSV files, with that toolkit's prompts and groups."""

import ast
import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from internals.benchmark_files import Record, convert, find, image_finder, read_table
from internals.images import ImageFile
from scoring import YES_NO, Item
from tasks import Question

TSV_FILES = {
    "mmbench": "MMBench_DEV_EN",
    "mme": "MME",
    "mmmu": "MMMU_DEV_VAL",
    "hallusionbench": "HallusionBench",
    "mmstar": "MMStar",
    "ocrbench": "OCRBench",
}
PYTHON_LIST = re.compile(r"(?s)\[\s*['\"].*['\"]\s*\]")  # "['24/7', '3.43']"


def vlmevalkit(name: str, path: Path) -> list[Item]:
    """The file holds its images in base64, or else names them."""
    stem = TSV_FILES[name]
    file = find(path, f"{stem}.tsv", f"{stem}_V11.tsv")
    rows = list(read_table(file, "index", "question", "answer"))
    image_cells = {row["index"]: row.get("image", "") for _, row in rows}
    locate = image_finder(file, f"images/{file.stem}", "images")

    def to_items(row: Record, _: str) -> list[Item]:
        if "image" not in row:
            paths = [locate(image) for image in listed(row["image path"])]
            return [vlmevalkit_item(name, row, paths)]
        cell = row["image"]
        if 0 < len(cell) <= 64:  # too short for an image: the index of the row that has it
            cell = image_cells[cell]
        if not cell:
            return []
        images = [base64.b64decode(image) for image in listed(cell)]
        return [vlmevalkit_item(name, row, images)]

    return convert(rows, to_items)


def listed(cell: str) -> list[str]:
    """A cell that holds one value, or a Python list of them."""
    if PYTHON_LIST.fullmatch(cell.strip()):
        values = ast.literal_eval(cell.strip())
        return [str(value) for value in values]
    return [cell] if cell else []


def vlmevalkit_item(name: str, row: Record, images: Sequence[ImageFile]) -> Item:
    """One row of a VLMEvalKit TSV file, with that toolkit's prompt and groups."""
    index = row["index"].strip()
    answer = row["answer"].strip()
    if not answer:
        raise ValueError("there is no answer; use a split that has them")
    text = row.get("question", "")
    question = Question(index, name, (*images, text), answer)
    if name == "mme":
        return mme_item(question, row)
    if name == "hallusionbench":
        return hallusionbench_item(question, row)
    if name == "ocrbench":
        return ocrbench_item(question, row)
    if name == "mmbench":
        return mmbench_item(question, row)
    if name == "mmmu":
        return mmmu_item(question, row)
    return general_item(question, row)


def mme_item(question: Question, row: Record) -> Item:
    """Each category counts its questions (acc), and its images with both questions right (acc+)."""
    category = row["category"]
    unit = f"{category}/{row['image path']}"
    groups = {f"{category}_acc": question.id, f"{category}_acc+": ""}
    question = replace(question, answer=question.answer.capitalize())
    return Item(question, unit, groups, YES_NO)


def hallusionbench_item(question: Question, row: Record) -> Item:
    """It counts answers (aAcc), figures with every question right (fAcc), and questions right on each figure (qAcc)."""
    example, figure, asked = question.id.split("_")[3:6]
    unit = f"{row['l2-category']}/{example}"
    groups = {"aAcc": question.id, "fAcc": figure, "qAcc": asked}
    question = replace(question, answer=question.answer.capitalize())
    return Item(question, unit, groups, YES_NO)


def ocrbench_item(question: Question, row: Record) -> Item:
    is_formula = row["category"].startswith("Handwritten Mathematical")
    rule = "formula" if is_formula else "text"
    golds = listed(question.answer)
    return Item(question, question.id, {"accuracy": ""}, {}, rule, golds)


def mmbench_item(question: Question, row: Record) -> Item:
    """Circular: each rotation of a question's options is a row, and their indices are a million apart."""
    unit = row.get("g index")
    if not unit:
        unit = str(int(question.id) % 1_000_000)
    groups = {"circular": "", "accuracy": question.id}
    item = general_item(question, row)
    return replace(item, unit=unit, groups=groups)


def mmmu_item(question: Question, row: Record) -> Item:
    """Each split is a metric, and the images stand within the text."""
    groups = {row["split"]: ""}
    item = general_item(question, row)
    parts = interleave(item.question.text, question.images)
    return replace(item, question=replace(question, parts=parts), groups=groups)


def general_item(question: Question, row: Record) -> Item:
    """A choice among the row's options or, if it has none, an open question."""
    options = {}
    for letter in "ABCDEFGHI":
        option = row.get(letter.lower(), "")
        if option.strip():
            options[letter] = option
    prompt = general_prompt(question.text, row.get("hint", ""), options)
    question = replace(question, parts=(*question.images, prompt))
    groups = {"accuracy": ""}
    if options:
        return Item(question, question.id, groups, options)
    golds = listed(question.answer)
    return Item(question, question.id, groups, {}, "open", golds)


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
