"""What evaluate.py keeps in its --out folder, so that the same command can continue.

evaluation.json        the model and the settings that the replies came from
replies/rank-N.jsonl   each reply, under the key of its question
"""

import argparse
import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from internals import folders, unmarked
from internals.folders import Folder
from scoring import Item

REPLIES = r"rank-\d+\.jsonl"


def lock_out(out: Path | None, active: bool = True) -> contextlib.AbstractContextManager[object]:
    """Keep other commands out of the folder, if there is one. Of several ranks, only the first is active."""
    return folders.claim(out, "evaluate") if out and active else contextlib.nullcontext()


def claim_folder(args: argparse.Namespace, max_pixels: int, ranks: int = 1) -> None:
    """Saved replies are reused, so they must come from the same model files and settings."""
    model_files = sorted([*Path(args.model).glob("*.safetensors"), *Path(args.model).glob("*.distcp")])
    digests = [sample_digest(file) for file in model_files]
    now = {
        "format_version": 1,
        "think": args.think,
        "max_new_tokens": args.max_new_tokens,
        "max_pixels": max_pixels,
        "fp32": args.fp32 or None,  # None equals a missing entry
        "bf16": getattr(args, "bf16", None) or None,
        "instruction": getattr(args, "instruction", None),
        "blind": getattr(args, "blind", None) or None,
        "likelihood": getattr(args, "likelihood", None) or None,
        "model": digests or args.model,  # a hub name has no files here
    }
    folder = Folder(args.out, "evaluate")
    replies = unmarked.named(args.out, REPLIES, inside="replies")
    folder.check(["evaluation.json", *replies])
    was = unmarked.read_object(args.out / "evaluation.json") if has_replies(folder) else now
    changed = [name for name in now if was.get(name) != now[name]]
    if changed:
        flags = ", ".join(changed).replace("_", "-")
        raise ValueError(f"{args.out} holds replies made with another {flags}: choose another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    folder.write("evaluation.json", json.dumps(now, indent=2) + "\n")
    folder.open_logs([f"replies/rank-{rank}.jsonl" for rank in range(ranks)])


def has_replies(folder: Folder) -> bool:
    """An evaluation that failed before its first reply has no hold on the folder."""
    has_predictions = folder.own(name for name in folder.listing() if name.endswith(".tsv"))
    return bool(has_predictions or saved_replies(folder.path / "replies"))


def claim_result(out: Path | None, name: str, path: Path, questions: int, limit: int | None, asks: bool) -> None:
    """Raise if a benchmark's result would replace a file of the user's, a fuller result, or that of another file.

    `path` holds its questions, or its predictions if the command only scores and `asks` no model.
    """
    if out is None:
        return
    folder = Folder(out, "evaluate")
    predictions = f"{name}.tsv"
    folder.check(["results.json", predictions] if asks else ["results.json"])
    earlier = unmarked.read_object(out / "results.json").get(name, {})
    if limit and earlier.get("questions", 0) > questions:
        raise ValueError(
            f"{out} holds the results of {earlier['questions']} questions of {name}, which --limit {limit} would "
            "replace: choose another --out"
        )

    sources = folder.read().get("sources", {})
    source = Path(sources.get(name, path)) if asks else out / predictions
    if earlier and folder.own([predictions]) and source.exists() and not overlap(source, path):
        raise ValueError(
            f"{out} holds the results of {name} on {source}, which would be replaced: "
            f"label this one, as in {name}-2={path}, or choose another --out"
        )
    if asks:
        folder.update(sources=sources | {name: str(path.resolve())})


def overlap(one: Path, other: Path) -> bool:
    """A benchmark may be given by its file, or by a folder above it."""
    return one.resolve().is_relative_to(other.resolve()) or other.resolve().is_relative_to(one.resolve())


def predictions_file(out: Path, name: str) -> contextlib.AbstractContextManager[Path]:
    """Yields the path to write NAME.tsv to."""
    return Folder(out, "evaluate").writing(f"{name}.tsv")


def save_results(out: Path, results: object) -> None:
    out.mkdir(parents=True, exist_ok=True)
    Folder(out, "evaluate").write("results.json", json.dumps(results, indent=2) + "\n")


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
    folders.replace_text(file, json.dumps(value, indent=2) + "\n")


def key(item: Item) -> str:
    """Names a question by what it shows, so that a reply is never reused for other data."""
    digest = hashlib.sha256()
    for part in (item.question.id, item.question.system, *item.question.parts):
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
    for name in unmarked.named(folder, REPLIES):
        for line in (folder / name).read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # a torn line
                record = json.loads(line)
                replies[record["key"]] = record["reply"]
    return replies


def save_replies(folder: Path, rank: int, replies: Mapping[str, str]) -> None:
    with open(folder / f"rank-{rank}.jsonl", "a") as file:
        for question_key, reply in replies.items():
            line = json.dumps({"key": question_key, "reply": reply})
            file.write("\n" + line)  # the newline goes first, to end a torn line
