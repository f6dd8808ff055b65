"""A question's options, where they have columns of their own: shown under their letters, with a key that fits."""

import re
import string
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cr3.data.cells import clean_text
from cr3.data.columns import Columns, is_blank, quoted, structure
from cr3.errors import UserError

Options = dict[str, str]  # letter -> text
KINDS = ("text", "letter", "from 0", "from 1")  # what a key can be: the last two are its option's number
LETTER = re.compile(r"\(?([A-Za-z])(?:[.):]|[.):] .*)?", re.DOTALL)  # "B", "(b)" and "B. blue"


class Offer(NamedTuple):
    lines: str  # to follow the prompt
    answers: list[str]
    choices: tuple[str, ...]


def options_of(columns: Columns) -> Options | str:
    """From a column each, a list, an object by letter, or ARC's {"label", "text"}. Any other text stays as it is."""
    names = in_order(columns.extra("options"))
    cells = structure(columns.record[names[0]]) if len(names) == 1 else [columns.record[name] for name in names]
    if isinstance(cells, dict):
        cells = cells["text"] if isinstance(cells.get("text"), list) else [cells[key] for key in in_order(cells)]
    if not isinstance(cells, list):
        return clean_text(names[0], cells)
    if len(cells) > 26:
        raise UserError(
            f"{quoted(names)} holds {len(cells)} options, more than there are letters; put them in the prompt"
        )
    lettered = zip(string.ascii_uppercase, cells, strict=False)
    options = {letter: clean_text(names[0], cell) for letter, cell in lettered if not is_blank(cell)}
    own_letters = {letter: re.match(rf"(?i)\(?{letter}[.):] +", text) for letter, text in options.items()}
    if all(own_letters.values()):
        return {letter: options[letter][match.end() :] for letter, match in own_letters.items() if match}
    return options


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (len(str(name).strip()), str(name).strip().lower()))


def readings(key: str, options: Options) -> dict[str, str]:
    """Of each kind that the key may be, the option that it then means.

    >>> readings("1", {"A": "1", "B": "2"})
    {'text': 'A', 'from 0': 'B', 'from 1': 'A'}
    """
    alike = [letter for letter, text in options.items() if text.casefold() == key.casefold()]
    found = {"text": max(alike, key=lambda letter: options[letter] == key)} if alike else {}
    if (letter := LETTER.fullmatch(key)) and letter[1].upper() in options:
        found["letter"] = letter[1].upper()
    for first in (0, 1):
        numbers = {str(first + string.ascii_uppercase.index(letter)): letter for letter in options}
        if key.removesuffix(".0") in numbers:
            found[f"from {first}"] = numbers[key.removesuffix(".0")]
    return found


def kinds_of_key(records: Iterable[Any]) -> tuple[str, ...]:
    """Those that fit every row of the file that has options and a key of any kind."""
    kinds: tuple[str, ...] = KINDS
    for columns in (Columns(record) for record in records if isinstance(record, dict)):
        try:
            options = options_of(columns)
        except ValueError:  # reported with its row
            continue
        if isinstance(options, dict) and (found := readings(str(columns.get("answer")).strip(), options)):
            kinds = tuple(kind for kind in kinds if kind in found)
    return kinds


def offer(columns: Columns, prompt: str, keys: Sequence[str], kinds: Sequence[str], needs_answer: bool) -> Offer:
    """An option is right by its text and, where the model sees letters, by its letter."""
    options = options_of(columns)
    if not options and needs_answer:
        refuse_unread_options(columns, prompt, keys[0])
    if not options or isinstance(options, str):
        return Offer(f"\n{options}" if options and str(options) not in prompt else "", list(keys), ())
    lines = "".join(f"\n{letter}. {text}" for letter, text in options.items())
    if all(re.search(rf"\b{letter}[.):]\s*{re.escape(text)}", prompt) for letter, text in options.items()):
        lines = ""
    try:
        meant = [meaning(key, options, kinds, quoted(columns.extra("options"))) for key in keys]
    except UserError:
        if needs_answer:
            raise
        return Offer(lines, [""], tuple(options))

    letters = [letter for _, letter in meant]
    if len({text.casefold() for text in options.values()}) < len(set(options.values())):  # answers ignore case
        return Offer(lines, letters, tuple(options))
    by_text = meant[0][0] == "text"
    if by_text and lines and all(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", prompt) for text in options.values()):
        return Offer("", list(keys), tuple(options.values()))  # as in "Is it red or blue?"
    texts = [options[letter] for _, letter in meant]
    answers = texts + letters if by_text else letters + texts
    if any(text.upper() in options for text in options.values()):  # then one could be taken for the other
        answers = answers[: len(meant)]
    answers += [form.format(letter, options[letter]) for letter in letters for form in ("{}. {}", "({}) {}", "{}) {}")]
    return Offer(lines, list(dict.fromkeys(answers)), tuple(options.values() if by_text else options))


def refuse_unread_options(columns: Columns, prompt: str, key: str) -> None:
    """The key is a letter that the prompt does not have, and an unread column has a list."""
    if not re.fullmatch("[A-J]", key) or re.search(rf"\b{key}\b", prompt):
        return
    for name in columns.others():
        cell = columns.record[name]
        if (
            isinstance(cell, list)
            and len(cell) > max(1, ord(key) - ord("A"))
            and all(type(each) is str for each in cell)
        ):
            raise UserError(
                f'the answer is {key}, and "{name}" may hold its options; if so, name that column "choices"'
            )


def meaning(key: str, options: Options, kinds: Sequence[str], names: str) -> tuple[str, str]:
    """The key's kind, and its option's letter. Texts and letters may be mixed in a file, but numbers must be clear."""
    found = readings(key, options)
    fitting = [kind for kind in kinds if kind in found] or [kind for kind in KINDS[:2] if kind in found]
    if not found:
        raise UserError(f"the answer {key[:40]!r} is none of the options in {names}; give its text or its letter")
    if not fitting or fitting == ["from 0", "from 1"]:
        raise UserError(
            f"the file does not show whether answers count the options in {names} from 0 or 1; give letters"
        )
    return fitting[0], found[fitting[0]]
