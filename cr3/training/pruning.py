"""Which of a run's checkpoints stay, and which keep only their weights. No torch."""

from collections.abc import Collection
from pathlib import Path

from cr3.folders import Folder, numbered
from cr3.training import best, run_folder

ADAM = "adam"  # begins the names of a checkpoint's files that only a resume needs


def prune(folder: Path, keep: int, spare: Collection[int] = (), spare_whole: bool = True) -> None:
    """Delete all but the newest `keep` checkpoints and those of the steps to spare. A link is the user's."""
    steps = numbered(folder, "step-")
    newest = [path for path in steps.values() if Folder(path, "checkpoint").own(["progress.json"])][-keep:]
    for step, path in steps.items():  # also those that a kill left half deleted
        if path in newest or path.is_symlink():
            continue
        if step not in spare:
            Folder(path, "checkpoint").delete()
        elif not spare_whole:
            keep_weights_only(path)


def keep_weights_only(path: Path) -> None:
    checkpoint = Folder(path, "checkpoint")
    checkpoint.delete([name for name in checkpoint.listing() if name.startswith(ADAM)])


def retire(run: Path) -> None:
    """Of a finished run that will not be extended, keep the weights of the last checkpoint and of the best."""
    steps = numbered(run / "checkpoints", "step-")
    best_step = best.best_step(best.accuracies_in(run_folder.logged_metrics(run)), steps)
    prune(run / "checkpoints", keep=1, spare=[best_step or 0])
    for path in numbered(run / "checkpoints", "step-").values():
        if not path.is_symlink():
            keep_weights_only(path)
