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
import grpo
from fsdp import every_rank
from internals.log_files import RunLog  # noqa: F401
from internals.run_folder import FORMAT_VERSION, LOGS, OURS, check_folder, lock_folder  # noqa: F401
from internals.terminal import CURES  # noqa: F401
from learner import Group, Sample, as_tensors

TAKEN = (  # by cr3's own figures, as is any name that ends in _s. A reward's term "length" is logged as "reward/length"
    "step phase tasks loss grad_norm lr skipped peak_gb kl logprob_gap clip_fraction"
    " tied_groups length max_length cut_off entropy val val_format val_terms val_count mix"
).split()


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
    for term, value in mean_terms(scores).items():
        is_taken = term in TAKEN or term.endswith("_s")
        metrics[f"reward/{term}" if is_taken else term] = value
    metrics["tied_groups"] = mean(float(group.tied) for group in groups)
    metrics["length"] = mean(lengths)
    metrics["max_length"] = max(lengths)
    metrics["cut_off"] = mean(float(completion.cut_off) for completion in completions)
    metrics["entropy"] = -fmean(logps)  # estimated from the sampled tokens
    return metrics | max(timings, key=lambda seconds: seconds.get("decode_s", 0))


def mean_terms(scores: Sequence[dict[str, float]]) -> dict[str, float]:
    """Each term's mean over the completions that have it.

    >>> mean_terms([{"reward": 0.0}, {"reward": 1.0, "distance": 3.0}])
    {'reward': 0.5, 'distance': 3.0}
    """
    values: dict[str, list[float]] = {}
    for score in scores:
        for term, value in score.items():
            values.setdefault(term, []).append(value)
    return {term: mean(values[term]) for term in values}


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
    ref_logps: Sequence[Tensor | None] = (),  # the reference's, when β > 0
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
    metrics = {
        **updates[-1],
        "skipped": any(update["skipped"] for update in updates),
        "logprob_gap": fsdp.total(gap) / all_tokens,
        "clip_fraction": fsdp.total(clipped) / all_tokens,
    }
    if ref_logps and ref_logps[0] is not None:  # alike on all ranks: each has as many micro-batches
        metrics["kl"] = fsdp.total(sum(map(summed_kl, batches, last_logps, ref_logps))) / all_tokens
    return metrics


def summed_kl(batch: Sequence[Sample], logp: Tensor, ref_logp: Any) -> float:
    """Eq. 2's estimate, before β, over the tokens that count. A rank with too little to do has filler, of weight 0."""
    _, weights, mask = as_tensors(batch, logp.device)
    return float(grpo.kl_estimate(logp, ref_logp, mask & (weights[:, None] != 0)).sum())


def gap_to_sampler(batch: Sequence[Sample], logp: Tensor) -> float:
    """The sampler and the training pass compute the same log-probs in different ways, so this should be near 0."""
    if not batch[0].sampled_logp:
        return 0.0
    sampled = pad_sequence([torch.tensor(sample.sampled_logp) for sample in batch], batch_first=True)
    return float((logp.cpu() - sampled).abs().sum())


def clipped_tokens(batch: Sequence[Sample], logp: Tensor, old_logp: Tensor, clip: float) -> int:
    """Those whose ratio has moved more than ε the way that the advantage pulls, where Eq. 2's clip cuts a gradient."""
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
    terms = mean_terms([score for _, score in all_results])
    if think and "format" in terms:
        metrics["val_format"] = terms["format"]
    own_terms = {term: terms[term] for term in terms if term not in ("reward", "accuracy", "format")}
    if own_terms:
        metrics["val_terms"] = own_terms
    metrics["val_count"] = counts
    return metrics
