"""At start-up, hold the fast path to the stock transformers forward, on one small question with an image.

We run a model's layers through our own attention and cache, so a model that we misread would train wrongly in silence.
The policy is checked as it will run: on its device, in its precision, sharded or not. Its oracle is a second, untouched
copy of the model. Nothing here draws from a global random state or leaves a trace in the policy.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from internals import loading
from internals.collectives import every_rank
from internals.prompts import Processor, Prompt
from policy import Policy
from rollout import Completion, rollout

QUESTION = "Describe the image."
IMAGE_TOKENS = 16  # at most
REPLY_TOKENS = 6  # all but the first come from the cache
TEMPERATURE = 2.0  # a likely token's log-prob is near 0 whatever is wrong, so draw unlikely ones

# The mean gap between our log-probs and the stock forward's in fp32 may be FP32_GAP, plus in bf16 a multiple of what
# bf16 does to the stock forward itself. That differs from model to model, so it is measured (docs/models.md).
FP32_GAP = 1e-3
TF32_GAP = 1e-2  # a GPU runs fp32 convolutions with 10 bits
BF16_MARGIN = 5
SKIP = "CR3_SKIP_STOCK_CHECK"  # an environment variable

Sampler = Callable[[], AbstractContextManager[Policy]]


@every_rank
@torch.no_grad()
def check_against_stock(policy: Policy, sampler: Sampler | None = None) -> None:
    """Raise OSError unless training's and sampling's log-probs are the stock model's. Call it before any update."""
    if os.environ.get(SKIP) == "1":
        return
    processor = policy.processor.shrunk(IMAGE_TOKENS)
    image = colour_ramps()
    prompt = processor.prompt([image, QUESTION])
    with leaving_no_trace(policy):
        with sampler() if sampler else contextlib.nullcontext(policy) as lent:  # every rank
            dtype = lent.model.get_input_embeddings().weight.dtype
            reply, sampled = sample_reply(lent, prompt)
        trained = policy([prompt], [reply])[0].cpu()  # every rank
        stock = loading.load_model(processor.name)  # every rank
        inputs = stock_inputs(processor, image, prompt, reply)
        expected, allowed = expectation(stock, inputs, reply, policy.device, dtype)

    for path, logp in {"training": trained, "sampling": sampled}.items():
        gap = float((logp - expected[: len(logp)]).abs().mean())
        if len(logp) and not gap <= allowed:
            raise OSError(
                f"{processor.name} has an architecture that is not supported: in {path}, log-probs are {gap:.2g} from "
                f"the stock forward's, and rounding explains {allowed:.2g}. docs/models.md lists the supported ones. "
                f"If you have changed the policy on purpose, set {SKIP}=1"
            )


def colour_ramps() -> Image.Image:
    """Wider than high and nowhere alike, so that swapped axes or misplaced tokens show."""
    down = Image.linear_gradient("L")
    return Image.merge("RGB", [down, down.rotate(90), Image.radial_gradient("L")]).resize((160, 96))


@contextlib.contextmanager
def leaving_no_trace(policy: Policy) -> Iterator[None]:
    temperature = policy.temperature
    policy.temperature = TEMPERATURE
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        policy.temperature = temperature
        policy.features.clear()


def sample_reply(policy: Policy, prompt: Prompt) -> tuple[list[int], Tensor]:
    """A few tokens and their log-probs. They end before any placeholder: the stock forward would want its image."""
    try:
        [group] = rollout(policy, [prompt], REPLY_TOKENS, group_size=4, seeds=[0])
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        reason = f"{type(error).__name__}: {loading.first_line(error)}"
        name = policy.processor.name
        raise OSError(f"{name} has an architecture that is not supported: sampling from it fails ({reason})") from error

    config = policy.model.config
    placeholders = {config.image_token_id, getattr(config, "video_token_id", None)}

    def words_of(completion: Completion) -> list[int]:
        return list(itertools.takewhile(lambda token: token not in placeholders, completion.tokens))

    longest = max(group, key=lambda completion: len(words_of(completion)))
    words = words_of(longest)
    return words or [policy.processor.tokenizer.eos_token_id], torch.tensor(longest.logp[: len(words)])


def stock_inputs(processor: Processor, image: Image.Image, prompt: Prompt, reply: list[int]) -> dict[str, Tensor]:
    """The prompt and the reply, with the image as the model's own processor gives it."""
    inputs = dict(processor.stock(text=[processor.stock.image_token], images=[[image]], return_tensors="pt"))
    ids = torch.tensor([prompt.ids.tolist() + reply])
    for name in inputs:
        if name.endswith("token_type_ids"):
            inputs[name] = (ids == processor.config.image_token_id).long()
    return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def expectation(
    stock: Any, inputs: dict[str, Tensor], reply: list[int], device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, float]:
    """The reply's log-probs [T] in fp32, and how far from them a right pass in `dtype` may lie on average."""
    rounded = None
    if dtype != torch.float32:
        rounded = stock_log_probs(stock, inputs, len(reply), device, dtype)
    stock.set_attn_implementation({"text_config": "eager"})  # the definition: a fused kernel may leave a term out
    exact = stock_log_probs(stock, inputs, len(reply), device, torch.float32)
    if not exact.isfinite().all():
        raise OSError(f"{stock.name_or_path} gives log-probs that are not numbers: its weights are damaged")
    allowed = FP32_GAP if device.type == "cpu" else TF32_GAP
    if rounded is not None:
        allowed += BF16_MARGIN * float((rounded - exact).abs().mean())
    return exact[range(len(reply)), reply], allowed


def stock_log_probs(
    stock: Any, inputs: dict[str, Tensor], count: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """[T, vocabulary], at each of the last `count` tokens."""
    placed = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    with streamed(stock, device, dtype):
        logits = stock(**placed, use_cache=False).logits[0, -count - 1 : -1]
    return (logits.float() / TEMPERATURE).log_softmax(-1).cpu()


@contextlib.contextmanager
def streamed(model: Any, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Inside, the model runs on the device, though each of its large parts is there only while it is called."""
    stored = {parameter: parameter.data for parameter in model.parameters()}

    def fetch(part: nn.Module, *_: Any) -> None:
        for parameter in part.parameters():
            parameter.data = stored[parameter].to(device).to(dtype)

    def drop(part: nn.Module, *_: Any) -> None:
        for parameter in part.parameters():
            parameter.data = stored[parameter]

    large = nn.ModuleList([*loading.blocks(model), model.get_input_embeddings(), model.lm_head])
    for parameter in stored.keys() - set(large.parameters()):
        parameter.data = stored[parameter].to(device).to(dtype)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    with contextlib.ExitStack() as hooks:
        for part in large:
            hooks.enter_context(part.register_forward_pre_hook(fetch))
            hooks.enter_context(part.register_forward_hook(drop))
        yield
    drop(model)
