"""Reading the JSON that a run left."""

import json
import re
from collections.abc import Iterator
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
