"""The fast twin of rollout.plain_rollout(): all completions at once, from a cache. No rule of sampling is here.

Q counts prompts, G the completions of each, T their most tokens, and n those still being sampled.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from internals.cache import Cache, prefill
from internals.clock import Timings, timed
from internals.prompts import Prompt
from policy import Policy

MIN_STAGE = {"cpu": 1, "cuda": 16}  # tokens between looks at which completions have stopped: a look stalls a GPU

Choose = Callable[[Tensor, Tensor | None], Tensor]  # rollout.choose


def decode(
    policy: Policy,
    prompts: Sequence[Prompt],
    limits: Tensor,  # [Q * G]: each completion's most tokens
    uniform: Tensor | None,  # [T, Q, G]: the random numbers for `choose`
    choose: Choose,
    compile: bool,
    timings: Timings | None,
) -> list[tuple[list[int], list[float]]]:
    """Each completion's tokens and their log-probs."""
    device = policy.device
    longest = int(limits.max())
    group_size = len(limits) // len(prompts)
    stops = torch.tensor(sorted(policy.stops), dtype=torch.long, device=device)
    tokens = torch.zeros(longest, len(limits), dtype=torch.long, device=device)
    logps = torch.zeros(longest, len(limits), device=device)
    lengths = limits.to(device, copy=True)  # shortened when a completion stops
    if uniform is not None:
        uniform = uniform.to(device)

    with timed(timings, "prefill_s"):
        lanes = Lanes(policy, prompts, group_size, longest, compile)
    with timed(timings, "decode_s"):
        for t in range(longest):
            live = lanes.live
            numbers = None if uniform is None else uniform[t, lanes.cache.prompt]
            drawn = choose(lanes.logp, numbers).expand(-1, group_size)  # what each of a group would draw in each lane
            token = drawn[lanes.lane_of, live % group_size]  # [n]
            tokens[t, live] = token
            logps[t, live] = lanes.logp[lanes.lane_of, token]
            length = lengths[live]
            length = torch.where(torch.isin(token, stops), length.clamp(max=t + 1), length)
            lengths[live] = length
            if not lanes.feed(t, token, running=length > t + 1):
                break

    sampled = []
    for own_tokens, own_logps, count in zip(tokens.T.tolist(), logps.T.tolist(), lengths.tolist(), strict=True):
        sampled.append((own_tokens[:count], own_logps[:count]))
    return sampled


class Lanes:
    """Next-token log-probs for the completions still being sampled. Those that are equal so far may share a lane.

    The lanes are laid out anew between *stages*, and keep their shapes within one.
    """

    def __init__(self, policy: Policy, prompts: Sequence[Prompt], group_size: int, longest: int, compile: bool) -> None:
        device = policy.device
        self.policy = policy
        self.longest = longest
        self.compile = compile
        hidden, self.cache = prefill(policy, prompts)
        self.logp = policy.log_probs(hidden)  # [lanes, vocabulary]
        self.live = torch.arange(len(prompts) * group_size, device=device)  # [n]: which completions
        self.lane_of = self.live // group_size  # [n]
        starts = [[prompt.next_position] * len(prompt.positions) for prompt in prompts]
        self.first_position = torch.tensor(starts, device=device).T  # [axes, Q]
        self.slots = torch.arange(longest, device=device)
        self.stage_end = 0

    def feed(self, t: int, token: Tensor, running: Tensor) -> bool:
        """Append token t [n], and update logp. False once nothing is running, which is looked at once a stage."""
        if t == self.stage_end:
            kept = running.nonzero()[:, 0]  # the only place that waits for the device
            if len(kept) == 0:
                return False
            token = self.start_stage(t, token, kept)
        lane_token = torch.empty_like(self.cache.prompt).scatter_(0, self.lane_of, token)
        position = self.first_position[:, self.cache.prompt] + t
        slot = self.slots[t : t + 1].clone()
        step = compiled_step() if self.compile else decode_step
        self.logp = step(self.policy, self.cache, lane_token, position, slot)
        return True

    def start_stage(self, t: int, token: Tensor, kept: Tensor) -> Tensor:
        """Drop what has stopped, and make room. Returns the tokens of what is left."""
        stage = max(MIN_STAGE[self.policy.device.type], t // 16)  # grows, so that copying costs a constant a token
        self.stage_end = min(t + stage, self.longest - 1)
        if self.compile:  # one set of shapes and addresses for the whole rollout
            if t == 0:
                self.lane_of = self.cache.branch(self.lane_of, self.live, self.longest)
                self.cache.pin()
            return token
        self.live = self.live[kept]
        parents = self.lane_of[kept]
        token = token[kept]
        kinds = self.live
        if self.stage_end == t + 1:  # equal completions cannot part within one token, so they may share a lane
            kinds = parents * self.logp.shape[1] + token  # equal just when the lane and its new token are
        self.lane_of = self.cache.branch(parents, kinds, self.stage_end)
        return token


def decode_step(policy: Policy, cache: Cache, token: Tensor, position: Tensor, slot: Tensor) -> Tensor:
    """Feed each lane its last token; returns the next token's log-probs [lanes, vocabulary]."""
    embeddings = policy.model.get_input_embeddings()(token[:, None])
    hidden = policy.decoder(embeddings, position[..., None], cache.attention_at(slot))
    return policy.log_probs(hidden[:, 0])


@functools.cache
def compiled_step() -> Callable[..., Tensor]:
    return torch.compile(decode_step, fullgraph=True, mode="reduce-overhead")  # on a GPU, that mode is CUDA graphs
