"""A run is refused for memory or disk space only if it cannot fit. test_stand_in.py has what then happens on a GPU."""

import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

import random_models
from commands import contents, run_train
from cr3 import fsdp
from cr3.errors import UserError
from cr3.training import prepare, resources
from cr3.training.run import Run
from cr3.training.settings import Settings


def fitted(monkeypatch, name, free, ranks=1, **flags):
    config = random_models.make_config(*random_models.PAPER[name])
    settings = Settings("", dtype="bf16", **flags)
    sizes = resources.measure(config, settings.lora_rank, settings.lora_layers, settings.freeze_vision)
    monkeypatch.setattr(resources, "free_memory", lambda _: free)
    monkeypatch.setattr(fsdp, "world_size", lambda: ranks)
    monkeypatch.setattr(fsdp, "gather", lambda value, _: [value])
    return prepare.fit_in_memory(
        settings, Mock(config=config, most_image_tokens=lambda: 350), sizes, torch.device("cuda")
    )


def test_the_sizes_are_those_of_the_published_model():
    config = random_models.make_config(*random_models.PAPER["Qwen2.5-VL-7B"])
    whole = 8_292_166_656  # half the bytes in its weights' index
    assert resources.measure(config, 0, 0, False) == resources.Sizes(whole, whole, 0, 2 * 28 * 4 * 128, 4 * whole)
    a_layer = 2 * (3584 + 3584) + 2 * (3584 + 512) + 3 * (3584 + 18944)
    assert resources.measure(config, 16, 5, False).trained == 16 * 5 * a_layer


def test_only_what_cannot_fit_is_refused(monkeypatch):
    with pytest.raises(UserError, match="take 132.7 GB a rank, and 132.0 GB are free.*--lora-rank 16"):
        fitted(monkeypatch, "Qwen2.5-VL-7B", 132e9)  # 16 bytes a parameter
    assert not fitted(monkeypatch, "Qwen2.5-VL-7B", 133e9).cuda_graphs
    with pytest.raises(UserError, match="take 29.0 GB"):
        fitted(monkeypatch, "Qwen2.5-VL-7B", 24e9, ranks=8)  # an eighth of 12 bytes, and 2 to sample from
    assert fitted(monkeypatch, "Qwen2.5-VL-7B", 24e9, ranks=8, method="sft", val_size=0).token_budget == 2048
    assert fitted(monkeypatch, "Qwen2.5-VL-7B", 1e9, skip_memory_check=True).cuda_graphs


def test_with_little_to_spare_the_defaults_are_leaner_and_a_given_flag_stands(monkeypatch, capsys):
    roomy = fitted(monkeypatch, "Qwen2.5-VL-3B", 84e9)
    assert roomy == Settings("", dtype="bf16", recompute="on", token_budget=8192) and not capsys.readouterr().out
    lean = replace(roomy, cuda_graphs=False, token_budget=2048, val_batch_size=16)
    assert fitted(monkeypatch, "Qwen2.5-VL-3B", 72e9) == lean and "--token-budget 2048" in capsys.readouterr().out
    assert fitted(monkeypatch, "Qwen2.5-VL-3B", 84e9, plain=True) == replace(lean, plain=True)
    assert fitted(monkeypatch, "Qwen2.5-VL-3B", 72e9, token_budget=5000).token_budget == 5000


def test_memory_that_another_process_holds_is_not_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (30e9, 85e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1e9)
    assert resources.free_memory(torch.device("cuda")) == 31e9


def test_the_disk_is_checked_before_training(tiny, scene_file, tmp_path, monkeypatch):
    run_train(tiny("qwen"), scene_file, tmp_path)
    before = contents(tmp_path)
    model = (tmp_path / "model/model.safetensors").stat().st_size
    headers = sum(len(before[name]) for name in before if name.startswith("checkpoints")) - 6 * model

    def fits(free, more):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: Mock(free=free))
        monkeypatch.setattr(Run, "logging", Mock(side_effect=UserError("fits")))
        with pytest.raises(SystemExit, match="fits|needs .* MB of disk space") as stop:
            run_train(tiny("qwen"), scene_file, tmp_path, more)
        return "fits" in stop.value.code

    for needed, more in [
        (4 * model - headers, "--resume --steps 9"),  # a third checkpoint, until the oldest goes, and the export
        (5 * model - headers, "--overwrite --steps 9 --val-size 1"),  # and the best one's weights
        (model, "--resume"),
        (model, "--overwrite"),
    ]:
        assert fits(1.1 * needed, more) and not fits(0.9 * needed, more), more
    assert fits(0, "--resume --skip-disk-check") and contents(tmp_path) == before


def test_a_link_is_checked_on_the_disk_that_it_leads_to(tmp_path, monkeypatch):
    (tmp_path / "checkpoints").symlink_to("/dev")  # another device, on any Linux; nothing is written
    needs = {tmp_path / "checkpoints": 90, tmp_path / "model": 10}
    free = {"/dev": 90, str(tmp_path): 10}
    monkeypatch.setattr(shutil, "disk_usage", lambda path: Mock(free=free[str(path)]))
    assert resources.disk_shortage(needs) is None
    free["/dev"] = 89
    assert "and /dev has" in resources.disk_shortage(needs)
