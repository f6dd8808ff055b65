"""Which column of a record holds what. To read another project's files, add its names to QUESTION."""

import ast
import contextlib
import itertools
import re
import string
from collections.abc import Iterable, Mapping
from typing import Any

from cr3.data import chats
from cr3.data.records import parse_json

QUESTION = {  # a role, and the columns that can play it. The first that is filled does
    "prompt": ("prompt", "problem", "question", "conversations", "messages", "query", "instruction"),
    "answer": ("answer", "answers", "solution", "reward_model.ground_truth", "ground_truth", "completion"),
    "images": ("images", "image", "image_path"),
    "system": ("system",),
    "task": ("task",),
    "id": ("id",),
}
TRIPLET = {name: (name,) for name in ("image", "caption", "neg_image", "neg_caption", "id")}
AUTHORS = {"shard": ("shard",), "caption": ("pos_cap",), "neg_caption": ("neg_cap",), "id": ("id",)}
SUGARCREPE = {"image": ("filename",), "caption": ("caption",), "neg_caption": ("negative_caption",), "id": ("id",)}
LAYOUTS: dict[str, Mapping[str, tuple[str, ...]]] = {
    "questions": QUESTION,
    "triplets": TRIPLET,
    "the authors' triplets": AUTHORS,
    "choices between two captions": SUGARCREPE,
}
KNOWN = {name.split(".")[0] for layout in LAYOUTS.values() for names in layout.values() for name in names}
IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
NO_COMMA = re.compile(r"""(['"}])\s+(?=['"{])""")  # NumPy writes ['a' 'b'], which to Python is ['ab']
BASE64 = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # how a PNG, a JPEG, a GIF and a WebP begin
PICTURE = "(?:image|img|picture|photo|figure)"
PLACE = "(?:first|second|third|fourth|left|right|before|after)"
EXTRA = {  # columns that complete a question (extras.py), by their normalised names
    "more images": rf"{PICTURE}(?:_path)?_?(?:\d+|[a-h]|{PLACE})(?:_path)?|{PLACE}_{PICTURE}(?:_path)?",
    "options": r"(?:answer_|multiple_|mc_)?(?:choices|options)|(?:choice|option)s?_list|candidates|candidate_answers"
    r"|(?:opt?|option|choice)_?(?:[a-j]|\d+)|answer_[a-j]",
    "reply": "response|output|correct_choice_idx",
    "history": "history",
    "objects": "objects",
}
MADE = ("task", "prompt", "answer")  # what tasks.make_question() adds to a record
NAMES_SHOWN = 12


class Columns:
    """A record, read by role."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.record = record
        self.spellings = {}  # a name of the tables -> the file's
        if not is_own_layout(record):  # all else that such a row holds is the user's own, "Task" too
            self.spellings = {normalised(name): name for name in record}
        self.spellings |= {name: name for name in record}
        self.kind = self.find_kind()
        self.names: dict[str, str] = {}  # role -> its column, as the file spells it
        self.values: dict[str, Any] = {}
        for role, candidates in LAYOUTS[self.kind].items():
            self.fill(role, candidates)

    def find_kind(self) -> str:
        present = set(self.spellings)
        if "neg_caption" in present:
            return "triplets"
        if is_own_layout(self.record):
            return "questions"
        if {"pos_cap", "neg_cap"} & present:
            return "the authors' triplets"
        if {"filename", "caption", "negative_caption"} <= present:
            return "choices between two captions"
        has_prompt = bool(present & set(QUESTION["prompt"]))
        return "triplets" if "neg_image" in present and not has_prompt else "questions"

    def fill(self, role: str, candidates: Iterable[str]) -> None:
        for candidate in candidates:
            outer, dot, inner = candidate.partition(".")
            name = self.spellings.get(outer, outer)
            value = self.record.get(name)
            if inner:
                value = value.get(inner) if isinstance(value, dict) else None
            if value is not None and is_blank(self.values.get(role)):
                self.names[role] = name + dot + inner
                self.values[role] = value

    def get(self, role: str) -> Any:
        """None if no column plays the role, or its cell is blank."""
        value = self.values.get(role)
        return None if is_blank(value) else value

    def others(self) -> list[str]:
        """The columns that play no role."""
        used = {name.split(".")[0] for name in self.names.values()}
        return [name for name in self.record if name not in used]

    def extra(self, role: str) -> list[str]:
        """The columns that play this role of EXTRA's, in the file's order. Of options, a blank one keeps its place."""
        others = self.others()
        filled = [name for name in others if not is_blank(self.record[name]) and self.record[name] != []]
        names = [name for name in filled if re.fullmatch(EXTRA[role], normalised(name))]
        if role == "more images":
            files = [
                name for name in filled if normalised(name) in ("file_name", "file_names") and not self.get("images")
            ]
            return [name for name in filled if name in names + files and seems_an_image(self.record[name])]
        if role == "options" and len(names) > 1:
            return [name for name in others if re.fullmatch(EXTRA[role], normalised(name))]
        if role == "options" and not names:
            letters = {name.strip(" ().").upper(): name for name in others}
            names = [letters[letter] for letter in itertools.takewhile(letters.__contains__, string.ascii_uppercase)]
            is_key = str(self.get("answer")).strip().upper() in letters
            are_options = len(set(names) & set(filled)) > 1 and (names[0].isupper() or is_key)  # a and b may be terms
            return names if are_options else []
        if role == "reply":
            return names if self.get("answer") is None else []
        if role == "history":
            return [name for name in names if isinstance(structure(self.record[name]), list)]
        if role == "objects" and names:
            texts = [self.get("prompt"), self.get("answer"), *map(self.record.get, self.extra("reply"))]
            return names if re.search("<ref-object>|<bbox>(?!.*</bbox>)", str(texts)) else []
        return names

    def alpaca_input(self) -> list[str]:
        """The column that goes on with an "instruction", if there is one."""
        is_alpaca = normalised(self.names.get("prompt", "")) == "instruction"
        return [
            name
            for name in self.others()
            if is_alpaca and normalised(name) == "input" and not is_blank(self.record[name])
        ]

    def describe(self) -> str:
        """
        >>> Columns({"Problem": "How many?", "solution": "3", "level": "easy"}).describe()
        'questions: "Problem" as prompt, "solution" as answer, no image column; not shown to the model: "level"'
        """
        said = [f'"{name}" as {role}' for role, name in self.names.items() if role != "id"]
        if chats.is_chat(self.get("prompt")):
            has_reply = chats.read_chat(self.get("prompt")).reply is not None
            said[0] += (
                " (a chat, with its reply as answer)" if has_reply and "answer" not in self.names else " (a chat)"
            )
        others = [name for name in self.others() if name not in MADE]
        if self.kind == "questions":
            extras = {role: self.extra(role) for role in EXTRA} | {"the prompt's end": self.alpaca_input()}
            said += [f"{quoted(names)} as {role}" for role, names in extras.items() if names]
            others = [name for name in self.others() if not any(name in names for names in extras.values())]
            if not (chats.is_chat(self.get("prompt")) or "images" in self.names or extras["more images"]):
                said.append("no image column")
        unused = f"; not shown to the model: {quoted(others)}" if others else ""
        return f"{self.kind}: {', '.join(said)}{unused}"


def is_own_layout(record: Mapping[str, Any]) -> bool:
    """Whether it is in cr3's own layout, with one answer: {"images": ..., "prompt": "...", "answer": "..."}."""
    texts = (record.get("prompt"), record.get("answer"))
    return record.get("images") is not None and all(isinstance(text, str | bool) for text in texts)


def is_blank(value: Any) -> bool:
    """An empty cell is None, white space or, from pandas, NaN."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def seems_an_image(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.partition("?")[0].strip().lower().endswith(IMAGE_ENDINGS) or cell.startswith(
            ("data:image/", *BASE64)
        )
    if isinstance(cell, dict):
        return "bytes" in cell or any(map(seems_an_image, cell.values()))
    return seems_an_image(cell[0]) if isinstance(cell, list) and cell else isinstance(cell, bytes)


def structure(cell: Any) -> Any:
    """The list or object that a text holds, as JSON, Python or NumPy writes one. Any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return parse_json(cell, keep_digits=True)
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(NO_COMMA.sub(r"\1, ", cell.strip()))
    return cell


def normalised(name: str) -> str:
    """
    >>> normalised(" Neg Caption")
    'neg_caption'
    """
    return re.sub(r"[ -]", "_", name.strip().lower())


def count_known(names: Iterable[str]) -> int:
    return len(KNOWN & set(map(normalised, names)))


def quoted(names: Iterable[str]) -> str:
    shown = [f'"{name[:40]}"' for name in names]
    if len(shown) > NAMES_SHOWN:
        shown[NAMES_SHOWN:] = [f"{len(shown) - NAMES_SHOWN} more"]
    return ", ".join(shown)
