"""Reading a run's checkpoints, whose files are checked before anything is taken from them."""

import contextlib
import io
import json
import pickle
import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from cr3.data.records import read_object
from cr3.errors import UserError, first_line
from cr3.folders import digest_of, numbered
from cr3.fsdp import gather, my_share

SUMMED = (".metadata", "progress.json")  # torch.save gives each tensor a checksum of its own


def finished(folder: Path) -> list[Path]:
    """The whole checkpoints in this folder, oldest first."""
    return [path for path in numbered(folder, "step-").values() if (path / "progress.json").exists()]


def load(path: Path, state: dict[str, Tensor]) -> dict[str, Any]:
    """Fill these tensors, on any number of ranks, and return the progress that was saved with them."""
    problem = damage(path, state)
    if problem:
        raise UserError(f"cannot load {path}: {problem}. {way_back(path)}")
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dcp.load(state, storage_reader=Reader(path))
    except dcp.CheckpointException as error:
        raise UserError(f"cannot load {path}: {first_line(first_failure(error))}. {way_back(path)}") from None
    return read_object(path / "progress.json")


def way_back(damaged: Path) -> str:
    """Names the newest sound checkpoint before this one."""
    siblings = finished(damaged.parent)
    earlier = siblings[: siblings.index(damaged)] if damaged in siblings else []
    for path in reversed(earlier):
        if not damage(path):
            return f"The last sound checkpoint is {path}: to resume from it, move the later ones away"
    return "There is no sound checkpoint before it: restore it from a copy, or start again with --overwrite"


def first_failure(error: BaseException) -> BaseException:
    """torch gathers every rank's error into one."""
    if isinstance(error, dcp.CheckpointException):
        error, _ = next(iter(error.failures.values()))
    return error


class DataOnly(pickle.Unpickler):
    """A checkpoint's index is a pickle, and a pickle can name any function. This admits only its plain records."""

    RECORDS = {
        "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorProperties "
        "TensorStorageMetadata ChunkStorageMetadata _MEM_FORMAT_ENCODING",  # not the records of pickled objects
        "torch.distributed.checkpoint.filesystem": "_StorageInfo",
        "torch.serialization": "_get_layout",
        "torch": "Size float32 bfloat16",
        "pathlib": "PosixPath",
        "pathlib._local": "PosixPath",
    }

    def find_class(self, module: str, name: str) -> Any:
        if name not in self.RECORDS.get(module, "").split():
            raise ValueError(f"its index names {module}.{name}, which no checkpoint of train.py does")
        return super().find_class(module, name)


class Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with open(Path(self.path) / ".metadata", "rb") as file:
            return DataOnly(file).load()


def damage(folder: Path, names: Collection[str] | None = None) -> str | None:
    """What is wrong with these tensors of a checkpoint, or with any. Every rank must call it, and reads a share."""
    found = None
    try:
        check_sums(folder)
        check_tensors(folder, names)
    except ValueError as error:
        found = str(error)
    return next(filter(None, gather(found, "checking a checkpoint")), None)


def check_sums(folder: Path) -> None:
    with reading(folder / "progress.json"):
        json.loads((folder / "progress.json").read_bytes())["step"]
    if not (folder / "checksums.json").exists():  # release 0.1 wrote none
        return
    with reading(folder / "checksums.json"):
        saved = json.loads((folder / "checksums.json").read_bytes())
        checksums = {name: saved[name] for name in SUMMED}
    for name, checksum in checksums.items():
        with reading(folder / name):
            if digest_of(folder / name) != checksum:
                raise ValueError("it has changed since it was saved")


def check_tensors(folder: Path, names: Collection[str] | None) -> None:
    """Each is stored as a zip archive, whose checksums torch.load does not look at."""
    with reading(folder / ".metadata"):
        index = Reader(folder).read_metadata().storage_data
        stored = [place for key, place in index.items() if names is None or key.fqn in names]
        places = sorted((place.relative_path, place.offset, place.length) for place in stored)
    if any(name.startswith("adam") for name, *_ in places) and not any(folder.glob("adam*")):
        raise ValueError("it keeps only its weights, to give as --model")
    for name, offset, length in my_share(places):
        with reading(folder / name), open(folder / name, "rb") as file:
            file.seek(offset)
            content = file.read(length)
            if len(content) < length:
                raise ValueError("it is cut short")
            if zipfile.ZipFile(io.BytesIO(content)).testzip():
                raise ValueError("it has changed since it was saved")


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{file.name} cannot be read ({error.strerror})") from error
    except Exception as error:  # damaged bytes make pickle and zipfile raise nearly anything
        raise ValueError(f"{file.name} is damaged ({str(error) or type(error).__name__})") from error
