"""What each figure in metrics.jsonl means. None of them feeds back into training, but validation's accuracy."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, mean
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fsdp
from fsdp import every_rank
from internals.log_files import RunLog  # noqa: F401
from internals.run_folder import FORMAT_VERSION, LOGS, OURS, check_folder, lock_folder  # noqa: F401
from internals.terminal import CURES  # noqa: F401
from learner import Group, Sample, as_tensors


def summarise(groups: Sequence[Group], timings: Sequence[dict[str, float]]) -> dict[str, float]:
    """A GRPO step's metrics. The timings are those of the rank that decoded longest."""
    scores = []
    completions = []
    for group in groups:
        scores += group.scores
        completions += group.completions
    lengths = [len(completion.tokens) for completion in completions]
    logps = [logp for completion in completions for logp in completion.logp]

    metrics = {}
    for term in scores[0]:
        metrics[term] = mean(score[term] for score in scores)
    metrics["tied_groups"] = mean(float(group.tied) for group in groups)
    metrics["length"] = mean(lengths)
    metrics["max_length"] = max(lengths)
    metrics["cut_off"] = mean(float(completion.cut_off) for completion in completions)
    metrics["entropy"] = -fmean(logps)  # estimated from the sampled tokens
    return metrics | max(timings, key=lambda seconds: seconds.get("decode_s", 0))


@every_rank
def summarise_all_ranks(groups: Sequence[Group], timings: dict[str, float]) -> tuple[dict[str, float], list[Group]]:
    """summarise() of every rank's groups, and those groups."""
    without_pixels = [replace(group, prompt=None) for group in groups]
    all_groups = [group for part in fsdp.gather(without_pixels) for group in part]
    return summarise(all_groups, fsdp.gather(timings)), all_groups


@every_rank
def summarise_updates(
    updates: Sequence[dict[str, float]],  # what each optimizer step returned
    batches: Sequence[Sequence[Sample]],
    old_logps: Sequence[Tensor],  # a micro-batch each: [n, T] at the first update
    last_logps: Sequence[Tensor],  # the same at the last
    clip: float,
) -> dict[str, Any]:
    """The last update's metrics, with two checks on them all."""
    tokens = 0
    gap = 0.0
    clipped = 0
    for batch, old_logp, logp in zip(batches, old_logps, last_logps, strict=True):
        tokens += sum(len(sample.tokens) for sample in batch if sample.weight)
        gap += gap_to_sampler(batch, old_logp)
        clipped += clipped_tokens(batch, logp, old_logp, clip)
    all_tokens = max(1, fsdp.total(tokens))
    return {
        **updates[-1],
        "skipped": any(update["skipped"] for update in updates),
        "logprob_gap": fsdp.total(gap) / all_tokens,
        "clip_fraction": fsdp.total(clipped) / all_tokens,
    }


def gap_to_sampler(batch: Sequence[Sample], logp: Tensor) -> float:
    """The sampler and the training pass compute the same log-probs in different ways, so this should be near 0."""
    if not batch[0].sampled_logp:
        return 0.0
    sampled = pad_sequence([torch.tensor(sample.sampled_logp) for sample in batch], batch_first=True)
    return float((logp.cpu() - sampled).abs().sum())


def clipped_tokens(batch: Sequence[Sample], logp: Tensor, old_logp: Tensor, clip: float) -> int:
    """Those whose gradient the clip has cut: their ratio has moved more than ε the way that the advantage pulls."""
    advantages, _, _ = as_tensors(batch, logp.device)
    direction = advantages.sign().reshape(len(batch), -1)
    ratio = (logp - old_logp).exp()
    return int(((ratio - 1) * direction > clip).sum())


@every_rank
def summarise_validation(results: Sequence[tuple[str, dict[str, float]]], think: bool) -> dict[str, Any]:
    """From each question's task and score on this rank: every task's accuracy, as "val", over all ranks."""
    all_results = [result for part in fsdp.gather(results) for result in part]
    counts = Counter(sorted(task for task, _ in all_results))
    accuracy = {}
    for task in counts:
        accuracy[task] = mean(score["accuracy"] for asked, score in all_results if asked == task)
    metrics: dict[str, Any] = {"val": accuracy}
    if think:
        metrics["val_format"] = mean(score["format"] for _, score in all_results)
    metrics["val_count"] = counts
    return metrics
