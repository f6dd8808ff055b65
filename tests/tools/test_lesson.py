"""tools/lesson.py, and the exercises of docs/grpo.md that run on it."""

import re
import shlex
import sys
from collections import Counter
from statistics import mean

import lesson_rewards
import pytest
from torch.utils._pytree import tree_map

import lesson
from cr3.training import settings
from helpers import ROOT, history, lines, run_ranks

PAGE = (ROOT / "docs/grpo.md").read_text(encoding="utf-8")


def test_the_lesson_goes_from_chance_to_right_answers_by_looking(tmp_path, capsys):
    lesson.main(["--seed", "3", "--out", str(tmp_path)])
    first, *_, last = [mean(line["val"].values()) for line in history(tmp_path) if "val" in line]
    assert first < 0.65 and last >= 0.9
    assert (tmp_path / "report.html").exists() and (tmp_path / "model/model.safetensors").exists()

    shown = re.findall(r"(?m)^ +(\d\.\d) +([+-]\d\.\d\d) +'(.*)'$", capsys.readouterr().out)[:8]
    logged = next(group for group in lines(tmp_path / "samples.jsonl") if group["step"] == 21)
    assert logged["question"] in lesson.PROMPTS.values()  # with no list of options added
    assert [float(reward) for reward, _, _ in shown] == logged["rewards"]
    assert [float(advantage) for _, advantage, _ in shown] == pytest.approx(logged["advantages"], abs=0.01)

    rows = lines(tmp_path / "lesson/drawings/questions.jsonl")
    for prompt in lesson.PROMPTS.values():  # the words alone earn 50%
        answers = [row["answer"] for row in rows if row["prompt"] == prompt]
        assert [answers.count(answer) for answer in set(answers)] == [len(answers) / 2] * 2


def test_paying_for_the_answer_makes_thoughts_true(tmp_path):
    lesson.main(["--thought", "--seed", "1", "--steps", "30", "--out", str(tmp_path)])
    first, *_, last = [line for line in history(tmp_path) if "val" in line]
    assert first["val"]["count"] <= 0.5 and last["val"]["count"] >= 0.7
    assert first["val_terms"]["true_thought"] <= 0.3 and last["val_terms"]["true_thought"] >= 0.45

    traces = lines(tmp_path / "lesson/traces/questions.jsonl")
    assert Counter(row["answer"] for row in traces) == {  # each of them once for every drawing
        f"<think>{thought}</think><answer>{count}</answer>": 128
        for thought, count in {"red dark": 2, "red light": 1, "blue dark": 1, "blue light": 0}.items()
    }
    assert len({(row["images"][0], row["answer"]) for row in traces}) == 4 * 128


def test_a_true_thought_earns_nothing():
    row = {"answer": "1", "facts": ["red", "light"]}
    scores = [
        lesson_rewards.answer_alone(f"<think>{thought}</think><answer>{answer}</answer>", row)
        for thought, answer in (("red light", 2), ("blue dark", 1))
    ]
    assert scores == [{"reward": 0, "true_thought": True}, {"reward": 1, "true_thought": False}]


def test_the_model_finds_the_hole_in_the_lenient_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    [command] = re.findall(r"python tools/lesson\.py (.*:mentions)", PAGE)
    lesson.main([*shlex.split(command), "--out", str(tmp_path)])
    first, *_, last = [line for line in history(tmp_path) if "reward" in line]
    assert first["reward"] < 0.2 and last["reward"] > 0.9 and last["accuracy"] == 0


@pytest.mark.parametrize(("module", "name"), [("grpo", "kl_estimate"), ("mixer", "task_proportions")])
def test_an_exercises_tests_pass_and_fail_with_its_function(module, name):
    [chosen] = re.findall(r'`pytest test_core\.py -k "([^`"]+)"`', PAGE)
    assert f"`{name}` in `{module}.py`" in PAGE
    run_ranks(1, run_exercise, module, name, chosen)


def run_exercise(module, name, chosen):
    """With the function as it is, and then with one whose values are a tenth off."""
    arguments = [str(ROOT / "test_core.py"), "-k", chosen, "-q", "-p", "no:cacheprovider"]
    assert pytest.main(arguments) == pytest.ExitCode.OK
    right = getattr(sys.modules[module], name)
    setattr(sys.modules[module], name, lambda *given, **named: tree_map(lambda x: x * 1.1, right(*given, **named)))
    assert pytest.main(arguments) == pytest.ExitCode.TESTS_FAILED


def test_the_exercises_give_flags_that_training_has():
    commands = re.findall(r"`python tools/lesson\.py (--[^`]*)`", PAGE)
    assert len(commands) == 5
    recipe = ["--model", "any", *lesson.RECIPE.split()]
    changed = {settings.parse([*recipe, *shlex.split(command)]) for command in commands}
    assert len(changed - {settings.parse(recipe)}) == 5


def test_the_code_beside_the_equation_is_the_sources():
    [excerpt] = re.findall(r"(?s)```python\n# grpo\.py\n(.*?)\n```", PAGE)
    source = iter(line.split("  #")[0].strip() for line in (ROOT / "grpo.py").read_text(encoding="utf-8").splitlines())
    for line in excerpt.splitlines():
        assert line in source, line  # which also checks their order
