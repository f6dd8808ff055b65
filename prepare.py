"""From flags to a run that can start: everything that can be refused is refused here, before the model is loaded."""

import importlib.util
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

import fsdp
import memory
import mixer
import scenes
import tasks
from fsdp import say
from internals import data, dealing, run_folder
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
    fsdp.on_first_rank(lambda: run_folder.check_folder(settings))
    if settings.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise ValueError("--tensorboard needs a package: pip install tensorboard")
    processor = Processor(settings.model, settings.max_pixels)

    path = data_file(settings)
    rows, digests = fsdp.on_first_rank(lambda: data.read_data(path))
    mixer.first_mix(settings.mixing, tasks.task_names(rows))  # refuses an unknown task
    if settings.mirror and isinstance(rows[0], Question):
        raise ValueError(f"--mirror needs triplets, and {path} holds questions: leave it out")
    train_rows, val_rows = dealing.split(rows, digests, settings.val_size, settings.seed)
    line = f"{path}: {len(train_rows)} rows to train on, {len(val_rows)} held out"
    if len(val_rows) < settings.val_size:
        line += f" (too few rows, or too many shared images, for --val-size {settings.val_size})"
    say(line)

    one_pass = math.ceil(len(train_rows) / settings.rows_a_step)
    settings = replace(settings, data=str(path), steps=settings.steps or one_pass, max_pixels=processor.max_pixels)
    settings = for_device(settings, device)
    fingerprint = data.fingerprint(rows, digests)
    fsdp.on_first_rank(lambda: run_folder.check_folder(settings, fingerprint))

    questions = tasks.all_questions(rows)
    check_lengths(questions, processor, settings.max_new_tokens)
    check_memory(questions, processor, settings, device)
    say(f"{settings.steps} steps on {fsdp.world_size()} x {device.type}, in {settings.dtype}, into {settings.folder}")
    facts = {"data_fingerprint": fingerprint, "device": device.type, "ranks": fsdp.world_size()}
    return Prepared(settings, processor, train_rows, val_rows, facts)


def data_file(settings: Settings) -> Path:
    path = Path(settings.data or "data/triplets.jsonl")
    if not settings.data and not path.exists():
        say("No --data and no data/triplets.jsonl, so this trains on drawn scenes. They are not the paper's data:")
        say("to get that, run `python filter_data.py` (installed: `cr3 filter`).")
        return fsdp.on_first_rank(lambda: scenes.write_scenes(settings.folder / "scenes"))
    return path / "triplets.jsonl" if path.is_dir() else path


def for_device(settings: Settings, device: torch.device) -> Settings:
    """Fill in the defaults that depend on the device."""
    gpu = device.type == "cuda"
    if settings.dtype == "auto":
        settings = replace(settings, dtype="bf16" if fsdp.has_bf16(device) else "fp32")
    if settings.recompute == "auto":
        settings = replace(settings, recompute="on" if gpu else "off")
    if settings.token_budget is None:
        settings = replace(settings, token_budget=8192 if gpu else 1024)
    return settings


def check_lengths(questions: Sequence[Question], processor: Processor, max_new_tokens: int) -> None:
    """A prompt is never cut. Only those that could be too long are encoded."""
    room = processor.context - max_new_tokens
    if room < 64:
        raise ValueError(f"--max-new-tokens {max_new_tokens} leaves no room for a prompt in {processor.context} tokens")
    too_long = {}
    for question in questions:
        text_tokens = len(question.text.encode()) + 256  # no more than its bytes, and the chat template's
        image_tokens = len(question.images) * (processor.image_tokens + 64)  # with the markers around them
        if text_tokens + image_tokens <= room:
            continue
        length = len(processor.prompt(question.content(think=True)))
        if length > room:
            too_long[question.source] = f"\n  {question.source}: {length} tokens"
    if too_long:
        listed = "".join(list(too_long.values())[:100])
        raise ValueError(
            f"{len(too_long)} prompt(s) are over {room} tokens, the model's {processor.context} less --max-new-tokens. "
            f"Shorten them, or lower --max-pixels or --max-new-tokens:{listed}"
        )


def check_memory(questions: Sequence[Question], processor: Processor, settings: Settings, device: torch.device) -> None:
    def rough_length(question: Question) -> float:
        return len(question.images) * processor.image_tokens + len(question.text) / 4

    longest = max(questions, key=rough_length)
    prompt = processor.prompt(longest.content(think=True))
    image_tokens = int((prompt.ids == processor.config.image_token_id).sum())
    pixels = image_tokens * processor.max_pixels // processor.image_tokens
    shape = memory.measure(processor.config, len(prompt), pixels)
    say(memory.check(shape, settings, fsdp.world_size(), device.type, memory.available(device)))
