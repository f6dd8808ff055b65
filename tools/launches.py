"""Count the kernels that the GPU's code launches and the times that its host waits: bench.py --workload launches.

The real code runs on the tests' stand-in GPU, so the counts need no GPU. The model is a Qwen2.5-VL with the 3B's depth,
since the counts do not depend on its width. A launch is an ATen call that is not a view; a graph's replay is one.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
import stand_in

import fsdp
import prepare
import random_models
import train
from learner import Learner, Sample
from policy import Processor, Prompt
from rollout import rollout
from settings import Settings

QUESTIONS = 16
GROUP = 8
TOKENS = 16  # a token's count is the mean over one stage, with its look at what has stopped and its move of the cache
LIMITS = {"token_eager": 1300, "token_lora": 1300, "token": 20, "tower": 2500, "update": 12000, "update_syncs": 20}


def count(layers: int = 36, blocks: int = 32, baseline: bool = True) -> dict[str, float]:
    """Every figure of LIMITS, and generate()'s for a token. It needs a process of its own."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # PyTorch takes only one kind of accelerator
    transformers.logging.disable_progress_bar()
    stand_in.install()
    with tempfile.TemporaryDirectory() as folder, fsdp.ranks() as device:
        model = save_thin_qwen(Path(folder), layers, blocks)

        processor = Processor(model)

        def learner(**flags: Any) -> Learner:
            return Learner(prepare.for_device(Settings(model, **flags), device), processor, device)

        default = learner()
        prompts = [processor.prompt(question(n, side=56)) for n in range(QUESTIONS)]
        counts = {
            "token_eager": token_launches(default, prompts),
            "token_lora": token_launches(learner(lora_rank=16), prompts),
            "token": token_launches(learner(cuda_graphs=True), prompts),
            "tower": tower_launches(learner(freeze_vision=True)),
            "update": update_launches(learner(recompute="off"), prompts),
            "update_syncs": update_waits(default),
        }
        if baseline:
            counts["token_generate"] = generate_launches(model, device)
        return counts


def save_thin_qwen(folder: Path, layers: int, blocks: int) -> str:
    text = random_models.decoder(64, 64, layers, 4, 2, vocab_size=608)
    tower = {"depth": blocks, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = random_models.make_config("qwen", text, tower, tied=True)
    return random_models.save_random(folder, "qwen", config, dtype=torch.bfloat16)


def question(number: int, side: int) -> list[str | Image.Image]:
    """Each has its own picture, and they differ in length."""
    return [Image.new("RGB", (side, side), (number, 0, 0)), "Which caption?" + " Yes" * number]


def launches(function: Callable[[], object]) -> int:
    with stand_in.measure() as used:
        function()
    return used.launches.total()


def per_token(sample: Callable[[int], object], tokens: int) -> float:
    """What further tokens add to a call of sample(tokens), so that the prompts' pass cancels."""
    extra = launches(lambda: sample(1 + tokens)) - launches(lambda: sample(1))
    return extra / tokens


def token_launches(learner: Learner, prompts: Sequence[Prompt]) -> float:
    with learner.sampler() as policy:
        policy.stops = set()

        def sample(tokens: int) -> object:
            return rollout(policy, prompts, tokens, GROUP, seeds=range(len(prompts)))

        sample(3)  # records and checks the graph, and fills a frozen tower's cache
        return per_token(sample, TOKENS)


def generate_launches(folder: str, device: torch.device) -> float:
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder).to(device)
    processor = Processor(folder).stock
    texts = []
    images = []
    for number in range(QUESTIONS):
        image, text = question(number, side=56)
        content = [{"type": "image"}, {"type": "text", "text": text}]
        texts.append(processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True))
        images.append(image)
    inputs = processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt").to(device)

    def sample(tokens: int) -> object:
        return model.generate(**inputs, max_new_tokens=tokens, do_sample=True, top_k=0, num_return_sequences=GROUP)

    return per_token(sample, 2)


def tower_launches(learner: Learner) -> int:
    """For 21 pictures of 504 px, which fill a micro-batch."""
    images = [Image.new("RGB", (504, 504), (number, 0, 0)) for number in range(21)]
    pictures = [learner.policy.processor.picture(image) for image in images]
    return launches(lambda: learner.policy.features_of(pictures))


def samples(prompts: Sequence[Prompt], lengths: Sequence[int]) -> list[Sample]:
    """For each prompt, a completion of each length. They all differ."""
    found = []
    for prompt in prompts:
        for number, length in enumerate(lengths):
            found.append(Sample(prompt, [100 + number] * length, 1.0, (-1.0) ** number, [0.0] * length))
    return found


def update_launches(learner: Learner, prompts: Sequence[Prompt]) -> int:
    """One forward and backward pass."""
    [batch] = learner.micro_batches(samples(prompts, [12] * GROUP))
    return launches(lambda: learner.backward(learner.logp(batch).sum()))


def update_waits(learner: Learner) -> int:
    """In a whole update of one micro-batch, with its optimizer step and metrics. More pictures would add none."""
    prompts = [learner.policy.processor.prompt(question(number, side=504)) for number in range(2)]
    [batch] = learner.micro_batches(samples(prompts, [12, 40, 100]))
    with stand_in.measure() as used:
        train.grpo_update(learner, learner.settings, batch, lr=1e-6)
    return used.waits.total()


def print_counts(counts: dict[str, float]) -> None:
    for name, value in counts.items():
        limit = f"  (at most {LIMITS[name]:,})" if name in LIMITS else ""
        print(f"{name:16}{value:>8,.0f}{limit}")
