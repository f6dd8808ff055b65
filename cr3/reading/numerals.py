"""Numbers, however they are written: 1,250, -0.5, 1/4, 3 × 10^8, 1.2 million, twenty-one, 十二."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from cr3.reading.text import ALPHANUMERIC

NUMBERS = (
    "zero one two three four five six seven eight nine ten"
    " eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty"
)
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
SMALL = {word: value for value, word in enumerate(NUMBERS.split())}
SMALL |= {word: 10 * value for value, word in enumerate(TENS.split(), 2)}
SMALL |= {character: value for value, character in enumerate("零一二三四五六七八九")} | {"两": 2}
WITHIN_A_GROUP = {"dozen": 12, "hundred": 100, "十": 10, "百": 100, "千": 1000}
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "万": 10**4, "亿": 10**8}

SIGN = r"(?P<minus>(?<![\w)%°])(?<![\d)] )-[€£¥]?|(?<=[\u4e00-\u9fff])-|\b(?<!\d )(?:minus|negative) |负|零下)?"
GROUPED = r"\d{1,3}(?:(?:,\d\d)*(?:,\d{3}){1,6}|(?: \d{3}){1,6})(?!\d)"  # 1,250 and 1 250
DIGITS = re.compile(
    rf"{SIGN}(?<![A-Za-z\d_^.])(?<!\^-)"  # not the 2 of "H2O", "x_2" or "m^2"
    r"(?:(?:(?P<whole>\d{1,9}) )?(?P<top>\d{1,9}) ?/ ?(?P<bottom>[1-9]\d{0,8})(?!\.?\d)"
    rf"|(?P<decimal>(?:{GROUPED}|\d{{1,30}})(?:\.\d{{1,30}})?|\.\d{{1,30}}))(?!\d)"
    r"(?:(?:e| ?[×x] ?10\^\(?)(?P<power>[-+]?\d{1,2})\)?)?"
    rf"(?: ?(?P<scale>{'|'.join(SCALES)}))?(?P<percent> ?(?:%|per ?cent))?",
    re.IGNORECASE,
)
UNITS = "|".join(NUMBERS.split()[1:10])
BELOW_100 = rf"(?:(?:{TENS.replace(' ', '|')})(?:[- ](?:{UNITS})\b)?|{NUMBERS.replace(' ', '|')})\b"
LARGE = r"(?:dozen|hundred|thousand|million|billion)\b"
WORDS = re.compile(
    rf"{SIGN}(?<!{ALPHANUMERIC})(?P<words>(?:{BELOW_100}|a(?= {LARGE}))(?:[- ]{LARGE}(?:(?: and)?[- ]{BELOW_100})?)*"
    r"|[零一二两三四五六七八九十][零一二两三四五六七八九十百千万亿]{0,15}(?![起些样般共定直致边下角形方]))"
    r"(?P<percent> per ?cent)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Numeral:
    start: int
    end: int
    value: Fraction
    also: Fraction  # what it is on the other reading: 0.25 for 25%, and 1.2 for 1.2 million
    decimals: int = 30  # to how many it is written; a fraction is exact

    @property
    def digits(self) -> str:
        return str(self.value.numerator) if self.value.denominator == 1 else f"{float(self.value):.12g}"


def find_numerals(text: str) -> list[Numeral]:
    """In reading order.

    >>> [n.digits for n in find_numerals("-1,250.50 m^2, 1/4, 3×10^8, 1.2 million, twenty-one, 一百零五")]
    ['-1250.5', '0.25', '300000000', '1200000', '21', '105']
    """
    numerals = [*in_digits(text), *in_words(text)]
    return sorted(numerals, key=lambda numeral: numeral.start)


def in_digits(text: str) -> Iterator[Numeral]:
    for match in DIGITS.finditer(text):
        if match["top"]:
            written = int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
            decimals = Numeral.decimals
        else:
            written = Fraction(re.sub("[, ]", "", match["decimal"]))
            decimals = len(match["decimal"].partition(".")[2])
        power = int(match["power"] or 0)
        written *= Fraction(10) ** power * (-1 if match["minus"] else 1)
        value = written * SCALES.get((match["scale"] or "").lower(), 1)
        also = written / 100 if match["percent"] else written
        yield Numeral(match.start(), match.end(), value, also, decimals - power)


def in_words(text: str) -> Iterator[Numeral]:
    for match in WORDS.finditer(text):
        value = Fraction(value_of_words(match["words"]) * (-1 if match["minus"] else 1))
        also = value / 100 if match["percent"] else value
        yield Numeral(match.start(), match.end(), value, also, decimals=0)


def value_of_words(words: str) -> int:
    """A number from its words, English or Chinese.

    >>> value_of_words("two thousand three hundred and forty-five"), value_of_words("两千三百四十五")
    (2345, 2345)
    """
    total = 0  # the thousands, millions and so on that are complete
    group = 0  # the hundreds that are complete
    small = 0
    for word in re.findall(r"[a-z]+|\w", words.lower()):
        if word in SCALES:
            total += ((group + small) or 1) * SCALES[word]
            group = small = 0
        elif word in WITHIN_A_GROUP:
            group += (small or 1) * WITHIN_A_GROUP[word]
            small = 0
        else:
            small += SMALL.get(word, 0)  # "and" adds nothing
    return total + group + small


def as_quantity(text: str) -> Numeral | None:
    """The number, if the text is just a number with its unit.

    >>> as_quantity("12.5 m/s").digits, as_quantity("12 or 14"), as_quantity("2-butanol")
    ('12.5', None, None)
    """
    numerals = find_numerals(text)
    if len(numerals) != 1:
        return None
    [numeral] = numerals
    unit = r"(?! ?(?:\\?pi\b|π|\\sqrt|√)) ?(?:(?:[^\W\d]|[\\°/·])+(?:\^-?\d)? ?){0,3}\.?"
    is_bare = re.fullmatch(r"[€£¥ ]*", text[: numeral.start])
    return numeral if is_bare and len(text) - numeral.end < 25 and re.fullmatch(unit, text[numeral.end :]) else None


def same_number(first: Numeral, second: Numeral) -> bool:
    """Equal, or one is the other rounded to two decimals or more.

    >>> [same_number(as_quantity("24/7"), as_quantity(text)) for text in ("3.43", "3.429", "3.4")]
    [True, True, False]
    """
    decimals = max(2, min(first.decimals, second.decimals))
    if first.value == second.value or first.value == second.also or first.also == second.value:
        return True
    return round(first.value, decimals) == round(second.value, decimals) != 0
