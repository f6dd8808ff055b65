"""Which column plays which role, decided once for a whole file. To read another project's files, add its names here."""

import itertools
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cr3.data.cells import is_blank, seems_an_image, structure
from cr3.data.records import Record

QUESTIONS = {  # a role, and the columns that can play it. The first that the file fills does
    "prompt": "prompt problem question conversations messages query instruction",
    "answer": "answer answers reward_model ground_truth solution completion correct_choice_idx",
    "images": "images image image_path",
    "choices": "choices options answer_choices answer_options multiple_choices mc_choices mc_options choice_list"
    " choices_list option_list options_list candidates candidate_answers",
    "hint": "hint hints",
    "reasoning": "reasoning rationale explanation cot",
    "input": "input",
    "history": "history",
    "objects": "objects",
    "system": "system",
    "task": "task",
    "id": "id",
}
LAYOUTS = {
    "questions": QUESTIONS,
    "triplets": {name: name for name in ("image", "caption", "neg_image", "neg_caption", "id")},
    "the authors' triplets": {"shard": "shard", "caption": "pos_cap", "neg_caption": "neg_cap", "id": "id"},
    "choices between two captions": {
        "image": "filename",
        "caption": "caption",
        "neg_caption": "negative_caption",
        "id": "id",
    },
}
KNOWN = {name for layout in LAYOUTS.values() for names in layout.values() for name in names.split()} | {"file_name"}

# Roles that several columns play together
PICTURE = "(?:image|img|picture|photo|figure)"
PLACE = "(?:first|second|third|fourth|left|right|before|after)"
MORE_IMAGES = rf"{PICTURE}(?:_path)?_?(?:\d+|[a-h]|{PLACE})(?:_path)?|{PLACE}_{PICTURE}(?:_path)?"
OPTION = r"(?:opt?|option|choice)_?(?:[a-j]|\d+)|answer_[a-j]"
REPLY = "solution|completion|response|output"

# Columns that play no role, and perhaps should
NAMES_AN_IMAGE = rf"{PICTURE}s?_?(?:id|name|file|file_?name|path|url|key|idx|index|base64|b64|fn|data)?s?"
NAMES_A_VIDEO = "(video|audio)s?(_path)?"
NAMES_SHOWN = 12


class Columns:
    """`roles` has the columns of each role, as the file spells them. `others` are filled, and play none."""

    def __init__(self, records: Sequence[Mapping[str, Any]]) -> None:
        self.names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
        self.samples: Record = {}  # each column's first cell that is not blank
        self.shapes = set()  # the columns that a row fills
        for record in records:
            shape = frozenset(name for name, cell in record.items() if not is_blank(cell))
            self.shapes.add(shape)
            self.samples |= {name: record[name] for name in shape if not self.samples.get(name)}

        self.kind = kind_of(set(map(normalised, self.samples)))
        self.roles = {role: self.first_of(names.split()) for role, names in LAYOUTS[self.kind].items()}
        if self.kind == "questions":
            self.complete_a_question(records)
        self.roles = {role: names for role, names in self.roles.items() if names}
        used = set(itertools.chain(*self.roles.values()))
        self.others = [name for name in self.names if name in self.samples and name not in used]
        others = set(self.others)
        pictured = {name for record in records for name in record.keys() & others if seems_an_image(record[name])}
        named_so = self.matching(f"{NAMES_AN_IMAGE}|{NAMES_A_VIDEO}")
        self.suspects = sorted(pictured | others.intersection(named_so))  # of holding pictures that are not shown

    def first_of(self, candidates: Sequence[str]) -> list[str]:
        """The first that is filled. Where files were joined, another fills the rows that never have that one."""
        chosen: list[str] = []
        for candidate in candidates:
            for name in sorted(self.matching(candidate), key=lambda name: name != candidate):
                if not any(name in shape and not shape.isdisjoint(chosen) for shape in self.shapes):
                    chosen.append(name)
        return chosen

    def matching(self, pattern: str) -> list[str]:
        return [name for name in self.names if name in self.samples and re.fullmatch(pattern, normalised(name))]

    def complete_a_question(self, records: Sequence[Mapping[str, Any]]) -> None:
        roles, samples = self.roles, self.samples
        roles["reply"] = [name for name in self.matching(REPLY) if name not in roles["answer"]]
        with_answers = [shape for shape in self.shapes if not shape.isdisjoint(roles["answer"])]
        self.beside_answers = set().union(*with_answers)  # so these never stand in for an answer that is blank
        files = self.first_of([*QUESTIONS["images"].split(), "file_names?"])[len(roles["images"]) :]
        roles["more images"] = [name for name in self.matching(MORE_IMAGES) + files if seems_an_image(samples[name])]
        each_one = [name for name in self.names if re.fullmatch(OPTION, normalised(name))]  # an empty one too
        roles["options"] = in_order(each_one) if self.matching(OPTION) else []
        roles["lettered options"] = self.lettered_columns()
        # These names are common, and play their role only in the layout that they come from.
        is_alpaca = "instruction" in map(normalised, roles["prompt"])
        roles["input"] = roles["input"] if is_alpaca else []
        roles["history"] = [name for name in roles["history"] if isinstance(structure(samples[name]), list)]
        roles["system"] = [name for name in roles["system"] if isinstance(samples[name], str)]
        if roles["objects"] and not any(has_placeholders(str(record)) for record in records):
            roles["objects"] = []

    def lettered_columns(self) -> list[str]:
        """A, B and so on, if they hold options."""
        letters = {name.strip(" ().").upper(): name for name in self.names}
        names = [letters[letter] for letter in itertools.takewhile(letters.__contains__, string.ascii_uppercase)]
        if len(self.samples.keys() & names) < 2:
            return []
        is_a_key = str(self.cell(self.samples, "answer")).strip().upper() in letters
        return names if names[0].isupper() or is_a_key else []  # a and b may be the terms of a sum

    def filled(self, record: Mapping[str, Any], role: str) -> str:
        """The column that plays the role in this row, or "" if the row leaves it blank."""
        for name in self.roles.get(role, ()):
            if not is_blank(record.get(name)):
                return name
        return ""

    def cell(self, record: Mapping[str, Any], role: str) -> Any:
        name = self.filled(record, role)
        return record[name] if name else None

    def name(self, role: str) -> str:
        """For messages."""
        return self.roles.get(role, [role])[0]

    def describe(self) -> str:
        """
        >>> Columns([{"Problem": "How many?", "solution": "3", "level": "easy"}]).describe()
        'questions: "Problem" as prompt, "solution" as answer; not shown to the model: "level"'
        """
        said = [f"{quoted(names)} as {role}" for role, names in self.roles.items() if role != "id"]
        others = [name for name in self.others if self.kind == "questions" or name not in ("task", "prompt", "answer")]
        unused = f"; not shown to the model: {quoted(others)}" if others else ""
        return f"{self.kind}: {', '.join(said)}{unused}"


def kind_of(names: set[str]) -> str:
    if "neg_caption" in names:
        return "triplets"
    if {"images", "prompt", "answer"} <= names:
        return "questions"
    if {"pos_cap", "neg_cap"} & names:
        return "the authors' triplets"
    if {"filename", "caption", "negative_caption"} <= names:
        return "choices between two captions"
    return "triplets" if "neg_image" in names and names.isdisjoint(QUESTIONS["prompt"].split()) else "questions"


def has_placeholders(text: str) -> bool:
    """ms-swift's. A <bbox> that is closed is a tag, and no placeholder."""
    return "<ref-object>" in text or text.rfind("<bbox>") > text.rfind("</bbox>")


def in_order(names: Iterable[Any]) -> list[Any]:
    return sorted(names, key=lambda name: (len(str(name).strip()), str(name).strip().lower()))


def normalised(name: str) -> str:
    """
    >>> normalised(" Neg Caption")
    'neg_caption'
    """
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def count_known(names: Iterable[str]) -> int:
    return len(KNOWN & set(map(normalised, names)))


def quoted(names: Iterable[str]) -> str:
    shown = [f'"{name[:40]}"' for name in names]
    if len(shown) > NAMES_SHOWN:
        shown[NAMES_SHOWN:] = [f"{len(shown) - NAMES_SHOWN} more"]
    return ", ".join(shown)
