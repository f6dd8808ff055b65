"""Whether a run's checkpoints and export will fit on their disks, and what to say when a write fails."""

import contextlib
import errno
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from cr3 import folders
from cr3.errors import UserError
from cr3.folders import Folder
from cr3.fsdp import world_size
from cr3.training import run_folder
from cr3.training.learner import Learner
from cr3.training.settings import Settings

HEADER_BYTES = 2000  # of each shard of a tensor in a checkpoint, with its entry in the index


@dataclass(frozen=True)
class Need:
    """The bytes that a folder will hold."""

    folder: Path
    training: int  # at most, while the run trains
    exporting: int  # while it writes the model
    reused: int  # of those, what is there already or will be deleted to make room


def check_run(settings: Settings, learner: Learner, steps_done: int, more_saves: int = 0) -> None:
    headers = HEADER_BYTES * world_size()
    sizes = {name: headers + tensor.numel() * tensor.element_size() for name, tensor in learner.state().items()}
    weights = sum(size for name, size in sizes.items() if "/" not in name)
    model = learner.policy.model
    dtypes = model.stored_dtypes  # an adapter has none
    exported = sum(each.numel() * dtypes.get(name, each.dtype).itemsize for name, each in model.named_parameters())
    saves = saves_to_come(settings, steps_done) + more_saves
    check([checkpoints_need(settings, sum(sizes.values()), weights, saves), export_need(settings, exported)])


def has_room_for_more(settings: Settings, learner: Learner, steps_done: int) -> bool:
    """Whether a running run can save once more than it had planned."""
    with contextlib.suppress(UserError):
        check_run(replace(settings, overwrite=False), learner, steps_done, more_saves=1)
        return True
    return settings.skip_disk_check


def checkpoints_need(settings: Settings, size: int, weights: int, saves: int) -> Need:
    """An old checkpoint is deleted only once the new one is whole. The best may stay, as its `weights` or whole."""
    folder = settings.folder / "checkpoints"
    present = [part for part in run_folder.checkpoints_of(settings.folder) if part.own() and not part.path.is_symlink()]
    if not saves:
        return Need(folder, training=0, exporting=0, reused=0)
    count = saves if settings.overwrite else saves + len(present)
    best = (size if settings.keep_best else weights) * validates(settings)
    first_save = 1 if settings.overwrite else 1 + len(present)  # there may be more than are to be kept
    training = max(first_save * size, min(count, settings.keep + 1) * size + best * (count > settings.keep + 1))
    exporting = min(count, settings.keep) * size + best * (count > settings.keep)
    reused = sum(map(bytes_of, present)) + left_by_a_kill(folder / "step")
    return Need(folder, training, exporting, reused)


def saves_to_come(settings: Settings, steps_done: int) -> int:
    """At most: any validation may be the best so far."""
    count = 0
    for step in range(steps_done + 1, settings.last_step + 1):
        may_be_best = validates(settings) and (step - settings.format_warmup) % settings.eval_every == 0
        count += may_be_best or step % settings.save_every == 0 or step == settings.last_step
    return count


def validates(settings: Settings) -> bool:
    return bool(settings.val_size or settings.val_data)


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
