"""A checkpoint's files: written a piece at a time, and checked before anything is taken from them."""

import contextlib
import io
import json
import pickle
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.futures import Future

from internals.collectives import gather, my_share
from internals.folders import digest_of

PIECE_BYTES = 1_000_000_000  # of tensors in one file, unless a single one is larger
SUMMED = (".metadata", "progress.json")  # torch.save gives each tensor a checksum of its own


class Writer(dcp.FileSystemWriter):
    """torch's writer holds a host copy of every tensor of a file until that file is closed, so this writes many."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, per_thread_copy_ahead=0)  # copying ahead pins memory, which is never given back

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[Any]]:
        results = []
        for number, items in enumerate(pieces(plan.items)):
            names = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number or ''}")
            try:
                results += super().write_data(replace(plan, items=items, storage_data=names), planner).wait()
            except RuntimeError as error:  # only the outermost error reaches the other ranks
                raise root_cause(error) from None
        done: Future[list[Any]] = Future()
        done.set_result(results)
        return done


def pieces(items: Sequence[Any]) -> Iterator[list[Any]]:
    piece: list[Any] = []
    filled = 0
    for item in items:
        tensor = item.tensor_data
        size = tensor.chunk.sizes.numel() * tensor.properties.dtype.itemsize  # of this rank's shard
        if piece and filled + size > PIECE_BYTES:
            yield piece
            piece = []
            filled = 0
        piece.append(item)
        filled += size
    yield piece


def root_cause(error: BaseException) -> BaseException:
    """The system's error behind a library's, if there is one. torch.save calls a full disk an "unexpected pos"."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__context__
    return cause or error


def write_progress(folder: Path, progress: dict[str, Any]) -> None:
    (folder / "progress.json").write_text(json.dumps(progress))
    checksums = {name: digest_of(folder / name) for name in SUMMED}
    (folder / "checksums.json").write_text(json.dumps(checksums))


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


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. Every rank must call it, and reads a share."""
    found = None
    try:
        check_sums(folder)
        check_tensors(folder)
    except ValueError as error:
        found = str(error)
    return next(filter(None, gather(found, "checking a checkpoint")), None)


def check_sums(folder: Path) -> None:
    with blame(folder / "progress.json"):
        json.loads((folder / "progress.json").read_bytes())["step"]
    if not (folder / "checksums.json").exists():  # release 0.1 wrote none
        return
    with blame(folder / "checksums.json"):
        saved = json.loads((folder / "checksums.json").read_bytes())
        checksums = {name: saved[name] for name in SUMMED}
    for name, checksum in checksums.items():
        with blame(folder / name):
            if digest_of(folder / name) != checksum:
                raise ValueError("it has changed since it was saved")


def check_tensors(folder: Path) -> None:
    """Each is stored as a zip archive, whose checksums torch.load does not look at."""
    with blame(folder / ".metadata"):
        stored = Reader(folder).read_metadata().storage_data.values()
        places = sorted((place.relative_path, place.offset, place.length) for place in stored)
    for name, offset, length in my_share(places):
        with blame(folder / name), open(folder / name, "rb") as file:
            file.seek(offset)
            content = file.read(length)
            if len(content) < length:
                raise ValueError("it is cut short")
            if zipfile.ZipFile(io.BytesIO(content)).testzip():
                raise ValueError("it has changed since it was saved")


@contextlib.contextmanager
def blame(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{file.name} cannot be read ({error.strerror})") from error
    except Exception as error:  # damaged bytes make pickle and zipfile raise nearly anything
        raise ValueError(f"{file.name} is damaged ({str(error) or type(error).__name__})") from error
