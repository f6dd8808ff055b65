"""What each figure in metrics.jsonl means. None of them feeds back into training, but validation's accuracy."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, mean
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

import grpo
from cr3 import fsdp
from cr3.training.batches import Batch
from rollout import Group
from tasks import Question

TAKEN = (  # by cr3's own figures, as is any name that ends in _s. A reward's term "length" is logged as "reward/length"
    "step phase tasks loss grad_norm lr skipped peak_gb kl logprob_gap clip_fraction"
    " tied_groups length max_length cut_off entropy val val_reward val_format val_terms val_count mix"
).split()


Metrics = dict[str, Any]


def is_taken(name: str) -> bool:
    return name in TAKEN or name.endswith("_s")


def beside(ours: Metrics, returned: Metrics) -> Metrics:
    """One line of the log, from the run's own figures and those that train.py returned. No name hides another.

    >>> beside({"step": 1, "entropy": 0.5}, {"loss": 0.1, "entropy": 0.7})
    {'step': 1, 'entropy': 0.5, 'loss': 0.1, 'own/entropy': 0.7}
    """
    return ours | {f"own/{name}" if name in ours else name: value for name, value in returned.items()}


def of_groups(groups: Sequence[Group]) -> Metrics:
    """A GRPO step's samples, from the groups of all ranks."""
    scores = []
    completions = []
    for group in groups:
        scores += group.scores
        completions += group.completions
    lengths = [len(completion.tokens) for completion in completions]
    logps = [logp for completion in completions for logp in completion.logp]

    metrics: Metrics = {}
    for term, value in mean_terms(scores).items():
        metrics[f"reward/{term}" if is_taken(term) else term] = value
    metrics["tied_groups"] = mean(float(group.tied) for group in groups)
    metrics["length"] = mean(lengths)
    metrics["max_length"] = max(lengths)
    metrics["cut_off"] = mean(float(not completion.stopped) for completion in completions)
    metrics["entropy"] = -fmean(logps)  # estimated from the sampled tokens
    metrics["tasks"] = Counter(group.question.task for group in groups)
    return metrics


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


def of_update(steps: Sequence[Metrics], batches: Sequence[Batch], clip: float) -> Metrics:
    """The last optimizer step's metrics, and checks on them all, over all ranks."""
    tokens = sum(len(sample.tokens) for batch in batches for sample in batch.samples if sample.weight)
    all_tokens = max(1, fsdp.total(tokens))
    metrics = {
        "loss": loss_of(batches),
        **steps[-1],
        "skipped": any(step["skipped"] for step in steps),
        "logprob_gap": fsdp.total(sum(map(gap_to_sampler, batches))) / all_tokens,
        "clip_fraction": fsdp.total(sum(clipped_tokens(batch, clip) for batch in batches)) / all_tokens,
    }
    if batches[0].ref_logp is not None:
        metrics["kl"] = fsdp.total(sum(map(summed_kl, batches))) / all_tokens
    own = {name: token_mean(batches, name) for name in batches[0].own}
    return metrics | {f"own/{name}" if is_taken(name) else name: value for name, value in own.items()}


def token_mean(batches: Sequence[Batch], name: str) -> float:
    """Of a term that was given to batch.note(), over the tokens of all ranks."""
    values = torch.cat([batch.own[name][batch.counted] for batch in batches])
    return fsdp.total(float(values.sum())) / max(1, fsdp.total(len(values)))


def loss_of(batches: Sequence[Batch]) -> float:
    return fsdp.total(float(sum(batch.loss for batch in batches)))


def summed_kl(batch: Batch) -> float:
    """Eq. 2's estimate, before β, over the tokens that count."""
    assert batch.ref_logp is not None
    return float(grpo.kl_estimate(batch.logp, batch.ref_logp, batch.counted).sum())


def gap_to_sampler(batch: Batch) -> float:
    """The sampler and the training pass compute the same log-probs in different ways, so this should be near 0."""
    if not batch.samples[0].sampled_logp:
        return 0.0
    sampled = pad_sequence([torch.tensor(sample.sampled_logp) for sample in batch.samples], batch_first=True)
    return float((batch.old_logp.cpu() - sampled).abs().sum())


def clipped_tokens(batch: Batch, clip: float) -> int:
    """Those whose ratio has moved more than ε the way that the advantage pulls, where Eq. 2's clip cuts a gradient."""
    direction = batch.advantages.sign().reshape(len(batch.samples), -1)
    ratio = (batch.logp - batch.old_logp).exp()
    return int(((ratio - 1) * direction > clip).sum())


def of_validation(questions: Sequence[Question], scores: Sequence[dict[str, float]], think: bool) -> Metrics:
    """From each question's score on this rank: every task's accuracy, as "val", over all ranks."""
    results = [(question.task, score) for question, score in zip(questions, scores, strict=True)]
    all_results = [result for part in fsdp.gather(results, "the end of a validation") for result in part]
    counts = Counter(sorted(task for task, _ in all_results))
    accuracy = {}
    for task in counts:
        accuracy[task] = mean(score["accuracy"] for asked, score in all_results if asked == task)
    metrics: dict[str, Any] = {"val": accuracy}
    terms = mean_terms([score for _, score in all_results])
    metrics["val_reward"] = terms["reward"]
    if think and "format" in terms:
        metrics["val_format"] = terms["format"]
    own_terms = {term: terms[term] for term in terms if term not in ("reward", "accuracy", "format")}
    if own_terms:
        metrics["val_terms"] = own_terms
    metrics["val_count"] = counts
    return metrics
