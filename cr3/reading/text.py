"""A reply as plain text: without its thinking, its LaTeX and its Markdown."""

import re
import unicodedata
from collections.abc import Iterable
from typing import TypeVar

from rewards import read_answer

Found = TypeVar("Found")

STARTS_WHOLE = r"(?<![0-9A-Za-zÀ-ÖØ-ÿ])(?<!\d[.,])"  # not the 5 of "15" or "1.5"
ENDS_WHOLE = r"(?![0-9A-Za-zÀ-ÖØ-ÿ]|(?<=\d)[.,]\d)"  # not the 5 of "50" or "5.1"
BRACED = r" ?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"  # "{a{b}}", three deep at most
FONT = r"\\(?:text[a-z]{0,2}|math[a-z]{2,3}|boldsymbol|bm|mbox)"
PUNCTUATION = str.maketrans({"。": ". ", "，": ", ", "、": ", ", "—": " - ", "’": "'"} | dict.fromkeys("−‑–", "-"))
BEFORE_NFKC = [(r"[⁻⁰¹²³⁴-⁹]+", r"^\g<0>"), (r"[¼-¾⅐-⅞]", r" \g<0>")]  # which turns 10² into 102, and 2½ into 21/2
MARKUP = [
    (r"[^\S\n]+", " "),
    ("⁄", "/"),
    ("−", "-"),
    (r"(?<=\d)(?:\{,\}|,?\\[,!])(?=\d{3})", ","),  # 1{,}250
    (FONT + BRACED, r"\1"),
    (r"\\(?:boxed|fbox)" + BRACED, r"⟦\1⟧"),
    (r"\\[dt]?frac ?(\d) ?(\d)", r" \1/\2 "),
    (r"\\[dt]?frac" + BRACED + BRACED, r" {\1}/{\2} "),
    (r"\{ ?(-?[\d.]++|\w|\\[a-z]++) ?\}(?! ?\d)", r"\1"),  # braces round one thing, as in x^{2}
    (r"\^ ?\\circ", "°"),
    (r"\\times|\\cdot|(?<=\d) ?\* ?(?=\d)", "×"),
    (r"(?<=\w)\*\*(?=\d)", "^"),
    (r"\\approx", "≈"),
    (r"\\[,;:! ]|\\q?quad", " "),
    (FONT + r"|\\(?:left|right|displaystyle)\b|\\[()\[\]$]|\\(?=%)", ""),
    (r"</?(?:b|i|em|strong)>|(?m:^#+ )|(?<!\w)__?|__?(?!\w)|[$*`\"“”\u200b-\u200f\ue000-\uf8ff]", ""),
    (r" +", " "),
    (r" ?\n\s*", "\n"),
    (r"(?<![\w)] )- (?=\d+/)", "-"),  # the sign of a \frac
]


def final_text(reply: str) -> str:
    """The answer block if there is one, else whatever follows the thinking."""
    if "<answer>" in reply:
        return read_answer(reply) or ""
    after_thinking = reply.split("</think>")[-1]
    return after_thinking.split("<think>")[0].strip()  # unfinished thinking is no answer


def plain(text: str) -> str:
    r"""One spelling of what can be written in many ways. A box becomes ⟦ ⟧.

    >>> plain(r"**So** $\boxed{\frac{1}{4} \text{ V}}$，Ｂ。")
    'So ⟦ 1/4 V⟧, B.'
    """
    for pattern, replacement in BEFORE_NFKC:
        text = re.sub(pattern, replacement, text)
    text = unicodedata.normalize("NFKC", text.translate(PUNCTUATION))
    for pattern, replacement in MARKUP:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def only(found: Iterable[Found]) -> Found | None:
    """The one value that was found, however often. None if there are none or several."""
    distinct = set(found)
    return distinct.pop() if len(distinct) == 1 else None
