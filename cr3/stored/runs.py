"""A run's config.json, as any release wrote it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cr3.data.records import read_object
from cr3.errors import UserError

FORMAT_VERSION = 1
# What some releases did not write
UNRECORDED = {"begun_with": "0.1", "model_digests": None, "keep_best": False, "thought": "as the template"}
DROPPED = ("compile",)


def is_run(folder: Path) -> bool:
    return read_object(folder / "config.json").keys() >= {"format_version", "data_fingerprint"}


def read_config(folder: Path) -> dict[str, Any]:
    saved = read_object(folder / "config.json")
    version = saved["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade")
    return upgraded(saved)


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    config = {"think": config.get("method") != "sft"} | config
    return {name: value for name, value in (UNRECORDED | config).items() if name not in DROPPED}


def is_dithered(config: Mapping[str, Any]) -> bool:
    """Whether the run's weights have rounding.py's noise in them, so that the nearest bf16 is what it computed with."""
    return config.get("dtype") == "bf16" and config["begun_with"] != "0.1" and not config.get("lora_rank")


def unrecorded_in_export(folder: Path, entries: dict[str, Any]) -> dict[str, Any]:
    """What the config of an export of release 0.1 does not say. Away from its run, it is taken for GRPO's."""
    if "cr3_max_pixels" not in entries or "cr3_think" in entries:
        return {}
    run = folder.absolute().parent
    think = read_config(run)["think"] if is_run(run) else True
    source_pixels = 12_845_056  # Qwen's bound, and above the others' most tiles
    return {"cr3_think": think, "cr3_thought": "as the template", "cr3_source_pixels": source_pixels}
