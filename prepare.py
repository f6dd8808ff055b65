"""From flags to a run that can start: everything that can be refused is refused here, before any weight is loaded."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

import fsdp
import memory
import mixer
import runlog
import scenes
import tasks
from fsdp import say
from policy import Processor
from settings import Settings
from tasks import Question, Row


class Prepared(NamedTuple):
    settings: Settings  # with no default left open
    processor: Processor
    train_rows: list[Row]
    val_rows: list[Row]
    facts: dict[str, Any]  # for config.json


def prepare(settings: Settings, device: torch.device) -> Prepared:
    try:
        return check_everything(settings, device)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from error


def check_everything(settings: Settings, device: torch.device) -> Prepared:
    fsdp.on_first_rank(lambda: runlog.check_folder(settings))
    if settings.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise ValueError("--tensorboard needs a package: pip install tensorboard")
    processor = Processor(settings.model, settings.max_pixels)

    path = Path(settings.data or "data/triplets.jsonl")
    if not settings.data and not path.exists():
        say("No --data and no data/triplets.jsonl, so this trains on drawn scenes. They are not the paper's data:")
        say("to get that, run `python filter_data.py` (installed: `cr3 filter`).")
        path = fsdp.on_first_rank(lambda: scenes.write_scenes(settings.folder / "scenes"))
    path = path / "triplets.jsonl" if path.is_dir() else path
    rows, digests = fsdp.on_first_rank(lambda: tasks.read_data(path))
    mixer.first_mix(settings.mixing, tasks.task_names(rows))
    if settings.mirror and isinstance(rows[0], Question):
        raise ValueError(f"--mirror needs triplets, and {path} holds questions: leave it out")
    train_rows, val_rows = tasks.split(rows, digests, settings.val_size, settings.seed)
    why = f" (too few rows, or too many shared images, for --val-size {settings.val_size})"
    why *= len(val_rows) < settings.val_size
    say(f"{path}: {len(train_rows)} rows to train on, {len(val_rows)} held out{why}")

    epoch = -(-len(train_rows) // settings.rows_a_step)
    settings = replace(
        for_device(settings, device), data=str(path), steps=settings.steps or epoch, max_pixels=processor.max_pixels
    )
    fingerprint = tasks.fingerprint(rows, digests)
    fsdp.on_first_rank(lambda: runlog.check_folder(settings, fingerprint))

    questions = tasks.all_questions(rows)
    check_lengths(questions, processor, settings.max_new_tokens)
    longest = max(
        questions, key=lambda question: len(question.images) * processor.image_tokens + len(question.text) / 4
    )
    prompt = processor.prompt(longest.content(think=True))
    pixels = int((prompt.ids == processor.config.image_token_id).sum()) * processor.max_pixels // processor.image_tokens
    shape = memory.measure(processor.config, len(prompt), pixels)
    say(memory.check(shape, settings, fsdp.world_size(), device.type, memory.available(device)))
    say(f"{settings.steps} steps on {fsdp.world_size()} x {device.type}, in {settings.dtype}, into {settings.folder}")
    facts = {"data_fingerprint": fingerprint, "device": device.type, "ranks": fsdp.world_size()}
    return Prepared(settings, processor, train_rows, val_rows, facts)


def for_device(settings: Settings, device: torch.device) -> Settings:
    """Fill in the defaults that depend on the device."""
    gpu = device.type == "cuda"
    return replace(
        settings,
        dtype=settings.dtype.replace("auto", "bf16" if fsdp.has_bf16(device) else "fp32"),
        recompute=settings.recompute.replace("auto", "on" if gpu else "off"),
        token_budget=settings.token_budget or (8192 if gpu else 1024),
    )


def check_lengths(questions: Sequence[Question], processor: Processor, max_new_tokens: int) -> None:
    """A prompt is never cut. Only those that could be too long are encoded: text has no more tokens than bytes."""
    room = processor.context - max_new_tokens
    if room < 64:
        raise ValueError(f"--max-new-tokens {max_new_tokens} leaves no room for a prompt in {processor.context} tokens")
    suspects = [
        q for q in questions if len(q.text.encode()) + len(q.images) * (processor.image_tokens + 64) + 256 > room
    ]
    too_long = {q.source: length for q in suspects if (length := len(processor.prompt(q.content(think=True)))) > room}
    if too_long:
        lines = "".join(f"\n  {source}: {length} tokens" for source, length in list(too_long.items())[:100])
        raise ValueError(
            f"{len(too_long)} prompt(s) are over {room} tokens, the model's {processor.context} less --max-new-tokens. "
            f"Shorten them, or lower --max-pixels or --max-new-tokens:{lines}"
        )
