"""The filter's output folder: whether it may be used, and the file of scores that each shard has in it.

The files in scores/ and images/ are named by a digest of their shard, so none can be a user's. The results are listed
in the folder's marker (cr3/outputs.py).
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from cr3 import outputs
from cr3.data.records import Record, read_json, read_object, read_objects
from cr3.errors import UserError
from cr3.filtering.ranks import RANK, follow_first_rank
from cr3.filtering.shards import Shard
from cr3.outputs import Folder

FORMAT_VERSION = 1
RESULTS = ("triplets.jsonl", "filter.json", "filter.png")


@contextlib.contextmanager
def claim_out(out: Path, source: str, shards: Sequence[Shard]) -> Iterator[None]:
    """Rank 0 holds the folder for all ranks, and the others touch nothing until it does."""
    with contextlib.ExitStack() as held:
        with follow_first_rank(f"rank 0 could not use {out}"):
            if RANK == 0:
                folder = held.enter_context(outputs.claim(out, "filter"))
                check_out(out, source, shards)
                folder.note(source=full_name(source))
                held.enter_context(outputs.partial_for(out / "shards"))
        yield


def scratch_folder(out: Path, rank: int) -> Path:
    """Where a rank unpacks its shard."""
    return outputs.partial_path(out / "shards") / str(rank)


def check_out(out: Path, source: str, shards: Sequence[Shard]) -> None:
    """Raise if the result would replace the source, another source's rows, or a file that the filter did not make."""
    target = out / "triplets.jsonl"
    same_name = shards[0].name.startswith(target.name)
    if same_name and Path(full_name(source)) in (target.resolve(), out.resolve()):
        raise UserError(f"{target} is both the source and the result: choose another --out")
    folder = Folder(out, "filter")
    if not folder.marker.exists() and is_as_filtered(out):  # the first release wrote no marker
        folder.note(files=folder.listing() | {target.name: [outputs.digest_of(target)]})
    folder.check(RESULTS)
    settings = read_object(out / "filter.json").get("settings", {})
    earlier = folder.notes().get("source") or full_name(settings.get("source", source))
    if earlier != full_name(source) and not has_rows_of(target, shards, settings):
        raise UserError(f"{target} holds the rows of {earlier}, which would be replaced: choose another --out")


def is_as_filtered(out: Path) -> bool:
    """Whether triplets.jsonl holds the rows that filter.json says were kept, and nothing else."""
    file = out / "triplets.jsonl"
    if Folder(out, "filter").owns(file.name):
        return True
    kept = read_object(out / "filter.json").get("counts", {}).get("kept")
    if not file.exists() or len(file.read_bytes().splitlines()) != kept:
        return False
    unscored = set(map(json.dumps, read_objects(file)))
    for scores in out.glob("scores/*.json"):
        unscored -= set(map(json.dumps, read_object(scores).get("records", [])))
    return not unscored


def full_name(source: str) -> str:
    """The same from any folder. A hub data set keeps its name."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


def has_rows_of(result: Path, shards: Sequence[Shard], settings: dict[str, str]) -> bool:
    """Whether all of an earlier result came from these shards, as when the source has moved."""
    models = settings.get("text_model", ""), settings.get("image_model", "")
    names = {Path(scores_name(shard, *models)).stem for shard in shards}
    return all(Path(row["image"]).parent.name in names for row in read_objects(result))


def scores_name(shard: Shard, text_model: str, image_model: str) -> str:
    """A file name that changes with whatever the scores depend on, and not with the thresholds."""
    identity = json.dumps([shard.name, shard.version, text_model, image_model])
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return f"{digest[:16]}.json"


def load_scores(file: Path) -> list[Record]:
    """A record for each entry of the shard. It is empty if the entry has never been sampled."""
    return read_json(file)["records"]


def save_scores(file: Path, shard: Shard, records: Sequence[Record]) -> None:
    content = {"format_version": FORMAT_VERSION, "shard": shard.name, "records": records}
    file.parent.mkdir(parents=True, exist_ok=True)
    outputs.replace_text(file, json.dumps(content))
