"""One pass of a trained vision tower, for both a rollout and the update that follows it.

The policy is handed the tower's outputs cut off from their graphs. Their gradient is carried on through the tower at
once, or, inside deferred(), summed over the micro-batches and carried on by finish().
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from internals import kernels
from internals.loading import recompute_blocks
from internals.prompts import Picture, Prompt, distinct, pictures_of
from policy import Policy

ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default  # slow to redo, and small to keep


def shrink_graphs(policy: Policy) -> None:
    """A whole batch's graphs are held at once, so have them keep only each block's input, and a CPU's attention."""
    tower = policy.model.get_encoder("image")
    if kernels.for_gpu(policy.device):
        recompute_blocks(tower)
    else:
        recompute_blocks(tower, context_fn=partial(create_selective_checkpoint_contexts, [ATTENTION]))


class SharedTower:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.outputs: dict[bytes, Tensor] = {}  # by digest, with their graphs
        self.deferring = False

    def encode(self, prompts: Sequence[Prompt]) -> None:
        self.finish()
        for picture in distinct(pictures_of(prompts)):
            [output] = self.policy.tower([picture])
            features = output.detach().requires_grad_()
            features.register_post_accumulate_grad_hook(partial(self.on_gradient, picture))
            self.outputs[picture.digest] = output
            self.policy.features[picture.digest] = features

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self.deferring = True
        try:
            yield
        finally:
            self.deferring = False

    def on_gradient(self, picture: Picture, features: Tensor) -> None:
        if self.policy.features.get(picture.digest) is not features:  # its graph is spent, so make another
            with torch.enable_grad():
                [output] = self.policy.tower([picture])
            carry_on(features, output)
        elif not self.deferring:
            self.release(picture.digest)

    def finish(self) -> None:
        """Call this before the tower's parameters change: no features may outlive those that made them."""
        for digest in reversed(list(self.outputs)):
            self.release(digest)

    def release(self, digest: bytes) -> None:
        carry_on(self.policy.features.pop(digest), self.outputs.pop(digest))


def carry_on(features: Tensor, output: Tensor) -> None:
    if features.grad is not None:
        output.backward(features.grad)
        features.grad = None
