"""GRPO in under a minute, offline: a tiny random Qwen2.5-VL learns to name the colours in a drawing.

    python tools/lesson.py                                        # into runs/lesson; add --overwrite to run it again
    python tools/lesson.py --out runs/lesson-no-kl --beta 0       # any other flag goes to train.py
    python tools/lesson.py --out runs/thought --thought           # the second part, in which the thought matters

This is train.py itself. Nothing before GRPO sees a label, so the gain is GRPO's. docs/grpo.md has exercises.
"""

import argparse
import itertools
import json
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from PIL import Image, ImageDraw

import scenes
from cr3 import outputs
from cr3.errors import reported
from cr3.outputs import user_path
from cr3.training import settings

if TYPE_CHECKING:  # --help does not wait for torch
    from rollout import Group

SHARED = "--freeze-vision --batch-size 16 --group-size 8 --max-new-tokens 14 --eval-every 10 --token-budget 4096"
RECIPE = f"{SHARED} --format-warmup 20 --warmup-lr 5e-3 --steps 50 --lr 1.5e-3 --beta 0.2"
COLD_START = f"{SHARED} --method sft --steps 80 --lr 2e-3 --val-size 0 --overwrite"
THOUGHT = f"{SHARED} --steps 50 --lr 1e-3 --beta 0.3"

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


# What it starts from: drawings, questions about them, and a tiny model that knows nothing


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
        (folder / name).write_text("".join(lines), encoding="utf-8")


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

    transformers.logging.disable_progress_bar()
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


# Training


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


def written(folder: Path, write: Callable[..., None], *arguments: Any) -> Path:
    with outputs.publishing(folder) as partial:
        write(partial, *arguments)
    return folder


def paths(model: Path, data: Path, out: Path) -> list[str]:
    given = [f"--model={model}", f"--data={data / 'questions.jsonl'}", f"--out={out}"]
    return [*given, f"--instruction={INSTRUCTION}"]


def give_lesson(out: Path, with_thought: bool, flags: Sequence[str]) -> None:
    model = written(out / "lesson/untrained", write_model)
    ask, recipe = naming, RECIPE.split()
    if with_thought:  # first a cold start, which is the same for every seed
        replies = written(out / "lesson/traces", write_questions, traces)
        train_and_show([*paths(model, replies, out / "lesson/cold-start"), *COLD_START.split()])
        model = out / "lesson/cold-start/model"
        reward = f"--reward={Path(__file__).with_name('lesson_rewards.py')}:answer_alone"
        ask, recipe = counting, [*THOUGHT.split(), reward]
    drawings = written(out / "lesson/drawings", write_questions, ask)
    train_and_show([*paths(model, drawings, out), f"--val-data={drawings / 'held-out.jsonl'}", *recipe, *flags])


@reported()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--seed", type=int, default=0, help="for the order of the questions, and sampling (default: 0)")
    parser.add_argument("--out", type=user_path, default="runs/lesson", help="the run folder (default: runs/lesson)")
    parser.add_argument("--thought", action="store_true", help="the second part: count, by way of a thought")
    args, train_flags = parser.parse_known_args(argv)

    import report

    with outputs.claim(args.out / "lesson", "lesson"):
        give_lesson(args.out, args.thought, ["--seed", str(args.seed), *train_flags])
    report.main([str(args.out)])


if __name__ == "__main__":
    main()
