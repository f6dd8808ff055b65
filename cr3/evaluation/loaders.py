"""Benchmark files, as their publishers ship them, to items. Those that come as VLMEvalKit's are in vlmevalkit.py."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cr3.data import dataset
from cr3.data.data_sets import TEST
from cr3.data.dataset import read_data
from cr3.data.records import Record, read_records
from cr3.data.tables import read_parquet, read_table
from cr3.errors import UserError
from cr3.evaluation.cells import is_true, option_key, text_cell, whole_number
from cr3.evaluation.files import (
    Missing,
    check_once,
    convert,
    image_finder,
    read_zipped,
    sugarcrepe_files,
    sugarcrepe_rows,
)
from cr3.evaluation.items import Item, is_taken
from cr3.reading.values import YES_NO
from tasks import ImageFile, Question, Row, Triplet, all_questions, make_question

MMVP_OPTIONS = re.compile(r"(?is)\s*\(a\)\s*(.*?)\s*\(b\)\s*(.*?)\s*")  # "(a) Open (b) Closed"


def four_questions(triplet: Triplet, unit: str) -> list[Item]:
    """Winoground's scheme. A pair's questions have the same options and opposite answers, so a fixed guess fails."""
    captions = (triplet.caption, triplet.neg_caption)
    items = []
    for metric, task in (("text", "vg-tcr"), ("image", "tg-vcr")):
        pair = [
            make_question(triplet, task, swap=False),
            make_question(triplet.flipped(), task, swap=True),
        ]
        for side, question in enumerate(pair):
            question = replace(question, id=f"{unit}-{metric}-{side}")
            groups = {metric: "", "group": ""}
            options = dict(zip(question.choices, captions, strict=True))
            items.append(Item(question, unit, groups, options))
    return items


def triplets(file: Path) -> list[Item]:
    """Any file that train.py takes triplets from, asked as Winoground is."""
    rows, _ = read_data(file)
    items = []
    for number, row in enumerate(rows):
        if not isinstance(row, Triplet):
            raise UserError(f"{file} holds questions, and this benchmark needs triplets")
        items += four_questions(row, str(number))
    return items


def winoground(file: Path) -> list[Item]:
    """Two images and two captions a row. The images are in a folder, a zip file or the parquet file itself."""
    locate = image_finder(file, "images")
    archive = file.parent / "images.zip"

    def image_file(cell: Any) -> ImageFile:
        if isinstance(cell, dict) and isinstance(cell["bytes"], bytes):
            return cell["bytes"]
        image = locate(text_cell("image", cell).removesuffix(".png") + ".png")
        if not image.exists() and archive.exists():
            return read_zipped(archive, f"images/{image.name}")
        return image

    def to_items(row: Record, number: str) -> list[Item]:
        triplet = Triplet(
            id=number,
            image=image_file(row["image_0"]),
            caption=text_cell("caption_0", row["caption_0"]),
            neg_image=image_file(row["image_1"]),
            neg_caption=text_cell("caption_1", row["caption_1"]),
        )
        return four_questions(triplet, number)

    parquet_files = [file] if file.suffix == ".parquet" else sorted(file.parent.glob("*.parquet"))
    has_images = archive.exists() or (file.parent / "images").is_dir()
    if file.suffix == ".parquet" or (parquet_files and not has_images):
        rows = read_parquet(parquet_files[0])
    else:
        rows = read_records(file)
    check_once(rows, "id")
    return convert(rows, to_items)


def cola(file: Path) -> list[Item]:
    """A row is a list: an image's URL, its caption, the other image's URL, and its caption."""
    locate = image_finder(file, "images", "vg_gqa_images", "VG_100K", "VG_100K_2")

    def to_items(row: list[str], number: str) -> list[Item]:
        if not isinstance(row, list) or len(row) != 4:
            raise UserError("a row should be a list: a URL, its caption, another URL and its caption")
        url = text_cell("first URL", row[0])
        neg_url = text_cell("second URL", row[2])
        triplet = Triplet(
            id=number,
            image=locate(url.split("/")[-1]),
            neg_image=locate(neg_url.split("/")[-1]),
            caption=text_cell("first caption", row[1]),
            neg_caption=text_cell("second caption", row[3]),
        )
        return four_questions(triplet, number)

    return convert(read_records(file), to_items)


def mmvp(file: Path) -> list[Item]:
    """One two-choice question a row. Rows 1 and 2 are a pair, then 3 and 4, and so on."""
    locate = image_finder(file, "MMVP Images", "MMVP_Images", "images")

    def to_items(row: Record, _: str) -> list[Item]:
        index = whole_number("index", row["index"])
        match = MMVP_OPTIONS.fullmatch(row["options"])
        if not match:
            raise UserError("options should read (a) ... (b) ...")
        options = {"A": match[1], "B": match[2]}
        answer = option_key(row["correct answer"], options)
        text = (
            f"{text_cell('question', row['question']).strip()}\n"
            f"A. {options['A']}\n"
            f"B. {options['B']}\n"
            "Output the final answer with the option's letter A or B."
        )
        image = locate(f"{index}.jpg")
        question = Question(str(index), "mmvp", (image, text), answer)
        pair = (index + 1) // 2
        groups = {"pair": "", "accuracy": str(index)}
        return [Item(question, str(pair), groups, options)]

    return convert(read_table(file, "index", "question", "options", "correct answer"), to_items)


def sugarcrepe(path: Path) -> list[Item]:
    """An image, its caption and a made-up one a row, and a file a category. Asked as vg-tcr, in both orders."""
    files = sugarcrepe_files(path)
    if not files:
        raise Missing(f"there is no sugarcrepe/*.json at {path}")
    placed = []
    for file in files:
        category = file.stem.lower()
        locate = image_finder(file, "images", "val2017")
        rows = sugarcrepe_rows(file)
        for number, (key, row) in enumerate(rows.items()):
            unit = f"{category}-{key}"
            source = f"{file}: row {key}"
            triplet = Triplet(unit, locate(row["filename"]), row["caption"], b"", row["negative_caption"], source)
            placed.append((number / len(rows), both_orders(triplet, category)))
    placed.sort(key=lambda entry: entry[0])  # the categories interleave, so that --limit takes its share of each
    return [item for _, pair in placed for item in pair]


def both_orders(triplet: Triplet, category: str) -> list[Item]:
    items = []
    for swap in (False, True):
        question = replace(make_question(triplet, "vg-tcr", swap), id=f"{triplet.id}-{int(swap)}")
        captions = (triplet.neg_caption, triplet.caption) if swap else (triplet.caption, triplet.neg_caption)
        groups = {"both_orders": "", "accuracy": question.id, category: ""}
        items.append(Item(question, triplet.id, groups, dict(zip(question.choices, captions, strict=True))))
    return items


def vsr(file: Path) -> list[Item]:
    """An image and a caption a row, with the label 1 if they match. Asked as citm."""
    locate = image_finder(file, "images", "train2017", "val2017", "trainval2017")

    def to_items(row: Record, number: str) -> list[Item]:
        image = locate(text_cell("image", row["image"]))
        caption = text_cell("caption", row["caption"])
        matches = is_true("label", row["label"])
        triplet = Triplet(number, image, caption, b"", caption)  # the same caption twice: `swap` sets only the answer
        question = make_question(triplet, "citm", swap=not matches)
        return [Item(question, number, {"accuracy": ""}, YES_NO)]

    return convert(read_records(file), to_items)


def tallyqa(file: Path) -> list[Item]:
    """One counting question a row, simple or complex."""
    locate = image_finder(file, ".", "images")

    def to_items(row: Record, number: str) -> list[Item]:
        image = locate(text_cell("image", row["image"]))
        text = text_cell("question", row["question"]) + "\nAnswer the question using a single number."
        difficulty = "simple" if is_true("issimple", row["issimple"]) else "complex"
        answer = str(whole_number("answer", row["answer"]))
        question = Question(number, "tallyqa", (image, text), answer)
        groups = {"accuracy": "", difficulty: ""}
        return [Item(question, number, groups, options={}, rule="number")]

    rows = read_records(file)
    check_once(rows, "question_id", "image", "question")
    return convert(rows, to_items)


def own_questions(path: Path, has_reward: bool = False) -> list[Item]:
    """The headline is the accuracy over all questions, and each task has its own."""
    path = dataset.data_file(path)
    rows, _ = read_data(path, TEST, has_reward)
    if os.environ.get("RANK", "0") == "0":
        print(dataset.describe(path, rows))
    ids_differ = len({row.id for row in rows}) == len(rows)
    rows = [row if ids_differ else replace(row, id=str(number)) for number, row in enumerate(rows, 1)]

    items = []
    for question in all_questions(with_choices(rows)):  # for --likelihood
        unit = question.id
        if not isinstance(rows[0], Question):  # a triplet is asked in each task
            question = replace(question, id=f"{unit}-{question.task}")
        metric = f"task {question.task}" if is_taken(question.task) else question.task
        groups = {"accuracy": question.id, metric: question.id}
        rule = "value" if question.by_value else "exact"
        items.append(Item(question, unit, groups, dict(question.options), rule, question.answers))
    return items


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
