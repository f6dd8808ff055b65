"""tools/photos.py, with a tiny model, made-up photos and stand-ins for the filter's encoders."""

import importlib
import json
from dataclasses import asdict
from pathlib import Path

import pytest
import random_reward
from test_coco import photo, write_images

import evaluate
import filter_data
import photos
import tasks
from cr3.evaluation import benchmarks, flags
from cr3.evaluation.saved import write_predictions
from cr3.report import comparison
from cr3.training import settings
from helpers import lines, write_lines

QUICK = {
    "pairs": "--val 0.2 --val-pairs 2",
    "training": "--lora-rank 2 --lora-layers 1 --mirror --max-new-tokens 2 --max-pixels 3136",
    "warm-up": photos.RECIPE["warm-up"] + " --format-warmup 1",
    "steps": photos.RECIPE["steps"] + " --batch-size 4 --steps 1",
    "grpo": photos.RECIPE["grpo"] + " --group-size 2",
    "evaluation": "--max-new-tokens 2 --max-pixels 3136",
}


@pytest.fixture
def coco_folder(tmp_path):
    write_images(tmp_path / "coco/images")
    write_lines(tmp_path / "coco/photos.jsonl", [photo(n) for n in range(60)])
    (tmp_path / "coco/sugarcrepe").mkdir()
    rows = {n: {"filename": f"{n}.jpg", "caption": "A dog.", "negative_caption": "A bus."} for n in range(60)}
    write_lines(tmp_path / "coco/sugarcrepe/replace_obj.json", [rows])
    return tmp_path / "coco"


@pytest.fixture
def ran(monkeypatch):
    """The scripts that were run, here in this process."""
    scripts = []

    def run(command, ranks=1):
        scripts.append(Path(command[0]).stem)
        importlib.import_module(scripts[-1]).main(list(map(str, command[1:])))

    monkeypatch.setattr("grid.run", run)
    monkeypatch.setenv("CR3_FEATURE_CACHE", "")
    monkeypatch.setattr(photos, "RECIPE", photos.RECIPE | QUICK)
    monkeypatch.setattr(photos, "LIMITS", {"triplets": 8, "sugarcrepe": 4})
    monkeypatch.setattr(filter_data, "text_scores", lambda name, triplets: [0.8] * len(triplets))
    monkeypatch.setattr(filter_data, "image_scores", lambda name, triplets, size: [0.8] * len(triplets))
    return scripts


def test_from_photos_to_the_report_and_again(tiny, coco_folder, ran, tmp_path, monkeypatch):
    out = tmp_path / "out"
    argv = [str(coco_folder), f"--out={out}", f"--model={tiny('qwen')}", "--dtype=bf16"]
    photos.main(argv)
    assert ran.count("train") == 1 and ran.count("evaluate") == 6
    assert len(lines(out / "pairs/val.jsonl")) == 2
    assert "| cr3-seed-0, blind |" in (out / "results.md").read_text()

    ran.clear()
    photos.main(argv)
    assert ran == ["coco", "filter_data"]

    with monkeypatch.context() as later_release:
        later_release.setitem(photos.RECIPE, "steps", "--steps 2")
        photos.main([*argv, "--report-only"])
        with pytest.raises(SystemExit, match="differ in their recipe"):
            photos.main(argv)

    page = (out / "results.md").read_text()
    (out / "results.md").write_text("my notes")
    with pytest.raises(SystemExit, match="has been changed since"):
        photos.main(argv)
    assert (out / "results.md").read_text() == "my notes"
    (out / "results.md").write_text(page)
    with pytest.raises(SystemExit, match="differ in their model"):
        photos.main([*argv, "--model=other"])
    with pytest.raises(SystemExit, match="differ in their dtype"):
        photos.main([*argv, "--dtype=fp32"])
    (coco_folder / "images/0.jpg").unlink()
    with pytest.raises(SystemExit, match="differ in their photos"):
        photos.main(argv)


def commands(argv):
    return [command for trial in photos.trials(photos.parse(argv)) for command in trial.commands()]


def test_each_control_differs_in_one_thing_and_nothing_trains_on_test_photos(tmp_path):
    for rate, accuracies in {"1e-4": (0.9, 0.6), "3e-4": (0.5, 0.5), "1e-3": (0.5, 0.7)}.items():  # the last counts
        (tmp_path / f"sft-lr-{rate}").mkdir()
        validations = [{"val": {"citm": accuracy}, "val_count": {"citm": 10}} for accuracy in accuracies]
        write_lines(tmp_path / f"sft-lr-{rate}/metrics.jsonl", validations)
    planned = commands(["coco", f"--out={tmp_path}", "--controls"])
    trained = [settings.parse(list(map(str, command[1:]))) for command in planned if command[0] == "train.py"]
    by_name = {Path(each.out).name: asdict(each) for each in trained}
    assert len(by_name) == len(trained) == 14 and not any("test.jsonl" in str(each) for each in trained)
    expected = {
        ("cr3-seed-2", "cr3-seed-0"): {"seed"},
        ("warm-up", "cr3-seed-0"): {"steps"},
        ("uniform-seed-0", "cr3-seed-0"): {"mixing"},
        ("random-seed-0", "cr3-seed-0"): {"reward"},
        ("unfiltered-seed-0", "cr3-seed-0"): {"data"},
        ("sft-lr-3e-4", "cr3-seed-0"): {"method", "format_warmup", "warmup_lr"},  # SFT can have no warm-up
        ("sft-lr-1e-4", "sft-lr-3e-4"): {"lr"},
        ("sft-seed-1", "sft-lr-1e-3"): {"seed"},
        ("sft-seed-2", "sft-lr-1e-3"): {"seed"},
    }
    for (name, other), changed in expected.items():
        assert {flag for flag, value in by_name[name].items() if value != by_name[other][flag]} == changed | {"out"}
    scored = {command[4]: command[2] for command in planned if command[0] == "evaluate.py"}
    assert scored[tmp_path / "sft-seed-0/eval"] == tmp_path / "sft-lr-1e-3/model"
    assert not any("sft-lr" in out.parent.name for out in scored)


def test_the_random_reward_does_not_depend_on_the_answer():
    for answer in "AB":
        paid = [random_reward.reward(tasks.tagged_reply(answer), {"answer": "A"})["reward"] for _ in range(2000)]
        assert set(paid) == {1, 2} and sum(paid) / 2000 == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_run_is_scored_as_it_was_trained(tmp_path, dtype):
    *_, last = planned = commands(["coco", f"--out={tmp_path}", f"--dtype={dtype}"])
    trained = settings.parse(list(map(str, [command for command in planned if command[0] == "train.py"][-1][1:])))
    scored = flags.parse(list(map(str, last[1:])))
    assert scored.model == f"{trained.out}/model"
    assert trained.dtype == dtype and getattr(scored, dtype)


def test_differences_are_paired_by_example_and_by_seed(scene_file, tmp_path):
    items = benchmarks.load("triplets", scene_file, limit=40)

    def scored(name, right_pairs):
        out = tmp_path / name / "eval"
        out.mkdir(parents=True)
        replies = [item.question.answer if int(item.unit) < right_pairs else "" for item in items]
        write_predictions(out / "triplets.tsv", items, replies)
        evaluate.main([f"--score=triplets={out}/triplets.tsv", f"--out={out}"])
        assert json.loads((out / "results.json").read_text())["triplets"]["score"] == 10 * right_pairs

    scores = {"untrained": 0, "cr3-seed-0": 10, "cr3-seed-1": 6, "cr3-seed-2": 5, "uniform-seed-1": 6, "sft-seed-3": 1}
    for name, right_pairs in scores.items():
        scored(name, right_pairs)
    means, runs = comparison.tables(photos.scored(tmp_path), ["triplets"], "cr3", {})
    gaps = {line[1]: line[-1] for line in means.lines}
    assert gaps == {"untrained": "-70.0 ± 26.5", "cr3": "", "uniform": "+0.0"}  # no run has SFT's seed
    assert runs.lines[-1][-1] == "+0.0 (+0.0 to +0.0)"  # unpaired, 6 of 10 would have a wide interval
