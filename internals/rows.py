"""One record of a data file as a triplet or a question. docs/data.md has the formats."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from tasks import Question, Row, Triplet

MAX_CHARACTERS = 50_000
TRIPLET_KEYS = ("image", "caption", "neg_image", "neg_caption")
QUESTION_KEYS = ("images", "prompt", "answer")
TAG = re.compile(r"</?(think|answer)>")


def parse_row(record: Any, folder: Path, source: str) -> Row:
    """One record as a triplet or a question, or a ValueError that says what to mend."""
    if isinstance(record, ValueError):
        raise record
    if not isinstance(record, dict):
        raise ValueError("expected a JSON object, {...}")
    is_question = "neg_caption" not in record and any(key in record for key in QUESTION_KEYS)
    keys = QUESTION_KEYS if is_question else TRIPLET_KEYS
    missing = [key for key in keys if record.get(key) is None]
    if missing:
        raise ValueError(f"missing {', '.join(missing)}; a row needs {', '.join(keys)}")
    line_number = re.split(r"[: ]", source)[-1]
    name = str(record.get("id") or line_number)
    if is_question:
        return parse_question(record, folder, name, source)
    return parse_triplet(record, folder, name, source)


def parse_question(record: dict[str, Any], folder: Path, name: str, source: str) -> Question:
    listed = record["images"]
    if not isinstance(listed, list):
        listed = [listed]
    images = [image_path("images", image, folder) for image in listed]
    prompt = clean_text("prompt", record["prompt"])
    answer = clean_text("answer", record["answer"])
    if TAG.search(answer):
        raise ValueError('"answer" holds a <think> or <answer> tag; give the bare answer')
    task = clean_text("task", record.get("task") or "default")
    return Question(name, task, (*images, prompt), answer, source=source)


def parse_triplet(record: dict[str, Any], folder: Path, name: str, source: str) -> Triplet:
    caption = clean_text("caption", record["caption"])
    neg_caption = clean_text("neg_caption", record["neg_caption"])
    if caption.casefold().split() == neg_caption.casefold().split():
        raise ValueError("the two captions are equal; change one or drop the row")
    image = image_path("image", record["image"], folder)
    neg_image = image_path("neg_image", record["neg_image"], folder)
    return Triplet(name, image, caption, neg_image, neg_caption, source)


def clean_text(key: str, value: Any) -> str:
    text = str(value)
    if not isinstance(value, str | bool) or not text.strip():
        raise ValueError(f'"{key}" is empty or not text; give it a string or a number')
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f'"{key}" has {len(text):,} characters; shorten it to {MAX_CHARACTERS:,}')
    text.encode()  # half of a surrogate pair raises here, not in the tokenizer
    return unicodedata.normalize("NFC", text).strip()


def image_path(key: str, value: Any, folder: Path) -> Path:
    """Backslashes are read as separators, unless a file has the very name that was typed."""
    cleaned = folder / clean_text(key, value).replace("\\", "/")
    as_typed = folder / str(value)
    if not cleaned.exists() and as_typed.exists():
        return as_typed
    return cleaned
