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
from internals import data, image_digests, own_reward, run_data, run_folder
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
    settings = fsdp.on_first_rank(lambda: run_folder.continued(settings))  # a restart by torchrun resumes
    fsdp.on_first_rank(lambda: run_folder.check_folder(settings))
    if settings.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise ValueError("--tensorboard needs a package: pip install tensorboard")
    if settings.reward:
        own_reward.check(settings.reward)
    processor = Processor(settings.model, settings.max_pixels)
    if settings.instruction is None:
        settings = replace(settings, instruction=processor.instruction)

    path = data_file(settings)
    read = run_data.read(path, settings)  # every rank
    train_rows, val_rows = read.train_rows, read.val_rows
    mixer.first_mix(settings.mixing, tasks.task_names(train_rows))  # refuses an unknown task
    if settings.mirror and isinstance(train_rows[0], Question):
        raise ValueError(f"--mirror needs triplets, and {path} holds questions: leave it out")
    if settings.keep_best and not val_rows:
        raise ValueError("--keep-best goes by validation, and no rows are held out: raise --val-size")

    one_pass = math.ceil(len(train_rows) / settings.rows_a_step)
    steps = one_pass if settings.steps is None else settings.steps
    settings = replace(settings, data=str(path), steps=steps, max_pixels=processor.max_pixels)
    settings = for_device(settings, device)
    fingerprint = read.fingerprints["data_fingerprint"]
    fsdp.on_first_rank(lambda: run_folder.check_folder(settings, fingerprint))

    questions = tasks.all_questions(read.rows)
    check_lengths(questions, processor, settings.max_new_tokens)
    val_questions = tasks.all_questions(val_rows, settings.mirror)
    check_memory(questions, processor, settings, device, len(val_questions))
    say(f"{settings.steps} steps on {fsdp.world_size()} x {device.type}, in {settings.dtype}, into {settings.folder}")
    fsdp.on_first_rank(lambda: image_digests.save(settings.folder, read.known_images))
    facts = {**read.fingerprints, "device": device.type, "ranks": fsdp.world_size()}
    return Prepared(settings, processor, train_rows, val_rows, facts)


def data_file(settings: Settings) -> Path:
    path = Path(settings.data or "data/triplets.jsonl")
    if not settings.data and not path.exists():
        say("No --data and no data/triplets.jsonl, so this trains on drawn scenes. They are not the paper's data:")
        say("to get that, run `python filter_data.py` (installed: `cr3 filter`).")
        return fsdp.on_first_rank(lambda: scenes.write_scenes(settings.folder / "scenes"))
    return data.data_file(path)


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
        text = question.system + question.text + (question.instruction or tasks.THINK)
        text_tokens = len(text.encode()) + 256  # no more than its bytes, and the chat template's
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


def check_memory(
    questions: Sequence[Question],
    processor: Processor,
    settings: Settings,
    device: torch.device,
    val_count: int = 0,
) -> None:
    shape = replace(shape_of(questions, processor), val_questions=val_count)
    say(memory.check(shape, settings, fsdp.world_size(), device.type, memory.available(device)))


def shape_of(questions: Sequence[Question], processor: Processor) -> memory.Shape:
    """The sizes of the model and of the longest prompt."""

    def rough_length(question: Question) -> float:
        return len(question.images) * processor.image_tokens + len(question.system + question.text) / 4

    longest = max(questions, key=rough_length)
    prompt = processor.prompt(longest.content(think=True))
    image_tokens = int((prompt.ids == processor.config.image_token_id).sum())
    pixels = image_tokens * processor.max_pixels // processor.image_tokens
    return memory.measure(processor.config, len(prompt), pixels)
