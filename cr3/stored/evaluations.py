"""The predictions and the settings of an evaluation, as earlier releases wrote them."""

import hashlib
from collections.abc import Collection
from pathlib import Path

from cr3.data.records import Record
from cr3.data.tables import from_text


def unescaped(row: Record) -> Record:
    """Only our files with `read` and `right` have apostrophes put before cells. In any other, one is the reply's."""
    if "scoring" in row and ("read" in row or "right" in row):
        return {column: from_text(cell) for column, cell in row.items()}
    return row


def is_beyond(answer: str, options: Collection[str]) -> bool:
    """The first release kept nine options at most, so its files can hold the key J with no option J."""
    return len(options) == 9 and len(answer) == 1 and "J" <= answer <= "Z"


def upgraded(was: Record, now: Record, model: str) -> Record:
    """An evaluation.json. Release 0.1 knew a model only by samples of its weights."""
    if not isinstance(was.get("model"), list | str):
        return was
    weights = sorted([*Path(model).glob("*.safetensors"), *Path(model).glob("*.distcp")])
    is_the_same = was["model"] == ([sample_digest(file) for file in weights] or model)
    return was | {"model": now["model"]} if is_the_same else was


def sample_digest(file: Path) -> str:
    """A hash of 256 pieces spread over a file: enough to tell two trainings apart, and quick for 30 GB."""
    digest = hashlib.sha256()
    size = file.stat().st_size
    with open(file, "rb") as stream:
        for piece in range(256):
            stream.seek(size * piece // 256)
            digest.update(stream.read(4096))
    return digest.hexdigest()[:16]
