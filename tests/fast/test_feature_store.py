"""CR3_FEATURE_CACHE: a frozen tower's outputs on disk."""

from unittest.mock import Mock

import pytest
import torch

from cr3.errors import UserError
from cr3.fast.features import Features
from cr3.fast.packing import parts_of
from cr3.model.loading import vision_parameters
from cr3.model.prompts import Processor
from helpers import assert_same_run, flags, policy_of, train_with_random_reward
from oracle import noise


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("CR3_FEATURE_CACHE", str(tmp_path / "features"))
    return tmp_path / "features"


def features(model, max_pixels=65536, seed=0, nudge=0.0, dtype=torch.float32, frozen=True):
    """From a policy of its own, and whether the tower ran."""
    processor = Processor(str(model), max_pixels)
    policy = policy_of(model, processor, dtype=dtype)
    next(iter(vision_parameters(policy.model))).data += nudge
    policy.tower = Mock(wraps=policy.tower)
    pictures = parts_of(processor.prompt([noise(200, 150, seed)]), processor.config).pictures
    return Features(frozen).of(pictures, policy), policy.tower.called


def test_features_are_reused_only_for_the_same_tower_and_pixels(tiny, store):
    computed, ran = features(tiny("qwen3"))
    loaded, ran_again = features(tiny("qwen3"))
    assert ran and not ran_again and torch.equal(computed, loaded)
    for other in ({"seed": 1}, {"max_pixels": 16384}, {"nudge": 0.01}, {"dtype": torch.bfloat16}, {"frozen": False}):
        assert features(tiny("qwen3"), **other)[1], other


def test_a_run_is_the_same_without_the_store_and_its_export_shares_it(tiny, scene_file, tmp_path, monkeypatch):
    for name in ("without", "filling", "reading"):
        train_with_random_reward(flags(tiny("qwen"), scene_file, tmp_path / name, "--freeze-vision --steps 2"))
        monkeypatch.setenv("CR3_FEATURE_CACHE", str(tmp_path / "features"))
    assert_same_run(tmp_path / "without", tmp_path / "reading")
    assert features(tiny("qwen"))[1] and not features(tmp_path / "reading/model")[1]


def test_a_damaged_file_and_a_folder_that_cannot_be_made_are_named(tiny, store, monkeypatch):
    features(tiny("qwen"))
    [file] = store.glob("*/*")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{file.name} is damaged: delete it"):
        features(tiny("qwen"))
    monkeypatch.setenv("CR3_FEATURE_CACHE", str(file))
    with pytest.raises(UserError, match="set CR3_FEATURE_CACHE to another folder"):
        features(tiny("qwen"))
