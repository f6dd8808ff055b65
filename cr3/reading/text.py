"""A reply as plain text: without its thinking, its LaTeX and its Markdown."""

import re
import unicodedata
from collections.abc import Iterable

from rewards import read_answer

HAN = "\u4e00-\u9fff"  # Chinese characters, which stand with no spaces between words
ALPHANUMERIC = "(?-i:[0-9A-Za-zÀ-ÖØ-öø-ÿ])"
STARTS_WHOLE = rf"(?<!{ALPHANUMERIC})(?<!\d[.,])(?!(?<=(?<!{ALPHANUMERIC})-)\d)"  # not the 5 of "15", "1.5" or "-5"
ENDS_WHOLE = rf"(?!{ALPHANUMERIC}|(?<=\d)[.,]\d)"  # not the 5 of "50" or "5.1"
BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"  # "{a{b}}", three deep at most
FONT = r"\\(?:text[a-z]*|math[a-z]+|boldsymbol|bm|mbox|emph|underline|operatorname)\s*"

PUNCTUATION = str.maketrans(
    {"。": ". ", "，": ", ", "、": ", ", "−": "-", "‑": "-", "–": "-", "—": " - ", "’": "'", "‘": "'", "⁄": "/"}
    | dict.fromkeys("“”「」『』《》", '"')
)
BEFORE_NFKC = [  # which would turn 10² into 102, and 2½ into 21/2
    (r"[⁻⁰¹²³⁴-⁹]+", r"^\g<0>"),
    (r"[¼-¾⅐-⅞]", r" \g<0>"),
    ("，", ", "),
]
MARKUP = [
    (r"\r\n?", "\n"),
    (r"(?<=\d)(?:\{,\}|,?\\[,!])(?=\d{3})", ","),  # 1{,}250
    (FONT + BRACED, r"\1"),
    (r"\\[dt]?frac\s*" + BRACED + r"\s*" + BRACED, r" \1/\2"),
    (r"\\(?:boxed|fbox)\s*" + BRACED, r"【\1】"),
    (r"\^\s*\{?\\circ\}?", "°"),
    (r"\\times|\\cdot|(?<=\d) ?\* ?(?=\d)", "×"),
    (r"\\approx", "≈"),
    (r"\\%", "%"),
    (r"\\[,;:! ]|\\q?quad|(?<=\w)~", " "),
    (FONT + r"|\\(?:left|right|displaystyle|bf|rm)\b|\\[()\[\]$]", ""),
    (r"</?(?:b|i|u|p|em|strong)>|(?m:^ *#+ )|(?<!\w)_+|_+(?!\w)|[$*`{}\"]", ""),
    (r"[^\S\n]+", " "),
    (r" ?\n ?", "\n"),
]


def final_text(reply: str) -> str:
    """The answer block if there is one, else whatever follows the thinking."""
    if "<answer>" in reply:
        return read_answer(reply) or ""
    after_thinking = reply.split("</think>")[-1]
    return after_thinking.split("<think>")[0].strip()  # unfinished thinking is no answer


def without_markup(text: str) -> str:
    r"""One spelling of what can be written in many ways. A box becomes 【 】.

    >>> without_markup(r"**So** $\boxed{\frac{1}{4} \text{ V}}$，Ｂ。")
    'So 【 1/4 V】, B.'
    """
    for pattern, replacement in BEFORE_NFKC:
        text = re.sub(pattern, replacement, text)
    text = unicodedata.normalize("NFKC", text).translate(PUNCTUATION)
    for pattern, replacement in MARKUP:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def only(found: Iterable[str]) -> str | None:
    """The one value that was found, however often. None if there are none or several."""
    distinct = set(found)
    return distinct.pop() if len(distinct) == 1 else None


def contains(text: str, phrase: str) -> bool:
    """As whole words or numbers.

    >>> [contains(text, "1") for text in ("It is 1.", "12", "1.5", "-1")]
    [True, False, False, False]
    """
    if not phrase.strip(" ."):
        return False
    literal = re.escape(phrase.strip().rstrip("."))
    return re.search(STARTS_WHOLE + literal + ENDS_WHOLE, text, re.IGNORECASE) is not None
