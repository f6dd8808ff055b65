"""Tables as people save them: CSV, TSV, workbooks and Parquet. And cells that stay text in a spreadsheet."""

import csv
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from cr3.data.records import PlacedRecord, Record, lines_of, read_text
from cr3.errors import UserError

Line = tuple[str, list[str]]  # where a row starts, and its cells
Likeness = Callable[[list[str]], int]  # how much these cells look like the header; 0 is not at all

SEPARATORS = ",\t;|"
HEADER_WITHIN = 20  # a spreadsheet may put a title above the header
FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")  # what a spreadsheet would compute, after any apostrophes
csv.field_size_limit(2**31 - 1)  # a cell may hold an image


def read_table(file: Path, *required: str) -> Iterator[tuple[str, Record]]:
    """("file:line", row) with lower-case keys. The header is the first line that has the required columns."""
    if file.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise UserError(f"{file}: save it as .xlsx, TSV or CSV first")

    def likeness(cells: list[str]) -> int:
        return set(required) <= set(map(column_name, cells))

    if file.suffix.lower() in (".xlsx", ".xlsm"):
        header, lines = workbook_lines(file, likeness)
    else:
        header, lines, _ = text_lines(file, read_text(file), likeness)
    if not likeness(header):
        raise UserError(f"{file} has no header with the columns {', '.join(required)}")
    for source, row in rows_under(file, list(map(column_name, header)), lines):
        if isinstance(row, UserError):
            raise UserError(f"{source}: {row}")
        yield source, row


def rows_under(file: Path, header: list[str], lines: Iterable[Line]) -> Iterator[PlacedRecord]:
    """Without empty rows, and without columns that have no name."""
    for name, count in Counter(header).items():
        if name and count > 1:
            raise UserError(f'{file}: two columns are named "{name}"; drop or rename one')
    padding = [""] * len(header)  # for a row that stops short
    for source, cells in lines:
        if any(cell.strip() for cell in cells[len(header) :]):
            problem = f"it has {len(cells)} cells under {len(header)} columns"
            yield source, UserError(f"{problem}; quote each cell that holds the separator")
        elif any(cell.strip() for cell in cells):
            yield source, {name: cell for name, cell in zip(header, cells + padding, strict=False) if name}


def column_name(cell: str) -> str:
    name = " ".join(cell.lower().replace("_", " ").split())
    name = name.replace("l2 category", "l2-category")  # VLMEvalKit has both
    return name.replace("lndex", "index")  # one release of MMVP spells it with a lower-case L


# CSV and TSV.


def text_lines(file: Path, text: str, likeness: Likeness) -> tuple[list[str], Iterator[Line], str]:
    """The likeliest header, the rows below it, and their separator."""
    best = (0, SEPARATORS[0], 0)
    for index, line in enumerate(itertools.islice(lines_of(text), HEADER_WITHIN)):
        for separator in SEPARATORS:
            found = likeness([name.strip().strip('"') for name in line[:100_000].split(separator)])
            if found > best[0]:
                best = (found, separator, index)
    _, separator, above = best
    lines = split_rows(file, text, separator, above)
    _, header = next(lines, ("", []))
    return [name.strip() for name in header], lines, separator


def split_rows(file: Path, text: str, delimiter: str, above: int) -> Iterator[Line]:
    """A quote that is never closed would take in the rows below it, up to the next quote or the end of the file."""
    to_parse, to_keep = itertools.tee(itertools.islice(lines_of(text), above, None))
    reader = csv.reader(to_parse, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    header: list[str] = []
    lines_read = 0
    for cells in reader:
        header = header or cells
        source = f"{file}:{above + lines_read + 1}"
        as_written = list(itertools.islice(to_keep, reader.line_num - lines_read))
        lines_read = reader.line_num
        if '"' in as_written[0] and (
            is_badly_quoted(as_written, delimiter) or holds_rows(as_written, header, delimiter)
        ):
            problem = "a cell opens a quote and does not close it at its end"
            raise UserError(f'{source}: {problem}. Close it, and write each " within the cell as ""')
        yield source, cells


def is_badly_quoted(as_written: Sequence[str], delimiter: str) -> bool:
    """White space may follow a closing quote."""
    lines = [delimiter.join(map(str.rstrip, line.split(delimiter))) + "\n" for line in as_written]
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True))
    except csv.Error:
        return True
    return False


def holds_rows(as_written: Sequence[str], header: Sequence[str], delimiter: str) -> bool:
    """A stray quote further down may close the cell. Then its first and last lines are rows, with like indices."""
    first = as_written[0].split(delimiter)
    last = as_written[-1].split(delimiter)
    if len(as_written) == 1 or min(len(first), len(last)) < len(header):
        return False
    column = next((place for place, name in enumerate(header) if column_name(name) == "index"), 0)
    shapes = {re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", cells[column].strip())) for cells in (first, last)}
    return len(shapes) == 1 and first[column] != last[column]


# Workbooks and Parquet.


def workbook_lines(file: Path, likeness: Likeness) -> tuple[list[str], Iterator[Line]]:
    """The header and the rows of the one sheet that has such a header."""
    tables = {}
    for title, rows in read_sheets(file).items():
        lines = iter([(f"{file}: row {number}", cells) for number, cells in enumerate(rows, 1)])
        header = next((cells for _, cells in itertools.islice(lines, HEADER_WITHIN) if likeness(cells)), None)
        if header:
            tables[title] = header, lines
    if len(tables) > 1:
        raise UserError(f"{file} has such a table on each of the sheets {', '.join(tables)}: keep one")
    return next(iter(tables.values()), ([], iter([])))


def read_sheets(file: Path) -> dict[str, list[list[str]]]:
    try:
        import openpyxl
        from openpyxl.utils.escape import unescape
    except ImportError:
        raise UserError(f"reading {file} needs a package: pip install openpyxl") from None
    data = file.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and other parts that are not read
            typed = openpyxl.load_workbook(io.BytesIO(data))
            computed = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
    except Exception as error:  # a broken workbook raises whatever its zip or XML reader does
        raise UserError(f"{file} is not a sound .xlsx workbook ({error}): save or copy it again") from None

    sheets: dict[str, list[list[str]]] = {}
    for sheet in typed.worksheets:
        rows = zip(sheet.values, computed[sheet.title].values, strict=True)
        sheets[sheet.title] = [[unescape(text) for text in map(cell_text, *row)] for row in rows]
    return sheets


def cell_text(typed: object, computed: object) -> str:
    """pandas saves a reply that starts with = as a formula, with no value or with 0. The formula is then the text.

    >>> cell_text(3.0, 3.0), cell_text(None, None), cell_text("=B", 0), cell_text("=UPPER(C2)", "B")
    ('3', '', '=B', 'B')
    """
    value = computed if computed and not str(computed).startswith("#") else typed
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def read_parquet(file: Path) -> list[PlacedRecord]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"reading {file} needs a package: pip install pyarrow") from None
    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
        rows = [row for batch in batches for row in batch.to_pylist()]
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file} is not a sound Parquet file ({error}): check the path, or download it again") from None
    return [(f"{file}: row {number}", row) for number, row in enumerate(rows, 1)]


# Writing.


def as_text(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would take for a formula. `from_text` undoes it.

    >>> [as_text(cell) for cell in ("=1+1", "'=1+1", "'tis", "B")]
    ["'=1+1", "''=1+1", "'tis", 'B']
    """
    return "'" + cell if FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    return cell.removeprefix("'") if FORMULA.match(cell) else cell
