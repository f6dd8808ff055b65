"""One cell of a record as a text, a list or an image. `name` is its column's, for messages."""

import ast
import base64
import contextlib
import re
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import Any

from cr3.data.records import parse_json
from cr3.errors import UserError
from tasks import ImageFile

MAX_CHARACTERS = 50_000
IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
IMAGE_KEYS = ("bytes", "path", "image", "image_url", "url")  # of an image that is saved as an object
BASE64 = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # how a PNG, a JPEG, a GIF and a WebP begin
DATA_URI = re.compile(r"data:[\w/+.-]*;base64,")  # "data:image/png;base64,"
NO_COMMA = re.compile(r"""(['"}])\s+(?=['"{])""")  # NumPy writes ['a' 'b'], which to Python is ['ab']


def is_blank(cell: Any) -> bool:
    """An empty cell is None, white space or, from pandas, NaN."""
    return not cell.strip() if isinstance(cell, str) else cell is None or cell != cell


def is_none(cell: Any) -> bool:
    """A hint or an option may also be pandas' NaN, written out."""
    return is_blank(cell) or (isinstance(cell, str) and cell.strip().lower() == "nan")


def text(name: str, cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():  # Parquet's 3.0, in a column that has gaps or fractions
        cell = int(cell)
    if is_blank(cell) or not isinstance(cell, str | int | float | Decimal):
        raise UserError(f'"{name}" is empty or not text; give it a string or a number')
    written = str(cell)
    if len(written) > MAX_CHARACTERS:
        raise UserError(f'"{name}" has {len(written):,} characters; shorten it to {MAX_CHARACTERS:,}')
    written.encode()  # half of a surrogate pair raises here, not in the tokenizer
    return unicodedata.normalize("NFC", written).strip()


def listed(cell: Any) -> list[Any]:
    if isinstance(cell, list):
        return cell
    return [] if is_blank(cell) else [cell]


def structure(cell: Any) -> Any:
    """The list or object that a text holds, as JSON, Python or NumPy writes one. Any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return parse_json(cell, keep_digits=True)
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(NO_COMMA.sub(r"\1, ", cell.strip()))
    return cell


def seems_an_image(cell: Any) -> bool:
    if isinstance(cell, str):
        is_a_name = cell.partition("?")[0].strip().lower().endswith(IMAGE_ENDINGS)
        return is_a_name or cell.startswith(("data:image/", *BASE64))
    if isinstance(cell, dict):
        return "bytes" in cell or any(map(seems_an_image, cell.values()))
    return seems_an_image(cell[0]) if isinstance(cell, list) and cell else isinstance(cell, bytes)


def image(name: str, cell: Any, folder: Path) -> ImageFile:
    """A path, bytes, base64, a data: URI, or an object that holds one of those."""
    if isinstance(cell, dict):
        key = next((key for key in IMAGE_KEYS if cell.get(key)), None)
        if key is None:
            raise UserError(f'"{name}" holds an object with no image; give it "bytes" or a "path"')
        is_base64 = key == "bytes" and isinstance(cell[key], str)
        return from_base64(name, cell[key]) if is_base64 else image(name, cell[key], folder)
    if isinstance(cell, bytes):
        return cell
    typed = str(cell)
    if DATA_URI.match(typed) or (typed.startswith(BASE64) and "." not in typed):
        return from_base64(name, typed.rpartition(",")[2])
    if typed.startswith(("http://", "https://")):
        raise UserError(f'"{name}" is a URL; download the image, and give its path')
    if len(typed) > 4096:
        raise UserError(f'"{name}" is too long for a path; if it is base64, put data:image/png;base64, before it')
    cleaned = text(name, cell).removeprefix("file://").replace("\\", "/")
    return folder / (typed if typed != cleaned and (folder / typed).exists() else cleaned)


def from_base64(name: str, encoded: str) -> bytes:
    try:
        return base64.b64decode(encoded)
    except ValueError as error:
        raise UserError(f'"{name}" holds an image that is not base64 ({error}); save it again') from None
