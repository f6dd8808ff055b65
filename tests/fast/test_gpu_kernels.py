"""The GPU's kernels against the oracles of test_core.py. They are plain PyTorch, so here a CPU runs them too."""

import pytest
import torch
from pytest import approx

from cr3.fast import kernels
from cr3.fast.gpu import bundles
from cr3.fast.packing import parts_of
from cr3.fast.policy import FastPolicy
from cr3.model.prompts import Processor
from cr3.training.learner import Learner
from cr3.training.settings import Settings
from oracle import DEVICE, assert_same_gradients, gradients, noise, stock_logp, stock_model, stock_samples
from random_models import FAMILIES, RELATIVES
from rollout import rollout

PARTS = [  # Qwen's tower cuts the first two pictures into windows of several sizes
    [noise(170, 140), "Which caption?"],
    ["First image: ", noise(60, 200, 1), " Second image: ", noise(90, 90, 2), "Which image best matches it?"],
    ["No image."],
]


@pytest.fixture(autouse=True)
def gpu_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "for_gpu", lambda device: True)


def policy_and_prompts(folder, **flags):
    policy = Learner(Settings(folder, cuda_graphs=False, **flags), Processor(folder, 170 * 170), DEVICE).policy
    assert isinstance(policy, FastPolicy)
    return policy, [policy.processor.prompt(parts) for parts in PARTS]


@pytest.mark.parametrize("recompute", ["off", "on"])
@pytest.mark.parametrize("family", [*FAMILIES, *RELATIVES])
def test_log_probs_and_gradients_are_the_stock_forwards(tiny, family, recompute):
    policy, prompts = policy_and_prompts(tiny(family), recompute=recompute)
    model = stock_model(tiny(family))
    asked = [(0, 1), (0, 40), (0, 5), (1, 33), (1, 70), (2, 2)]  # a prompt, and its completion's length
    completions = [list(range(100 + n, 100 + n + length)) for n, (_, length) in enumerate(asked)]
    ours = policy.logp([prompts[index] for index, _ in asked], completions)
    for n, ((index, length), tokens) in enumerate(zip(asked, completions, strict=True)):
        stock = stock_logp(model, policy.processor.stock, PARTS[index], tokens)
        assert ours[n, :length].tolist() == approx(stock.tolist(), abs=1e-4)
        ((n - 2.5) * stock.sum()).backward()
    (ours.sum(1) @ (torch.arange(6, device=DEVICE) - 2.5)).backward()
    assert_same_gradients(gradients(policy.model), gradients(model))
    assert "forward" in vars(policy.model.get_decoder().layers[0].self_attn)  # it did not just fall back


@pytest.mark.parametrize("family", [*FAMILIES, *RELATIVES])
def test_the_rollout_is_the_plain_one_while_the_cache_grows_and_lanes_drop_out(tiny, family, monkeypatch):
    monkeypatch.setattr(bundles, "ROOM", 3)
    monkeypatch.setattr(bundles, "SPACING", 8)
    shapes, lay_out = [], bundles.Bundles.lay_out
    monkeypatch.setattr(bundles.Bundles, "lay_out", lambda *given: shapes.append(given[2]) or lay_out(*given))
    policy, prompts = policy_and_prompts(tiny(family), freeze_vision=True)
    policy.stops, model = set(), stock_model(tiny(family))
    limits = [14, 1, 5, 9, 3, 2, 6, 6, 1, 12, 2, 3, 3, 1, 2]
    for seeds, group_size in (([1, 2, 3], 5), (None, 1)):
        groups = rollout(policy, prompts, limits[: 3 * group_size], group_size, seeds)
        for parts, seed, group in zip(PARTS, seeds or [None] * 3, groups, strict=True):
            longest = max(len(completion.tokens) for completion in group)
            naive = stock_samples(model, policy.processor.stock, parts, longest, {3, 4}, group_size, seed)
            for ours, (tokens, logps) in zip(group, naive, strict=True):
                common = min(len(ours.tokens), len(tokens))
                assert ours.tokens[:common] == tokens[:common] and ours.logp[:common] == approx(
                    logps[:common], abs=1e-3
                )
        assert [len(completion.tokens) for group in groups for completion in group] == limits[: 3 * group_size]
    assert all(len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True))  # each of B, W and S changed


def test_an_unknown_module_keeps_its_forward(tiny):
    model = stock_model(tiny("qwen"))
    norm = model.get_decoder().norm
    norm.__class__ = type("DoublingNorm", (type(norm),), {"forward": lambda self, x: 2 * x})
    kernels.install(model, DEVICE)
    assert norm(torch.ones(1)).item() == 2


@pytest.mark.parametrize("family", [*FAMILIES, *RELATIVES])
def test_a_frozen_tower_takes_what_its_cache_lacks_in_one_call(tiny, family, monkeypatch):
    policy, prompts = policy_and_prompts(tiny(family), freeze_vision=True)
    pictures = [picture for prompt in prompts[1::-1] for picture in parts_of(prompt, policy.model.config).pictures]
    expected = torch.cat([policy.tower([picture])[0] for picture in pictures])
    calls, tower = [], policy.tower
    policy.tower = lambda pictures: calls.append(len(pictures)) or tower(pictures)
    policy.features.of(pictures[1:2], policy)
    monkeypatch.setattr("cr3.fast.features.MOST_BYTES", 1)  # smaller than a batch
    torch.testing.assert_close(policy.features.of(pictures, policy), expected, atol=1e-4, rtol=1e-4)
    assert calls == [1, len({picture.digest for picture in pictures}) - 1] and len(policy.features.kept) == 1
