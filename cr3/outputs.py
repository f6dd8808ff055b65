"""The one rule for output folders: a command locks its folder, and replaces or deletes only what it wrote there.

    with outputs.claim(out, "scenes") as folder:     # no other process gets in
        folder.write("triplets.jsonl", text)         # refused if a file of the user's has that name

A command lists its files, with their digests, in a marker beside them: .cr3-COMMAND.json. One that is edited later
is the user's. Whatever is being written is named cr3-partial-NAME, and is listed before it gets its real name.
"""

import contextlib
import errno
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

PARTIAL = "cr3-partial-"
ANY_CONTENT = "*"  # in place of a digest: logs grow, and a damaged checkpoint is still ours to delete
SIGNS_OF_A_WHOLE = ("config.json", "adapter_config.json", "progress.json")  # the last to come, and the first to go
UNMARKED = [  # The first release wrote no marker: a command, its files, and what they or a file beside them then hold
    ("train", "config.json metrics.jsonl samples.jsonl tensorboard/events.out.*", "config.json", '"data_fingerprint"'),
    ("checkpoint", "progress.json .metadata __*.distcp", "progress.json", '"dealt"'),
    ("export", "*config.json tokenizer.json chat_template.jinja model*.safetensors*", "config.json", '"cr3_max_pix'),
    ("filter", "filter.json filter.png", "filter.json", '"format_version".*"counts"'),
    ("evaluate", "evaluation.json replies/rank-*.jsonl", "evaluation.json", '"format_version".*"think"'),
    ("evaluate", "results.json", None, '"score_low"'),
    ("evaluate", "*.tsv", None, r"\Aindex\tquestion\tanswer\tprediction\t[^\n]*scoring"),
    ("report", "*.html", None, r"<title>CR³ training report</title>.*</body></html>\n\Z"),
    ("grid", "recipe.json", None, r'"settings": \[.*(null|\d),\s*"'),  # they end with --max-pixels and a text
    ("grid", "results.md", None, r"\A\| benchmark \| variant \| ours \|.*\|\n?\Z"),
]


@dataclass(frozen=True)
class Folder:
    """One command's files in a folder."""

    path: Path
    command: str

    def owns(self, name: str) -> bool:
        """Whether the file is still as this command wrote it."""
        return matches(self.path / name, self.listing().get(name, []))

    def check(self, names: Iterable[str]) -> None:
        """Raise if writing these files would replace one that is not this command's."""
        listing = self.listing()
        for name in names:
            file = self.path / name
            if os.path.lexists(file) and not matches(file, listing.get(name, [])):
                cause = "has been changed since this command wrote it"
                cause = cause if name in listing else "was not written by this command"
                raise UserError(f"{file} {cause}, and would be replaced: move it away, or {self.elsewhere}")

    def write(self, name: str, content: str | bytes) -> None:
        with self.writing(name) as partial:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a path to write the file to."""
        with partial_for(self.path / name) as partial:
            yield partial
            self.move_in({name: partial})

    def move_in(self, files: Mapping[str, Path]) -> None:
        """Give written files these names: all of them, or none."""
        digests = {name: [self.digest(file)] for name, file in files.items() if self.changes(name, file)}
        self.check(digests)
        listing = self.listing()
        either = {name: listing.get(name, []) + digests[name] for name in digests}  # a kill may leave the old one
        self.note(files=listing | either)
        for name in sorted(digests, key=lambda name: name in SIGNS_OF_A_WHOLE):
            flush(files[name])
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(files[name], self.path / name)
        self.note(files=listing | digests)

    def changes(self, name: str, file: Path) -> bool:
        """A file that has the same bytes already stays, whoever wrote it."""
        return not (self.path / name).is_file() or digest_of(self.path / name) != digest_of(file)

    def open_logs(self, names: Collection[str]) -> None:
        self.check(names)
        self.adopt(names)
        for name in names:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).touch()

    def adopt(self, names: Iterable[str]) -> None:
        """These files are the command's, whatever they come to hold."""
        self.note(files=self.listing() | {name: [ANY_CONTENT] for name in names})

    def delete(self, names: Collection[str] | None = None) -> None:
        """Of these files, or of all, delete this command's own. Folders go too, once nothing is left in them."""
        listing = self.listing()
        doomed = [name for name in listing if names is None or name in names]
        if doomed:
            self.note()  # half of an unmarked folder would not be recognised again
            for name in sorted(doomed, key=lambda name: name not in SIGNS_OF_A_WHOLE):
                if matches(self.path / name, listing.pop(name)):
                    (self.path / name).unlink()
                    remove_if_empty((self.path / name).parent)
            self.note(files=listing)
        if names is None and self.marker.exists():
            self.marker.unlink()
            remove_if_empty(self.path)

    @property
    def elsewhere(self) -> str:
        return "choose another folder" if self.command == "scenes" else "choose another --out"

    @property
    def marker(self) -> Path:
        return self.path / f".cr3-{self.command}.json"

    def notes(self) -> dict[str, Any]:
        return read_object(self.marker)

    def note(self, **entries: Any) -> None:
        content = {"format_version": 1} | self.notes() | {"files": self.listing()} | entries
        replace_text(self.marker, json.dumps(content))

    def listing(self) -> dict[str, list[str]]:
        """For each file's name, the digests that it may have."""
        listing = self.notes().get("files")
        if listing is None:
            return {name: [self.digest(self.path / name)] for name in self.unmarked()}
        return {name: listing[name] for name in listing if not Path(name).is_absolute() and ".." not in name.split("/")}

    def unmarked(self) -> Iterator[str]:
        for command, patterns, witness, text in UNMARKED:
            for name in named(self.path, patterns) if command == self.command else ():
                file = self.path / (witness or name)
                if file.is_file() and re.search(text.encode(), file.read_bytes(), re.DOTALL):
                    yield name

    def digest(self, file: Path) -> str:
        return ANY_CONTENT if self.command in ("train", "checkpoint") else digest_of(file)


@contextlib.contextmanager
def claim(path: Path, command: str) -> Iterator[Folder]:
    """Keep other processes out of a folder. Of several ranks, the first does this for all. A kill frees the lock."""
    folder = Folder(path, command)
    path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(path / ".cr3.lock", timeout=0))
        except filelock.Timeout:
            raise UserError(f"another run is writing to {path}: stop it, or {folder.elsewhere}") from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # NFS may be mounted without locks
                raise
        yield folder


def write(file: Path, content: str | bytes, command: str) -> None:
    """Write one file, also in a folder that another command has claimed: a report on a run that is still going."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(file.parent / f".cr3-{command}.lock"):
        Folder(file.parent, command).write(file.name, content)


@contextlib.contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, such as a model's, and then publishes it."""
    with partial_for(target) as partial:
        partial.mkdir(parents=True)
        yield partial
        publish(partial, Folder(target, "export"))


def publish(partial: Path, folder: Folder) -> None:
    """Give a written folder its name. One that has it already is replaced file by file, so a user's files stay."""
    files = files_in(partial)
    if os.path.lexists(folder.path):
        folder.check(name for name, file in files.items() if folder.changes(name, file))
        folder.delete([*SIGNS_OF_A_WHOLE, *folder.listing().keys() - files.keys()])
        folder.move_in(files)
        return
    Folder(partial, folder.command).note(files={name: [folder.digest(file)] for name, file in files.items()})
    for file in files.values():
        flush(file)
    partial.rename(folder.path)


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
    parent = target if target.is_symlink() and target.is_dir() else target.parent
    return parent / (PARTIAL + target.name)


def discard(partial: Path) -> None:
    assert partial.name.startswith(PARTIAL)
    if partial.is_dir():
        shutil.rmtree(partial, ignore_errors=True)
    else:
        partial.unlink(missing_ok=True)


def replace_text(file: Path, text: str) -> None:
    """For a name that no user's file can have. An interruption never leaves half of the file."""
    with partial_for(file) as partial:
        partial.write_text(text, encoding="utf-8")
        flush(partial)
        partial.replace(file)


def named(folder: Path, patterns: str) -> list[str]:
    """The folder's files that match one of these globs, which spaces part."""
    files = {file for pattern in patterns.split() for file in folder.glob(pattern) if file.is_file()}
    return sorted(file.relative_to(folder).as_posix() for file in files)


def files_in(folder: Path) -> dict[str, Path]:
    """At any depth, by their names in the folder."""
    return {name: folder / name for name in named(folder, "**/*")}


def numbered(folder: Path, prefix: str) -> dict[int, Path]:
    """The folders that are named by the prefix and a step, in the order of their steps."""
    paths = [path for path in folder.glob("*") if re.fullmatch(f"{prefix}(0|[1-9][0-9]*)", path.name)]
    return dict(sorted((int(path.name.removeprefix(prefix)), path) for path in paths))


def matches(file: Path, digests: Collection[str]) -> bool:
    if not digests or file.is_symlink() or not file.is_file():  # we make no links
        return False
    return ANY_CONTENT in digests or digest_of(file) in digests


def digest_of(file: Path | bytes) -> str:
    with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def flush(file: Path) -> int:
    """Put a file on the disk, and return its size."""
    with open(file, "ab") as stream:
        os.fsync(stream.fileno())
        return stream.tell()


def user_path(typed: str) -> Path:
    """A shell leaves the ~ of --out=~/run as it is."""
    return Path(os.path.expanduser(typed))
