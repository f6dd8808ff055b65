"""The one rule for output folders: a command locks its folder, and replaces or deletes only what it wrote there.

    with folders.claim(out, "scenes") as folder:     # no other process gets in
        folder.write("triplets.jsonl", text)         # refused if a file of the user's has that name

Each command lists its files, with their digests, in a marker beside them: .cr3-COMMAND.json. A file is listed before
it gets its name, so a kill never leaves one unlisted. A file that has been edited since is the user's. Names that
start with `.cr3` or `cr3-partial-` are always ours. publishing.py applies the rule to a folder that is written whole.
"""

import contextlib
import errno
import filecmp
import hashlib
import io
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from cr3.data.records import read_object
from cr3.errors import UserError
from cr3.stored import unmarked

FORMAT_VERSION = 1
PARTIAL = "cr3-partial-"
OURS_BY_NAME = ("train", "checkpoint")  # their logs grow, and a damaged checkpoint is still ours to delete
SIGNS_OF_A_WHOLE = ("config.json", "adapter_config.json", "progress.json")  # the last to come, and the first to go
ANY_CONTENT = "*"

Listing = dict[str, list[str]]  # a file's name in the folder -> the digests that it may have


@dataclass(frozen=True)
class Folder:
    """One command's files in a folder. Only one process may change them at a time: see claim()."""

    path: Path
    command: str

    # Whose a file is

    def own(self, names: Iterable[str] | None = None) -> list[str]:
        """Of these files, or of all, those that are still as this command wrote them."""
        listing = self.listing()
        if names is None:
            names = listing
        return [name for name in names if matches(self.path / name, listing.get(name, []))]

    def check(self, names: Iterable[str]) -> None:
        """Raise if writing these files would replace one that is not this command's."""
        present = [name for name in names if os.path.lexists(self.path / name)]
        foreign = sorted(set(present) - set(self.own(present)))
        if not foreign:
            return
        cause = "was not written by this command"
        if foreign[0] in self.listing():
            cause = "has been changed since this command wrote it"
        raise UserError(f"{self.path / foreign[0]} {cause}, and would be replaced: move it away, or {self.elsewhere()}")

    def elsewhere(self) -> str:
        return "choose another folder" if self.command == "scenes" else "choose another --out"

    # Writing and deleting

    def write(self, name: str, content: str | bytes) -> None:
        with self.writing(name) as partial:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a path to write the file to. It gets its name once it is whole."""
        with partial_for(self.path / name) as partial:
            yield partial
            self.move_in({name: partial})

    def move_in(self, files: Mapping[str, Path]) -> None:
        """Give written files these names: all of them, or none. Where the same bytes are there already, they stay."""
        new = {name: file for name, file in files.items() if not same_bytes(file, self.path / name)}
        self.check(new)
        digests = {name: [self.digest(file)] for name, file in new.items()}
        listing = self.listing()
        self.update(files=listing | {name: listing.get(name, []) + digests[name] for name in new})  # either may be left
        for name in sorted(new, key=lambda name: name in SIGNS_OF_A_WHOLE):
            target = self.path / name
            self.finish(new[name])
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(new[name], target)
        self.update(files=listing | digests)

    def open_logs(self, names: Collection[str]) -> None:
        """Make these files, unless this command already has. They stay its own as they grow."""
        self.check(names)
        self.adopt(names)
        for name in names:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).touch()

    def adopt(self, names: Iterable[str]) -> None:
        """List files that a library writes for this command."""
        self.update(files=self.listing() | {name: [ANY_CONTENT] for name in names})

    def delete(self, names: Collection[str] | None = None) -> None:
        """Of these files, or of all, delete this command's own. Folders go too, once nothing is left in them."""
        listing = self.listing()
        doomed = [name for name in listing if names is None or name in names]
        if doomed:
            self.update(files=listing)  # half of an unmarked folder would not be recognised again
            for name in sorted(self.own(doomed), key=lambda name: name not in SIGNS_OF_A_WHOLE):
                (self.path / name).unlink()
                remove_if_empty((self.path / name).parent)
            self.update(files={name: listing[name] for name in listing.keys() - doomed})
        if names is None and self.marker.exists():
            self.marker.unlink()
            remove_if_empty(self.path)

    def finish(self, file: Path) -> None:
        """Put a file on the disk, with the mode that the umask gave the marker: safetensors makes its own private."""
        with contextlib.suppress(PermissionError):  # some network file systems have no modes
            shutil.copymode(self.marker, file)
        flush(file)

    # The marker

    @property
    def marker(self) -> Path:
        return self.path / f".cr3-{self.command}.json"

    def listing(self) -> Listing:
        listing = self.read().get("files")
        if listing is None:
            names = unmarked.files_of(self.command, self.path)
            return {name: [self.digest(self.path / name)] for name in names}
        return {name: digests for name, digests in listing.items() if stays_inside(name)}

    def read(self) -> dict[str, Any]:
        """The listing, as "files", and whatever else the command has noted with update()."""
        return read_object(self.marker)

    def update(self, **entries: Any) -> None:
        content = {"format_version": FORMAT_VERSION} | self.read() | entries
        replace_text(self.marker, json.dumps(content))

    def digest(self, file: Path) -> str:
        return ANY_CONTENT if self.command in OURS_BY_NAME else digest_of(file)


@contextlib.contextmanager
def claim(path: Path, command: str) -> Iterator[Folder]:
    """Keep other processes out of a folder. Of several ranks, the first does this for all. A kill frees the lock."""
    folder = Folder(path, command)
    path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(path / ".cr3.lock", timeout=0))
        except filelock.Timeout:
            raise UserError(f"another run is writing to {path}: stop it, or {folder.elsewhere()}") from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # NFS may be mounted without locks
                raise
        yield folder


def changed(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Were these the same settings? The names of those that differ. One that was not stored counts as None."""
    return [name for name in now if was.get(name) != now[name]]


def write(file: Path, content: str | bytes, command: str) -> None:
    """Write one file, also in a folder that another command has claimed: a report on a run that is still going."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(file.parent / f".cr3-{command}.lock"):
        Folder(file.parent, command).write(file.name, content)


@contextlib.contextmanager
def partial_for(target: Path) -> Iterator[Path]:
    """A free path beside the target. What a killed process left there goes first, and what this one leaves, last."""
    partial = partial_path(target)
    discard(partial)
    try:
        yield partial
    finally:
        discard(partial)


def partial_path(target: Path) -> Path:
    """On the target's own disk, also if that is a link to a folder."""
    name = PARTIAL + target.name
    if target.is_symlink() and target.is_dir():
        return target / name
    return target.with_name(name)


def discard(partial: Path) -> None:
    assert partial.name.startswith(PARTIAL)
    if partial.is_dir():
        shutil.rmtree(partial, ignore_errors=True)
    else:
        partial.unlink(missing_ok=True)


def replace_text(file: Path, text: str) -> None:
    """For a name that no user's file can have. An interruption never leaves half of the file."""
    with partial_for(file) as partial:
        partial.write_text(text, "utf-8")
        flush(partial)
        partial.replace(file)


def files_in(folder: Path) -> dict[str, Path]:
    """At any depth, by their names in the folder."""
    return {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}


def matches(file: Path, digests: Collection[str]) -> bool:
    if not digests or file.is_symlink() or not file.is_file():  # we make no links
        return False
    return ANY_CONTENT in digests or digest_of(file) in digests


def digest_of(file: Path | bytes) -> str:
    with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def same_bytes(file: Path, other: Path) -> bool:
    filecmp.clear_cache()  # it goes by sizes and times
    return other.is_file() and filecmp.cmp(file, other, shallow=False)


def stays_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def numbered(folder: Path, prefix: str) -> dict[int, Path]:
    """The folders that are named by the prefix and a step, in the order of their steps."""
    paths = [path for path in folder.glob("*") if re.fullmatch(f"{prefix}(0|[1-9][0-9]*)", path.name)]
    return dict(sorted((int(path.name.removeprefix(prefix)), path) for path in paths))


def user_path(typed: str) -> Path:
    """A shell leaves the ~ of --out=~/run as it is."""
    return Path(os.path.expanduser(typed))
