"""The one way that a command gets its policy: the fast one if it applies and agrees with the plain one, else that."""

import re

import torch

from cr3 import fsdp, sharding
from cr3.errors import UserError, first_line
from cr3.fast.check import Oracle
from cr3.fast.families import why_not
from cr3.fast.features import Features
from cr3.fast.gpu.graphs import Graphs
from cr3.fast.policy import FastPolicy
from cr3.model.image_sizes import enlargement
from cr3.model.loading import load_model
from cr3.model.prompts import Processor
from policy import Policy

MISREADINGS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
DEVICE_FAULT = re.compile(
    r"CUDA|CUBLAS|cuDNN|CUDNN|NCCL|out of memory|can't allocate memory"
)  # no fault of the model's


def load_policy(
    processor: Processor, device: torch.device, dtype: torch.dtype, plain: bool = False, trains: bool = True
) -> Policy:
    """Checked, with its parameters still on the CPU and in their files' precision. Every rank must call it."""

    def load(kind: type[Policy]) -> Policy:
        return kind(load_model(processor.name, merge=trains or dtype == torch.float32), processor, device, dtype)

    if line := enlargement(processor.stock, processor.config, processor.max_pixels):
        fsdp.say(line)
    policy = load(Policy)
    if reason := why_not(processor.config):
        refuse_if_unsound(policy)
        fsdp.say(f"Using the plain policy: {reason}")
        return policy
    oracle = Oracle(policy, with_gradient=trains and not plain)
    if plain:
        fsdp.say("Using the plain policy, as --plain asks")
        return policy

    fast = FastPolicy(policy.model, processor, device, dtype)
    try:
        problem = oracle.disagreement(fast)
    except MISREADINGS as error:
        problem = f"it fails with {described(error)}"
    problems = [each for each in fsdp.gather(problem, "the start-up check") if each]
    if problems:
        fsdp.say(f"Using the plain policy, since the fast one disagrees with it: {problems[0]}")
        return load(Policy)  # the fast one has changed its model
    fsdp.say("Using the fast policy, which agrees with the plain one")
    return fast


def refuse_if_unsound(policy: Policy) -> None:
    """A model that we have never seen may lack a cache, or be misled by padding."""
    try:
        problem = Oracle(policy).disagreement(policy)
    except UserError:
        raise
    except MISREADINGS as error:
        problem = f"its stock forward fails with {described(error)}"
    if problem:
        raise UserError(
            f"{policy.processor.name} cannot be used: with a cache or in a padded batch, {problem}. "
            "Use another model or, if you have edited policy.py, change forward() and Lanes alike"
        )


def described(error: Exception) -> str:
    """Raises it again if it is the device's."""
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or DEVICE_FAULT.search(str(error)):
        raise error
    return f"{type(error).__name__} ({first_line(error)})"


def load_for_inference(
    processor: Processor, device: torch.device, dtype: torch.dtype, cuda_graphs: bool = False
) -> Policy:
    """Frozen, and whole on each rank."""
    policy = load_policy(processor, device, dtype, trains=False).requires_grad_(False)
    sharding.cast(policy, device, dtype)
    if isinstance(policy, FastPolicy):
        policy.features = Features(frozen=True)
        policy.graphs = Graphs() if cuda_graphs else None
    return policy
