"""A data file in any of its formats as records: JSONL, JSON, CSV or Parquet."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from cr3.data import cells, columns, tables
from cr3.data.records import PlacedRecord, Record, json_entries, read_text
from cr3.errors import UserError

OTHER_FORMATS = {
    "a workbook: save its sheet as CSV UTF-8": ".xlsx .xlsm .xls .ods .numbers",
    "an archive: unpack it, and give the data file in it": ".zip .gz .tgz .tar .bz2 .xz .zst .7z",
    "an Arrow file: give the folder that save_to_disk() wrote, or save it as Parquet": ".arrow .feather",
    "a file of Python objects: save its rows as JSONL": ".pkl .pickle .pt .npy .npz",
    "a YAML file: give the JSONL, JSON, CSV or Parquet file that holds the rows": ".yaml .yml",
    "an image: give a JSONL file whose rows name the images": " ".join(cells.IMAGE_ENDINGS),
}
OPENS_JSON = re.compile(r"\s*(\{|\[\s*[{\[\]])")  # an object, or an array of objects or of arrays
LIST_CELL = re.compile(r"""(?s)\[\s*+(['"{].*['"}])?\s*+\]""")  # ["a.png", "b.png"], but not the box [1, 2, 3, 4]


class Source(NamedTuple):
    records: list[PlacedRecord]
    folder: Path  # that their paths start from
    has_semicolons: bool = False  # as separators, as a spreadsheet saves them where the comma is the decimal mark


def read_files(path: Path) -> Source:
    """A name with * in it stands for all the files that it matches."""
    matches = sorted(path.parent.glob(path.name)) if "*" in path.name and not path.exists() else []
    records, separators = zip(*map(read_file, matches or [path]), strict=True)
    return Source(list(itertools.chain(*records)), path.absolute().parent, ";" in separators)


def read_file(path: Path) -> tuple[list[PlacedRecord], str]:
    """Its records and, if it is CSV, its separator."""
    ending = path.suffix.lower()
    if ending in (".parquet", ".pq"):
        return tables.read_parquet(path), ""
    for description, endings in OTHER_FORMATS.items():
        if ending in endings.split():
            raise UserError(f"{path} is {description}")
    text = read_text(path)
    if text.startswith("version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer: fetch the data with `git lfs pull`")
    if ending in (".json", ".jsonl") or OPENS_JSON.match(text):
        return unkeyed(path, json_entries(path, text)), ""
    header, lines, separator = tables.text_lines(path, text, columns.count_known)
    return [(source, with_lists(row)) for source, row in tables.rows_under(path, header, lines)], separator


def unkeyed(path: Path, entries: list[PlacedRecord]) -> list[PlacedRecord]:
    """The rows of a file that is one object, {id: row}. Any other file's entries stay as they are."""
    document = entries[0][1] if len(entries) == 1 else None
    if not isinstance(document, dict) or not document or columns.count_known(document) > 1:
        return entries
    if not all(isinstance(record, dict) for record in document.values()):
        return entries
    return [(f"{path}: {key}", {**record, "id": key}) for key, record in document.items()]


def with_lists(row: Record | UserError) -> Record | UserError:
    """A cell of a CSV file is text, unless it holds a list as JSON, Python or NumPy writes one.

    >>> with_lists({"answer": "['red' 'crimson']", "box": "[1, 2]", "code": "007"})
    {'answer': ['red', 'crimson'], 'box': '[1, 2]', 'code': '007'}
    """
    if isinstance(row, UserError):
        return row
    return {name: cells.structure(cell) if LIST_CELL.fullmatch(cell.strip()) else cell for name, cell in row.items()}
