"""Which column of a record holds what. To read another project's files, add its names to QUESTION."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from cr3.data import chats

QUESTION = {  # a role, and the columns that can play it. The first that is filled does
    "prompt": ("prompt", "problem", "question", "conversations", "messages"),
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
MADE = ("task", "prompt", "answer")  # what tasks.make_question() adds to a record
NAMES_SHOWN = 12


class Columns:
    """A record, read by role."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.record = record
        self.spellings = {}  # a name of the tables -> the file's
        if not is_plain_question(record):  # all else that such a row holds is the user's own, "Task" too
            self.spellings = {plain(name): name for name in record}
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
        if is_plain_question(self.record):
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

    def describe(self) -> str:
        """
        >>> Columns({"Problem": "How many?", "solution": "3", "level": "easy"}).describe()
        'questions: "Problem" as prompt, "solution" as answer, no images; not shown to the model: "level"'
        """
        said = [f'"{name}" as {role}' for role, name in self.names.items() if role != "id"]
        if chats.is_chat(self.get("prompt")):
            has_reply = chats.read_chat(self.get("prompt")).reply is not None
            said[0] += (
                " (a chat, with its reply as answer)" if has_reply and "answer" not in self.names else " (a chat)"
            )
        elif self.kind == "questions" and "images" not in self.names:
            said.append("no images")
        others = [name for name in self.others() if name not in MADE or self.kind == "questions"]
        unused = f"; not shown to the model: {quoted(others)}" if others else ""
        return f"{self.kind}: {', '.join(said)}{unused}"


def is_plain_question(record: Mapping[str, Any]) -> bool:
    """Whether it is in cr3's own layout, with one answer: {"images": ..., "prompt": "...", "answer": "..."}."""
    texts = (record.get("prompt"), record.get("answer"))
    return record.get("images") is not None and all(isinstance(text, str | bool) for text in texts)


def is_blank(value: Any) -> bool:
    """An empty cell is None, white space or, from pandas, NaN."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def plain(name: str) -> str:
    """
    >>> plain(" Neg Caption")
    'neg_caption'
    """
    return re.sub(r"[ -]", "_", name.strip().lower())


def count_known(names: Iterable[str]) -> int:
    return len(KNOWN & set(map(plain, names)))


def quoted(names: Iterable[str]) -> str:
    shown = [f'"{name[:40]}"' for name in names]
    if len(shown) > NAMES_SHOWN:
        shown[NAMES_SHOWN:] = [f"{len(shown) - NAMES_SHOWN} more"]
    return ", ".join(shown)
