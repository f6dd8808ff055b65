"""A data file as records: what it holds, before anything is known about their meaning."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LINE_END = re.compile(r"\r\n?|\n")  # str.splitlines() would also split at a separator inside a caption


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """("file:line", value) for each entry of a JSONL file or JSON array. A broken entry's value is its error."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {path}: {error}. Give the path of a JSONL file saved as UTF-8") from error
    if text.lstrip().startswith("["):
        yield from array_records(path, text)
    else:
        yield from line_records(path, text)


def array_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    try:
        records = parse_json(text)
    except json.JSONDecodeError as error:
        yield f"{path}:{error.lineno}", ValueError(f"not valid JSON ({error.msg})")
        return
    for number, record in enumerate(records, 1):
        yield f"{path}: item {number}", record


def line_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(LINE_END.split(text), 1):
        if not line.strip():
            continue
        try:
            record = parse_json(line)
        except json.JSONDecodeError as error:
            record = ValueError(f"not valid JSON ({error.msg}); write one whole object a line")
        yield f"{path}:{number}", record


def parse_json(text: str) -> Any:
    """Numbers stay as they were typed."""
    return json.loads(text, parse_int=str, parse_float=str)
