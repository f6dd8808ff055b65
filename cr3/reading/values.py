"""Whether a reply's answer is the key. Training, validation and evaluate.py all judge a user's own questions here."""

import re
from collections.abc import Sequence

from cr3.reading import rules
from cr3.reading.marks import Options, as_quantity
from cr3.reading.numerals import as_number, same_number
from cr3.reading.text import final_text, plain
from rewards import read_answer
from tasks import Question

Verdict = tuple[str | None, bool]  # what a reply says (None if that cannot be read), and whether it is right

YES_NO = {"Yes": "", "No": ""}  # options whose labels say it all
SPELLING = [  # without a box, a full stop, and any space that parts neither words nor numbers
    (r"^⟦(.*)⟧\.?$", r"\1"),
    (r"(?<=[^.])\.$", ""),
    (r"^\(?([a-z])\)$", r"\1"),  # an option's letter
    (r"(?<![\d.])(\d++)\.0++(?![\d.])", r"\1"),
    (r"(\\[a-z]+) ", r"\1"),
    (r"(?<![\w.]) | (?![\w.])|(?<=\d) (?=[a-z])|(?<=[a-z]) (?=\d)|(?<=\b[a-z]) (?=[a-z]\b)", ""),
]


def accepted(completion: str, question: Question) -> tuple[str, ...]:
    """The answers that Eq. 3 pays. For a user's own question, the completion's is one if the reader finds it right."""
    given = read_answer(completion)
    if not question.by_value:
        return question.answers
    keys = keys_of(question.answers, question.options)
    return (*keys, given) if given and judge_own(given, keys, question.options)[1] else keys


def keys_of(answers: Sequence[str], options: Options) -> tuple[str, ...]:
    """With options, only the right options' letters."""
    return tuple(answer for answer in answers if answer in options) or tuple(answers)


def in_tags(reply: str) -> str:
    """A reply without an answer block is its own answer, but for any thought, and a full stop after one word."""
    text = final_text(reply)
    return reply if "<answer>" in reply else f"<answer>{text if ' ' in text else text.removesuffix('.')}</answer>"


def judge_own(text: str, answers: Sequence[str], options: Options) -> Verdict:
    """A user's own question. With options only the option counts. Without, nothing is rounded and a key's unit counts.

    >>> judge_own("Answer: B", ["B"], {"A": "50%", "B": "0.5"}), judge_own("There are three cups.", ["3"], {})
    (('B', True), ('3', True))
    """
    keys = keys_of(answers, options)
    if options:
        label = rules.read_option(text, options)
        return label, label in keys
    return judge_open(text, keys, is_strict=True)


def judge_open(text: str, keys: Sequence[str], is_strict: bool = False) -> Verdict:
    """A question without options. Unless `is_strict`, a number may be rounded, and units are ignored.

    >>> judge_open("So it is about $3.43 a day.", ["24/7"]), judge_open("It is not Tampa.", ["Tampa"])
    (('3.43', True), ('not Tampa', False))
    """
    verdicts = [judge_by_key(text, key, is_strict) for key in keys]
    return max(verdicts, key=lambda verdict: verdict[1])


def judge_by_key(text: str, key: str, is_strict: bool) -> Verdict:
    """The key says what kind of answer to look for: yes or no, a number, or words."""
    if same_value(text, key):
        return text, True
    if spelling(key).title() in YES_NO:
        label = rules.read_option(text, YES_NO)
        return label, label == spelling(key).title()
    wanted, unit = as_quantity(spelling(key)) or (None, "")
    if wanted and not (is_strict and (unit or signs_of(key))):
        number = rules.read_number(text, is_strict)
        if number is None:
            return None, False
        return str(number), same_number(number, wanted, rounded=not is_strict)
    said = rules.read_words(text)
    return said or None, same_value(said, key) and signs_agree(text, key)


def same_value(given: str, key: str) -> bool:
    r"""Two spellings of one answer. Nothing is rounded, and no unit is dropped but %, ° and a sign of money.

    >>> same_value("1,250", "1250.0"), same_value(r"\boxed{0.5}", "a half"), same_value("0.33", "1/3")
    (True, True, False)
    """
    one, other = as_number(spelling(given)), as_number(spelling(key))
    if one and other:
        return same_number(one, other) and signs_agree(given, key)
    return (spelling(given) or given) == (spelling(key) or key)


def signs_agree(given: str, key: str) -> bool:
    signs = signs_of(given), signs_of(key)
    return not all(signs) or signs[0] == signs[1]


def signs_of(text: str) -> set[str]:
    """Units that a number may be given without. Dollar signs and quotes in pairs are markup."""
    return set(plain(text)) & set("€£¥°%") | {sign for sign in '$"' if text.count(sign) % 2}


def spelling(text: str) -> str:
    text = re.sub(r"^([^*]*\w)\*$", r"\1∗", text)  # the star of A* is no Markdown
    text = " ".join(plain(text).casefold().split())
    for pattern, replacement in SPELLING:
        text = re.sub(pattern, replacement, text.strip())
    return text
