"""A run's two sides: none leaks into the other, and a run of release 0.2 keeps those that it had."""

import json
from pathlib import Path

import pytest
from PIL import Image

from cr3.training import run_data
from helpers import ROOT, write_lines

COLOURS = {"question": "Is it red or blue?", "choices": ["red", "blue", "nan"], "answer": "blue"}
FILES = {  # each is read or split differently today, and this is how a run says so
    "hint": (lambda n: {"question": "Which?", "hint": f"Look at {n}.", "answer": n}, "prompts differ"),
    "nan": (lambda n: COLOURS, "prompts differ"),
    "tasks": (lambda n: {"question": "?", "answer": n, "task": ["a", "A", "a", "b"][n % 4]}, "tasks differ"),
    "keys": (lambda n: {"question": "?", "choices": [2, 3, 4, 5], "answer": 2 + n % 2}, "a new run would refuse"),
    "comma": (lambda n: {"question": "?", "answer": f"{n},5"}, "a new run would refuse"),
    "prose": (lambda n: {"question": "?", "answer": n, "solution": f"I count {n}."}, ""),
    "poster": (lambda n: {"question": f"{n}?", "answer": n, "task": str(n % 5), "image": f"{max(n, 8)}.png"}, ""),
}
FLAGS = {"grpo": (False, False), "reward": (True, False), "sft": (False, True)}  # has_reward, is_sft


def write(name):
    for n in range(20):
        Image.new("RGB", (2, 2), (n, 0, 0)).save(f"{n}.png")
    return write_lines(Path(f"{name}.jsonl"), [{"image": f"{n}.png"} | FILES[name][0](n) for n in range(20)])


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("name", FILES)
def test_a_run_of_0_2_keeps_its_fingerprint_and_its_validation_rows(name, flags, capsys):
    """splits.json has what commit 24e5c5b gave: read_data(), fingerprint() and split() with a --val-size of 3."""
    fingerprint, held_out = json.loads((ROOT / "tests/stored/splits.json").read_text())[name][flags]
    data = run_data.read(write(name), None, 3, *FLAGS[flags], {"rows_from": "0.2", "seed": 0}, {})
    assert data.fingerprints == {"data_fingerprint": fingerprint}
    assert " ".join(row.id for row in data.val_rows) == held_out and len(data.train_rows + data.val_rows) == 20
    assert all(row.answer and not row.reply for row in data.train_rows)
    assert all(("Hint" in row.text) == (name == "hint") and "nan" not in row.text for row in data.val_rows)
    if flags != "reward":
        said = capsys.readouterr().out.partition("read differently")[2]
        assert FILES[name][1] in said and bool(said) == bool(FILES[name][1])


def test_val_data_that_leaves_nothing_to_train_on_is_refused():
    data, on_the_same_images = write("hint"), write("tasks")
    for val_data in (data, on_the_same_images):
        with pytest.raises(ValueError, match=f"is in --val-data {val_data}, or shares an image"):
            run_data.read(data, str(val_data), 3, False, False, {}, {})
        stored = run_data.read(data, str(val_data), 3, False, False, {"rows_from": "0.2"}, {})
        assert len(stored.train_rows) == len(stored.val_rows) == 20


def test_val_datas_tasks_are_spelt_as_those_of_the_data():
    write_lines(Path("val.jsonl"), [{"question": "Other?", "answer": 1, "task": task} for task in "BBc"])
    data = run_data.read(write("tasks"), "val.jsonl", 3, False, False, {}, {})
    assert [row.task for row in data.val_rows] == list("bbc")
