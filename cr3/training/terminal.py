"""What a run shows while it trains: a progress bar, warnings, and a table at the end."""

from collections import deque
from statistics import mean

from tqdm import tqdm

from cr3.training.metrics import Metrics

CURES = {
    "cut_off": "Nearly all completions are cut off before they can answer. Raise --max-new-tokens; "
    "a small model may also need --format-warmup 20.",
    "tied_groups": "Nearly all groups tie, so GRPO has no signal. Add --format-warmup 20 and --mirror, "
    "lower --lr or raise --group-size.",
}


class Terminal:
    def __init__(self, step: int, last_step: int) -> None:
        self.bar = tqdm(total=last_step, initial=step, unit="step", dynamic_ncols=True)
        self.recent: deque[Metrics] = deque(maxlen=5)
        self.warned: set[str] = set()

    def step(self, metrics: Metrics) -> None:
        shown = ("reward", "accuracy", "tied_groups") if "reward" in metrics else ("loss",)
        self.bar.set_description(metrics["phase"], refresh=False)
        self.bar.set_postfix({key: f"{metrics[key]:.2f}" for key in shown}, refresh=False)
        self.bar.update()
        if metrics["skipped"]:
            tqdm.write(f"warning: step {metrics['step']} had a non-finite gradient, and changed nothing")
        if "reward" in metrics:
            self.recent.append(metrics)
            self.warn_if_stuck()

    def warn_if_stuck(self) -> None:
        if self.lately("accuracy") >= 0.75:  # groups that tie because every answer is right need no cure
            return
        for symptom, cure in CURES.items():
            if self.lately(symptom) >= 0.9 and symptom not in self.warned:
                self.warned.add(symptom)
                tqdm.write(f"warning: {cure}")

    def lately(self, key: str) -> float:
        return mean(metrics[key] for metrics in self.recent)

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
    width = max(len(title), *(len(name) for name, _, _ in lines))
    print(f"\n{title:{width}}  before   after")
    for name, before, after in lines:
        print(f"{name:{width}}  {before:6.1%}  {after:6.1%}")
