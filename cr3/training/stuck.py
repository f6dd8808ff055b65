"""Why groups tie, told from their completions, with a mend that suits the run's data."""

from collections import Counter
from collections.abc import Sequence
from statistics import mean

from cr3.training.settings import Settings
from rewards import read_answer
from rollout import Group

# A run stops if all groups tie until it has had both of these, and warns if nearly all do later.
LEAST_STEPS = 8
LEAST_GROUPS = 40


def diagnosis(groups: Sequence[Group], settings: Settings, has_triplets: bool) -> str | None:
    """None unless nearly all tie, and not because they are right."""
    completions = [completion for group in groups for completion in group.completions]
    is_solved = mean(score["accuracy"] for group in groups for score in group.scores) >= 0.75
    if is_solved or mean(group.tied for group in groups) < 0.9:
        return None
    answers = Counter(read_answer(completion.text) for completion in completions)
    [(favourite, count)] = answers.most_common(1)
    cut_off = mean(not completion.stopped for completion in completions)
    example = f"such as {completions[-1].text[:100]!a}"
    warm_up = "--format-warmup 20" + " --beta 0" * bool(settings.lora_rank and settings.beta)

    is_paid = mean(score["reward"] > 0 for group in groups for score in group.scores) >= 0.9
    if settings.own_reward and is_paid:
        mend = "Make it tell better ones from worse, and check it for a hole"
        return f"{settings.own_reward.spec} pays all completions of a question alike, {example}. {mend}"
    if cut_off >= 0.9 and favourite is None:
        mend = f"Raise --max-new-tokens from {settings.max_new_tokens}; if they ramble, add {warm_up}"
        return f"{cut_off:.0%} of the completions are cut off before they answer, {example}. {mend}"
    if settings.own_reward:
        mend = "Give partial credit, or first teach the format with --method sft on written replies"
        return f"{settings.own_reward.spec} gives all completions of a question one reward, {example}. {mend}"
    if favourite is None and count >= 0.9 * len(completions):
        mend = "Raise --format-warmup or --warmup-lr" if settings.format_warmup else f"Add {warm_up}, to teach them"
        return f"the completions have no <answer> tags, {example}. {mend}"
    mends = [warm_up] * (not settings.format_warmup) + ["--mirror"] * (has_triplets and not settings.mirror)
    mend = f"Add {' and '.join(mends)}, or raise" if mends else "Lower --lr, or raise"
    if favourite and count >= 0.3 * len(completions):
        return f"the model has a favourite answer, {favourite[:40]!a}. {mend} --temperature or --group-size"
    return f"no completion does better than its siblings, {example}. Start from --method sft, or raise --group-size"
