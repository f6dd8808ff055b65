"""Before a grid runs: whether its flags and paths are sound and its data unchanged, and the disk that it takes."""

import contextlib
import hashlib
import io
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from cr3.data import dataset
from cr3.data.rows import Reading
from cr3.errors import UserError
from cr3.evaluation import flags
from cr3.evaluation.scoring import Item
from cr3.outputs import digest_of
from cr3.stored.runs import is_run, read_config
from cr3.training.settings import Settings, parse
from grid import Trial


def settings_of(trial: Trial) -> Settings:
    return parse(list(map(str, trial.training_command[1:])))


def digest(items: Sequence[Item]) -> str:
    """Of all that a benchmark shows and accepts."""
    content = [(item.question.text, item.question.answers, [*map(digest_of, item.question.images)]) for item in items]
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def check_data(trial: Trial) -> None:
    """A run that has begun is reused, so its data must be what it would be given today."""
    if trial.training is None or not is_run(trial.folder):
        return
    from cr3.training import papers_data, run_data

    saved = read_config(trial.folder)
    settings = settings_of(trial)
    path = dataset.data_file(Path(settings.data or papers_data.FILE))
    has_reward = bool(settings.own_reward)
    with contextlib.redirect_stdout(io.StringIO()):
        data = run_data.read(
            path, settings.val_data, settings.val_size, has_reward, settings.method == "sft", saved, {}
        )
    for key, now in {"data": path, "val": settings.val_data}.items():
        if data.fingerprints.get(f"{key}_fingerprint") != saved.get(f"{key}_fingerprint"):
            raise UserError(f"{now} differs from what {trial.folder} was trained with: choose another --out")


def check_commands(trials: Sequence[Trial]) -> None:
    """Parse each, and read the rows of each data file once."""
    files = set()
    for trial in trials:
        for script, *arguments in trial.commands():
            if script == "evaluate.py":
                flags.parse(list(map(str, arguments)))
                continue
            settings = settings_of(trial)
            has_reward = bool(settings.own_reward)
            files |= {(name, has_reward) for name in (settings.data, settings.val_data) if name}
    for name, has_reward in files:
        dataset.read_data(dataset.data_file(Path(name)), Reading(not has_reward, has_reward))


def disk_line(trials: Sequence[Trial]) -> str:
    """A finished run keeps its export, and the weights of its last and its best checkpoint."""
    from cr3.model.loading import load_config
    from cr3.training.resources import FP32, WITH_ADAM, amount, measure

    config = load_config(str(trials[0].model))
    finished = running = 0
    for settings in (settings_of(trial) for trial in trials if trial.training is not None):
        sizes = measure(config, settings.lora_rank, settings.lora_layers, settings.freeze_vision)
        finished += sizes.export_bytes + FP32 * sizes.trained * (1 + settings.validates)
        running = max(running, WITH_ADAM * sizes.trained * (settings.keep + 1))
    return f"# disk, computed: {amount(finished)} at the end, and up to {amount(running)} more meanwhile"
