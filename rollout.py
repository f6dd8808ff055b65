"""The sampling loop: prompts in, token ids out. Greedy, or from the policy's whole distribution: no top-k or top-p."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from policy import Attend, Policy, Prompt, shared_prompt_attention

PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}  # prompt tokens that go through the model at one time
MIN_STAGE = {"cpu": 1, "cuda": 16}  # tokens between looks at which rows have stopped: a look stalls a GPU


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the stop token, if there is one
    logp: list[float]
    cut_off: bool


class Cache:
    """Keys and values for decoding: one copy of each prompt's, shared by its rows, and each row's own.

    Q counts prompts and N rows. Keys are fp32: Qwen's attention scores are too large for bf16.
    """

    def __init__(self, keys: list[Tensor], values: list[Tensor], lengths: Tensor) -> None:
        self.prompt_keys, self.prompt_values = keys, values  # a layer each: [Q, kv heads, P, d], padded on the right
        self.padding = torch.arange(keys[0].shape[2], device=lengths.device) >= lengths[:, None]  # [Q, P]
        self.prompt = torch.arange(len(lengths), device=lengths.device)  # [N]: each row's prompt, in rising order
        self.sibling, self.most_siblings = torch.zeros_like(self.prompt), 1  # [N]: a row's place among its prompt's
        self.keys = [k[:, :, :0] for k in keys]  # a layer each: [N, kv heads, room, d]
        self.values = [v[:, :, :0] for v in values]

    def branch(self, parents: Tensor, kinds: Tensor, room: int) -> Tensor:
        """Give each kind of completion one row, which continues its parent row. Returns each completion's row.

        Shapes then stay fixed until the rows hold `room` tokens.
        """
        kinds, row_of = kinds.unique(return_inverse=True)
        parents = torch.empty_like(kinds).scatter_(0, row_of, parents)
        self.prompt = self.prompt[parents]
        self.sibling = torch.arange(len(kinds), device=kinds.device) - torch.searchsorted(self.prompt, self.prompt)
        self.most_siblings = int(self.sibling.max()) + 1
        for store in (self.keys, self.values):
            for layer, old in enumerate(store):
                store[layer] = F.pad(old.index_select(0, parents), (0, 0, 0, room - old.shape[2]))
        return row_of

    def pin(self) -> None:
        """Promise torch.compile that these tensors stay where they are, so that a CUDA graph need not copy them."""
        for tensor in (*self.keys, *self.values, *self.prompt_keys, *self.prompt_values):
            torch._dynamo.mark_static_address(tensor, guard=False)

    def attention_at(self, slot: Tensor) -> Attend:
        """The attention function for the token that goes into this slot."""
        future = torch.arange(self.keys[0].shape[2], device=slot.device) > slot
        unseen = torch.cat([self.padding[self.prompt], future.expand(len(self.prompt), -1)], 1)[:, None, None]
        return functools.partial(self.attend, slot, unseen)

    def attend(
        self, slot: Tensor, unseen: Tensor, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        def times_prompt(x: Tensor, shared: Tensor) -> Tensor:
            """x[n] @ shared[prompt[n]] without copying `shared`: a prompt's rows are stacked into one matrix."""
            stacked = x.new_zeros(*shared.shape[:2], self.most_siblings, *x.shape[2:])
            stacked[self.prompt, :, self.sibling] = x
            return (stacked.flatten(2, 3) @ shared).unflatten(2, (self.most_siblings, -1))[self.prompt, :, self.sibling]

        keys = self.keys[layer].index_copy_(2, slot, key.float())
        values = self.values[layer].index_copy_(2, slot, value)
        q = query.reshape(*key.shape[:2], -1, key.shape[3]).float() * scale  # [N, kv heads, heads per kv head, d]
        scores = torch.cat([times_prompt(q, self.prompt_keys[layer].mT), q @ keys.mT], -1)
        weights = scores.masked_fill_(unseen, -torch.inf).softmax(-1).to(value.dtype)
        on_prompt, on_own = weights.split([self.padding.shape[1], keys.shape[2]], -1)
        return (times_prompt(on_prompt, self.prompt_values[layer]) + on_own @ values).reshape(query.shape)


def prefill(policy: Policy, prompts: Sequence[Prompt]) -> tuple[Tensor, Cache]:
    """Run each prompt once. Returns their last hidden states [Q, D], and the cache."""
    keys: dict[int, list[Tensor]] = {}
    values: dict[int, list[Tensor]] = {}

    def record(lengths: list[int], layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys.setdefault(layer, []).extend(key[0].transpose(0, 1).float().split(lengths))  # each [P, kv heads, d]
        values.setdefault(layer, []).extend(value[0].transpose(0, 1).split(lengths))
        return shared_prompt_attention([[length] for length in lengths], layer, query, key, value, scale)

    def stack(store: dict[int, list[Tensor]]) -> list[Tensor]:
        return [pad_sequence(store.pop(layer), batch_first=True).transpose(1, 2).contiguous() for layer in list(store)]

    last = []
    if len(set(prompts)) < len(prompts):
        raise ValueError("a Prompt may appear once in a rollout: raise group_size to sample it more often")
    per_row = max(2, PREFILL_TOKENS[policy.device.type] // max(map(len, prompts)) // 2 * 2)  # even: mirrors stay paired
    for start in range(0, len(prompts), per_row):
        row = prompts[start : start + per_row]
        lengths = [len(prompt) for prompt in row]
        hidden = policy.run_row({prompt: [] for prompt in row}, functools.partial(record, lengths))
        last.append(hidden[torch.tensor(lengths).cumsum(0) - 1])
    all_lengths = torch.tensor([len(prompt) for prompt in prompts], device=policy.device)
    return torch.cat(last), Cache(stack(keys), stack(values), all_lengths)


def choose(logp: Tensor, uniform: Tensor | None) -> Tensor:
    """Tokens [N, G] from logp [N, vocabulary], by inverting its CDF at G random numbers; without any, the likeliest."""
    if uniform is None:
        return logp.argmax(-1, keepdim=True)
    cdf = logp.exp().cumsum(-1)
    return torch.searchsorted(cdf, uniform * cdf[:, -1:], right=True).clamp(max=logp.shape[1] - 1)


def decode_step(policy: Policy, cache: Cache, token: Tensor, position: Tensor, slot: Tensor) -> Tensor:
    """Feed each row its last token [N]; returns the next token's log-probs [N, vocabulary]."""
    embeddings = policy.model.get_input_embeddings()(token[:, None])
    return policy.log_probs(policy.decoder(embeddings, position[..., None], cache.attention_at(slot))[:, 0])


@functools.cache
def compiled_step() -> Callable[..., Tensor]:
    return torch.compile(decode_step, fullgraph=True, mode="reduce-overhead")  # on a GPU, that mode is CUDA graphs


@torch.inference_mode()
def rollout(
    policy: Policy,
    prompts: Sequence[Prompt],
    max_new_tokens: int | Sequence[int],  # one limit, or one for each of the Q * G rows
    group_size: int = 1,
    seeds: Sequence[int] | None = None,  # one a prompt, so that its draws do not depend on batch or rank; None: greedy
    compile: bool = False,
    timings: dict[str, float] | None = None,  # prefill_s and decode_s are added to it
) -> list[list[Completion]]:
    """G completions for each prompt."""
    if not prompts:
        return []
    started, device, total = time.perf_counter(), policy.device, len(prompts) * group_size
    limits = torch.tensor(max_new_tokens, device=device).expand(total)
    longest, stops = int(limits.max()), torch.tensor(sorted(policy.stops), dtype=torch.long, device=device)
    uniform = None
    if seeds is not None:
        draws = [torch.rand(longest, group_size, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        uniform = torch.stack(draws, 1).to(device)  # [T, Q, G]

    hidden, cache = prefill(policy, prompts)
    logp, prefilled = policy.log_probs(hidden), started
    first = torch.tensor([[p.next_position] * len(p.positions) for p in prompts], device=device).T  # [axes, Q]
    tokens = torch.zeros(longest, total, dtype=torch.long, device=device)
    logps, slots = torch.zeros(longest, total, device=device), torch.arange(longest, device=device)
    lengths = limits.clone()  # shortened when a completion stops
    live = torch.arange(total, device=device)  # the completions still being sampled
    row_of, stage_end = live // group_size, 0  # each one's row in the cache and in logp
    step = compiled_step() if compile else decode_step

    for t in range(longest):
        drawn = choose(logp, None if uniform is None else uniform[t, cache.prompt]).expand(-1, group_size)
        token = tokens[t, live] = drawn[row_of, live % group_size]
        logps[t, live] = logp[row_of, token]
        lengths[live] = torch.where(torch.isin(token, stops), lengths[live].clamp(max=t + 1), lengths[live])

        if t == stage_end:  # the only place that waits for the device
            running = (lengths[live] > t + 1).nonzero()[:, 0]
            prefilled = prefilled if t else time.perf_counter()
            if len(running) == 0:
                break
            # Stages grow with t, so that copying the cache costs a constant per token.
            stage_end = min(t + max(MIN_STAGE[device.type], t // 16), longest - 1)
            if not compile:  # drop what has stopped. For a stage of one token, equal completions can share a row.
                live, row_of, token = live[running], row_of[running], token[running]
                text_so_far = row_of * logp.shape[1] + token  # equal just when the row and its new token are
                row_of = cache.branch(row_of, text_so_far if stage_end == t + 1 else live, stage_end)
            elif t == 0:  # one set of shapes and addresses for the whole rollout
                row_of = cache.branch(row_of, live, longest)
                cache.pin()

        last = torch.empty_like(cache.prompt).scatter_(0, row_of, token)  # each row's new token
        logp = step(policy, cache, last, first[:, cache.prompt] + t, slots[t : t + 1].clone())

    completions = [
        Completion(row[:length], row_logp[:length], cut_off=row[length - 1] not in policy.stops)
        for row, row_logp, length in zip(tokens.T.tolist(), logps.T.tolist(), lengths.tolist(), strict=True)
    ]
    if timings is not None:
        for name, seconds in (("prefill_s", prefilled - started), ("decode_s", time.perf_counter() - prefilled)):
            timings[name] = timings.get(name, 0.0) + seconds
    return [completions[start : start + group_size] for start in range(0, total, group_size)]
