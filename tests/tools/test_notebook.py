"""docs/lesson.ipynb, and the checks that it gives a student."""

import re

import nbformat
import pytest
import torch
from nbclient import NotebookClient

import grpo
import lesson_checks
from helpers import ROOT

ADVANTAGES = """
def my_advantages(rewards):
    return (rewards - rewards.mean(-1, keepdim=True)) / (rewards.std(-1, keepdim=True) + 1e-4)
"""
LOSS = """
def my_loss(logp, old_logp, advantages, mask, *, clip, beta, ref_logp, weights):
    ratio = (logp - old_logp).exp()
    a = advantages[:, None]
    objective = torch.minimum(ratio * a, ratio.clamp(1 - clip, 1 + clip) * a)
    penalty = beta * grpo.kl_estimate(logp, ref_logp, mask)
    return -((objective - penalty) * mask * weights[:, None]).sum()
"""
CLIPPED = "torch.minimum(ratio * a, ratio.clamp(1 - clip, 1 + clip) * a)"
SOLVED = """
from unittest.mock import Mock
my_advantages, my_loss = Mock(wraps=my_advantages), Mock(wraps=my_loss)
"""
FINDINGS = """
assert ((after - before).sign() == advantages.sign()).all()
assert my_advantages.call_args.args[0].shape == (16, 8) and len(my_loss.call_args.args[0]) > 8
assert [record.get("reward") for record in yours] == [record.get("reward") for record in ours]
"""


def test_the_notebook_runs_as_it_is_and_then_trains_with_a_students_functions(tmp_path, monkeypatch):
    """With 3 steps of GRPO in place of 80. test_lesson.py shows that the recipe learns."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "docs/lesson.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for old, new in {"--steps=80": "--steps=3", '"runs/notebook"': repr(str(tmp_path))}.items():
        [cell] = [cell for cell in cells if old in cell.source]
        cell.source = cell.source.replace(old, new)
    added = [nbformat.v4.new_code_cell(code) for code in (ADVANTAGES + LOSS + SOLVED, cells[-1].source, FINDINGS)]
    notebook.cells += added

    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": ROOT / "docs"}}).execute()
    outputs = [output for cell in cells for output in cell.outputs]
    said = "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 5
    assert "You have not written it yet" in said and "Right" not in said
    before, after = re.search(r"for a blue shape: (\S+) -> (\S+)", said).groups()
    assert float(after) > float(before)


def checked(source):
    names = {"torch": torch, "grpo": grpo}
    exec(source, names)
    if "my_loss" in names:
        return lesson_checks.check_loss(names["my_loss"])
    return lesson_checks.check_advantages(names["my_advantages"])


@pytest.mark.parametrize(
    ("source", "right", "wrong", "told"),
    [
        (ADVANTAGES, "return", "", "returns None"),
        (ADVANTAGES, "std(-1,", "std(-1, correction=0,", "over G - 1"),
        (ADVANTAGES, "std(-1,", "var(-1,", "square root"),
        (ADVANTAGES, "mean(-1, keepdim=True)", "mean()", "Each row is a group"),
        (ADVANTAGES, "mean(-1, keepdim=True)", "mean(-1)", "raises RuntimeError.*keepdim"),
        (ADVANTAGES, " + 1e-4", "", "nan.*tied group"),
        (ADVANTAGES, "std(-1, keepdim=True) + 1e-4)", "var(-1, keepdim=True) + 1e-4).sqrt()", "not to the variance"),
        (LOSS, "weights[:, None]", "weights", r"raises RuntimeError.*weights\[:, None\]"),
        (LOSS, "return -", "return ", "You get 2.0, and should get -2.0.*minus"),
        (LOSS, "logp - old_logp", "old_logp - logp", "now over the old"),
        (LOSS, "(logp - old_logp).exp()", "logp / old_logp", r"exp\(logp - old_logp\)"),
        (LOSS, "logp - old_logp", "logp.detach() - old_logp", "not its gradient"),
        (LOSS, CLIPPED, "ratio * a", r"above 1 \+ clip"),
        (LOSS, CLIPPED, "ratio.clamp(1 - clip, 1 + clip) * a", "wrong way"),
        (LOSS, CLIPPED, "torch.minimum(ratio, ratio.clamp(1 - clip, 1 + clip)) * a", "after you multiply"),
        (LOSS, "1 - clip, 1 + clip", "0.8, 1.2", "that you are given"),
        (LOSS, "advantages[:, None]", "advantages", "raises RuntimeError.*share its advantage"),
        (LOSS, ".sum()", ".mean()", "Sum over all tokens"),
        (LOSS, ".sum()", "", r"shape \[1, 1\]"),
        (LOSS, " * weights[:, None]", "", "completion's weight"),
        (LOSS, " * mask", "", "Padding"),
        (LOSS, "objective - penalty", "objective + penalty", "from the objective"),
        (LOSS, "(logp, ref_logp, mask)", "(logp, old_logp, mask)", "ref_logp, mask"),
        (LOSS, "- penalty) * mask * weights[:, None]", "* mask * weights[:, None] - penalty)", "apply to it too"),
    ],
    ids=lambda value: "" if "\n" in value else None,
)
def test_a_check_names_the_mistake(source, right, wrong, told, capsys):
    assert checked(source) and not checked(source.replace(right, wrong))
    assert re.search(told, capsys.readouterr().out, re.DOTALL)


def test_a_student_may_rename_the_rewards():
    assert checked(ADVANTAGES.replace("rewards", "r"))
