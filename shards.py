"""Raw triplets, wherever they are, as shards that can be opened one at a time. No torch."""

import hashlib
import json
import re
import shutil
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tasks import Triplet, parse_row, read_records

MEMBERS = ("image", "neg_image", "caption", "neg_caption")
MEMBER_NAME = re.compile(r"(.+)\.(image|neg_image|caption|neg_caption)(?:\.\w+)?")
TAR_ENDINGS = (".tar", ".tar.gz", ".tgz")
ROWS_PER_SHARD = 256  # for a list of rows: an interruption loses at most this much work

Entry = Triplet | str  # a sample, or why it cannot be used


@dataclass(frozen=True)
class Shard:
    name: str
    version: str  # changes when its content does
    open: Callable[[Path], list[Entry]]  # may unpack into the scratch folder that it is given
    size: int = 0  # bytes to download
    first: int = 0  # entry i is the source's row first + i * stride
    stride: int = 1


def natural(name: object) -> list[Any]:
    """A sort key that puts shard-2 before shard-10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", str(name)))]


def version_of(files: Sequence[Any], text: object = "") -> str:
    stats = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
    return hashlib.sha256(repr((stats, text)).encode()).hexdigest()


def entry(record: Any, folder: Path, source: str) -> Entry:
    try:
        row = parse_row(record, folder, source)
    except (ValueError, OSError) as error:
        return f"{source}: {error}"
    return row if isinstance(row, Triplet) else f"{source}: a question, not a triplet"


def from_members(shard: str, files: dict[str, Path]) -> list[Entry]:
    """WebDataset's layout: KEY.image, KEY.neg_image, KEY.caption and KEY.neg_caption, in any order."""
    samples: dict[str, dict[str, Path]] = {}
    for name in sorted(files, key=natural):
        if (match := MEMBER_NAME.fullmatch(name)) and not Path(name).name.startswith("._"):  # macOS adds those
            samples.setdefault(match[1], {})[match[2]] = files[name]
    entries: list[Entry] = []
    for key, members in samples.items():
        try:
            record = {m: p.read_text("utf-8-sig") if "caption" in m else str(p.absolute()) for m, p in members.items()}
            entries.append(entry({"id": f"{shard}/{Path(key).name}", **record}, Path(), f"{shard}: {key}"))
        except (UnicodeDecodeError, OSError) as error:
            entries.append(f"{shard}: {key}: {error}")
    return entries


def open_tar(tar: Path, scratch: Path) -> list[Entry]:
    files: dict[str, Path] = {}
    broken: list[Entry] = []
    try:
        with tarfile.open(tar, "r|*") as archive:
            for number, member in enumerate(archive):
                if member.isfile() and MEMBER_NAME.fullmatch(member.name):
                    with open(scratch / str(number), "wb") as file:  # never the member's name, which may hold ".."
                        shutil.copyfileobj(archive.extractfile(member), file)  # type: ignore[arg-type, misc]
                    files[member.name] = scratch / str(number)
    except (tarfile.TarError, EOFError) as error:
        broken.append(f"{tar.name} is cut off or damaged ({error}); the rest of it is skipped")
    return from_members(tar.name.split(".tar")[0], files) + broken


def open_folder(name: str, files: Sequence[Path], scratch: Path) -> list[Entry]:
    return from_members(name, {file.name: file for file in files})


def open_download(repo: str, revision: str, name: str, keep: bool, scratch: Path) -> list[Entry]:
    from huggingface_hub import hf_hub_download

    try:
        folder = None if keep else scratch / "download"  # None is the hub's own cache
        tar = hf_hub_download(repo, name, repo_type="dataset", revision=revision, local_dir=folder)
    except Exception as error:  # the hub client's errors have no common base
        raise OSError(f"could not download {name} ({first_line(error)}): run the same command to continue") from error
    return open_tar(Path(tar), scratch)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def hub_shards(repo: str, keep: bool) -> list[Shard]:
    from huggingface_hub import HfApi

    try:
        info = HfApi().dataset_info(repo, files_metadata=True)
    except Exception as error:
        raise ValueError(
            f"{repo} is no file or folder here, and the hub did not list it: check the name, the network "
            f"and `hf auth login` ({first_line(error)})"
        ) from error
    tars = sorted(
        (f for f in info.siblings or () if f.rfilename.endswith(TAR_ENDINGS)), key=lambda f: natural(f.rfilename)
    )
    opener = partial(open_download, repo, info.sha or "main")
    return [
        Shard(f.rfilename, f"{repo} {f.blob_id} {f.size}", partial(opener, f.rfilename, keep), f.size or 0)
        for f in tars
    ]


def list_shards(file: Path, images: Path | None) -> list[Shard]:
    """Our JSONL, or the authors' {id: {"shard", "pos cap", "neg cap"}}. A shard takes every k-th row."""
    folder, listing = images or file.absolute().parent, None
    if file.suffix == ".json":
        try:
            listing = json.loads(file.read_bytes())
        except ValueError:
            listing = None  # read_records says where
    if isinstance(listing, dict) and all(isinstance(value, dict) for value in listing.values()):
        entries = []
        for key, value in listing.items():
            shard = str(value.get("shard", ""))
            stem = f"shard-{shard}/{key}" if (folder / f"shard-{shard}").is_dir() else f"{shard or '.'}/{key}"
            record = {"id": key, "image": f"{stem}.image", "neg_image": f"{stem}.neg_image"}
            record |= {"caption": value.get("pos cap"), "neg_caption": value.get("neg cap")}
            entries.append(entry(record, folder, f"{file}: {key}"))
    else:
        entries = [entry(record, folder, source) for source, record in read_records(file)]
    count, shards = -(-len(entries) // ROWS_PER_SHARD), []
    for first in range(count):
        part = entries[first::count]
        rows = [replace(row, source="") for row in part if isinstance(row, Triplet)]
        texts = [(row.id, row.caption, row.neg_caption) if isinstance(row, Triplet) else None for row in part]
        version = version_of([image for row in rows for image in row.images], texts)
        shards.append(Shard(f"{file.name} part {first + 1}", version, partial(lambda p, _: p, part), 0, first, count))
    return shards


def find_shards(source: str, images: Path | None = None, keep_downloads: bool = False) -> list[Shard]:
    path = Path(source).expanduser()
    if not path.exists():
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or source.endswith((*TAR_ENDINGS, ".json", ".jsonl")):
            raise ValueError(f"{source} does not exist: give a tar, a folder, a JSON or JSONL file, or a hub data set")
        shards = hub_shards(source, keep_downloads)
    elif path.is_file() and not path.name.endswith(TAR_ENDINGS):
        shards = list_shards(path, images)
    else:
        files = [path] if path.is_file() else sorted(path.rglob("*"), key=natural)
        folders: dict[Path, list[Path]] = {}
        for file in files:
            if MEMBER_NAME.fullmatch(file.name):
                folders.setdefault(file.parent, []).append(file)
        shards = [Shard(f.name, version_of(found), partial(open_folder, f.name, found)) for f, found in folders.items()]
        unpacked = {place for folder in folders for place in (folder, folder.parent)}  # its tar would be a duplicate
        tars = [f for f in files if f.name.endswith(TAR_ENDINGS) and f.parent / f.name.split(".tar")[0] not in unpacked]
        shards += [
            Shard(tar.name, version_of([tar]), partial(open_tar, tar)) for tar in tars if not tar.name.startswith("._")
        ]
        if not shards and (path / "triplets.jsonl").exists():
            shards = list_shards(path / "triplets.jsonl", images)
    if not shards:
        raise ValueError(f"{source} holds no triplets: expected tars, files named KEY.image and so on, or JSON rows")
    return shards
