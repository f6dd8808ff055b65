"""Decoding from CUDA graphs, and the limits on launches and waits, on the stand-in GPU."""

import json

import launches
import pytest
import stand_in
import torch
from pytest import approx

import fsdp
import lora
import rollout
import tasks
import train
from helpers import run_ranks
from internals.gpu import bundles
from learner import Learner, Sample
from oracle import noise, stock_logp, stock_model
from policy import Processor, load_policy
from random_models import FAMILIES, RELATIVES
from settings import Settings

PARTS = [[noise(60, 60), "Which?"], ["A longer question, with no image."]]


def sample(policy, limits=(9, 2, 5, 3, 3, 1), compile=False):
    """Two groups of three. With small_stages(), the cache changes its shape at every stage."""
    policy.stops = set()
    prompts = [policy.processor.prompt(parts) for parts in PARTS]
    return sum(rollout.rollout(policy, prompts, limits, 3, [1, 2], compile), [])


def small_stages():
    rollout.MIN_STAGE["gpu"] = rollout.MIN_STAGE["cuda"] = 3
    bundles.SPACING = 8


def captures(used):
    return sum(count for place, count in used.waits.items() if place.endswith(" capture"))


def assert_same_samples(ours, theirs, tolerance=1e-4):
    for one, other in zip(ours, theirs, strict=True):
        assert one.tokens == other.tokens and one.logp == approx(other.logp, abs=tolerance)


def inference_policy(folder, device):
    return fsdp.for_inference(load_policy(folder, Processor(folder, 16384), freeze_vision=True), device, fp32=True)


def replay_every_family(folders):
    gpu = stand_in.install()
    small_stages()
    for folder in folders:
        on_cpu, on_gpu = inference_policy(folder, torch.device("cpu")), inference_policy(folder, gpu)
        for temperature, new_graphs in ((1.0, 3), (0.3, 0)):
            on_cpu.temperature = on_gpu.temperature = temperature
            with stand_in.measure() as used:
                assert_same_samples(sample(on_gpu, compile=True), sample(on_cpu))
            assert (used.launches["graph"], captures(used)) == (8, new_graphs)


def test_graphs_give_the_cpus_samples_in_every_family_and_follow_the_temperature(tiny):
    run_ranks(1, replay_every_family, [tiny(family) for family in [*FAMILIES, *RELATIVES]])


def train_between_replays(folder, lora_rank):
    stand_in.install()
    small_stages()
    with fsdp.ranks() as device:
        settings = Settings(folder, dtype="bf16", lora_rank=lora_rank, max_new_tokens=3, cuda_graphs=True)
        learner = Learner(settings, Processor(folder, 16384), device)
        graphs = learner.policy.graphs

        def validate_and_sample():
            with stand_in.measure() as validation:
                train.validate(learner, settings, [tasks.Question("", "", ("Which?",), "A")], lambda: False)
            assert validation.launches["graph"] > 0
            with learner.sampler() as policy:
                replayed = sample(policy)
                policy.graphs = None
                assert_same_samples(replayed, sample(policy), tolerance=0)
                policy.graphs = graphs
            return replayed

        before = validate_and_sample()
        prompt = learner.policy.processor.prompt(PARTS[1])
        train.grpo_update(learner, settings, [Sample(prompt, [40, 2], 1.0, 1.0)], lr=0.05)
        with stand_in.measure() as used:
            after = validate_and_sample()
        assert captures(used) == 0 and after != before
        trained = learner.logp([Sample(learner.policy.processor.prompt(PARTS[0]), after[0].tokens, 1.0)])
        assert after[0].logp == approx(trained[0].tolist(), abs=0.1)  # the update has reached the graphs

        if lora_rank:  # a graph of the adapted model must not be replayed for the plain one
            with lora.adapters_off(learner.policy), learner.sampler() as policy:
                plain = sample(policy)[0]
            expected = stock_logp(stock_model(folder), policy.processor.stock, PARTS[0], plain.tokens)
            assert plain.logp == approx(expected.tolist(), abs=0.1) and plain != after[0]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_graphs_are_recorded_once_and_outlive_updates_dropped_lanes_and_validation(tiny, lora_rank):
    run_ranks(1, train_between_replays, tiny("qwen", spread=0.05), lora_rank)


def freeze_a_number_into_the_graph(folder):
    policy = inference_policy(folder, stand_in.install())
    step, feed, now = bundles.step, bundles.Bundles.feed, {}

    def faulty_step(policy, cache, inputs):
        inputs = bundles.Inputs(*inputs)
        return step(policy, cache, inputs._replace(t=torch.full_like(inputs.t, now["t"])))

    bundles.Bundles.feed = lambda self, t, token: now.update(t=t) or feed(self, t, token)
    bundles.step = faulty_step
    sample(policy, limits=3)  # eagerly it does no harm
    with pytest.raises(RuntimeError, match="differs from the eager decode step.*Leave out --cuda-graphs"):
        sample(policy, limits=3, compile=True)


def test_a_graph_that_differs_from_the_eager_step_stops_the_run(tiny):
    run_ranks(1, freeze_a_number_into_the_graph, tiny("qwen"))


def count_at_two_depths(file):
    file.write_text(json.dumps([launches.count(depth, depth, baseline=False) for depth in (2, 3)]))


def test_launches_and_waits_are_within_their_limits_at_the_3bs_depth(tmp_path):
    """Each layer adds the same, so two shallow models tell. The tower counts as 36 deep too, for its 32."""
    run_ranks(1, count_at_two_depths, tmp_path / "counts.json")
    two, three = json.loads((tmp_path / "counts.json").read_text())
    assert two.keys() == launches.LIMITS.keys()
    for name, limit in launches.LIMITS.items():
        assert 0 < two[name] <= two[name] + 34 * (three[name] - two[name]) <= limit, name
