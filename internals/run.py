"""A run's bookkeeping: resuming, logging, saving, stop signals and the export."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import checkpoint
import lora
from internals.collectives import meet, on_first_rank, say
from internals.dealing import Deck
from internals.export import export_adapter
from internals.log_files import RunLog
from internals.signals import catch_stop_signals
from learner import Group, Learner
from settings import Settings

Mix = dict[str, float]


class Run:
    """Besides the learner's, the loop's whole state is the step, the mix and the deck: they seed every random choice.

    A checkpoint holds that state as it was before its step's validation, which a resumed run therefore does again.
    """

    def __init__(self, settings: Settings, facts: dict[str, Any], learner: Learner, deck: Deck) -> None:
        self.settings = settings
        self.facts = facts
        self.learner = learner
        self.deck = deck
        self.checkpoints = settings.folder / "checkpoints"
        self.progress: dict[str, Any] = {"step": 0, "log_sizes": {}}  # after the last step that was recorded
        self.stopped = False

    def start(self, mix: Mix) -> Mix:
        """Open the logs. With --resume, restore the learner and the deck first, and return the saved mix."""
        found = on_first_rank(lambda: checkpoint.finished(self.checkpoints)) if self.settings.resume else []
        if found:
            self.progress = checkpoint.load(found[-1], self.learner.state())
            self.deck.dealt = Counter(self.progress["dealt"])
            mix = self.progress["mix"]
            say(f"resuming after step {self.progress['step']}")
        self.first_step = self.progress["step"]
        self.saved_step = self.first_step
        device = self.learner.policy.device
        self.log = RunLog(self.settings, self.facts, self.first_step, self.progress["log_sizes"], device)
        self.stopping = catch_stop_signals()
        return mix

    def steps(self) -> Iterator[int]:
        """From `first_step`, which is already trained, to the last one or a stop signal."""
        for step in range(self.first_step, self.settings.last_step + 1):
            self.step_started = time.perf_counter()
            yield step
            meet(f"the end of step {step}")
            self.stopped = self.stopping()
            if self.stopped:
                return

    def record_step(self, step: int, mix: Mix, metrics: dict[str, Any], groups: Sequence[Group]) -> None:
        seconds = time.perf_counter() - self.step_started
        self.log.step({"step": step, **metrics, "step_s": seconds}, groups)
        self.progress = {"step": step, "mix": dict(mix), "dealt": dict(self.deck.dealt), "log_sizes": self.log.sizes()}
        if step % self.settings.save_every == 0 or step == self.settings.last_step:
            self.save()

    def record_validation(self, step: int, mix: Mix, scores: dict[str, Any]) -> None:
        self.log.validation({"step": step, **scores, "mix": mix})

    def save(self) -> None:
        if self.progress["step"] > self.saved_step:
            meet("saving a checkpoint")
            checkpoint.save(self.checkpoints, self.learner.state(), self.progress, self.settings.keep)
            self.saved_step = self.progress["step"]

    def finish(self) -> bool:
        """Save, and export the model unless a signal ended the run early. Returns whether it was exported."""
        meet("the end of the steps")
        self.save()
        if self.stopped:
            self.log.close(table=False)
            say(f"stopped after step {self.progress['step']}: add --resume to continue")
            return False
        folder = self.settings.folder / "model"
        policy = self.learner.policy
        checkpoint.export(folder, policy.model, policy.processor.stock, lora.merge)
        if self.settings.lora_rank:
            export_adapter(self.settings.folder / "adapter", policy.model, self.settings.model)
        self.log.close(table=True)
        say(f"\nThe trained model is in {folder}")
        return True
