"""With no flag, a run keeps what it learnt, leaks nothing, loses no work, and stops if it cannot learn."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from pytest import approx
from test_own_experiment import folder, own_flags  # noqa: F401

import evaluate
import experiments
import random_models
import rewards
import train
from commands import contents
from cr3 import rounding
from cr3.data.dataset import read_data
from cr3.fast.choice import load_for_inference
from cr3.model import lora
from cr3.model.lora import LoraLinear
from cr3.model.prompts import Processor
from cr3.training import memory, papers_data, provenance, splitting, supervised
from cr3.training.settings import Settings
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
    assert torch.equal(rounding.at_random(start.float(), torch.bfloat16), start)
    for change in (1e-4, -1e-4):
        moved = start.float() * (1 + change)
        kept = (rounding.at_random(moved, torch.bfloat16).float() / start.float() - 1).nanmean() / change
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
        found = lora.merge({name: each.detach().float() for name, each in model.named_parameters()})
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


def test_without_data_the_filter_runs_first_or_the_run_stops(tiny, monkeypatch, capsys):
    monkeypatch.setattr(papers_data, "SCRIPTS", Path.cwd())
    argv = [word for word in flags(tiny("qwen"), "", "run", f"{SFT} --steps 1") if word not in ("--data", "")]
    Path("filter_data.py").write_text("raise SystemExit('no network')")
    with pytest.raises(SystemExit, match="--data.*scenes.py"):
        train.main(argv)
    assert "will download" in capsys.readouterr().out and not Path("run/config.json").exists()

    scenes = f"import sys; sys.path.append({str(ROOT)!r}); import os, pathlib, scenes; assert 'RANK' not in os.environ"
    Path("filter_data.py").write_text(f"{scenes}; scenes.write_scenes(pathlib.Path('data'), 4)")
    run_ranks(2, train_in, Path.cwd(), argv)
    assert json.loads(Path("run/config.json").read_text())["data"] == "data/triplets.jsonl"


def train_in(folder, argv):  # noqa: F811
    os.chdir(folder)
    papers_data.SCRIPTS = folder
    train.main(argv)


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

    def spy(learner, settings, samples, lr):
        taught.append([learner.policy.text(sample.tokens) for sample in samples])
        return teach(learner, settings, samples, lr)

    monkeypatch.setattr(supervised, "raise_log_probs", spy)
    for number, more in enumerate([{"answer": "red"}, {"answer": "blue"}, {"answer": "A", "choices": ["x", "y"]}]):
        data = write_lines(Path("q.jsonl"), [row | more for row in lines("train.jsonl")])
        train.main(flags(tiny("qwen"), data, f"run-{number}", "--format-warmup 1 --steps 0 --val-size 0"))
    assert taught[0] == taught[1] and all(rewards.format_reward(text) for text in taught[0])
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
    assert re.search(r"train.jsonl:\d: mine.py:reward raised OSError", Path("log-0").read_text())
    assert os.listdir("parts/checkpoints") == ["step-2"]
    Path("broken").unlink()
    run_ranks(ranks, train.main, parts)
    assert_same_run(Path("whole"), Path("parts"))


def test_a_run_saves_by_the_clock_too_and_names_the_mend_when_memory_runs_out(tiny, monkeypatch):
    train.main(flags(tiny("qwen"), "train.jsonl", "run", f"{SFT} --save-minutes 1e-6 --keep 9"))
    assert len(os.listdir("run/checkpoints")) == 4
    monkeypatch.setattr(train, "validate", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    with pytest.raises(SystemExit, match="--resume with a lower --token-budget"):
        train.main(flags(tiny("qwen"), "train.jsonl", "other"))


def test_the_3b_gets_graphs_on_one_80_gb_card_and_less_room_costs_no_result():
    family, text, tower, tied = random_models.PAPER["Qwen2.5-VL-3B"]
    shape = memory.measure(random_models.make_config(family, text, tower, tied), 780, 2 * 1336 * 1176)
    settings = Settings("", dtype="bf16", recompute="on", token_budget=8192)
    assert memory.fitted(shape, settings, 1, True, 84e9)[0] == settings
    lean, line = memory.fitted(shape, settings, 1, True, 72e9)
    assert lean != settings and memory.estimate(shape, lean, 1, True) <= 72e9 and ", with " in line
    with pytest.raises(ValueError, match="will not fit.*--lora-rank 16"):
        memory.fitted(shape, settings, 1, True, 40e9)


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


def test_neighbours_win_and_are_recorded_but_nothing_ignored_and_no_home_path_is(tiny, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    subprocess.run(["git", "init", "-q"], check=True)
    Path(".gitignore").write_text("local_keys.py\n")
    Path("local_keys.py").write_text("KEY = 'hunter2'")
    Path("rewards.py").write_text("def score(text): return 7")
    body = "    from rewards import score\n    return {'reward': score(text), 'same': score is rewards.score}"
    Path("mine.py").write_text(f"import rewards, local_keys\ndef reward(text, row):\n{body}")
    source = shutil.copytree(tiny("qwen"), Path.cwd() / "models/base")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"_name_or_path": str(source)}))

    argv = own_flags(tiny, "run", f"--model {source} --lora-rank 2 --steps 1 --resume")
    train.main(argv)
    assert history(Path("run"))[1].items() >= {"reward": 7, "same": 1}.items() and sys.modules["rewards"] is rewards
    assert sorted(contents(Path("run/code/from-step-1/reward"))) == ["mine.py", "rewards.py"]
    assert not any(b"hunter2" in content for content in contents(Path("run")).values())
    published = contents(Path("run/model")) | contents(Path("run/adapter"))
    assert not any(str(Path.cwd()).encode() in content for content in published.values())

    Path("rewards.py").write_text("def score(text): return 10")
    train.main([*argv, "--steps", "2"])
    assert "one that it imports" in capsys.readouterr().out and history(Path("run"))[-2]["reward"] == 10


def test_the_patch_has_only_tracked_and_imported_code():
    for name, text in {"train.py": "import new, local_keys", ".gitignore": "local_keys.py"}.items():
        Path(name).write_text(text + "\n")
    for command in ("init -q", "add train.py .gitignore", "-c user.name=a -c user.email=a@b commit -qm first"):
        subprocess.run(["git", *command.split()], check=True)
    for name in ("new", "local_keys", "scratch"):
        Path(f"{name}.py").write_text("x = 1\n")
    patch = provenance.current_code(root=Path.cwd()).files["changes.patch"].decode()
    assert re.findall(r"\+\+\+ b/(.*)", patch) == ["new.py"]
