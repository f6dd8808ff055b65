"""A tiny random model on any device, beside the plain policy on the CPU. tools/check_gpu.py runs it on a real GPU."""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

import random_models
from cr3 import fsdp, sharding
from cr3.fast.check import colour_ramps
from cr3.model import loading
from cr3.model.prompts import Processor, Prompt
from cr3.training import prepare
from cr3.training.batches import Batch, Sample
from cr3.training.learner import Learner
from cr3.training.settings import Settings
from policy import Policy
from rollout import Completion, rollout

FAMILIES = ["qwen", "qwen3", "qwen2", "internvl", "smolvlm"]
FAILED = "FAILED"
MARGIN = 3  # our gap from fp32 may be this many times that of the plain policy in bf16
LIMITS = [40, 3, 20, 7, 35, 18] * 2  # completions stop at different stages, so that the batch changes its shape
GROUP = 6

Parts = list[str | Image.Image]


def check(family: str, folder: Path, device: torch.device) -> list[tuple[str, str]]:
    """Lines for the table. Every rank must call it."""
    model = fsdp.on_first_rank(lambda: random_models.save_tiny(folder, family, spread=0.1))
    return [
        (f"{family}: gaps from the plain policy", against_plain(model, device)),
        (f"{family}: graphs against eager", graphs_against_eager(model, device)),
    ]


def questions() -> list[Parts]:
    image = colour_ramps()
    return [[image, "What is it?"], ["One:", image.rotate(90, expand=True), "Two:", image.rotate(180), "Which is it?"]]


def make_learner(model: str, device: torch.device, **flags: Any) -> Learner:
    with contextlib.redirect_stdout(None):
        return Learner(prepare.for_device(Settings(model, **flags), device), Processor(model, 16384), device)


def sample(learner: Learner) -> tuple[list[Prompt], list[list[Completion]]]:
    prompts = [learner.policy.processor.prompt(parts) for parts in questions()]
    with learner.sampler() as policy:
        policy.stops = set()
        return prompts, rollout(policy, prompts, LIMITS, GROUP, seeds=[0, 1])


def against_plain(model: str, device: torch.device) -> str:
    """Log-probs as sampled and as trained, and their sum's gradient: in bf16, against the plain policy's in fp32."""
    learner = make_learner(model, device, dtype="bf16")
    if not learner.is_fast:
        return f"{FAILED}: the start-up check turned the fast policy down"
    processor = learner.policy.processor
    samples = []
    for prompt, group in zip(*sample(learner), strict=True):
        for completion in group:
            tokens = list(itertools.takewhile(lambda token: token not in processor.placeholders, completion.tokens))
            if tokens:
                samples.append(Sample(prompt, tokens, 1.0, sampled_logp=completion.logp[: len(tokens)]))

    logp = learner.logp(Batch(samples, device))
    logp.sum().backward()
    sampled = torch.cat([torch.tensor(each.sampled_logp) for each in samples])
    trained = torch.cat([own[: len(each.tokens)] for own, each in zip(logp.detach().cpu(), samples, strict=True)])
    gradient = gradient_of(learner.policy.model)

    exact_logp, exact_gradient = plain_pass(processor, samples, torch.float32)
    rounded_logp, rounded_gradient = plain_pass(processor, samples, torch.bfloat16)
    gaps = {  # ours, and the plain policy's own in bf16
        "sampling": (gap(sampled, exact_logp), gap(rounded_logp, exact_logp)),
        "training": (gap(trained, exact_logp), gap(rounded_logp, exact_logp)),
        "gradient": (gap(gradient, exact_gradient), gap(rounded_gradient, exact_gradient)),
    }
    passed = all(ours <= MARGIN * theirs for ours, theirs in gaps.values())
    figures = ", ".join(f"{name} {ours:.2%} (plain in bf16: {theirs:.2%})" for name, (ours, theirs) in gaps.items())
    return f"{'ok' if passed else FAILED}: {figures}"


def plain_pass(processor: Processor, samples: Sequence[Sample], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The replies' log-probs, end to end, and the gradient of their sum."""
    plain = Policy(loading.load_model(processor.name), processor, torch.device("cpu"), dtype)
    for parameter in plain.parameters():
        parameter.data = parameter.data.to(dtype)
    logp = torch.cat([plain.logp([sample.prompt], [sample.tokens])[0] for sample in samples])
    logp.sum().backward()
    return logp.detach(), gradient_of(plain.model)


def gradient_of(model: torch.nn.Module) -> Tensor:
    """As one vector. FSDP averages over the ranks, which all had the same samples."""
    gradients = [parameter.grad for _, parameter in sorted(model.named_parameters()) if parameter.grad is not None]
    return torch.cat([sharding.whole(gradient).float().cpu().flatten() for gradient in gradients])


def gap(values: Tensor, exact: Tensor) -> float:
    return float((values - exact).norm() / exact.norm())


def graphs_against_eager(model: str, device: torch.device) -> str:
    """The same tokens, before and after an update. In fp32, where rounding hardly ever moves a draw."""
    if device.type == "cpu":
        return "not run: a CPU has no graphs"
    eager = make_learner(model, device, dtype="fp32", cuda_graphs=False)
    replaying = make_learner(model, device, dtype="fp32")
    for when in ("before", "after"):
        if draw_and_update(eager) != draw_and_update(replaying):
            return f"{FAILED}: other tokens {when} an update"
    graphs = replaying.graphs
    if not graphs or not graphs.recordings:
        return f"{FAILED}: no graph was recorded"
    return f"ok: the same tokens from {len(graphs.recordings)} graphs, before and after an update"


def draw_and_update(learner: Learner) -> list[list[int]]:
    _, groups = sample(learner)
    with torch.no_grad():
        for parameter in learner.parameters:
            parameter.mul_(1.25)
    return [completion.tokens for group in groups for completion in group]
