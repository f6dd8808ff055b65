"""What the released commits stored still opens. stored/make.py had each of them write the folders in its archive."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from pytest import approx
from stored.make import EVALUATION, GRID_FLAGS, RUNS, TRAINING
from stored.weights import draw_weights
from test_folders import BESIDE

import evaluate
import experiments
import report
import train as train_script
from commands import contents, plant, run_filter
from cr3.data.dataset import fingerprint, read_data
from cr3.evaluation import scoring
from cr3.evaluation.saved import read_predictions
from cr3.model.prompts import Processor
from cr3.reading import values
from helpers import ROOT, history, lines, policy_of, train_with_random_reward, write_lines

HELD_OUT = {"9a59c30": "6 3 4", "d50857c": "6 3 4", "24e5c5b": "3 8 1"}  # lines of questions.jsonl


@pytest.fixture(params=["9a59c30", "d50857c", "24e5c5b"], autouse=True)
def release(request, tmp_path, monkeypatch):
    with tarfile.open(ROOT / f"tests/stored/{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    draw_weights(tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    return request.param


def train(name, more=""):
    train_with_random_reward(f"{TRAINING} {RUNS[name]} --out {name} {more}".split())


@pytest.mark.parametrize("name", ["run", "sft-run"])
def test_a_run_resumes_with_its_own_rows(name, release, monkeypatch, capsys):
    if release != "24e5c5b" and name != "sft-run":  # judged as release 0.1 did, the same rows give the same figures
        monkeypatch.setattr(values, "in_tags", lambda reply: reply)
        monkeypatch.setattr(Processor, "stop_tokens", lambda *_: {2})
    folder = Path(name)
    theirs, their_groups = history(folder), lines(folder / "samples.jsonl")
    shutil.rmtree(folder / "model")
    for start in range(2):  # the second start reads the config that the first has written
        for later in folder.glob("checkpoints/step-[3-9]"):
            shutil.rmtree(later)
        train(name, f"--save-every {start + 1}")
        assert ("This run is from release 0." in capsys.readouterr().out) == (start == 0)
        for ours, line in zip(history(folder), theirs, strict=True):
            for key, value in line.items():
                assert ours[key] == (value if key == "phase" else approx(value, rel=1e-3, abs=1e-5)), key
        said = [[group["completions"] for group in side] for side in (lines(folder / "samples.jsonl"), their_groups)]
        assert said[0] == said[1]


def test_a_run_on_questions_keeps_its_validation_rows_and_says_what_is_read_differently(release, capsys, monkeypatch):
    asked, validate = [], train_script.validate
    monkeypatch.setattr(train_script, "validate", lambda *given: asked.append(given[-1]) or validate(*given))
    folder = Path("questions-run")
    theirs = history(folder)
    shutil.rmtree(folder / "model")
    for _ in range(2):
        for later in folder.glob("checkpoints/step-[3-9]"):
            shutil.rmtree(later)
        train("questions-run")
        assert "The data is read differently since release 0." in capsys.readouterr().out
    assert {frozenset(question.id for question in each) for each in asked} == {frozenset(HELD_OUT[release].split())}
    assert history(folder)[:3] == theirs[:3] and history(folder)[-1]["val_count"] == theirs[-1]["val_count"]


def test_a_run_is_not_resumed_on_other_rows():
    write_lines(Path("questions.jsonl"), lines("questions.jsonl")[1:])
    with pytest.raises(SystemExit, match="the data in questions.jsonl differs"):
        train("questions-run")


def test_a_checkpoint_and_an_export_are_models_that_know_how_they_were_trained():
    for name, thinks in (("run", True), ("sft-run", False)):
        shutil.copy("base/model.safetensors", f"{name}/model")
        for model in (f"{name}/checkpoints/step-2", f"{name}/model"):
            processor = policy_of(model).processor
            assert (processor.thinks, processor.max_pixels) == (thinks, 3136) and processor.source_pixels > 1e6


def test_a_runs_files_are_told_from_a_users(capsys):
    mine = plant(Path("run"), BESIDE)
    report.main(["run"])
    assert "the release's chart" not in Path("run/report.html").read_text("utf-8")
    train("run", "--steps 5")
    assert "resumes on other code" in capsys.readouterr().out
    train_with_random_reward(f"{TRAINING} --data run/scenes --out run --steps 1".replace("resume", "overwrite").split())
    left = contents(Path("run"))
    assert left.items() >= mine.items() and history(Path("run"))[-1]["step"] == 1
    assert not left.keys() & {"report.html", "checkpoints/step-2/progress.json"}


def test_a_pruned_run_is_left_alone_and_a_damaged_one_is_named():
    shutil.rmtree("sft-run/checkpoints")
    before = contents(Path("sft-run"))
    train("sft-run")
    assert contents(Path("sft-run")) == before
    Path("run/checkpoints/step-5/__0_0.distcp").write_bytes(b"")
    with pytest.raises(SystemExit, match="step-5: __0_0.distcp is damaged.*go on from .*step-[23]"):
        train("run")


def test_an_evaluation_scores_and_resumes(release):
    saved = Path("evaluation/replies/rank-0.jsonl")
    score = json.loads(Path("evaluation/results.json").read_text())["triplets"]["score"]
    items, theirs = read_predictions("triplets", Path("evaluation/triplets.tsv"))
    assert scoring.score("triplets", items, theirs)["score"] == score
    assert read_predictions("triplets", Path("quoted.tsv"))[1] == ["'=A", "=A"] * 4
    with pytest.raises(SystemExit, match="8 questions"):
        evaluate.main(f"{EVALUATION} --limit 4 --out evaluation".split())

    kept = [json.loads(line) | {"reply": "saved"} for line in saved.read_text().strip().splitlines()[:4]]
    write_lines(saved, kept)
    for _ in range(2):
        evaluate.main(f"{EVALUATION} --limit 8 --out evaluation".split())
        ours = read_predictions("triplets", Path("evaluation/triplets.tsv"))[1]
        assert ours.count("saved") == (0 if release == "24e5c5b" else 4)  # whose keys cover the code that asks
        assert all(one in ("saved", other) for one, other in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("release", ["9a59c30", "d50857c"], indirect=True)  # later ones have the files' digests
def test_an_old_reply_is_not_reused_once_the_template_has_been_edited():
    saved = Path("evaluation/replies/rank-0.jsonl")
    write_lines(saved, [json.loads(line) | {"reply": "saved"} for line in saved.read_text().strip().splitlines()])
    later = os.path.getmtime("base/model.safetensors") + 600
    os.utime("base/chat_template.jinja", (later, later))
    evaluate.main(f"{EVALUATION} --limit 8 --out evaluation".split())
    assert "saved" not in read_predictions("triplets", Path("evaluation/triplets.tsv"))[1]


def test_a_grid_is_continued(monkeypatch):
    theirs = Path("grid/results.md").read_text()
    recipe = json.loads(Path("grid/recipe.json").read_text())
    made_in = Path(recipe["triplets"][0])  # a benchmark is known by its full path
    resolve = Path.resolve
    monkeypatch.setattr(Path, "resolve", lambda path: made_in if path == Path("run/scenes") else resolve(path))
    monkeypatch.setattr("grid.run", None)
    experiments.main(GRID_FLAGS)
    assert Path("grid/results.md").read_text() == theirs


def test_filtered_data_is_read_and_stays_the_filters():
    assert len(read_data(Path("filtered/triplets.jsonl"))[0]) == 3
    edited = Path(shutil.copytree("filtered", "edited"))
    write_lines(edited / "triplets.jsonl", [row | {"caption": "mine"} for row in lines(edited / "triplets.jsonl")])
    with pytest.raises(SystemExit, match="triplets.jsonl (was not written|has been changed)"):
        run_filter(None, "run/scenes", edited)
    with pytest.raises(SystemExit, match="holds the rows of"):
        run_filter(None, "run/scenes/test.jsonl", "filtered")


@pytest.mark.parametrize("release", ["9a59c30"], indirect=True)
def test_the_filter_goes_on_in_a_folder_without_a_marker():
    run_filter(None, "run/scenes", "filtered", "--sample 4")
    assert len(lines("filtered/triplets.jsonl")) == 4


def test_stored_digests_keep_their_values():
    rows, digests = read_data(Path("run/scenes/triplets.jsonl"))
    assert fingerprint(rows, digests) == json.loads(Path("run/config.json").read_text())["data_fingerprint"]
