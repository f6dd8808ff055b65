"""A wheel and a git URL, each installed outside the checkout. Dependencies come from the test's own environment."""

import shutil
import site
import sys

import pytest

from helpers import ROOT, command, flags, history, lines, torchrun


def untracked(folder, names):
    ignored = {"__pycache__", *(("runs", "data", "build", "dist") if folder == str(ROOT) else ())}
    return [name for name in names if name in ignored or (name.startswith(".") and name != ".gitignore")]


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_runs_the_main_job_and_adds_only_cr3(route, tiny, scene_file, tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, source, ignore=untracked)
    if route == "wheel":
        command([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source])
        [requirement] = tmp_path.glob("cr3-*.whl")
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
            command(["git", *step.split()], cwd=source)
        requirement = f"git+file://{source}"
    command([sys.executable, "-m", "venv", "--without-pip", venv])
    python, cr3, [packages] = venv / "bin/python", venv / "bin/cr3", venv.glob("lib/python*/site-packages")
    command([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement])
    assert {path.name.split("-")[0] for path in packages.iterdir()} == {"cr3"}
    shutil.rmtree(source)
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    launch = [cr3] if route == "wheel" else [python, *torchrun("-m", "cr3")[1:]]
    command([*launch, "train", *flags(tiny("qwen"), scene_file, "run", "--steps 1")], cwd=tmp_path)
    assert [line.get("phase") for line in history(tmp_path / "run")] == [None, "grpo", None]
    if route == "wheel":
        asked = command(
            [
                cr3,
                "evaluate",
                "--model=run/model",
                f"--benchmark=triplets={scene_file}",
                "--limit=4",
                "--max-new-tokens=2",
            ],
            cwd=tmp_path,
        )
        command([cr3, "report", "run"], cwd=tmp_path)
        assert "triplets: 0.00" in asked and (tmp_path / "run/report.html").exists()
        theirs = "import cr3, evaluate; print(evaluate.load.__module__)"
        assert command([python, "-c", theirs], cwd=tmp_path).split() == ["evaluate.loading"]
        assert all(file.read_bytes() == (ROOT / file.name).read_bytes() for file in packages.glob("cr3/scripts/*.py"))
    else:
        models = ["--text-model=sentence-transformers/all-MiniLM-L6-v2", "--image-model=facebook/dinov2-small"]
        command([cr3, "filter", f"--source={scene_file}", "--sample=3", "--image-threshold=0", *models], cwd=tmp_path)
        assert len(lines(tmp_path / "data/triplets.jsonl")) == 3
        command([cr3, "lesson", "--steps=1", "--format-warmup=1"], cwd=tmp_path)
        assert (tmp_path / "runs/lesson/report.html").exists()
