"""Count the kernels that the GPU's code launches and the times that its host waits.

fast/test_graphs.py holds them to LIMITS, and `tools/bench.py --workload launches` prints them.
The real code runs on the tests' stand-in GPU, so the counts need no GPU. The model is a Qwen2.5-VL with the 3B's depth,
since the counts do not depend on its width. A launch is an ATen call that is not a view; a graph's replay is one.
"""

import os
import random
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

import random_models
import stand_in
import train
from cr3 import launch
from cr3.fast.packing import parts_of
from cr3.model.prompts import Processor, Prompt
from cr3.training import prepare
from cr3.training.batches import Sample
from cr3.training.learner import Learner
from cr3.training.settings import Settings
from forced_replies import forced_replies
from rollout import rollout
from tasks import Question

QUESTIONS = 16
GROUP = 8
TOKENS = 16  # a token's count is the mean over one stage, with its look at what has stopped and its move of the cache
LIMITS = {"token_eager": 1300, "token_lora": 1300, "token": 20, "tower": 2500, "update": 12000, "update_syncs": 20}


def count(layers: int = 36, blocks: int = 32, baseline: bool = True) -> dict[str, float]:
    """Every figure of LIMITS, and generate()'s for a token. It needs a process of its own."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # PyTorch takes only one kind of accelerator
    transformers.logging.disable_progress_bar()
    stand_in.install()
    with tempfile.TemporaryDirectory() as folder, launch.ranks() as device:
        model = save_thin_qwen(Path(folder), layers, blocks)

        processor = Processor(model)

        def learner(**flags: Any) -> Learner:
            return Learner(prepare.for_device(Settings(model, **flags), device), processor, device)

        default = learner(cuda_graphs=False)
        prompts = [processor.prompt(question(n, side=56)) for n in range(QUESTIONS)]
        counts = {
            "token_eager": token_launches(default, prompts),
            "token_lora": token_launches(learner(lora_rank=16, cuda_graphs=False), prompts),
            "token": token_launches(learner(), prompts),
            "tower": tower_launches(learner(freeze_vision=True)),
            "update": update_launches(learner(recompute="off"), prompts),
            "update_syncs": update_waits(default),
        }
        if baseline:
            counts["token_generate"] = generate_launches(model, device)
            counts["straggler_share"] = straggler_share(random_models.save_tiny(Path(folder) / "tiny", "qwen"))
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


def straggler_share(model: str) -> float:
    """A validation's decoding steps, as a share of those of batches that each wait for their longest reply."""
    lengths = random.Random(0).sample([1024 if n % 50 == 25 else 100 for n in range(1024)], 1024)
    settings = Settings(model)
    learner = Learner(settings, Processor(model), torch.device("cpu"))
    learner.policy.stops = set()
    steps: list[int] = []
    with forced_replies(lengths, steps):
        train.validate(learner, settings, [Question("", "", (f"{n:04}?",), "A") for n in range(1024)])
    size = settings.questions_a_validation_batch
    return sum(steps) / sum(max(lengths[start : start + size]) for start in range(0, len(lengths), size))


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
    pictures = parts_of(learner.policy.processor.prompt(images), learner.policy.model.config).pictures
    return launches(lambda: learner.features.of(pictures, learner.policy))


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
    return launches(lambda: learner.logp(batch).sum().backward())


def update_waits(learner: Learner) -> int:
    """In a whole update of one micro-batch, with its optimizer step and metrics. More pictures would add none."""
    prompts = [learner.policy.processor.prompt(question(number, side=504)) for number in range(2)]
    [batch] = learner.micro_batches(samples(prompts, [12, 40, 100]))
    with stand_in.measure() as used:
        train.grpo_update(learner, Settings(""), batch.samples, lr=1e-6)
    return used.waits.total()


def print_counts(counts: dict[str, float]) -> None:
    for name, value in counts.items():
        limit = f"  (at most {LIMITS[name]:,})" if name in LIMITS else ""
        print(f"{name:16}{round(value, 2 if value < 1 else None):>8,}{limit}")
