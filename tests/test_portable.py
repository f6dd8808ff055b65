"""Windows' rules, held on Linux: no locale decides an encoding, and no file is moved or deleted while it is open.

mypy, which reads the source as Windows would, finds the calls that Windows lacks.
"""

import ast
import gc
import os
import pickle
import sys
from pathlib import Path

import psutil
import pytest
import torch

from cr3.model import checkpoint
from helpers import ROOT, command, history

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}


def opens_text(call):
    if isinstance(call.func, ast.Attribute) and call.func.attr in ("read_text", "write_text"):
        return True
    is_builtin = isinstance(call.func, ast.Name) and call.func.id == "open"
    return is_builtin and not any(isinstance(mode, ast.Constant) and "b" in mode.value for mode in call.args[1:2])


def test_every_text_file_is_opened_with_an_encoding():
    lacking = []
    for file in [*ROOT.glob("*.py"), *ROOT.glob("cr3/**/*.py"), *ROOT.glob("tools/*.py")]:
        for call in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(call, ast.Call) and opens_text(call) and "encoding" not in {k.arg for k in call.keywords}:
                lacking.append(f"{file.relative_to(ROOT)}:{call.lineno}")
    assert not lacking


@pytest.mark.parametrize("kind", ["PosixPath", "WindowsPath"])
def test_a_checkpoint_loads_on_another_system(kind, tmp_path):
    """Its index is a pickle, which holds the folder's path in the class of the system that saved it."""
    checkpoint.save(tmp_path / "step-1", {"a": torch.ones(3)}, {"step": 1})
    index = tmp_path / "step-1/.metadata"
    saved = pickle.dumps(pickle.loads(index.read_bytes()), protocol=2)
    assert type(Path()).__name__.encode() in saved
    index.write_bytes(saved.replace(type(Path()).__name__.encode(), kind.encode()))
    assert list(checkpoint.Reader(index.parent).read_metadata().state_dict_metadata) == ["a"]


def test_the_commands_run_in_an_ascii_locale_and_move_no_open_file(tmp_path):
    folders = os.pathsep.join(map(str, [ROOT, ROOT / "tools", ROOT / "tests"]))
    script = [sys.executable, "-c", "import test_portable; test_portable.run_commands()"]
    shown = command(script, cwd=tmp_path, env=ASCII_LOCALE | {"PYTHONPATH": folders})
    assert [line["step"] for line in history(tmp_path / "a run") if "phase" in line] == [1, 2]
    assert "Is it 红色?" in shown and "CR³" in (tmp_path / "a run/report.html").read_text(encoding="utf-8")
    assert "红色" in (tmp_path / "scores/questions.tsv").read_text(encoding="utf-8")


def run_commands():
    import ask
    import evaluate
    import lesson
    import report
    import train

    gc.disable()  # or a file might be closed in time only by luck
    sys.addaudithook(refuse_if_open)
    lesson.main(["--format-warmup=1", "--steps=0"])
    image = "runs/lesson/lesson/drawings/0.png"
    Path("data.jsonl").write_text(f'{{"image": "{image}", "prompt": "红色?", "answer": "是"}}\n' * 2, encoding="utf-8")
    flags = "--model runs/lesson/model --data data.jsonl --val-size 0 --batch-size 2 --max-new-tokens 2".split()
    for more in ("--steps 2", "--steps 1 --overwrite", "--steps 2 --resume"):
        train.main([*flags, "--out=a run", "--keep=1", *more.split()])
    report.main(["a run"])
    evaluate.main(["--model=a run/model", "--benchmark=questions=data.jsonl", "--out=scores"])
    ask.main(["--model=a run/model", f"--image={image}", "--prompt=Is it 红色?"])


def refuse_if_open(event, arguments):
    """As Windows does, also for a file that is mapped, and for a folder that holds one."""
    if event not in ("os.rename", "os.remove", "shutil.rmtree") or str(arguments[0]).endswith(".lock"):
        return
    paths = [Path(os.path.abspath(each)) for each in arguments[:2] if isinstance(each, str | Path)]
    process = psutil.Process()
    mapped = [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text(encoding="utf-8").splitlines()]
    for file in {*mapped, *(each.path for each in process.open_files())}:
        assert not any(file == str(path) or file.startswith(f"{path}/") for path in paths), f"{event}: {file} is open"
