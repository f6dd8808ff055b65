"""Why groups tie, told from their completions, with a mend that suits the run's data."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

from cr3.errors import UserError
from cr3.fsdp import say
from rewards import read_answer
from rollout import Group

# A run stops if all groups tie until it has had both of these, and warns if nearly all do later.
LEAST_STEPS = 8
LEAST_GROUPS = 40


@dataclass(frozen=True)
class Flags:
    """Those of the run that decide which mend to name."""

    reward: str | None
    max_new_tokens: int
    has_warm_up: bool
    could_mirror: bool


class Watch:
    def __init__(self, batch_size: int, warm_up_steps: int, last_step: int, flags: Flags) -> None:
        self.window = max(LEAST_STEPS, math.ceil(LEAST_GROUPS / batch_size))
        self.first_full_step = warm_up_steps + self.window
        self.last_step = last_step
        self.flags = flags
        self.recent: list[list[Group]] = []  # the groups of the last steps
        self.has_warned = False

    def check(self, step: int, groups: list[Group]) -> None:
        """Stop a run whose every group has tied since its first GRPO step. Warn once of one that gets stuck later."""
        if not groups:
            return
        self.recent = [*self.recent, groups][-self.window :]
        recent = [group for each in self.recent for group in each]
        is_last = step == self.last_step
        cause = diagnosis(recent, self.flags) if len(self.recent) == self.window or is_last else None
        if cause and step == self.first_full_step and not is_last and all(group.tied for group in recent):
            raise UserError(
                f"every group of the first {self.window} steps has tied, so nothing can be learnt: {cause}. "
                "Then start again with --overwrite. To go on as it is, add --resume"
            )
        if cause and not self.has_warned:
            self.has_warned = True
            say(f"\nwarning: nearly all groups tie, so GRPO has little to learn from: {cause}")


def diagnosis(groups: Sequence[Group], flags: Flags) -> str | None:
    """None unless nearly all tie, and not because they are right."""
    completions = [completion for group in groups for completion in group.completions]
    is_solved = mean(score["accuracy"] for group in groups for score in group.scores) >= 0.75
    if is_solved or mean(group.tied for group in groups) < 0.9:
        return None
    answers = Counter(read_answer(completion.text) for completion in completions)
    [(favourite, count)] = answers.most_common(1)
    cut_off = mean(not completion.stopped for completion in completions)
    example = f"such as {completions[-1].text[:100]!a}"
    warm_up = "--format-warmup 20"

    is_paid = mean(score["reward"] > 0 for group in groups for score in group.scores) >= 0.9
    if flags.reward and is_paid:
        mend = "Make it tell better ones from worse, and check it for a hole"
        return f"{flags.reward} pays all completions of a question alike, {example}. {mend}"
    if cut_off >= 0.9 and favourite is None:
        mend = f"If they ramble, add {warm_up}. Raise --max-new-tokens from {flags.max_new_tokens} if they do not"
        return f"{cut_off:.0%} of the completions are cut off before they answer, {example}. {mend}"
    if flags.reward:
        mend = "Give partial credit, or first teach the format with --method sft on written replies"
        return f"{flags.reward} gives all completions of a question one reward, {example}. {mend}"
    if favourite is None and count >= 0.9 * len(completions):
        mend = "Raise --format-warmup or --warmup-lr" if flags.has_warm_up else f"Add {warm_up}, to teach them"
        return f"the completions have no <answer> tags, {example}. {mend}"
    mends = [warm_up] * (not flags.has_warm_up) + ["--mirror"] * flags.could_mirror
    mend = f"Add {' and '.join(mends)}, or raise" if mends else "Lower --lr, or raise"
    if favourite and count >= 0.3 * len(completions):
        return f"the model has a favourite answer, {favourite[:40]!a}. {mend} --temperature or --group-size"
    return f"no completion does better than its siblings, {example}. Start from --method sft, or raise --group-size"
