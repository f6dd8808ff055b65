"""A file as text, and JSON or JSONL as records: what they hold, before anything is known about their meaning."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from cr3.errors import UserError

LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")  # str.splitlines() would also split inside a caption
OPENS_A_DOCUMENT = re.compile(r"\s*+(\[\s*\{|[^\r\n]*[\[{,][ \t]*[\r\n])")  # and not a line of JSONL

Record = dict[str, Any]
PlacedRecord = tuple[str, Any]  # where a record stands, and the record. A broken one is its UserError


class Number(str):
    """A JSON number as it was typed, so that the answer 2.50 does not become 2.5."""


AS_TYPED = json.JSONDecoder(parse_int=Number, parse_float=Number)


def read_text(path: Path) -> str:
    """UTF-8, UTF-16, or the Windows-1252 of Excel's plain CSV."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Give the path of a data file") from error
    if not data:
        return ""
    return UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "windows-1252"]).unicode_markup or ""


def lines_of(text: str) -> Iterator[str]:
    return (match[0] for match in LINE.finditer(text))


def parse_json(text: str, keep_digits: bool = False) -> Any:
    """With `keep_digits`, each number is a Number. A fault is a JSONDecodeError, whose msg says what is wrong."""
    try:
        return AS_TYPED.decode(text) if keep_digits else json.loads(text)
    except json.JSONDecodeError as error:
        problem = "a second JSON value starts here" if error.msg == "Extra data" else f"not valid JSON ({error.msg})"
        raise json.JSONDecodeError(problem, text, error.pos) from None
    except RecursionError:
        raise json.JSONDecodeError("JSON that is nested too deeply", text, 0) from None
    except ValueError:
        raise json.JSONDecodeError("a number with too many digits", text, 0) from None


def read_json(path: Path) -> Record:
    """A file that is one JSON object."""
    try:
        value = parse_json(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: {error.msg}. Mend that line") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object, {{...}}")
    return value


def read_object(path: Path) -> Record:
    """The same for a file that may be missing, or someone else's: it is then empty."""
    with contextlib.suppress(UserError):
        return read_json(path)
    return {}


def read_objects(path: Path) -> list[Record]:
    """The lines of a log that are JSON objects: not one that a kill has torn."""
    with contextlib.suppress(UserError):
        return [record for _, record in line_entries(path, read_text(path)) if isinstance(record, dict)]
    return []


def changed(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The names of the entries that differ. One that was not stored counts as None."""
    return [name for name in now if was.get(name) != now[name]]


def read_records(path: Path) -> list[PlacedRecord]:
    """The entries of a JSONL file or a JSON array, with their numbers as typed."""
    return json_entries(path, read_text(path))


def json_entries(path: Path, text: str) -> list[PlacedRecord]:
    """The text is one JSON value, or else one a line. A broken value of many lines gets one error, not one a line."""
    try:
        document = parse_json(text, keep_digits=True)
    except json.JSONDecodeError as error:
        if OPENS_A_DOCUMENT.match(text):
            return [(f"{path}:{error.lineno}", UserError(f"{error.msg}; mend it, or write one object a line"))]
        return list(line_entries(path, text, keep_digits=True))
    if isinstance(document, list):
        return [(f"{path}: item {number}", record) for number, record in enumerate(document, 1)]
    first_line = next(number for number, line in enumerate(lines_of(text), 1) if line.strip())
    return [(f"{path}:{first_line}", document)]


def line_entries(path: Path, text: str, keep_digits: bool = False) -> Iterator[PlacedRecord]:
    for number, line in enumerate(lines_of(text), 1):
        if not line.strip():
            continue
        try:
            record = parse_json(line, keep_digits)
        except json.JSONDecodeError as error:
            record = UserError(f"{error.msg}; write one whole object a line")
        yield f"{path}:{number}", record


def with_numbers(value: Any) -> Any:
    """A copy, as json.loads() would have given it.

    >>> with_numbers(parse_json('{"box": [1, 2.50], "name": "7"}', keep_digits=True))
    {'box': [1, 2.5], 'name': '7'}
    """
    if isinstance(value, dict):
        return dict(zip(value, map(with_numbers, value.values()), strict=True))
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return json.loads(value) if isinstance(value, Number) else value
