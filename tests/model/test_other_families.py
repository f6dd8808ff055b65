"""Any model that transformers loads, under the plain policy, held to the stock forward and to generate()."""

import functools
import shutil

import pytest
import torch
import transformers
from pytest import approx

import ask
import evaluate
import other_families
from cr3.fast.choice import load_for_inference, load_policy
from cr3.model.prompts import Processor
from helpers import assert_same_run, flags, history, run_ranks, train_with_random_reward, write_lines
from oracle import DEVICE, assert_same_gradients, gradients, noise, stock_generate, stock_logp, stock_model
from rollout import rollout

QUESTIONS = [[noise(90, 60), "Which?"], ["No image here, but more words."], [noise(60, 60, 1), "or", noise(40, 99, 2)]]
SHORT = "--steps 2 --batch-size 3 --val-size 2 --save-every 1"
every_family = pytest.mark.parametrize("family", other_families.FAMILIES)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: other_families.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def rows(tmp_path):
    """With no image, one or two."""
    for number in range(12):
        noise(50 + 9 * number, 60, number).save(tmp_path / f"{number}.png")
    images = [[f"{number}.png", f"{number + 6}.png"][: number % 3] for number in range(6)]
    records = [{"images": each, "prompt": "Which? " * (n + 1), "answer": "A"} for n, each in enumerate(images)]
    return write_lines(tmp_path / "rows.jsonl", records)


@every_family
def test_a_padded_batch_has_the_log_probs_and_the_gradient_of_each_prompt_alone(folder_of, family, capsys):
    policy = load_policy(Processor(folder_of(family)), DEVICE, torch.float32).to(DEVICE)
    said = capsys.readouterr().out
    assert "Using the plain policy" in said and "enlarges" not in said
    completions = [[40, 41, 42, 43, 44, 45, 46, 47, 2], [50], [60, 61, 2]]
    ours = policy.logp([policy.processor.prompt(parts) for parts in QUESTIONS], completions, 0.7)
    ours.sum().backward()

    model = stock_model(folder_of(family))
    for parts, tokens, row in zip(QUESTIONS, completions, ours, strict=True):
        theirs = stock_logp(model, policy.processor.stock, parts, tokens, 0.7)
        assert row[: len(tokens)].tolist() == approx(theirs.tolist(), abs=2e-4)
        theirs.sum().backward()
    assert_same_gradients(gradients(policy.model), gradients(model), 1e-3)
    assert policy.processor.reply("A")[-1] == 2


@every_family
def test_greedy_replies_equal_generates_and_samples_have_their_log_probs(folder_of, family):
    policy = load_for_inference(Processor(folder_of(family)), DEVICE, torch.float32)
    model, stock = stock_model(folder_of(family)), policy.processor.stock
    prompts = [policy.processor.prompt(parts) for parts in QUESTIONS]
    for parts, [reply] in zip(QUESTIONS, rollout(policy, prompts, [12, 3, 9]), strict=True):
        assert reply.tokens == stock_generate(model, stock, parts, len(reply.tokens))
    for parts, group in zip(QUESTIONS, rollout(policy, prompts, [9, 2, 4, 8, 1, 9], 2, [1, 2, 3]), strict=True):
        for each in group:
            assert each.logp == approx(stock_logp(model, stock, parts, each.tokens).tolist(), abs=2e-4)


@every_family
def test_it_trains_resumes_exports_evaluates_and_answers(folder_of, family, rows, tmp_path):
    run, again = tmp_path / "run", tmp_path / "again"
    train_with_random_reward(flags(folder_of(family), rows, run, f"{SHORT} --recompute on --keep 3"))
    assert max(line.get("grad_norm", 0) for line in history(run)) > 0
    assert max(line.get("logprob_gap", 0) for line in history(run)) < 1e-4
    shutil.copytree(run, again, ignore=shutil.ignore_patterns("step-2", "model"))
    train_with_random_reward(flags(folder_of(family), rows, again, f"{SHORT} --recompute on --resume"))
    assert_same_run(run, again)

    policy = load_for_inference(Processor(f"{run}/checkpoints/step-2"), DEVICE, torch.float32)
    stock = transformers.AutoProcessor.from_pretrained(run / "model")
    policy.processor.start_replies(think=False)
    ours = policy.logp([policy.processor.prompt(QUESTIONS[0])], [[40, 2]])[0].tolist()
    assert ours == approx(stock_logp(stock_model(run / "model"), stock, QUESTIONS[0], [40, 2]).tolist(), abs=2e-4)
    model = [f"--model={run}/model", "--max-new-tokens=2"]
    evaluate.main([*model, f"--benchmark=questions={rows}", f"--out={tmp_path}/eval"])
    ask.main([*model, f"--image={tmp_path}/0.png", "--prompt=What?"])


@every_family
def test_two_ranks_adapters_a_frozen_tower_and_bf16(folder_of, family, rows, tmp_path):
    variants = {"full": "", "lora": "--lora-rank 2 --beta 0.1", "frozen": "--freeze-vision --dtype bf16 --recompute on"}
    for name, more in variants.items():
        steps = []
        for ranks in (1, 2):
            out = tmp_path / f"{name}-{ranks}"
            argv = flags(folder_of(family), rows, out, f"{SHORT} --steps 1 {more}")
            train_with_random_reward(argv) if ranks == 1 else run_ranks(2, train_with_random_reward, argv)
            steps += [line for line in history(out) if "grad_norm" in line]
        one, two = steps
        assert one["grad_norm"] > 0 and two["logprob_gap"] < 0.1
        assert name == "frozen" or two["grad_norm"] == approx(one["grad_norm"], rel=1e-3)


def test_a_processor_that_enlarges_is_named(folder_of, capsys):
    policy = load_policy(Processor(folder_of("gemma3"), 100 * 100), DEVICE, torch.float32)
    assert (
        "shrunk to 10,000 pixels, but this model's processor then enlarges them, to 28,224" in capsys.readouterr().out
    )
    assert policy.processor.fit(noise(400, 100)).size == (200, 50)
