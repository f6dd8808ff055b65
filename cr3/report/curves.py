"""The figures that the report shows, taken from the logs. Each takes time in proportion to their length."""

from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean

from cr3.data.records import Record
from cr3.report.runs import Run, is_figure

Curve = dict[int, float]  # step -> value

CURVES = {  # a key of metrics.jsonl -> its chart's title
    "reward": "reward",
    "accuracy": "accuracy reward",
    "format": "format reward",
    "length": "tokens a completion",
    "tied_groups": "share of groups that tie",
    "entropy": "entropy (nats a token)",
    "kl": "KL from the reference (a token)",
    "cut_off": "share cut off",
    "grad_norm": "gradient norm",
    "loss": "loss of the warm-up or SFT",
}
PHASES = ("prepare", "prefill", "decode", "update")
UNCHARTED = (  # the rest of what train.py logs. Any other figure is a term of the user's reward
    *"step lr skipped max_length logprob_gap clip_fraction peak_gb step_s".split(),
    *(f"{phase}_s" for phase in PHASES),
)


def chart_titles(runs: Sequence[Run]) -> dict[str, str]:
    """Key -> title, for what some run logged. A reward's own terms follow the reward and the accuracy."""
    logged: dict[str, None] = {}
    for run in runs:
        for record in run.steps:
            logged |= {key: None for key in record if is_charted(record, key)}
    terms = [key for key in logged if key not in CURVES]
    in_order = dict.fromkeys(["reward", "accuracy", *terms, *CURVES])
    return {key: CURVES.get(key, key) for key in in_order if key in logged}


def is_charted(record: Record, key: str) -> bool:
    if key == "loss" and record["phase"] == "grpo":  # near 0 however the run goes
        return False
    return key not in UNCHARTED and is_figure(record.get(key))


def training_curve(run: Run, key: str) -> Curve:
    return {record["step"]: record[key] for record in run.steps if is_charted(record, key)}


def smoothed(curve: Curve) -> Curve:
    """A moving average over about a tenth of the steps."""
    reach = len(curve) // 20
    sums = list(accumulate(curve.values(), initial=0.0))  # sums[n] is that of the first n values
    means = {}
    for index, step in enumerate(curve):
        start = max(0, index - reach)
        end = min(len(curve), index + reach + 1)
        means[step] = (sums[end] - sums[start]) / (end - start)
    return means


def validated_tasks(runs: Sequence[Run]) -> list[str]:
    """Each task once, in the order first seen."""
    tasks = []
    for run in runs:
        for check in run.checks:
            tasks += [*check.get("mix", {}), *check["val"]]
    return list(dict.fromkeys(tasks))


def held_out_terms(runs: Sequence[Run]) -> list[str]:
    """Those of a user's reward, in the order first seen."""
    return list(dict.fromkeys(term for run in runs for check in run.checks for term in check.get("val_terms", {})))


def task_curve(run: Run, key: str, task: str) -> Curve:
    """A task's accuracy (the key "val") or its share ("mix") at each validation."""
    curve = {}
    for check in run.checks:
        value = check.get(key, {}).get(task)
        if is_figure(value):
            curve[check["step"]] = value
    return curve


def accuracy_curve(run: Run) -> Curve:
    """The mean over the tasks, at each validation."""
    curve = {}
    for check in run.checks:
        accuracies = list(filter(is_figure, check["val"].values()))
        if accuracies:
            curve[check["step"]] = fmean(accuracies)
    return curve


def shared_steps(curves: Sequence[Curve]) -> list[int]:
    """Those that every curve has. A mean of fewer runs at later steps would jump where a run ends."""
    return [step for step in curves[0] if all(step in curve for curve in curves)]


def seconds_spent(run: Run) -> dict[str, float]:
    seconds = {}
    for phase in PHASES:
        seconds[phase] = total(run.steps, f"{phase}_s")
    in_phases = sum(seconds.values())
    seconds["warm-up, SFT, other"] = total(run.steps, "step_s") - in_phases
    seconds["validation"] = total(run.checks, "val_s")
    return seconds


def total(records: Sequence[Record], key: str) -> float:
    return sum(record[key] for record in records if is_figure(record.get(key)))
