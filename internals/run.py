"""A run's bookkeeping: resuming, logging, saving, stop signals and the export."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

import checkpoint
import lora
from internals import best, disk, own_reward, provenance, run_checks, run_folder
from internals.collectives import meet, on_first_rank, say
from internals.dealing import Deck
from internals.export import export_adapter
from internals.log_files import RunLog
from internals.signals import catch_stop_signals
from learner import Group, Learner
from settings import Settings

Mix = dict[str, float]
MOST_SKIPPED = 10  # steps in a row whose gradient is not finite; such a run will not recover


class Run:
    """Besides the learner's, the loop's whole state is the step, the mix and the deck: they seed every random choice.

    A checkpoint holds that state as it was before its step's validation, which a resumed run therefore does again.
    """

    def __init__(self, settings: Settings, facts: dict[str, Any], learner: Learner, deck: Deck) -> None:
        self.settings = settings
        self.facts = facts
        self.learner = learner
        self.deck = deck
        self.folder = settings.folder
        self.checkpoints = settings.folder / "checkpoints"
        self.progress: dict[str, Any] = {"step": 0, "log_sizes": {}}  # after the last step that was recorded
        self.accuracies: best.Accuracies = {}
        self.skipped_in_a_row = 0
        self.stopped = False

    # Starting

    def start(self, mix: Mix) -> Mix:
        """Open the logs. With --resume, restore the learner and the deck first, and return the saved mix."""
        resume = self.settings.resume
        self.nothing_to_do = resume and on_first_rank(lambda: run_folder.lost_checkpoints(self.folder))
        if self.nothing_to_do:  # check_folder() lets only a finished run get here
            return mix
        digests = on_first_rank(lambda: provenance.weight_digests(self.settings.model))
        found = on_first_rank(lambda: checkpoint.finished(self.checkpoints)) if resume else []
        if found:
            on_first_rank(lambda: run_checks.check_base_model(self.folder, self.settings.model, digests, found[-1]))
            mix = self.restore(found[-1])
        self.first_step = self.progress["step"]
        self.saved_step = self.first_step
        if not self.settings.skip_disk_check:
            on_first_rank(lambda: run_checks.check_disk(self.settings, self.learner, self.first_step))
        self.open_logs(digests)
        self.stopping = catch_stop_signals()
        return mix

    def restore(self, path: Path) -> Mix:
        self.progress = checkpoint.load(path, self.learner.state())
        if not run_checks.is_finite(self.learner):
            raise OSError(f"cannot resume from {path}: its model gives NaN. Move it away to resume from the one before")
        self.deck.dealt = Counter(self.progress["dealt"])
        step = self.progress["step"]
        # The last validation of a run that is extended leaves the log, and is then known only to the checkpoints.
        logged = on_first_rank(lambda: best.accuracies_in(run_folder.logged_metrics(self.folder)))
        self.accuracies = dict(self.progress.get("accuracies", []))
        self.accuracies |= {at: accuracy for at, accuracy in logged.items() if at <= step}
        say(f"resuming after step {step}")
        return self.progress["mix"]

    def open_logs(self, model_digests: dict[str, str]) -> None:
        reward_file = own_reward.file_of(self.settings.reward) if self.settings.reward else None
        code = on_first_rank(lambda: provenance.current_code(reward_file))
        facts = self.facts | {"model_digests": model_digests, "code": code.summary}
        device = self.learner.policy.device
        self.log = RunLog(self.settings, facts, self.first_step, self.progress["log_sizes"], device)
        warning = on_first_rank(lambda: provenance.record(code, self.folder, self.first_step))
        if warning:
            say(warning)

    # The loop

    def steps(self) -> Iterator[int]:
        """From `first_step`, which is already trained, to the last one or a stop signal."""
        if self.nothing_to_do:
            return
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
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if metrics.get("skipped") else 0
        if self.skipped_in_a_row:  # one bad batch, or the first sign of a broken model
            self.stop_if_diverged()
        if step % self.settings.save_every == 0 or step == self.settings.last_step:
            self.save()

    def record_validation(self, step: int, mix: Mix, scores: dict[str, Any]) -> None:
        record = {"step": step, **scores, "mix": mix}
        self.log.validation(record)
        self.accuracies |= best.accuracies_in([record])
        if step in self.best_steps():
            self.save()
            on_first_rank(lambda: checkpoint.prune(self.checkpoints, self.settings.keep))  # the best before it

    # Saving

    def save(self) -> None:
        if self.progress["step"] <= self.saved_step:
            return
        meet("saving a checkpoint")
        self.stop_if_diverged()
        progress = self.progress | {"accuracies": list(self.accuracies.items())}
        checkpoint.save(self.checkpoints, self.learner.state(), progress, self.settings.keep, self.best_steps())
        on_first_rank(lambda: run_folder.note_first_save(self.folder))
        self.saved_step = self.progress["step"]

    def best_steps(self) -> list[int]:
        """With --keep-best, the best of the steps that have a checkpoint or can still get one. Else none."""
        if not self.settings.keep_best:
            return []
        saved = on_first_rank(lambda: checkpoint.finished(self.checkpoints))
        candidates = {int(path.name.removeprefix("step-")) for path in saved} | {self.progress["step"]}
        step = best.best_step(self.accuracies, candidates - {0})
        return [step] if step else []

    def stop_if_diverged(self) -> None:
        if self.skipped_in_a_row >= MOST_SKIPPED:
            symptom = f"the last {MOST_SKIPPED} gradients were NaN or infinite"
        elif not run_checks.is_finite(self.learner):
            symptom = "the model's weights or outputs are NaN or infinite"
        else:
            return
        self.log.close(table=False)
        kept = "There is no checkpoint from before that"
        if self.saved_step:
            kept = f"The last good checkpoint is {self.checkpoints / f'step-{self.saved_step}'}"
        raise SystemExit(
            f"error: training has diverged: after step {self.progress['step']}, {symptom}. "
            f"{kept}. Start again with a lower --lr"
        )

    def finish(self) -> bool:
        """Save, and export the model unless a signal ended the run early. Returns whether it was exported."""
        meet("the end of the steps")
        folder = self.folder / "model"
        if self.nothing_to_do:
            say(f"This run is finished, and its checkpoints are gone. The trained model is in {folder}")
            return True
        self.save()
        if self.stopped:
            self.log.close(table=False)
            say(f"stopped after step {self.progress['step']}: add --resume to continue")
            return False
        self.export(folder)
        self.log.close(table=True)
        say(f"\nThe trained model is in {folder}")
        for step in self.best_steps():
            say(best.announcement(self.accuracies, step, self.checkpoints))
        return True

    def export(self, folder: Path) -> None:
        policy = self.learner.policy
        if self.settings.instruction is not None:
            policy.model.config.cr3_instruction = self.settings.instruction  # so that it is asked as it was trained
        try:
            checkpoint.export(folder, policy.model, policy.processor.stock, lora.merge)
            if self.settings.lora_rank:
                export_adapter(self.settings.folder / "adapter", policy.model, self.settings.model)
        except (OSError, SafetensorError) as error:
            raise OSError(
                f"could not export to {folder} ({disk.describe(error)}). The training is safe in {self.checkpoints}: "
                f"{disk.mend(error)}, then add --resume"
            ) from None
