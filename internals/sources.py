"""What --model names: a folder or hub name that transformers loads, or a run's checkpoint, which lies on top of one."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

REMEMBERED = ("max_pixels", "instruction")  # the settings that an export's config holds, as cr3_NAME


@dataclass(frozen=True)
class Source:
    base: str  # has the config, the processor, and every parameter that no checkpoint has
    checkpoints: tuple[Path, ...] = ()  # oldest first: a run may have started from another run's checkpoint
    remembered: dict[str, Any] = field(default_factory=dict)  # what an export of the newest one would add to the config


def resolve(name: str) -> Source:
    checkpoints: list[Path] = []
    remembered: dict[str, Any] = {}
    while is_checkpoint(Path(name)):
        checkpoint = Path(os.path.abspath(name))  # links stay, since checkpoints/ may be one
        if checkpoint in checkpoints:
            raise ValueError(f"{name} was trained from a checkpoint whose place it has taken: move its run back")
        checkpoints.insert(0, checkpoint)
        run = run_of(checkpoint)
        settings = json.loads((run / "config.json").read_text())
        remembered = {f"cr3_{key}": settings[key] for key in REMEMBERED if settings.get(key) is not None} | remembered
        name = starting_model(run, settings["model"])
    return Source(name, tuple(checkpoints), remembered)


def is_checkpoint(folder: Path) -> bool:
    return os.path.exists(folder / "progress.json") and not os.path.exists(folder / "config.json")


def is_run(folder: Path) -> bool:
    try:
        settings: Any = json.loads((folder / "config.json").read_text())
        return "format_version" in settings and "model" in settings
    except (OSError, ValueError, TypeError):
        return False


def run_of(checkpoint: Path) -> Path:
    for run in (checkpoint.parent.parent, checkpoint.resolve().parent.parent):
        if is_run(run):
            return run
    raise ValueError(
        f"{checkpoint} holds only what training changed, and its run's config.json names the rest: "
        "keep them as RUN/config.json and RUN/checkpoints/step-N"
    )


def starting_model(run: Path, name: str) -> str:
    """A relative path was given from where the run was started, which is usually here or above the run folder."""
    for folder in (Path(), *run.parents):
        if (folder / name).is_dir():
            return str(folder / name)
    return name


def refuse_other_parts_of_a_run(name: str) -> None:
    """Of a run folder, only model/ and each checkpoint are models."""
    path = Path(name)
    if is_run(path) or os.path.exists(path / "model/config.json"):
        raise ValueError(f"{name} is a run folder: {what_to_give(path)}")
    if os.path.exists(path / "config.json"):
        return
    if os.path.exists(path / "adapter_config.json"):
        raise ValueError(f"{name} holds only an adapter: give a model that it is merged into, such as its run's model/")
    for run in path.parents[:2]:
        if is_run(run) and path.relative_to(run).parts[0] in ("checkpoints", "model"):
            raise ValueError(f"{name} is no model or checkpoint: {what_to_give(run)}")


def what_to_give(run: Path) -> str:
    if (run / "model/config.json").exists():
        return f"give its trained model, {run / 'model'}"
    checkpoints = sorted(str(folder) for folder in run.glob("checkpoints/step-*") if is_checkpoint(folder))
    if checkpoints:
        return f"give one of the run's checkpoints: {', '.join(checkpoints)}"
    return "the run has saved nothing yet"
