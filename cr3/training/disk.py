"""Whether a run's checkpoints and export will fit on their disks, and what to say when a write fails."""

import errno
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from cr3 import folders
from cr3.errors import UserError
from cr3.folders import Folder
from cr3.fsdp import world_size
from cr3.training import run_folder
from cr3.training.learner import Learner
from cr3.training.settings import Settings

FP32 = 4  # bytes a number
HEADER_BYTES = 2000  # of each shard of a tensor in a checkpoint, with its entry in the index


@dataclass(frozen=True)
class Need:
    """The bytes that a folder will hold."""

    folder: Path
    training: int  # at most, while the run trains
    exporting: int  # while it writes the model
    reused: int  # of those, what is there already or will be deleted to make room


def check_run(settings: Settings, learner: Learner, steps_done: int) -> None:
    headers = HEADER_BYTES * world_size()
    checkpoint_bytes = sum(headers + tensor.numel() * tensor.element_size() for tensor in learner.state().values())
    export_bytes = FP32 * sum(parameter.numel() for parameter in learner.policy.model.parameters())  # with adapters
    check([checkpoints_need(settings, checkpoint_bytes, steps_done), export_need(settings, export_bytes)])


def checkpoints_need(settings: Settings, size: int, steps_done: int) -> Need:
    """An old checkpoint is deleted only once the new one is whole."""
    folder = settings.folder / "checkpoints"
    present = [part for part in run_folder.checkpoints_of(settings.folder) if part.own() and not part.path.is_symlink()]
    saves = saves_to_come(settings, steps_done)
    if not saves:
        return Need(folder, training=0, exporting=0, reused=0)
    count = saves if settings.overwrite else saves + len(present)
    kept = settings.keep + settings.keep_best
    first_save = 1 if settings.overwrite else 1 + len(present)  # there may be more than are to be kept
    most = max(first_save, min(count, kept + 1))
    reused = sum(map(bytes_of, present)) + left_by_a_kill(folder / "step")
    return Need(folder, training=most * size, exporting=min(count, kept) * size, reused=reused)


def saves_to_come(settings: Settings, steps_done: int) -> int:
    """At most: with --keep-best, any validation may be the best so far."""
    count = 0
    for step in range(steps_done + 1, settings.last_step + 1):
        may_be_best = settings.keep_best and (step - settings.format_warmup) % settings.eval_every == 0
        count += may_be_best or step % settings.save_every == 0 or step == settings.last_step
    return count


def export_need(settings: Settings, size: int) -> Need:
    """An earlier export stays until the new one is whole, unless --overwrite deletes it first."""
    folder = settings.folder / "model"
    left = left_by_a_kill(folder)
    if settings.overwrite:
        deleted = sum(map(bytes_of, run_folder.exports_of(settings.folder)))
        return Need(folder, training=0, exporting=size, reused=left + deleted)
    return Need(folder, training=left, exporting=size, reused=left)


def bytes_of(part: Folder) -> int:
    files = [part.path / name for name in part.listing()]
    return sum(file.stat().st_size for file in files if file.is_file())


def left_by_a_kill(target: Path) -> int:
    files = folders.files_in(folders.partial_path(target))
    return sum(file.stat().st_size for file in files.values())


def check(needs: list[Need]) -> None:
    """Folders on one disk share its free space."""
    by_disk: dict[int, list[Need]] = {}
    for need in needs:
        by_disk.setdefault(nearest(need.folder).stat().st_dev, []).append(need)
    for sharing in by_disk.values():
        peak = max(sum(need.training for need in sharing), sum(need.exporting for need in sharing))
        wanted = peak - sum(need.reused for need in sharing)
        place = nearest(sharing[0].folder)
        free = shutil.disk_usage(place).free
        if wanted > free:
            names = " and ".join(f"{need.folder.name}/" for need in sharing)
            raise UserError(
                f"this run needs {amount(wanted)} of disk space for {names}, and {place} has {amount(free)} free. "
                "Free some, lower --keep, make checkpoints/ a link to another disk, or add --skip-disk-check"
            )


def nearest(folder: Path) -> Path:
    """Where the folder really is, or else the folder that it will be made in."""
    real = folder.resolve()
    return next(path for path in (real, *real.parents) if path.exists())


def amount(size: int) -> str:
    """
    >>> amount(135_000_000_000), amount(2_500_000)
    ('135.0 GB', '2.5 MB')
    """
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def mend(error: BaseException) -> str:
    """Only a full disk is cured by freeing space. safetensors gives the system's error only as text."""
    is_full = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
    return "free some disk space" if is_full else "mend that"
