"""Save, resume and export. A folder gets its real name only once it is whole, so a crash leaves the last one good.

DIR/checkpoints/step-N/ holds the trained parameters and Adam's state (torch.distributed.checkpoint) and progress.json.
Frozen parameters come from --model again; so does the KL reference, unless a warm-up has changed it.
"""

import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

import fsdp
from internals import disk, folders, unmarked
from internals.checkpoint_files import DataOnly, Reader, Writer, damage, write_progress  # noqa: F401
from internals.export import export  # noqa: F401
from internals.publishing import flush, publish  # noqa: F401
from internals.run_folder import numbered


def finished(folder: Path) -> list[Path]:
    """The whole checkpoints in this folder, oldest first."""
    return [path for path in numbered(folder, "step-").values() if (path / "progress.json").exists()]


def save(
    folder: Path, state: dict[str, Tensor], progress: dict[str, Any], keep: int, spare: Collection[int] = ()
) -> None:
    """Write folder/step-N, then prune()."""
    target = folder / f"step-{progress['step']}"
    partial = folders.partial_path(folder / "step")

    def finish() -> None:
        write_progress(partial, progress)
        publish(partial, target, "checkpoint")

    fsdp.on_first_rank(lambda: folders.discard(partial))
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it warns when run as one process
            dcp.save(state, storage_writer=Writer(partial))
        fsdp.on_first_rank(finish)
    except (dcp.CheckpointException, OSError) as error:
        folders.discard(partial)
        cause = first_failure(error)
        raise OSError(
            f"could not write {target} ({disk.describe(cause)}). Earlier checkpoints are intact: "
            f"{disk.mend(cause)}, then add --resume"
        ) from None
    fsdp.on_first_rank(lambda: prune(folder, keep, spare))


def prune(folder: Path, keep: int, spare: Collection[int] = ()) -> None:
    """Delete all but the newest `keep` checkpoints and those of the steps to spare. A link is the user's."""
    ours = [path for path in finished(folder) if folders.Folder(path, "checkpoint").own()]
    newest = ours[-keep:]
    for step, path in numbered(folder, "step-").items():  # also those that a kill left half deleted
        if path not in newest and step not in spare and not path.is_symlink():
            folders.Folder(path, "checkpoint").delete()


def load(path: Path, state: dict[str, Tensor]) -> dict[str, Any]:
    """Fill these tensors, on any number of ranks, and return the progress that was saved with them."""
    problem = damage(path)
    if problem:
        raise OSError(f"cannot load {path}: {problem}. {way_back(path)}")
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dcp.load(state, storage_reader=Reader(path))
    except dcp.CheckpointException as error:
        raise OSError(f"cannot load {path}: {disk.describe(first_failure(error))}. {way_back(path)}") from None
    return unmarked.read_object(path / "progress.json")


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
