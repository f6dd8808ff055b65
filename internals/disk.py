"""Whether a run's checkpoints and export will fit on their disks, and what to say when a write fails."""

import errno
import os
import shutil
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Need:
    """The bytes that a folder will hold."""

    folder: Path
    training: int  # at most, while the run trains
    exporting: int  # while it writes the model
    reused: int  # of those, what is there already or will be deleted to make room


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
            raise OSError(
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


def describe(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0]
    return text or type(error).__name__


def mend(error: BaseException) -> str:
    """Only a full disk is cured by freeing space. safetensors gives the system's error only as text."""
    is_full = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
    return "free some disk space" if is_full else "mend that"
