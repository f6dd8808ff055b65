"""Reading the JSON that a run left, and writing a summary of it without replacing anyone's file."""

import json
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any]
MAX_DEPTH = 100  # of lists and objects inside each other
STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[][{}]')  # finds {, "a]" and } in {"a]": 1}


def read_object(file: Path) -> Record:
    """A file that is one JSON object."""
    return parse_object(read_text(file), file, line=1)


def read_log(file: Path) -> Iterator[tuple[int, Record]]:
    """Each line's number and object. A missing file has none."""
    if not file.exists():
        return
    lines = read_text(file).split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield number, parse_object(line, file, number)
        except ValueError:
            being_written = number == len(lines) and line.startswith("{") and too_deep(line) is None
            if not being_written:
                raise


def read_text(file: Path) -> str:
    data = file.read_bytes()
    return data.decode(json.detect_encoding(data), "replace")


def parse_object(text: str, file: Path, line: int) -> Record:
    """The object in a text that starts on this line of this file."""
    position = too_deep(text)
    if position is not None:
        raise broken(file, line + text.count("\n", 0, position), f"JSON nested more than {MAX_DEPTH} deep")
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise broken(file, line + error.lineno - 1, f"not valid JSON ({error.msg})") from error
    except ValueError as error:
        raise broken(file, line, "a number with too many digits") from error
    if not isinstance(value, dict):
        raise broken(file, line, "not a JSON object")
    return value


def too_deep(text: str) -> int | None:
    """The position of the first bracket that opens past MAX_DEPTH, if there is one."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return None
    depth = 0
    for token in STRING_OR_BRACKET.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        if depth > MAX_DEPTH:
            return token.start()
    return None


def broken(file: Path, line: int, cause: str) -> ValueError:
    return ValueError(f"{file}:{line}: {cause}. Mend or remove that line")


def check_replaceable(file: Path, is_ours: Callable[[str], bool]) -> None:
    """Refuse a file whose text is not what this command writes."""
    if file.is_dir():
        raise ValueError(f"{file} is a folder, and a file is to go there: move it, or choose another --out")
    if file.is_file() and not is_ours(read_text(file)):
        raise ValueError(f"{file} holds something that this command did not write: move it, or choose another --out")


def write_own(file: Path, text: str, is_ours: Callable[[str], bool]) -> None:
    """Write a new file, or replace one of ours. An interruption never leaves half of it."""
    check_replaceable(file, is_ours)
    data = text.encode("utf-8", "replace")
    if file.exists() and not file.is_file():  # such as /dev/stdout
        file.write_bytes(data)
        return
    file = file.resolve()  # a link stays a link
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
