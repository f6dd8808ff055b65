"""Sampling completions from the policy: from its whole distribution, with no top-k or top-p, or else greedily.

plain_rollout() defines what sampling is. Training calls rollout(), which gives the same tokens many times faster, and
test_core.py holds it to that. Both take each token from choose(): to change the rule, change that function.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from internals.cache import PREFILL_TOKENS, Cache, prefill  # noqa: F401
from internals.decoding import MIN_STAGE, compiled_step, decode, decode_step  # noqa: F401
from policy import Policy, Prompt


@dataclass(frozen=True)
class Completion:
    """What the paper calls a response, o_i."""

    tokens: list[int]  # with the stop token, if there is one
    logp: list[float]  # of each token, under the policy that sampled it
    cut_off: bool  # it reached the length limit before a stop token


@torch.inference_mode()
def plain_rollout(
    policy: Policy, prompt: Prompt, max_new_tokens: int, group_size: int = 1, seed: int | None = None
) -> list[Completion]:
    """G completions of one prompt, a token at a time. Without a seed, each token is the likeliest."""
    uniform = None
    if seed is not None:
        uniform = random_numbers(seed, max_new_tokens, group_size).to(policy.device)

    group = []
    for i in range(group_size):
        tokens: list[int] = []
        logps = []
        for t in range(max_new_tokens):
            logp = policy.next_log_probs(prompt, tokens)  # [1, vocabulary]
            number = None if uniform is None else uniform[t, i].view(1, 1)
            token = int(choose(logp, number))
            tokens.append(token)
            logps.append(logp[0, token].item())
            if token in policy.stops:
                break
        group.append(Completion(tokens, logps, cut_off=tokens[-1] not in policy.stops))
    return group


def choose(logp: Tensor, uniform: Tensor | None) -> Tensor:
    """For each of N distributions [N, vocabulary], the token that each of its random numbers [N, G] falls on.

    The tokens' probabilities lie end to end along [0, 1), so a uniform number falls on each with its probability. A
    change here, such as top-p, changes which tokens are drawn, and not the log-probs that they are trained with.

    >>> choose(torch.tensor([[0.2, 0.5, 0.3]]).log(), torch.tensor([[0.1, 0.6, 0.8]]))
    tensor([[0, 1, 2]])
    """
    if uniform is None:
        return logp.argmax(-1, keepdim=True)
    probabilities = logp.exp()
    ends = probabilities.cumsum(-1)
    points = uniform * ends[:, -1:]  # the probabilities need not sum to exactly 1
    tokens = torch.searchsorted(ends, points, right=True)
    return tokens.clamp(max=logp.shape[1] - 1)


def random_numbers(seed: int, length: int, group_size: int) -> Tensor:
    """[T, G]: one for each token of a group. A prompt has its own seed, so batches and ranks change no draw."""
    return torch.rand(length, group_size, generator=torch.Generator().manual_seed(seed))


@torch.inference_mode()
def rollout(
    policy: Policy,
    prompts: Sequence[Prompt],
    max_new_tokens: int | Sequence[int],  # one limit, or one for each completion
    group_size: int = 1,
    seeds: Sequence[int] | None = None,  # one a prompt; None: greedy
    compile: bool = False,
    timings: dict[str, float] | None = None,  # prefill_s and decode_s are added to it
) -> list[list[Completion]]:
    """plain_rollout() of each prompt, with all completions sampled side by side from a cache."""
    if not prompts:
        return []
    limits = torch.tensor(max_new_tokens).expand(len(prompts) * group_size)
    uniform = None
    if seeds is not None:
        longest = int(limits.max())
        uniform = torch.stack([random_numbers(seed, longest, group_size) for seed in seeds], 1)  # [T, prompts, G]

    completions = []
    for tokens, logps in decode(policy, prompts, limits, uniform, choose, compile, timings):
        completions.append(Completion(tokens, logps, cut_off=tokens[-1] not in policy.stops))
    starts = range(0, len(completions), group_size)
    return [completions[start : start + group_size] for start in starts]
