"""At start-up, hold a policy to the plain one in fp32, on two short questions and a fixed reply.

The fast policy runs a model's layers through our own attention and cache, so it could misread a model, or miss an edit
of policy.py, in silence. Nothing here draws from a random state or changes a parameter.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from cr3.errors import UserError
from cr3.model import loading
from cr3.sharding import move_buffers
from policy import Policy, log_probs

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


class Oracle:
    @torch.no_grad()
    def __init__(self, plain: Policy) -> None:
        processor = plain.processor.resized(min(MAX_PIXELS, plain.processor.max_pixels))
        self.prompts = [processor.prompt([colour_ramps(), QUESTIONS[0]]), processor.prompt([QUESTIONS[1]])]
        self.reply = processor.tokenizer.encode(REPLY, add_special_tokens=False)[:REPLY_TOKENS]

        in_fp32 = Policy(plain.model, plain.processor, plain.device, torch.float32)
        with on_device(in_fp32, one_at_a_time=loading.blocks(plain.model)):  # in fp32, it may not fit whole
            self.expected = self.each_alone(in_fp32)
        if not self.expected.isfinite().all():
            raise UserError(f"{processor.name} gives log-probs that are not numbers: its weights are damaged")
        self.allowed = FP32_GAP if plain.device.type == "cpu" else TF32_GAP
        if plain.dtype != torch.float32:
            with on_device(plain):
                self.allowed += BF16_MARGIN * self.gap(self.each_alone(plain))

    @torch.no_grad()
    def disagreement(self, policy: Policy) -> str | None:
        with on_device(policy):
            found = {"training": policy(self.prompts, [self.reply] * 2, TEMPERATURE), "sampling": self.fed(policy)}
        for path, logp in found.items():
            gap = self.gap(logp)
            if not gap <= self.allowed:
                return f"in {path}, its log-probs are off by {gap:.2g}, and rounding explains {self.allowed:.2g}"
        return None

    def each_alone(self, policy: Policy) -> Tensor:
        """[prompts, T], with no padding and no cache."""
        return torch.cat([policy([prompt], [self.reply], TEMPERATURE) for prompt in self.prompts])

    def fed(self, policy: Policy) -> Tensor:
        """The same, a token at a time."""
        lanes = policy.start(self.prompts, 1)
        columns = []
        for token in self.reply:
            columns.append(log_probs(lanes.logits, TEMPERATURE)[lanes.lane_of, token])
            lanes.feed(torch.full_like(lanes.lane_of, token))
        return torch.stack(columns, 1)

    def gap(self, logp: Tensor) -> float:
        return float((logp - self.expected).abs().mean())


def colour_ramps() -> Image.Image:
    """Wider than high and nowhere alike, so that swapped axes or misplaced tokens show."""
    down = Image.linear_gradient("L")
    return Image.merge("RGB", [down, down.rotate(90), Image.radial_gradient("L")]).resize((160, 96))


@contextlib.contextmanager
def on_device(policy: Policy, one_at_a_time: Sequence[nn.Module] = ()) -> Iterator[None]:
    """Inside, its parameters are on its device and in its precision: those of these blocks only while they run."""
    stored = {parameter: parameter.data for parameter in policy.parameters()}

    def fetch(parameters: Any) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter].to(policy.device).to(policy.dtype)

    def drop(parameters: Any) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter]

    move_buffers(policy, policy.device)
    with contextlib.ExitStack() as undo:
        undo.callback(drop, stored)
        fetch(stored.keys() - set(nn.ModuleList(one_at_a_time).parameters()))
        for block in one_at_a_time:
            undo.enter_context(block.register_forward_pre_hook(lambda block, *_: fetch(block.parameters())))
            undo.enter_context(block.register_forward_hook(lambda block, *_: drop(block.parameters())))
        yield
