"""The CPU's step for long completions, against the plain sampler."""

import pytest
import torch
from pytest import approx

from internals import decoding, fused_step
from learner import Learner
from oracle import noise
from policy import Processor
from random_models import FAMILIES, RELATIVES
from rollout import plain_rollout, rollout
from settings import Settings


@pytest.mark.parametrize(("family", "lora_rank"), [*((family, 0) for family in [*FAMILIES, *RELATIVES]), ("qwen", 2)])
def test_it_gives_the_plain_samplers_tokens_and_leaves_the_model_as_it_was(tiny, family, lora_rank, monkeypatch):
    monkeypatch.setattr(decoding, "LONG", 2)
    calls, attention = [], fused_step.ATTENTION
    monkeypatch.setattr(fused_step, "ATTENTION", lambda *args, **more: calls.append(1) or attention(*args, **more))
    settings = Settings(tiny(family), freeze_vision=True, lora_rank=lora_rank)
    policy = Learner(settings, Processor(tiny(family), 16384), torch.device("cpu")).policy
    policy.stops = set()
    for name, parameter in policy.named_parameters():
        if name.endswith("lora_b"):
            parameter.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    prompts = [policy.processor.prompt(parts) for parts in (["No image."], [noise(90, 60), "What?"], ["Which?" * 9])]

    limits = [7, 3, 5, 2, 2, 1, 4, 7, 6]  # lanes drop out, and so does a whole prompt
    fast = sum(rollout(policy, prompts, limits, 3, [0, 1, 2]), [])
    plain = sum((plain_rollout(policy, prompt, 7, 3, seed) for seed, prompt in enumerate(prompts)), [])
    for ours, theirs, limit in zip(fast, plain, limits, strict=True):
        assert ours.tokens == theirs.tokens[:limit] and ours.logp == approx(theirs.logp[:limit], abs=1e-4)
    assert calls and not any("forward" in vars(module) for module in policy.modules())
