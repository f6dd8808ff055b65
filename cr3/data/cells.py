"""One cell of a record as text, as answers or as an image. `key` is its column's name, for messages."""

import base64
import binascii
import json
import re
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import Any

from cr3.data import chats
from cr3.data.columns import BASE64, is_blank, normalised
from cr3.data.records import Number, with_numbers
from cr3.errors import UserError
from rewards import TAG, read_answer
from tasks import ImageFile

MAX_CHARACTERS = 50_000
IMAGE_KEYS = ("bytes", "path", "image", "image_url", "url")  # of an image that is saved as an object
DATA_URI = re.compile(r"data:[\w/+.-]*;base64,")  # "data:image/png;base64,"


def clean_text(key: str, value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # Parquet's 3.0, in a column that has gaps or fractions
        value = int(value)
    if is_blank(value) or not isinstance(value, str | int | float | Decimal):
        raise UserError(f'"{key}" is empty or not text; give it a string or a number')
    text = str(value)
    if len(text) > MAX_CHARACTERS:
        raise UserError(f'"{key}" has {len(text):,} characters; shorten it to {MAX_CHARACTERS:,}')
    text.encode()  # half of a surrogate pair raises here, not in the tokenizer
    return unicodedata.normalize("NFC", text).strip()


def read_answers(key: str, value: Any) -> list[str]:
    """Each accepted answer. Outside the column "answer", a list of numbers is one answer, such as a box.

    >>> read_answers("answer", [3, "three"]), read_answers("solution", [0, 0, 4, 4])
    (['3', 'three'], ['[0, 0, 4, 4]'])
    """
    if chats.is_chat(value) and len(value) == 1 and "role" in value[0]:  # TRL's "completion"
        value = chats.text_of(value[0])
    if chats.is_chat(value) and all("answer" in each for each in value):  # VQA's, one from each person
        value = [each["answer"] for each in value]
    if not isinstance(value, list) or not value:
        return [bare_answer(key, value)]
    all_numbers = all(isinstance(each, Number | int | float) for each in value)
    if all_numbers and len(value) > 1 and normalised(key) not in ("answer", "answers"):
        return [json.dumps(with_numbers(value))]
    return list(dict.fromkeys(bare_answer(key, each) for each in value))


def bare_answer(key: str, value: Any) -> str:
    """
    >>> bare_answer("solution", "<think>Two and one.</think> <answer> 3 </answer>")
    '3'
    """
    if isinstance(value, dict | list) and value:
        raise UserError(f'"{key}" holds a structure, which no reply can equal; give text, or judge it with --reward')
    text = clean_text(key, value)
    answer = read_answer(text) or text
    if TAG.search(answer):
        raise UserError(f'"{key}" holds a <think> or <answer> tag but not one answer block; give the bare answer')
    return answer


def read_image(key: str, value: Any, folder: Path) -> ImageFile:
    """A path, bytes, a data: URI, or an object that holds one of those."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), str) and value["bytes"]:
            return from_base64(key, value["bytes"])
        held = [value[name] for name in IMAGE_KEYS if value.get(name)]
        if not held:
            raise UserError(f'"{key}" holds an object with no image; give it "bytes" or a "path"')
        return read_image(key, held[0], folder)
    if isinstance(value, str) and DATA_URI.match(value):
        return from_base64(key, value.partition(",")[2])
    if isinstance(value, str) and value.startswith(BASE64) and "." not in value:
        return from_base64(key, value)
    if isinstance(value, str) and value.startswith(("http://", "https://")):
        raise UserError(f'"{key}" is a URL; download the image, and give its path')
    return image_path(key, value, folder)


def from_base64(key: str, text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError) as error:
        raise UserError(f'"{key}" holds an image that is not base64 ({error}); save it again') from None


def image_path(key: str, value: Any, folder: Path) -> Path:
    """Backslashes are read as separators, unless a file has the very name that was typed."""
    if isinstance(value, str) and len(value) > 4096:
        raise UserError(f'"{key}" is too long for a path; if it is base64, put data:image/png;base64, before it')
    cleaned = folder / clean_text(key, value).removeprefix("file://").replace("\\", "/")
    uncleaned = folder / str(value)
    if not cleaned.exists() and uncleaned.exists():
        return uncleaned
    return cleaned
