"""The filter's output folder: whether it may be used, and the file of scores that each shard has in it."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from internals.filtering.progress import Record
from shards import Shard

FORMAT_VERSION = 1


def check_out(out: Path, source: str, shards: Sequence[Shard]) -> None:
    """Raise if the result would replace the source, or a file that the filter did not make."""
    target = out / "triplets.jsonl"
    same_name = shards[0].name.startswith(target.name)
    if same_name and Path(source).resolve() in (target.resolve(), out.resolve()):
        raise ValueError(f"{target} is both the source and the result: choose another --out")
    if target.exists() and not (out / "scores").exists():
        raise ValueError(f"{target} was not made by this script, and would be replaced: choose another --out")


def scores_name(shard: Shard, text_model: str, image_model: str) -> str:
    """A file name that changes with whatever the scores depend on, and not with the thresholds."""
    identity = json.dumps([shard.name, shard.version, text_model, image_model])
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return f"{digest[:16]}.json"


def load_scores(file: Path) -> list[Record]:
    """A record for each entry of the shard. It is empty if the entry has never been sampled."""
    return json.loads(file.read_bytes())["records"]


def save_scores(file: Path, shard: Shard, records: Sequence[Record]) -> None:
    content = {"format_version": FORMAT_VERSION, "shard": shard.name, "records": records}
    write(file, json.dumps(content))


def write(file: Path, text: str) -> None:
    """The file gets its name only when it is whole."""
    partial = file.with_suffix(".partial")
    partial.write_text(text, "utf-8")
    partial.replace(file)
