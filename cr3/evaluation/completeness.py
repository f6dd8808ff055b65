"""A benchmark is scored only if each question stands once, with all of the questions that it must be right with."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from cr3.evaluation.benchmark_cells import tidy
from cr3.evaluation.benchmark_files import refuse
from cr3.evaluation.scoring import Item

GROUP_SIZES = {"mmvp": 2, "mme": 2, "sugarcrepe": 2, "winoground": 4, "cola": 4, "triplets": 4}
ROTATION = 1_000_000  # how far apart the indices of an MMBench question's rotations are
WHOLE_SPLIT = 1000  # MMBench's published splits have more questions than this


def check_complete(name: str, items: Sequence[Item]) -> None:
    check_once((item.question.source, f"index {item.question.id}", "") for item in items)
    units = defaultdict(list)
    for item in items:
        units[item.unit].append(item)
    if name in GROUP_SIZES:
        refuse(list(broken_groups(name, units)), "cannot be scored")
    if name == "mmbench":
        check_rotations(units)
    for item in items:
        if any(item.options.values()) and not item.options.get(item.question.answer):
            warn(f"{item.question.source}: the answer is {item.question.answer}, and that option has no text")


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def check_no_repeats(rows: Iterable[tuple[str, Any]], name: str, *others: str) -> None:
    """For files whose questions are numbered by position: no two rows have the same id, and the same other values."""
    named = [(source, row) for source, row in rows if isinstance(row, dict) and name in row]
    check_once((source, f"{name} {row[name]}", str([row.get(other) for other in others])) for source, row in named)


def check_once(rows: Iterable[tuple[str, str, str]]) -> None:
    """Each row is where it stands, what it is called, and whatever else tells it from its namesakes."""
    first_seen: dict[tuple[str, str], str] = {}
    problems = []
    for source, name, rest in rows:
        if (name, rest) in first_seen:
            problems.append(f"{source}: {name} is repeated from {first_seen[name, rest]}; keep one row")
        first_seen.setdefault((name, rest), source)
    refuse(problems, "are duplicates")


def broken_groups(name: str, units: Mapping[str, Sequence[Item]]) -> Iterator[str]:
    size = GROUP_SIZES[name]
    for group in units.values():
        question = group[0].question
        if len(group) != size:
            scheme = "pairs" if size == 2 else f"groups of {size}"
            problem = f"{name} is scored in {scheme}, and that of index {question.id} has {len(group)} row(s)"
            mend = "add the missing partner, or drop the rest" if len(group) < size else "check the benchmark's name"
            yield f"{question.source}: {problem}; {mend}"


def check_rotations(units: Mapping[str, Sequence[Item]]) -> None:
    """A file may have no rotations at all. If it has any, a question that lacks one is easier than the others."""
    if all(len(group) == 1 and rotation(group[0]) == 0 for group in units.values()):
        return
    problems = []
    for group in units.values():
        missing = missing_rotation(group)
        question = group[0].question
        if missing is not None:
            index = int(question.id) % ROTATION + missing * ROTATION
            problem = f"index {question.id} is missing its rotation {index}"
            problems.append(f"{question.source}: {problem}; add it, or drop the question's other rows")
    if len(units) < WHOLE_SPLIT:
        refuse(problems, "cannot be scored")
    elif problems:  # the publisher may have rotated some questions less, and that file must still be scored
        warn(f"{len(problems)} question(s) are scored on fewer rotations, such as {problems[0]}")


def rotation(item: Item) -> int:
    index = item.question.id
    return int(index) // ROTATION if index.isdecimal() else 0


def missing_rotation(group: Sequence[Item]) -> int | None:
    """There is a rotation for each option that moves. One such as "All of the above" may stay where it is."""
    first = group[0]
    if not first.question.id.isdecimal() or str(int(first.question.id) % ROTATION) != first.unit:
        return None  # grouped by a g_index of the file's own
    moving = [label for label in first.options if len({tidy(item.options.get(label)) for item in group}) > 1]
    rotations = {rotation(item) for item in group}
    expected = max(len(moving), max(rotations) + 1, 2)
    return min(set(range(expected)) - rotations, default=None)
