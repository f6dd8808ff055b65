"""Raw triplets, wherever they are, as shards that can be opened one at a time. No torch."""

import hashlib
import math
import re
import shutil
import tarfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cr3.data.datasets_library import HUB_NAME
from cr3.data.files import read_entries
from cr3.data.rows import parse_row
from cr3.errors import UserError
from cr3.filtering import hub
from tasks import Triplet

MEMBERS = ("image", "neg_image", "caption", "neg_caption")
# A key, a member and perhaps an extension: "0/123.neg_image.jpg" has the key "0/123" and the member "neg_image".
MEMBER_NAME = re.compile(r"(.+)\.(image|neg_image|caption|neg_caption)(?:\.\w+)?")
TAR_ENDINGS = (".tar", ".tar.gz", ".tgz")
ROWS_PER_SHARD = 256  # for a list of rows: an interruption loses at most this much work

TripletOrError = Triplet | str  # a triplet, or why it cannot be used


@dataclass(frozen=True)
class Shard:
    name: str
    version: str  # changes when its content does
    open: Callable[[Path], list[TripletOrError]]  # may unpack into the scratch folder that it is given
    size: int = 0  # bytes to download
    first: int = 0  # entry i is the source's row first + i * stride
    stride: int = 1
    fetch: Callable[[Path], object] | None = None  # downloads it ahead of open(), with the same folder


def find_shards(source: str, images: Path | None = None, keep_downloads: bool = False) -> list[Shard]:
    """The shards of a hub data set, a list of rows, a tar or a folder."""
    path = Path(source).expanduser()
    if not path.exists():
        names_a_file = source.endswith((*TAR_ENDINGS, ".json", ".jsonl", ".csv", ".parquet"))
        if names_a_file or not HUB_NAME.fullmatch(source):
            raise UserError(f"{source} does not exist: give a tar, a folder, a JSON or JSONL file, or a hub data set")
        shards = hub_shards(source, keep_downloads)
    elif path.is_file() and not path.name.endswith(TAR_ENDINGS):
        shards = list_shards(path, images)
    else:
        shards = local_shards(path)
        listed = path / "triplets.jsonl"
        if not shards and listed.exists():
            shards = list_shards(listed, images)
    if not shards:
        raise UserError(f"{source} holds no triplets: expected tars, files named KEY.image and so on, or JSON rows")
    return shards


def entry(record: Any, folder: Path, source: str) -> TripletOrError:
    try:
        row = parse_row(record, folder, source)
    except (ValueError, OSError) as error:
        return f"{source}: {error}"
    if not isinstance(row, Triplet):
        return f"{source}: a question, not a triplet"
    if any(isinstance(image, bytes) for image in row.images):
        return f"{source}: its images are embedded, and the filter copies files; save them, and give their paths"
    return row


def natural(name: object) -> list[Any]:
    """A sort key that puts shard-2 before shard-10.

    >>> natural("shard-10.tar")
    ['shard-', 10, '.tar']
    """
    parts: list[Any] = re.split(r"([0-9]+)", str(name))
    parts[1::2] = map(int, parts[1::2])  # the numbers that it was split at
    return parts


def version_of(files: Sequence[Any], text: object = "") -> str:
    """A hash of the text, and of the files' names, sizes and times."""
    stats = []
    for file in files:
        if file.is_file():
            stat = file.stat()
            stats.append((file.name, stat.st_size, stat.st_mtime_ns))
    content = repr((stats, text))
    return hashlib.sha256(content.encode()).hexdigest()


# Tars and folders, in WebDataset's layout.


def local_shards(path: Path) -> list[Shard]:
    """A shard for each folder that holds members, then one for each tar."""
    files = [path] if path.is_file() else sorted(path.rglob("*"), key=natural)
    folders: dict[Path, list[Path]] = {}
    for file in files:
        if MEMBER_NAME.fullmatch(file.name):
            folders.setdefault(file.parent, []).append(file)

    shards = []
    for folder, members in folders.items():
        opener = partial(open_folder, folder.name, members)
        shards.append(Shard(folder.name, version_of(members), opener))
    for tar in packed_tars(files, folders):
        opener = partial(open_tar, tar)
        shards.append(Shard(tar.name, version_of([tar]), opener))
    return shards


def packed_tars(files: Sequence[Path], folders: Iterable[Path]) -> list[Path]:
    """The tars among the files, except any that was unpacked into one of the folders: it would be a duplicate."""
    unpacked = set()
    for folder in folders:
        unpacked |= {folder, folder.parent}
    tars = []
    for file in files:
        is_tar = file.name.endswith(TAR_ENDINGS) and not is_metadata(file)
        if is_tar and file.parent / tar_stem(file) not in unpacked:
            tars.append(file)
    return tars


def tar_stem(tar: Path) -> str:
    return re.sub(r"\.(tar|tar\.gz|tgz)$", "", tar.name)


def is_metadata(file: Path) -> bool:
    """macOS puts a ._NAME beside each file that it packs."""
    return file.name.startswith("._")


def open_folder(name: str, files: Sequence[Path], scratch: Path) -> list[TripletOrError]:
    return from_members(name, {file.name: file for file in files})


def open_tar(tar: Path, scratch: Path) -> list[TripletOrError]:
    files: dict[str, Path] = {}
    broken: list[TripletOrError] = []
    try:
        with tarfile.open(tar, "r|*") as archive:
            for number, member in enumerate(archive):
                if member.isfile() and MEMBER_NAME.fullmatch(member.name):
                    target = scratch / str(number)  # never the member's name, which may hold ".."
                    extract(archive, member, target)
                    files[member.name] = target
    except (tarfile.TarError, EOFError) as error:
        broken.append(f"{tar.name} is cut off or damaged ({error}); the rest of it is skipped")
    return from_members(tar_stem(tar), files) + broken


def extract(archive: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    with open(target, "wb") as file:
        content: Any = archive.extractfile(member)  # never None for a file
        shutil.copyfileobj(content, file)


def from_members(shard: str, files: dict[str, Path]) -> list[TripletOrError]:
    """WebDataset's layout: KEY.image, KEY.neg_image, KEY.caption and KEY.neg_caption, in any order."""
    by_key: dict[str, dict[str, Path]] = {}
    for name in sorted(files, key=natural):
        match = MEMBER_NAME.fullmatch(name)
        if match and not is_metadata(Path(name)):
            key, member = match.groups()
            by_key.setdefault(key, {})[member] = files[name]
    return [members_entry(shard, key, members) for key, members in by_key.items()]


def members_entry(shard: str, key: str, members: dict[str, Path]) -> TripletOrError:
    source = f"{shard}: {key}"
    record = {"id": f"{shard}/{Path(key).name}"}
    try:
        for member, file in members.items():
            if "caption" in member:
                record[member] = file.read_text("utf-8-sig")
            else:
                record[member] = str(file.absolute())
    except (UnicodeDecodeError, OSError) as error:
        return f"{source}: {error}"
    return entry(record, Path(), source)


# Tars on the hub.


def hub_shards(repo: str, keep: bool) -> list[Shard]:
    revision, files = hub.listing(repo)
    tars = [file for file in files if file.rfilename.endswith(TAR_ENDINGS)]
    shards = []
    for tar in sorted(tars, key=lambda tar: natural(tar.rfilename)):
        version = f"{repo} {tar.blob_id} {tar.size}"
        fetch = partial(hub.download, repo, revision, tar.rfilename, keep)
        shards.append(Shard(tar.rfilename, version, partial(open_download, fetch), tar.size or 0, fetch=fetch))
    return shards


def open_download(fetch: Callable[[Path], Path], scratch: Path) -> list[TripletOrError]:
    return open_tar(fetch(scratch), scratch)


# Lists of rows.


def list_shards(file: Path, images: Path | None) -> list[Shard]:
    """A data file of triplets, or the authors' {id: {"shard", "pos cap", "neg cap"}}. A shard takes every k-th row."""
    folder = images or file.absolute().parent
    entries = list_entries(file, folder)
    count = math.ceil(len(entries) / ROWS_PER_SHARD)
    shards = []
    for first in range(count):
        name = f"{file.name} part {first + 1}"
        part = entries[first::count]
        opener = partial(open_list, part)
        shards.append(Shard(name, list_version(part), opener, first=first, stride=count))
    return shards


def open_list(entries: list[TripletOrError], scratch: Path) -> list[TripletOrError]:
    """A list is read when its shards are made, so nothing is left to do."""
    return entries


def list_version(entries: Sequence[TripletOrError]) -> str:
    images = []
    texts: list[tuple[str, str, str] | None] = []
    for triplet in entries:
        if isinstance(triplet, Triplet):
            images += triplet.images
            texts.append((triplet.id, triplet.caption, triplet.neg_caption))
        else:
            texts.append(None)
    return version_of(images, texts)


def list_entries(file: Path, folder: Path) -> list[TripletOrError]:
    """A bad row is counted and skipped, but a file with no good one is refused."""
    entries = [entry(record, folder, source) for source, record in read_entries(file)]
    if entries and not any(isinstance(each, Triplet) for each in entries):
        raise UserError(f"{file} holds no triplets. {entries[0]}")
    return entries
