"""What a run shows while it trains: a progress bar, and a table at the end."""

import math
from statistics import mean

from tqdm import tqdm

from cr3.training.metrics import Metrics


class Terminal:
    def __init__(self, step: int, last_step: int) -> None:
        self.bar = tqdm(total=last_step, initial=step, unit="step", dynamic_ncols=True)

    def step(self, metrics: Metrics) -> None:
        shown = ("reward", "accuracy", "tied_groups") if "reward" in metrics else ("loss",)
        self.bar.set_description(metrics["phase"], refresh=False)
        self.bar.set_postfix({key: f"{metrics[key]:.2f}" for key in shown}, refresh=False)
        self.bar.update()
        if metrics["skipped"]:
            tqdm.write(f"warning: step {metrics['step']} had a non-finite gradient, and changed nothing")

    def validation(self, record: Metrics) -> None:
        scores = [f"{task} {accuracy:.1%}" for task, accuracy in record["val"].items()]
        tqdm.write(f"validation after step {record['step']}: {', '.join(scores)}")


def print_before_and_after(first: Metrics, last: Metrics) -> None:
    """Two validations, side by side."""
    title = "held-out accuracy"
    lines = [(task, accuracy, last["val"][task]) for task, accuracy in first["val"].items()]
    lines.append(("average", mean(first["val"].values()), mean(last["val"].values())))
    if "val_format" in first and "val_format" in last:
        lines.append(("format reward", first["val_format"], last["val_format"]))
    shown = [(name, f"{before:.1%}", f"{after:.1%}") for name, before, after in lines]
    for term, after in last.get("val_terms", {}).items():
        shown.append((term, f"{first.get('val_terms', {}).get(term, math.nan):.3f}", f"{after:.3f}"))
    width = max(len(title), *(len(name) for name, _, _ in shown))
    print(f"\n{title:{width}}  before   after")
    for name, before, after in shown:
        print(f"{name:{width}}  {before:>6}  {after:>6}")
    if first["step"]:
        print(f'"before" is after the warm-up of {first["step"]} steps, and not the untrained model')
