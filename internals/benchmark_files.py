"""Finding a benchmark's files in a download, and reading their rows however they were saved."""

import csv
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scoring import Item

Record = dict[str, Any]
LEVELS = 4  # a search covers a folder and three more levels, down or up
HEADER_WITHIN = 20  # a spreadsheet may put a title above the header
PROBLEMS_SHOWN = 20
csv.field_size_limit(2**31 - 1)  # a cell may hold an image


def find(path: Path, *patterns: str) -> Path:
    """`path` if it is a file, else the first match at or a little below it."""
    if path.is_file():
        return path
    for pattern in patterns:
        for depth in range(LEVELS):
            matches = sorted(path.glob("*/" * depth + pattern))
            if matches:
                return matches[0]
    raise FileNotFoundError(f"there is no {patterns[0]} at {path}")


def image_finder(file: Path, *folders: str) -> Callable[[str], Path]:
    """Looks for an image in these folders, beside the file or a few levels above it."""
    places = []
    for parent in file.absolute().parents[:LEVELS]:
        for folder in (*folders, "."):
            place = parent / folder
            if place.is_dir():
                places.append(place)

    def locate(name: str) -> Path:
        expected = file.parent / folders[0] / name  # what a message about a missing image names
        for place in places:
            if (place / name).is_file():
                return place / name
        return expected

    return locate


def read_table(file: Path, *required: str) -> Iterator[tuple[str, Record]]:
    """("file:line", row) with lower-case keys. The header is the first line that has the required columns."""
    text = read_text(file)
    for delimiter in "\t,;|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        header = find_header(reader, required)
        if header is None:
            continue
        padding = [""] * len(header)  # for a row that stops short
        for cells in reader:
            if any(cell.strip() for cell in cells):
                row = dict(zip(header, cells + padding, strict=False))
                yield f"{file}:{reader.line_num}", row
        return
    raise ValueError(f"{file} has no header with the columns {', '.join(required)}")


def read_text(file: Path) -> str:
    data = file.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 ({error.reason} at byte {error.start}): save it as CSV UTF-8") from None


def find_header(reader: Iterator[list[str]], required: Sequence[str]) -> list[str] | None:
    """The columns' names. The reader is left just below them."""
    for cells in itertools.islice(reader, HEADER_WITHIN):
        header = [column_name(cell) for cell in cells]
        if set(required) <= set(header):
            return header
    return None


def column_name(cell: str) -> str:
    name = cell.strip().lower().replace("_", " ")
    return name.replace("lndex", "index")  # one release of MMVP spells it with a lower-case L


def read_parquet(file: Path) -> list[tuple[str, Record]]:
    """("file: row n", row) for each row."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError(f"reading {file} needs a package: pip install pyarrow") from None
    rows = pyarrow.parquet.read_table(file).to_pylist()
    return [(f"{file}: row {number}", row) for number, row in enumerate(rows, 1)]


def convert(records: Iterable[tuple[str, Any]], to_items: Callable[[Any, str], list[Item]]) -> list[Item]:
    """Each record's items; `to_items` also gets the record's number. Problems are raised together, by line."""
    items = []
    problems = []
    for number, (source, record) in enumerate(records):
        try:
            if isinstance(record, ValueError):
                raise record
            for item in to_items(record, str(number)):
                question = replace(item.question, source=source)
                items.append(replace(item, question=question))
        except KeyError as error:
            problems.append(f"  {source}: missing {error}")
        except (ValueError, TypeError, IndexError, SyntaxError) as error:
            problems.append(f"  {source}: {error}")
    if problems:
        heading = f"{len(problems)} row(s) cannot be read; mend them or download the file again:"
        lines = [heading, *problems[:PROBLEMS_SHOWN]]
        raise ValueError("\n".join(lines))
    return items
