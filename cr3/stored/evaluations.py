"""The predictions and the saved replies of an evaluation, as earlier releases wrote them."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from cr3.data.records import Record
from cr3.data.tables import from_text
from tasks import Question

ONE_SAVE = 60  # seconds within which a model's files count as written together
FIRST_THINK = (  # release 0.1's default instruction, which its keys did not cover
    "First output the thinking process in <think> </think> tags"
    " and then output the final answer in <answer> </answer> tags."
)


def unescaped(row: Record) -> Record:
    """Only our files with `read` and `right` have apostrophes put before cells. In any other, one is the reply's."""
    if "scoring" in row and ("read" in row or "right" in row):
        return {column: from_text(cell) for column, cell in row.items()}
    return row


def is_beyond(answer: str, options: Collection[str]) -> bool:
    """The first release kept nine options at most, so its files can hold the key J with no option J."""
    return len(options) == 9 and len(answer) == 1 and "J" <= answer <= "Z"


def upgraded(was: Record, now: Record, model: str, model_files: Sequence[Path], written: float) -> Record:
    """An evaluation.json that was `written` at this time. Release 0.1 knew a model only by samples of its weights.

    Its "old_replies" says whether the replies under first_key() still hold: no other file may have changed since.
    """
    if not isinstance(was.get("model"), list | str):
        return was
    weights = sorted([*Path(model).glob("*.safetensors"), *Path(model).glob("*.distcp")])
    if was["model"] != ([sample_digest(file) for file in weights] or model):
        return was
    known_until = max(
        [written, *(file.stat().st_mtime + ONE_SAVE for file in weights if file.stat().st_mtime > written)]
    )
    unchanged = all(file.stat().st_mtime <= known_until for file in model_files)
    return was | {"model": now["model"], "old_replies": unchanged and not was.get("likelihood")}


def sample_digest(file: Path) -> str:
    """A hash of 256 pieces spread over a file: enough to tell two trainings apart, and quick for 30 GB."""
    digest = hashlib.sha256()
    size = file.stat().st_size
    with open(file, "rb") as stream:
        for piece in range(256):
            stream.seek(size * piece // 256)
            digest.update(stream.read(4096))
    return digest.hexdigest()[:16]


def first_keys(questions: Mapping[str, Question], instruction: str | None) -> dict[str, str]:
    """For today's key of each question that release 0.1 asked in the same words, the key that it had there."""
    first_instruction = FIRST_THINK if instruction is None else instruction
    return {
        key: first_key(question)
        for key, question in questions.items()
        if question.content(instruction) == question.content(first_instruction)
    }


def first_key(question: Question) -> str:
    digest = hashlib.sha256()
    for part in (question.id, question.system, *question.parts):
        if isinstance(part, Path):
            digest.update(part.read_bytes())
        elif isinstance(part, str):
            digest.update(part.encode())
        else:
            digest.update(part)
    return digest.hexdigest()[:24]
