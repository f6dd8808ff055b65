"""The stand-in GPU catches what a real one would, and the commands run on it. Each test has a process of its own."""

import json
import shutil

import pytest
import torch
from pytest import approx

import evaluate
import random_models
import rollout
import stand_in
from cr3.fast.choice import load_for_inference
from cr3.model.prompts import Processor
from helpers import assert_same_run, flags, history, run_ranks, train_with_random_reward
from oracle import noise
from stand_in.dry_run import dry_run

SHORT = "--steps 2 --batch-size 2 --group-size 6 --max-new-tokens 3 --val-size 1 --save-every 1 --resume"


def policy_and_prompts(model):
    processor = Processor(model, 16384)
    policy = load_for_inference(processor, stand_in.install(), torch.float32)
    policy.stops = set()
    return policy, [processor.prompt([noise(60, 60 + n), "What?" * n]) for n in (1, 9)]


def count_by_hand():
    gpu = stand_in.install()
    with stand_in.measure() as used:
        x = torch.ones(1000).to(gpu)
        y = (x.view(10, 100).T * 2).sum(0)
        assert y.tolist() == [200] * 10
        del x
    assert used.launches == {"copy_": 2, "mul": 1, "sum": 1}
    assert [place.split(" ", 1)[1] for place in used.waits] == ["copy to the device", "copy to the host"]
    assert (used.peak, used.live) == (4000 + 4000 + 40, 40)


def test_launches_waits_and_bytes_are_those_counted_by_hand():
    run_ranks(1, count_by_hand)


def seed_faults_in_sampling(model):
    policy, prompts = policy_and_prompts(model)
    choose = rollout.choose

    def waits(tokens):
        with stand_in.measure() as used:
            rollout.rollout(policy, prompts, tokens, 2, [0, 1])
        return used.waits.total()

    waits(2)  # fills the tower's cache
    assert waits(14) == waits(4)
    rollout.choose = lambda logp, uniform: choose(logp, uniform if logp.isfinite().all() else -uniform)
    assert waits(14) == waits(4) + 10

    rollout.choose = lambda logp, uniform: choose(logp + torch.zeros(logp.shape[1]), uniform)
    with pytest.raises(RuntimeError, match="one device"):
        waits(2)


def test_it_catches_a_wait_in_the_decode_loop_and_a_tensor_left_on_the_cpu(tiny):
    run_ranks(1, seed_faults_in_sampling, tiny("qwen"))


def fall_into_the_traps_of_graphs():
    gpu = stand_in.install()
    x, total, factor = torch.ones(2, device=gpu), torch.zeros(2, device=gpu), 3
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    y = x * factor
    total += y
    graph.capture_end()
    assert y.isnan().all() and total.tolist() == [0, 0]  # a capture computes nothing

    factor = 5
    x.fill_(2)
    with stand_in.measure() as used:
        graph.replay()
    assert used.launches == {"graph": 1} and y.tolist() == total.tolist() == [6, 6]

    x = x + 1  # new memory, and the old is freed
    with pytest.raises(RuntimeError, match="a stale graph"):
        graph.replay()
    torch.cuda.CUDAGraph().capture_begin()
    with pytest.raises(RuntimeError, match="while a graph is being captured"):
        x.sum().item()


def test_it_catches_a_stale_graph_and_a_wait_in_a_capture():
    run_ranks(1, fall_into_the_traps_of_graphs)


def train_resume_and_evaluate(model, data, folder, more):
    def train(name):
        train_with_random_reward(flags(model, data, folder / name, f"{SHORT} {more}"))

    stand_in.install()
    with stand_in.measure() as used:
        train("whole")
    assert (used.launches["graph"] > 0) == (not more)
    shutil.copytree(folder / "whole", folder / "resumed", ignore=shutil.ignore_patterns("model", "step-2"))
    train("resumed")
    with stand_in.measure() as used:
        asked = f"--model {folder}/whole/model --benchmark triplets={data} --limit 4 --max-new-tokens 3"
        evaluate.main([*asked.split(), "--out", str(folder / "scores")])
    assert used.launches["argmax"] > 0 and used.launches["graph"] > 0


@pytest.mark.parametrize("more", ["", "--lora-rank 2 --beta 0.1 --no-cuda-graphs", "--plain"])
def test_training_validation_resuming_and_evaluation_run_with_a_gpus_defaults(tiny, scene_file, tmp_path, more):
    run_ranks(1, train_resume_and_evaluate, tiny("qwen", spread=0.05), scene_file, tmp_path, more)
    config = (tmp_path / "whole/config.json").read_text()
    assert all(entry in config for entry in ('"gpu"', '"bf16"', '"recompute": "on"', '"token_budget": 8192'))
    before, *steps, after = history(tmp_path / "whole")
    assert "val" in before and "val" in after and len(steps) == 2
    assert all(step["grad_norm"] > 0 and step["logprob_gap"] < 0.03 for step in steps)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    assert json.loads((tmp_path / "scores/results.json").read_text())["triplets"]["questions"] >= 4


def dry_run_two_wide_layers():
    text = random_models.decoder(8192, 32768, 2, 64, 8, vocab_size=150_000)
    config = random_models.make_config("qwen", text, random_models.QWEN_TOWER | {"depth": 1}, tied=False)
    used, _ = dry_run(
        ("qwen", config),
        "--batch-size 8 --group-size 4 --max-new-tokens 3 --no-cuda-graphs --skip-memory-check".split(),
        ranks=4,
    )
    with torch.device("meta"):
        parameters = random_models.hf.AutoModelForImageTextToText.from_config(config).num_parameters()
    assert parameters > 4e9
    for phase in used.values():  # a quarter of each fp32 parameter and of Adam's two moments
        assert phase.live == approx(12 * parameters / 4, rel=0.01)
    assert used["validation"].peak > used["start"].live + 2 * parameters  # the sampler's whole bf16 copy
    assert used["step"].launches["_fused_adamw_"] > 0


def test_a_dry_run_holds_one_ranks_share_of_a_model_too_large_for_this_machine():
    run_ranks(1, dry_run_two_wide_layers)


def fit_with_no_flags(model, ranks, free, more, has_graphs):
    used, settings = dry_run(model, more.split(), ranks, micro_batches=2, free=free)
    assert max(phase.peak for phase in used.values()) < free - 2e9  # CUDA's context and NCCL are not counted
    assert settings.cuda_graphs == has_graphs


@pytest.mark.parametrize(
    "case",
    [
        ("Qwen2.5-VL-3B", 1, 84e9, "", True),
        ("Qwen2.5-VL-3B", 8, 40e9, "", True),
        ("Qwen2.5-VL-7B", 8, 40e9, "", False),
        ("Qwen2.5-VL-3B", 1, 24e9, "--lora-rank 16", True),
    ],
    ids=str,
)
def test_the_papers_models_fit_their_cards_though_no_completion_stops(case):
    run_ranks(1, fit_with_no_flags, *case)
