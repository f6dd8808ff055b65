"""Finding a benchmark's files in a download, and turning their rows into items."""

import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cr3.errors import UserError
from cr3.evaluation.scoring import Item

LEVELS = 4  # a search covers a folder and three more levels, down or up
PROBLEMS_SHOWN = 20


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


def read_zipped(archive: Path, name: str) -> bytes:
    try:
        with zipfile.ZipFile(archive) as files:
            return files.read(name)
    except KeyError:
        raise UserError(f"{archive} does not hold {name}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise UserError(f"{archive} is not a sound zip file ({error}): download it again") from None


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
    refuse(problems, "cannot be read; mend them or download the file again")
    return items


def refuse(problems: Sequence[str], what: str) -> None:
    if problems:
        heading = f"{len(problems)} row(s) {what}:"
        raise UserError("\n  ".join([heading, *problems[:PROBLEMS_SHOWN]]))
