"""No command replaces or deletes a file that it did not write, and none shares its folder."""

import contextlib
import itertools
import json
import os
import random
import shutil
import sys

import pytest

import evaluate
import scenes
from commands import (
    contents,
    killed,
    plant,
    run_evaluate,
    run_filter,
    run_report,
    run_scenes,
    run_train,
)
from cr3 import outputs
from cr3.errors import UserError
from helpers import exit_codes, lines, start_ranks, write_lines

BESIDE = """
    notes.txt .lock model.old/a model.partial/a config.partial results.partial triplets.partial evaluation.partial
    model/README.md model/onnx/a adapter/README.md checkpoints/a.pt checkpoints/partial/a checkpoints/step-1/a
    checkpoints/step-2/a checkpoints/step-2.old/a checkpoints/step-90/a code/a.py code/from-step-1/a tensorboard/a
    images/a.png scores/a.json scores/scratch-0/a replies/a.jsonl scenes/a scenes/images/a.png
"""
IN_THE_WAY = """
    config.json metrics.jsonl samples.jsonl report.html model/config.json model/model.safetensors triplets.jsonl
    checkpoints/step-1/progress.json checkpoints/step-3/__0_0.distcp test.jsonl filter.json filter.png triplets.tsv
    results.json evaluation.json replies/rank-0.jsonl scenes/triplets.jsonl scenes/test.jsonl
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return scenes.write_scenes(tmp_path_factory.mktemp("few"), count=3)


@pytest.fixture
def do(tiny, data, tmp_path):
    def do(function, more="", out=tmp_path / "out", data=data):
        function(tiny("qwen"), data, out, more)
        return out

    return do


@pytest.mark.parametrize("seed", range(int(os.environ.get("CR3_TEST_SEEDS", 2))))
def test_any_commands_kills_and_flags_leave_a_users_files_byte_for_byte(tiny, data, tmp_path, seed):
    rng, out, outcomes = random.Random(seed), tmp_path / "out", []
    steps = [
        *((run_train, out, more) for more in ("", "--resume", "--resume --steps 3 --keep 1", "--overwrite") * 2),
        *((run_scenes, folder, more) for folder, more in itertools.product((out, out / "scenes"), ("0", "1 1"))),
        *((run_evaluate, out, more) for more in ("", "--limit 4")),
        *((run_filter, out, more) for more in ("", "--text-threshold 0.9")),
    ]
    mine = plant(out, " ".join(rng.sample(BESIDE.split(), 15)))
    for function, folder, more in rng.sample(steps, len(steps)):
        free = [name for name in BESIDE.split() if not (out / name).exists()]
        mine |= plant(out, " ".join(rng.sample(free, min(1, len(free)))))
        if rng.random() < 0.25:  # takes a name that we use, also if our own file has it
            name = rng.choice(IN_THE_WAY.split())
            is_ours_by_name = name.startswith(("checkpoints", "replies", "metrics", "samples"))
            if not (is_ours_by_name and (out / name).exists()):
                mine |= plant(out, name)
        arguments = tiny("qwen"), data, folder, more
        if rng.random() < 0.35:
            point = out, rng.randint(1, 90 if function is run_train else 25)
            outcomes += exit_codes(start_ranks(1, killed, point, function, *arguments))
        else:
            with contextlib.suppress(SystemExit, UserError):
                function(*arguments)
                outcomes.append(0)
        assert contents(out).items() >= mine.items(), (function, more)
    assert 0 in outcomes  # not everything was refused


def publish_files(target, files):
    with outputs.publishing(target) as partial:
        for name, text in files.items():
            (partial / name).write_text(text)


def test_a_kill_at_any_point_of_publishing_loses_nothing_and_blocks_nothing(tmp_path):
    old, new = {"config.json": "1", "a": "1", "b": "1"}, {"config.json": "2", "a": "2", "c": "2"}
    for count in itertools.count(1):
        target = tmp_path / str(count) / "model"
        publish_files(target, old)
        mine = plant(target, "README.md")
        [code] = exit_codes(start_ranks(1, killed, (target.parent, count), publish_files, target, new))
        left = {name: content.decode() for name, content in contents(target).items() if name in old | new}
        assert left in (old, new) or "config.json" not in left
        publish_files(target, {"a": "3"})
        assert contents(target.parent) == {"model/a": b"3", "model/README.md": mine["README.md"]}
        if code == 0:
            break
    assert count > 10


def test_a_run_works_around_a_users_files_and_follows_the_umask(do, tmp_path):
    out = tmp_path / "out"
    umask = os.umask(0o027)
    try:
        do(run_train, "--tensorboard")
        do(run_report)
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in out.rglob("*") if path.is_file()} == {0o640}
    mine = plant(out, BESIDE)
    do(run_train, "--resume --steps 3 --keep 1")
    assert [file.parent.name for file in out.glob("checkpoints/*/progress.json")] == ["step-3"]
    do(run_train, "--overwrite --steps 1")
    fresh = contents(do(run_train, "--steps 1", out=tmp_path / "fresh"))
    assert contents(out).keys() == fresh.keys() | mine.keys() and contents(out).items() >= mine.items()


@pytest.mark.parametrize(
    ("function", "more", "name"),
    [
        *((run_train, "--overwrite", name) for name in ("config.json", "metrics.jsonl", "model/model.safetensors")),
        (run_train, "--resume", "checkpoints/step-7/progress.json"),
        *((run_scenes, "0 1", name) for name in ("triplets.jsonl", "test.jsonl")),
        *((run_evaluate, "", name) for name in ("triplets.tsv", "results.json", "evaluation.json")),
        *((run_filter, "", name) for name in ("triplets.jsonl", "filter.json", "filter.png")),
    ],
)
def test_a_users_file_in_the_way_is_named_and_nothing_is_written(do, tmp_path, function, more, name):
    mine = plant(tmp_path / "out", name)
    with pytest.raises((SystemExit, UserError), match=f"out/{name.split('/')[0]}.*move .* away"):
        do(function, more)
    assert contents(tmp_path / "out") == mine


def test_a_file_that_the_user_has_edited_or_copied_is_theirs(do, tmp_path):
    out = do(run_train)
    do(run_scenes, out=out / "scenes")
    shutil.copytree(out / "model", tmp_path / "no-run/model")
    for name in ("model/generation_config.json", "scenes/triplets.jsonl"):
        (out / name).write_text((out / name).read_text() + "\n")
    mine = plant(out, "report.html")
    before = contents(tmp_path)
    for function, more, folder in [
        (run_train, "--overwrite", out),
        (run_train, "--overwrite", tmp_path / "no-run"),
        (run_scenes, "", out / "scenes"),
        (run_report, "", out),
    ]:
        with pytest.raises((SystemExit, UserError), match="away"):
            do(function, more, out=folder)
    assert contents(tmp_path) == before and contents(out).items() >= mine.items()


@pytest.mark.parametrize("function", [run_train, run_evaluate, run_filter, run_scenes])
def test_a_folder_in_use_is_refused(do, tmp_path, function):
    with outputs.claim(tmp_path / "out", "other"), pytest.raises((SystemExit, UserError), match="another run is writ"):
        do(function)
    assert not contents(tmp_path / "out")


def test_the_filters_ranks_are_one_owner(data, tmp_path):
    out = tmp_path / "out"
    with outputs.claim(out, "filter"):
        assert exit_codes(start_ranks(2, run_filter, None, data, out)) == [1, 1]
    assert [path.name for path in out.iterdir()] in ([], [".cr3.lock"])
    assert exit_codes(start_ranks(2, run_filter, None, data, out)) == [0, 0]
    assert len(lines(out / "triplets.jsonl")) == 3 and not list(out.glob("cr3-partial*"))


def test_a_second_source_is_refused_but_a_moved_one_is_not(do, data, tmp_path, monkeypatch):
    source = shutil.copytree(data.parent, tmp_path / "source")
    before = contents(out := do(run_filter, data=source))
    with pytest.raises(SystemExit, match="holds the rows of .*source"):
        do(run_filter, data=scenes.write_scenes(tmp_path / "other", 3, seed=1))
    assert contents(out) == before
    do(run_filter, data=source.rename(tmp_path / "moved"))
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(SystemExit, match="both the source and the result"):
        do(run_filter, data="~/out/triplets.jsonl")
    assert contents(out)["triplets.jsonl"] == before["triplets.jsonl"]


def test_a_result_is_not_replaced_by_less_or_by_another_files(do, data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="no memory"):
        patch.setattr("cr3.greedy.rollout", lambda *_: sys.exit("no memory"))
        do(run_evaluate, "--think")  # has no reply, and so no hold on the folder
    do(run_evaluate, "--limit 4")
    before = contents(out := do(run_evaluate))
    assert json.loads(before["results.json"])["triplets"]["questions"] == 12
    with pytest.raises(SystemExit, match="12 questions of triplets, which --limit 4"):
        do(run_evaluate, "--limit 4")
    with pytest.raises(SystemExit, match="another think"):
        do(run_evaluate, "--think")
    with pytest.raises(SystemExit, match="label this one"):
        do(run_evaluate, data=write_lines(data.with_name("other.jsonl"), lines(data)[1:]))
    with pytest.raises(SystemExit, match="label this one"):
        evaluate.main([f"--score=triplets={shutil.copy(out / 'triplets.tsv', tmp_path)}", f"--out={out}"])
    evaluate.main([f"--score=triplets={out}/triplets.tsv", f"--out={out}"])
    assert contents(out) == before


def test_checkpoints_and_the_model_may_be_links(do, tmp_path):
    (out := tmp_path / "out").mkdir()
    for name in ("checkpoints", "model"):
        (out / name).symlink_to(tmp_path / f"disk/{name}")
    with pytest.raises(SystemExit, match="checkpoints is a link to .*, which does not exist"):
        do(run_train)
    mine = plant(tmp_path / "disk", "checkpoints/a model/a")
    for more, steps in [("", "12"), ("--resume --steps 3", "23"), ("--overwrite --steps 1", "1")]:
        do(run_train, more)
        assert sorted(os.listdir(tmp_path / "disk/checkpoints")) == ["a", *(f"step-{step}" for step in steps)]
        assert (tmp_path / "disk/model/model.safetensors").exists()
    assert contents(tmp_path / "disk").items() >= mine.items()
