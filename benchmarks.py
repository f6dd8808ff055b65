"""Benchmark files, as their publishers ship them, to items for scoring.py. No torch."""

import ast
import base64
import csv
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from scoring import Item
from tasks import Picture, Question, Triplet, make_question, read_data, read_records

Record = dict[str, Any]
YES_NO = {"Yes": "", "No": ""}
TSV_FILES = {
    "mmbench": "MMBench_DEV_EN", "mme": "MME", "mmmu": "MMMU_DEV_VAL",
    "hallusionbench": "HallusionBench", "mmstar": "MMStar", "ocrbench": "OCRBench",
}  # fmt: skip
WHERE = {
    "mmvp": "huggingface.co/datasets/MMVP/MMVP. The folder holds Questions.csv and MMVP Images/",
    "winoground": "huggingface.co/datasets/facebook/winoground (gated). The folder holds the test parquet file, "
    "or examples.jsonl with images/ or images.zip",
    "cola": "github.com/arijitray1993/COLA. The folder holds COLA_multiobjects_matching_benchmark.json, "
    "and in images/ the files that its URLs name",
    "triplets": "filter_data.py or scenes.py. The folder holds triplets.jsonl and its images",
    "vsr": "github.com/cambridgeltl/visual-spatial-reasoning. The folder holds random/test.jsonl, "
    "and COCO's train2017/ and val2017/ or one images/",
    "tallyqa": "github.com/manoja328/TallyQA_dataset. The folder holds test.json, "
    "and Visual Genome's VG_100K/ and VG_100K_2/",
} | {
    name: f"github.com/open-compass/VLMEvalKit. The folder (its ~/LMUData) holds {file}.tsv"
    for name, file in TSV_FILES.items()
}
csv.field_size_limit(2**31 - 1)  # a cell may hold an image


def find(path: Path, *patterns: str) -> Path:
    """`path` if it is a file, else the first match at or a little below it."""
    matches = (
        match for pattern in patterns for depth in range(4) for match in sorted(path.glob("*/" * depth + pattern))
    )
    if (found := path if path.is_file() else next(matches, None)) is None:
        raise FileNotFoundError(f"there is no {patterns[0]} at {path}")
    return found


def image_finder(file: Path, *folders: str) -> Callable[[str], Path]:
    """Looks for an image in these folders, beside the file or a few levels above it."""
    places = [parent / folder for parent in list(file.absolute().parents)[:4] for folder in (*folders, ".")]
    places = [place for place in places if place.is_dir()]
    return lambda name: next((p / name for p in places if (p / name).is_file()), file.parent / folders[0] / name)


def read_table(file: Path, *required: str) -> Iterator[tuple[str, Record]]:
    """("file:line", row) with lower-case keys. The header is the first line that has the required columns."""
    data = file.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 ({error.reason} at byte {error.start}): save it as CSV UTF-8") from None
    del data
    for delimiter in "\t,;|":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        for _, cells in zip(range(20), rows, strict=False):
            header = [cell.strip().lower().replace("_", " ").replace("lndex", "index") for cell in cells]
            if set(required) <= set(header):
                for cells in rows:
                    if any(cell.strip() for cell in cells):
                        yield f"{file}:{rows.line_num}", dict(zip(header, cells + [""] * len(header), strict=False))
                return
    raise ValueError(f"{file} has no header with the columns {', '.join(required)}")


def convert(records: Iterable[tuple[str, Any]], to_items: Callable[[Any, str], list[Item]]) -> list[Item]:
    """Each record's items; `to_items` also gets the record's number. Problems are raised together, by line."""
    items, problems = [], []
    for number, (source, record) in enumerate(records):
        try:
            if isinstance(record, ValueError):
                raise record
            items += [
                replace(item, question=replace(item.question, source=source)) for item in to_items(record, str(number))
            ]
        except (ValueError, KeyError, TypeError, IndexError, SyntaxError) as error:
            problems.append(f"  {source}: {'missing ' * isinstance(error, KeyError)}{error}")
    if problems:
        raise ValueError(
            "\n".join([f"{len(problems)} row(s) cannot be read; mend them or download the file again:", *problems[:20]])
        )
    return items


def four_questions(triplet: Triplet, unit: str) -> list[Item]:
    """Winoground's scheme. A pair's questions have the same options and opposite answers, so a fixed guess fails."""
    items = []
    for metric, task in (("text", "vg-tcr"), ("image", "tg-vcr")):
        for side, question in enumerate(
            [make_question(triplet, task, False), make_question(triplet.flipped(), task, True)]
        ):
            options = dict(zip(question.choices, (triplet.caption, triplet.neg_caption), strict=True))
            items.append(
                Item(replace(question, id=f"{unit}-{metric}-{side}"), unit, {metric: "", "group": ""}, options)
            )
    return items


def triplets(path: Path) -> list[Item]:
    rows, _ = read_data(find(path, "triplets.jsonl"))
    if not isinstance(rows[0], Triplet):
        raise ValueError(f"{path} holds questions, and this benchmark needs triplets")
    return [item for n, row in enumerate(rows) if isinstance(row, Triplet) for item in four_questions(row, str(n))]


def winoground(path: Path) -> list[Item]:
    file = find(path, "*examples.jsonl", "*.parquet")
    locate, archive = image_finder(file, "images"), file.parent / "images.zip"

    def image(value: Any) -> Picture:
        if isinstance(value, dict):
            return value["bytes"]
        if not (found := locate(f"{value.removesuffix('.png')}.png")).exists() and archive.exists():
            with zipfile.ZipFile(archive) as images:
                return images.read(f"images/{found.name}")
        return found

    def items(row: Record, number: str) -> list[Item]:
        triplet = Triplet(number, image(row["image_0"]), row["caption_0"], image(row["image_1"]), row["caption_1"])
        return four_questions(triplet, number)

    parquet = [file] if file.suffix == ".parquet" else sorted(file.parent.glob("*.parquet"))
    if file.suffix != ".parquet" and (not parquet or archive.exists() or (file.parent / "images").is_dir()):
        return convert(read_records(file), items)
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError(f"reading {parquet[0]} needs a package: pip install pyarrow") from None
    rows = pyarrow.parquet.read_table(parquet[0]).to_pylist()
    return convert(((f"{parquet[0]}: row {n}", row) for n, row in enumerate(rows, 1)), items)


def cola(path: Path) -> list[Item]:
    file = find(path, "COLA_multiobjects*.json")
    locate = image_finder(file, "images", "vg_gqa_images", "VG_100K", "VG_100K_2")

    def items(row: list[str], number: str) -> list[Item]:
        first, second = (locate(url.rsplit("/", 1)[-1]) for url in (row[0], row[2]))
        return four_questions(Triplet(number, first, row[1], second, row[3]), number)

    return convert(read_records(file), items)


def mmvp(path: Path) -> list[Item]:
    file = find(path, "[Qq]uestions.[cC][sS][vV]", "*.csv")
    locate = image_finder(file, "MMVP Images", "MMVP_Images", "images")

    def items(row: Record, _: str) -> list[Item]:
        index, answer = int(float(row["index"])), row["correct answer"].strip().strip("()").upper()
        match = re.fullmatch(r"(?is)\s*\(a\)\s*(.*?)\s*\(b\)\s*(.*?)\s*", row["options"])
        if not match or answer not in ("A", "B"):
            raise ValueError("options should read (a) ... (b) ..., and the answer (a) or (b)")
        text = f"{row['question'].strip()}\nA. {match[1]}\nB. {match[2]}\n"
        text += "Output the final answer with the option's letter A or B."
        question = Question(str(index), "mmvp", (locate(f"{index}.jpg"), text), answer)
        return [
            Item(question, str((index + 1) // 2), {"pair": "", "accuracy": str(index)}, {"A": match[1], "B": match[2]})
        ]

    found = convert(read_table(file, "index", "question", "options", "correct answer"), items)
    indices = {int(item.question.id) for item in found}
    if alone := sorted(index for index in indices if index + (1 if index % 2 else -1) not in indices):
        raise ValueError(
            f"{file}: MMVP is scored in pairs, and the partner of Index {alone[0]} is missing; add or drop it"
        )
    return found


def vsr(path: Path) -> list[Item]:
    file = find(path, "random/test.jsonl", "test.jsonl")
    locate = image_finder(file, "images", "train2017", "val2017", "trainval2017")

    def items(row: Record, number: str) -> list[Item]:
        triplet = Triplet(number, locate(row["image"]), row["caption"], b"", row["caption"])
        return [Item(make_question(triplet, "citm", swap=not int(row["label"])), number, {"accuracy": ""}, YES_NO)]

    return convert(read_records(file), items)


def tallyqa(path: Path) -> list[Item]:
    file = find(path, "test.json")
    locate = image_finder(file, ".", "images")

    def items(row: Record, number: str) -> list[Item]:
        parts = (locate(row["image"]), row["question"] + "\nAnswer the question using a single number.")
        groups = {"accuracy": "", "simple" if row["issimple"] in (True, "1") else "complex": ""}
        return [Item(Question(number, "tallyqa", parts, str(int(row["answer"]))), number, groups, {}, "number")]

    return convert(read_records(file), items)


def listed(cell: str) -> list[str]:
    """A cell that holds one value, or a Python list of them."""
    if re.fullmatch(r"(?s)\[\s*['\"].*['\"]\s*\]", cell.strip()):
        return [str(value) for value in ast.literal_eval(cell.strip())]
    return [cell] if cell else []


def vlmevalkit_item(name: str, row: Record, images: Sequence[Picture]) -> Item:
    """One row of a VLMEvalKit TSV file, with that toolkit's prompt and groups."""
    index, answer, text = row["index"].strip(), row["answer"].strip(), row.get("question", "")
    unit, groups, options, rule = index, {"accuracy": ""}, YES_NO, "option"
    if not answer:
        raise ValueError("there is no answer; use a split that has them")
    if name == "mme":
        unit, answer = f"{row['category']}/{row['image path']}", answer.capitalize()
        groups = {f"{row['category']}_acc": index, f"{row['category']}_acc+": ""}
    elif name == "hallusionbench":
        example, figure, asked = index.split("_")[3:6]
        unit, groups, answer = (
            f"{row['l2-category']}/{example}",
            {"aAcc": index, "fAcc": figure, "qAcc": asked},
            answer.capitalize(),
        )
    elif name == "ocrbench":
        options, rule = {}, "formula" if row["category"].startswith("Handwritten Mathematical") else "text"
    else:
        options = {letter: row[letter.lower()] for letter in "ABCDEFGHI" if row.get(letter.lower(), "").strip()}
        text = (f"Hint: {row['hint']}\n" if row.get("hint") else "") + f"Question: {text}\n"
        if options:
            text += "Options:\n" + "".join(f"{letter}. {option}\n" for letter, option in options.items())
            text += "Please select the correct answer from the options above. \n"
        rule = "option" if options else "open"
        if name == "mmbench":  # circular: a question's rotations are rows, a million apart
            unit, groups = row.get("g index") or str(int(index) % 1_000_000), {"circular": "", "accuracy": index}
        elif name == "mmmu":
            groups = {row["split"]: ""}
    parts: list[str | Picture] = [*images, text]
    if name == "mmmu" and images:  # images stand where the text names them; any that it does not name come first
        pieces = re.split(rf"<image ([1-{min(len(images), 9)}])>", text)
        parts = [image for n, image in enumerate(images, 1) if str(n) not in pieces[1::2]]
        parts += [images[int(piece) - 1] if n % 2 else piece for n, piece in enumerate(pieces) if piece]
    return Item(
        Question(index, name, tuple(parts), answer), unit, groups, options, rule, () if options else listed(answer)
    )


def vlmevalkit(name: str, path: Path) -> list[Item]:
    file = find(path, f"{TSV_FILES[name]}.tsv", f"{TSV_FILES[name]}_V11.tsv")
    rows = list(read_table(file, "index", "question", "answer"))
    cells = {row["index"]: row.get("image", "") for _, row in rows}
    locate = image_finder(file, f"images/{file.stem}", "images")

    def items(row: Record, _: str) -> list[Item]:
        if "image" not in row:
            return [vlmevalkit_item(name, row, [locate(name) for name in listed(row["image path"])])]
        cell = cells[row["image"]] if 0 < len(row["image"]) <= 64 else row["image"]  # short: the row that has the image
        return [vlmevalkit_item(name, row, [base64.b64decode(one) for one in listed(cell)])] if cell else []

    return convert(rows, items)


LOADERS: dict[str, Callable[[Path], list[Item]]] = {
    **{loader.__name__: loader for loader in (mmvp, winoground, cola, triplets, vsr, tallyqa)},
    **{name: partial(vlmevalkit, name) for name in TSV_FILES},
}


def load(name: str, path: Path, limit: int | None = None) -> list[Item]:
    """The benchmark's items: all, or the first `limit` and the rest of their groups."""
    try:
        items = LOADERS[name](path)
        units = {item.unit for item in items[:limit]}
        items = [item for item in items if item.unit in units]
        if not items:
            raise FileNotFoundError(f"there are no questions in {path}")
        missing = {
            i: item.question.source
            for item in items
            for i in item.question.images
            if isinstance(i, Path) and not i.exists()
        }
        for image, source in missing.items():
            raise FileNotFoundError(f"{len(missing)} image(s) are missing, such as {image} for {source}")
    except FileNotFoundError as error:
        raise ValueError(f"{name}: {error}. Get the data from {WHERE[name]}.") from None
    return items


def write_predictions(file: Path, items: Sequence[Item], replies: Sequence[str]) -> None:
    """A TSV file that can be scored again without the benchmark's own files."""
    with open(file, "w", newline="", encoding="utf-8") as out:
        writer = csv.writer(out, delimiter="\t")
        writer.writerow(["index", "question", "answer", "prediction", "scoring"])
        for item, reply in zip(items, replies, strict=True):
            scoring = {key: value for key, value in vars(item).items() if key != "question"}
            writer.writerow([item.question.id, item.question.text, item.question.answer, reply, json.dumps(scoring)])


def read_predictions(name: str, file: Path) -> tuple[list[Item], list[str]]:
    """Items and replies from a file of write_predictions, or of VLMEvalKit."""
    if file.suffix == ".xlsx":
        raise ValueError(f"{file}: save it as TSV or CSV first")
    rows = list(read_table(file, "index", "answer", "prediction", *(() if name in TSV_FILES else ("scoring",))))
    if not rows:
        raise ValueError(f"{file} has no predictions")

    def items(row: Record, _: str) -> list[Item]:
        if "scoring" not in row:
            return [vlmevalkit_item(name, row, [])]
        return [Item(Question(row["index"], name, (row["question"],), row["answer"]), **json.loads(row["scoring"]))]

    return convert(rows, items), [row["prediction"] for _, row in rows]
