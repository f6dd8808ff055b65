"""What evaluate.py keeps in its --out folder, so that the same command can continue.

evaluation.json        the digests of the model's files, and the settings that the replies came from
replies/rank-N.jsonl   each reply, under a key that covers whatever else decides it
"""

import argparse
import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cr3 import PACKAGE, SCRIPTS, outputs
from cr3.data.records import changed, read_object, read_objects
from cr3.errors import UserError
from cr3.model import sources
from cr3.outputs import Folder, digest_of
from cr3.stored import evaluations
from tasks import Question

REPLIES = "rank-*.jsonl"
CODE = [SCRIPTS / "policy.py", SCRIPTS / "rollout.py", PACKAGE / "data/images.py", PACKAGE / "rounding.py"]
CODE += sorted(PACKAGE.glob("model/*.py"))


class Reply(NamedTuple):
    text: str
    cut_off: bool | None = None


def lock(out: Path | None) -> contextlib.AbstractContextManager[object]:
    """Keep other commands out of the folder, if there is one."""
    return outputs.claim(out, "evaluate") if out else contextlib.nullcontext()


def claim(args: argparse.Namespace, loaded: Mapping[str, Sequence[object]], max_pixels: int, ranks: int) -> None:
    """A folder's results stand side by side, so they must come from the same model files and settings."""
    for name, path in args.benchmark:
        claim_result(args.out, name, path, len(loaded[name]), args.limit, asks=True)
    model_files = sources.deciding_files(args.model)
    now = {
        "format_version": 1,
        "think": args.think,
        "max_new_tokens": args.max_new_tokens,
        "max_pixels": max_pixels,
        "fp32": args.fp32 or None,  # None equals a missing entry
        "bf16": args.bf16 or None,
        "instruction": args.instruction,
        "blind": args.blind or None,
        "likelihood": args.likelihood or None,
        "model": {name: digest_of(file) for name, file in model_files.items()},
    }
    folder = Folder(args.out, "evaluate")
    file = args.out / "evaluation.json"
    folder.check([file.name, *outputs.named(args.out, f"replies/{REPLIES}")])
    was = now
    if has_replies(folder):
        written = file.stat().st_mtime if file.exists() else 0
        was = evaluations.upgraded(read_object(file), now, args.model, list(model_files.values()), written)
    if differing := changed(was, now):
        flags = ", ".join(differing).replace("_", "-")
        raise UserError(f"{args.out} holds replies made with another {flags}: choose another --out")
    folder.write(file.name, json.dumps(was | now, indent=2) + "\n")
    folder.open_logs([f"replies/rank-{rank}.jsonl" for rank in range(ranks)])


def has_replies(folder: Folder) -> bool:
    """An evaluation that failed before its first reply has no hold on the folder."""
    has_predictions = any(folder.owns(name) for name in folder.listing() if name.endswith(".tsv"))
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
    earlier = read_object(out / "results.json").get(name, {})
    if limit and earlier.get("questions", 0) > questions:
        raise UserError(
            f"{out} holds the results of {earlier['questions']} questions of {name}, which --limit {limit} would "
            "replace: choose another --out"
        )

    files = folder.notes().get("sources", {})
    source = Path(files.get(name, path)) if asks else out / predictions
    if earlier and folder.owns(predictions) and source.exists() and not overlap(source, path):
        raise UserError(
            f"{out} holds the results of {name} on {source}, which would be replaced: "
            f"label this one, as in {name}-2={path}, or choose another --out"
        )
    if asks:
        folder.note(sources=files | {name: str(path.resolve())})


def overlap(one: Path, other: Path) -> bool:
    """A benchmark may be given by its file, or by a folder above it."""
    return one.resolve().is_relative_to(other.resolve()) or other.resolve().is_relative_to(one.resolve())


def keys(questions: Sequence[Question], asked: Mapping[str, Any], likelihood: bool) -> list[str]:
    """Each names a question by what it shows, how it is asked, and the code that asks it."""
    common = [dict(asked), [digest_of(file) for file in CODE]]
    found = []
    for question in questions:
        shown = [part if isinstance(part, str) else [digest_of(part)] for part in question.content(instruction="")]
        decides = [common, question.id, question.system, shown, question.choices if likelihood else ()]
        found.append(hashlib.sha256(json.dumps(decides).encode()).hexdigest()[:24])
    return found


def saved_replies(folder: Path) -> dict[str, Reply]:
    """Every rank's replies, by key."""
    replies = {}
    for name in outputs.named(folder, REPLIES):
        for record in read_objects(folder / name):
            if not record.keys() >= {"key", "reply"}:
                raise UserError(f"{folder} holds a line that is no saved reply: remove it, or choose another --out")
            replies[record["key"]] = Reply(record["reply"], record.get("cut_off"))
    return replies


def save_reply(folder: Path, rank: int, key: str, reply: Reply) -> None:
    with open(folder / f"rank-{rank}.jsonl", "a") as file:
        line = json.dumps({"key": key, "reply": reply.text, "cut_off": reply.cut_off})
        file.write("\n" + line)  # the newline goes first, to end a torn line
