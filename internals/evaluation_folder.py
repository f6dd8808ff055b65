"""What evaluate.py keeps in its --out folder, so that the same command can continue.

evaluation.json        the model and the settings that the replies came from
replies/rank-N.jsonl   each reply, under the key of its question
"""

import argparse
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from internals.records import read_records
from scoring import Item


def claim_folder(args: argparse.Namespace, max_pixels: int) -> None:
    """Saved replies are reused, so they must come from the same model files and settings."""
    model_files = sorted([*Path(args.model).glob("*.safetensors"), *Path(args.model).glob("*.distcp")])
    digests = [sample_digest(file) for file in model_files]
    now = {
        "format_version": 1,
        "think": args.think,
        "max_new_tokens": args.max_new_tokens,
        "max_pixels": max_pixels,
        "fp32": args.fp32 or None,  # None equals a missing entry
        "model": digests or args.model,  # a hub name has no files here
    }
    file = args.out / "evaluation.json"
    was = json.loads(file.read_text()) if file.exists() else now
    changed = [name for name in now if was.get(name) != now[name]]
    if changed:
        flags = ", ".join(changed).replace("_", "-")
        raise ValueError(f"{args.out} holds replies made with another {flags}: choose another --out")
    (args.out / "replies").mkdir(parents=True, exist_ok=True)
    write_json(file, now)


def sample_digest(file: Path) -> str:
    """A hash of 256 pieces spread over a file: enough to tell two trainings apart, and quick for 30 GB."""
    digest = hashlib.sha256()
    size = file.stat().st_size
    with open(file, "rb") as stream:
        for piece in range(256):
            stream.seek(size * piece // 256)
            digest.update(stream.read(4096))
    return digest.hexdigest()[:16]


def write_json(file: Path, value: object) -> None:
    """By way of another file, so that an interruption never leaves half of this one."""
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps(value, indent=2) + "\n")
    partial.replace(file)


def key(item: Item) -> str:
    """Names a question by what it shows, so that a reply is never reused for other data."""
    digest = hashlib.sha256()
    for part in (item.question.id, *item.question.parts):
        if isinstance(part, Path):
            digest.update(part.read_bytes())
        elif isinstance(part, str):
            digest.update(part.encode())
        else:
            digest.update(part)
    return digest.hexdigest()[:24]


def saved_replies(folder: Path) -> dict[str, str]:
    """Every rank's replies, by key."""
    replies = {}
    for file in sorted(folder.glob("*.jsonl")):
        for _, record in read_records(file):
            if isinstance(record, dict):  # not a torn line
                replies[record["key"]] = record["reply"]
    return replies


def save_replies(folder: Path, rank: int, replies: Mapping[str, str]) -> None:
    with open(folder / f"rank-{rank}.jsonl", "a") as file:
        for question_key, reply in replies.items():
            line = json.dumps({"key": question_key, "reply": reply})
            file.write("\n" + line)  # the newline goes first, to end a torn line
