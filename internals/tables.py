"""Tables as people save them: TSV, CSV and workbooks. And cells that stay text when a spreadsheet opens them."""

import csv
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Line = tuple[str, list[str], list[str]]  # where a row starts, its cells, and its lines as they stand in the file

HEADER_WITHIN = 20  # a spreadsheet may put a title above the header
FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")  # what a spreadsheet would compute, after any apostrophes
csv.field_size_limit(2**31 - 1)  # a cell may hold an image


def read_table(file: Path, *required: str) -> Iterator[tuple[str, Record]]:
    """("file:line", row) with lower-case keys. The header is the first line that has the required columns."""
    if file.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise ValueError(f"{file}: save it as .xlsx, TSV or CSV first")
    is_workbook = file.suffix.lower() in (".xlsx", ".xlsm")
    header, lines = workbook_lines(file, required) if is_workbook else text_lines(file, required)
    for name in header:
        if name and header.count(name) > 1:
            raise ValueError(f"{file} has two columns called {name!r}: drop or rename one")
    padding = [""] * len(header)  # for a row that stops short
    for source, cells, _ in lines:
        if any(cell.strip() for cell in cells[len(header) :]) and not is_workbook:
            problem = f"it has {len(cells)} cells, and the header {len(header)}"
            raise ValueError(f"{source}: {problem}. Put quotes round a cell that holds the separator")
        if any(cell.strip() for cell in cells):
            yield source, dict(zip(header, cells + padding, strict=False))


def find_header(lines: Iterator[Line], required: Sequence[str]) -> list[str] | None:
    """The columns' names. `lines` is left just below them."""
    for _, cells, _ in itertools.islice(lines, HEADER_WITHIN):
        header = [column_name(cell) for cell in cells]
        if set(required) <= set(header):
            return header
    return None


def column_name(cell: str) -> str:
    name = " ".join(cell.lower().replace("_", " ").split())
    name = name.replace("l2 category", "l2-category")  # VLMEvalKit has both
    return name.replace("lndex", "index")  # one release of MMVP spells it with a lower-case L


def no_header(file: Path, required: Sequence[str]) -> ValueError:
    return ValueError(f"{file} has no header with the columns {', '.join(required)}")


# TSV and CSV.


def text_lines(file: Path, required: Sequence[str]) -> tuple[list[str], Iterator[Line]]:
    text = read_text(file)
    for delimiter in "\t,;|":
        lines = split_rows(file, text, delimiter)
        header = find_header(lines, required)
        if header is not None:
            return header, with_closed_quotes(lines, header, delimiter)
    raise no_header(file, required)


def read_text(file: Path) -> str:
    data = file.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 ({error.reason} at byte {error.start}): save it as CSV UTF-8") from None


def split_rows(file: Path, text: str, delimiter: str) -> Iterator[Line]:
    to_parse, to_keep = itertools.tee(io.StringIO(text, newline=""))
    reader = csv.reader(to_parse, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    lines_read = 0
    for cells in reader:
        as_written = list(itertools.islice(to_keep, reader.line_num - lines_read))
        yield f"{file}:{lines_read + 1}", cells, as_written
        lines_read = reader.line_num


def with_closed_quotes(lines: Iterable[Line], header: Sequence[str], delimiter: str) -> Iterator[Line]:
    """A quote that is never closed takes in the rows below it, up to the next quote or the end of the file."""
    for source, cells, as_written in lines:
        takes_a_line_end = len(as_written) > 1 or len(cells) < len(header)
        if takes_a_line_end and (is_badly_quoted(as_written, delimiter) or holds_rows(as_written, header, delimiter)):
            problem = "a cell opens a quote and does not close it, and so takes in what follows"
            raise ValueError(f'{source}: {problem}. Close it, and write each " within the cell as ""')
        yield source, cells, as_written


def is_badly_quoted(as_written: Sequence[str], delimiter: str) -> bool:
    lines = [line.rstrip() + "\n" for line in as_written]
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
    column = header.index("index") if "index" in header else 0
    shapes = {re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", cells[column].strip())) for cells in (first, last)}
    return len(shapes) == 1 and first[column] != last[column]


# Workbooks.


def workbook_lines(file: Path, required: Sequence[str]) -> tuple[list[str], Iterator[Line]]:
    """The rows of the one sheet that has the required columns."""
    tables = {}
    for title, rows in read_sheets(file).items():
        lines = iter([(f"{file}: row {number}", cells, cells) for number, cells in enumerate(rows, 1)])
        header = find_header(lines, required)
        if header is not None:
            tables[title] = header, lines
    if not tables:
        raise no_header(file, required)
    if len(tables) > 1:
        raise ValueError(f"{file} has such a table on each of the sheets {', '.join(tables)}: keep one")
    return tables.popitem()[1]


def read_sheets(file: Path) -> dict[str, list[list[str]]]:
    try:
        import openpyxl
        from openpyxl.utils.escape import unescape
    except ImportError:
        raise ValueError(f"reading {file} needs a package: pip install openpyxl") from None
    data = file.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and other parts that are not read
            typed = openpyxl.load_workbook(io.BytesIO(data))
            computed = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
    except Exception as error:  # a broken workbook raises whatever its zip or XML reader does
        raise ValueError(f"{file} is not a sound .xlsx workbook ({error}): save or copy it again") from None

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


# Writing.


def as_text(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would take for a formula. `from_text` undoes it.

    >>> [as_text(cell) for cell in ("=1+1", "'=1+1", "'tis", "B")]
    ["'=1+1", "''=1+1", "'tis", 'B']
    """
    return "'" + cell if FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    return cell.removeprefix("'") if FORMULA.match(cell) else cell
