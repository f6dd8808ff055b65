"""The checks of docs/lesson.ipynb. Each holds a student's function to grpo.py's, on small cases that add one idea at a
time, and gives a hint for the first that fails.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grpo import group_advantages, grpo_loss  # ours, also while a student's stand in for them in that module

Function = Callable[..., Any]

ADVANTAGE_CASES = [
    ([[2, 1, 0]], "Take the group's mean from each reward, and divide by the std, whose variance is over G - 1."),
    ([[4, 0, 2]], "Divide by the std, which is the square root of the variance."),
    ([[2, 1, 0], [7, 5, 6]], "Each row is a group, with a mean and a std of its own. Mind keepdim=True."),
    ([[1, 1, 1]], "A tied group has a std of 0. Add 1e-4 to the std before you divide."),
    ([[0.02, 0.01, 0]], "Add 1e-4 to the std, and not to the variance."),
]
ONE_TOKEN = {  # the cases below change this one. They give probabilities, whose logs the function gets
    "logp": [[0.5]],
    "old_logp": [[0.5]],
    "ref_logp": [[0.5]],
    "advantages": [2.0],
    "mask": [[True]],
    "weights": [1.0],
    "clip": 0.2,
    "beta": 0.0,
}
THREE_TOKENS = {"logp": [[0.5] * 3] * 2, "old_logp": [[0.5] * 3] * 2, "ref_logp": [[0.5] * 3] * 2}
TWO_COMPLETIONS = THREE_TOKENS | {"advantages": [2.0, -1.0], "mask": [[True] * 3] * 2, "weights": [1.0, 1.0]}
LOSS_CASES: list[tuple[dict[str, Any], str]] = [
    ({}, "The objective is ratio * advantage, the ratio is exp(logp - old_logp), and the loss is minus the objective."),
    ({"logp": [[0.55]]}, "The ratio is the probability now over the old one: exp(logp - old_logp)."),
    ({"logp": [[0.75]]}, "A good completion gains nothing from a ratio above 1 + clip."),
    ({"logp": [[0.25]]}, "A ratio that has gone the wrong way is not clipped. Take the minimum of the two products."),
    ({"logp": [[0.75]], "advantages": [-2.0]}, "Take the minimum after you multiply by the advantage, and not before."),
    ({"logp": [[0.25]], "advantages": [-2.0]}, "A bad completion gains nothing from a ratio below 1 - clip."),
    ({"logp": [[0.75]], "clip": 0.1}, "Use the `clip` that you are given."),
    (
        TWO_COMPLETIONS,
        "Sum over all tokens: the weights already take the mean. "
        "A completion's tokens share its advantage and its weight: advantages[:, None] and weights[:, None].",
    ),
    (TWO_COMPLETIONS | {"weights": [0.5, 0.25]}, "Multiply each token by its completion's weight, weights[:, None]."),
    (TWO_COMPLETIONS | {"mask": [[True] * 3, [True, False, False]]}, "Padding must not count: multiply by the mask."),
    ({"ref_logp": [[0.25]], "beta": 0.5}, "Take beta * grpo.kl_estimate(logp, ref_logp, mask) from the objective."),
    (
        TWO_COMPLETIONS | {"ref_logp": [[0.25] * 3] * 2, "beta": 0.5, "weights": [0.5, 0.25]},
        "The KL term is part of each token's objective, so the weights apply to it too.",
    ),
]


def check_advantages(function: Function) -> bool:
    for rewards, hint in ADVANTAGE_CASES:
        given = {"rewards": torch.tensor(rewards, dtype=torch.float32)}
        if fault := first_fault(lambda rewards: function(rewards), group_advantages, given):
            return report(fault, given, hint)
    print("Right: your advantages are those of grpo.py.")
    return True


def check_loss(function: Function) -> bool:
    cases = [(as_tensors(ONE_TOKEN | changes), hint) for changes, hint in LOSS_CASES]
    for given, hint in cases:
        if fault := first_fault(function, grpo_loss, given):
            return report(fault, given, hint)
    for given, _ in cases:
        if fault := first_fault(gradient_of(function), gradient_of(grpo_loss), given):
            hint = "Compute the loss from logp with torch's operations alone: no item(), detach() or torch.tensor()."
            return report(f"The loss is right, but not its gradient. {fault}", given, hint)
    print("Right: your loss and its gradient are those of grpo.py.")
    return True


def as_tensors(case: dict[str, Any]) -> dict[str, Any]:
    logs = {name: torch.tensor(case[name]).log() for name in ("logp", "old_logp", "ref_logp")}
    return case | logs | {name: torch.tensor(case[name]) for name in ("advantages", "mask", "weights")}


def first_fault(theirs: Function, ours: Function, given: dict[str, Any]) -> str:
    """Empty if there is none."""
    expected = ours(**given)
    try:
        result = theirs(**{name: each.clone() if isinstance(each, Tensor) else each for name, each in given.items()})
    except NotImplementedError:
        return f"You have not written it yet. Start with this case, which should give {shown(expected)}."
    except Exception as error:  # a student's code may raise anything
        return f"Your function raises {type(error).__name__}: {error}"
    if not isinstance(result, Tensor):
        return f"Your function returns {result!r}, and should return a tensor."
    if result.shape != expected.shape:
        return f"Your result has the shape {list(result.shape)}, and should have {list(expected.shape)}."
    if not torch.allclose(result.float(), expected, atol=1e-3):
        return f"You get {shown(result)}, and should get {shown(expected)}."
    return ""


def gradient_of(loss_of: Function) -> Function:
    def gradient(logp: Tensor, **others: Any) -> Tensor:
        logp = logp.clone().requires_grad_()
        loss = loss_of(logp=logp, **others)
        return torch.autograd.grad(loss, logp)[0] if loss.requires_grad else torch.zeros_like(logp)

    return gradient


def report(fault: str, given: dict[str, Any], hint: str) -> bool:
    print(fault)
    for name, value in given.items():
        print(f"    {name} = log({shown(value.exp())})" if name.endswith("logp") else f"    {name} = {shown(value)}")
    print(f"Hint: {hint}")
    return False


def shown(value: Any) -> Any:
    """As plain lists, to three decimals."""
    value = value.tolist() if isinstance(value, Tensor) else value
    if isinstance(value, list):
        return [shown(each) for each in value]
    return round(value, 3) if isinstance(value, float) else value
