"""A run's config.json and its validations, as any release wrote them, and where its checkpoints are."""

import math
from pathlib import Path
from typing import Any

from cr3.data.records import read_object
from cr3.errors import UserError
from cr3.outputs import numbered

FORMAT_VERSION = 1
ADAM = "adam"  # begins the names of a checkpoint's files that only a resume needs


def is_run(folder: Path) -> bool:
    return read_object(folder / "config.json").keys() >= {"format_version", "data_fingerprint"}


def checkpoints_of(run: Path) -> dict[int, Path]:
    """The whole ones, by their steps, oldest first."""
    folders = numbered(run / "checkpoints", "step-")
    return {step: folder for step, folder in folders.items() if (folder / "progress.json").exists()}


def read_config(folder: Path) -> dict[str, Any]:
    saved = read_object(folder / "config.json")
    version = saved["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade")
    return upgraded(saved)


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    """With what earlier releases did not record."""
    release = config.get("begun_with", "0.1")
    unrecorded = {
        "release": release,
        "rows_from": "0.1" if config.get("seeded_split", release == "0.1") else "0.2",  # whose reading and split
        "dithered": release != "0.1" and config.get("dtype") == "bf16" and not config.get("lora_rank"),
        "think": config.get("method") != "sft",
        "thought": "as the template",
        "keep_best": False,
        "model_digests": None,
    }
    return unrecorded | {name: config[name] for name in config if name not in ("compile", "begun_with", "seeded_split")}


def overall_accuracy(validation: dict[str, Any]) -> float:
    """Over all held-out questions, from a validation's line of metrics.jsonl.

    >>> overall_accuracy({"val": {"large": 1.0, "small": 0.0}, "val_count": {"large": 9, "small": 1}})
    0.9
    """
    counts = validation["val_count"]
    right = math.fsum(validation["val"][task] * count for task, count in counts.items())
    return round(right / sum(counts.values()), 12)  # so that equals tie


def unrecorded_in_export(folder: Path, entries: dict[str, Any]) -> dict[str, Any]:
    """What the config of an export of release 0.1 does not say. Away from its run, it is taken for GRPO's."""
    if "cr3_max_pixels" not in entries or "cr3_think" in entries:
        return {}
    run = folder.absolute().parent
    think = read_config(run)["think"] if is_run(run) else True
    source_pixels = 12_845_056  # Qwen's bound, and above the others' most tiles
    return {"cr3_think": think, "cr3_thought": "as the template", "cr3_source_pixels": source_pixels}
