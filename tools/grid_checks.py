"""Before a grid runs: whether its flags and paths are sound and its data unchanged, and the disk that it takes."""

import contextlib
import hashlib
import io
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from cr3.data import dataset
from cr3.data.rows import Reading
from cr3.errors import UserError
from cr3.evaluation import flags
from cr3.evaluation.scoring import Item
from cr3.folders import digest_of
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
    settings = replace(settings_of(trial), begun_with=saved["begun_with"])
    path = dataset.data_file(Path(settings.data or papers_data.FILE))
    with contextlib.redirect_stdout(io.StringIO()):
        now = run_data.read(path, settings).fingerprints if settings.data or path.exists() else {}
    if now.get("data_fingerprint") != saved["data_fingerprint"]:
        raise UserError(
            f"{trial.folder} was trained on what {saved['data']} held, and {path} differs: choose another --out"
        )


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
    from cr3.training import disk, memory

    config = load_config(str(trials[0].model))
    shape = memory.measure(config, 1, 0)
    export = (shape.decoder.parameters + shape.tower.parameters) * getattr(config.dtype, "itemsize", memory.FP32)
    finished = running = 0
    for settings in (settings_of(trial) for trial in trials if trial.training is not None):
        weights = memory.FP32 * memory.trained_parameters(shape, settings)
        finished += export + weights * (1 + disk.validates(settings))
        running = max(running, 3 * weights * (settings.keep + 1))  # with Adam's two moments
    return f"# disk, computed: {disk.amount(finished)} at the end, and up to {disk.amount(running)} more meanwhile"
