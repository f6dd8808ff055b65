"""The policy with its optimizer and its KL reference. An update is:

    for batch in learner.micro_batches(samples):
        logp = learner.logp(batch)
        learner.backward(loss_of(logp))
    learner.optimizer_step(lr)

The loss must be a sum over the samples. Its gradient is then the same however micro-batches and ranks share them out.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import fsdp
import lora
from fsdp import every_rank
from internals import shared_tower
from internals.batching import pack
from internals.gpu import graphs
from internals.shared_tower import ATTENTION  # noqa: F401
from policy import Policy, Processor, Prompt, load_policy
from rollout import Completion
from settings import Settings
from tasks import Question


@dataclass(frozen=True)
class Group:
    """A question's G completions, and what became of them. Each list has an entry a completion."""

    question: Question
    completions: list[Completion]
    texts: list[str]
    scores: list[dict[str, float]]  # from rewards.score()
    advantages: list[float]
    prompt: Prompt | None = None  # only on the rank that sampled the group

    @property
    def tied(self) -> bool:
        """All rewards are equal, so all advantages are 0."""
        return not any(self.advantages)

    def record(self) -> dict[str, object]:
        """The group's entry in samples.jsonl."""
        return {
            "id": self.question.id,
            "task": self.question.task,
            "question": self.question.text,
            "images": [str(image) for image in self.question.images if not isinstance(image, bytes)],
            "answer": self.question.answer,
            "completions": self.texts,
            "rewards": [score["reward"] for score in self.scores],
            "advantages": self.advantages,
        }


@dataclass(frozen=True)
class Sample:
    """One completion to learn from."""

    prompt: Prompt
    tokens: list[int]
    weight: float  # of each of its tokens in the loss: grpo.token_weights
    advantage: float | Sequence[float] = 0.0  # one for the completion, or one for each token
    sampled_logp: Sequence[float] = ()  # only for the log


def as_tensors(batch: Sequence[Sample], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """A micro-batch's advantages [n], token weights [n], and mask [n, T], which is false on padding.

    If any sample has an advantage for each token, the advantages are [n, T].
    """
    lengths = torch.tensor([len(sample.tokens) for sample in batch])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    weights = torch.tensor([sample.weight for sample in batch], dtype=torch.float32)
    given = [torch.as_tensor(sample.advantage, dtype=torch.float32) for sample in batch]
    if all(advantage.ndim == 0 for advantage in given):
        advantages = torch.stack(given)
    else:
        advantages = torch.zeros(mask.shape)
        for i, (advantage, length) in enumerate(zip(given, lengths.tolist(), strict=True)):
            if advantage.shape not in ((), (length,)):
                raise ValueError(f"a completion of {length} tokens has advantages of shape {list(advantage.shape)}")
            advantages[i, :length] = advantage
    return advantages.to(device), weights.to(device), mask.to(device)


class Learner:
    def __init__(self, settings: Settings, processor: Processor, device: torch.device) -> None:
        self.settings = settings
        self.token_budget = settings.token_budget or 1024
        self.max_grad_norm = settings.max_grad_norm
        self.warms_up = settings.format_warmup > 0
        dtype = torch.bfloat16 if settings.dtype == "bf16" else torch.float32
        freeze_vision = settings.freeze_vision or settings.lora_rank > 0

        self.policy = load_policy(settings.model, processor, freeze_vision, settings.recompute == "on")
        self.policy.temperature = settings.temperature
        if settings.lora_rank:
            layers = self.policy.model.get_decoder().layers[-settings.lora_layers :]  # 0 takes all
            lora.add_adapters(self.policy, layers, settings.lora_rank, settings.seed)
        # `with learner.sampler() as policy:` lends the policy whole, to sample from. Every rank must enter it.
        self.sampler = place(self.policy, device, dtype)
        if settings.cuda_graphs:
            graphs.enable(self.policy)

        # π_ref of Eq. 2. With LoRA it is the policy itself, with its adapters off.
        self.reference: Policy | None = None
        if settings.beta and settings.method == "grpo" and not settings.lora_rank:
            self.reference = load_policy(settings.model, processor, freeze_vision).requires_grad_(False)
            self.reference.temperature = settings.temperature
            if freeze_vision:  # the two towers stay equal
                self.reference.features = self.policy.features
            place(self.reference, device, dtype)

        # Sharded ranks would have to agree on every call of the tower, and so could not skip a tied group's pictures.
        self.shares_tower = not (freeze_vision or fsdp.shards(dtype))
        self.shared_tower = shared_tower.SharedTower(self.policy)
        if self.shares_tower:
            shared_tower.shrink_graphs(self.policy)

        self.parameters = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        self.optimizer = adam(self.parameters, settings.lr)
        self.optimizer.register_step_pre_hook(lambda *_: self.shared_tower.finish())  # if you call step() yourself
        self.losses: list[Tensor] = []  # since the last optimizer step, for the log

        # Older names, which programs may still use.
        self.weights = self.parameters
        self.encoded = self.shared_tower.outputs

    # An update

    @every_rank
    def micro_batches(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """The samples, in batches of --token-budget tokens. Every rank gets as many: some may be of weight 0."""
        batches = pack(samples, self.token_budget)
        count = max(1, *fsdp.gather(len(batches)))
        stop = self.policy.processor.tokenizer.eos_token_id
        filler = [Sample(self.policy.filler, [stop], weight=0.0)]
        return batches + [filler] * (count - len(batches))

    def logp(self, batch: Sequence[Sample]) -> Tensor:
        """[n, T]: the log-probs of a micro-batch's tokens under the policy, padded with 0. Every rank must call it."""
        return logp_under(self.policy, batch)

    @torch.no_grad()
    def reference_logp(self, batch: Sequence[Sample]) -> Tensor:
        """The same under the model that GRPO started from."""
        if self.reference is None:
            with lora.adapters_off(self.policy):
                return logp_under(self.policy, batch)
        self.reference.temperature = self.policy.temperature
        return logp_under(self.reference, batch)

    def backward(self, loss: Tensor) -> None:
        """loss.backward(), which you may also call yourself. This logs the loss, and is faster after encode()."""
        with self.shared_tower.deferred():
            loss.backward()
        self.losses.append(loss.detach())

    @every_rank
    def optimizer_step(self, lr: float) -> dict[str, float]:
        """Clip the gradient's norm, and take a step of Adam. A gradient that is not finite changes nothing."""
        self.shared_tower.finish()
        if fsdp.world_size() > 1:
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad *= fsdp.world_size()  # FSDP averages over the ranks, and the loss is a sum
        sharded_norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.max_grad_norm)
        norm = fsdp.whole(sharded_norm).item()  # over all shards, so the ranks agree on whether to skip
        if math.isfinite(norm):
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
        self.optimizer.zero_grad()

        loss = float(sum(self.losses)) if self.losses else math.nan
        self.losses = []
        return {"loss": fsdp.total(loss), "grad_norm": norm, "lr": lr, "skipped": not math.isfinite(norm)}

    def step(
        self, batches: list[list[Sample]], loss_of: Callable[[int, Tensor], Tensor], lr: float
    ) -> dict[str, float]:
        """What train.py spells out, in one call. `loss_of(i, logp)` is micro-batch i's part of the loss."""
        for index, batch in enumerate(batches):
            self.backward(loss_of(index, self.logp(batch)))
        return self.optimizer_step(lr)

    # Around it

    def encode(self, prompts: Sequence[Prompt]) -> None:
        """Only a speed-up: run a trained tower once a picture, for both the rollout and the next update.

        The outputs are kept until the next optimizer step or the next call. Other pictures are run when needed.
        """
        if self.shares_tower:
            self.shared_tower.encode(prompts)

    def follow(self, settings: Settings) -> None:
        """Take up the settings that have been changed since the last call, as by a schedule."""
        if settings.temperature != self.settings.temperature:
            self.policy.temperature = settings.temperature
        if settings.max_grad_norm != self.settings.max_grad_norm:
            self.max_grad_norm = settings.max_grad_norm
        if settings.beta and self.reference is None and not self.settings.lora_rank:
            raise ValueError("beta is above 0, but a run that starts with --beta 0 keeps no reference: start above 0")
        self.settings = settings

    @torch.no_grad()
    def end_warmup(self) -> None:
        """GRPO starts here: the KL term keeps the policy near this model, and Adam forgets the warm-up's gradients."""
        for state in self.optimizer.state.values():
            for value in state.values():
                value.zero_()
        if self.reference:
            for frozen, trained in zip(self.reference.parameters(), self.policy.parameters(), strict=True):
                frozen.copy_(trained)

    def state(self) -> dict[str, Tensor]:
        """Everything that training changes, by name. Loading a checkpoint writes into these very tensors."""
        state = {}
        for name, parameter in self.policy.named_parameters():
            if not parameter.requires_grad:
                continue
            state[name] = parameter.detach()
            for key, value in self.optimizer.state[parameter].items():
                state[f"{name}/{key}"] = value
            if self.warms_up and self.reference:
                state[f"{name}/reference"] = self.reference.get_parameter(name).detach()
        return state


def logp_under(policy: Policy, batch: Sequence[Sample]) -> Tensor:
    prompts = [sample.prompt for sample in batch]
    completions = [sample.tokens for sample in batch]
    return policy(prompts, completions)


def adam(parameters: list[nn.Parameter], lr: float) -> torch.optim.AdamW:
    """Its state is made at once, and not at the first step, because a checkpoint is loaded into it."""
    optimizer = torch.optim.AdamW(parameters, lr, weight_decay=0.0, fused=True)
    for parameter in parameters:
        optimizer.state[parameter] = {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer


def place(policy: Policy, device: torch.device, dtype: torch.dtype) -> Callable[[], AbstractContextManager[Policy]]:
    """A frozen tower stays whole on each rank: its cache makes ranks call it unequally often."""
    replicated = policy.vision_parameters() if policy.frozen_vision else set()
    has_adapters = any(isinstance(module, lora.LoraLinear) for module in policy.modules())
    if has_adapters and fsdp.world_size() == 1 and device.type == "cpu":  # FSDP would only copy the base to and fro
        replicated |= {parameter for parameter in policy.parameters() if not parameter.requires_grad}
    shared = [policy.processor, policy.features]
    return fsdp.place(policy, policy.blocks(), device, dtype, replicated, shared)
