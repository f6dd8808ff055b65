"""What release 0.1 (commit 9a59c30) made public still works, from where it was."""

import ast
import json
import pkgutil
import runpy
import sys

import pytest

from helpers import ROOT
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
