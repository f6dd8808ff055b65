"""For check_gpu.py: a tiny random model on this device, beside the stock transformers forward on the CPU."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import fsdp
import prepare
import random_models
from internals.gpu.graphs import graphs_of
from internals.stock_check import colour_ramps
from learner import Learner, Sample
from policy import Processor, Prompt
from rollout import Completion, rollout
from settings import Settings

FAMILIES = ["qwen", "qwen3", "qwen2", "internvl", "smolvlm"]
FAILED = "FAILED"
MARGIN = 3  # our gap from fp32 may be this many times that of the stock forward in bf16
LIMITS = [40, 3, 20, 7, 35, 18] * 2  # completions stop at different stages, so that the batch changes its shape
GROUP = 6

Parts = list[str | Image.Image]


def check(family: str, folder: Path, device: torch.device) -> list[tuple[str, str]]:
    """Lines for the table. Every rank must call it."""
    model = fsdp.on_first_rank(lambda: random_models.save_tiny(folder, family, spread=0.1))
    return [
        (f"{family}: gaps from the stock forward", against_stock(model, device)),
        (f"{family}: graphs against eager", graphs_against_eager(model, device)),
    ]


def questions() -> list[Parts]:
    image = colour_ramps()
    return [[image, "What is it?"], ["One:", image.rotate(90, expand=True), "Two:", image.rotate(180), "Which is it?"]]


def make_learner(model: str, device: torch.device, **flags: Any) -> Learner:
    return Learner(prepare.for_device(Settings(model, **flags), device), Processor(model, 16384), device)


def sample(learner: Learner) -> tuple[list[Prompt], list[list[Completion]]]:
    prompts = [learner.policy.processor.prompt(parts) for parts in questions()]
    with learner.sampler() as policy:
        policy.stops = set()
        return prompts, rollout(policy, prompts, LIMITS, GROUP, seeds=[0, 1])


def against_stock(model: str, device: torch.device) -> str:
    """Log-probs as sampled and as trained, and the gradient of their sum: all in bf16, against the stock's in fp32."""
    learner = make_learner(model, device, dtype="bf16")
    processor = learner.policy.processor
    asked = []
    samples = []
    for parts, prompt, group in zip(questions(), *sample(learner), strict=True):
        for completion in group:
            tokens = before_any_placeholder(completion.tokens, processor.config)
            if tokens:
                asked.append((parts, tokens))
                samples.append(Sample(prompt, tokens, 1.0, sampled_logp=completion.logp[: len(tokens)]))

    logp = learner.logp(samples)
    learner.backward(logp.sum())
    sampled = torch.cat([torch.tensor(each.sampled_logp) for each in samples])
    trained = torch.cat([own[: len(each.tokens)] for own, each in zip(logp.detach().cpu(), samples, strict=True)])
    gradient = gradient_of(learner.policy.model)

    exact_logp, exact_gradient = stock_pass(model, processor, asked, torch.float32)
    rounded_logp, rounded_gradient = stock_pass(model, processor, asked, torch.bfloat16)
    gaps = {  # ours, and the stock forward's own in bf16
        "sampling": (gap(sampled, exact_logp), gap(rounded_logp, exact_logp)),
        "training": (gap(trained, exact_logp), gap(rounded_logp, exact_logp)),
        "gradient": (gap(gradient, exact_gradient), gap(rounded_gradient, exact_gradient)),
    }
    passed = all(ours <= MARGIN * theirs for ours, theirs in gaps.values())
    figures = ", ".join(f"{name} {ours:.2%} (stock in bf16: {theirs:.2%})" for name, (ours, theirs) in gaps.items())
    return f"{'ok' if passed else FAILED}: {figures}"


def before_any_placeholder(tokens: Sequence[int], config: Any) -> list[int]:
    """The stock forward would want its image."""
    placeholders = {config.image_token_id, getattr(config, "video_token_id", None)}
    return list(itertools.takewhile(lambda token: token not in placeholders, tokens))


def stock_pass(
    model: str, processor: Processor, asked: Sequence[tuple[Parts, list[int]]], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The replies' log-probs, end to end, and the gradient of their sum."""
    stock = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
    logps = []
    for parts, tokens in asked:
        images = [part for part in parts if not isinstance(part, str)]
        inputs = dict(processor.stock(text=[processor.template_text(parts)], images=[images], return_tensors="pt"))
        reply = torch.tensor([tokens])
        for name, more in {"input_ids": reply, "attention_mask": reply * 0 + 1, "mm_token_type_ids": reply * 0}.items():
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], more], 1)
        inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
        logits = stock(**inputs, use_cache=False).logits[0, -len(tokens) - 1 : -1]
        logps.append(logits.float().log_softmax(-1)[range(len(tokens)), tokens])
    logp = torch.cat(logps)
    logp.sum().backward()
    return logp.detach(), gradient_of(stock)


def gradient_of(model: torch.nn.Module) -> Tensor:
    """As one vector. FSDP averages over the ranks, which all had the same samples."""
    gradients = [parameter.grad for _, parameter in sorted(model.named_parameters()) if parameter.grad is not None]
    return torch.cat([fsdp.whole(gradient).float().cpu().flatten() for gradient in gradients])


def gap(values: Tensor, exact: Tensor) -> float:
    return float((values - exact).norm() / exact.norm())


def graphs_against_eager(model: str, device: torch.device) -> str:
    """The same tokens, before and after an update. In fp32, where rounding hardly ever moves a draw."""
    if device.type == "cpu":
        return "not run: a CPU has no graphs"
    eager = make_learner(model, device, dtype="fp32")
    replaying = make_learner(model, device, dtype="fp32", cuda_graphs=True)
    for when in ("before", "after"):
        if draw_and_update(eager) != draw_and_update(replaying):
            return f"{FAILED}: other tokens {when} an update"
    graphs = graphs_of(replaying.policy)
    if not graphs or not graphs.recordings:
        return f"{FAILED}: no graph was recorded"
    return f"ok: the same tokens from {len(graphs.recordings)} graphs, before and after an update"


def draw_and_update(learner: Learner) -> list[list[int]]:
    _, groups = sample(learner)
    with torch.no_grad():
        for parameter in learner.parameters:
            parameter.mul_(1.25)
    return [completion.tokens for group in groups for completion in group]
