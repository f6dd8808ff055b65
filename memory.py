"""How much memory a run needs on each rank, worked out from the model's config before any weight is loaded."""

import os
import resource
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from policy import LOGIT_CHUNK
from rollout import PREFILL_TOKENS
from settings import Settings

RUNTIME = {"cpu": 1.0e9, "cuda": 1.5e9}  # Python and torch, or the CUDA context and NCCL
SLACK = 1.15  # what an allocator holds beyond the live activations


@dataclass(frozen=True)
class Shape:
    """What the estimate needs to know of a model and of the longest prompt. Sizes count numbers, not bytes."""

    text: Any  # the decoder's config
    weights: int
    vision_weights: int
    root_weights: int  # embeddings and head
    adapter_width: int  # adapter weights per unit of rank
    tower_layers: int
    tower_width: int
    tower_layer_activations: int  # per patch
    prompt_tokens: int
    prompt_patches: int


def measure(config: Any, prompt_tokens: int, prompt_pixels: int) -> Shape:
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    decoder, vision = model.get_decoder(), config.vision_config
    weights = sum(p.numel() for p in model.parameters())
    patch = vision.patch_size if isinstance(vision.patch_size, int) else vision.patch_size[0]
    gated = hasattr(vision, "depth")  # Qwen's tower has the decoder's kind of block
    return Shape(
        config.text_config,
        weights,
        vision_weights=weights - sum(p.numel() for p in {*decoder.parameters(), model.lm_head.weight}),
        root_weights=sum(p.numel() for p in {model.get_input_embeddings().weight, model.lm_head.weight}),
        adapter_width=sum(m.in_features + m.out_features for m in decoder.modules() if isinstance(m, nn.Linear)),
        tower_layers=vision.depth if gated else vision.num_hidden_layers,
        tower_width=vision.hidden_size,
        tower_layer_activations=(12 if gated else 8) * vision.hidden_size
        + (4 if gated else 2) * vision.intermediate_size,
        prompt_tokens=prompt_tokens,
        prompt_patches=prompt_pixels // patch**2,
    )


def estimate(shape: Shape, settings: Settings, ranks: int, device: str, completion_tokens: int) -> float:
    """Peak bytes on one rank: what stays for the whole run, plus the larger of the rollout and the update."""
    text, size = shape.text, 2 if settings.dtype == "bf16" else 4
    layers, sharded = text.num_hidden_layers, ranks > 1 or size == 2
    whole_tower = shape.vision_weights if settings.freeze_vision or settings.lora_rank else 0
    rest = shape.weights - whole_tower
    trained = shape.adapter_width * settings.lora_rank or rest
    frozen = rest if settings.lora_rank or settings.beta else 0  # the base under the adapters, or the KL reference
    resident = (12 * trained + size * frozen) / ranks + size * whole_tower * (
        1 + bool(settings.beta and not settings.lora_rank)
    )

    questions, group = -(-settings.batch_size // ranks), settings.group_size if settings.method == "grpo" else 1
    layer_activations = 10 * text.hidden_size + 4 * text.intermediate_size  # per token
    kv_width = text.hidden_size // text.num_attention_heads * text.num_key_value_heads
    cache = (4 + size) * layers * kv_width * questions * (shape.prompt_tokens + group * completion_tokens)
    at_once = min(questions, max(2, PREFILL_TOKENS[device] // shape.prompt_tokens))
    prefill = (
        size
        * at_once
        * max(shape.prompt_tokens * layer_activations, shape.prompt_patches * shape.tower_layer_activations)
    )
    rollout = size * rest * sharded + SLACK * (cache + max(prefill, 16 * questions * group * text.vocab_size))

    group_tokens = shape.prompt_tokens + group * completion_tokens
    budget = max(settings.token_budget or 0, 2 * shape.prompt_tokens, shape.prompt_tokens + completion_tokens)
    prompts = max(1, min(questions, budget // group_tokens))
    tokens, patches = min(budget, prompts * group_tokens), 0 if whole_tower else prompts * shape.prompt_patches
    if settings.recompute == "on":  # each block's input, and the inside of one block
        kept = tokens * layers * text.hidden_size + patches * shape.tower_layers * shape.tower_width
        kept += 2 * max(tokens * layer_activations, patches * shape.tower_layer_activations)
    else:
        kept = tokens * layers * layer_activations
        kept += patches * shape.tower_layer_activations * (shape.tower_layers if sharded else 2)
    if not (sharded or whole_tower):  # Learner.encode: each block's input and attention, for the batch's pictures
        encoded = (questions if settings.method == "grpo" else prompts) * shape.prompt_patches
        resident += size * encoded * shape.tower_layers * 2 * shape.tower_width
    in_use = shape.root_weights + 2 * (shape.weights - shape.vision_weights - shape.root_weights) / layers
    gathered = in_use * sharded * (size if settings.lora_rank else 2 * size + 4)  # whole weights, and their gradients
    update = 4 * trained / ranks + gathered + SLACK * (size * kept + 12 * LOGIT_CHUNK * text.vocab_size)
    return RUNTIME[device] + resident + max(rollout, update)


def available(device: torch.device) -> float:
    """Bytes that one rank has to itself."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total, limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and limit.read_text().strip().isdigit():
        total = min(total, int(limit.read_text()))
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak(device: torch.device) -> float:
    """The most bytes that this process has held."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if (status := Path("/proc/self/status")).exists() and "VmHWM" in status.read_text():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def check(shape: Shape, settings: Settings, ranks: int, device: str, have: float) -> str:
    """A line to print. Raises if the run would not fit even with short completions, naming the flags that would."""

    def need(more_ranks: int = ranks, **changes: Any) -> float:
        return estimate(shape, replace(settings, **changes), more_ranks, device, min(settings.max_new_tokens, 64))

    most = max(need(), estimate(shape, settings, ranks, device, settings.max_new_tokens))
    line = f"memory: up to about {most / 1e9:.1f} GB a rank (estimated), of {have / 1e9:.1f} GB"
    if need() <= 1.1 * have or settings.skip_memory_check:
        return line
    lean: dict[str, Any] = {"recompute": "on", "token_budget": 1024, "dtype": "bf16"}
    options = {
        "--recompute on": need(recompute="on"),
        "--freeze-vision": need(freeze_vision=True),
        "--lora-rank 16": need(lora_rank=16),
        "--lora-rank 16 --dtype bf16 --recompute on --token-budget 1024 --batch-size 2": need(
            lora_rank=16, batch_size=2, **lean
        ),
    }
    counts = [count for count in (2, 4, 8, 16, 32) if device == "cuda" and count > ranks and need(count) <= have]
    options |= {f"{count} GPUs (torchrun --nproc-per-node, --nnodes)": need(count) for count in counts[:1]}
    cures = [f"{flags} ({bytes_ / 1e9:.1f} GB)" for flags, bytes_ in options.items() if bytes_ <= have]
    cure = f"These would fit: {'; '.join(cures)}" if cures else "Even --lora-rank 16 would not: use a smaller --model"
    raise ValueError(f"{line}, which will not fit. {cure}. To try anyway, add --skip-memory-check")
