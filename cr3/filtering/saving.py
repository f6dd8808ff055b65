"""The filter's output folder: whether it may be used, and the files in it.

The files in scores/ and images/ are named by a digest of their shard, so none can be a user's. The results are listed
in the folder's marker (cr3/outputs.py).
"""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from cr3 import outputs
from cr3.data.records import Record, read_object, read_objects
from cr3.errors import UserError
from cr3.filtering.shards import Shard
from cr3.outputs import Folder
from tasks import Triplet

FORMAT_VERSION = 1
IMAGE_KEYS = ("image", "neg_image")


@contextlib.contextmanager
def claim(out: Path, source: str, shards: Sequence[Shard]) -> Iterator[Path]:
    """Hold the folder, unless the result would replace the source, another source's rows or a user's file.

    Yields a path for the ranks to unpack their shards under.
    """
    target = out / "triplets.jsonl"
    with outputs.claim(out, "filter") as folder:
        if shards[0].name.startswith(target.name) and Path(full_name(source)) in (target.resolve(), out.resolve()):
            raise UserError(f"{target} is both the source and the result: choose another --out")
        if not folder.marker.exists() and is_as_filtered(out):  # the first release wrote no marker
            folder.note(files=folder.listing() | {target.name: [outputs.digest_of(target)]})
        folder.check([target.name, "filter.json", "filter.png"])
        settings = read_object(out / "filter.json").get("settings", {})
        earlier = folder.notes().get("source") or full_name(settings.get("source", source))
        if earlier != full_name(source) and not has_rows_of(target, shards, settings):
            raise UserError(f"{target} holds the rows of {earlier}, which would be replaced: choose another --out")
        folder.note(source=full_name(source))
        with outputs.partial_for(out / "shards") as scratch:
            yield scratch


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
    names = {scores_file(result.parent, shard, *models).stem for shard in shards}
    return all(Path(row["image"]).parent.name in names for row in read_objects(result))


def scores_file(out: Path, shard: Shard, text_model: str, image_model: str) -> Path:
    """Its name changes with whatever the scores depend on, and not with the thresholds."""
    identity = json.dumps([shard.name, shard.version, text_model, image_model])
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return out / "scores" / f"{digest[:16]}.json"


def save_scores(file: Path, shard: Shard, records: Sequence[Record]) -> None:
    """A record for each entry of the shard. It is empty if the entry has never been sampled."""
    content = {"format_version": FORMAT_VERSION, "shard": shard.name, "records": records}
    file.parent.mkdir(exist_ok=True)
    outputs.replace_text(file, json.dumps(content))


def copy_images(triplet: Triplet, out: Path, stem: str) -> dict[str, str]:
    """Returns the copies' names in `out`. Their endings go by the content, since a shard's names do not tell."""
    (out / stem).parent.mkdir(parents=True, exist_ok=True)
    names = {}
    for key in IMAGE_KEYS:
        original = getattr(triplet, key)
        with Image.open(original) as image:
            names[key] = f"{stem}-{key}.{image.format}".lower()
        shutil.copyfile(original, out / names[key])
    return names


def has_images(record: Record, out: Path) -> bool:
    """Whether both images were copied, and are still there."""
    return all(key in record and (out / record[key]).exists() for key in IMAGE_KEYS)


def save_result(out: Path, kept: Sequence[Record], summary: Record) -> None:
    folder = Folder(out, "filter")
    lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in kept]
    folder.write("triplets.jsonl", "".join(lines))
    text = json.dumps({"format_version": FORMAT_VERSION} | summary, indent=2, default=str)
    folder.write("filter.json", text + "\n")
