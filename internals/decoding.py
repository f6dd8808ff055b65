"""The fast twin of rollout.plain_rollout(): all completions at once, from a cache. No rule of sampling is here.

Q counts prompts, G the completions of each, T their most tokens, and n those still being sampled. Tokens are drawn in
*stages*. Within one, shapes stay fixed and nothing waits for the device; after it, what has stopped is dropped.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from internals import kernels
from internals.cache import Cache, prefill
from internals.clock import Timings, timed
from internals.fused_step import FusedStep
from internals.gpu import graphs
from internals.gpu.bundles import Bundles
from internals.prompts import Prompt
from policy import Policy

MIN_STAGE = {"cpu": 1, "cuda": 16}  # tokens between looks at which completions have stopped: a look stalls a GPU
LONG = 32  # from this token on, a CPU takes the fused step; shorter completions round as in release 0.1
MOST_COMPILATIONS = 64  # a size becomes symbolic once it has changed, but each size of 1 is a case of its own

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
    shortest_stage = MIN_STAGE["cuda" if compile else device.type]
    transcript = Transcript(limits.tolist(), policy.stops)
    member = torch.arange(len(limits), device=device) % group_size  # [n]: a completion's place in its group
    if uniform is not None:
        uniform = uniform.to(device)

    with timed(timings, "prefill_s"):
        lanes = make_lanes(policy, prompts, group_size, compile)
    with timed(timings, "decode_s"):
        stage_end = 0
        for t in range(longest):
            numbers = None if uniform is None else uniform[t, lanes.prompt]
            drawn = choose(lanes.logp, numbers).expand(-1, group_size)  # what each of a group would draw in each lane
            token = drawn[lanes.lane_of, member]  # [n]
            transcript.add(token, lanes.logp[lanes.lane_of, token])
            if t == stage_end:
                kept = transcript.end_stage()
                if not kept:
                    break
                stage = max(shortest_stage, t // 16)  # grows, so that copying the cache costs a constant a token
                stage_end = min(t + stage, longest - 1)
                token = lanes.start_stage(t, stage_end, token, kept)
                member = torch.tensor(transcript.live).remainder(group_size).to(device, non_blocking=True)
            lanes.feed(t, token)
    return transcript.completions


def make_lanes(policy: Policy, prompts: Sequence[Prompt], group_size: int, compile: bool) -> "Lanes | Bundles":
    if not kernels.for_gpu(policy.device):
        return Lanes(policy, prompts, group_size, compile)
    if compile:  # what a GPU gains from torch.compile is graphs, and ours outlive a rollout
        graphs.enable(policy)
    recorded = graphs.graphs_of(policy)
    if recorded:
        recorded.follow(policy.model.get_decoder())
    return Bundles(policy, prompts, group_size, recorded)


class Transcript:
    """What has been drawn. It is read from the device once a stage."""

    def __init__(self, limits: list[int], stops: Collection[int]) -> None:
        self.limits = limits
        self.stops = stops
        self.completions: list[tuple[list[int], list[float]]] = [([], []) for _ in limits]
        self.live = list(range(len(limits)))  # [n]: which completions are still being sampled
        self.unread: list[tuple[Tensor, Tensor]] = []

    def add(self, token: Tensor, logp: Tensor) -> None:
        self.unread.append((token, logp))

    def end_stage(self) -> list[int]:
        """Returns the places, among the n, of the completions that go on."""
        tokens, logps = (torch.stack(column, 1).tolist() for column in zip(*self.unread, strict=True))
        self.unread = []
        kept = []
        for place, index in enumerate(self.live):
            if self.extend(index, tokens[place], logps[place]):
                kept.append(place)
        self.live = [self.live[place] for place in kept]
        return kept

    def extend(self, index: int, tokens: list[int], logps: list[float]) -> bool:
        """Add to a completion as far as its end. Returns whether it goes on."""
        own_tokens, own_logps = self.completions[index]
        for token, logp in zip(tokens, logps, strict=True):
            own_tokens.append(token)
            own_logps.append(logp)
            if token in self.stops or len(own_tokens) >= self.limits[index]:
                return False
        return True


class Lanes:
    """Next-token log-probs for the completions still being sampled. Those that are equal so far may share a lane."""

    def __init__(self, policy: Policy, prompts: Sequence[Prompt], group_size: int, compile: bool) -> None:
        device = policy.device
        self.policy = policy
        self.step = compiled_step() if compile else decode_step
        hidden, self.cache = prefill(policy, prompts)
        can_fuse = hidden.is_cpu and hidden.dtype == torch.float32 and not compile
        self.fused_step = FusedStep(policy, self.cache) if can_fuse else None
        self.logp = policy.log_probs(hidden)  # [lanes, vocabulary]
        self.lane_of = torch.arange(len(prompts) * group_size, device=device) // group_size  # [n]
        starts = [[prompt.next_position] * len(prompt.positions) for prompt in prompts]
        self.first_position = torch.tensor(starts, device=device).T  # [axes, Q]

    @property
    def prompt(self) -> Tensor:
        """[lanes]: each one's prompt."""
        return self.cache.prompt

    def feed(self, t: int, token: Tensor) -> None:
        """Append token t [n], and update logp."""
        lane_token = torch.empty_like(self.prompt).scatter_(0, self.lane_of, token)
        position = self.first_position[:, self.prompt] + t
        if self.fused_step and t >= LONG:
            self.logp = self.fused_step(lane_token, position, t)
        else:
            slot = torch.tensor([t], device=token.device)
            self.logp = self.step(self.policy, self.cache, lane_token, position, slot)

    def start_stage(self, t: int, end: int, token: Tensor, kept: list[int]) -> Tensor:
        """Keep only these completions, and make room for `end` tokens of each. Returns their tokens."""
        kinds = torch.tensor(kept, device=token.device)
        parents = self.lane_of[kinds]
        token = token[kinds]
        if end == t + 1:  # equal completions cannot part within one token, so they may share a lane
            kinds = parents * self.logp.shape[1] + token  # equal just when the lane and its new token are
        self.lane_of = self.cache.branch(parents, kinds, end)
        return token


def decode_step(policy: Policy, cache: Cache, token: Tensor, position: Tensor, slot: Tensor) -> Tensor:
    """Feed each lane its last token; returns the next token's log-probs [lanes, vocabulary]."""
    embeddings = policy.model.get_input_embeddings()(token[:, None])
    hidden = policy.decoder(embeddings, position[..., None], cache.attention_at(slot))
    return policy.log_probs(hidden[:, 0])


@functools.cache
def compiled_step() -> Callable[..., Tensor]:
    compiled = torch.compile(decode_step, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=MOST_COMPILATIONS)(compiled)
