"""What a file's answer keys mean. The whole file settles that, and a key that it leaves open is refused."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cr3.data import cells
from cr3.data.columns import Columns, quoted
from cr3.errors import UserError
from cr3.reading.values import accepted, same_value
from rewards import TAG, accuracy_reward
from tasks import Question

KINDS = ("text", "letter", "from 0", "from 1")  # what a key can be: the last two are its option's place
LETTER = re.compile(r"\(?([A-Za-z])(?:[.):]|[.):] .*)?", re.DOTALL)  # "B", "(b)" and "B. blue"
LABEL = re.compile(r"(?:^|\s)\(?([A-Z])[.):]\s")  # of an option in a prompt
WHOLE = re.compile(r"(\d+)(?:\.0+)?")  # pandas writes 3 as 3.0
ONE_COMMA = re.compile(r"[-+]?\d+,\d+ ?[^\d,]*")  # "2,5" and "2,5 kg"
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(?![\d,])")
POINT = re.compile(r"[-+]?[\d,]*\.\d|[-+]?[1-9]\d{0,2}(,\d{3}){2}")  # shows that the comma is no decimal mark
NUMBER_LIST = re.compile(r"\d+(,\d+){2,}")


class Keys:
    def __init__(self, questions: Sequence[Question], columns: Columns, has_semicolons: bool) -> None:
        self.columns = columns
        # A column holds one kind of key. Where it mixes letters and texts, its numbers are still of one kind.
        keyed = [(key, each.options) for each in questions if each.options for key in each.answers]
        numbered = [(key, options) for key, options in keyed if WHOLE.fullmatch(key)]
        self.kinds = kinds_that_fit(keyed) or kinds_that_fit(numbered)

        free = [key for each in questions if not each.options for key in each.answers]
        with_commas = [key for key in free if "," in key and not THOUSANDS.match(key)]
        self.has_lists = any(map(NUMBER_LIST.fullmatch, with_commas))
        self.may_be_decimal = has_semicolons and not any(map(POINT.match, free))
        self.shows_decimals = any(map(ONE_COMMA.fullmatch, with_commas)) and not self.has_lists

    def settled(self, question: Question, needs_answer: bool) -> Question:
        """A user's own reward may do without an answer."""
        try:
            return self.with_options(question) if question.options else self.without_options(question)
        except UserError:
            if needs_answer:
                raise
            unanswered = replace(question, answer="", other_answers=(), choices=tuple(question.options))
            return unanswered if question.options else question

    def with_options(self, question: Question) -> Question:
        """An option is right by its letter and by its text. SFT teaches the one that the file gives."""
        options = question.options
        kinds, meant = zip(*(self.meaning(key, options) for key in question.answers), strict=True)
        texts = list(dict.fromkeys(options[letter] for letter in meant))
        letters = list(dict.fromkeys([*meant, *(letter for letter in options if options[letter] in texts)]))
        if len({each.casefold() for each in (*options, *options.values())}) < 2 * len(options):
            texts = []  # one could be taken for another option
        by_text = kinds[0] == "text" and bool(texts)
        answer, *others = texts + letters if by_text else letters + texts
        choices = tuple(options.values() if by_text else options)
        return replace(question, answer=answer, other_answers=tuple(others), choices=choices)

    def meaning(self, key: str, options: Mapping[str, str]) -> tuple[str, str]:
        """The key's kind, and its option's letter."""
        found = readings(key, options)
        fitting = [kind for kind in found if kind in self.kinds] or ([] if WHOLE.fullmatch(key) else list(found))
        if len({found[kind] for kind in fitting}) == 1:
            return fitting[0], found[fitting[0]]
        names = quoted(self.columns.roles.get("choices") or self.columns.roles["options"])
        if not found:
            raise UserError(f"the answer {key[:40]!r} is none of the options in {names}; give its text or its letter")
        raise UserError(
            f"the file does not show whether its answers count the options in {names} from 0 or 1, or are their "
            'texts or letters; write each as its letter in brackets, such as "(B)"'
        )

    def without_options(self, question: Question) -> Question:
        if len(question.answer) == 1 and question.answer.isupper():
            return self.with_listed_options(question)
        if not any(map(ONE_COMMA.fullmatch, question.answers)):
            return question
        answer, *others = (spelling for key in question.answers for spelling in self.spellings(key))
        return replace(question, answer=answer, other_answers=tuple(others))

    def with_listed_options(self, question: Question) -> Question:
        """The key is a letter. The prompt may list the options itself, or the row may have them in an unread column."""
        _, *pieces = LABEL.split(question.text)
        letters, texts = pieces[::2], [text.strip().partition("\n")[0] for text in pieces[1::2]]
        is_a_list = len(letters) > 1 and string.ascii_uppercase.startswith("".join(letters)) and all(texts)
        if is_a_list and set(question.answers) <= set(letters):
            return replace(question, choices=tuple(letters), options=dict(zip(letters, texts, strict=True)))
        for name in [] if re.search(rf"\b{question.answer}\b", question.text) else self.columns.others:
            cell = question.columns.get(name)
            unread = cell if isinstance(cell, list) and all(type(each) is str for each in cell) else []
            if len(unread) > 1 and question.answer in string.ascii_uppercase[: len(unread)]:
                problem = f'the answer is {question.answer}, and "{name}" may hold its options'
                raise UserError(f'{problem}; if so, name that column "choices"')
        return question

    def spellings(self, key: str) -> list[str]:
        """1,250 has thousands, and 2,5 is a list or a decimal. Only a file with semicolons has decimal commas."""
        has_thousands = THOUSANDS.match(key)
        if not ONE_COMMA.fullmatch(key) or (not self.may_be_decimal if has_thousands else self.has_lists):
            return [key]
        if self.may_be_decimal and self.shows_decimals:
            return [key.replace(",", ".")] + [key] * (not has_thousands)
        other = key.replace(",", "" if has_thousands else ", ")
        problem = f"the file does not show whether the comma of the answer {key!r} is a decimal mark"
        raise UserError(f"{problem}; write {key.replace(',', '.')} or {other}")


def readings(key: str, options: Mapping[str, str]) -> dict[str, str]:
    """Of each kind that the key may be, the option that it then means.

    >>> readings("1.0", {"A": "1", "B": "2"})
    {'text': 'A', 'from 0': 'B', 'from 1': 'A'}
    """
    number = whole[1] if (whole := WHOLE.fullmatch(key)) else ""
    spellings = {key.casefold(), number, number and f"{number}.0"}
    alike = [letter for letter, text in options.items() if text.casefold() in spellings]
    found = {"text": max(alike, key=lambda letter: options[letter] == key)} if alike else {}
    if (letter := LETTER.fullmatch(key)) and letter[1].upper() in options:
        found["letter"] = letter[1].upper()
    for first in (0, 1) if number else ():
        places = {str(first + string.ascii_uppercase.index(letter)): letter for letter in options}
        if number in places:
            found[f"from {first}"] = places[number]
    return found


def kinds_that_fit(keyed: Sequence[tuple[str, Mapping[str, str]]]) -> set[str]:
    """Every key that has a reading at all."""
    kinds = set(KINDS)
    for key, options in keyed:
        kinds &= set(readings(key, options) or KINDS)
    return kinds


def with_taught_reply(question: Question, columns: Columns) -> Question:
    """For --method sft. A reply with an answer block is taught as it is, and prose becomes the thought."""
    if not question.reply:
        return question
    names = [name for name in columns.roles.get("reply", []) if not cells.is_blank(question.columns.get(name))]
    name = " or ".join(names) or columns.name("prompt")
    reply = cells.text(name, question.reply)
    right = [*question.answers, *(question.options[each] for each in question.answers if each in question.options)]
    if any(same_value(reply, answer) for answer in right):
        return replace(question, reply="")
    is_one_word = re.fullmatch(r"[\w.,()-]{1,12}", reply, re.ASCII)
    if "<answer>" not in reply and not is_one_word:
        return replace(question, reply=f"<think>{TAG.sub('', reply).strip()}</think><answer>{question.answer}</answer>")
    if any(accuracy_reward(reply, answer) for answer in accepted(reply, question)):
        return replace(question, reply=reply)
    problem = f'the reply in "{name}" does not end in the answer {question.answer[:40]!r}, so SFT cannot teach it'
    raise UserError(f"{problem}; mend the row, or rename that column to leave it out")
