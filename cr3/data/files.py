"""A data file in any of its formats as records: JSONL, JSON, CSV or Parquet."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cr3.data import columns, tables
from cr3.data.records import PlacedRecord, json_entries, read_text
from cr3.errors import UserError

OTHER_FORMATS = {
    "a workbook: save its sheet as CSV UTF-8": ".xlsx .xlsm .xls .ods .numbers",
    "an archive: unpack it, and give the data file in it": ".zip .gz .tgz .tar .bz2 .xz .zst .7z",
    "an Arrow file: give the folder that save_to_disk() wrote, or save it as Parquet": ".arrow .feather",
    "a file of Python objects: save its rows as JSONL": ".pkl .pickle .pt .npy .npz",
    "a YAML file: give the JSONL, JSON, CSV or Parquet file that holds the rows": ".yaml .yml",
    "an image: give a JSONL file whose rows name the images": " ".join(columns.IMAGE_ENDINGS),
}
OPENS_JSON = re.compile(r"\s*(\{|\[\s*[{\[\]])")  # an object, or an array of objects or of arrays
LIST_CELL = re.compile(r"""(?s)\[\s*(['"{].*['"}])?\s*\]""")  # ["a.png", "b.png"], but not the box [1, 2, 3, 4]


def read_entries(path: Path) -> list[PlacedRecord]:
    """Where each record stands, and the record. A name with * in it stands for all the files that it matches."""
    matches = sorted(path.parent.glob(path.name)) if "*" in path.name and not path.exists() else []
    return [entry for file in matches or [path] for entry in file_entries(file)]


def file_entries(path: Path) -> list[PlacedRecord]:
    ending = path.suffix.lower()
    if ending in (".parquet", ".pq"):
        return tables.read_parquet(path)
    for description, endings in OTHER_FORMATS.items():
        if ending in endings.split():
            raise UserError(f"{path} is {description}")
    text = read_text(path)
    if text.startswith("version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer: fetch the data with `git lfs pull`")
    if ending in (".json", ".jsonl") or OPENS_JSON.match(text) or not text.strip():
        return unkeyed(path, json_entries(path, text))
    return list(csv_entries(path, text))


def unkeyed(path: Path, entries: list[PlacedRecord]) -> list[PlacedRecord]:
    """The rows of a file that is one object, {id: row}. Any other file's entries stay as they are."""
    document = entries[0][1] if len(entries) == 1 else None
    if not isinstance(document, dict) or not document or columns.count_known(document) > 1:
        return entries
    if not all(isinstance(record, dict) for record in document.values()):
        return entries
    return [(f"{path}: {key}", {**record, "id": key}) for key, record in document.items()]


def csv_entries(path: Path, text: str) -> Iterator[PlacedRecord]:
    header, lines = tables.text_lines(path, text, columns.count_known, strict=True)
    for source, row in tables.rows_under(path, header, lines):
        yield source, row if isinstance(row, UserError) else {name: csv_value(cell) for name, cell in row.items()}


def csv_value(cell: str) -> Any:
    """A cell is text, unless it holds a list as JSON, Python or NumPy writes one.

    >>> [csv_value(cell) for cell in ("['red' 'crimson']", "[1, 2]", "007")]
    [['red', 'crimson'], '[1, 2]', '007']
    """
    return columns.structure(cell) if LIST_CELL.fullmatch(cell.strip()) else cell
