"""GRPO in under a minute, offline: a tiny random Qwen2.5-VL learns to name the colours in a drawing.

    python tools/lesson.py --seed 0 --out runs/lesson
    python tools/lesson.py --out runs/lesson-no-kl --beta 0       # any other flag goes to train.py

This is train.py itself. A short warm-up teaches the tags and no answer, so the gain in accuracy is GRPO's.
docs/grpo.md has exercises.
"""

import argparse
import itertools
import json
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageDraw

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import scenes
from cr3 import folders, publishing
from cr3.errors import reported
from cr3.folders import user_path
from cr3.training import settings

if TYPE_CHECKING:  # --help does not wait for torch
    from rollout import Group

SIZE = 140  # pixels a side, which are 25 image tokens
DRAWINGS = {"questions.jsonl": 128, "held-out.jsonl": 32}
COLOURS = ("red", "blue")
BACKGROUNDS = {"dark": 70, "light": 185}
PROMPTS = {
    "shape": "What colour is the shape: red or blue?",
    "background": "Say if its background looks dark, or light.",
}
INSTRUCTION = "Think first."  # short, since each word draws some of a random model's attention from the image
RECIPE = (
    "--freeze-vision --format-warmup 20 --warmup-lr 5e-3 --steps 50 --lr 1.5e-3 --beta 0.2"
    " --batch-size 16 --group-size 8 --max-new-tokens 14 --eval-every 10 --token-budget 4096"
)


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


def write_questions(folder: Path) -> None:
    """Two tasks of two answers each, so guessing scores 50%. The words of a question say nothing of its answer."""
    rng = random.Random(0)
    kinds = itertools.cycle(itertools.product(COLOURS, BACKGROUNDS))
    numbers = itertools.count()
    for name, count in DRAWINGS.items():
        lines = []
        for number in itertools.islice(numbers, count):
            colour, background = next(kinds)
            draw(colour, background, rng).save(folder / f"{number}.png")
            for task, answer in (("shape", colour), ("background", background)):
                row = {"images": [f"{number}.png"], "prompt": PROMPTS[task], "answer": answer, "task": task}
                row["choices"] = sorted(COLOURS if task == "shape" else BACKGROUNDS)  # for the warm-up
                lines.append(json.dumps(row) + "\n")
        (folder / name).write_text("".join(lines))


def write_model(folder: Path) -> None:
    """Two layers of random parameters, set so that the model sees the image and has no opinion on it."""
    import torch
    import transformers

    import random_models

    words = [*PROMPTS.values(), INSTRUCTION, *COLOURS, *BACKGROUNDS]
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


def describe(step: int, group: "Group") -> str:
    question = group.question
    lines = [
        f"\nStep {step}: {question.text} The right answer is {question.answer}.",
        "  reward  advantage  completion",
    ]
    for completion, score, advantage in zip(group.completions, group.scores, group.advantages, strict=True):
        lines.append(f"  {score['reward']:6.1f}  {advantage:+9.2f}  {completion.text!a}")
    return "\n".join(lines) + "\n"


def train_and_show(flags: Sequence[str]) -> None:
    """train.py, with one group printed after each validation."""
    from tqdm import tqdm

    import train

    given = settings.parse(flags)

    def show(metrics: dict[str, Any], groups: list["Group"]) -> None:
        if groups and (metrics["step"] - 1 - given.format_warmup) % given.eval_every == 0:
            tqdm.write(describe(metrics["step"], min(groups, key=lambda group: group.tied)))

    train.main(flags, on_step=show)


def give_lesson(out: Path, flags: Sequence[str]) -> None:
    model = out / "lesson/untrained"
    drawings = out / "lesson/drawings"
    with publishing.writing(model) as partial:
        write_model(partial)
    with publishing.writing(drawings) as partial:
        write_questions(partial)
    paths = ["--model", str(model), "--out", str(out)]
    paths += ["--data", str(drawings / "questions.jsonl"), "--val-data", str(drawings / "held-out.jsonl")]
    train_and_show([*paths, "--instruction", INSTRUCTION, *RECIPE.split(), *flags])


@reported()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--seed", type=int, default=0, help="for the order of the questions, and sampling (default: 0)")
    parser.add_argument("--out", type=user_path, default="runs/lesson", help="the run folder (default: runs/lesson)")
    args, train_flags = parser.parse_known_args(argv)

    import transformers

    import report

    transformers.logging.disable_progress_bar()
    with folders.claim(args.out / "lesson", "lesson"):
        give_lesson(args.out, ["--seed", str(args.seed), *train_flags])
    report.main([str(args.out)])


if __name__ == "__main__":
    main()
