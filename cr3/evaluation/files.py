"""Finding a benchmark's files in a download, and turning their rows into items."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cr3.data.records import read_json
from cr3.errors import UserError
from cr3.evaluation.cells import tidy
from cr3.evaluation.items import Item

LEVELS = 4  # a search covers a folder and three more levels, down or up
PROBLEMS_SHOWN = 20
SUGARCREPE_COLUMNS = ("filename", "caption", "negative_caption")
SUGARCREPE_NAMES = ("add_", "replace_", "swap_")  # how a category's file starts
WITH_A_COMMA = re.compile(r"\W{0,2}\d+(?:[ .]\d{3})*,\d+[^\d,]*")  # "2,5 cm" and "1,250"
THOUSANDS = re.compile(r"\W{0,2}[1-9]\d{0,2},\d{3}\D*")
# A negative number as accountants write it, or an error: "(2.5)", "25-", "#REF!".
SPREADSHEETS_OWN = re.compile(r"\([$€£]?\d+(?:,\d{3})*(?:\.\d+)?\)|\d[\d., ]*-|#(?:[A-Z/0]+[!?]|N/A)")


class Missing(UserError):
    """A benchmark's file is not there. benchmarks.load() adds where to get it."""


def find(path: Path, *patterns: str) -> Path:
    """`path` if it is a file, else the first match at or a little below it."""
    if path.is_file():
        return path
    for pattern in patterns:
        for depth in range(LEVELS):
            matches = sorted(path.glob("*/" * depth + pattern))
            if matches:
                return matches[0]
    raise Missing(f"there is no {patterns[0]} at {path}")


def image_finder(file: Path, *folders: str) -> Callable[[str], Path]:
    """Looks for an image in these folders, beside the file or a few levels above it."""
    places = [parent / folder for parent in file.absolute().parents[:LEVELS] for folder in (*folders, ".")]
    places = [place for place in places if place.is_dir()]

    def locate(name: str) -> Path:
        expected = file.parent / folders[0] / name  # what a message about a missing image names
        return next((place / name for place in places if (place / name).is_file()), expected)

    return locate


def read_zipped(archive: Path, name: str) -> bytes:
    try:
        with zipfile.ZipFile(archive) as files:
            return files.read(name)
    except KeyError:
        raise UserError(f"{archive} does not hold {name}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise UserError(f"{archive} is not a sound zip file ({error}): download it again") from None


def sugarcrepe_files(path: Path) -> list[Path]:
    """A file for each category, such as swap_att.json. The publisher's repository has them in data/."""
    if path.is_file():
        return [path]
    for folder in (path / "sugarcrepe", path / "data", path):
        files = [file for file in sorted(folder.glob("*")) if file.suffix.lower() == ".json"]
        if folder.name != "sugarcrepe":  # other files may lie here
            files = [file for file in files if file.name.lower().startswith(SUGARCREPE_NAMES)]
        files = [file for file in files if not file.name.startswith(".")]
        if files:
            return files
    return []


def sugarcrepe_rows(file: Path) -> dict[str, dict[str, Any]]:
    rows = read_json(file)
    problems = []
    for key, row in rows.items():
        cells = row if isinstance(row, dict) else {}
        lacking = [
            name for name in SUGARCREPE_COLUMNS if not isinstance(cells.get(name), str) or not cells[name].strip()
        ]
        if lacking:
            problems.append(f"{file}: row {key}: no text for {', '.join(lacking)}")
    refuse(problems)
    return rows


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
            problems.append(f"{source}: missing {error}")
        except (ValueError, TypeError, IndexError) as error:
            problems.append(f"{source}: {error}")
    refuse(problems)
    return items


def refuse(problems: Sequence[str], what: str = "cannot be read; mend them or download the file again") -> None:
    if problems:
        heading = f"{len(problems)} row(s) {what}:"
        raise UserError("\n  ".join([heading, *problems[:PROBLEMS_SHOWN]]))


def check_once(rows: Iterable[tuple[str, Any]], name: str, *others: str) -> None:
    """No two rows have the same value in the column `name`, and in the other columns too."""
    first_seen: dict[str, str] = {}
    problems = []
    for source, row in rows:
        if isinstance(row, dict) and name in row:
            values = str([row.get(column) for column in (name, *others)])
            if values in first_seen:
                problems.append(f"{source}: {name} {row[name]} is repeated from {first_seen[values]}; keep one row")
            first_seen.setdefault(values, source)
    refuse(problems, "are duplicates")


def with_decimal_keys(items: Sequence[Item]) -> list[Item]:
    """An open question's key 2,5 is 2.5, unless the file has decimal points too, or a key such as 1,250."""
    keys = [(item.question.source, tidy(key)) for item in items if item.rule == "open" for key in item.golds]
    odd = [f"{source}: the answer is {key!r}" for source, key in keys if SPREADSHEETS_OWN.fullmatch(key)]
    refuse(odd, "have a key as a spreadsheet shows it; write a plain number, such as 2.5 or -2.5")
    commas = [(source, key) for source, key in keys if WITH_A_COMMA.fullmatch(key)]
    if all(THOUSANDS.fullmatch(key) for _, key in commas):
        return list(items)
    if any(re.search(r"\d\.\d", key) or THOUSANDS.fullmatch(key) for _, key in keys):
        problems = [f"{source}: the comma of the answer {key!r} may be a decimal one, or not" for source, key in commas]
        refuse(problems, "are ambiguous; write 2.5 for a decimal, 1250 for thousands, and 2, 5 for two numbers")

    def with_points(item: Item) -> Item:
        points = [tidy(key).replace(",", ".") for key in item.golds if WITH_A_COMMA.fullmatch(tidy(key))]
        return replace(item, golds=[*points, *item.golds]) if item.rule == "open" else item

    return list(map(with_points, items))
