"""A run folder as the report sees it. Whatever the page relies on is checked here, line by line."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cr3.data.records import Record, line_entries, read_json, read_text
from cr3.errors import UserError

LARGEST = 1e100  # a figure past this, NaN included, cannot be averaged and drawn


@dataclass(frozen=True)
class Run:
    name: str
    config: Record
    steps: list[Record]  # the training steps of metrics.jsonl
    checks: list[Record]  # its validations
    groups: list[Record]  # samples.jsonl


def read_run(folder: Path, name: str) -> Run:
    config_file = folder / "config.json"
    metrics_file = folder / "metrics.jsonl"
    if not config_file.exists() or not metrics_file.exists():
        raise UserError(
            f"{folder} has no config.json and metrics.jsonl: give the --out folder of train.py or evaluate.py"
        )
    metrics = read_checked(metrics_file, fault_in_metrics)
    return Run(
        name=name,
        config=read_checked_config(config_file),
        steps=[record for record in metrics if "phase" in record],
        checks=[record for record in metrics if is_validation(record)],
        groups=read_checked(folder / "samples.jsonl", fault_in_group),
    )


def read_checked_config(file: Path) -> Record:
    config = read_json(file)
    for name in ("steps", "format_warmup"):
        if not is_figure(config.get(name) or 0):
            raise UserError(f'{file}: "{name}" is not a number. Mend it')
    return config


def read_checked(file: Path, fault_in: Callable[[Record], str | None]) -> list[Record]:
    """A missing file has no records, and a last line that is still being written is passed over."""
    text = read_text(file) if file.exists() else ""
    entries = list(line_entries(file, text))
    if text.rpartition("\n")[2].startswith("{") and isinstance(entries[-1][1], UserError):
        entries.pop()
    for source, record in entries:
        fault = record if isinstance(record, UserError) else "not a JSON object"
        if isinstance(record, dict):
            fault = fault_in(record) or ""
        if fault:
            raise UserError(f"{source}: {fault}. Mend or remove that line")
    return [record for _, record in entries]


def is_validation(record: Record) -> bool:
    return "val" in record and "phase" not in record  # a reward may have a term called "val"


def is_figure(value: Any) -> bool:
    """Whether it can be drawn. A log has null where a figure was not finite."""
    return isinstance(value, int | float) and abs(value) < LARGEST


def fault_in_metrics(record: Record) -> str | None:
    if not is_figure(record.get("step")):
        return '"step" is missing or not a number'
    if is_validation(record):
        for key in ("val", "mix", "val_terms"):
            if not isinstance(record.get(key, {}), dict):
                return f'"{key}" is not an object with a figure for each task'
    return None


def fault_in_group(group: Record) -> str | None:
    for key in ("step", "task", "question", "answer"):
        if key not in group:
            return f'"{key}" is missing'
    for key in ("completions", "rewards", "advantages"):
        if not isinstance(group.get(key), list):
            return f'"{key}" is missing or not a list'
        if len(group[key]) != len(group["completions"]):
            return f'"{key}" does not have one entry for each completion'
    if not all(isinstance(value, int | float) for value in group["rewards"] + group["advantages"]):
        return "a reward or an advantage is not a number"
    if not isinstance(group.get("images", []), list):
        return '"images" is not a list'
    return None
