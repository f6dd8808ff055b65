"""Raw triplets as shards that are read one at a time: tars here or on the hub, unpacked tars, or a list of rows."""

import errno
import hashlib
import math
import re
import shutil
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import tenacity

from cr3.data import rows
from cr3.data.data_sets import HUB_NAME
from cr3.data.dataset import parse_rows
from cr3.data.files import read_files
from cr3.errors import UserError, first_line
from tasks import Row, Triplet

MEMBERS = ("image", "neg_image", "caption", "neg_caption")
# A key, a member and perhaps an extension: "0/123.neg_image.jpg" has the key "0/123" and the member "neg_image".
MEMBER_NAME = re.compile(r"(.+)\.(image|neg_image|caption|neg_caption)(?:\.\w+)?")
TAR_ENDINGS = (".tar", ".tar.gz", ".tgz")
ROWS_PER_SHARD = 256  # for a list of rows: an interruption loses at most this much work
ATTEMPTS = 6  # of a request to the hub, with waits of 1, 2, 4, 8 and 16 seconds

TripletOrError = Triplet | str  # a triplet, or why it cannot be used


@dataclass(frozen=True)
class Shard:
    number: int  # in the source
    name: str
    version: str  # changes when its content does. With the name, it is the key of saved scores
    read: Callable[[Path], list[TripletOrError]]  # may unpack into a new folder at this path
    size: int = 0  # bytes to download
    is_dealt: bool = False  # a list's rows go to its shards in turn, like cards

    def place_of(self, index: int) -> tuple[int, int]:
        """Sorts entries as the source has them."""
        return (index, self.number) if self.is_dealt else (self.number, index)


NO_SHARD = Shard(-1, "", "", lambda scratch: [])


def find_shards(source: str, images: Path | None = None, keep_downloads: bool = False) -> list[Shard]:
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
        if not shards and (path / "triplets.jsonl").exists():
            shards = list_shards(path / "triplets.jsonl", images)
    if not shards:
        raise UserError(f"{source} holds no triplets: expected tars, files named KEY.image and so on, or JSON rows")
    return shards


def entry(source: str, row: Row | ValueError) -> TripletOrError:
    if isinstance(row, ValueError):
        return f"{source}: {row}"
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
    stats = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
    return hashlib.sha256(repr((stats, text)).encode()).hexdigest()


# A list of rows


def list_shards(file: Path, images: Path | None) -> list[Shard]:
    """A data file of triplets. A bad row is counted and skipped, but a file with no good one is refused."""
    source = read_files(file)._replace(folder=images or file.absolute().parent)
    entries = [entry(place, row) for (place, _), row in zip(source.records, parse_rows(source), strict=True)]
    if entries and not any(isinstance(each, Triplet) for each in entries):
        raise UserError(f"{file} holds no triplets. {entries[0]}")
    count = math.ceil(len(entries) / ROWS_PER_SHARD)
    return [list_shard(file, number, entries[number::count]) for number in range(count)]


def list_shard(file: Path, number: int, entries: list[TripletOrError]) -> Shard:
    images = [image for each in entries if isinstance(each, Triplet) for image in each.images]
    texts = [(each.id, each.caption, each.neg_caption) if isinstance(each, Triplet) else None for each in entries]
    name = f"{file.name} part {number + 1}"
    return Shard(number, name, version_of(images, texts), lambda scratch: entries, is_dealt=True)


# WebDataset's layout: KEY.image, KEY.neg_image, KEY.caption and KEY.neg_caption, in any order


def local_shards(path: Path) -> list[Shard]:
    """A shard for each folder that holds members, then one for each tar that was not unpacked into one of those."""
    files = [path] if path.is_file() else sorted(path.rglob("*"), key=natural)
    folders: dict[Path, list[Path]] = {}
    for file in files:
        if MEMBER_NAME.fullmatch(file.name):
            folders.setdefault(file.parent, []).append(file)
    unpacked = {*folders, *(folder.parent for folder in folders)}

    shards: list[Shard] = []
    for folder, members in folders.items():
        shards.append(Shard(len(shards), folder.name, version_of(members), partial(read_folder, folder, members)))
    for file in files:
        if file.name.endswith(TAR_ENDINGS) and not is_metadata(file) and file.parent / tar_stem(file) not in unpacked:
            shards.append(Shard(len(shards), file.name, version_of([file]), partial(read_tar, file)))
    return shards


def tar_stem(tar: Path) -> str:
    return re.sub(r"\.(tar|tar\.gz|tgz)$", "", tar.name)


def is_metadata(file: Path) -> bool:
    """macOS puts a ._NAME beside each file that it packs."""
    return file.name.startswith("._")


def read_folder(folder: Path, members: Sequence[Path], scratch: Path) -> list[TripletOrError]:
    samples = by_key({file.name: file for file in members})
    check_layout(folder, samples, [file.name for file in folder.iterdir()])
    return [members_entry(folder.name, key, sample) for key, sample in samples.items()]


def read_tar(tar: Path, scratch: Path) -> list[TripletOrError]:
    scratch.mkdir(parents=True, exist_ok=True)
    files: dict[str, Path] = {}
    names = []
    damage = []
    try:
        with tarfile.open(tar, "r|*") as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                names.append(member.name)
                if MEMBER_NAME.fullmatch(member.name):
                    target = scratch / str(len(names))  # never the member's name, which may hold ".."
                    with open(target, "wb") as file:
                        shutil.copyfileobj(archive.extractfile(member), file)  # type: ignore[arg-type, misc]
                    files[member.name] = target
    except (tarfile.TarError, EOFError) as error:
        damage.append(f"{tar.name} is cut off or damaged ({error}); the rest of it is skipped")
    samples = by_key(files)
    if not damage:
        check_layout(tar.name, samples, names)
    return [members_entry(tar_stem(tar), key, sample) for key, sample in samples.items()] + damage


def by_key(files: dict[str, Path]) -> dict[str, dict[str, Path]]:
    """Key -> member -> its file."""
    samples: dict[str, dict[str, Path]] = {}
    for name in sorted(files, key=natural):
        match = MEMBER_NAME.fullmatch(name)
        if match and not is_metadata(Path(name)):
            key, member = match.groups()
            samples.setdefault(key, {})[member] = files[name]
    return samples


def check_layout(shard: object, samples: dict[str, dict[str, Path]], names: Sequence[str]) -> None:
    """A shard with no whole sample has another layout. So will the next, which it would be a waste to download.

    A lone file, such as a README, shows no layout. Nor does a lone sample that only lacks a member.
    """
    is_lone = len(names) < 2 or [len(sample) for sample in samples.values()] == [len(names)]
    if not is_lone and not any(len(sample) == len(MEMBERS) for sample in samples.values()):
        found = ", ".join(sorted(names, key=natural)[:8])
        wanted = ", ".join(f"KEY.{member}" for member in MEMBERS)
        raise UserError(
            f"{shard} holds {found}{' and more' * (len(names) > 8)}, but a triplet is four files named {wanted}: "
            "rename them, move the shard away, or give a JSONL file that lists the triplets as --source"
        )


def members_entry(shard: str, key: str, sample: dict[str, Path]) -> TripletOrError:
    source = f"{shard}: {key}"
    record = {"id": f"{shard}/{Path(key).name}"}
    try:
        for member, file in sample.items():
            record[member] = file.read_text(encoding="utf-8-sig") if "caption" in member else str(file.absolute())
        return rows.triplet(record, Path(), source, record)
    except (ValueError, OSError) as error:
        return f"{source}: {error}"


# The hub


def hub_shards(repo: str, keep_downloads: bool) -> list[Shard]:
    listing = partial(huggingface_hub.HfApi().dataset_info, repo, files_metadata=True)
    info = retried(listing, repo, f"{repo} is no file or folder here, and the hub did not list it")

    def download_and_read(name: str, scratch: Path) -> list[TripletOrError]:
        folder = None if keep_downloads else scratch / "download"  # None is the hub's own cache
        download = partial(
            huggingface_hub.hf_hub_download, repo, name, repo_type="dataset", revision=info.sha, local_dir=folder
        )
        return read_tar(Path(retried(download, repo, f"could not download {name}")), scratch)

    tars = [file for file in info.siblings or [] if file.rfilename.endswith(TAR_ENDINGS)]
    shards = []
    for number, tar in enumerate(sorted(tars, key=lambda tar: natural(tar.rfilename))):
        version = f"{repo} {tar.blob_id} {tar.size}"
        shards.append(Shard(number, tar.rfilename, version, partial(download_and_read, tar.rfilename), tar.size or 0))
    return shards


def retried(request: Callable[[], Any], repo: str, problem: str) -> Any:
    """What may pass is tried again, and a refusal is given with the hub's own reason."""
    retrying = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(),
        retry=tenacity.retry_if_exception(may_pass),
        reraise=True,
    )
    try:
        return retrying(request)
    except Exception as error:  # the hub client's errors have no common base
        reason = first_line(error)
        mend = "check the network and the disk, then run the same command to continue"
        if answer := hubs_answer(error):
            status = answer.response.status_code
            reason = f"{status}: {answer.server_message or answer.response.reason_phrase}"
            mend = "once that is mended, run the same command to continue"
            if status in (401, 403, 404):
                page = f"huggingface.co/datasets/{repo}"
                mend = f"check the name; if it is gated, ask for access at {page}, and `hf auth login`"
        raise UserError(f"{problem} ({reason}): {mend}") from error


def may_pass(error: BaseException) -> bool:
    if answer := hubs_answer(error):
        return answer.response.status_code in (408, 429) or answer.response.status_code >= 500
    is_ours = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES)
    return not is_ours and not huggingface_hub.constants.HF_HUB_OFFLINE and isinstance(error, Exception)


def hubs_answer(error: BaseException) -> Any:
    """The error that holds it, if the hub gave one. Its client wraps some errors in others."""
    return next((each for each in (error, error.__cause__) if hasattr(each, "server_message")), None)
