"""At start-up, hold a policy to the plain one in fp32, on two short questions and a fixed reply.

The fast policy runs a model's layers through our own attention and cache, so it could misread a model, or miss an edit
of policy.py, in silence. An edit may change only the gradient, so before training that is compared too. Nothing here
draws from a random state or changes a parameter.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cr3.errors import UserError
from cr3.model import loading
from cr3.sharding import move_buffers
from policy import Policy, Stats, log_probs

QUESTIONS = ("Describe the image.", "Which?")  # the second has no image, so a batch of the two is padded
MAX_PIXELS = 256 * 256
REPLY = "Seven violet kettles argue under my quiet ladder"  # a likely token's log-prob is near 0 whatever is wrong
REPLY_TOKENS = 8  # in sampling, all but the first come from the cache
TEMPERATURE = 2.0

# The mean gap between a policy's log-probs and the plain one's in fp32 may be FP32_GAP, plus in bf16 a multiple of what
# bf16 does to the plain policy itself. That differs from model to model, so it is measured.
FP32_GAP = 1e-3
TF32_GAP = 1e-2  # a GPU runs fp32 convolutions with 10 bits
BF16_MARGIN = 5
GRADIENT_MARGIN = 10  # times the first two, for a gradient's gap as a share of its size


class Oracle:
    def __init__(self, plain: Policy, with_gradient: bool = False) -> None:
        processor = plain.processor.resized(min(MAX_PIXELS, plain.processor.max_pixels))
        self.prompts = [processor.prompt([colour_ramps(), QUESTIONS[0]]), processor.prompt([QUESTIONS[1]])]
        self.reply = processor.tokenizer.encode(REPLY, add_special_tokens=False)[:REPLY_TOKENS]
        self.probes = probes_of(plain.model) if with_gradient else {}

        in_fp32 = Policy(plain.model, plain.processor, plain.device, torch.float32)
        with on_device(in_fp32, one_at_a_time=loading.blocks(plain.model)):  # in fp32, it may not fit whole
            self.expected = self.readings(in_fp32, batched=False)
        if not self.expected["logp"].isfinite().all():
            raise UserError(f"{processor.name} gives log-probs that are not numbers: its weights are damaged")
        least = FP32_GAP if plain.device.type == "cpu" else TF32_GAP
        self.allowed = {name: least * (GRADIENT_MARGIN if name in self.probes else 1) for name in self.expected}
        if plain.dtype != torch.float32:
            with on_device(plain):
                for name, values in self.readings(plain, batched=False).items():
                    self.allowed[name] += BF16_MARGIN * self.gap(name, values)

    def disagreement(self, policy: Policy) -> str | None:
        with on_device(policy):
            found = {"training": self.readings(policy, batched=True), "sampling": {"logp": self.fed(policy)}}
        if missing := self.expected.keys() - found["training"].keys():
            return f"in training, it has no {min(missing)}"
        for path, readings in found.items():
            for name, values in readings.items():
                gap = self.gap(name, values)
                if not gap <= self.allowed[name]:
                    return f"in {path}, its {name} is off by {gap:.2g}, and rounding explains {self.allowed[name]:.2g}"
        return None

    def readings(self, policy: Policy, batched: bool) -> Stats:
        """Its token_stats(), each [prompts, T], and the gradient of their sum at each probe."""
        batches = [self.prompts] if batched else [[prompt] for prompt in self.prompts]
        with torch.set_grad_enabled(bool(self.probes)):
            parts = [policy(prompts, [self.reply] * len(prompts), TEMPERATURE) for prompts in batches]
            stats = {name: torch.cat([part[name] for part in parts]).float() for name in parts[0]}
            total = torch.stack(list(stats.values())).sum()
        return {name: values.detach() for name, values in stats.items()} | self.gradients(total)

    def gradients(self, total: Tensor) -> Stats:
        if not self.probes:
            return {}
        every = [parameter for probe in self.probes.values() for parameter in probe]
        found = dict(zip(every, torch.autograd.grad(total, every, materialize_grads=True), strict=True))
        return {name: torch.cat([found[each].float() for each in probe]) for name, probe in self.probes.items()}

    @torch.no_grad()
    def fed(self, policy: Policy) -> Tensor:
        """The log-probs [prompts, T], a token at a time."""
        lanes = policy.start(self.prompts, 1)
        columns = []
        for token in self.reply:
            columns.append(log_probs(lanes.logits, TEMPERATURE)[lanes.lane_of, token])
            lanes.feed(torch.full_like(lanes.lane_of, token))
        return torch.stack(columns, 1)

    def gap(self, name: str, values: Tensor) -> float:
        expected = self.expected[name]
        size = expected.abs().mean().clamp(min=1e-30) if name in self.probes else 1
        return float((values - expected).abs().mean() / size)


def probes_of(model: Any) -> dict[str, list[nn.Parameter]]:
    """Where the gradient is compared: at the norms and biases, which are in every layer and take little memory."""
    vision = loading.vision_parameters(model)
    in_blocks = set(nn.ModuleList(loading.blocks(model)).parameters())
    probes: dict[str, list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.ndim == 1:
            part = "tower" if parameter in vision else "decoder" if parameter in in_blocks else "last norm"
            probes.setdefault(f"gradient at the {part}", []).append(parameter)
    return probes


def colour_ramps() -> Image.Image:
    """Wider than high and nowhere alike, so that swapped axes or misplaced tokens show."""
    down = Image.linear_gradient("L")
    return Image.merge("RGB", [down, down.rotate(90), Image.radial_gradient("L")]).resize((160, 96))


@contextlib.contextmanager
def on_device(policy: Policy, one_at_a_time: Sequence[nn.Module] = ()) -> Iterator[None]:
    """Inside, its parameters are on its device and in its precision: these blocks' matrices only while they run."""
    stored = {parameter: parameter.data for parameter in policy.parameters()}

    @contextlib.contextmanager
    def fetched(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for parameter in parameters:
                undo.callback(setattr, parameter, "data", stored[parameter])
                parameter.data = stored[parameter].to(policy.device).to(policy.dtype)
            yield

    def run(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with fetched(matrices(block)):
            return type(block).forward(block, *args, **kwargs)

    move_buffers(policy, policy.device)
    with fetched(stored.keys() - matrices(nn.ModuleList(one_at_a_time))), contextlib.ExitStack() as undo:
        for block in one_at_a_time:  # the backward pass runs it again, so that no graph keeps its matrices
            block.forward = partial(checkpoint, run, block, use_reentrant=False)
            undo.callback(delattr, block, "forward")
        yield


def matrices(module: nn.Module) -> set[nn.Parameter]:
    return {parameter for parameter in module.parameters() if parameter.ndim > 1}
