"""The one rule by which a user's own answers match, in training, validation and evaluate.py: by value."""

import re
from fractions import Fraction

from cr3.reading.numerals import find_numerals
from cr3.reading.text import BRACED, FONT, final_text, without_markup
from rewards import read_answer
from tasks import Question

LONGEST = 2000  # characters. Longer answers match only letter for letter
WRAPPING = [
    (r"^\\(?:boxed|fbox)\s*\{(.*)\}$", r"\1"),
    (FONT + BRACED, r"\1"),
    (r"^(\$\$?|\*\*|`|\")(.+)\1$", r"\2"),
    (r"^\\[(\[](.+)\\[)\]]$", r"\1"),
    (r"^\(?([A-Za-z])\)$", r"\1"),  # an option's letter
    (r"(?<=[^.])[.。]$", ""),
]
SPELLING = [
    (r"(?<![\d.])(\d+)\.0+(?![\d.])", r"\1"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\(?:left|right|displaystyle)\b", ""),
    (r"\\[,;:! ]|\\q?quad\b", " "),
    (r"\s+", " "),
    (r"(?<!\w) | (?!\w)|(?<=\d) (?=\D)|(?<=\D) (?=\d)|(?<=\b[a-z]) (?=[a-z]\b)", ""),  # not between words or numbers
    (r"\{(\w|\\[a-z]+)\}", r"\1"),  # x^{2}
]
PARTS = {"half": 2, "halves": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "eighth": 8, "tenth": 10}
IN_PARTS = re.compile(rf"(?i)(\w+)[ -]({'|'.join(PARTS)})s?")  # "two thirds"


def accepted(completion: str, question: Question) -> tuple[str, ...]:
    """The question's right answers. A user's own also has the completion's, if that is another spelling of one."""
    given = read_answer(completion)
    if question.by_value and given and any(same_value(given, answer) for answer in question.answers):
        return (*question.answers, given)
    return question.answers


def in_tags(reply: str) -> str:
    """A reply without an answer block is its own answer, but for any thought and a full stop."""
    return reply if "<answer>" in reply else f"<answer>{final_text(reply).removesuffix('.')}</answer>"


def same_value(given: str, gold: str) -> bool:
    r"""Nothing is rounded, and no unit is dropped but % and °.

    >>> same_value("1,250", "1250.0"), same_value(r"\boxed{0.5}", "a half"), same_value("0.33", "1/3")
    (True, True, False)
    """
    if max(len(given), len(gold)) > LONGEST:
        return given.casefold() == gold.casefold()
    given, gold = unwrapped(given), unwrapped(gold)
    if spelling(given) == spelling(gold):
        return True
    one, other = number(given), number(gold)
    if one is None or other is None or len(set(given + gold) & set("$€£¥")) > 1:
        return False
    (value, is_percent), (other_value, other_is_percent) = one, other
    if is_percent == other_is_percent:
        return value == other_value
    percent, bare = (value, other_value) if is_percent else (other_value, value)
    return bare in (percent, percent / 100)


def unwrapped(text: str) -> str:
    """Without the box, the marks and the full stop around it."""
    before = None
    while text != before:
        before = text
        for pattern, replacement in WRAPPING:
            text = re.sub(pattern, replacement, text.strip(), flags=re.DOTALL)
    return text


def spelling(text: str) -> str:
    text = text.casefold()
    for pattern, replacement in SPELLING:
        text = re.sub(pattern, replacement, text)
    return text


def number(text: str) -> tuple[Fraction, bool] | None:
    """Its value and whether that is in percent, if the text is one number and no more. 007 is a code, not a number."""
    if re.search(r"\}\s*\d", text):  # a product
        return None
    if fraction := re.fullmatch(r"(-?) *\\[dt]?frac\s*\{([^{}]+)\}\s*\{([^{}]+)\}", text):
        top, bottom = number(fraction[1] + fraction[2]), number(fraction[3])
        return (top[0] / bottom[0], False) if top and bottom and bottom[0] else None
    text = without_markup(re.sub(r"\\[dt]?frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}", text)).strip("€£¥° ")
    text = re.sub(r"^([-+]) +", r"\1", text).removeprefix("+")
    if parts := IN_PARTS.fullmatch("a half" if text.lower() == "half" else text):
        count = number("1" if parts[1].lower() in ("a", "an") else parts[1])
        return count and (count[0] / PARTS[parts[2].lower()], False)
    numerals = find_numerals(text)
    if len(numerals) != 1 or (numerals[0].start, numerals[0].end) != (0, len(text)) or re.match(r"0\d", text):
        return None
    return numerals[0].value, text.lower().endswith(("%", "cent"))
