"""Which of the answers that a reply names is its answer. The rules go by wording, and parse no grammar.

What the reply denies or takes back is struck out, and what it doubts becomes unsure. Then the first of RULES that finds
any answer decides. If it finds two, or the reply goes on to offer another, the reply is unreadable.
"""

import re
from collections.abc import Iterable
from typing import Any

from cr3.reading import cues
from cr3.reading.cues import MARK
from cr3.reading.marks import UNSURE, Options, Span, marked, number_spans, option_spans
from cr3.reading.numerals import Number
from cr3.reading.text import final_text, only, plain

PETS = {"A": "cat", "B": "dog", "C": "hot dog"}  # for the examples


def read_option(reply: str, options: Options) -> str | None:
    """The label that a reply chooses, or None if it chooses none or several.

    >>> [read_option(reply, PETS) for reply in ("A.", "(b)", "It is a dog", "A or B", "The answer is not B")]
    ['A', 'B', 'B', None, None]
    """
    text = plain(final_text(reply))
    if text.removesuffix(".") in options:  # most replies, and much quicker
        return text.removesuffix(".")
    quoted = only(label for label, option in options.items() if option and option == final_text(reply))
    if quoted and text.upper() not in options:
        return quoted
    return read(text, option_spans(text, options))


def read_number(reply: str, is_strict: bool = False) -> Number | None:
    """The number that a reply arrives at, or None if it gives none or several.

    If `is_strict`, the number must open the reply or follow a word such as "is": "log 3" and 第三 give none.

    >>> [str(read_number(reply)) for reply in ("It is 6, not 8.", "2 × 3 = 6 m", "It is closer to 12 than it is to 1")]
    ['6', '6', 'None']
    """
    text = plain(final_text(reply))

    def is_plain(start: int, end: int) -> bool:
        before = text[max(0, start - 40) : start]
        return bool(cues.BEFORE_A_PLAIN_NUMBER.search(before)) and not text.startswith(("!", "'"), end)

    spans = number_spans(text)
    return read(text, [(start, end, n if not is_strict or is_plain(start, end) else None) for start, end, n in spans])


def read_words(reply: str) -> str:
    """The words that a reply gives as its answer: those that it declares, or says that "it is", or else all of it.

    >>> [read_words(text) for text in ("Hm. Answer: a star", "The disc is red, because it is.", "It is red. Or blue?")]
    ['a star', 'red', 'red. Or blue?']
    """
    text = plain(final_text(reply))
    declarations = list(cues.DECLARATION.finditer(text))
    lead = declarations[-1] if declarations else cues.SUBJECT.match(text)
    if not lead or cues.DOUBTS.search(cues.CLAUSE_END.split(text[: lead.end()])[-1]):
        return text
    rest = text[lead.end() :].lstrip(":\n ").replace("⟧", "").removesuffix(".")
    answer = cues.REASON.split(cues.NEXT_SENTENCE.split(rest)[0] if declarations else rest)[0]
    return rest if cues.HEDGES.search(rest, len(answer)) else answer


def read(text: str, spans: Iterable[Span]) -> Any:
    text, answers = marked(text, spans)
    text = standing(text)
    for rule in RULES:
        if found := rule(text):
            later = text[text.rindex(found[0]) + 1 :]
            offered = captured(cues.OFFERS, later) + called_right(later) + last_line(later)
            return answers.get(only(found + offered) or UNSURE)
    return None


def standing(text: str) -> str:
    """Without what the reply works out, takes back or denies. Answers in a row become one, and doubted ones unsure."""
    text = cues.BRACKETED.sub(r"\1", cues.NEXT_QUESTION.split(text)[0])
    text = cues.IN_A_FORMULA.sub(UNSURE, cues.WORKING.sub("", text))
    text = cues.IN_A_ROW.sub(lambda row: only(MARK.findall(row[0])) or UNSURE, text)
    *before, after = cues.RECONSIDERS.split(text)
    if MARK.search("".join(before)) and (MARK.search(after) or cues.DOUBTS.search(after[:30])):
        text = after if captured(cues.STATES, after) or declared(after) else MARK.sub(UNSURE, after)
    clauses = cues.CLAUSE_END.split(cues.DENIES.sub(",", text))
    return "".join(MARK.sub(UNSURE, clause) if cues.DOUBTS.search(clause) else clause for clause in clauses)


def captured(pattern: re.Pattern[str], text: str) -> list[str]:
    """The mark that each match is about."""
    return [match[match.lastindex or 0] for match in pattern.finditer(text)]


def declared(text: str) -> list[str]:
    r"""The reply says what the answer is, or boxes it. The last time counts, unless it comes with an "if".

    >>> [read_option(reply, PETS) for reply in (r"I pick A. Final: $\boxed{\text{B}}$", "所以选B。")]
    ['B', 'B']
    """
    found = list(cues.DECLARES.finditer(text))
    if not found:
        return []
    sentence = cues.SENTENCE_END.split(text[: found[-1].start()])[-1]
    if cues.CONDITION.search(sentence):
        return [match[1] for match in found]
    rest_of_clause = cues.CLAUSE_END.split(text[found[-1].end() - 1 :])[0]
    return MARK.findall(cues.IN_PASSING.sub("", rest_of_clause))


def last_line(text: str) -> list[str]:
    r"""The last line is one answer and nothing else, and no other answer has a line to itself.

    >>> read_option("I see no cat at node A.\n\n**B**", PETS), read_option("It is one of these:\nA\nB", PETS)
    ('B', None)
    """
    _, line_end, line = text.rpartition("\n")
    return cues.ALONE.findall(text) if line_end and cues.ALONE.match(line) else []


def called_right(text: str) -> list[str]:
    """The reply says that an answer is right.

    >>> [read_option(reply, PETS) for reply in ("A is close, but option B is correct.", "选项B正确")]
    ['B', 'B']
    """
    return captured(cues.CALLS_RIGHT, text)


def opening(text: str) -> list[str]:
    r"""The reply opens with an answer, and does not go on to list others.

    >>> read_option("B dog\nThe cat is behind it.", PETS), read_option("A. cat B. dog", PETS)
    ('B', None)
    """
    match = cues.OPENS.match(text)
    return [match[1], *captured(cues.LISTS, text)] if match else []


def asserted(text: str) -> list[str]:
    """The reply concludes with an answer, or names only one. A refusal, a plan and unfinished working assert none.

    >>> [read_option(reply, PETS) for reply in ("It is not a cat but a hot dog.", "I see a dog, but I cannot tell.")]
    ['C', None]
    """
    *before, text = cues.HESITATES.split(text)
    if before and not cues.STATES.search(text):
        return []
    *before, after = cues.DECLARATION.split(text)
    if before:  # it declares something else than a bare answer
        text = cues.SENTENCE_END.split(after.lstrip(":\n "))[0]
    if cues.CUT_OFF.search(text[-220:]) or cues.OBJECTS.search(MARK.split(text)[-1]):
        return []
    if named := cues.STATES_AN_OPTION.findall(text):
        return named
    *before, conclusion = cues.CONCLUDES.split(text)
    if before and (cues.STATES.search(f"is {conclusion}") or not MARK.search(conclusion)):
        text = conclusion
    main = "".join(clause for clause in cues.CLAUSE_END.split(text) if not cues.ASIDE.match(clause))
    stated = cues.STATES.findall(main)
    if stated and stated == MARK.findall(cues.IN_PASSING.sub("", main)):
        return stated
    return [] if cues.STATES_ANOTHER.search(main) else MARK.findall(main)


RULES = [declared, last_line, called_right, opening, asserted]  # the surest first
