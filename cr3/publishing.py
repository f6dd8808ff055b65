"""A folder that is written whole, such as a model: it gets its real name only once it is complete and on the disk.

    with publishing.writing(run / "model") as partial:
        model.save_pretrained(partial)

It replaces what was published under that name before. Files that the user has put there stay (folders.py).
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from cr3.folders import SIGNS_OF_A_WHOLE, Folder, files_in, flush, partial_for, same_bytes

EXPORT = "export"  # the marker of every folder that is published, but for checkpoints


@contextlib.contextmanager
def writing(target: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, and publishes it. After an error, nothing of it is left."""
    with partial_for(target) as partial:
        partial.mkdir(parents=True)
        yield partial
        publish(partial, target)


def publish(partial: Path, target: Path, command: str = EXPORT) -> None:
    """Give a written folder its name. Raises, and changes nothing, if a user's file is in the way."""
    written = Folder(partial, command)
    written.marker.unlink(missing_ok=True)  # a copy of an earlier export brings one along
    files = files_in(partial)
    if os.path.lexists(target):
        replace_files(Folder(target, command), files)
        shutil.rmtree(partial)
        flush(target)
        return
    written.update(files={name: [written.digest(file)] for name, file in files.items()})
    for file in files.values():
        written.finish(file)
    flush(partial)
    partial.rename(target)
    flush(target.parent)


def replace_files(folder: Folder, files: dict[str, Path]) -> None:
    """One by one, so that the user's files never move. The folder does not look whole until it is."""
    folder.check(name for name, file in files.items() if not same_bytes(file, folder.path / name))
    outdated = folder.listing().keys() - files.keys()
    folder.delete([*SIGNS_OF_A_WHOLE, *outdated])
    folder.move_in(files)
