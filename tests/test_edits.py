"""Natural edits to the algorithm: each works, or fails with a sentence that says why."""

from dataclasses import replace

import pytest
import torch
from pytest import approx

import fsdp
import lora
import tasks
import train
from helpers import exit_codes, flags, run_ranks, start_ranks
from learner import Learner, Sample
from oracle import DEVICE, assert_same_gradients, gradients, noise, stock_logp, stock_model
from policy import Processor
from random_models import FAMILIES
from rollout import rollout
from settings import Settings

PARTS = [noise(60, 60), "Which?"]


def learner_and_prompt(model, device=DEVICE, **changes):
    learner = Learner(Settings(model, max_grad_norm=1e9, **changes), Processor(model, 16384), device)
    return learner, learner.policy.processor.prompt(PARTS)


def test_an_advantage_for_each_token_goes_through_the_update(tiny):
    learner, prompt = learner_and_prompt(tiny("qwen"))
    model, found = stock_model(tiny("qwen")), {}
    learner.optimizer.register_step_pre_hook(lambda *_: found.update(gradients(learner.policy.model)))
    cases = [([40, 41, 2], [1.0, -2.0, 0.5]), ([50, 2], torch.tensor([0.0, 3.0])), ([60, 61, 62], -1.0)]
    for tokens, advantage in cases:
        logp = stock_logp(model, learner.policy.processor.stock, PARTS, tokens)
        (-logp * torch.as_tensor(advantage).to(DEVICE)).sum().backward()
    train.grpo_update(learner, Settings(""), [Sample(prompt, tokens, 1.0, each) for tokens, each in cases], lr=0.0)
    assert_same_gradients(found, gradients(model))
    with pytest.raises(ValueError, match=r"3 tokens has advantages of shape \[2\]"):
        train.grpo_update(learner, Settings(""), [Sample(prompt, [40, 41, 2], 1.0, [1.0, 2.0])], lr=0.0)


def change_the_policy_during_a_run(model):
    with fsdp.ranks() as device:
        learner, prompt = learner_and_prompt(model, device, dtype="bf16", beta=0.1)
        learner.policy.temperature, learner.policy.stops = 0.25, set()
        with learner.sampler() as policy:
            assert policy is not learner.policy and policy.stops == set()
            [[completion]] = rollout(policy, [prompt], 4, seeds=[0])
        expected = stock_logp(stock_model(model), policy.processor.stock, PARTS, completion.tokens, temperature=0.25)
        assert completion.logp == approx(expected.tolist(), abs=0.1)
        batch = [Sample(prompt, completion.tokens, 1.0)]
        assert learner.reference_logp(batch)[0].tolist() == approx(expected.tolist(), abs=0.1)

        learner, _ = learner_and_prompt(model, device, dtype="bf16", lora_rank=2)
        with lora.adapters_off(learner.policy), learner.sampler() as policy:
            assert {layer.enabled for layer in policy.modules() if isinstance(layer, lora.LoraLinear)} == {False}


def test_what_is_set_on_the_policy_reaches_the_samplers_copy_and_the_reference(tiny):
    run_ranks(1, change_the_policy_during_a_run, tiny("qwen", spread=0.05))


def test_settings_may_change_from_step_to_step(tiny):
    learner, _ = learner_and_prompt(tiny("qwen"), max_new_tokens=3)
    questions = [tasks.Question("", "", ("Which?",), "A")]
    _, [group] = train.grpo_step(learner, replace(learner.settings, temperature=1e-3), questions, [0], lr=0.0)
    assert len(set(group.texts)) == 1
    learner.policy.temperature = 1.0  # the other way to change it, which unchanged settings must not undo
    _, [group] = train.grpo_step(learner, learner.settings, questions, [0], lr=0.0)
    assert len(set(group.texts)) > 4
    with pytest.raises(ValueError, match="keeps no reference"):
        train.grpo_step(learner, replace(learner.settings, beta=0.1), questions, [0], lr=0.0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("order", ["f0 b0", "f0 b0 f1 b1", "f0 f1 b0 b1", "f0 l0 f1 b1", "f0 f1 b0 l1"])
def test_a_plain_backward_after_encode_reaches_the_tower(tiny, family, order):
    """f is a forward pass, b its loss.backward() and l learner.backward(loss)."""
    learner, prompt = learner_and_prompt(tiny(family))
    model, losses = stock_model(tiny(family)), {}
    learner.encode([prompt])
    for action, number in order.split():
        tokens = [40 + int(number), 2]
        if action == "f":
            losses[number] = learner.policy([prompt], [tokens]).sum()
            stock_logp(model, learner.policy.processor.stock, PARTS, tokens).sum().backward()
        else:
            (torch.Tensor.backward if action == "b" else learner.backward)(losses[number])
    assert_same_gradients(gradients(learner.policy.model), gradients(model))


def test_stepping_the_optimizer_oneself_leaves_no_stale_features(tiny):
    learner, prompt = learner_and_prompt(tiny("qwen"))
    before = [parameter.clone() for parameter in learner.parameters]
    learner.encode([prompt, learner.policy.filler])
    learner.backward(learner.logp([Sample(prompt, [40, 2], 1.0)]).sum())
    learner.optimizer.step()
    assert not learner.policy.features and not any(map(torch.equal, before, learner.parameters))


SKIPS = {  # an edit of train.py that only rank 1 acts on, and the two calls that the ranks then come to
    "a step": ("        if step > run.first_step:", "sampler()", "the end of step 1"),
    "a micro-batch": ("            logp = learner.logp(batch)  # every rank; [n, T]\n", "forward", "optimizer_step()"),
    "a backward pass": ("            learner.backward(loss)  # every rank\n", "a backward pass", "optimizer_step()"),
    "a validation batch": ("            if stopping():", "stopping()", "summarise_validation()"),
}


def train_with_a_continue(before, argv):
    with open(train.__file__) as file:
        source = file.read()
    indent = " " * (len(before) - len(before.lstrip()))
    assert source.count(before) == 1
    condition = "fsdp.rank() == 1" + " and step == 1" * ("run." in before)
    exec(source.replace(before, f"{indent}if {condition}: continue\n{before}"), vars(train))
    train.main(argv)


@pytest.mark.parametrize("skipped", SKIPS)
def test_a_continue_on_one_rank_stops_all_and_names_both_calls(tiny, scene_file, tmp_path, skipped):
    before, *calls = SKIPS[skipped]
    argv = flags(tiny("qwen"), scene_file, tmp_path / "run")
    assert exit_codes(start_ranks(2, train_with_a_continue, before, argv, log=tmp_path / "log")) == [1, 1]
    for rank in (0, 1):
        printed = (tmp_path / f"log-{rank}").read_text()
        assert all(words in printed.split("the ranks are out of step")[1] for words in [*calls, "continue"])
