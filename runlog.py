"""The run folder's settings and logs, and what the terminal shows. Only rank 0 writes."""

import contextlib
import fcntl
import importlib.metadata
import json
import math
import os
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from statistics import fmean, mean
from typing import Any

import torch
from tqdm import tqdm

import fsdp
import memory
from rollout import Completion
from settings import Settings, dashed
from tasks import Question

FORMAT_VERSION = 1
LOGS = ("metrics.jsonl", "samples.jsonl")
OURS = ("checkpoints", "model", "tensorboard", "report.html", *LOGS, "config.json")  # all that --overwrite deletes
CURES = {
    "cut_off": "Nearly all completions are cut off before they can answer. Raise --max-new-tokens; "
    "a small model may also need --format-warmup 20.",
    "tied_groups": "Nearly all groups tie, so GRPO has no signal. Add --format-warmup 20 and --mirror, "
    "lower --lr or raise --group-size.",
}


@dataclass(frozen=True)
class Group:
    """A question's G completions, and what became of them."""

    question: Question
    completions: list[Completion]
    texts: list[str]
    scores: list[dict[str, float]]
    advantages: list[float]

    def record(self) -> dict[str, Any]:
        return {
            "id": self.question.id,
            "task": self.question.task,
            "question": self.question.text,
            "images": list(map(str, self.question.images)),
            "answer": self.question.answer,
            "completions": self.texts,
            "rewards": [score["reward"] for score in self.scores],
            "advantages": self.advantages,
        }


def summarise(groups: Sequence[Group], timings: Sequence[dict[str, float]]) -> dict[str, float]:
    """A GRPO step's metrics. The timings are those of the rank that decoded longest."""
    completions = [completion for group in groups for completion in group.completions]
    scores = [score for group in groups for score in group.scores]
    return {
        **{name: mean(score[name] for score in scores) for name in scores[0]},
        "tied_groups": mean(float(not any(group.advantages)) for group in groups),
        "length": mean(len(completion.tokens) for completion in completions),
        "max_length": max(len(completion.tokens) for completion in completions),
        "cut_off": mean(float(completion.cut_off) for completion in completions),
        "entropy": -fmean(logp for completion in completions for logp in completion.logp),  # estimated from the samples
        **max(timings, key=lambda rank: rank.get("decode_s", 0)),
    }


def check_folder(settings: Settings, fingerprint: str | None = None) -> None:
    """Refuse to overwrite a run unasked, or to resume it as a different run. Without a fingerprint: the first only."""
    folder = settings.folder
    if not any((folder / name).exists() for name in OURS):
        return
    if settings.overwrite:
        for path in (settings.model, settings.data):
            if path and any(os.path.realpath(path).startswith(f"{(folder / name).resolve()}") for name in OURS):
                raise ValueError(f"--overwrite would delete {path}, which this run needs: choose another --out")
        return
    if not settings.resume:
        raise ValueError(f"{folder} already holds a run: add --resume or --overwrite, or choose another --out")
    try:
        saved = json.loads((folder / "config.json").read_text())
        version = saved["format_version"]
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(
            f"cannot resume: {folder / 'config.json'} is not a run's ({error}). Choose another --out"
        ) from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{folder} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade")
    if fingerprint is None:
        return
    differences = []
    for setting in fields(Settings):
        was, now = saved.get(setting.name, setting.default), getattr(settings, setting.name)
        longer = setting.name == "steps" and now > was  # a run may be extended
        same_folder = setting.name == "model" and os.path.realpath(now) == os.path.realpath(was)
        if was != now and not (setting.metadata.get("free") or longer or same_folder):
            differences.append(f"{dashed(setting.name)} was {was} and is now {now}")
    if saved["data_fingerprint"] != fingerprint:
        differences = [f"the data in {settings.data} differs from what {saved['data']} held", *differences]
    if differences:
        raise ValueError(f"cannot resume {folder}: {'; '.join(differences)}. Undo that, or choose another --out")


class RunLog:
    def __init__(
        self, settings: Settings, facts: dict[str, Any], step: int, sizes: dict[str, int], device: torch.device
    ) -> None:
        """Open the logs as they were after `step`, when their sizes were `sizes`."""
        self.active, self.folder, self.device, self.board = fsdp.rank() == 0, settings.folder, device, None
        self.recent: deque[dict[str, Any]] = deque(maxlen=5)
        self.warned: set[str] = set()
        if not self.active:
            return
        if settings.overwrite:
            for path in (self.folder / name for name in OURS):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "pillow")}
        config = {"format_version": FORMAT_VERSION, **asdict(settings), **facts, "versions": versions}
        (self.folder / "config.partial").write_text(json.dumps(config, indent=2) + "\n")
        (self.folder / "config.partial").replace(self.folder / "config.json")
        for name in LOGS:
            with open(self.folder / name, "ab") as file:  # drops what was logged after the checkpoint
                file.truncate(min(file.tell(), sizes.get(name, 0)))
        if settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(self.folder / "tensorboard"), purge_step=step + 1)
        self.bar = tqdm(
            total=settings.format_warmup + (settings.steps or 0), initial=step, unit="step", dynamic_ncols=True
        )

    def append(self, name: str, record: dict[str, Any]) -> None:
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        with open(self.folder / name, "a") as file:
            file.write(json.dumps(finite) + "\n")
        if self.board and name == "metrics.jsonl":
            for key, value in record.items():
                for part, number in value.items() if isinstance(value, dict) else [("", value)]:
                    if isinstance(number, int | float) and key != "step":
                        self.board.add_scalar(f"{key}/{part}".rstrip("/"), number, record["step"])

    def step(self, metrics: dict[str, Any], groups: Sequence[Group]) -> None:
        metrics = metrics | {"peak_gb": max(fsdp.gather(memory.peak(self.device))) / 1e9}
        if not self.active:
            return
        self.append("metrics.jsonl", metrics)
        for group in sorted(groups, key=lambda group: not any(group.advantages))[:2]:  # rather those that taught
            self.append("samples.jsonl", {"step": metrics["step"], **group.record()})
        shown = ("reward", "accuracy", "tied_groups") if "reward" in metrics else ("loss",)
        self.bar.set_description(metrics["phase"], refresh=False)
        self.bar.set_postfix({key: f"{metrics[key]:.2f}" for key in shown}, refresh=False)
        self.bar.update()
        if metrics["skipped"]:
            tqdm.write(f"warning: step {metrics['step']} had a non-finite gradient, and changed nothing")
        if "reward" in metrics:
            self.recent.append(metrics)
            for key, cure in CURES.items():  # groups that tie because every answer is right need no cure
                stuck = mean(m[key] for m in self.recent) >= 0.9 and mean(m["accuracy"] for m in self.recent) < 0.75
                if stuck and key not in self.warned:
                    self.warned.add(key)
                    tqdm.write(f"warning: {cure}")

    def validation(self, record: dict[str, Any]) -> None:
        if self.active:
            self.append("metrics.jsonl", record)
            scores = ", ".join(f"{task} {accuracy:.1%}" for task, accuracy in record["val"].items())
            tqdm.write(f"validation after step {record['step']}: {scores}")

    def sizes(self) -> dict[str, int]:
        """Flush the logs to the disk, and say how long they are."""
        sizes = {}
        for name in LOGS if self.active else ():
            with open(self.folder / name, "ab") as file:
                os.fsync(file.fileno())
                sizes[name] = file.tell()
        return sizes

    def close(self, table: bool) -> None:
        """End the progress bar, and print the first validation beside the last."""
        if not self.active:
            return
        self.bar.close()
        if self.board:
            self.board.close()
        with open(self.folder / "metrics.jsonl") as file:
            checks = [record for record in map(json.loads, file) if "val" in record]
        if table and checks:
            ends = checks[0], checks[-1]
            rows = {task: [end["val"][task] for end in ends] for task in ends[0]["val"]}
            rows["average"] = [mean(end["val"].values()) for end in ends]
            if "val_format" in ends[0]:
                rows["format reward"] = [end["val_format"] for end in ends]
            width = max(map(len, [*rows, "held-out accuracy"]))
            print(f"\n{'held-out accuracy':{width}}  before   after")
            for name, (before, after) in rows.items():
                print(f"{name:{width}}  {before:6.1%}  {after:6.1%}")


@contextlib.contextmanager
def lock_folder(folder: Path, active: bool) -> Iterator[None]:
    """Keep a second trainer out of the run folder."""
    with contextlib.ExitStack() as stack:
        if active:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                fcntl.flock(stack.enter_context(open(folder / ".lock", "w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OSError(f"another run is writing to {folder}: stop it, or choose another --out") from None
            except OSError:
                pass  # some network file systems have no locks
        yield
