"""tools/random_models.py as a command. The models themselves are what most other tests run on."""

import json

import pytest

import random_models
from commands import contents, plant


def test_only_a_random_model_is_replaced(tmp_path):
    for family, model_type in (("smolvlm", "idefics3"), ("qwen", "qwen2_5_vl")):
        random_models.main([family, str(tmp_path / "a/random")])
        assert json.loads((tmp_path / "a/random/config.json").read_text())["model_type"] == model_type
    mine = plant(tmp_path / "real", "config.json model.safetensors")
    with pytest.raises(SystemExit, match="was not written by this command"):
        random_models.main(["qwen", str(tmp_path / "real")])
    assert contents(tmp_path / "real") == mine
