"""A data file in any of its formats as records: JSONL, JSON, CSV or Parquet."""

import ast
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from internals import columns
from internals.records import Entry, json_entries, parse_json, read_text

OTHER_FORMATS = {
    "a workbook: save its sheet as CSV UTF-8": ".xlsx .xlsm .xls .ods .numbers",
    "an archive: unpack it, and give the data file in it": ".zip .gz .tgz .tar .bz2 .xz .zst .7z",
    "an Arrow file: save it as Parquet, with to_parquet()": ".arrow .feather",
    "a file of Python objects: save its rows as JSONL": ".pkl .pickle .pt .npy .npz",
    "a YAML file: give the JSONL, JSON, CSV or Parquet file that holds the rows": ".yaml .yml",
    "an image: give a JSONL file whose rows name the images": " ".join(columns.IMAGE_ENDINGS),
}
OPENS_JSON = re.compile(r"\s*(\{|\[\s*[{\[\]])")  # an object, or an array of objects or of arrays
LIST_CELL = re.compile(r"""(?s)\[\s*(['"{].*['"}])?\s*\]""")  # ["a.png", "b.png"], but not the box [1, 2, 3, 4]
NO_COMMA = re.compile(r"""(['"}])\s+(?=['"{])""")  # NumPy writes ['a' 'b'], which to Python is ['ab']
SEPARATORS = ",\t;|"
HEADER_WITHIN = 20  # a spreadsheet may put a title above the header
csv.field_size_limit(2**31 - 1)  # a cell may hold an image


def read_entries(path: Path) -> list[Entry]:
    """Where each record stands, and the record. A name with * in it stands for all the files that it matches."""
    matches = sorted(path.parent.glob(path.name)) if "*" in path.name and not path.exists() else []
    return [entry for file in matches or [path] for entry in file_entries(file)]


def file_entries(path: Path) -> list[Entry]:
    ending = path.suffix.lower()
    if ending in (".parquet", ".pq"):
        return parquet_entries(path)
    for description, endings in OTHER_FORMATS.items():
        if ending in endings.split():
            raise ValueError(f"{path} is {description}")
    text = read_text(path)
    if text.startswith("version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer: fetch the data with `git lfs pull`")
    if ending in (".json", ".jsonl") or OPENS_JSON.match(text) or not text.strip():
        return unkeyed(path, json_entries(path, text))
    return list(csv_entries(path, text))


def unkeyed(path: Path, entries: list[Entry]) -> list[Entry]:
    """The rows of a file that is one object, {id: row}. Any other file's entries stay as they are."""
    document = entries[0][1] if len(entries) == 1 else None
    if not isinstance(document, dict) or not document or columns.count_known(document) > 1:
        return entries
    if not all(isinstance(record, dict) for record in document.values()):
        return entries
    return [(f"{path}: {key}", {**record, "id": key}) for key, record in document.items()]


def parquet_entries(path: Path) -> list[Entry]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError(f"reading {path} needs a package: pip install pyarrow") from None
    records = []
    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256):
            records += batch.to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise ValueError(f"cannot read {path} as Parquet ({error}): check the path, or download it again") from error
    return [(f"{path}: row {number}", record) for number, record in enumerate(records, 1)]


def csv_entries(path: Path, text: str) -> Iterator[Entry]:
    separator, header_line = find_header(text)
    lines = itertools.islice(io.StringIO(text, newline=""), header_line, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    source = f"{path}:{header_line + 1}"
    try:
        header = [name.strip() for name in next(reader)]
        while True:
            source = f"{path}:{header_line + reader.line_num + 1}"
            cells = next(reader, None)
            if cells is None:
                return
            if any(cell.strip() for cell in cells):
                yield source, csv_record(header, cells)
    except csv.Error as error:
        mend = 'put the whole cell in quotes, and write each quote inside it as ""'
        yield source, ValueError(f"a quote that opens a cell does not close it ({error}); {mend}")


def find_header(text: str) -> tuple[str, int]:
    """The separator, and the index of the line, that give the most known column names."""
    best = (0, SEPARATORS[0], 0)
    for index, line in enumerate(itertools.islice(io.StringIO(text, newline=""), HEADER_WITHIN)):
        for separator in SEPARATORS:
            known = columns.count_known(name.strip().strip('"') for name in line.split(separator))
            if known > best[0]:
                best = (known, separator, index)
    return best[1:]


def csv_record(header: Sequence[str], cells: Sequence[str]) -> dict[str, Any] | ValueError:
    if any(cell.strip() for cell in cells[len(header) :]):
        return ValueError(f"{len(cells)} cells under {len(header)} columns; quote each cell that holds the separator")
    record = {}
    for name, cell in itertools.zip_longest(header, cells, fillvalue=""):
        if name in record:
            return ValueError(f'two columns are named "{name}"; rename one')
        if name:
            record[name] = csv_value(cell)
    return record


def csv_value(cell: str) -> Any:
    """A cell is text, unless it holds a list as JSON, Python or NumPy writes one.

    >>> [csv_value(cell) for cell in ("['red' 'crimson']", "[1, 2]", "007")]
    [['red', 'crimson'], '[1, 2]', '007']
    """
    text = cell.strip()
    if not LIST_CELL.fullmatch(text):
        return cell
    with contextlib.suppress(ValueError):
        return parse_json(text)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(NO_COMMA.sub(r"\1, ", text))
    return cell
