"""Whether a run may start in a folder, and what it writes there first."""

import contextlib
import fcntl
import importlib.metadata
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from settings import Settings, dashed

FORMAT_VERSION = 1
LOGS = ("metrics.jsonl", "samples.jsonl")
OURS = ("checkpoints", "model", "adapter", "tensorboard", "report.html", *LOGS, "config.json")  # --overwrite deletes


def check_folder(settings: Settings, fingerprint: str | None = None) -> None:
    """Refuse to overwrite a run unasked, or to resume it as a different run. Without a fingerprint: the first only."""
    folder = settings.folder
    if not any((folder / name).exists() for name in OURS):
        return
    if settings.overwrite:
        refuse_to_delete(settings.model, folder)
        refuse_to_delete(settings.data, folder)
        return
    if not settings.resume:
        raise ValueError(f"{folder} already holds a run: add --resume or --overwrite, or choose another --out")
    saved = read_config(folder)
    if fingerprint is None:
        return
    differences = changed_settings(saved, settings)
    if saved["data_fingerprint"] != fingerprint:
        differences.insert(0, f"the data in {settings.data} differs from what {saved['data']} held")
    if differences:
        raise ValueError(f"cannot resume {folder}: {'; '.join(differences)}. Undo that, or choose another --out")


def refuse_to_delete(needed: str | None, folder: Path) -> None:
    for name in OURS:
        if needed and os.path.realpath(needed).startswith(os.path.realpath(folder / name)):
            raise ValueError(f"--overwrite would delete {needed}, which this run needs: choose another --out")


def read_config(folder: Path) -> dict[str, Any]:
    file = folder / "config.json"
    try:
        saved = json.loads(file.read_text())
        version = saved["format_version"]
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"cannot resume: {file} is not a run's ({error}). Choose another --out") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{folder} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade")
    return saved


def changed_settings(saved: dict[str, Any], settings: Settings) -> list[str]:
    """Those that would make the resumed run another run."""
    differences = []
    for setting in fields(Settings):
        was = saved.get(setting.name, setting.default)
        now = getattr(settings, setting.name)
        if was == now or setting.metadata.get("free"):
            continue
        if setting.name == "steps" and now > was:  # a run may be extended
            continue
        if setting.name == "model" and os.path.realpath(now) == os.path.realpath(was):
            continue
        differences.append(f"{dashed(setting.name)} was {was} and is now {now}")
    return differences


def start(settings: Settings, facts: dict[str, Any], log_sizes: dict[str, int]) -> None:
    """Write config.json, and cut the logs back to these sizes."""
    folder = settings.folder
    if settings.overwrite:
        for name in OURS:
            if (folder / name).is_dir():
                shutil.rmtree(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "pillow")}
    config = {"format_version": FORMAT_VERSION, **asdict(settings), **facts, "versions": versions}
    partial = folder / "config.partial"
    partial.write_text(json.dumps(config, indent=2) + "\n")
    partial.replace(folder / "config.json")
    for name in LOGS:
        with open(folder / name, "ab") as file:  # drops what was logged after the checkpoint
            file.truncate(min(file.tell(), log_sizes.get(name, 0)))


@contextlib.contextmanager
def lock_folder(folder: Path, active: bool) -> Iterator[None]:
    """Keep a second trainer out of the run folder."""
    if not active:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another run is writing to {folder}: stop it, or choose another --out") from None
        except OSError:
            pass  # some network file systems have no locks
        yield
