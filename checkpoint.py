"""Save, resume and export. A folder gets its real name only once it is whole, so a crash leaves the last one good.

DIR/checkpoints/step-N/ holds the trained parameters and Adam's state (torch.distributed.checkpoint) and progress.json.
Frozen parameters come from --model again; so does the KL reference, unless a warm-up has changed it.
"""

import json
import pickle
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

import fsdp
from internals.export import export  # noqa: F401
from internals.publishing import flush, publish  # noqa: F401


def finished(folder: Path) -> list[Path]:
    """The whole checkpoints in this folder, oldest first."""
    found = []
    for path in folder.glob("step-*"):
        number = path.name.removeprefix("step-")
        if number.isdigit() and (path / "progress.json").exists():
            found.append((int(number), path))
    return [path for _, path in sorted(found)]


def save(folder: Path, state: dict[str, Tensor], progress: dict[str, Any], keep: int) -> None:
    partial = folder / "partial"

    def finish() -> None:
        (partial / "progress.json").write_text(json.dumps(progress))
        publish(partial, folder / f"step-{progress['step']}")
        for old in finished(folder)[:-keep]:
            shutil.rmtree(old.rename(partial))  # renamed first: a half-deleted checkpoint must not look whole

    fsdp.on_first_rank(lambda: shutil.rmtree(partial, ignore_errors=True))
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it warns when run as one process
            dcp.save(state, checkpoint_id=partial)
    except dcp.CheckpointException as error:
        shutil.rmtree(partial, ignore_errors=True)
        cause = first_failure(error)
        raise OSError(
            f"could not write {partial} ({cause.__context__ or cause}). Earlier checkpoints are intact: "
            "free some disk space, then add --resume"
        ) from None
    fsdp.on_first_rank(finish)


def first_failure(error: dcp.CheckpointException) -> BaseException:
    failure, _ = next(iter(error.failures.values()))
    return failure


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


def load(path: Path, state: dict[str, Tensor]) -> dict[str, Any]:
    """Fill these tensors, on any number of ranks, and return the progress that was saved with them."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            Reader(path).read_metadata()  # dcp.load would bury this error under another
            dcp.load(state, storage_reader=Reader(path))
        return json.loads((path / "progress.json").read_text())
    except (dcp.CheckpointException, OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
        cause = first_failure(error) if isinstance(error, dcp.CheckpointException) else error
        raise OSError(f"cannot load {path}: {cause}. Move it away to resume from the one before") from None
