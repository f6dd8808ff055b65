"""What a benchmark's cells mean, however they are spelt. A cell that means nothing is a ValueError that says why."""

import ast
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from cr3.errors import UserError

PYTHON_LIST = re.compile(r"\[\s*['\"‘“]")  # how "['24/7', '3.43']" starts
LETTER_KEY = re.compile(r"(?is)(?:option )?[(\[]?([a-z])(?:[)\].:]+(?:\s+(.+))?)?")  # "a", "(A)", "A. cat"
WHOLE = re.compile(r"(\d{1,18})(?:\.0+)?")  # a spreadsheet may save 2 as 2.0
YES = ("yes", "y", "true", "1", "1.0")
NO = ("no", "n", "false", "0", "0.0")


def tidy(cell: Any) -> str:
    """Without full-width forms, invisible characters and spare spaces."""
    text = unicodedata.normalize("NFKC", str(cell))
    return " ".join(re.sub("[\u200b-\u200f\ufeff]", "", text).split())


def text_cell(column: str, cell: Any) -> str:
    if not isinstance(cell, str) or not cell.strip():
        raise UserError(f"the {column} is empty or not text")
    return cell


def whole_number(column: str, cell: Any) -> int:
    """A spreadsheet may save 1000001 as 1000001.0 or 1,000,001.

    >>> whole_number("index", " 1,000,001.0")
    1000001
    """
    match = re.fullmatch(r"(\d{1,18}|\d{1,3}(?:[, ]\d{3}){1,5})(?:\.0{1,2})?", tidy(cell))
    if not match:
        raise UserError(f"the {column} is {str(cell)[:40]!r}, and should be a whole number")
    return int(re.sub("[, ]", "", match[1]))


def index_cell(cell: str) -> str:
    """An index may be a name. If it is a number, it has one spelling."""
    index = text_cell("index", tidy(cell))
    number = WHOLE.fullmatch(index)
    return number[1] if number else index


def is_true(column: str, cell: Any) -> bool:
    word = tidy(cell).lower().rstrip(".。")
    if word not in YES + NO:
        raise UserError(f"the {column} is {str(cell)[:40]!r}, and should be yes or no, true or false, or 1 or 0")
    return word in YES


def one_of(column: str, cell: str, names: Collection[str]) -> str:
    """The name that the cell spells, whatever its case, spaces and punctuation.

    >>> one_of("category", "Code reasoning ", ["OCR", "code_reasoning"])
    'code_reasoning'
    """
    for name in names:
        if letters_of(name) == letters_of(cell):
            return name
    raise UserError(f"the {column} is {cell[:40]!r}, and should be one of {', '.join(names)}")


def letters_of(cell: str) -> str:
    return re.sub(r"[\W_]", "", tidy(cell)).casefold()


def option_key(cell: str, options: Mapping[str, str]) -> str:
    """The label of the right option, from its letter or else its text.

    >>> [option_key(cell, {"A": "cat", "B": "dog"}) for cell in ("b", "(B)", "B. dog", "Dog")]
    ['B', 'B', 'B', 'B']
    """
    if "Yes" in options:
        return "Yes" if is_true("answer", cell) else "No"
    if any(len(label) > 1 for label in options):
        return one_of("answer", cell, options)
    texts = {label: tidy(text).casefold() for label, text in options.items()}
    key = tidy(cell).casefold()
    match = LETTER_KEY.fullmatch(key)
    if match and match[1].upper() in options and match[2] in (None, texts[match[1].upper()]):
        return match[1].upper()
    quoted = [label for label, text in texts.items() if text == key]
    if len(quoted) == 1 and not WHOLE.fullmatch(key):  # 2 may be the option "2", the second option or the third
        return quoted[0]
    raise UserError(f"the answer is {cell[:40]!r}, and should be the letter of an option: {', '.join(options)}")


def listed(cell: str) -> list[str]:
    """A cell that holds one value, or a Python list of them."""
    if not PYTHON_LIST.match(cell.strip()):
        return [cell] if cell else []
    try:
        return [str(value) for value in ast.literal_eval(cell.strip())]
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two are the parser's words for too deep
        raise UserError(f"{cell[:40]!r} starts as a list, and should read like ['one', 'two']") from None


def gold_answers(cell: str) -> list[str]:
    golds = listed(cell)
    if not golds or cell.strip() == "[]" or not all(gold.strip() for gold in golds):
        raise UserError("one of the answers is empty")
    return golds
