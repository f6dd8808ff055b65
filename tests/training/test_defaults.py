"""With no flag, a run keeps what it learnt, leaks nothing, loses no work, and stops if it cannot learn."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from pytest import approx
from test_own_experiment import folder, own_flags  # noqa: F401

import evaluate
import experiments
import filter_data
import rewards
import train
from commands import contents
from cr3 import rounding
from cr3.data.dataset import read_data
from cr3.fast.choice import load_for_inference
from cr3.model.lora import LoraLinear
from cr3.model.prompts import Processor
from cr3.training import papers_data, provenance, resources, splitting, supervised
from helpers import (
    ROOT,
    assert_same_run,
    exit_codes,
    flags,
    history,
    lines,
    run_ranks,
    start_ranks,
    weights,
    write_lines,
)
from oracle import DEVICE
from rollout import Completion

pytestmark = pytest.mark.usefixtures("folder")
SFT = "--method sft --val-size 0"


# bf16


def test_rounding_at_random_keeps_a_small_change_and_leaves_the_grid_alone():
    start = torch.cat([torch.randn(200_000, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 1, -2.0])])
    start = start.bfloat16()
    assert torch.equal(rounding.at_random(start.float(), torch.bfloat16, "a"), start)
    for change in (1e-4, -1e-4):
        moved = start.float() * (1 + change)
        kept = (rounding.at_random(moved, torch.bfloat16, "a").float() / start.float() - 1).nanmean() / change
        assert torch.equal(moved.bfloat16(), start) and kept == approx(1, abs=0.05)


def test_an_adapters_small_change_survives_bf16():
    torch.manual_seed(0)
    layer = LoraLinear(torch.nn.Linear(256, 256), 4, torch.Generator()).bfloat16().requires_grad_(False)
    x = torch.randn(2, 512, 256).bfloat16()
    before = layer(x).float()
    layer.lora_b.normal_(0, 5e-5)
    change = 2 * x.float() @ layer.lora_a.float().T @ layer.lora_b.float().T
    assert ((layer(x).float() - before) * change).sum() / change.square().sum() == approx(1, abs=0.1)


@pytest.mark.parametrize("more", ["--lr 5e-6", "--lr 5e-6 --dtype bf16", "--lr 2e-5 --lora-rank 8"])
def test_a_bf16_export_and_checkpoint_hold_what_a_low_rate_taught(tiny, more):
    """The change is measured along the direction that training took, in which rounding's noise cancels."""
    source = tiny("qwen", dtype=torch.bfloat16)
    train.main(flags(source, "train.jsonl", "exact", f"{SFT} {more} --dtype fp32"))
    train.main(flags(source, "train.jsonl", "run", f"{SFT} {more}"))

    def flat(name, dtype):
        model = load_for_inference(Processor(name), DEVICE, dtype).model
        found = {name: each.detach().float() for name, each in model.named_parameters()}
        for layer in [name.removesuffix("lora_a") for name in found if name.endswith("lora_a")]:
            found[f"{layer}weight"] += 2 * found[f"{layer}lora_b"] @ found[f"{layer}lora_a"]
        return torch.cat([found[name].flatten() for name in sorted(found) if "proj.weight" in name])

    start = flat(source, torch.float32)
    taught = flat("exact/checkpoints/step-4", torch.float32) - start
    assert ((start + taught).bfloat16() - start) @ taught < 0.2 * taught @ taught  # what the nearest would keep
    for name in ("run/model", "run/checkpoints/step-4"):
        assert (flat(name, torch.bfloat16) - start) @ taught / (taught @ taught) == approx(1, abs=0.25)
    assert {weight.dtype for weight in weights("run/model").values()} == {torch.bfloat16}
    assert json.loads(Path("run/model/config.json").read_text())["dtype"] == "bfloat16"


def test_in_bf16_the_policy_starts_as_its_source_and_its_reference(tiny):
    source = tiny("qwen", dtype=torch.bfloat16)
    train.main(flags(source, "train.jsonl", "run", "--dtype bf16 --lr 0 --beta 0.1 --steps 1 --val-size 0 --plain"))
    assert history(Path("run"))[0]["kl"] == 0
    torch.testing.assert_close(weights("run/model"), weights(source), rtol=0, atol=0)


# Data


def without_data(model, more=""):
    return [word for word in flags(model, "", "run", f"{SFT} --steps 1 {more}") if word not in ("--data", "")]


FILTER = """
import os, sys
sys.path[:0] = [{root!r}]
import filter_data
filter_data.text_scores = lambda name, triplets: [0.8] * len(triplets)
filter_data.image_scores = lambda name, triplets, batch_size: [0.8] * len(triplets)
filter_data.main(["--source", {source!r}])
open("filtered-" + os.environ["RANK"], "w")
"""


def test_without_data_every_rank_filters_first_or_the_run_stops(tiny, scene_file, monkeypatch, capsys):
    monkeypatch.setattr(papers_data, "SCRIPTS", Path.cwd())
    Path("filter_data.py").write_text("raise SystemExit('no network')")
    with pytest.raises(SystemExit, match="--data.*scenes.py"):
        train.main(without_data(tiny("qwen")))
    assert "will download" in capsys.readouterr().out and not Path("run/config.json").exists()

    Path("filter_data.py").write_text(FILTER.format(root=str(ROOT), source=str(scene_file)))
    run_ranks(2, train_in, Path.cwd(), without_data(tiny("qwen")), log=Path("log").absolute())
    assert json.loads(Path("run/config.json").read_text())["data"] == "data/triplets.jsonl"
    assert Path("filtered-0").exists() and Path("filtered-1").exists()
    assert f"not the paper's data: it was filtered with --source {scene_file} " in Path("log-0").read_text()

    summary = json.loads(Path("data/filter.json").read_text())
    summary["settings"]["source"] = filter_data.parse([]).source
    Path("data/filter.json").write_text(json.dumps(summary))
    assert "which is the paper's data" in papers_data.whose()
    write_lines(papers_data.FILE, [row | {"caption": "mine"} for row in lines(papers_data.FILE)])
    assert "is not the paper's data" in papers_data.whose()


def train_in(folder, argv):  # noqa: F811
    os.chdir(folder)
    papers_data.SCRIPTS = folder
    train.main(argv)


def test_the_model_the_memory_and_the_disk_are_refused_before_the_filter_starts(tiny, monkeypatch):
    monkeypatch.setattr(papers_data, "make", None)
    broken = shutil.copytree(tiny("qwen"), "broken")
    Path("broken/model.safetensors").write_bytes(b"x")
    with pytest.raises(SystemExit, match="damaged"):
        train.main(without_data(broken))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=1e5))
    with pytest.raises(SystemExit, match="of disk space"):
        train.main(without_data(broken))
    monkeypatch.setattr(resources, "free_memory", lambda _: 1e5)
    with pytest.raises(SystemExit, match="Adam's state alone"):
        train.main(without_data(broken))


def test_a_grid_checks_its_data_its_benchmarks_and_in_a_dry_run_its_flags(tiny, monkeypatch, capsys):
    monkeypatch.setattr("grid.run", lambda command, _: SCRIPTS[command[0]](list(map(str, command[1:]))))
    argv = f"--model {tiny('qwen')} --variants sft --benchmark questions=val.jsonl --data train.jsonl --steps 1".split()
    argv += ["--evaluate-flags=--max-new-tokens 1", "--val-size=0", "--out=grid"]
    for wrong in ("--stepz=3", "--val-data=gone.jsonl", "--evaluate-flags=--nothing"):
        with pytest.raises(SystemExit):
            experiments.main([*argv, wrong, "--dry-run"])
    experiments.main([*argv, "--dry-run"])
    assert re.search(r"disk, computed: [\d.]+ MB", capsys.readouterr().out) and not Path("grid").exists()

    experiments.main(argv)
    experiments.main(argv)
    assert not list(Path("grid").rglob("adam*"))
    for file, message in (("val.jsonl", "differ in their questions"), ("train.jsonl", "train.jsonl differs")):
        write_lines(Path(file), lines(file)[1:])
        with pytest.raises(SystemExit, match=message):
            experiments.main(argv)


SCRIPTS = {"train.py": train.main, "evaluate.py": evaluate.main}


def test_the_split_depends_on_the_rows_alone_and_keeps_equal_questions_together(tiny):
    records = [{"prompt": f"Is {n % 20} odd?" + " " * (n % 3), "answer": "x", "id": n} for n in range(100)]
    sides = []
    for seed in (0, 1):
        random.Random(seed).shuffle(records)
        train_rows, val_rows = splitting.split(*read_data(write_lines(Path("q.jsonl"), records)), 18)
        assert len(val_rows) == 15 and not {row.text for row in train_rows} & {row.text for row in val_rows}
        sides.append({row.id for row in val_rows})
    assert sides[0] == sides[1]
    for seed in (0, 1):
        train.main(own_flags(tiny, f"run-{seed}", f"--seed {seed} --steps 1 --val-data= --data val.jsonl --val-size 2"))
    assert history(Path("run-0"))[0] == history(Path("run-1"))[0]


def test_the_warm_up_sees_no_label(tiny, monkeypatch):
    taught, teach = [], supervised.raise_log_probs

    def spy(learner, samples, *rest):
        taught.append([learner.policy.text(sample.tokens) for sample in samples])
        return teach(learner, samples, *rest)

    monkeypatch.setattr(supervised, "raise_log_probs", spy)
    for number, more in enumerate([{"answer": "red"}, {"answer": "blue"}, {"answer": "A", "choices": ["x", "y"]}]):
        data = write_lines(Path("q.jsonl"), [row | more for row in lines("train.jsonl")])
        train.main(flags(tiny("qwen"), data, f"run-{number}", "--format-warmup 1 --steps 0 --val-size 0"))
    assert taught[0] and taught[0] == taught[1] and all(rewards.format_reward(text) for text in taught[0])
    assert list(map(rewards.read_answer, taught[2])) == ["A", "B"] * 4


# Work


FAILING = """
import os
calls = []
def reward(completion, row):
    calls.append(1)
    ranks = int(os.environ["WORLD_SIZE"])
    if os.path.exists("broken") and len(calls) > 24 // ranks and int(os.environ["RANK"]) == ranks - 1:
        raise OSError("the judge is down")
    return {"reward": sum(completion.encode()) % 2}
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_error_saves_the_last_whole_step_and_names_the_row(tiny, ranks):
    Path("mine.py").write_text(FAILING)
    whole, parts = (own_flags(tiny, name, "--steps 4 --val-data= --val-size 0 --resume") for name in ("whole", "parts"))
    run_ranks(ranks, train.main, whole)
    Path("broken").touch()
    assert exit_codes(start_ranks(ranks, train.main, parts, log=Path("log").absolute())) == [1] * ranks
    assert re.search(r"train.jsonl:\d: mine.py:reward raised OSError", Path(f"log-{ranks - 1}").read_text())
    assert os.listdir("parts/checkpoints") == ["step-2"]
    Path("broken").unlink()
    run_ranks(ranks, train.main, parts)
    assert_same_run(Path("whole"), Path("parts"))


TIMING_OUT = """
import multiprocessing, time
def reward(completion, row):
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
    worker.start()
    worker.terminate()
    worker.join(5)
    status = worker.exitcode or 0
    worker.kill()
    return {"reward": 0, "status": status}
"""


def test_a_worker_that_a_reward_ends_just_ends(tiny):
    Path("mine.py").write_text(TIMING_OUT)
    run_ranks(1, train.main, own_flags(tiny, "run", "--steps 1 --val-data= --val-size 0"), log=Path("log").absolute())
    assert history(Path("run"))[0]["status"] == -15 and "Traceback" not in Path("log-0").read_text()


def test_a_run_saves_by_the_clock_too_and_names_the_mend_when_memory_runs_out(tiny, monkeypatch):
    train.main(flags(tiny("qwen"), "train.jsonl", "run", f"{SFT} --save-minutes 1e-6 --keep 9"))
    assert len(os.listdir("run/checkpoints")) == 4
    monkeypatch.setattr(train, "validate", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    with pytest.raises(SystemExit, match="--resume with .*--token-budget"):
        train.main(flags(tiny("qwen"), "train.jsonl", "other"))


@pytest.mark.parametrize(
    ("data", "said", "pay", "message"),
    [
        ("train.jsonl", "red", None, "no <answer> tags.*Add --format-warmup 20"),
        ("train.jsonl", None, None, "cut off.*Raise --max-new-tokens"),
        ("train.jsonl", None, 0, "cut off.*Raise --max-new-tokens"),
        ("train.jsonl", None, 1, "flat.py:reward pays all completions.*hole"),
        ("train.jsonl", "<answer>A</answer>", None, "favourite answer, 'A'. Add --format-warmup 20, or"),
        (None, "<answer>A</answer>", None, "favourite answer.*--mirror"),
    ],
)
def test_a_run_in_which_every_group_ties_stops_and_says_why(tiny, scene_file, monkeypatch, data, said, pay, message):
    def always(policy, prompts, limit, group_size, *_):
        return [[Completion(1, [40], [0.0], bool(said), said or "<think>")] * group_size for _ in prompts]

    monkeypatch.setattr(train, "rollout", always)
    argv = flags(tiny("qwen"), data or scene_file, "run", "--steps 12 --val-size 0 --resume")
    if pay is not None:
        Path("flat.py").write_text(f"def reward(completion, row):\n    return dict(reward={pay})\n")
        argv += ["--reward", "flat.py:reward"]
    with pytest.raises(SystemExit, match=f"first 10 steps has tied.*{message}"):
        train.main(argv)
    assert not Path("run/model").exists()
    train.main(argv)
    assert len(history(Path("run"))) == 12


# Leaks


def test_neighbours_win_and_leave_only_their_digests_and_no_home_path_is_published(tiny, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    for name in ("local_keys.py", "package/__init__.py", "folder/keys.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("KEY = 'hunter2'")
    Path("rewards.py").write_text("def score(text): return 7")
    body = "    from rewards import score\n    return {'reward': score(text), 'same': score is rewards.score}"
    Path("mine.py").write_text(f"import rewards, local_keys, package, folder.keys\ndef reward(text, row):\n{body}")
    Path("mine.py").chmod(0o600)
    source = shutil.copytree(tiny("qwen"), Path.cwd() / "models/base")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"_name_or_path": str(source)}))

    argv = own_flags(tiny, "run", f"--model {source} --lora-rank 2 --steps 1 --resume")
    train.main(argv)
    assert history(Path("run"))[1].items() >= {"reward": 7, "same": 1}.items() and sys.modules["rewards"] is rewards
    [copy] = Path("run/code/from-step-1/reward").iterdir()
    assert copy.name == "mine.py" and copy.stat().st_mode & 0o777 == 0o600
    assert len(json.loads(Path("run/config.json").read_text())["code"]["reward_digest"].split()) == 5
    assert not any(b"hunter2" in content for content in contents(Path("run")).values())
    published = contents(Path("run/model")) | contents(Path("run/adapter"))
    assert not any(str(Path.cwd()).encode() in content for content in published.values())

    Path("rewards.py").write_text("def score(text): return 10")
    train.main([*argv, "--steps", "2"])
    assert "differs in: reward_digest" in capsys.readouterr().out and history(Path("run"))[-2]["reward"] == 10


def test_the_patch_has_the_edits_of_tracked_files_but_no_neighbours(monkeypatch, capsys):
    def git(command, cwd="code"):
        return subprocess.check_output(f"git -c user.name=a -c user.email=a@b {command}".split(), cwd=cwd, text=True)

    def record(steps_done, root=Path("code")):
        monkeypatch.setattr(provenance, "SCRIPTS", root.absolute())
        files = [root.absolute() / name for name in ("reward.py", "keys.py")]
        provenance.record(Path("run"), steps_done, code := provenance.current(files), files)
        return code

    Path("code/venv").mkdir(parents=True)
    for name in ("train.py", "keys.py", "lazy_keys.py", "reward.py", "venv/reward.py", "venv/keys.py"):
        Path("code", name).write_text("x = 1\n")
    Path("code/.gitignore").write_text("reward.py\nvenv\n")
    for command in ("init -q", "add .", "commit -qm first"):
        git(command)
    assert record(0)["commit"] == git("rev-parse HEAD").strip() and record(4)["uncommitted_changes"] is False
    assert list(contents(Path("run"))) == ["code/from-step-1/code.json"] and not capsys.readouterr().out

    for name in ("train.py", "keys.py", "lazy_keys.py", "untracked.py"):
        Path("code", name).write_text("x = 2\n")
        if name != "lazy_keys.py":  # which the reward imports only when it is called
            monkeypatch.setitem(sys.modules, f"loaded {name}", types.SimpleNamespace(__file__=f"code/{name}"))
    Path("code/train.py").chmod(0o640)
    assert record(4)["uncommitted_changes"] and "resumes on other code" in capsys.readouterr().out
    patch = Path("run/code/from-step-5/changes.patch").absolute()
    git("clone -q code clone", cwd=".")
    git(f"apply {patch}", cwd="clone")
    assert git("diff --name-only", cwd="clone") == "train.py\n" and patch.stat().st_mode & 0o777 == 0o640
    assert record(0, Path("code/venv"))["commit"] is None  # installed inside a repository that is not its own
