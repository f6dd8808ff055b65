"""What the lesson starts from: drawings, questions about them, and a tiny model that knows nothing."""

import itertools
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

import scenes

SIZE = 140  # pixels a side, which are 25 image tokens
DRAWINGS = {"questions.jsonl": 128, "held-out.jsonl": 32}
COLOURS = ("red", "blue")
BACKGROUNDS = {"dark": 70, "light": 185}
KINDS = list(itertools.product(COLOURS, BACKGROUNDS))
PROMPTS = {
    "shape": "What colour is the shape: red or blue?",
    "background": "Say if its background looks dark, or light.",
}
COUNT = "How many of red, dark hold: 0, 1 or 2?"
INSTRUCTION = "Think first."  # short, since each word draws some of a random model's attention from the image

Rows = list[dict[str, Any]]


def naming(colour: str, background: str) -> Rows:
    """Two tasks of two answers each, so guessing scores 50%. The words of a question say nothing of its answer."""
    return [
        {"task": "shape", "prompt": PROMPTS["shape"], "answer": colour, "choices": sorted(COLOURS)},
        {"task": "background", "prompt": PROMPTS["background"], "answer": background, "choices": sorted(BACKGROUNDS)},
    ]


def counting(colour: str, background: str) -> Rows:
    """The best guess, 1, scores 50%. `facts` is not shown to the model, and earns it nothing."""
    row = {"task": "count", "prompt": COUNT, "answer": count(colour, background), "choices": ["0", "1", "2"]}
    return [{**row, "facts": [colour, background]}]


def traces(*_: str) -> Rows:
    """Every drawing gets all four thoughts, each with the answer that it implies. They teach adding, not looking."""
    replies = [f"<think>{' '.join(kind)}</think><answer>{count(*kind)}</answer>" for kind in KINDS]
    return [{"task": "count", "prompt": COUNT, "answer": reply} for reply in replies]


def count(colour: str, background: str) -> str:
    return str((colour == "red") + (background == "dark"))


def write_questions(folder: Path, ask: Callable[[str, str], Rows]) -> None:
    rng = random.Random(0)
    kinds = itertools.cycle(KINDS)
    numbers = itertools.count()
    for name, drawings in DRAWINGS.items():
        lines = []
        for number in itertools.islice(numbers, drawings):
            kind = next(kinds)
            draw(*kind, rng).save(folder / f"{number}.png")
            lines += [json.dumps({"images": [f"{number}.png"], **row}) + "\n" for row in ask(*kind)]
        (folder / name).write_text("".join(lines))


def draw(colour: str, background: str, rng: random.Random) -> Image.Image:
    """Any shape, at any size and place, so that no held-out drawing has been seen."""
    shade = BACKGROUNDS[background] + rng.randint(-15, 15)
    image = Image.new("RGB", (SIZE, SIZE), (shade, shade, shade))
    radius = SIZE * rng.uniform(0.42, 0.5)
    x = SIZE * rng.uniform(0.45, 0.55)
    y = SIZE * rng.uniform(0.45, 0.55)
    corners = scenes.outline(rng.choice(scenes.SHAPES))
    points = [(x + radius * dx, y + radius * dy) for dx, dy in corners]
    ImageDraw.Draw(image).polygon(points, fill=scenes.COLOURS[colour])
    return image


def write_model(folder: Path) -> None:
    """Two layers of random parameters, set so that the model sees the image and has no opinion on it."""
    import torch
    import transformers

    import random_models

    words = [*PROMPTS.values(), COUNT, INSTRUCTION, *COLOURS, *BACKGROUNDS]
    processor = random_models.make_processor("qwen", 0, words)  # a token a word, and a token a tag
    processor.tokenizer.add_tokens(["<think>", "</think>", "<answer>", "</answer>"])
    processor.save_pretrained(folder)

    text = random_models.decoder(width=128, mlp=256, layers=2, heads=4, kv_heads=2, vocab_size=608)
    tower = {"hidden_size": 32, "intermediate_size": 64, "depth": 1, "num_heads": 2}
    config = random_models.make_config("qwen", text, tower, tied=False)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    random_models.spread_parameters(model, 0.12)
    for layer in model.get_decoder().layers:  # attention starts out even, and so takes in the whole image
        layer.self_attn.q_proj.weight *= 0.1
        layer.self_attn.k_proj.weight *= 0.1
    for pair in (COLOURS, BACKGROUNDS):  # two answers start out equally likely, or it could be right by luck
        one, other = processor.tokenizer.convert_tokens_to_ids(list(pair))
        model.lm_head.weight[other] = model.lm_head.weight[one]
    model.save_pretrained(folder)
