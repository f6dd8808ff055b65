"""Several real processes over gloo: the same numbers as one, and no hangs."""

import os
import subprocess
import sys
import time

import pytest
import torch
from pytest import approx
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import grpo
import rewards
import train
from cr3 import fsdp, launch, sharding
from cr3.model.prompts import Processor
from cr3.training.batches import Sample
from cr3.training.learner import Learner
from cr3.training.settings import Settings
from helpers import (
    ON_CPU,
    ROOT,
    command,
    exit_codes,
    export,
    flags,
    free_port,
    history,
    lines,
    run_ranks,
    start_ranks,
    torchrun,
    train_with_random_reward,
    weights,
    write_lines,
)
from oracle import assert_same_gradients, noise
from random_models import FAMILIES
from rollout import rollout

# Unequal in every way: images, lengths and micro-batches. Each is (images, completions, advantages).
GROUPS = [
    (2, [[40] * 90, [41] * 80, [42, 2]], [1.0, -2.0, 1.0]),
    (1, [[50], [51], [52]], [1.0, 0.5, -1.5]),
    (0, [[60, 2], [61]], [1.0, -1.0]),
]
CASES = {"all": [0, 1, 2], "first tied": [1, 2], "only first": [0], "all tied": []}


def gather_uneven_shards():
    with launch.ranks():
        mesh = init_device_mesh("cpu", (3,))
        for shape in [(6, 2), (7, 2, 3), (4,), (1, 5)]:  # the last two leave a rank with nothing
            for dtype in (torch.float32, torch.bfloat16):
                tensor = torch.arange(torch.Size(shape).numel(), dtype=dtype).view(shape)
                sharded = distribute_tensor(tensor, mesh, [Shard(0)])
                with torch.profiler.profile() as profile:
                    torch.testing.assert_close(sharding.whole(sharded), tensor, rtol=0, atol=0)
                calls = {event.name for event in profile.events() if "c10d" in event.name}
                assert calls == {"c10d::allgather_"}, calls


def test_shards_are_joined_without_the_collective_that_corrupts_gloos_heap():
    run_ranks(3, gather_uneven_shards)


def sample_on_one_rank(model):
    with launch.ranks() as device:
        learner = Learner(Settings(model, dtype="bf16", lora_rank=2), Processor(model, 16384), device)
        with torch.profiler.profile() as profile, learner.sampler() as sampler:
            for lent, own in zip(sampler.parameters(), learner.policy.parameters(), strict=True):
                assert (lent is own) != own.requires_grad
                if own.requires_grad:
                    assert torch.equal(lent, own.to_local().bfloat16())
        assert not [event.name for event in profile.events() if "c10d" in event.name]


def test_one_cpu_rank_lends_its_frozen_weights_and_makes_no_collective(tiny):
    run_ranks(1, sample_on_one_rank, tiny("qwen"))


def end_the_warmup_in_bf16(model):
    with launch.ranks() as device:
        learner = Learner(Settings(model, dtype="bf16", beta=0.1, format_warmup=1), Processor(model, 16384), device)
        trained = learner.policy.model.lm_head.weight
        trained.detach().add_(1.0)
        learner.end_warmup()
        assert torch.equal(sharding.whole(learner.reference.model.lm_head.weight), sharding.whole(trained).bfloat16())


def test_on_one_rank_the_reference_takes_the_warmed_up_weights(tiny):
    run_ranks(1, end_the_warmup_in_bf16, tiny("qwen"))


def save_gradients(model, changes, file):
    with launch.ranks() as device:
        settings, found = Settings(model, token_budget=64, **changes), {}
        learner = Learner(settings, Processor(model, 16384), device)
        learner.optimizer.register_step_pre_hook(
            lambda *_: found.update(
                {
                    case: {
                        n: sharding.whole(w.grad).clone()
                        for n, w in learner.policy.named_parameters()
                        if w.grad is not None
                    }
                }
            )
        )
        torch.nn.utils.clip_grad_norm_ = lambda *_: torch.ones(())  # clipping would hide a wrong scale
        for case, untied in CASES.items():  # noqa: B007
            samples = []
            for index in fsdp.my_share(range(3)):
                images, completions, advantages = GROUPS[index]
                prompt = learner.policy.processor.prompt([*(noise(50, 70 + n, index) for n in range(images)), "Which?"])
                weights = [1 / (8 * len(tokens)) for tokens in completions]
                samples += [
                    Sample(prompt, *each)
                    for each in zip(completions, weights, advantages, strict=True)
                    if index in untied
                ]
            train.grpo_update(learner, settings, samples, lr=0.0)
        if fsdp.world_size() > 1:
            assert all(isinstance(w, DTensor) and w.dtype == torch.float32 for w in learner.parameters)
            assert all(
                isinstance(w, DTensor) for w in (learner.reference or learner.policy).model.get_decoder().parameters()
            )
        if fsdp.rank() == 0:
            torch.save(found, file)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {"recompute": "on"}) for family in FAMILIES),
        ("qwen", {"beta": 0.1}),
        ("smolvlm", {"plain": True, "recompute": "on"}),
        ("smolvlm", {"freeze_vision": True}),
        ("internvl", {"lora_rank": 2, "beta": 0.1, "recompute": "on"}),
        ("qwen", {"lora_rank": 2, "lora_layers": 1, "recompute": "on"}),
    ],
)
def test_one_two_and_three_ranks_get_the_same_gradient(tiny, tmp_path, family, changes):
    for count in (1, 2, 3):
        run_ranks(count, save_gradients, tiny(family, tied=family == "qwen"), changes, tmp_path / str(count))
    one, *others = (torch.load(tmp_path / str(count)) for count in (1, 2, 3))
    for other in others:
        for case in ("all", "first tied", "only first"):
            assert_same_gradients(other[case], one[case])
        assert not any(gradient.any() for gradient in other["all tied"].values())


@pytest.mark.parametrize(
    ("count", "more"), [(2, "--batch-size 5 --val-size 5 --format-warmup 1"), (3, "--batch-size 2 --val-size 1")]
)
def test_a_whole_run_is_the_same_on_more_ranks(tiny, scene_file, tmp_path, count, more):
    for ranks in (1, count):
        run_ranks(
            ranks, train_with_random_reward, flags(tiny("qwen"), scene_file, tmp_path / str(ranks), f"{more} --lr 1e-6")
        )
    for one, many in zip(history(tmp_path / "1"), history(tmp_path / str(count)), strict=True):
        assert one.keys() == many.keys()
        for key, value in one.items():
            assert many[key] == (value if key == "phase" else approx(value, rel=1e-3, abs=1e-4)), key
    assert many["val_count"] == dict.fromkeys(many["mix"], 5 if count == 2 else 1)


def test_ranks_sample_differently_from_one_prompt(tiny, tmp_path):
    data = write_lines(tmp_path / "q.jsonl", [{"images": [], "prompt": "Same?", "answer": "A"}] * 2)
    run_ranks(
        2,
        train_with_random_reward,
        flags(tiny("qwen"), data, tmp_path / "run", "--batch-size 2 --steps 1 --val-size 0"),
    )
    first, second = lines(tmp_path / "run/samples.jsonl")
    assert not set(first["completions"]) & set(second["completions"])


@pytest.mark.parametrize(
    ("family", "count", "more"),
    [
        ("qwen", 2, "--beta 0.04"),
        ("internvl", 2, "--lora-rank 2"),
        ("smolvlm", 1, ""),
        ("smolvlm", 2, "--freeze-vision"),
    ],
)
def test_bf16_compute_stays_close_to_fp32(tiny, scene_file, tmp_path, family, count, more):
    model = tiny(family, dtype=torch.bfloat16, spread=0.05)
    for dtype in ("bf16", "fp32"):
        run_ranks(
            count,
            train_with_random_reward,
            flags(
                model,
                scene_file,
                tmp_path / dtype,
                f"{more} --dtype {dtype} --recompute on --format-warmup 1 --steps 2",
            ),
        )
    low, high = history(tmp_path / "bf16"), history(tmp_path / "fp32")
    assert low[0]["grad_norm"] == approx(high[0]["grad_norm"], rel=0.03) and low[0]["grad_norm"] != high[0]["grad_norm"]
    assert all(line["logprob_gap"] < 0.03 and line["clip_fraction"] == 0 for line in low if "reward" in line)
    assert {weight.dtype for weight in weights(tmp_path / "bf16/model").values()} == {torch.bfloat16}


def train_and_export(model, rank, folder):
    with launch.ranks() as device:
        learner = Learner(Settings(model, lora_rank=rank), processor := Processor(model, 20000), device)
        prompt = processor.prompt([noise(90, 200), "Which?"])
        for _ in range(2):
            train.grpo_update(learner, Settings(""), [Sample(prompt, [40, 2], 0.5, 1.0)], lr=0.01)
        with learner.sampler() as policy:
            [[completion]] = rollout(policy, [prompt], 6)
        export(folder, learner.policy.model, processor)
        if fsdp.rank() == 0:
            torch.save((completion.tokens, completion.logp, len(prompt)), f"{folder}.expected")


RELOAD = """
import sys, torch, transformers, oracle
for folder in sys.argv[1:]:
    model, info = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    processor, parts = transformers.AutoProcessor.from_pretrained(folder), [oracle.noise(90, 200), "Which?"]
    tokens, logp, length = torch.load(folder + ".expected")
    assert not any(info.values()) and model.config.architectures == [type(model).__name__], (folder, info)
    assert model.dtype == torch.float32 and model.generation_config.eos_token_id == 2, folder
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == ("True" in folder[-8:]), folder
    assert oracle.stock_inputs(processor, parts)["input_ids"].shape[1] == length, folder
    assert oracle.stock_generate(model, processor, parts, 6) == tokens, folder
    assert (oracle.stock_logp(model, processor, parts, tokens) - torch.tensor(logp)).abs().max() < 1e-4, folder
    print("ok")
assert "policy" not in sys.modules
"""


def test_the_export_loads_with_the_auto_classes_alone(tiny, tmp_path):
    cases = [(family, tied, 0) for family in FAMILIES for tied in (False, True)] + [
        ("qwen", True, 4),
        ("smolvlm", False, 4),
    ]
    folders = [tmp_path / "-".join(map(str, case)) for case in cases]
    for (family, tied, rank), folder in zip(cases, folders, strict=True):
        run_ranks(2, train_and_export, tiny(family, tied=tied), rank, folder)
    assert (
        command([sys.executable, "-c", RELOAD, *folders], ROOT / "tests", {"HF_HUB_OFFLINE": "1"}).split() == ["ok"] * 8
    )


def overflow_on_one_rank(model):
    with launch.ranks() as device:
        learner = Learner(Settings(model), Processor(model), device)
        prompt = learner.filler.prompt
        assert not train.grpo_update(learner, Settings(""), [Sample(prompt, [40], 1.0, 1.0)], lr=0.01)["skipped"]
        before = {name: sharding.whole(t).clone() for name, t in learner.state().items()}
        advantage = float("inf") if fsdp.rank() == 1 else 1.0
        assert train.grpo_update(learner, Settings(""), [Sample(prompt, [40], 1.0, advantage)], lr=0.01)["skipped"]
        for name, tensor in learner.state().items():
            assert torch.equal(sharding.whole(tensor), before[name])
        assert not train.grpo_update(learner, Settings(""), [Sample(prompt, [41], 1.0, 1.0)], lr=0.01)["skipped"]


def test_a_non_finite_gradient_skips_the_step_on_all_ranks(tiny):
    run_ranks(2, overflow_on_one_rank, tiny("qwen"))


def fail_on_rank_one(argv):
    fsdp.PATIENCE = 1
    rewards.score = lambda *_: 1 / 0 if fsdp.rank() == 1 else time.sleep(1000)  # rank 0 is stuck, as under NCCL
    train.main(argv)


def test_a_rank_that_fails_does_not_wait_for_one_that_is_stuck(tiny, scene_file, tmp_path):
    argv = flags(tiny("qwen"), scene_file, tmp_path / "run", "--val-size 0")
    stuck, failing = start_ranks(2, fail_on_rank_one, argv, log=tmp_path / "log")
    assert exit_codes([failing]) == [1] and "ZeroDivisionError" in (tmp_path / "log-1").read_text()
    assert exit_codes([stuck], seconds=0) == [-9]  # as torchrun then does


def fail_inside_an_update(argv):
    loss = grpo.grpo_loss
    grpo.grpo_loss = lambda *given, **named: 1 / 0 if fsdp.rank() == 1 else loss(*given, **named)
    train.main(argv)


def test_an_error_ends_all_ranks_and_is_shown_once(tiny, scene_file, tmp_path):
    bad = write_lines(tmp_path / "bad.jsonl", [{"image": "x", "neg_image": "y", "neg_caption": "z"}])
    for main, data, more, message in [
        (train.main, bad, "", "bad.jsonl:1: missing caption"),  # which only rank 0 sees
        (train.main, scene_file, "--mixing vcr", "error: "),  # and this, all
        (fail_inside_an_update, scene_file, "--val-size 0", "ZeroDivisionError: "),
    ]:
        argv = flags(tiny("qwen"), data, tmp_path / "run", more)
        assert exit_codes(start_ranks(3, main, argv, log=tmp_path / "log")) == [1, 1, 1]
        printed = "".join((tmp_path / f"log-{rank}").read_text() for rank in range(3))
        assert printed.count(message) == 1 and printed.count("Traceback") == (main is not train.main)


def test_two_nodes_under_torchrun(tiny, scene_file, tmp_path):
    nodes = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --node-rank"
    argv = flags(tiny("smolvlm"), scene_file, tmp_path / "two", "--method sft --steps 2")
    agents = [
        subprocess.Popen(torchrun("train.py", *argv, nodes=f"{nodes} {n}"), cwd=ROOT, env=os.environ | ON_CPU)
        for n in (0, 1)
    ]
    assert [agent.wait(300) for agent in agents] == [0, 0]
    run_ranks(1, train.main, [*argv, "--out", str(tmp_path / "one")])
    one, two = ([line["loss"] for line in history(tmp_path / name) if "loss" in line] for name in ("one", "two"))
    assert len(two) == 2 and two == approx(one, rel=1e-4)


def test_qwen3_gets_the_same_gradient_on_two_ranks(tiny, tmp_path):
    for count in (1, 2):
        run_ranks(count, save_gradients, tiny("qwen3"), {"recompute": "on"}, tmp_path / str(count))
    one, two = (torch.load(tmp_path / str(count)) for count in (1, 2))
    for case in ("all", "first tied", "only first"):
        assert_same_gradients(two[case], one[case])
