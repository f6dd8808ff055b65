"""An upper bound on a rank's memory, from the model's config alone, and settings that keep a run under it.

It supposes that every prompt is the longest, and that every completion runs to --max-new-tokens.
"""

import contextlib
import math
import os
import resource
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from torch import nn

from cr3.errors import UserError
from cr3.fast import features, prefill
from cr3.fast.families import why_not
from cr3.fast.gpu.bundles import most_entries
from cr3.fast.policy import LOGIT_CHUNK
from cr3.model import loading
from cr3.training.settings import Settings

RUNTIME = 1.5e9  # bytes: Python and torch, or CUDA's context and NCCL
FP32 = 4  # bytes a number
LEAST_TOKEN_BUDGET = 1024
LEAST_VAL_BATCH = 8


@dataclass(frozen=True)
class Stack:
    """The blocks of a tower or of a decoder. Sizes count numbers, not bytes."""

    parameters: int  # with all that surrounds the blocks
    depth: int
    width: int
    inside: int  # a token's activations in one block: the inputs and outputs of its linear layers


@dataclass(frozen=True)
class Shape:
    decoder: Stack
    tower: Stack
    vocabulary: int
    cached: int  # a token's keys and values, in all layers
    is_fast: bool
    prompt_tokens: int  # of the longest prompt
    prompt_patches: int


def measure(config: Any, prompt_tokens: int, prompt_numbers: int) -> Shape:
    """`prompt_numbers` is the size of the longest prompt's pixel values."""
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    text, vision = config.get_text_config(), getattr(config, "vision_config", None)
    decoder_blocks = loading.blocks(model.get_decoder())
    tower_blocks = [block for block in loading.blocks(model) if block not in decoder_blocks]
    tower = stack_of(tower_blocks, loading.vision_parameters(model))
    decoder = stack_of(decoder_blocks, set(model.parameters()) - loading.vision_parameters(model))

    head_width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    cached = 2 * head_width * getattr(text, "num_key_value_heads", text.num_attention_heads) * decoder.depth
    patch_side = int(torch.tensor(getattr(vision, "patch_size", 14)).flatten()[0])
    patch_numbers = 3 * patch_side**2 * getattr(vision, "temporal_patch_size", 1)
    is_fast = why_not(config) is None
    return Shape(decoder, tower, text.vocab_size, cached, is_fast, prompt_tokens, prompt_numbers // patch_numbers)


def stack_of(blocks: list[nn.Module], parameters: Iterable[nn.Parameter]) -> Stack:
    linears = [[layer for layer in block.modules() if isinstance(layer, nn.Linear)] for block in blocks]
    inside = max((sum(each.in_features + each.out_features for each in layers) for layers in linears), default=0)
    width = next((layers[0].in_features for layers in linears if layers), 0)
    return Stack(sum(parameter.numel() for parameter in parameters), len(blocks), width, inside)


def estimate(shape: Shape, settings: Settings, ranks: int, on_gpu: bool) -> float:
    """Bytes: what stays for the whole run, and the more of what sampling and what an update add."""
    number = 2 if settings.dtype == "bf16" else FP32
    whole = shape.decoder.parameters + shape.tower.parameters
    frozen_tower = shape.tower.parameters if settings.freeze_vision or settings.lora_rank else 0
    trained = trained_parameters(shape, settings)
    frozen_copies = settings.copies_the_model + bool(settings.lora_rank)

    resident = 3 * FP32 * trained / ranks  # with Adam's two moments
    resident += frozen_copies * number * (whole - frozen_tower) / ranks
    resident += (1 + settings.copies_the_model) * number * frozen_tower + bool(frozen_tower) * features.MOST_BYTES

    is_sharded = ranks > 1 or number != FP32
    lent = is_sharded * number * (trained if ranks == 1 else whole - frozen_tower)
    cache, passing = sampling_bytes(shape, settings, ranks, on_gpu, number)
    update = FP32 * trained / ranks + update_bytes(shape, settings, ranks, number, is_sharded)
    if on_gpu and settings.cuda_graphs and shape.is_fast and not settings.plain:  # graphs keep what they read
        resident += lent + cache
        lent = 0
    return RUNTIME + resident + max(lent + cache + passing, update)


def trained_parameters(shape: Shape, settings: Settings) -> int:
    if settings.lora_rank:
        return settings.lora_rank * trained_depth(shape, settings) * shape.decoder.inside
    return shape.decoder.parameters + shape.tower.parameters * (not settings.freeze_vision)


def trained_depth(shape: Shape, settings: Settings) -> int:
    """The backward pass stops below the decoder's last --lora-layers."""
    return min(settings.lora_layers or shape.decoder.depth, shape.decoder.depth)


def sampling_bytes(shape: Shape, settings: Settings, ranks: int, on_gpu: bool, number: int) -> tuple[float, float]:
    """The cache, and the activations and logits: the most of a step's rollout and of a validation's."""
    rollouts = [(0, 1)]  # prompts, and completions of each
    if settings.method == "grpo":
        rollouts.append((math.ceil(settings.batch_size / ranks), settings.group_size))
    if settings.val_size or settings.val_data:
        rollouts.append((settings.questions_a_validation_batch, 1))

    is_fast = shape.is_fast and not settings.plain
    prompt, reply = shape.prompt_tokens, settings.max_new_tokens
    cache = passing = 0.0
    for prompts, group_size in rollouts:
        tokens = prompts * group_size * (prompt + reply)
        at_once = prompts
        if is_fast:
            tokens = (
                most_entries(prompts, group_size, prompt, reply) if on_gpu else prompts * (prompt + group_size * reply)
            )
            at_once = min(prompts, max(2, (prefill.GPU_TOKENS if on_gpu else prefill.CPU_TOKENS) // prompt))
        cache = max(cache, tokens * shape.cached * (number if on_gpu else FP32))
        in_a_block = max(prompt * shape.decoder.inside, shape.prompt_patches * shape.tower.inside)
        logits = 4 * FP32 * prompts * group_size * shape.vocabulary  # about four copies
        passing = max(passing, number * at_once * in_a_block, logits)
    return cache, passing


def update_bytes(shape: Shape, settings: Settings, ranks: int, number: int, is_sharded: bool) -> float:
    """One micro-batch's activations and logits, and what FSDP has gathered."""
    is_fast = shape.is_fast and not settings.plain
    group_size = settings.group_size if settings.method == "grpo" else 1
    questions = math.ceil(settings.batch_size / ranks)
    one = shape.prompt_tokens + settings.max_new_tokens
    tokens = min(max(settings.token_budget or 0, 2 * shape.prompt_tokens, one), questions * group_size * one)
    prompts = min(tokens // shape.prompt_tokens, questions * (1 if is_fast else group_size))
    patches = prompts * shape.prompt_patches

    def kept(stack: Stack, count: int, depth: int, recomputes: bool) -> tuple[float, float]:
        """Until the backward pass, and during one block's."""
        return count * depth * (stack.width if recomputes else 1.25 * stack.inside), 1.5 * count * stack.inside

    recomputes = settings.recompute == "on"
    decoder = kept(shape.decoder, tokens, trained_depth(shape, settings), recomputes)
    tower = kept(shape.tower, patches, shape.tower.depth, recomputes)
    if settings.freeze_vision or settings.lora_rank:
        tower = (0, patches * shape.tower.inside)
    elif is_fast and not is_sharded:  # the whole batch's pictures, and each block's attention too
        tower = kept(shape.tower, shape.prompt_patches, 2 * questions * shape.tower.depth, True)
    logits = 3 * FP32 * shape.vocabulary * (LOGIT_CHUNK if is_fast else tokens)  # about three copies
    root = shape.vocabulary * shape.decoder.width + (0 if is_fast else shape.tower.parameters)
    gathered = is_sharded * (not settings.lora_rank or ranks > 1) * 2 * root * (number + FP32)
    return number * (decoder[0] + tower[0]) + max(number * max(decoder[1], tower[1]) + logits, gathered)


def fitted(shape: Shape, settings: Settings, ranks: int, on_gpu: bool, free: float) -> tuple[Settings, str]:
    """The first of leaner() that fits, and a line to print. Raises if none does, naming the flags that would."""
    for lean in leaner(settings):
        need = estimate(shape, lean, ranks, on_gpu)
        if need <= free or settings.skip_memory_check:
            break
    line = f"memory: at most {need / 1e9:.1f} GB a rank (estimated), of {free / 1e9:.1f} GB free"
    if need > free and not settings.skip_memory_check:
        cures = [f"{flags} ({size / 1e9:.1f} GB)" for flags, size in others(shape, lean, ranks, on_gpu, free)]
        advice = f"These would fit: {'; '.join(cures)}" if cures else "Use a smaller --model"
        raise UserError(f"{line}, which will not fit. {advice}. To try anyway, add --skip-memory-check")
    chosen = [f"--token-budget {lean.token_budget}"] * (lean.token_budget != settings.token_budget)
    chosen += [f"--val-batch-size {lean.val_batch_size}"] * (lean.val_batch_size != settings.val_batch_size)
    chosen += ["eager decoding in place of CUDA graphs"] * (lean.cuda_graphs != settings.cuda_graphs)
    return lean, f"{line}, with {' and '.join(chosen)}" if chosen else line


def leaner(settings: Settings) -> Iterator[Settings]:
    """The settings, and then ever leaner ones with the same result. CUDA graphs are given up last."""
    for cuda_graphs in (settings.cuda_graphs, False):
        val_batch = settings.questions_a_validation_batch
        for smaller_batch in (settings.val_batch_size, *halves(val_batch, LEAST_VAL_BATCH)):
            for budget in (settings.token_budget, *halves(settings.token_budget or 0, LEAST_TOKEN_BUDGET)):
                yield replace(settings, cuda_graphs=cuda_graphs, val_batch_size=smaller_batch, token_budget=budget)


def halves(size: int, least: int) -> Iterator[int]:
    while (size := size // 2) >= least:
        yield size


def others(shape: Shape, settings: Settings, ranks: int, on_gpu: bool, free: float) -> Iterator[tuple[str, float]]:
    """Flags that change the run and would make it fit, and the fewest GPUs that would, each with a rank's bytes."""
    changes: dict[str, dict[str, Any]] = {
        "--recompute on": {"recompute": "on"},
        "--freeze-vision": {"freeze_vision": True},
        "--lora-rank 16": {"lora_rank": 16},
        "--max-new-tokens 128": {"max_new_tokens": 128},
        f"--batch-size {settings.batch_size // 2}": {"batch_size": settings.batch_size // 2},
        "--lora-rank 16 --dtype bf16 --batch-size 2": {"lora_rank": 16, "dtype": "bf16", "batch_size": 2},
    }
    for flags, change in changes.items():
        with contextlib.suppress(UserError):  # it does not go with the other flags
            if (need := estimate(shape, replace(settings, **change), ranks, on_gpu)) <= free:
                yield flags, need
    for gpus in (2, 4, 8, 16, 32) if on_gpu else ():
        if gpus > ranks and (need := estimate(shape, settings, gpus, on_gpu)) <= free:
            yield f"{gpus} GPUs (torchrun --nproc-per-node, --nnodes)", need
            return


def available(device: torch.device) -> float:
    """Bytes that one rank can have: what is free, and what it holds already."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return free + torch.cuda.memory_reserved(device)
    free = psutil.virtual_memory().available
    limit_file = Path("/sys/fs/cgroup/memory.max")  # a container's limit, or "max"
    if limit_file.exists() and limit_file.read_text().strip().isdigit():
        free = min(free, int(limit_file.read_text()))
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak(device: torch.device) -> float:
    """The most bytes that this process has held."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    status_file = Path("/proc/self/status")
    status = status_file.read_text() if status_file.exists() else ""
    for line in status.splitlines():
        if line.startswith("VmHWM:"):  # such as "VmHWM:  2048 kB"
            return 1024 * int(line.split()[1])
    usage = resource.getrusage(resource.RUSAGE_SELF)
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_maxrss * unit
