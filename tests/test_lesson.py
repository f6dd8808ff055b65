"""tools/lesson.py, and the exercises of docs/grpo.md that run on it."""

import re
import shlex
from statistics import mean

import pytest

import lesson
from cr3.training import settings
from helpers import ROOT, history, lines


def test_the_lesson_goes_from_chance_to_right_answers_by_looking(tmp_path, capsys):
    lesson.main(["--seed", "3", "--out", str(tmp_path)])
    first, *_, last = [mean(line["val"].values()) for line in history(tmp_path) if "val" in line]
    assert first < 0.65 and last >= 0.9
    assert (tmp_path / "report.html").exists() and (tmp_path / "model/model.safetensors").exists()

    shown = re.findall(r"(?m)^ +(\d\.\d) +([+-]\d\.\d\d) +'(.*)'$", capsys.readouterr().out)[:8]
    logged = next(group for group in lines(tmp_path / "samples.jsonl") if group["step"] == 21)
    assert [float(reward) for reward, _, _ in shown] == logged["rewards"]
    assert [float(advantage) for _, advantage, _ in shown] == pytest.approx(logged["advantages"], abs=0.01)

    rows = lines(tmp_path / "lesson/drawings/questions.jsonl")
    for prompt in lesson.PROMPTS.values():  # the words alone earn 50%
        answers = [row["answer"] for row in rows if row["prompt"] == prompt]
        assert [answers.count(answer) for answer in set(answers)] == [len(answers) / 2] * 2


def test_the_exercises_give_flags_that_training_has():
    commands = re.findall(r"`python tools/lesson\.py (--[^`]*)`", (ROOT / "docs/grpo.md").read_text())
    assert len(commands) == 5
    recipe = ["--model", "any", *lesson.RECIPE.split()]
    changed = {settings.parse([*recipe, *shlex.split(command)]) for command in commands}
    assert len(changed - {settings.parse(recipe)}) == 5
