"""Benchmark files, as their publishers ship them, to items for scoring.py. No torch.

A loader finds its file and says how one row becomes items. To add a benchmark, write one, and name it in LOADERS
and WHERE. The six benchmarks that come as VLMEvalKit's files are in vlmevalkit.py.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cr3.data import dataset
from cr3.data.dataset import read_data
from cr3.data.records import Record, read_records
from cr3.data.rows import Reading
from cr3.data.tables import read_parquet, read_table
from cr3.errors import UserError
from cr3.evaluation.benchmark_cells import is_true, option_key, text_cell, whole_number
from cr3.evaluation.benchmark_files import Missing, convert, find, image_finder, read_zipped
from cr3.evaluation.completeness import check_complete, check_no_repeats
from cr3.evaluation.scoring import YES_NO, Item, is_taken
from cr3.evaluation.sugarcrepe_files import category_files, read_rows
from cr3.evaluation.vlmevalkit import TSV_FILES, vlmevalkit
from tasks import ImageFile, Question, Triplet, all_questions, make_question

WHERE = {
    "mmvp": "huggingface.co/datasets/MMVP/MMVP. The folder holds Questions.csv and MMVP Images/",
    "winoground": "huggingface.co/datasets/facebook/winoground (gated). The folder holds the test parquet file, "
    "or examples.jsonl with images/ or images.zip",
    "cola": "github.com/arijitray1993/COLA. The folder holds COLA_multiobjects_matching_benchmark.json, "
    "and in images/ the files that its URLs name",
    "triplets": "filter_data.py or scenes.py. The folder holds triplets.jsonl and its images",
    "sugarcrepe": "github.com/RAIVNLab/sugar-crepe. The folder holds its files in sugarcrepe/ or data/, "
    "and COCO's val2017/ or one images/",
    "questions": "a file of your own, such as train.py's --val-data",
    "vsr": "github.com/cambridgeltl/visual-spatial-reasoning. The folder holds random/test.jsonl, "
    "and COCO's train2017/ and val2017/ or one images/",
    "tallyqa": "github.com/manoja328/TallyQA_dataset. The folder holds test.json, "
    "and Visual Genome's VG_100K/ and VG_100K_2/",
}
WHERE |= {
    name: f"github.com/open-compass/VLMEvalKit. The folder (its ~/LMUData) holds {file}.tsv"
    for name, file in TSV_FILES.items()
}
GENERAL = (*TSV_FILES, "vsr", "tallyqa")  # those of the paper's Table 4, which are not like its three tasks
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


def triplets(path: Path) -> list[Item]:
    """Any file that train.py takes triplets from, asked as Winoground is."""
    rows, _ = read_data(find(path, "triplets.jsonl"))
    items = []
    for number, row in enumerate(rows):
        if not isinstance(row, Triplet):
            raise UserError(f"{path} holds questions, and this benchmark needs triplets")
        items += four_questions(row, str(number))
    return items


def winoground(path: Path) -> list[Item]:
    """Two images and two captions a row. The images are in a folder, a zip file or the parquet file itself."""
    file = find(path, "*examples.jsonl", "*.parquet")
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
    check_no_repeats(rows, "id")
    return convert(rows, to_items)


def cola(path: Path) -> list[Item]:
    """A row is a list: an image's URL, its caption, the other image's URL, and its caption."""
    file = find(path, "COLA_multiobjects*.json")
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


def mmvp(path: Path) -> list[Item]:
    """One two-choice question a row. Rows 1 and 2 are a pair, then 3 and 4, and so on."""
    file = find(path, "[Qq]uestions.[cC][sS][vV]", "*.csv")
    locate = image_finder(file, "MMVP Images", "MMVP_Images", "images")

    def to_items(row: Record, _: str) -> list[Item]:
        index = whole_number("index", row["index"])
        match = MMVP_OPTIONS.fullmatch(row["options"])
        if not match:
            raise UserError("options should read (a) ... (b) ...")
        options = {"A": match[1], "B": match[2]}
        answer = option_key(row["correct answer"], options)
        text = (
            f"{row['question'].strip()}\n"
            f"A. {options['A']}\n"
            f"B. {options['B']}\n"
            "Output the final answer with the option's letter A or B."
        )
        image = locate(f"{index}.jpg")
        question = Question(str(index), "mmvp", (image, text), answer)
        pair = (index + 1) // 2
        groups = {"pair": "", "accuracy": str(index)}
        return [Item(question, str(pair), groups, options)]

    rows = read_table(file, "index", "question", "options", "correct answer")
    items = convert(rows, to_items)
    check_complete("mmvp", items)
    return items


def sugarcrepe(path: Path) -> list[Item]:
    """An image, its caption and a made-up one a row, and a file a category. Asked as vg-tcr, in both orders."""
    files = category_files(path)
    if not files:
        raise Missing(f"there is no sugarcrepe/*.json at {path}")
    placed = []
    for file in files:
        category = file.stem.lower()
        locate = image_finder(file, "images", "val2017")
        rows = read_rows(file)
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


def vsr(path: Path) -> list[Item]:
    """An image and a caption a row, with the label 1 if they match. Asked as citm."""
    file = find(path, "random/test.jsonl", "test.jsonl")
    locate = image_finder(file, "images", "train2017", "val2017", "trainval2017")

    def to_items(row: Record, number: str) -> list[Item]:
        image = locate(text_cell("image", row["image"]))
        caption = text_cell("caption", row["caption"])
        matches = is_true("label", row["label"])
        triplet = Triplet(number, image, caption, b"", caption)  # the same caption twice: `swap` sets only the answer
        question = make_question(triplet, "citm", swap=not matches)
        return [Item(question, number, {"accuracy": ""}, YES_NO)]

    return convert(read_records(file), to_items)


def tallyqa(path: Path) -> list[Item]:
    """One counting question a row, simple or complex."""
    file = find(path, "test.json")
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
    check_no_repeats(rows, "question_id", "image", "question")
    return convert(rows, to_items)


def own_questions(path: Path, has_reward: bool = False) -> list[Item]:
    """The headline is the accuracy over all questions, and each task has its own."""
    path = dataset.data_file(path)
    rows, _ = read_data(path, Reading(not has_reward, has_reward, splits=("test", "validation", "val", "dev")))
    if os.environ.get("RANK", "0") == "0":
        print(dataset.describe(path, rows))
    ids_differ = len({row.id for row in rows}) == len(rows)
    rows = [row if ids_differ else replace(row, id=str(number)) for number, row in enumerate(rows, 1)]

    items = []
    for question in all_questions(dataset.with_choices(rows)):  # for --likelihood
        unit = question.id
        if not isinstance(rows[0], Question):  # a triplet is asked in each task
            question = replace(question, id=f"{unit}-{question.task}")
        groups = {"accuracy": question.id, metric_name(question.task): question.id}
        rule = "value" if question.by_value else "exact"
        items.append(Item(question, unit, groups, options={}, rule=rule, golds=question.answers))
    return items


def metric_name(task: str) -> str:
    """
    >>> metric_name("counting"), metric_name("score")
    ('counting', 'task score')
    """
    return f"task {task}" if is_taken(task) else task


LOADERS: dict[str, Callable[[Path], list[Item]]] = {
    "mmvp": mmvp,
    "winoground": winoground,
    "cola": cola,
    "triplets": triplets,
    "questions": own_questions,
    "sugarcrepe": sugarcrepe,
    "vsr": vsr,
    "tallyqa": tallyqa,
}
LOADERS |= {name: partial(vlmevalkit, name) for name in TSV_FILES}


def kind(name: str) -> str:
    """The benchmark of a name that may have a label.

    >>> kind("triplets-raw")
    'triplets'
    """
    return name.split("-")[0]


def load(name: str, path: Path, limit: int | None = None, has_reward: bool = False) -> list[Item]:
    """The benchmark's items: all, or the first `limit` and the rest of their groups."""
    try:
        items = own_questions(path, has_reward) if has_reward else LOADERS[name](path)
        units = {item.unit for item in items[:limit]}
        items = [item for item in items if item.unit in units]
        if not items:
            raise Missing(f"there are no questions in {path}")
        check_images(items)
    except Missing as error:
        raise UserError(f"{name}: {error}. Get the data from {WHERE[name]}.") from None
    return items


def check_images(items: Sequence[Item]) -> None:
    missing = {}  # image -> a row that shows it
    for item in items:
        for image in item.question.images:
            if isinstance(image, Path) and not image.exists():
                missing[image] = item.question.source
    if missing:
        first = next(iter(missing))
        raise Missing(f"{len(missing)} image(s) are missing, such as {first} for {missing[first]}")
