"""How much memory a run needs on each rank, worked out from the model's config before any parameter is loaded."""

import math
import os
import resource
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from internals.batching import validation_size
from internals.gpu.bundles import most_entries
from policy import FEATURE_CACHE_BYTES, LOGIT_CHUNK
from rollout import PREFILL_TOKENS
from settings import Settings

RUNTIME = {"cpu": 1.0e9, "cuda": 1.5e9}  # Python and torch, or the CUDA context and NCCL
SLACK = 1.15  # what an allocator holds beyond the live activations
WITHOUT_GRADIENTS = 0.6  # of a block's activations are alive at one time, when no backward pass will need them
WITH_GRADIENTS = 1.5  # and this many in its backward pass
FP32 = 4  # bytes a number
BF16 = 2
SHORT_COMPLETION = 64  # tokens; a run is refused only if it would not fit even with these


@dataclass(frozen=True)
class Shape:
    """What the estimate needs to know of a model and of the longest prompt. Sizes count numbers, not bytes."""

    text: Any  # the decoder's config
    weights: int  # all of the model's parameters: in these three names, "weights" means parameters
    vision_weights: int  # the tower and its projector
    root_weights: int  # embeddings and head
    adapter_width: int  # adapter parameters per unit of rank
    tower_layers: int
    tower_width: int
    tower_layer_activations: int  # per patch
    prompt_tokens: int
    prompt_patches: int
    val_questions: int = sys.maxsize  # by default, enough to fill a batch


@dataclass(frozen=True)
class Load:
    """What the settings ask of one rank."""

    ranks: int
    number_bytes: int  # in the precision of computing
    sharded: bool  # whether FSDP is used, which it also is to mix precisions on one rank
    frozen_tower: int  # parameters that every rank holds whole; 0 if the tower is trained
    rest: int  # the model's other parameters
    trained: int  # parameters: the rest, or the adapters
    questions: int
    group_size: int
    completion_tokens: int
    group_tokens: int  # a prompt and all of its completions


def measure(config: Any, prompt_tokens: int, prompt_pixels: int) -> Shape:
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    decoder = model.get_decoder()
    head = model.lm_head.weight
    embeddings = model.get_input_embeddings().weight
    parameters = count_numbers(model.parameters())
    text_parameters = count_numbers([*decoder.parameters(), head])

    adapter_width = 0
    for module in decoder.modules():
        if isinstance(module, nn.Linear):
            adapter_width += module.in_features + module.out_features

    vision = config.vision_config
    tower_width = getattr(vision, "embed_dim", vision.hidden_size)  # Qwen2-VL's hidden_size is the decoder's
    if hasattr(vision, "depth"):  # Qwen's tower has the decoder's kind of block
        tower_layers = vision.depth
        mlp_width = getattr(vision, "intermediate_size", None) or vision.mlp_ratio * tower_width
        tower_layer_activations = 12 * tower_width + 4 * mlp_width
    else:
        tower_layers = vision.num_hidden_layers
        tower_layer_activations = 8 * vision.hidden_size + 2 * vision.intermediate_size
    patch_side = vision.patch_size
    if not isinstance(patch_side, int):
        patch_side = patch_side[0]

    return Shape(
        text=config.text_config,
        weights=parameters,
        vision_weights=parameters - text_parameters,
        root_weights=count_numbers([embeddings, head]),
        adapter_width=adapter_width,
        tower_layers=tower_layers,
        tower_width=tower_width,
        tower_layer_activations=tower_layer_activations,
        prompt_tokens=prompt_tokens,
        prompt_patches=prompt_pixels // patch_side**2,
    )


def count_numbers(parameters: Iterable[torch.Tensor]) -> int:
    """A head that is tied to the embeddings counts once."""
    return sum(parameter.numel() for parameter in set(parameters))


def estimate(shape: Shape, settings: Settings, ranks: int, device: str, completion_tokens: int) -> float:
    """Peak bytes on one rank: what stays for the whole run, plus the most of validation, the rollout and the update."""
    load = load_of(shape, settings, ranks, completion_tokens)
    rollouts = rollouts_of(shape, settings, load)
    resident = resident_bytes(shape, settings, load)
    sampler = sampler_bytes(settings, load)
    sampling = max((rollout_bytes(shape, each, device) for each in rollouts), default=0)
    update = update_bytes(shape, settings, load)
    if device != "cpu" and rollouts and (settings.cuda_graphs or settings.compile):  # graphs keep what they read
        resident += max(cache_bytes(shape, each, device) for each in rollouts)
        update += sampler * decoder_share(shape, load)
    return RUNTIME[device] + resident + max(sampler + sampling, update)


def rollouts_of(shape: Shape, settings: Settings, load: Load) -> list[Load]:
    """A step's, and validation's, which has more prompts and one completion of each."""
    rollouts = [load] if settings.method == "grpo" else []
    questions = min(validation_size(settings.batch_size * settings.group_size), shape.val_questions)
    if questions and (settings.val_size or settings.val_data):
        tokens = shape.prompt_tokens + load.completion_tokens
        rollouts.append(replace(load, questions=questions, group_size=1, group_tokens=tokens))
    return rollouts


def decoder_share(shape: Shape, load: Load) -> float:
    """The decoder's part of the sampler: all but a trained tower."""
    return (shape.weights - shape.vision_weights) / load.rest


def load_of(shape: Shape, settings: Settings, ranks: int, completion_tokens: int) -> Load:
    is_bf16 = settings.dtype == "bf16"
    tower_is_frozen = settings.freeze_vision or settings.lora_rank
    frozen_tower = shape.vision_weights if tower_is_frozen else 0
    rest = shape.weights - frozen_tower
    adapted_share = trained_layers(shape, settings) / shape.text.num_hidden_layers
    adapters = round(shape.adapter_width * adapted_share) * settings.lora_rank
    group_size = settings.group_size if settings.method == "grpo" else 1
    return Load(
        ranks=ranks,
        number_bytes=BF16 if is_bf16 else FP32,
        sharded=ranks > 1 or is_bf16,
        frozen_tower=frozen_tower,
        rest=rest,
        trained=adapters or rest,
        questions=math.ceil(settings.batch_size / ranks),
        group_size=group_size,
        completion_tokens=completion_tokens,
        group_tokens=shape.prompt_tokens + group_size * completion_tokens,
    )


def trained_layers(shape: Shape, settings: Settings) -> int:
    """The decoder's last few, or all. The backward pass stops below them, so only they keep activations."""
    layers = shape.text.num_hidden_layers
    return min(settings.lora_layers or layers, layers)


def resident_bytes(shape: Shape, settings: Settings, load: Load) -> float:
    """What is held during both the rollout and the update."""
    divided = 3 * FP32 * load.trained  # a parameter and Adam's two moments
    has_reference = settings.beta and settings.method == "grpo" and not settings.lora_rank
    if settings.lora_rank or has_reference:  # the base under the adapters, or the KL reference
        divided += load.number_bytes * load.rest
    tower = load.number_bytes * load.frozen_tower
    if has_reference:  # it has its own
        tower *= 2
    if load.frozen_tower:
        tower += FEATURE_CACHE_BYTES
    return divided / load.ranks + tower + tower_graph_bytes(shape, settings, load)


def tower_graph_bytes(shape: Shape, settings: Settings, load: Load) -> int:
    """What Learner.encode holds of a trained, unsharded tower: each block's input and attention, for every image."""
    if load.sharded or load.frozen_tower:
        return 0
    prompts, _ = micro_batch(shape, settings, load)
    if settings.method == "grpo":  # the rollout needs the whole batch's
        prompts = load.questions
    patches = prompts * shape.prompt_patches
    per_patch = 2 * shape.tower_layers * shape.tower_width
    return load.number_bytes * patches * per_patch


def sampler_bytes(settings: Settings, load: Load) -> int:
    """The whole copy that a sharded model is sampled from. On one rank, it shares what is frozen."""
    if not load.sharded:
        return 0
    if not settings.lora_rank:
        return load.number_bytes * load.rest
    base = load.rest if load.ranks > 1 else 0
    return load.number_bytes * (base + load.trained)


def cache_bytes(shape: Shape, load: Load, device: str) -> int:
    """The keys and values of one rollout, in which no completion stops early."""
    if device == "cpu":  # keys are fp32
        return load.questions * load.group_tokens * kv_numbers(shape.text) * (FP32 + load.number_bytes)
    entries = most_entries(load.questions, load.group_size, shape.prompt_tokens, load.completion_tokens)
    return entries * kv_numbers(shape.text) * 2 * load.number_bytes


def kv_numbers(text: Any) -> int:
    """Of one token's keys, in all layers. Its values are as many."""
    head_width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return head_width * text.num_key_value_heads * text.num_hidden_layers


def rollout_bytes(shape: Shape, load: Load, device: str) -> float:
    """The larger of the prompts' pass and the last token's."""
    prompts_that_fit = PREFILL_TOKENS[device] // shape.prompt_tokens
    at_once = min(load.questions, max(2, prompts_that_fit))
    decoder_layer = shape.prompt_tokens * layer_activations(shape.text)
    tower_layer = shape.prompt_patches * shape.tower_layer_activations
    inside_a_block = WITHOUT_GRADIENTS * load.number_bytes * at_once * max(decoder_layer, tower_layer)
    prompts = load.questions * shape.prompt_tokens * kv_numbers(shape.text) * 2 * load.number_bytes
    prefill = prompts + inside_a_block

    logits = 4 * FP32 * load.questions * load.group_size * shape.text.vocab_size  # about four copies
    decoding = cache_bytes(shape, load, device) + logits
    return SLACK * max(prefill, decoding)


def update_bytes(shape: Shape, settings: Settings, load: Load) -> float:
    """The gradients, what FSDP has gathered, and one micro-batch's activations and logits."""
    gradients = FP32 * load.trained / load.ranks
    gathered = gathered_bytes(shape, settings, load)
    activations = load.number_bytes * kept_activations(shape, settings, load)
    logits = 3 * FP32 * LOGIT_CHUNK * shape.text.vocab_size  # about three copies
    return gradients + gathered + SLACK * (activations + logits)


def gathered_bytes(shape: Shape, settings: Settings, load: Load) -> float:
    """The embeddings, the head and two of the decoder's blocks are whole at one time."""
    if not load.sharded:
        return 0
    blocks = shape.weights - shape.vision_weights - shape.root_weights
    in_use = shape.root_weights + 2 * blocks / shape.text.num_hidden_layers
    if settings.lora_rank:
        return in_use * load.number_bytes
    return in_use * (2 * load.number_bytes + FP32)  # with their gradients, in both precisions


def kept_activations(shape: Shape, settings: Settings, load: Load) -> float:
    """The numbers that a micro-batch keeps for its backward pass."""
    text = shape.text
    prompts, tokens = micro_batch(shape, settings, load)
    patches = 0 if load.frozen_tower else prompts * shape.prompt_patches
    decoder_layer = tokens * layer_activations(text)
    tower_layer = patches * shape.tower_layer_activations
    if settings.recompute == "on":  # each block's input, and the inside of one block
        decoder_inputs = tokens * trained_layers(shape, settings) * text.hidden_size
        tower_inputs = patches * shape.tower_layers * shape.tower_width
        return decoder_inputs + tower_inputs + WITH_GRADIENTS * max(decoder_layer, tower_layer)
    tower_layers = shape.tower_layers if load.sharded else 2  # an unsharded tower always recomputes
    return decoder_layer * trained_layers(shape, settings) + tower_layer * tower_layers


def micro_batch(shape: Shape, settings: Settings, load: Load) -> tuple[int, int]:
    """The prompts and the tokens of the largest micro-batch."""
    one_sequence = shape.prompt_tokens + load.completion_tokens
    budget = max(settings.token_budget or 0, 2 * shape.prompt_tokens, one_sequence)
    groups_that_fit = budget // load.group_tokens
    prompts = max(1, min(load.questions, groups_that_fit))
    tokens = min(budget, prompts * load.group_tokens)
    return prompts, tokens


def layer_activations(text: Any) -> int:
    """The numbers inside one of the decoder's blocks, per token."""
    return 10 * text.hidden_size + 4 * text.intermediate_size


def available(device: torch.device) -> float:
    """Bytes that one rank has to itself."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit_file = Path("/sys/fs/cgroup/memory.max")  # a container's limit, or "max"
    if limit_file.exists():
        limit = limit_file.read_text().strip()
        if limit.isdigit():
            total = min(total, int(limit))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return total / local_ranks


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


def check(shape: Shape, settings: Settings, ranks: int, device: str, have: float) -> str:
    """A line to print. Raises if the run would not fit even with short completions, naming the flags that would."""
    short = short_estimate(shape, settings, ranks, device)
    long = estimate(shape, settings, ranks, device, settings.max_new_tokens)
    most = max(short, long)
    line = f"memory: up to about {most / 1e9:.1f} GB a rank (estimated), of {have / 1e9:.1f} GB"
    if short <= 1.1 * have or settings.skip_memory_check:
        return line

    cures = []
    for flags, need in alternatives(shape, settings, ranks, device, have).items():
        if need <= have:
            cures.append(f"{flags} ({need / 1e9:.1f} GB)")
    advice = "Even --lora-rank 16 would not: use a smaller --model"
    if cures:
        advice = f"These would fit: {'; '.join(cures)}"
    raise ValueError(f"{line}, which will not fit. {advice}. To try anyway, add --skip-memory-check")


def short_estimate(shape: Shape, settings: Settings, ranks: int, device: str) -> float:
    completion_tokens = min(settings.max_new_tokens, SHORT_COMPLETION)
    return estimate(shape, settings, ranks, device, completion_tokens)


def alternatives(shape: Shape, settings: Settings, ranks: int, device: str, have: float) -> dict[str, float]:
    """Leaner flags, and the fewest GPUs that would do, each with the bytes that a rank would then need."""

    def need_with(**changes: Any) -> float:
        try:
            changed = replace(settings, **changes)
        except ValueError:  # it does not go with the other flags
            return math.inf
        return short_estimate(shape, changed, ranks, device)

    needs = {
        "--recompute on": need_with(recompute="on"),
        "--freeze-vision": need_with(freeze_vision=True),
        "--lora-rank 16": need_with(lora_rank=16),
        f"--batch-size {settings.batch_size // 2}": need_with(batch_size=settings.batch_size // 2),
    }
    leanest = "--lora-rank 16 --dtype bf16 --recompute on --token-budget 1024 --batch-size 2"
    needs[leanest] = need_with(lora_rank=16, dtype="bf16", recompute="on", token_budget=1024, batch_size=2)
    if device == "cuda":
        for gpus in (2, 4, 8, 16, 32):
            need = short_estimate(shape, settings, gpus, device)
            if gpus > ranks and need <= have:
                needs[f"{gpus} GPUs (torchrun --nproc-per-node, --nnodes)"] = need
                break
    return needs
