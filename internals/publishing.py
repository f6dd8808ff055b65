"""A folder gets its real name only once it is whole and on the disk."""

import os
import shutil
from pathlib import Path


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def publish(partial: Path, target: Path) -> None:
    """Flush a written folder to the disk, then give it its name. Whatever had that name goes last."""
    for path in [*partial.iterdir(), partial]:
        flush(path)
    replaced = target.with_name(target.name + ".old")
    shutil.rmtree(replaced, ignore_errors=True)
    if target.exists():
        target.rename(replaced)
    partial.rename(target)
    flush(target.parent)
    shutil.rmtree(replaced, ignore_errors=True)
