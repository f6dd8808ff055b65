"""A question's options: from their columns, or from a text that lists them."""

import itertools
import re
import string
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from cr3.data import cells
from cr3.data.columns import Columns, in_order
from cr3.data.records import Record
from cr3.errors import UserError

Options = dict[str, str]  # letter -> text

NONE: Options = {}
LABELS = [  # of the options in a text: each on a line of its own, or else all in one line
    re.compile(r"(?m)^[ \t]*+\(?([A-Z])[.):、．]"),
    re.compile(r"(?<!\S)\(?([A-Z])[.):]\s"),
]
OWN_LETTER = re.compile(r"(?i)(?:opt?|option|choice|answer)?[ _(-]*([a-z])[ .)]*")  # of the names "option_c" and "(C)"


def options_in(record: Record, columns: Columns, prompt: str) -> tuple[Options, str]:
    """The options, and the lines that show them, unless the prompt has them."""
    name, labels, found = cells_in(record, columns)
    if not isinstance(found, list):
        written = "" if cells.is_none(found) else cells.text(name, found)
        return listed_in(written), "" if written in prompt else f"\n{written}"
    letters = [match[1].upper() for label in labels if (match := OWN_LETTER.fullmatch(str(label).strip()))]
    keeps_letters = len(set(letters)) == len(found)
    options = lettered(name, letters if keeps_letters else string.ascii_uppercase, found, cells.is_none)
    lines = lines_for(options, prompt)
    if lines and set(options.values()) == set(listed_in(prompt).values()):
        raise UserError(f'the prompt lists the options under other letters than "{name}" does; keep one of the two')
    return options, lines


def cells_in(record: Record, columns: Columns) -> tuple[str, Sequence[Any], Any]:
    """A column's name, each option's own label if it has one, and a list of the options or else a text."""
    if name := columns.filled(record, "choices"):
        found = cells.structure(record[name])
        if isinstance(found, dict) and isinstance(found.get("text"), list):  # ARC's
            return name, cells.listed(found.get("label")), found["text"]
        if isinstance(found, dict):
            return name, in_order(found), [found[label] for label in in_order(found)]
        return name, [], found
    for role in ("options", "lettered options"):
        if name := columns.filled(record, role):
            return name, columns.roles[role], [record.get(each) for each in columns.roles[role]]
    return "", [], None


def lettered(name: str, letters: Iterable[str], found: list[Any], is_none: Callable[[Any], bool]) -> Options:
    """An empty option keeps its letter. Texts that all begin with their letters lose those."""
    if len(found) > 26:
        raise UserError(f'"{name}" holds {len(found)} options, more than there are letters; put them in the prompt')
    by_letter = dict(zip(map(sys.intern, letters), found, strict=False))  # all rows share one "A"
    options = {
        letter: cells.text(name, by_letter[letter]) for letter in sorted(by_letter) if not is_none(by_letter[letter])
    }
    if all(re.match(rf"(?i)\(?{letter}[.):] ", text) for letter, text in options.items()):
        return {letter: text.partition(" ")[2].lstrip(" ") for letter, text in options.items()}
    return options


def lines_for(options: Mapping[str, str], prompt: str) -> str:
    def is_shown(letter: str, text: str) -> bool:
        return any(prompt.startswith(text, label.end()) for label in re.finditer(rf"\b{letter}[.):]\s*", prompt))

    if all(text in prompt and is_shown(letter, text) for letter, text in options.items()):
        return ""
    return "".join(f"\n{letter}. {text}" for letter, text in options.items())


def listed_in(text: str) -> Options:
    r"""The options of the text's last list that goes A, B and so on.

    >>> listed_in("Q: Which?\nA. cat\nB:dog\nSay A or B. Go."), listed_in("Is point O. (A) in (B) out")
    ({'A': 'cat', 'B': 'dog'}, {'A': 'in', 'B': 'out'})
    """
    for label in LABELS:
        _, *pieces = label.split(text)
        first = "".join(pieces[::2]).rfind("AB")
        if first >= 0:
            labelled = zip(string.ascii_uppercase, pieces[2 * first :: 2], pieces[2 * first + 1 :: 2], strict=False)
            in_turn = itertools.takewhile(lambda each: each[0] == each[1], labelled)
            return {letter: after.strip().partition("\n")[0].strip() for letter, _, after in in_turn}
    return NONE
