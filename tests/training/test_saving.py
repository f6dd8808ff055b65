"""What a run saves, and what it refuses to start from, save or export."""

import errno
import json
import os
import pickle
import random
import shutil
import warnings
import weakref

import pytest
import torch

import ask
import scenes
import train
from commands import contents, run_evaluate, run_train
from cr3 import launch, outputs
from cr3.errors import UserError
from cr3.model import checkpoint
from cr3.model import export as exporting
from cr3.training.learner import Learner
from cr3.training.run import Run
from filter_data import encoder
from helpers import history, run_ranks


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return scenes.write_scenes(tmp_path_factory.mktemp("few"), count=4)


@pytest.fixture
def run(tiny, data, tmp_path):
    def run(more="", model=None):
        run_train(model or tiny("qwen"), data, tmp_path / "run", more)
        return tmp_path / "run"

    return run


def saved(folder):
    return sorted(int(name.removeprefix("step-")) for name in os.listdir(folder / "checkpoints"))


def test_a_save_holds_only_a_part_of_the_state_at_a_time(tmp_path, monkeypatch):
    """Like a tensor on a GPU, a view is copied before it is written."""
    state = dict(zip(map(str, range(40)), torch.randn(40, 1000), strict=True))
    copies, live, original = [], [], torch.save

    def counting(tensor, file):
        copies.append(weakref.ref(tensor))
        live.append(sum(copy() is not None for copy in copies))
        original(tensor, file)

    monkeypatch.setattr(torch, "save", counting)
    monkeypatch.setattr(checkpoint, "PART_BYTES", 3 * 4000)
    checkpoint.save(tmp_path / "step-1", state, {"step": 1})
    assert len(live) == 40 and max(live) <= 3
    some = {name: torch.zeros(1000) for name in ("0", "17", "39")}
    assert checkpoint.load(tmp_path / "step-1", some) == {"step": 1}
    assert all(torch.equal(tensor, state[name]) for name, tensor in some.items())


def test_damage_to_any_file_of_a_checkpoint_is_named_with_the_way_back(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "PART_BYTES", 15_000)
    rng, state = random.Random(0), {name: torch.randn(3000) for name in ("a", "b", "a/exp_avg")}
    for step in (1, 3):
        checkpoint.save(tmp_path / f"checkpoints/step-{step}", state, {"step": step, "dealt": 10**70})
    folder = tmp_path / "checkpoints/step-3"
    assert len(contents(folder)) == 8
    for name, whole in contents(folder).items():
        starts = [rng.randrange(len(whole) - 64) for _ in range(15)]
        changed = [whole[:start] + rng.randbytes(64) + whole[start + 64 :] for start in starts]
        for content in [*changed, whole[: len(whole) // 2], b""]:
            (folder / name).write_bytes(content)
            with pytest.raises(UserError, match=rf"step-3: {name} is damaged \(.+\).* go on from .*step-1$"):
                checkpoint.load(folder, {name: torch.zeros(3000) for name in state})
        (folder / name).write_bytes(whole)
    shutil.rmtree(folder / "adam")
    with pytest.raises(UserError, match="keeps only its weights"):
        checkpoint.load(folder, state)
    shutil.rmtree(folder / "1")
    with pytest.raises(UserError, match="1/.metadata is damaged"):
        checkpoint.shapes(folder)


def test_a_newer_torchs_checkpoint_is_not_called_damaged(run, monkeypatch):
    properties = torch.distributed.checkpoint.metadata.TensorProperties
    step = (folder := run()) / "checkpoints/step-2"
    index, state = pickle.loads((step / ".metadata").read_bytes()), properties.__getstate__
    with monkeypatch.context() as newer:
        newer.setattr(properties, "__getstate__", lambda self: (*state(self), "a new field"))
        (step / ".metadata").write_bytes(pickle.dumps(index))
    sums = json.loads((step / "checksums.json").read_text())
    (step / "checksums.json").write_text(json.dumps(sums | {".metadata": outputs.digest_of(step / ".metadata")}))
    with pytest.raises(SystemExit, match="are as they were saved, so other code"):
        run("--resume")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"versions": {"torch": "9.1.0"}}))
    for start in (lambda: run("--resume"), lambda: ask.main([f"--model={step}", "--prompt=?"])):
        with pytest.raises(SystemExit, match="by torch 9.1.0, but this is torch 2.*Install torch 9.1.0") as stop:
            start()
        assert "damaged" not in str(stop.value) and "--overwrite" not in str(stop.value)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "No space left.*GB free.*--resume"),
        (OSError(errno.EROFS, os.strerror(errno.EROFS)), "Read-only file system"),
        (MemoryError(), "MemoryError"),
    ],
)
def test_a_failed_save_gives_its_real_cause(tmp_path, monkeypatch, error, message):
    def fail(*_):
        raise error

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(UserError, match=message):
        checkpoint.save(tmp_path / "step-1", {"a": torch.zeros(3)}, {"step": 1})
    assert not os.listdir(tmp_path)


def test_a_failed_export_leaves_the_new_adapter_and_the_earlier_model(run, monkeypatch):
    folder = run("--lora-rank 2")
    model, adapter = contents(folder / "model"), contents(folder / "adapter")

    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="could not export .*No space.*--resume"):
        patch.setattr(exporting.Export, "complete", fail)
        run("--lora-rank 2 --resume --steps 3")
    assert contents(folder / "model") == model and contents(folder / "adapter") != adapter
    assert not list(folder.glob("*partial*"))
    assert contents(run("--lora-rank 2 --resume --steps 3") / "model") != model


def test_a_base_model_with_other_weights_is_refused(run, tiny, tmp_path):
    base = shutil.copytree(tiny("qwen"), tmp_path / "base")
    before = contents(folder := run("--lora-rank 2", base))
    weights = bytearray((base / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (base / "model.safetensors").write_bytes(weights)
    with pytest.raises(SystemExit, match="weights of .*base are not those"):
        run("--lora-rank 2 --resume --steps 3", base)
    assert contents(folder) == before


def test_a_run_without_its_checkpoints_is_not_started_again(run, capsys):
    shutil.rmtree((folder := run("--save-every 100")) / "checkpoints")
    before = contents(folder)
    run("--resume")
    assert "This run is finished" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="trained 2 steps, but its checkpoints are gone"):
        run("--resume --steps 3")
    assert contents(folder) == before
    shutil.rmtree(folder / "model")
    with pytest.raises(SystemExit, match="its checkpoints are gone"):
        run("--resume")


def test_a_restart_by_torchrun_resumes_only_its_own_run(run, monkeypatch, capsys):
    def attempt(agent, count, more):
        monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(count))
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"/logs/{agent}/attempt_{count}/0/error.json")
        run(f"--steps 1 {more}")
        return "resuming" in capsys.readouterr().out

    assert not attempt("first", 0, "") and attempt("first", 1, "")
    assert not attempt("second", 1, "--overwrite")  # its attempt 0 died before it had deleted anything
    assert attempt("second", 2, "--overwrite")


@pytest.mark.parametrize(("value", "more"), [(torch.nan, ""), (3e38, ""), (torch.nan, "--save-every 2")])
def test_a_model_that_has_diverged_is_neither_saved_nor_exported(run, tmp_path, monkeypatch, value, more):
    original, steps = Learner.optimizer_step, []

    def diverging(learner, *rest):
        steps.append(original(learner, *rest))
        if len(steps) == 3:
            learner.policy.model.lm_head.weight.data.fill_(value)
        return steps[-1]

    monkeypatch.setattr(Learner, "optimizer_step", diverging)
    with pytest.raises(SystemExit, match="diverged.*last good checkpoint is .*step-2"):
        run(f"--steps 9 --keep 1 {more}")
    assert saved(tmp_path / "run") == [2] and not (tmp_path / "run/model").exists() and len(steps) <= 4


def test_a_run_that_skips_every_step_stops(run, tmp_path, monkeypatch):
    monkeypatch.setattr("cr3.training.run.MOST_SKIPPED", 3)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: torch.tensor(torch.inf))
    with pytest.raises(SystemExit, match="after step 3, the last 3 gradients"):
        run("--steps 9 --save-every 9")


def test_the_best_checkpoint_stays_beside_the_latest_across_resumes(run, tmp_path, monkeypatch, capsys):
    accuracies = {0: 0.95, 2: 0.3, 4: 0.2, 6: 0.6, 8: 0.6, 9: 0.7, 10: 0.1, 12: 0.65}
    now = []

    def due(run, step):
        now.append(step)
        return step % 2 == 0 or step == run.settings.last_step

    monkeypatch.setattr(Run, "validation_is_due", due)
    monkeypatch.setattr(train, "validate", lambda *_: {"val": {"citm": accuracies[now[-1]]}, "val_count": {"citm": 1}})
    more = "--val-size 1 --save-every 4 --keep 1 --resume --steps"
    assert saved(run(f"--keep-best {more} 4")) == [2, 4]
    assert saved(run(f"{more} 8")) == [6, 8]  # the flag carries over
    assert saved(run(f"--keep-best {more} 9")) == [9]
    assert saved(run(f"--keep-best {more} 10")) == [9, 10]  # though step 9's validation has left the log
    assert saved(folder := run(f"--keep-best {more} 12")) == [9, 12]
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.endswith("checkpoints/step-9, with 70.0% on validation; the untrained model had 95.0%")
    assert [line["step"] for line in history(folder) if "phase" in line] == list(range(1, 13))
    with pytest.raises(SystemExit, match="no rows are held out"):
        run("--keep-best --overwrite")


def test_two_ranks_agree_on_the_best_checkpoint(tiny, data, tmp_path):
    more = "--val-size 1 --max-new-tokens 1 --eval-every 1 --save-every 9 --keep 1 --steps 3 --keep-best"
    run_ranks(2, run_train, tiny("qwen"), data, tmp_path, more)
    assert saved(tmp_path) == [1, 3]  # a random model scores 0 each time, and the earliest of equals stays


def test_a_driver_that_is_too_old_stops_every_command_unless_the_gpu_is_hidden(run, tiny, data, tmp_path, monkeypatch):
    def is_available():
        reason = "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver"
        warnings.warn(f"CUDA initialization: {reason}", stacklevel=1)
        return False

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    for start in (
        run,
        lambda: run_evaluate(tiny("qwen"), data, tmp_path / "evaluation"),
        lambda: ask.main(["--model", tiny("qwen"), "--prompt", "What?"]),
        lambda: encoder("text", str(tmp_path)),
    ):
        with pytest.raises((SystemExit, UserError), match=r"too old \(found version 11040\)\): update"):
            start()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # torch warns only once
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        launch.has_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not launch.has_gpu()
