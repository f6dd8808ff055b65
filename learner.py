"""The policy with its optimizer: loading it onto the ranks, and one gradient step over token-budget micro-batches."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import fsdp
import lora
from policy import Policy, Processor, Prompt, load_policy, recompute_blocks
from settings import Settings

ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default  # slow to redo, and small to keep


@dataclass(frozen=True)
class Sample:
    """One completion to learn from."""

    prompt: Prompt
    tokens: list[int]
    weight: float  # of each of its tokens in the loss: grpo.token_weights
    advantage: float = 0.0
    sampled_logp: Sequence[float] = ()


class Learner:
    def __init__(self, settings: Settings, processor: Processor, device: torch.device) -> None:
        dtype = torch.bfloat16 if settings.dtype == "bf16" else torch.float32
        freeze_vision = settings.freeze_vision or settings.lora_rank > 0
        self.token_budget = settings.token_budget or 1024
        self.policy = load_policy(settings.model, processor, freeze_vision, settings.recompute == "on")
        self.policy.temperature = settings.temperature
        if settings.lora_rank:
            lora.add_adapters(self.policy, self.policy.model.get_decoder().layers, settings.lora_rank, settings.seed)
        self.sampler = place(self.policy, device, dtype)  # `with learner.sampler() as policy:` lends an unsharded one
        self.reference: Policy | None = None
        if settings.beta and settings.method == "grpo" and not settings.lora_rank:
            self.reference = load_policy(settings.model, processor, freeze_vision).requires_grad_(False)
            self.reference.temperature = settings.temperature
            if freeze_vision:  # the two towers stay equal
                self.reference.features = self.policy.features
            place(self.reference, device, dtype)
        # Sharded ranks would have to agree on every call of the tower, and so could not skip a tied group's pictures.
        self.shares_tower = not (freeze_vision or fsdp.shards(dtype))
        if self.shares_tower:  # encode() holds a whole batch's graphs, so they must be small
            keep = partial(create_selective_checkpoint_contexts, [ATTENTION])
            recompute_blocks(self.policy.model.get_encoder("image"), context_fn=keep)
        self.encoded: dict[bytes, Tensor] = {}  # the tower's outputs with their graphs, from encode() until step()
        self.max_grad_norm, self.warms_up = settings.max_grad_norm, settings.format_warmup > 0
        self.weights = [weight for weight in self.policy.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, settings.lr, weight_decay=0.0, fused=True)
        for weight in self.weights:  # now, and not at its first gradient: a checkpoint is loaded into these
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}

    @torch.no_grad()
    def end_warmup(self) -> None:
        """GRPO starts here: the KL term keeps the policy near this model, and Adam forgets the warm-up's gradients."""
        for state in self.optimizer.state.values():
            for value in state.values():
                value.zero_()
        if self.reference:
            for frozen, weight in zip(self.reference.parameters(), self.policy.parameters(), strict=True):
                frozen.copy_(weight)

    def state(self) -> dict[str, Tensor]:
        """Everything that training changes, by name. Loading a checkpoint writes into these very tensors."""
        state = {}
        for name, weight in self.policy.named_parameters():
            if weight.requires_grad:
                state[name] = weight.detach()
                state |= {f"{name}/{key}": value for key, value in self.optimizer.state[weight].items()}
                if self.warms_up and self.reference:
                    state[f"{name}/reference"] = self.reference.get_parameter(name).detach()
        return state

    def encode(self, prompts: Sequence[Prompt]) -> None:
        """Run a trained tower once a picture, for both the rollout and the next step(), which ends the sharing."""
        if self.shares_tower:
            for digest, picture in {p.digest: p for prompt in prompts for p in prompt.pictures}.items():
                [self.encoded[digest]] = self.policy.tower([picture])
                self.policy.features[digest] = self.encoded[digest].detach().requires_grad_()

    def micro_batches(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """As many on every rank, since each sharded pass is a collective. Ranks with too few add weightless ones."""
        batches = pack(samples, self.token_budget)
        filler = [Sample(self.policy.filler, [self.policy.processor.tokenizer.eos_token_id], weight=0.0)]
        return batches + [filler] * (max(1, *fsdp.gather(len(batches))) - len(batches))

    @torch.no_grad()
    def reference_logp(self, batch: Sequence[Sample]) -> Tensor:
        with lora.adapters_off(self.policy):
            return (self.reference or self.policy)([s.prompt for s in batch], [s.tokens for s in batch])

    def step(
        self, batches: list[list[Sample]], loss_of: Callable[[int, Tensor], Tensor], lr: float
    ) -> dict[str, float]:
        """One optimizer step. `loss_of(i, logp)` is micro-batch i's part of the loss, which is summed over ranks."""
        total = torch.zeros((), device=self.policy.device)
        for index, batch in enumerate(batches):
            loss = loss_of(index, self.policy([s.prompt for s in batch], [s.tokens for s in batch]))
            (loss * fsdp.world_size()).backward()  # FSDP averages over ranks, and the weights are made for a sum
            total += loss.detach()
        while self.encoded:  # those backward passes stopped at encode()'s features: carry on through the tower
            digest, output = self.encoded.popitem()
            if (gradient := self.policy.features.pop(digest).grad) is not None:
                output.backward(gradient)
        # The norm is taken over all shards, so the ranks agree on whether to skip the step.
        norm = fsdp.whole(torch.nn.utils.clip_grad_norm_(self.weights, self.max_grad_norm)).item()
        if math.isfinite(norm):
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": fsdp.total(total.item()), "grad_norm": norm, "lr": lr, "skipped": not math.isfinite(norm)}


def place(policy: Policy, device: torch.device, dtype: torch.dtype) -> Callable[[], AbstractContextManager[Policy]]:
    """A frozen tower stays whole on each rank: its cache makes ranks call it unequally often."""
    replicated = policy.vision_parameters() if policy.frozen_vision else set()
    return fsdp.place(policy, policy.blocks(), device, dtype, replicated, shared=[policy.processor, policy.features])


def pack(samples: Sequence[Sample], budget: int) -> list[list[Sample]]:
    """Whole groups into rows of at most `budget` tokens. A group that is too long for one is split, prompt repeated."""
    rows: list[list[Sample]] = []
    sizes: list[int] = []
    for prompt, members in itertools.groupby(samples, lambda sample: sample.prompt):
        equal: dict[tuple[int, ...], list[Sample]] = {}  # the policy runs equal completions once
        for sample in members:
            equal.setdefault(tuple(sample.tokens), []).append(sample)
        if not rows or sizes[-1] + len(prompt) + sum(map(len, equal)) > budget:
            rows.append([])
            sizes.append(0)
        sizes[-1] += len(prompt)
        for tokens, copies in equal.items():
            if rows[-1] and sizes[-1] + len(tokens) > max(budget, 2 * len(prompt)):  # never mostly a repeated prompt
                rows.append([])
                sizes.append(len(prompt))
            rows[-1] += copies
            sizes[-1] += len(tokens)
    # Longest first: its activations then peak before any gradient takes up memory.
    return [row for _, row in sorted(zip(sizes, rows, strict=True), key=lambda pair: -pair[0])]
