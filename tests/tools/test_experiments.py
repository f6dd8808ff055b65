"""tools/experiments.py. Training and asking are stood in for; the scoring is evaluate.py's own."""

import json
import shlex
import subprocess
from pathlib import Path
from statistics import mean, stdev
from types import SimpleNamespace

import pytest

import evaluate
import experiments
from cr3.evaluation import benchmarks
from cr3.evaluation.saved import write_predictions
from cr3.outputs import Folder
from cr3.report import comparison

RIGHT = {"base": 2, "cr3": 10, "cr3-seed-1": 14, "cr3-seed-2": 15, "sft": 8, "sft-seed-1": 9, "sft-seed-2": 14}  # of 20


@pytest.fixture
def grid(scene_file, tmp_path, monkeypatch):
    """grid(flags) runs the script, with ~ at tmp_path, and returns the commands that it started."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    row = {"image": str(scene_file.parent / json.loads(scene_file.read_text().splitlines()[0])["image"]), "label": 1}
    (tmp_path / "vsr").mkdir()
    (tmp_path / "vsr/test.jsonl").write_text("".join(json.dumps(row | {"caption": f"{n}."}) + "\n" for n in range(20)))
    ran = []

    def run(command):
        ran.append(command)
        out = Path(command[command.index("--out") + 1])
        if command[1].endswith("train.py"):
            (out / "model").mkdir(parents=True)
            (out / "model/config.json").touch()
        else:
            items = benchmarks.load("vsr", tmp_path / "vsr")
            right = RIGHT[out.parent.name]
            wrong = "Yes, it is." if out.parent.name == "sft" and "--bare-word" in command else "No"
            out.mkdir(parents=True)
            write_predictions(
                out / "vsr.tsv", items, ["Yes"] * right + [wrong] * (20 - right), "--bare-word" in command
            )
            evaluate.main([f"--score=vsr={out}/vsr.tsv", f"--out={out}", *{"--bare-word"} & set(command)])
        return subprocess.CompletedProcess(command, 0)

    def main(flags=""):
        ran.clear()
        experiments.main(f"--model=~/m --out=~/grid --benchmark vsr=~/vsr --variants base sft cr3 {flags}".split())
        return list(ran)

    monkeypatch.setattr("grid.subprocess", SimpleNamespace(run=run))
    return main


def cells(tmp_path, variant):
    """Those of each line about this variant, from "ours" on."""
    lines = (tmp_path / "grid/results.md").read_text("utf-8").splitlines()
    return [[cell.strip() for cell in line.split("|")[3:-1]] for line in lines if f"| {variant} |" in line]


def test_seeds_are_added_to_a_finished_grid_and_shown_as_a_mean_and_its_spread(grid, tmp_path):
    assert len(grid()) == 5
    ran = grid("--seeds 0 1 2 2")
    trained = [(Path(command[5]).name, command[-2:]) for command in ran if command[1].endswith("train.py")]
    assert trained == [(f"{name}-seed-{seed}", ["--seed", seed]) for seed in "12" for name in ("sft", "cr3")]
    assert len(ran) == 8 and grid("--seeds 0 1 2") == []

    cr3, sft, gaps = [50, 70, 75], [40, 45, 70], [-10, -25, -5]
    assert cells(tmp_path, "cr3")[0] == [f"{mean(cr3):.1f} ± {stdev(cr3):.1f}", "", "3", ""]
    assert cells(tmp_path, "sft")[0] == [f"{mean(sft):.1f} ± {stdev(sft):.1f}", "", "3", f"-13.3 ± {stdev(gaps):.1f}"]
    assert cells(tmp_path, "base")[0] == ["10.0", "", "not trained", f"-55.0 ± {stdev(cr3):.1f}"]
    assert cells(tmp_path, "sft-seed-1")[0][-1].startswith("-25.0 (")

    for folder, commit in (("cr3", "a"), ("cr3-seed-1", "b")):
        (tmp_path / "grid" / folder / "config.json").write_text(json.dumps({"code": commit, "out": folder}))
    grid("--seeds 0 1")
    assert cells(tmp_path, "cr3")[0][2] == "2, which also differ in code"


def test_a_paired_gap_reads_replies_as_the_scores_did(grid, tmp_path):
    """Read loosely, all of sft's replies are right. As bare words, it is wrong on two where cr3 is right."""
    grid("--evaluate-flags=--bare-word")
    [[ours, _, _, gap]] = cells(tmp_path, "sft")
    assert (ours, gap) == ("40.0", "-10.0 (-25.0 to +0.0)")  # of Binomial(20, 0.1), 12% is 0 and 4% is over 4
    folder = tmp_path / "grid/cr3/eval"
    evaluate.main([f"--score=vsr={folder}/vsr.tsv", f"--out={folder}"])
    assert comparison.intervals("vsr", tmp_path / "grid/sft/eval", folder)[1] == ""


@pytest.mark.parametrize("flags", ["", "--evaluate-flags=--bare-word"])
def test_a_table_refuses_to_mix_readers_and_its_mend_works(grid, tmp_path, flags):
    grid(flags)
    table = (tmp_path / "grid/results.md").read_text()
    folder = Folder(tmp_path / "grid/sft/eval", "evaluate")
    results = json.loads((folder.path / "results.json").read_text())
    del results["vsr"]["reader"]  # as earlier releases wrote it
    folder.write("results.json", json.dumps(results))
    with pytest.raises(SystemExit, match="earlier reader") as refusal:
        grid(flags)
    [mend] = str(refusal.value).splitlines()[1:]
    evaluate.main(shlex.split(mend)[2:])
    assert grid(flags) == [] and (tmp_path / "grid/results.md").read_text() == table


def test_a_paired_gap_takes_the_stored_verdicts(grid, tmp_path):
    grid()
    table = (tmp_path / "grid/results.md").read_text()
    file = tmp_path / "grid/sft/eval/vsr.tsv"
    file.write_text(file.read_text().replace("\tYes\tNo\t", "\tYes\tYes\t"))  # as if today's reader read them otherwise
    assert "\tYes\tYes\t" in file.read_text().splitlines()[-1]
    grid()
    assert (tmp_path / "grid/results.md").read_text() == table
    write_predictions(file, benchmarks.load("vsr", tmp_path / "vsr"), ["Yes"] * 20)  # not what gave the score
    assert "lacks the vsr.tsv" in comparison.why_unpaired("vsr", file.parent, tmp_path / "grid/cr3/eval")


def test_a_tilde_is_the_home_folder(grid, tmp_path):
    words = [word for command in grid("--data=~/d --val-data ~/v") for word in command]
    assert {f"--data={tmp_path}/d", f"{tmp_path}/v", f"{tmp_path}/m", f"vsr={tmp_path}/vsr"} <= set(words)
    assert {path.name for path in tmp_path.iterdir()} == {"grid", "vsr"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("results.md", "# My results\n"),
        (
            "results.md",
            comparison.table_line(*comparison.header("score, 95% interval", "cr3")) + "\nSo SFT is worse.\n",
        ),
        ("recipe.json", '{"settings": ["flour", "eggs"]}'),
        ("recipe.json", "[" * 5000),
    ],
    ids=range(4),
)
def test_a_users_file_is_refused_before_any_work(grid, tmp_path, name, content):
    (tmp_path / "grid").mkdir()
    (tmp_path / "grid" / name).write_text(content)
    with pytest.raises(SystemExit, match=f"{name} was not written by this command"):
        grid()
    assert {file.name: file.read_text() for file in (tmp_path / "grid").iterdir()} == {name: content}


@pytest.mark.parametrize("name", ["recipe.json", "cr3/eval/results.json"])
def test_broken_json_is_named(grid, tmp_path, name):
    grid()
    (tmp_path / "grid" / name).write_text("{\n" + '"a": {' * 5000)
    with pytest.raises(SystemExit, match=f"{name}:1: JSON that is nested too deeply"):
        grid()


def test_a_label_stays_in_its_cell_as_text():
    assert comparison.table_line("vsr-a|<b>", "1") == "| vsr-a&#124;&#60;b> | 1 |\n"
