"""Where a reply names an option: by its letter, its text or its value."""

import re
from bisect import bisect
from collections.abc import Iterator, Mapping
from operator import attrgetter

from cr3.reading import cues
from cr3.reading.mentions import Span
from cr3.reading.numerals import Numeral, as_quantity, find_numerals
from cr3.reading.text import ALPHANUMERIC, ENDS_WHOLE, HAN, STARTS_WHOLE, without_markup

Options = Mapping[str, str]  # label -> text

NOT_ON_OFFER = ""  # stands for a number that is none of the options
START = attrgetter("start")
LONGEST_LINE = 2000  # characters, of options in a row
ARTICLE = re.compile(r"^(?:[Aa]n?|[Tt]he|THE) (?=\w\w)")
REMARK = re.compile(r"(?<=[a-z]{3}) \([^()]+\)$")  # "lamp (in the red box)"
LETTER = re.compile(rf"(?<!{ALPHANUMERIC})(?<![_^°\\])(?<!\w['.-])[A-Za-z](?!{ALPHANUMERIC}|[_^]|'\w|\.[A-Za-z]\.)")
NAME_JOINER = cues.cue(r",? (?:and|or|to) |, |/")  # B is a name too in "nodes A and B"
AFTER_OPTION = cues.cue(r"(?:\b(?:option|choice|answer)s?|选项|选择?) ?[(\[']?$")
LEADS_TO_A_LABEL = cues.cue(  # after any other word a letter is a name, as in "vitamin C" and "node B"
    rf"(?:{cues.IS}|\b(?:{cues.SURELY}|not|nor|or|and|but|so|both|either|neither|than|with|for|to|out|towards?|maybe"
    r"|perhaps|say|think|believe|guess|choose|chose|pick|select|prefer|suggests?|supports?|over|match(?:es)?|leaves|leaving|gives"
    r"|makes|making|eliminates?|excludes?|that|because|since|while|whereas|(?:al)?though|if|whether|like|as|of)|n't) $"
)
A_THING = cues.cue(r"(?:字母|维生素|[点图线]) ?§", r"§ ?(?:[点型区形恤线端=]|-\w)", r"\d ?§")
AFTER_THE_LABEL_A = cues.cue(  # any other word makes it the article
    r" (?:is|or|and|nor|because|since|as|seems|looks|appears|fits|matches|describes|shows|has|was|does|would|could"
    r"|can|cannot|should|must|might|may|best|the|an?|ignores|fails|also)(?:n't)?\b"
)
AFTER_THE_LABEL_I = cues.cue(r" (?:is|or|and|nor|because|since|seems|looks|appears|fits|matches)\b")  # else the pronoun
SYNONYMS = {  # of labels that are words
    "First": r"1st|(?:image|picture|photo) (?:1|one)|第一|图[1一]",
    "Second": r"2nd|(?:image|picture|photo) (?:2|two)|第二|图[2二]",
    "Yes": r"^(?:是的?|对的?)(?!\w)",
    "No": r"^(?:不是?|否|不对)(?!\w)",
}
OTHER_SENSE = cues.cue(  # of words that are often options
    r"(?<=[\w,] )no (?!because|since|as\b)\w+",  # "there is no dog"
    r"(?:of|options?|choices?|shown|given|listed|described|mentioned|image) (?:the )?(?:above|below)\b(?! the)",
    r"\bthe (?:above|right (?:answer|option|choice))\b|(?<=\b[A-Z] is )right\b",
    r"\bat first\b|\bfirst(?=, )|\bsecond thought",
)


def option_spans(text: str, options: Options) -> list[Span]:
    """Every place where the text may name an option. Labels come first, to win a tie."""
    written = {label: without_markup(option).strip(" .;") for label, option in options.items()}
    quoted = list(text_spans(text, written))
    if any(len(label) > 1 for label in options):
        return [*word_spans(text, options), *quoted]
    quoted += value_spans(text, written)
    return [*letter_spans(text, written, quoted), *quoted]


def word_spans(text: str, options: Options) -> Iterator[Span]:
    """Labels that are words, such as Yes and First."""
    for label in options:
        pattern = phrase(label)
        if label in SYNONYMS:
            pattern += f"|{STARTS_WHOLE}(?:{SYNONYMS[label]}){ENDS_WHOLE}"
        for match in in_its_own_sense(pattern, text):
            yield Span(match.start(), match.end(), label, by_label=True)


def text_spans(text: str, options: Options) -> Iterator[Span]:
    """The options' own words. Two options with the same words are not told apart, so neither is found."""
    exact = [option.casefold() for option in options.values()]
    gists = [gist(option) for option in options.values()]
    squeezed = re.sub(r"[\s-]", "", text.casefold())
    for label, option in options.items():
        if not option or exact.count(option.casefold()) > 1 or gist(option) not in squeezed:
            continue
        for match in in_its_own_sense(phrase(option, loosely=gists.count(gist(option)) == 1), text):
            if len(option) > 1 or (match[0] == option and not is_a_word(text, match)) or match[0] == text:
                yield Span(match.start(), match.end(), label)


def gist(option: str) -> str:
    """What every loose spelling of the option has.

    >>> gist("The hot-dogs (in a red box)")
    'hotdog'
    """
    core = REMARK.sub("", ARTICLE.sub("", option))
    return re.sub(r"[\s-]", "", core.casefold()).removesuffix("s")


def phrase(option: str, loosely: bool = False) -> str:
    """A pattern for the option as whole words. Loosely, its article, hyphens, plural and remark may differ.

    >>> [bool(re.fullmatch(phrase("a hot-dog", loosely=True), text)) for text in ("hot dogs", "the hotdog", "dog")]
    [True, True, False]
    """
    pattern = re.escape(option)
    if loosely:
        core = REMARK.sub("", ARTICLE.sub("", option))
        article = "(?:(?:an?|the) )?" if ARTICLE.match(option) else ""
        pieces = re.split(r" |(?<=[a-z])-(?=[a-z])", core)
        pattern = article + r"[ \n]?(?:(?<=[a-z])-)?".join(map(re.escape, pieces))
        if re.search("[a-z]{3}$", core):
            pattern = pattern.removesuffix("s") + "(?:s|es|ses)?"
        for remark in REMARK.findall(option):
            pattern += f"(?:{re.escape(remark)})?"
    start = STARTS_WHOLE if re.match(rf"{ALPHANUMERIC}|-", option) else ""
    end = ENDS_WHOLE if re.search(rf"(?:{ALPHANUMERIC}|\))$", option) else ""
    return start + pattern + end


def in_its_own_sense(pattern: str, text: str) -> Iterator[re.Match[str]]:
    """The matches, less such as the "above" of "none of the above"."""
    idioms = {place for idiom in OTHER_SENSE.finditer(text) for place in range(*idiom.span())}
    for match in re.finditer(pattern, text, re.IGNORECASE):
        is_common = match[0].lower() in ("no", "above", "below", "right", "first", "second")
        if not (is_common and match.start() in idioms):
            yield match


def quantities(options: Options) -> dict[str, Numeral]:
    """Each option's number, if they are all numbers and all differ. One option may be other, such as "Not there"."""
    found = {label: as_quantity(without_markup(option)) for label, option in options.items()}
    numerals = {label: numeral for label, numeral in found.items() if numeral}
    values = {numeral.value for numeral in numerals.values()}
    return numerals if len(values) == len(numerals) >= max(2, len(options) - 1) else {}


def value_spans(text: str, options: Options) -> Iterator[Span]:
    """An option's number in another spelling: "four" or "4.0 volts" for "4 V"."""
    labels = {numeral.value: label for label, numeral in quantities(options).items()}
    for numeral in find_numerals(text) if labels else []:
        yield Span(numeral.start, numeral.end, labels.get(numeral.value, NOT_ON_OFFER))


def letter_spans(text: str, options: Options, quoted: list[Span]) -> Iterator[Span]:
    """The letters that are labels, each with its option's text if that follows."""
    last_name = None
    quoted = sorted(quoted, key=START)
    longest = max((span.end - span.start for span in quoted), default=0)
    for letter in LETTER.finditer(text):
        label = letter[0].upper()
        near = quoted[bisect(quoted, letter.start() - longest, key=START) : bisect(quoted, letter.end() + 9, key=START)]
        end = end_of_own_text(text, letter, options.get(label, ""), near)
        is_a_name_too = last_name and NAME_JOINER.fullmatch(text, last_name.end(), letter.start())
        if end or continues_a_list(text, letter, options) or (is_label(text, letter, options) and not is_a_name_too):
            yield Span(letter.start(), end or letter.end(), label, by_label=True)
        elif letter[0].isupper() and not is_a_word(text, letter):
            last_name = letter


def continues_a_list(text: str, letter: re.Match[str], options: Options) -> bool:
    """As the B of "A. dog B. cat" does."""
    mark = text[letter.end() : letter.end() + 2]
    if letter[0] not in options or mark not in (". ", ") "):
        return False
    line = text[max(0, letter.start() - LONGEST_LINE) : letter.start()].rpartition("\n")[2]
    return line.startswith("A" + mark) and chr(ord(letter[0]) - 1) + mark in line


def end_of_own_text(text: str, letter: re.Match[str], option: str, quoted: list[Span]) -> int | None:
    """Where the option's text ends, if it follows its letter as in "B. dog", "B (dog)" and "B dog"."""
    if not option or not any(letter.start() <= span.start < letter.end() + 6 for span in quoted):
        return None
    separator = re.compile(r"[)\]】']?(?:[.:,]| ?-(?!\d))? ?[('【]?").match(text, letter.end())
    assert separator
    own = re.compile(phrase(option, loosely=True), re.IGNORECASE).match(text, separator.end())
    if not own:
        return None
    if any(span.start <= own.start() and span.end > own.end() for span in quoted):  # the start of a longer option
        return None
    is_set_apart = separator[0].strip() or re.match(
        r" ?(?:[.,;:(\n-]|$|because|since)", text[own.end() : own.end() + 9]
    )
    if letter[0] == "a" and not separator[0].strip():
        return None
    return own.end() if is_set_apart or letter[0] not in "AIi" else None


def is_label(text: str, letter: re.Match[str], options: Options) -> bool:
    """Whether a letter that stands alone is an option's label, and not a word, a name or a unit.

    >>> texts = ["I pick B.", "(b)", "A is right", "A cat", "vitamin B", "12 A", "I think so"]
    >>> [any(is_label(t, m, dict.fromkeys("ABI", "")) for m in LETTER.finditer(t)) for t in texts]
    [True, True, True, False, False, False, False]
    """
    before = text[max(0, letter.start() - 120) : letter.start()]
    after = text[letter.end() : letter.end() + 30]
    is_closed = re.match(r"[.,:)\]】']|\n|$", after)
    if letter[0].upper() not in options:  # "The answer is E", of four options, chooses none of them
        return bool(letter[0].isupper() and is_closed and cues.DECLARES.search(before))
    if re.search(r"(?<![A-Za-z\d])[(\[【] ?$", before) and re.match(r" ?[)\]】]", after):
        return True
    if letter[0].islower():
        opens_a_line = re.search(r"(?:^|\n)\W*$", before)
        return bool(is_closed and (opens_a_line or AFTER_OPTION.search(before) or cues.DECLARES.search(before)))
    if AFTER_OPTION.search(before):
        return True
    if is_a_word(text, letter) or A_THING.search(before[-4:] + "§" + after[:3]):
        return False
    follows_a_word = re.search(r"[A-Za-z] $", before)
    return bool(not follows_a_word or LEADS_TO_A_LABEL.search(before) or cues.DECLARES.search(before))


def is_a_word(text: str, letter: re.Match[str]) -> bool:
    """The article A, or the pronoun I."""
    after = text[letter.end() : letter.end() + 30]
    if not re.match(rf" (?![{HAN}])\w", after):
        return False
    if letter[0] == "I":
        return not AFTER_THE_LABEL_I.match(after)
    opens_a_sentence = not re.search(r"[\w,] $", text[max(0, letter.start() - 2) : letter.start()])
    return letter[0] == "a" or (letter[0] == "A" and opens_a_sentence and not AFTER_THE_LABEL_A.match(after))
