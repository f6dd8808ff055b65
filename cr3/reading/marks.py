"""Where a reply names an answer. Each such place becomes one character, its mark, so that rules.py sees only the
words round it: "It is not a hot dog" becomes "It is not a §", where § stands for the mark of that option.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from cr3.reading.numerals import CHANGES_IT, NUMBER, Number, as_number, number_of, same_number
from cr3.reading.text import ENDS_WHOLE, STARTS_WHOLE, only, plain

Options = Mapping[str, str]  # label -> text
Span = tuple[int, int, Any]  # a start, an end, and the answer: a label, a Number, or None for none that is on offer

UNSURE = "\ue000"  # the mark of several answers at once, or of something that is no option
MOST_ANSWERS = 6000  # in one reply: the marks are Unicode's private characters
CAPITAL = r"(?<![A-Za-z\d_^°\\])(?<![A-Za-z]['.-])[A-Z](?![A-Za-z\d_^]|['-][a-z]|\.[A-Za-z]\.)"  # not "X-ray", "U.S."
SMALL_LETTER = r"(?:^|(?<=[⟦\n])|(?<=[(\[])(?<!\w.)|(?<=: )|(?<=option |wer is ))[a-z](?=[).:\]⟧\n]|$)"  # "(b)"
IS_A_WORD = re.compile(  # the article A and the pronoun I
    r"[AI] (?!(?:is|or|and|nor|because|since|as|seems|looks|appears|fits|matches|the)\b)[A-Za-z]"
)
LEADS_TO_A_LABEL = re.compile(  # after any other word, a letter may be a name or a unit: "vitamin C", "12 A"
    r"(?i)(?:^|[^a-z\d ] ?|\b(?:options?|choices?|answer|letter|caption|is|are|was|be|s|not|n?or|and|but|so|\w+ly"
    r"|thus|hence|therefore|n?either|with|for|to|out|maybe|perhaps|say|think|believe|choose|pick|select"
    r"|that|while|only) )$"
)
SPELLINGS = {  # of the words that are labels
    "first": r"first|1st|(?:image|picture|photo) (?:1|one)|第一|图[1一]",
    "second": r"second|2nd|(?:image|picture|photo) (?:2|two)|第二|图[2二]",
    "yes": r"yes|^[是对]的?(?!\w)",
    "no": r"no(?! (?!because|since|it\b|the|this)\w)|^(?:不是?|否|不对)(?!\w)",
}
OTHER_SENSE = re.compile(  # words and numbers that name no answer here
    r"(?im)\b(?:options?|choices?|shown|given|listed|image|the) (?:above|below)\b(?! the)"
    r"|\bright (?:answer|option|choice)|(?:(?-i:(?<=\b[A-Z] is))|\ball|that's|you are) right\b"
    r"|\bat first\b|\bfirst, (?!because)|\bsecond thought|(?:\A1|(?<=\n)\d\d?)[.)] "
    r"|\b(?:the|this|that|which|each|no|any|only|other) one\b|\bone (?:of|by one)\b|[图表]\d"
    r"|\b(?:fig(?:ure|\.)?|table|graph|image|step|question|equation|page) \d+"
)
NO_OPTION = re.compile(r"(?i)\bnone of the(?:se|m| above| options| choices)?\b|[A-Z][型点区]|维生素[A-Z]")


def marked(text: str, spans: Iterable[Span]) -> tuple[str, dict[str, Any]]:
    """The text with a mark for each span, and each mark's answer. Whoever says "hot dog" has not said "dog"."""
    idioms = {place: idiom.span() for idiom in OTHER_SENSE.finditer(text) for place in range(*idiom.span())}
    marks: dict[Any, str] = {None: UNSURE}
    pieces = []
    done = 0
    for start, end, answer in sorted(spans, key=lambda span: (span[0], -span[1])):
        first, last = idioms.get(start, (start, end))
        if start >= done and first == start and last <= end:  # no part of a longer span, nor of an idiom
            if len(marks) < MOST_ANSWERS:
                marks.setdefault(answer, chr(ord(UNSURE) + len(marks)))
            pieces += [text[done:start], marks.get(answer, UNSURE)]
            done = end
    return "".join(pieces) + text[done:], {mark: answer for answer, mark in marks.items()}


def number_spans(text: str) -> Iterator[Span]:
    for match in NUMBER.finditer(text):
        yield *match.span(), number_of(match)


def option_spans(text: str, options: Options) -> Iterator[Span]:
    """By label, by text or by value. Of two spans in one place, the earlier here counts."""
    texts = {label: plain(option).strip(" .") for label, option in options.items()}
    yield from letter_spans(text, options)
    yield from text_spans(text, {label: label for label in options if len(label) > 1})
    yield from text_spans(text, texts)
    yield from value_spans(text, texts)
    yield from ((*match.span(), None) for match in NO_OPTION.finditer(text))


def letter_spans(text: str, options: Options) -> Iterator[Span]:
    for match in re.finditer(f"{CAPITAL}|{SMALL_LETTER}", text):
        before = text[max(0, match.start() - 20) : match.start()]
        is_a_word = IS_A_WORD.match(text, match.start()) and (match[0] == "I" or not re.search(r"\w $", before))
        if match[0].upper() in options and not is_a_word:
            yield *match.span(), match[0].upper() if LEADS_TO_A_LABEL.search(before) else None


def text_spans(text: str, texts: Options) -> Iterator[Span]:
    """An option's article, case, spacing and plural may differ, unless that makes it another option's text too."""
    found: dict[tuple[int, int], list[str]] = {}
    for label, option in texts.items():
        for match in re.finditer(pattern_of(option), text) if option else ():
            if not (as_number(match[0]) and CHANGES_IT.match(text, match.end())):
                found.setdefault(match.span(), []).append(label)
    for (start, end), labels in found.items():
        exact = [label for label in labels if texts[label] == text[start:end]]
        yield start, end, only(exact or labels)


def pattern_of(option: str) -> str:
    """
    >>> [bool(re.fullmatch(pattern_of("a hot-dog"), text)) for text in ("Hot dogs", "the hotdog", "dog")]
    [True, True, False]
    """
    core = re.sub(r"^(?:[Aa]n?|[Tt]he) (?=\w\w)", "", option)
    words = re.split(r"\s|(?<=[a-z])-(?=[a-z])", core)
    pattern = r"(?:\s|(?<=[a-z])-)?".join(map(re.escape, words))
    pattern = SPELLINGS.get(core.lower(), pattern + "s?" * bool(re.search("[a-z]{3}$", core)))
    article = "(?:(?:an?|the) )?" * (core != option)
    case = "i" * (len(option) > 1)  # "a" is not the option "A"
    return rf"{STARTS_WHOLE * core[0].isascii()}(?{case}:{article}(?:{pattern})){ENDS_WHOLE * core[-1].isascii()}"


def value_spans(text: str, texts: Options) -> Iterator[Span]:
    """If options are numbers, so is every number of the reply: "four" or "4.0 V" for "4 V", but not "4 A"."""
    quantities = {label: quantity for label, option in texts.items() if (quantity := as_quantity(option))}
    for start, end, number in number_spans(text) if quantities else ():
        said = re.match(r" ?([^\s.,;:!?()⟧]*)", text[end : end + 30])
        labels = [
            label
            for label, (value, unit) in quantities.items()
            if number and same_number(number, value) and said and (not unit or said[1] in ("", unit.split()[0]))
        ]
        yield start, end, only(labels)


def as_quantity(text: str) -> tuple[Number, str] | None:
    """The number and its unit, if the text is no more than that.

    >>> as_quantity("12.5 m/s")[1], as_quantity("12 or 14"), as_quantity("2-butanol")
    ('m/s', None, None)
    """
    match = NUMBER.match(text := text.lstrip("€£¥ "))
    number = match and number_of(match)
    unit = text[match.end() :].strip() if match else ""
    is_a_unit = len(unit) < 25 and unit.count(" ") < 2 and re.fullmatch(r"(?:[^\W\d]|[\\°/· ]|\^-?\d)*", unit)
    return (number, unit) if number and is_a_unit else None
