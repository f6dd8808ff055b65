"""A JSON or JSONL file as records: what it holds, before anything is known about their meaning."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep; flatten it"
LINE_END = re.compile(r"\r\n?|\n")  # str.splitlines() would also split at a separator inside a caption

Entry = tuple[str, Any]  # where a record stands, and the record. A broken one is its ValueError


class Number(str):
    """A JSON number as it was typed, so that the answer 2.50 does not become 2.5."""


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """("file:line", value) for each entry of a JSONL file or JSON array. A broken entry's value is its error."""
    yield from json_entries(path, read_text(path))


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}. Give the path of a data file") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot read {path}: it is not UTF-8 text (byte {error.start}). Save it as UTF-8") from error


def json_entries(path: Path, text: str) -> list[Entry]:
    """The text is one JSON value, or else one a line."""
    try:
        document = parse_json(text)
    except ValueError as error:
        return lines_or_error(path, text, error)
    if isinstance(document, list):
        return [(f"{path}: item {number}", record) for number, record in enumerate(document, 1)]
    blank_lines = LINE_END.findall(text.removesuffix(text.lstrip()))
    return [(f"{path}:{len(blank_lines) + 1}", document)]


def lines_or_error(path: Path, text: str, error: ValueError) -> list[Entry]:
    """The entries of a JSONL file. One broken value that spans many lines gets one error, and not one a line."""
    lines = list(line_entries(path, text))
    if not lines or isinstance(lines[0][1], dict | list):
        return lines
    if not text.lstrip().startswith("[") and any(isinstance(record, dict) for _, record in lines):
        return lines
    if not isinstance(error, json.JSONDecodeError):
        return [(str(path), error)]
    if error.msg == "Extra data":
        return [(f"{path}:{error.lineno}", ValueError("a second JSON value starts here; write one object a line"))]
    return [(f"{path}:{error.lineno}", ValueError(f"not valid JSON ({error.msg})"))]


def line_entries(path: Path, text: str) -> Iterator[Entry]:
    for number, line in enumerate(LINE_END.split(text), 1):
        if not line.strip():
            continue
        try:
            record = parse_json(line)
        except json.JSONDecodeError as error:
            record = ValueError(f"not valid JSON ({error.msg}); write one whole object a line")
        except ValueError as error:
            record = error
        yield f"{path}:{number}", record


def parse_json(text: str) -> Any:
    """Numbers stay as they were typed."""
    try:
        value = json.loads(text, parse_int=Number, parse_float=Number)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check_depth(value)
    return value


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    raise ValueError(TOO_DEEP)


def with_numbers(value: Any) -> Any:
    """A copy, as json.loads() would have given it.

    >>> with_numbers(parse_json('{"box": [1, 2.50], "name": "7"}'))
    {'box': [1, 2.5], 'name': '7'}
    """
    if isinstance(value, dict):
        return {key: with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_numbers(each) for each in value]
    return json.loads(value) if isinstance(value, Number) else value
