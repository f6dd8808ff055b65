"""GRPO in under a minute, offline: a tiny random Qwen2.5-VL learns to name the colours in a drawing.

    python tools/lesson.py --seed 0 --out runs/lesson
    python tools/lesson.py --out runs/lesson-no-kl --beta 0       # any other flag goes to train.py
    python tools/lesson.py --out runs/thought --thought           # the second part, in which the thought matters

This is train.py itself. Nothing before GRPO sees a label, so the gain is GRPO's. docs/grpo.md has exercises.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import lesson_files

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
    return [*given, f"--instruction={lesson_files.INSTRUCTION}"]


def give_lesson(out: Path, with_thought: bool, flags: Sequence[str]) -> None:
    model = written(out / "lesson/untrained", lesson_files.write_model)
    ask, recipe = lesson_files.naming, RECIPE.split()
    if with_thought:  # first a cold start, which is the same for every seed
        traces = written(out / "lesson/traces", lesson_files.write_questions, lesson_files.traces)
        train_and_show([*paths(model, traces, out / "lesson/cold-start"), *COLD_START.split()])
        model = out / "lesson/cold-start/model"
        reward = f"--reward={Path(__file__).with_name('lesson_rewards.py')}:answer_alone"
        ask, recipe = lesson_files.counting, [*THOUGHT.split(), reward]
    drawings = written(out / "lesson/drawings", lesson_files.write_questions, ask)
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

    import transformers

    import report

    transformers.logging.disable_progress_bar()
    with outputs.claim(args.out / "lesson", "lesson"):
        give_lesson(args.out, args.thought, ["--seed", str(args.seed), *train_flags])
    report.main([str(args.out)])


if __name__ == "__main__":
    main()
