"""The GPU's kernels against the oracles of test_core.py. They are plain PyTorch, so here a CPU runs them too."""

import pytest
import torch
from pytest import approx

import lora
import policy as policy_module
from internals import decoding, kernels
from internals.gpu import bundles
from learner import Learner
from oracle import DEVICE, assert_same_gradients, gradients, noise, stock_inputs, stock_logp, stock_model
from policy import Processor
from random_models import FAMILIES, RELATIVES
from rollout import MIN_STAGE, plain_rollout, rollout
from settings import Settings

PARTS = [  # Qwen's tower cuts the first two pictures into windows of several sizes
    [noise(170, 140), "Which caption?"],
    ["First image: ", noise(60, 200, 1), " Second image: ", noise(90, 90, 2), "Which image best matches it?"],
    ["No image."],
]


@pytest.fixture(autouse=True)
def gpu_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "for_gpu", lambda device: True)


def policy_and_prompts(folder, **flags):
    policy = Learner(Settings(folder, **flags), Processor(folder, 170 * 170), DEVICE).policy
    return policy, [policy.processor.prompt(parts) for parts in PARTS]


@pytest.mark.parametrize("recompute", ["off", "on"])
@pytest.mark.parametrize("family", [*FAMILIES, *RELATIVES])
def test_log_probs_and_gradients_are_the_stock_forwards(tiny, family, recompute):
    policy, prompts = policy_and_prompts(tiny(family), recompute=recompute)
    model = stock_model(tiny(family))
    asked = [(0, 1), (0, 40), (0, 5), (1, 33), (1, 70), (2, 2)]  # a prompt, and its completion's length
    completions = [list(range(100 + n, 100 + n + length)) for n, (_, length) in enumerate(asked)]
    ours = policy([prompts[index] for index, _ in asked], completions)
    for n, ((index, length), tokens) in enumerate(zip(asked, completions, strict=True)):
        stock = stock_logp(model, policy.processor.stock, PARTS[index], tokens)
        assert ours[n, :length].tolist() == approx(stock.tolist(), abs=1e-4)
        ((n - 2.5) * stock.sum()).backward()
    (ours.sum(1) @ (torch.arange(6, device=DEVICE) - 2.5)).backward()
    assert_same_gradients(gradients(policy.model), gradients(model))
    assert "forward" in vars(policy.model.get_decoder().layers[0].self_attn)  # it did not just fall back


@pytest.mark.parametrize("family", [*FAMILIES, *RELATIVES])
def test_the_rollout_is_the_plain_one_while_the_cache_grows_and_lanes_drop_out(tiny, family, monkeypatch):
    monkeypatch.setitem(MIN_STAGE, DEVICE.type, 3)
    monkeypatch.setattr(bundles, "SPACING", 8)
    shapes, lay_out = [], bundles.Bundles.lay_out
    monkeypatch.setattr(bundles.Bundles, "lay_out", lambda *given: shapes.append(given[2]) or lay_out(*given))
    policy, prompts = policy_and_prompts(tiny(family), freeze_vision=True)
    policy.stops = set()
    limits = [14, 1, 5, 9, 3, 2, 6, 6, 1, 12, 2, 3, 3, 1, 2]
    for seeds, group_size in (([1, 2, 3], 5), (None, 1)):
        groups = rollout(policy, prompts, limits[: 3 * group_size], group_size, seeds)
        for prompt, seed, group in zip(prompts, seeds or [None] * 3, groups, strict=True):
            longest = max(len(completion.tokens) for completion in group)
            for ours, plain in zip(group, plain_rollout(policy, prompt, longest, group_size, seed), strict=True):
                assert ours.tokens == plain.tokens[: len(ours.tokens)]
                assert ours.logp == approx(plain.logp[: len(ours.tokens)], abs=1e-3)
        assert [len(completion.tokens) for group in groups for completion in group] == limits[: 3 * group_size]
    assert all(len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True))  # each of B, W and S changed


def test_an_adapted_layer_and_its_gradients_are_loras():
    torch.manual_seed(0)
    layer = lora.LoraLinear(torch.nn.Linear(6, 5), 2, torch.Generator())
    torch.nn.init.normal_(layer.lora_b)
    kernels.install(layer, DEVICE)
    x = torch.randn(3, 4, 6, requires_grad=True)
    outputs = layer(x), lora.LoraLinear.forward(layer, x)
    results = [(y, torch.autograd.grad(y.square().sum(), (x, layer.lora_a, layer.lora_b))) for y in outputs]
    torch.testing.assert_close(*results)
    with lora.adapters_off(layer):
        torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)


def test_an_unknown_module_keeps_its_forward_and_the_stock_forward_still_runs(tiny):
    model, parts = stock_model(tiny("qwen")), PARTS[0]
    norm = model.get_decoder().norm
    norm.__class__ = type("DoublingNorm", (type(norm),), {"forward": lambda self, x: 2 * x})
    inputs = stock_inputs(Processor(tiny("qwen")).stock, parts)
    expected = model(**inputs).logits
    kernels.install(model, DEVICE)
    torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("family", [*FAMILIES, *RELATIVES])
def test_a_frozen_tower_takes_what_its_cache_lacks_in_one_call(tiny, family, monkeypatch):
    policy, prompts = policy_and_prompts(tiny(family), freeze_vision=True)
    pictures = [*prompts[1].pictures, *prompts[0].pictures]
    expected = torch.cat([policy.tower([picture])[0] for picture in pictures])
    calls, tower = [], policy.tower
    policy.tower = lambda pictures: calls.append(len(pictures)) or tower(pictures)
    policy.features_of(pictures[1:2])
    monkeypatch.setattr(policy_module, "FEATURE_CACHE_BYTES", 1)  # smaller than a batch
    torch.testing.assert_close(policy.features_of(pictures), expected, atol=1e-4, rtol=1e-4)
    assert calls == [1, 2] and len(policy.features) == 1


def test_compiled_decoding_on_a_cpu_drops_lanes_without_compiling_for_each_shape(tiny, monkeypatch):
    monkeypatch.setattr(kernels, "for_gpu", lambda device: False)
    monkeypatch.setitem(MIN_STAGE, "cuda", 5)
    policy, prompts = policy_and_prompts(tiny("smolvlm"), freeze_vision=True)
    policy.stops = set()
    lanes, compiled, feed = [], [], decoding.Lanes.feed
    monkeypatch.setattr(decoding.Lanes, "feed", lambda *given: lanes.append(len(given[2])) or feed(*given))
    limits = [14, 14, 14, 14, 14, 14, 14, 9, 9, 3, 3, 3]
    with torch.compiler.set_stance("default", force_backend=lambda graph, _: compiled.append(graph) or graph):
        fast = sum(rollout(policy, prompts, limits, 4, [0, 1, 2], compile=True), [])
    assert lanes == [12] * 5 + [9] * 5 + [7] * 3 and len(compiled) == 2  # once fixed, once symbolic
    plain = sum(rollout(policy, prompts, limits, 4, [0, 1, 2]), [])
    assert [completion.tokens for completion in fast] == [completion.tokens for completion in plain]
