"""Running a grid of experiments, for experiments.py and photos.py. Finished work is skipped, and the rest resumes."""

import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from cr3 import SCRIPTS
from cr3.data.records import changed
from cr3.errors import UserError
from cr3.report.comparison import results_of
from cr3.stored.runs import checkpoints_of, is_run
from cr3.training import run_folder

Command = list[str | Path]  # a script of this project, and its arguments


@dataclass(frozen=True)
class Evaluation:
    folder: str  # in its trial's
    benchmarks: Mapping[str, str | Path]
    flags: Sequence[str | Path] = ()


@dataclass(frozen=True)
class Trial:
    """One model, trained and evaluated."""

    folder: Path
    model: str | Path  # that it starts from
    training: Sequence[str | Path] | None  # train.py's flags; None leaves the model as it is
    evaluations: Sequence[Evaluation]

    @property
    def training_command(self) -> Command:
        return ["train.py", "--model", self.model, "--out", self.folder, "--resume", *(self.training or ())]

    def commands(self) -> Iterator[Command]:
        """What is left to run."""
        model = self.model if self.training is None else self.folder / "model"
        if self.training is not None and not (self.folder / "model/config.json").exists():
            yield self.training_command
        for evaluation in self.evaluations:
            out = self.folder / evaluation.folder
            left = [f"{name}={path}" for name, path in evaluation.benchmarks.items() if name not in results_of(out)]
            if left:
                named = [word for entry in left for word in ("--benchmark", entry)]
                yield ["evaluate.py", "--model", model, "--out", out, *named, *evaluation.flags]


def run_trial(trial: Trial, ranks: int = 1) -> None:
    for command in trial.commands():
        run(command, ranks)
        if command[0] == "train.py" and is_run(trial.folder):
            retire(trial.folder)


def retire(folder: Path) -> None:
    """Of a finished run that will not be extended, keep the weights of the last checkpoint and of the best."""
    best = run_folder.best_step(run_folder.accuracies_in(folder), checkpoints_of(folder))
    run_folder.prune(folder, 1, best, keep_best=False)
    for path in checkpoints_of(folder).values():
        run_folder.drop_adam(path)


def run(command: Command, ranks: int = 1) -> None:
    words = spelt_out(command, ranks)
    print(shlex.join(words), flush=True)
    if subprocess.run(words).returncode != 0:
        raise UserError(f"{command[0]} failed. Mend the cause, then run the same command to continue")


def spelt_out(command: Command, ranks: int) -> list[str]:
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)] if ranks > 1 else []
    return [sys.executable, *launch, str(SCRIPTS / command[0]), *map(str, command[1:])]


def check_recipe(out: Path, was: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Finished work is reused, so it must come from the same settings and files. New entries may be added."""
    has_work = any(out.glob("*/model")) or any(out.glob("*/eval/results.json"))
    differing = [name for name in changed(was, now) if name in was]
    if differing and has_work:
        raise UserError(f"{out} holds runs that differ in their {' and '.join(differing)}: choose another --out")
