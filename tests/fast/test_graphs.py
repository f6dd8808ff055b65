"""Decoding from CUDA graphs, and the limits on launches and waits, on the stand-in GPU."""

import json

import pytest
import torch
from pytest import approx

import launches
import rollout
import stand_in
import tasks
import train
from cr3 import greedy, launch
from cr3.fast.choice import load_for_inference
from cr3.fast.gpu import bundles, graphs
from cr3.model import lora
from cr3.model.prompts import Processor
from cr3.training.batches import Sample
from cr3.training.learner import Learner
from cr3.training.settings import Settings
from helpers import policy_of, run_ranks
from oracle import noise, stock_logp, stock_model
from random_models import FAMILIES, RELATIVES

PARTS = [[noise(60, 60), "Which?"], ["A longer question, with no image."]]


def sample(policy, limits=(9, 2, 5, 3, 3, 1), temperature=1.0):
    """Two groups of three. With small_stages(), the cache changes its shape at every stage."""
    policy.stops = set()
    prompts = [policy.processor.prompt(parts) for parts in PARTS]
    return sum(rollout.rollout(policy, prompts, limits, 3, [1, 2], temperature), [])


def small_stages():
    rollout.GPU_LOOKS_EVERY = bundles.ROOM = 3
    bundles.SPACING = 8


def captures(used):
    return sum(count for place, count in used.waits.items() if place.endswith(" capture"))


def assert_same_samples(ours, theirs, tolerance=1e-4):
    for one, other in zip(ours, theirs, strict=True):
        assert one.tokens == other.tokens and one.logp == approx(other.logp, abs=tolerance)


def inference_policy(folder, device):
    return load_for_inference(Processor(folder, 16384), device, torch.float32, cuda_graphs=True)


def replay_every_family(folders):
    gpu = stand_in.install()
    small_stages()
    for folder in folders:
        on_cpu, on_gpu = inference_policy(folder, torch.device("cpu")), inference_policy(folder, gpu)
        for temperature, new_graphs in ((1.0, 3), (0.3, 0)):
            with stand_in.measure() as used:
                assert_same_samples(sample(on_gpu, temperature=temperature), sample(on_cpu, temperature=temperature))
            assert (used.launches["graph"], captures(used)) == (8, new_graphs)


def test_graphs_give_the_cpus_samples_in_every_family_and_follow_the_temperature(tiny):
    run_ranks(1, replay_every_family, [tiny(family) for family in [*FAMILIES, *RELATIVES]])


def train_between_replays(folder, lora_rank):
    stand_in.install()
    small_stages()
    with launch.ranks() as device:
        settings = Settings(folder, dtype="bf16", lora_rank=lora_rank, max_new_tokens=3, cuda_graphs=True)
        learner = Learner(settings, Processor(folder, 16384), device)
        recorded = learner.policy.graphs

        def validate_and_sample():
            with stand_in.measure() as validation:
                train.validate(learner, settings, [tasks.Question("", "", ("Which?",), "A")])
            assert validation.launches["graph"] > 0
            with learner.sampler() as policy:
                replayed = sample(policy)
                policy.graphs = None
                assert_same_samples(replayed, sample(policy), tolerance=0)
                policy.graphs = recorded
            return replayed

        before = validate_and_sample()
        prompt = learner.policy.processor.prompt(PARTS[1])
        train.grpo_update(learner, settings, [Sample(prompt, [40, 2], 1.0, 1.0)], lr=0.05)
        with stand_in.measure() as used:
            after = validate_and_sample()
        assert captures(used) == 0 and after != before
        trained = learner.policy.logp([learner.policy.processor.prompt(PARTS[0])], [after[0].tokens])
        assert after[0].logp == approx(trained[0].tolist(), abs=0.1)  # the update has reached the graphs

        if lora_rank:  # a graph of the adapted model must not be replayed for the plain one
            with lora.adapters_off(learner.policy), learner.sampler() as policy:
                plain = sample(policy)[0]
            expected = stock_logp(stock_model(folder), policy.processor.stock, PARTS[0], plain.tokens)
            assert plain.logp == approx(expected.tolist(), abs=0.1) and plain != after[0]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_graphs_are_recorded_once_and_outlive_updates_dropped_lanes_and_validation(tiny, lora_rank):
    run_ranks(1, train_between_replays, tiny("qwen", spread=0.05), lora_rank)


def freeze_a_number_into_the_graph():
    step, feed, now = bundles.step, bundles.Bundles.feed, {}

    def faulty_step(policy, cache, inputs):  # eagerly it does no harm
        inputs = bundles.Inputs(*inputs)
        return step(policy, cache, inputs._replace(t=torch.full_like(inputs.t, now["t"])))

    bundles.Bundles.feed = lambda self, token: now.update(t=self.t) or feed(self, token)
    bundles.step = faulty_step


def wait_in_the_capture():
    step = bundles.step
    bundles.step = lambda policy, cache, inputs: int(inputs[1]) + 1 and step(policy, cache, inputs)


def run_short_of_memory():
    room_for = graphs.Graphs.room_for

    def at_the_second_shape(self, cache):
        if self.recordings:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return room_for(self, cache)

    graphs.Graphs.room_for = at_the_second_shape


def sample_despite(fault, folder):
    policy = inference_policy(folder, stand_in.install())
    small_stages()
    expected = sample(inference_policy(folder, torch.device("cpu")))
    fault()
    assert_same_samples(sample(policy), expected)
    with stand_in.measure() as used:
        assert_same_samples(sample(policy), expected)
    assert used.launches["graph"] == captures(used) == 0 and not policy.graphs.chunks


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (freeze_a_number_into_the_graph, "a replay differs"),
        (wait_in_the_capture, "a capture failed"),
        (run_short_of_memory, "memory is short"),
    ],
)
def test_a_fault_of_the_graphs_gets_one_line_and_decoding_goes_on_eagerly(tiny, tmp_path, fault, reason):
    run_ranks(1, sample_despite, fault, tiny("qwen"), log=tmp_path / "log")
    assert (tmp_path / "log-0").read_text().count(f"without CUDA graphs: {reason}") == 1


def test_stragglers_cost_under_two_fifths_of_the_steps(tiny):
    assert 0.1 < launches.straggler_share(tiny("qwen")) <= 0.4


def test_replies_that_are_set_aside_and_continued_are_the_same(tiny, monkeypatch):
    monkeypatch.setattr(greedy, "FIRST_LIMIT", 3)
    for plain in (True, False):
        policy = policy_of(tiny("qwen"), plain=plain)
        policy.stops |= set(range(2, 608, 9))
        prompts = [policy.processor.prompt([noise(60, 60, n)] * (n % 2) + ["Which?" * (1 + n)]) for n in range(14)]
        batches = [list(enumerate(prompts))[start : start + 4] for start in range(0, 14, 4)]
        found = dict(greedy.greedy(policy, batches, 12))
        expected = sum(rollout.rollout(policy, prompts, 12), [])
        assert_same_samples([found[n] for n in range(14)], expected)
        assert [(found[n].text, found[n].stopped) for n in range(14)] == [(c.text, c.stopped) for c in expected]
        assert list(found) != list(range(14)) and {completion.stopped for completion in expected} == {True, False}


def count_at_two_depths(file):
    file.write_text(json.dumps([launches.count(depth, depth, baseline=False) for depth in (2, 3)]))


def test_launches_and_waits_are_within_their_limits_at_the_3bs_depth(tmp_path):
    """Each layer adds the same, so two shallow models tell. The tower counts as 36 deep too, for its 32."""
    run_ranks(1, count_at_two_depths, tmp_path / "counts.json")
    two, three = json.loads((tmp_path / "counts.json").read_text())
    assert two.keys() == launches.LIMITS.keys()
    for name, limit in launches.LIMITS.items():
        assert 0 < two[name] <= two[name] + 34 * (three[name] - two[name]) <= limit, name
