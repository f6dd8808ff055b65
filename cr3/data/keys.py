"""What a file's answer keys mean. The whole file settles that, and a key that it leaves open is refused."""

import re
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from cr3.data import cells
from cr3.data.columns import Columns, quoted
from cr3.data.options import lines_for, listed_in
from cr3.errors import UserError
from cr3.reading.values import accepted, judge_own, same_value
from rewards import TAG, accuracy_reward
from tasks import Question

KINDS = ("text", "letter", "from 0", "from 1")  # what a key can be: the last two are its option's place
LETTER = re.compile(r"\(?([A-Za-z])(?:[.):]|[.):] (.*))?", re.DOTALL)  # "B", "(b)" and "B. blue"
WHOLE = re.compile(r"(\d+)(?:\.0+)?")  # pandas writes 3 as 3.0
ONE_COMMA = re.compile(r"(?:[a-z] ?= ?|[€$£¥] ?)?[-+−]?[\d.]*\d,\d++(?!-)[^,]*")  # "2,5", "x = 2,5" and "2,5 kg"
THOUSANDS = re.compile(r"\D*[1-9]\d{0,2}(,\d{3})+(?![\d,])")
POINT = re.compile(r"\D*+[\d,]*\.\d|\D*[1-9]\d{0,2}(,\d{3}){2}")  # shows that the comma is no decimal mark
NUMBER_LIST = re.compile(r"\d+(,(0|[1-9]\d*)){2,}")


class Keys:
    def __init__(self, questions: Sequence[Question], columns: Columns, has_semicolons: bool) -> None:
        self.columns = columns
        self.unread = set(columns.others)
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
        kinds, meant = zip(*(self.meaning(key, question.options) for key in question.answers), strict=True)
        return without_needless_letters(answered(question, meant, by_text=kinds[0] == "text"))

    def meaning(self, key: str, options: Mapping[str, str]) -> tuple[str, str]:
        """The key's kind, and its option's letter."""
        found = readings(key, options, by_value="text" in self.kinds)
        fitting = [kind for kind in found if kind in self.kinds] or ([] if WHOLE.fullmatch(key) else list(found))
        if len({found[kind] for kind in fitting}) == 1 and found[fitting[0]]:
            return fitting[0], found[fitting[0]]
        roles = self.columns.roles
        names = quoted(roles.get("choices") or roles.get("options") or roles["lettered options"])
        if not any(found.values()):
            problem = f"the answer {key[:40]!r} is none of the options in {names}, or more than one"
            raise UserError(f"{problem}; give its text or its letter. An option that reads nan is none")
        raise UserError(
            f"the file does not show whether its answers count the options in {names} from 0 or 1, or are their "
            'texts or letters; write each as its letter in brackets, such as "(B)"'
        )

    def without_options(self, question: Question) -> Question:
        """Its prompt may list them. A number is then no place: it may count the statements that are true."""
        if question.answer == "nan":
            raise UserError("its answer reads nan, as pandas writes an empty cell; fill it, or write NaN")
        options = listed_in(question.text)
        found = [readings(key, options) for key in question.answers if options]
        meant = [{each[kind] for kind in KINDS[:2] if kind in each} for each in found]
        if meant and all(len(letters) == 1 and all(letters) for letters in meant):
            return answered(replace(question, options=options), [min(each) for each in meant], "letter" not in found[0])
        self.refuse_unread_options(question)
        if not any(map(ONE_COMMA.fullmatch, question.answers)):
            return question
        answer, *others = (spelling for key in question.answers for spelling in self.spellings(key))
        return replace(question, answer=answer, other_answers=tuple(others))

    def refuse_unread_options(self, question: Question) -> None:
        """An unread column has a list of texts that the prompt lacks, and the answer may be a place in it."""
        for name in sorted(self.unread.intersection(question.columns)):
            cell = question.columns[name]
            if not isinstance(cell, list) or not 1 < len(cell) <= 26 or any(type(each) is not str for each in cell):
                continue
            found = readings(question.answer, dict(zip(string.ascii_uppercase, cell, strict=False)))
            is_a_letter = found.get("letter") == question.answer and not re.search(
                rf"\b{question.answer}\b", question.text
            )
            is_named_so = found and re.search("(?i)choice|option", name) and cell[0] not in question.text
            if is_a_letter or is_named_so:
                problem = f'the answer is {question.answer}, and "{name}" may hold its options'
                raise UserError(f'{problem}; if so, name that column "choices"')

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


def answered(question: Question, meant: Sequence[str], by_text: bool) -> Question:
    """The answers are the right letters. If the file gives an option's text, that comes first, and SFT teaches it."""
    options = question.options
    texts = list(dict.fromkeys(options[letter] for letter in meant))
    letters = list(dict.fromkeys([*meant, *(letter for letter in options if options[letter] in texts)]))
    by_text &= len({each.casefold() for each in (*options, *options.values())}) == 2 * len(options)  # none has a twin
    answer, *others = texts + letters if by_text else letters
    choices = tuple(options.values() if by_text else options)
    return replace(question, answer=answer, other_answers=tuple(others), choices=choices)


def without_needless_letters(question: Question) -> Question:
    """The question "Is it red or blue?", with the key red, needs no list. Each option is then its own label."""
    *before, last = question.parts
    if question.answer in question.options or not isinstance(last, str):
        return question
    prompt = last.removesuffix(lines_for(question.options, ""))
    if prompt == last or not names_all(prompt, question.choices):
        return question
    others = tuple(answer for answer in question.other_answers if answer in question.choices)
    options = {text: text for text in question.choices}
    return replace(question, parts=(*before, prompt), other_answers=others, options=options)


def names_all(prompt: str, texts: Iterable[str]) -> bool:
    return all(text in prompt and re.search(rf"(?<!\w){re.escape(text)}(?!\w)", prompt) for text in texts)


def readings(key: str, options: Mapping[str, str], by_value: bool = False) -> dict[str, str]:
    """Of each kind that the key may be, the option that it then means, or "" if it means two.

    >>> readings("1.0", {"A": "one leg", "B": "two legs"}, by_value=True)
    {'text': 'A', 'from 0': 'B', 'from 1': 'A'}
    """
    found = {}
    number = whole[1] if (whole := WHOLE.fullmatch(key)) else ""
    if alike := [letter for letter, text in options.items() if text.casefold() == key.casefold()]:
        found["text"] = max(alike, key=lambda letter: options[letter] == key)
    elif number and by_value and (alike := [letter for letter in options if judge_own(options[letter], [key], {})[1]]):
        found["text"] = alike[0] if len(alike) == 1 else ""
    if (labelled := LETTER.fullmatch(key)) and (letter := labelled[1].upper()) in options:
        names_another = labelled[2] in options.values() and labelled[2] != options[letter]  # "B. cat"
        found["letter"] = "" if names_another else letter
    for first in (0, 1) if number else ():
        places = {str(first + string.ascii_uppercase.index(letter)): letter for letter in options}
        if number in places:
            found[f"from {first}"] = places[number]
    return found


def kinds_that_fit(keyed: Sequence[tuple[str, Mapping[str, str]]]) -> set[str]:
    """Every key that has a reading at all."""
    kinds = set(KINDS)
    for key, options in keyed:
        kinds &= set(readings(key, options, by_value="text" in kinds) or KINDS)
    return kinds


def with_taught_reply(question: Question, columns: Columns) -> Question:
    """For --method sft. A reply with an answer block is taught as it is, and prose becomes the thought."""
    if not question.reply:
        return question
    name = next(filter(None, (columns.filled(question.columns, role) for role in ("reply", "reasoning", "prompt"))))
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
