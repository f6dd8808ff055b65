"""Natural edits to the algorithm: each works, or fails with a sentence that says why."""

import functools
import importlib
import sys
from dataclasses import replace

import pytest
import torch
from pytest import approx
from test_docs import edited

import tasks
import train
from cr3 import launch
from cr3.errors import UserError
from cr3.fast.choice import load_policy
from cr3.model import lora
from cr3.model.prompts import Processor
from cr3.training.batches import Batch, Sample
from cr3.training.learner import Learner
from cr3.training.settings import Settings
from helpers import ROOT, exit_codes, export, flags, history, lines, run_ranks, start_ranks, teach, write_lines
from oracle import DEVICE, assert_same_gradients, gradients, noise, stock_logp, stock_model
from policy import Policy
from random_models import FAMILIES
from rollout import rollout

PARTS = [noise(60, 60), "Which?"]


def learner_and_prompt(model, device=DEVICE, **changes):
    learner = Learner(Settings(model, **changes), Processor(model, 16384), device)
    return learner, learner.policy.processor.prompt(PARTS)


def test_an_advantage_for_each_token_goes_through_the_update(tiny):
    learner, prompt = learner_and_prompt(tiny("qwen"))
    model, found = stock_model(tiny("qwen")), {}
    learner.optimizer.register_step_pre_hook(lambda *_: found.update(gradients(learner.policy.model)))
    cases = [([40, 41, 2], [1.0, -2.0, 0.5]), ([50, 2], torch.tensor([0.0, 3.0])), ([60, 61, 62], -1.0)]
    for tokens, advantage in cases:
        logp = stock_logp(model, learner.policy.processor.stock, PARTS, tokens)
        (-logp * torch.as_tensor(advantage).to(DEVICE)).sum().backward()
    train.grpo_update(
        learner, Settings("", max_grad_norm=1e9), [Sample(prompt, tokens, 1.0, each) for tokens, each in cases], lr=0.0
    )
    assert_same_gradients(found, gradients(model))
    with pytest.raises(ValueError, match=r"3 tokens has advantages of shape \[2\]"):
        train.grpo_update(learner, Settings(""), [Sample(prompt, [40, 41, 2], 1.0, [1.0, 2.0])], lr=0.0)


def change_the_policy_during_a_run(model):
    with launch.ranks() as device:
        learner, prompt = learner_and_prompt(model, device, dtype="bf16", beta=0.1)
        learner.policy.stops = {3, 4}
        with learner.sampler() as policy:
            assert policy is not learner.policy and policy.stops == {3, 4}
            [[completion]] = rollout(policy, [prompt], 4, seeds=[0], temperature=0.25)
        expected = stock_logp(stock_model(model), policy.processor.stock, PARTS, completion.tokens, temperature=0.25)
        assert completion.logp == approx(expected.tolist(), abs=0.1)
        batch = Batch([Sample(prompt, completion.tokens, 1.0)], device)
        assert learner.reference_logp(batch, 0.25)[0].tolist() == approx(expected.tolist(), abs=0.1)

        learner, _ = learner_and_prompt(model, device, dtype="bf16", lora_rank=2)
        with lora.adapters_off(learner.policy), learner.sampler() as policy:
            assert {layer.enabled for layer in policy.modules() if isinstance(layer, lora.LoraLinear)} == {False}


def test_what_is_set_on_the_policy_reaches_the_samplers_copy_and_the_reference(tiny):
    run_ranks(1, change_the_policy_during_a_run, tiny("qwen", spread=0.05))


def test_settings_may_change_from_step_to_step(tiny):
    learner, _ = learner_and_prompt(tiny("qwen"))
    settings = Settings("", max_new_tokens=3)
    questions = [tasks.Question("", "", ("Which?",), "A")]
    _, [cold] = train.grpo_step(learner, replace(settings, temperature=1e-3), questions, [0], lr=0.0)
    _, [warm] = train.grpo_step(learner, settings, questions, [0], lr=0.0)
    assert len({each.text for each in cold.completions}) == 1 and len({each.text for each in warm.completions}) > 4
    with pytest.raises(UserError, match="keeps no reference"):
        train.grpo_step(learner, replace(settings, beta=0.1), questions, [0], lr=0.0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("order", ["f0 b0", "f0 b0 f1 b1", "f0 f1 b0 b1"])
def test_backward_passes_in_any_order_reach_a_shared_tower(tiny, family, order):
    """f is a forward pass, and b its loss.backward(). The optimizer is stepped directly."""
    learner, prompt = learner_and_prompt(tiny(family))
    model, losses, found = stock_model(tiny(family)), {}, {}
    learner.optimizer.register_step_pre_hook(lambda *_: found.update(gradients(learner.policy.model)))
    with learner.sampler(for_update=True) as policy:
        rollout(policy, [prompt, learner.filler.prompt], 1)
    assert learner.features.graphs
    for action, number in order.split():
        tokens = [40 + int(number), 2]
        if action == "f":
            losses[number] = learner.policy.logp([prompt], [tokens]).sum()
            stock_logp(model, learner.policy.processor.stock, PARTS, tokens).sum().backward()
        else:
            losses[number].backward()
    learner.optimizer.step()
    assert_same_gradients(found, gradients(model))
    assert not learner.features.kept


EDITS = {  # a file, a line of it, and what a researcher might write in its place
    "the batch's deviation": ("grpo.py", "centred / (variance.sqrt() + 1e-4)", "centred / (rewards.std() + 1e-4)"),
    "stopping at </answer>": (
        "rollout.py",
        "completion.stopped = token in policy.stops",
        'completion.stopped = token in policy.stops or "</answer>" in policy.text(completion.tokens)',
    ),
    "top-p": ("rollout.py", None, None),  # as docs/changing.md has it
}


def first_step_after(edit, argv):
    if edit:
        name, old, new = EDITS[edit]
        source = (ROOT / name).read_text()
        assert old is None or source.count(old) == 1
        exec(source.replace(old, new) if old else edited("Top-p", name), vars(sys.modules[name.removesuffix(".py")]))
        importlib.reload(train)
    train.main(argv)


@pytest.fixture(scope="module")
def first_steps(tmp_path_factory, tiny):
    """Of a model that is right on some questions more often than on others, and goes on after its answer."""
    folder = tmp_path_factory.mktemp("edits")
    learner, _ = learner_and_prompt(tiny("qwen", spread=0.05), freeze_vision=True)
    replies = [f"<answer>{answer}</answer> First" for answer in "AAAB"]
    for step in range(30):
        question = tasks.Question("", "", ("Which?",), "")
        teach(learner, [question], [replies], "", lr=0.01 * (1 - step / 30))
    export(folder / "model", learner.policy.model, learner.policy.processor)
    data = write_lines(folder / "q.jsonl", [{"prompt": "Which?", "answer": answer} for answer in "ABAB"])

    @functools.cache
    def first_step(edit, policy):
        more = f"--steps 1 --val-size 0 --group-size 16 --max-new-tokens 12 --instruction= --overwrite {policy}"
        run_ranks(1, first_step_after, edit, flags(folder / "model", data, folder / "run", more))
        return history(folder / "run")[0]

    return first_step


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_training_and_alike_on_both_policies(first_steps, edit):
    before, fast, plain = first_steps(None, ""), first_steps(edit, ""), first_steps(edit, "--plain")
    assert fast["grad_norm"] != approx(before["grad_norm"], rel=0.005) and before["grad_norm"] > 0
    for key in ("grad_norm", "length", "reward", "entropy"):
        assert plain[key] == approx(fast[key], rel=1e-4)
        assert first_steps(None, "--plain")[key] == approx(before[key], rel=1e-4)


def train_after_an_edit_of_the_policy(edit, argv):
    forward = Policy.forward
    Policy.forward = lambda *arguments: {"logp": edit(forward(*arguments)["logp"])}
    train.main(argv)


def doubled(logp):
    return 2 * logp


def with_a_doubled_gradient(logp):
    return 2 * logp - logp.detach()


@pytest.mark.parametrize(("edit", "loss"), [(doubled, 2), (with_a_doubled_gradient, 1)])
def test_after_an_edit_of_the_plain_policy_the_run_says_so_and_uses_it(tiny, scene_file, tmp_path, edit, loss):
    argv = flags(tiny("qwen"), scene_file, tmp_path / "run", "--method sft --steps 1 --val-size 0 --overwrite")
    train.main(argv)
    [before] = history(tmp_path / "run")
    run_ranks(1, train_after_an_edit_of_the_policy, edit, argv, log=tmp_path / "log")
    [after] = history(tmp_path / "run")
    assert [after["loss"], after["grad_norm"]] == approx([loss * before["loss"], 2 * before["grad_norm"]], rel=1e-4)
    assert "Using the plain policy, since the fast one disagrees" in (tmp_path / "log-0").read_text()
    assert '"plain": true' in (tmp_path / "run/config.json").read_text()


def without_the_towers_gradient(forward, policy, *arguments):
    def cut(module, inputs, output):
        return output.detach()

    with policy.model.model.connector.register_forward_hook(cut):
        return forward(policy, *arguments)


def with_a_steeper_gradient(forward, *arguments):
    logp = forward(*arguments)["logp"]
    return {"logp": 1.5 * logp - 0.5 * logp.detach()}


def with_another_term(forward, *arguments):
    stats = forward(*arguments)
    return stats | {"surprise": -stats["logp"].detach()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (without_the_towers_gradient, "gradient at the tower"),
        (with_a_steeper_gradient, "gradient"),
        (with_another_term, "no surprise"),
    ],
)
def test_the_check_finds_an_edit_that_leaves_the_log_probs_alone(tiny, monkeypatch, capsys, edit, said, dtype):
    forward, processor = Policy.forward, Processor(tiny("smolvlm", spread=0.05))
    assert type(load_policy(processor, DEVICE, dtype)) is not Policy
    monkeypatch.setattr(Policy, "forward", lambda *arguments: edit(forward, *arguments))
    assert type(load_policy(processor, DEVICE, dtype)) is Policy and said in capsys.readouterr().out


def test_a_metric_under_one_of_our_names_is_kept_beside_ours(tiny, scene_file, tmp_path, monkeypatch):
    update, validate, note = train.grpo_update, train.validate, Batch.note
    mine = {"entropy": -1, "step": -2, "reward": -3, "decode_s": -4, "phase": -5}
    monkeypatch.setattr(train, "grpo_update", lambda *arguments: update(*arguments) | mine | {"new": -6})
    monkeypatch.setattr(train, "validate", lambda *arguments: validate(*arguments) | {"mix": -7})
    monkeypatch.setattr(Batch, "note", lambda batch, logp, loss: note(batch, logp, loss, kl=0 * logp - 8))
    train.main(flags(tiny("qwen"), scene_file, tmp_path, "--steps 1 --beta 0.1"))
    _, step, check = lines(tmp_path / "metrics.jsonl")
    assert {name: step[f"own/{name}"] for name in mine} == mine and (step["new"], step["own/kl"]) == (-6, -8)
    assert (step["step"], step["phase"], step["reward"]) == (1, "grpo", 0) and step["kl"] == approx(0, abs=1e-6)
    assert step["entropy"] > 0 and step["decode_s"] > 0
    assert check["own/mix"] == -7 and sum(check["mix"].values()) == approx(1)


SKIPS = {  # an edit of train.py that only rank 1 acts on, and the two calls that the ranks then come to
    "a step": ("            if step > run.first_step:", "sampler()", "the end of step 1"),
    "a micro-batch": ("            stats = learner.token_stats(batch", "forward", "optimizer_step()"),
    "a backward pass": ("            loss.backward()\n", "a backward pass", "optimizer_step()"),
    "a validation": ("            if run.validation_is_due(step):", "sampler()", "the end of step 0"),
}


def train_with_a_continue(before, argv):
    with open(train.__file__) as file:
        source = file.read()
    indent = " " * (len(before) - len(before.lstrip()))
    assert source.count(before) == 1
    condition = "fsdp.rank() == 1" + " and step == 1" * ("first_step" in before)
    exec(source.replace(before, f"{indent}if {condition}: continue\n{before}"), vars(train))
    train.main(argv)


@pytest.mark.parametrize("skipped", SKIPS)
def test_a_continue_on_one_rank_stops_all_and_names_both_calls(tiny, scene_file, tmp_path, skipped):
    before, *calls = SKIPS[skipped]
    argv = flags(tiny("qwen"), scene_file, tmp_path / "run")
    assert exit_codes(start_ranks(2, train_with_a_continue, before, argv, log=tmp_path / "log")) == [1, 1]
    printed = (tmp_path / "log-0").read_text()
    assert all(words in printed.split("the ranks are out of step")[1] for words in [*calls, "continue"])
