"""Sampling completions from the policy: from its whole distribution, with no top-k or top-p, or else greedily.

This is the only sampling loop. Training, validation, evaluate.py and ask.py all run it, with either policy.
Q counts prompts, G the completions of each, n those that are still being sampled, and V the vocabulary's tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cr3.clock import timed
from cr3.model.prompts import Prompt
from policy import Lanes, Policy, log_probs
from tasks import Question

GPU_LOOKS_EVERY = 16  # tokens. To look at what has been drawn, Python must wait for the GPU, which then waits for it


@dataclass
class Completion:
    """What the paper calls a response, o_i."""

    limit: int  # its most tokens
    tokens: list[int] = field(default_factory=list)  # with the stop token, if there is one
    logp: list[float] = field(default_factory=list)  # of each token, under the policy that sampled it
    stopped: bool = False  # by itself. If not, it is cut off at the limit
    text: str = ""

    @property
    def goes_on(self) -> bool:
        return not self.stopped and len(self.tokens) < self.limit


@dataclass(frozen=True)
class Group:
    """A question's G completions, and what became of them. Each list has an entry a completion."""

    question: Question
    prompt: Prompt
    completions: list[Completion]
    scores: list[dict[str, float]]  # Eq. 3: the "reward", and its terms
    advantages: list[float]  # Eq. 1

    @property
    def tied(self) -> bool:
        """All rewards are equal, so all advantages are 0."""
        return not any(self.advantages)


@torch.inference_mode()
def rollout(
    policy: Policy,
    prompts: Sequence[Prompt],
    max_new_tokens: int | Sequence[int],  # one limit, or one for each completion
    group_size: int = 1,
    seeds: Sequence[int] | None = None,  # one a prompt. Without them, each token is the likeliest
    temperature: float = 1.0,
) -> list[list[Completion]]:
    """G completions of each prompt, side by side: draw a token, record it, drop what has stopped, feed the rest."""
    if not prompts:
        return []
    limits = torch.tensor(max_new_tokens).expand(len(prompts) * group_size).tolist()
    completions = [Completion(limit) for limit in limits]
    longest = max(limits)
    uniform = random_numbers(seeds, longest, group_size).to(policy.device) if seeds else None  # [tokens, Q, G]
    looks_every = 1 if policy.device.type == "cpu" else GPU_LOOKS_EVERY

    with timed("prefill_s"):
        lanes = policy.start(prompts, group_size)
    live = completions  # the n
    member = torch.arange(len(live), device=policy.device) % group_size  # [n]: each one's place in its group
    unread = []
    with timed("decode_s"):
        for t in range(longest):
            token, logp = draw(lanes, member, None if uniform is None else uniform[t], temperature)  # each [n]
            unread.append((token, logp))

            if t % looks_every == 0 or t == longest - 1:
                record(unread, live, policy)
                unread = []
                kept = [place for place, completion in enumerate(live) if completion.goes_on]
                if not kept:
                    break
                if len(kept) < len(live):
                    live = [live[place] for place in kept]
                    member = member[kept]
                    token = token[kept]
                    lanes.keep(kept)

            lanes.feed(token)

    for completion in completions:
        completion.text = policy.text(completion.tokens)
    return [completions[start : start + group_size] for start in range(0, len(completions), group_size)]


def draw(lanes: Lanes, member: Tensor, uniform: Tensor | None, temperature: float) -> tuple[Tensor, Tensor]:
    """Each completion's next token [n], and its log-prob [n]. `uniform` has a number for each completion, [Q, G].

    This is torch.multinomial with seeded numbers. In policy.py, completion i has lane i. In cr3/fast/ some share a
    lane, so each lane chooses for all G of its group, and each completion takes its own choice.
    """
    logp = log_probs(lanes.logits, temperature)  # [lanes, V]
    if uniform is None:
        token = logp.argmax(-1)[lanes.lane_of]
    else:
        choices = choose(logp, uniform[lanes.prompt])  # [lanes, G]
        token = choices[lanes.lane_of, member]
    return token, logp[lanes.lane_of, token]


def choose(logp: Tensor, uniform: Tensor) -> Tensor:
    """For each distribution [lanes, V], the token that each of its random numbers [lanes, G] falls on.

    The tokens' probabilities lie end to end along [0, 1), so a uniform number falls on each with its probability. A
    change here, such as top-p, changes which tokens are drawn, and not the log-probs that they are trained with.

    >>> choose(torch.tensor([[0.2, 0.5, 0.3]]).log(), torch.tensor([[0.1, 0.6, 0.8]]))
    tensor([[0, 1, 2]])
    """
    probabilities = logp.exp()
    ends = probabilities.cumsum(-1)
    points = uniform * ends[:, -1:]  # the probabilities need not sum to exactly 1
    tokens = torch.searchsorted(ends, points, right=True)
    return tokens.clamp(max=logp.shape[1] - 1)


def record(unread: Sequence[tuple[Tensor, Tensor]], live: Sequence[Completion], policy: Policy) -> None:
    """Add the tokens that were drawn since the last look to their completions, each as far as its end."""
    all_tokens = torch.stack([token for token, _ in unread], 1).tolist()  # [n, tokens drawn]
    all_logps = torch.stack([logp for _, logp in unread], 1).tolist()
    for completion, tokens, logps in zip(live, all_tokens, all_logps, strict=True):
        for token, logp in zip(tokens, logps, strict=True):
            if completion.goes_on:
                completion.tokens.append(token)
                completion.logp.append(logp)
                completion.stopped = token in policy.stops


def random_numbers(seeds: Sequence[int], length: int, group_size: int) -> Tensor:
    """[tokens, Q, G]. A prompt has its own seed, so batches and ranks change no draw."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return torch.stack([torch.rand(length, group_size, generator=generator) for generator in generators], 1)
