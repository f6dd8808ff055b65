"""What release 0.1 (commit 9a59c30) made public still works, from where it was."""

import ast
import json
import pkgutil
import runpy
import shutil
import subprocess
import sys

import pytest
from test_export import assert_is_the_export

from helpers import ROOT, assert_same_run, command, flags, run_ranks, torchrun, train_with_random_reward
from released import arguments

RELEASED = json.loads((ROOT / "tests/released-0.1.json").read_text())
SCRIPTS = {"train", "evaluate", "filter_data", "ask", "cli"}


def test_every_name_is_still_there_and_takes_the_same_arguments():
    assert len(RELEASED["names"]) > 300
    for name, was in RELEASED["names"].items():
        value = pkgutil.resolve_name(name.replace(".", ":", 1))
        if was is not None:
            now = arguments(value)
            assert now[: len(was)] == was, name
            assert all("=" in added or "*" in added for added in now[len(was) :]), name


def test_a_star_import_and_dir_find_the_names_that_are_defined_in_internals():
    import tasks

    namespace = {}
    exec("from tasks import *", namespace)
    expected = {name.split(".")[1] for name in RELEASED["names"] if name.startswith("tasks.")}
    assert expected <= namespace.keys() and expected <= set(dir(tasks)) and not hasattr(tasks, "no_such_name")


@pytest.mark.parametrize("script", RELEASED["flags"])
def test_every_flag_is_still_there(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / script), run_name="__main__")
    assert set(RELEASED["flags"][script]) <= set(capsys.readouterr().out.split("options:")[1].split())


def test_there_is_no_new_top_level_module_and_internals_import_no_script():
    released = {name.split(".")[0] for name in RELEASED["names"]}
    assert {file.stem for file in ROOT.glob("*.py")} <= released | {"setup", "conftest", "test_core"}
    for file in ROOT.glob("internals/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported = {node.module} if isinstance(node, ast.ImportFrom) else {alias.name for alias in node.names}
                assert not imported & SCRIPTS, file


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A checkout of the release, with a script that trains as train_with_random_reward does."""
    folder = tmp_path_factory.mktemp("release")
    if subprocess.run(["git", "archive", "-o", folder / "release.tar", "9a59c30"], cwd=ROOT).returncode:
        pytest.skip("needs commit 9a59c30 in the git history")
    shutil.unpack_archive(folder / "release.tar", folder)
    script = "import sys; sys.path.insert(0, 'tests'); import helpers; helpers.train_with_random_reward(sys.argv[1:])"
    (folder / "run.py").write_text(script)
    return folder


@pytest.mark.parametrize(
    ("family", "count", "more"),
    [
        ("smolvlm", 1, "--mirror --format-warmup 1 --beta 0.1 --temperature 0.8 --token-budget 1"),
        ("qwen", 2, "--batch-size 5 --format-warmup 1 --updates-per-rollout 2"),
        ("internvl", 1, "--lora-rank 2 --beta 0.1"),
    ],
)
def test_a_run_is_the_releases_bit_for_bit_and_the_releases_resumes(
    release, tiny, scene_file, tmp_path, family, count, more
):
    def argv(name):
        return flags(tiny(family), scene_file, tmp_path / name, f"--save-every 1 --keep 9 --resume {more}")

    launch = torchrun("--nproc-per-node", count) if count > 1 else [sys.executable]
    command([*launch, "run.py", *argv("theirs")], cwd=release)
    assert_is_the_export(max((tmp_path / "theirs/checkpoints").glob("step-*")), tmp_path / "theirs/model")
    shutil.copytree(tmp_path / "theirs", tmp_path / "resumed", ignore=shutil.ignore_patterns("model", "step-[4-9]"))
    for name in ("ours", "resumed"):
        run_ranks(count, train_with_random_reward, argv(name))
        assert_same_run(tmp_path / "theirs", tmp_path / name, apart_from=["kl"])  # which the release did not log
