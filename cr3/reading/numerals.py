"""Numbers, however they are written: 1,250, -0.5, 1/4, 3 × 10^8, 1.2 million, twenty-one, two thirds, 十二."""

import re
from fractions import Fraction
from typing import NamedTuple

UNITS = "one two three four five six seven eight nine".split()
TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen".split()
TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
SMALL = {word: value for value, word in enumerate(["zero", *UNITS, *TEENS])}
SMALL |= {word: 10 * value for value, word in enumerate(TENS, 2)}
SMALL |= {character: value for value, character in enumerate("零一二三四五六七八九")} | {"两": 2}
FACTORS = {"十": 10, "dozen": 12, "hundred": 100, "百": 100, "千": 1000}
FACTORS |= {"thousand": 10**3, "万": 10**4, "million": 10**6, "亿": 10**8, "billion": 10**9, "trillion": 10**12}
PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "eighth": 8, "tenth": 10}

DECIMAL = r"\d{1,30}+(?:\.\d{1,30}+)?+"
FACTOR = "|".join(FACTORS)
WORD = rf"(?:{'|'.join(word for word in SMALL | FACTORS if word.isascii())})\b"
NUMBER = re.compile(
    rf"""(?P<minus>(?<![\w)%°])(?<![\d)]\ )-[€£¥]?|\b(?<!\d\ )(?:minus|negative)\ |负|零下)?
    (?<![\w^.])(?<!\^-)  # not the 2 of "H2O", "x_2" or "m^2"
    (?: (?:(?P<whole>\d{{1,9}})\ )?(?P<top>{DECIMAL})\ ?/\ ?(?P<bottom>(?=0*+\.?0*+[1-9]){DECIMAL})(?!\.?\d)
      | (?P<digits>(?:[1-9]\d{{0,2}}(?:[,\ ]\d{{3}}){{1,6}}|\d{{1,30}})(?:\.\d{{1,30}})?|\.\d{{1,30}})(?!\d)
        (?:(?:e|\ ?[×x]\ ?10\^)(?P<power>[-+]?\d{{1,2}})(?!\d))?(?:\ ?(?P<factor>{FACTOR})(?![a-z]))?
      | (?:(?P<count>{"|".join(UNITS)})[- ]|(?:a\ )?(?=half|(?<=a\ )quarter))(?P<part>{"|".join(PARTS)})s?\b
      | (?P<words>{WORD}(?:(?:[- ]|(?<=dred|sand)\ and\ ){WORD}){{0,20}}
        |[零一二两三四五六七八九十][零一二两三四五六七八九十百千万亿]{{0,20}}+(?![起些样般共定直致边下角形方])) )
    (?P<percent>\ ?(?:%|per\ ?cent))?""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
CHANGES_IT = re.compile(  # what makes another number of the one before it
    r" ?(?:\\sqrt|\\?pi\b|[π√^]|squared|cubed)|[abcdfijknpqrtuwxyzBDKM]\b|\.\d"  # 2π, 3k, 2x, 1.2.3
    rf"|(?:st|nd|rd|th)\b|(?<=ty)[- ]second\b|[- ](?:first|{'|'.join(PARTS)})s?\b"  # twenty-fifth
    r"|[- ](?!month|teeth|width)[a-z]{1,9}[nfed]ths?\b"  # two twelfths
    rf"|[- ](?:halves|tens\b|pairs|lakh|crore|{FACTOR})|分之|点[零一二三四五六七八九]|[半成万亿]"
)


class Number(NamedTuple):
    value: Fraction
    is_percent: bool = False

    def __str__(self) -> str:
        return str(self.value) if self.value.denominator == 1 else f"{float(self.value):.12g}"


def number_of(match: re.Match[str]) -> Number | None:
    """The value of a match of NUMBER, if it has just one. 007 is a code, and has none.

    >>> [str(number_of(m)) for m in NUMBER.finditer("-1,250.50 m^2, 3×10^8, two thirds, 一百零五, 25th, 二零二四")]
    ['-1250.5', '300000000', '0.666666666667', '105', 'None', 'None']
    """
    value: Fraction | int | None
    if match["top"]:
        value = int(match["whole"] or 0) + Fraction(match["top"]) / Fraction(match["bottom"])
    elif match["digits"]:
        value = Fraction(re.sub("[, ]", "", match["digits"])) * Fraction(10) ** int(match["power"] or 0)
        value *= FACTORS.get((match["factor"] or "").lower(), 1)
    elif match["part"]:
        value = Fraction(SMALL[(match["count"] or "one").lower()], PARTS[match["part"].lower()])
    else:
        value = value_of_words(match["words"].lower())
    if value is None or re.match(r"0\d", match[0]) or CHANGES_IT.match(match.string, match.end()):
        return None
    return Number(Fraction(-value if match["minus"] else value), bool(match["percent"]))


def value_of_words(words: str) -> int | None:
    """None for words that make no one number, such as "two three". 一百五 may be 105 or 150.

    >>> value_of_words("two thousand three hundred and forty-five"), value_of_words("两千三百四十五")
    (2345, 2345)
    """
    if re.search("[百千万亿][一二两三四五六七八九]$", words):
        return None
    terms: list[int] = []  # that add up to it, the largest first
    for word in re.findall(r"[a-z]+|\w", words.replace(" and ", " ")):
        if word in FACTORS:
            smaller = [term for term in terms if term < FACTORS[word]]
            terms = terms[: len(terms) - len(smaller)]
            term = (sum(smaller) or 1) * FACTORS[word]
        else:
            term = SMALL[word]
        if terms and (terms[-1] % 10 ** len(str(term)) or (terms[-1] == 10 and word.isascii())):  # no place is free
            return None
        terms.append(term)
    return sum(terms)


def as_number(text: str) -> Number | None:
    """If the text is one number and no more, but for a sign of money or degrees."""
    text = text.strip("€£¥° ").removeprefix("+")
    match = NUMBER.fullmatch(text)
    return number_of(match) if match else None


def same_number(one: Number, other: Number, rounded: bool = False) -> bool:
    """25% is both 25 and 0.25. If `rounded`, one may be the other rounded to two decimals or more.

    >>> [same_number(as_number("24/7"), as_number(text), rounded=True) for text in ("3.43", "3.429", "3.4")]
    [True, True, False]
    """
    pairs = [(one.value, other.value)]
    if one.is_percent != other.is_percent:
        percent, bare = (one, other) if one.is_percent else (other, one)
        if abs(percent.value) <= 100:
            pairs.append((percent.value / 100, bare.value))
    places = range(2, 13) if rounded else ()
    return any(a == b or any(round(a, n) == b != 0 or round(b, n) == a != 0 for n in places) for a, b in pairs)
