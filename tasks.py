"""Triplets to questions (Table 2), and reading, splitting and drawing them. docs/data.md has the file formats."""

import functools
import hashlib
import io
import json
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from tqdm import tqdm

TASKS = ("tg-vcr", "vg-tcr", "citm")
THINK = (
    "\nFirst output the thinking process in <think> </think> tags"
    " and then output the final answer in <answer> </answer> tags."
)
MAX_PIXELS, MAX_ASPECT, MAX_CHARACTERS = 120_000_000, 200, 50_000
Image.MAX_IMAGE_PIXELS = MAX_PIXELS

Picture = Path | bytes  # an image file, or the contents of one


@dataclass(frozen=True)
class Triplet:
    """Two matched image-caption pairs. Each is the other's hard negative."""

    id: str
    image: Picture
    caption: str
    neg_image: Picture
    neg_caption: str
    source: str = ""  # file and line, for messages

    @property
    def images(self) -> list[Picture]:
        return [self.image, self.neg_image]

    def flipped(self) -> "Triplet":
        return Triplet(self.id, self.neg_image, self.neg_caption, self.image, self.caption, self.source)


@dataclass(frozen=True)
class Question:
    id: str
    task: str
    parts: tuple[str | Picture, ...]  # text and images, in reading order
    answer: str
    choices: tuple[str, ...] = ()  # the answers it could have had
    source: str = ""

    @property
    def images(self) -> list[Picture]:
        return [part for part in self.parts if not isinstance(part, str)]

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    def content(self, think: bool) -> list[str | Image.Image]:
        """What the model is shown, with or without the instruction to think in tags."""
        parts = [part if isinstance(part, str) else load_image(part) for part in self.parts]
        if think:
            parts.append(parts.pop() + THINK if isinstance(parts[-1], str) else THINK)  # type: ignore[operator]
        return parts


Row = Triplet | Question  # a line of a data file


def make_question(triplet: Triplet, task: str, swap: bool) -> Question:
    """Table 2. `swap` gives the mirror image: the options change places, or CITM shows the other caption."""
    image_1, image_2 = (triplet.neg_image, triplet.image) if swap else (triplet.image, triplet.neg_image)
    caption_1, caption_2 = (triplet.neg_caption, triplet.caption) if swap else (triplet.caption, triplet.neg_caption)
    parts: tuple[str | Picture, ...]
    if task == "tg-vcr":
        text = f"\nWhich image best matches the caption below?\nCaption: {triplet.caption}\n"
        parts = (
            "First image: ",
            image_1,
            "\nSecond image: ",
            image_2,
            text + "Output the final answer with First or Second.",
        )
        choices = ("First", "Second")
    elif task == "vg-tcr":
        text = f"Which caption best describes the given image?\nA. {caption_1}\nB. {caption_2}\n"
        parts, choices = (triplet.image, text + "Output the final answer with the option's letter A or B."), ("A", "B")
    elif task == "citm":
        text = f"Does the below caption precisely describe the given image?\nCaption: {caption_1}\n"
        parts, choices = (triplet.image, text + "Output the final answer with Yes or No."), ("Yes", "No")
    else:
        raise ValueError(f"there is no task {task!r} for triplets")
    return Question(triplet.id, task, parts, choices[swap], choices, triplet.source)


def task_names(rows: Sequence[Row]) -> list[str]:
    return sorted({row.task for row in rows if isinstance(row, Question)}) or list(TASKS)


def all_questions(rows: Sequence[Row], mirror: bool = False) -> list[Question]:
    """Every row in every task, as validation asks them: each answer is right equally often."""
    questions = []
    for index, row in enumerate(rows):
        if isinstance(row, Question):
            questions.append(row)
        else:
            triplet, swaps = row.flipped() if index & 2 else row, (False, True) if mirror else (index % 2 == 1,)
            questions += [make_question(triplet, task, swap) for task in TASKS for swap in swaps]
    return questions


class Deck:
    """Deals training questions. `dealt`, the count for each task, is all that a resumed run has to restore."""

    def __init__(self, rows: Sequence[Row], seed: int, mirror: bool = False) -> None:
        self.seed, self.mirror, self.dealt = seed, mirror, Counter[str]()
        self.piles: dict[str | None, list[Row]] = {}  # a pile for each task, or one that all triplet tasks share
        for row in rows:
            self.piles.setdefault(row.task if isinstance(row, Question) else None, []).append(row)

    def deal(self, task: str) -> list[Question]:
        """The task's next question or, with mirror, all four of its triplet. Each pass has its own order."""
        pile, position = (
            (self.piles[task], self.dealt[task]) if task in self.piles else (self.piles[None], self.dealt.total())
        )
        epoch, index = divmod(position, len(pile))
        row, rng = (
            pile[shuffled(len(pile), f"{self.seed}/{epoch}")[index]],
            random.Random(f"{self.seed}/row/{position}"),
        )
        self.dealt[task] += 1
        if isinstance(row, Question):
            return [row]
        # Either pair may be the one asked about: otherwise "pick the image that is not generated" would always win.
        row = row.flipped() if rng.random() < 0.5 else row
        swap = self.dealt[task] % 2 == 0 if task == "citm" else rng.random() < 0.5  # CITM alternates, for 1:1
        # Among the four, no answer, image, caption or order is right more often than another: only a match predicts.
        four = [make_question(side, task, order) for side in (row, row.flipped()) for order in (swap, not swap)]
        return four if self.mirror else four[:1]


@functools.lru_cache(maxsize=256)
def shuffled(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def split(rows: Sequence[Row], digests: Mapping[Picture, str], val_size: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Training and validation rows that share no image. A set of at most twice val_size gives up a fifth instead."""
    parent: dict[object, object] = {}

    def root(node: object) -> object:
        while parent.setdefault(node, node) != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for index, row in enumerate(rows):  # rows linked by an image form a cluster, which goes to one side whole
        for image in row.images:
            parent[root(digests[image])] = root(index)
    clusters: dict[object, list[Row]] = {}
    for index in shuffled(len(rows), f"{seed}/split"):
        clusters.setdefault(root(index), []).append(rows[index])

    def kinds(some: Sequence[Row]) -> Counter[str]:
        return Counter(getattr(row, "task", "") for row in some)

    wanted = val_size if 2 * val_size <= len(rows) else max(1, len(rows) // 5)
    left, held = kinds(rows), Counter[str]()
    chosen: dict[object, list[Row]] = {}
    for first_pass in (True, False) if wanted else ():  # first give every task some validation, then fill up
        for key, cluster in clusters.items():
            count = kinds(cluster)
            if key in chosen or any(count[task] >= left[task] for task in count):  # a task must keep training rows
                continue
            opens_a_task = any(not held[task] for task in count) and 2 * len(cluster) <= len(rows)
            if opens_a_task if first_pass else held.total() + len(cluster) <= wanted:
                chosen[key], left, held = cluster, left - count, held + count
    train = [row for key, cluster in clusters.items() if key not in chosen for row in cluster]
    return train, [row for cluster in chosen.values() for row in cluster]


def load_image(source: Picture) -> Image.Image:
    """Any common image as upright 8-bit RGB, with transparency on white."""
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
        width, height = file.size  # from the header: nothing is decoded yet
        if width * height > MAX_PIXELS or max(width, height) > MAX_ASPECT * min(width, height):
            raise ValueError(f"{width}x{height} is past {MAX_PIXELS:,} pixels or {MAX_ASPECT}:1; resize or crop it")
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """("file:line", value) for each entry of a JSONL file or JSON array. A broken entry's value is its error."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {path}: {error}. Give the path of a JSONL file saved as UTF-8") from error
    loads = functools.partial(json.loads, parse_int=str, parse_float=str)  # numbers stay as they were typed
    if text.lstrip().startswith("["):
        try:
            yield from ((f"{path}: item {number}", record) for number, record in enumerate(loads(text), 1))
        except json.JSONDecodeError as error:
            yield f"{path}:{error.lineno}", ValueError(f"not valid JSON ({error.msg})")
        return
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            try:
                yield f"{path}:{number}", loads(line)
            except json.JSONDecodeError as error:
                yield f"{path}:{number}", ValueError(f"not valid JSON ({error.msg}); write one whole object a line")


def parse_row(record: Any, folder: Path, source: str) -> Row:
    """One record as a triplet or a question, or a ValueError that says what to mend."""
    if not isinstance(record, dict):
        raise record if isinstance(record, ValueError) else ValueError("expected a JSON object, {...}")

    def text(key: str, value: Any) -> str:
        if not isinstance(value, str | bool) or not str(value).strip():
            raise ValueError(f'"{key}" is empty or not text; give it a string or a number')
        if len(str(value)) > MAX_CHARACTERS:
            raise ValueError(f'"{key}" has {len(str(value)):,} characters; shorten it to {MAX_CHARACTERS:,}')
        str(value).encode()  # half of a surrogate pair raises here, not in the tokenizer
        return unicodedata.normalize("NFC", str(value)).strip()

    def path(key: str, value: Any) -> Path:
        clean = folder / text(key, value).replace("\\", "/")
        return folder / str(value) if not clean.exists() and (folder / str(value)).exists() else clean

    is_question = "neg_caption" not in record and bool({"prompt", "answer", "images"} & record.keys())
    keys = ("images", "prompt", "answer") if is_question else ("image", "caption", "neg_image", "neg_caption")
    if missing := [key for key in keys if record.get(key) is None]:
        raise ValueError(f"missing {', '.join(missing)}; a row needs {', '.join(keys)}")
    name = str(record.get("id") or re.split(r"[: ]", source)[-1])
    if is_question:
        images = record["images"] if isinstance(record["images"], list) else [record["images"]]
        parts: tuple[str | Picture, ...] = (
            *(path("images", image) for image in images),
            text("prompt", record["prompt"]),
        )
        answer = text("answer", record["answer"])
        if re.search(r"</?(think|answer)>", answer):
            raise ValueError('"answer" holds a <think> or <answer> tag; give the bare answer')
        return Question(name, text("task", record.get("task") or "default"), parts, answer, source=source)
    caption, neg_caption = text("caption", record["caption"]), text("neg_caption", record["neg_caption"])
    if caption.casefold().split() == neg_caption.casefold().split():
        raise ValueError("the two captions are equal; change one or drop the row")
    return Triplet(
        name, path("image", record["image"]), caption, path("neg_image", record["neg_image"]), neg_caption, source
    )


def digest_image(image: Picture) -> str | ValueError:
    """A hash of the decoded pixels, or why there are none."""
    try:
        pixels = load_image(image)
    except FileNotFoundError:
        return ValueError(f"{image!s} does not exist; paths are relative to the data file")
    except Exception as error:  # each of Pillow's decoders has its own errors
        name = "an embedded image" if isinstance(image, bytes) else image
        return ValueError(f"{name} cannot be used ({error}); replace it or drop the row")
    return hashlib.sha256(f"{pixels.size}".encode() + pixels.tobytes()).hexdigest()


def read_data(path: Path) -> tuple[list[Row], dict[Picture, str]]:
    """A file's rows, and a digest of each image. Every image is decoded, and all problems are raised together."""
    entries: list[tuple[str, Row | ValueError]] = []
    for source, record in read_records(path):
        try:
            entries.append((source, parse_row(record, path.absolute().parent, source)))
        except (ValueError, OSError) as error:
            entries.append((source, ValueError(error)))
    if not entries:
        raise ValueError(f"{path} is empty: it needs one triplet or question a line")
    rows = [row for _, row in entries if not isinstance(row, ValueError)]
    images = list(dict.fromkeys(image for row in rows for image in row.images))
    with ThreadPoolExecutor() as pool:
        results = tqdm(pool.map(digest_image, images), "checking images", len(images), delay=2, leave=False)
        digests = dict(zip(images, results, strict=True))
    problems = []
    for source, row in entries:
        errors: list[object] = [row] if isinstance(row, ValueError) else [digests[image] for image in row.images]
        if isinstance(row, Triplet) and errors[0] == errors[1] and isinstance(errors[0], str):
            errors = [ValueError("the two images are equal; change one or drop the row")]
        elif not isinstance(row, ValueError) and type(row) is not type(rows[0]):
            errors = [ValueError("triplets and questions are mixed; keep one kind in a file")]
        problems += [f"  {source}: {error}" for error in errors if isinstance(error, ValueError)]
    if problems:
        more = [f"  and {len(problems) - 100} more"] if len(problems) > 100 else []
        raise ValueError("\n".join([f"{path} has {len(problems)} problem(s):", *problems[:100], *more]))
    answers: dict[str, dict[str, None]] = {}
    for row in rows:
        if isinstance(row, Question):
            answers.setdefault(row.task, {})[row.answer] = None
    choices = {task: tuple(sorted(found)) for task, found in answers.items()}
    rows = [replace(row, choices=choices[row.task]) if isinstance(row, Question) else row for row in rows]
    return rows, {image: str(digest) for image, digest in digests.items()}


def fingerprint(rows: Sequence[Row], digests: Mapping[Picture, str]) -> str:
    """A hash of what the rows show and say. Moving or renaming files does not change it."""
    content = [
        [[digests[image] for image in row.images]]
        + ([row.caption, row.neg_caption] if isinstance(row, Triplet) else [row.task, row.text, row.answer])
        for row in rows
    ]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
