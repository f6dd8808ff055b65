"""The flags of evaluate.py. No torch here, so --help is quick."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cr3.evaluation.benchmarks import BENCHMARKS, kind
from cr3.outputs import user_path


def parse(argv: Sequence[str] | None, description: str | None = None) -> argparse.Namespace:
    parser = make_parser(description)
    args = parser.parse_args(argv)
    only_asks = args.model and args.benchmark and not args.score
    only_scores = args.score and not args.model and not args.benchmark
    if not (only_asks or only_scores):
        parser.error("give --model with --benchmark, or else --score")
    if args.score and (args.blind or args.likelihood):
        parser.error("--blind and --likelihood change how a model is asked: give --model, and not --score")
    names = [name for name, _ in args.benchmark + args.score]
    if len(set(names)) < len(names):
        parser.error("a name is given twice: label them, as in triplets-raw=A and triplets-filtered=B")
    has_replies_to_judge = only_asks and not args.likelihood and "questions" in map(kind, names)
    if (args.reward or args.batch_reward) and not has_replies_to_judge:
        parser.error("a reward judges the replies to --benchmark questions=FILE, without --likelihood")
    if args.instruction is not None and args.think is False:
        parser.error("--instruction is what --think adds: leave out --no-think")
    return args


def fill_defaults(
    args: argparse.Namespace, trained_to_think: bool | None, trained_instruction: str | None, trained_limit: int | None
) -> None:
    """Those that depend on the model."""
    if args.think is None:
        is_before_grpo = trained_to_think is None and bool(args.reward or args.batch_reward)
        args.think = bool(trained_to_think) or args.instruction is not None or is_before_grpo
    if args.think and args.instruction is None:
        args.instruction = trained_instruction
    if args.max_new_tokens is None and args.think == trained_to_think:
        args.max_new_tokens = trained_limit
    if args.max_new_tokens is None:
        args.max_new_tokens = 1024 if args.think else 128
    if not args.out:
        suffix = "-blind" * args.blind + "-likelihood" * args.likelihood
        args.out = Path(f"{default_folder(args.model, args.think)}{suffix}")


def default_folder(model: str, think: bool) -> Path:
    """For runs/demo/model with --think, it is runs/eval/demo-model-think."""
    last_two = Path(model).resolve().parts[-2:]
    if last_two[0] == "checkpoints":  # named after its run
        last_two = Path(model).resolve().parts[-3::2]
    name = "-".join(last_two)
    if think:
        name += "-think"
    return Path("runs/eval") / name


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ", ".join(BENCHMARKS)
    paths: dict[str, Any] = {"type": named_path, "action": "append", "default": [], "metavar": "NAME=PATH"}
    count: dict[str, Any] = {"type": positive, "metavar": "N"}
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    add = parser.add_argument
    add("--model", type=os.path.expanduser, help="hub name, folder, or RUN/checkpoints/step-N")
    add("--benchmark", **paths, help=f"one of {names}; NAME-LABEL keeps two of a kind apart")
    add("--score", **paths, help="score a predictions file, ours or VLMEvalKit's (TSV, CSV, .xlsx), with no model")
    add("--out", type=user_path, help="for predictions and results.json (default: under runs/eval; none for --score)")
    add("--think", **switch, help="ask for <think> and <answer> tags (default: if the model was trained with them)")
    add("--instruction", metavar="TEXT", help="--think, with this text after each prompt (default: as trained)")
    add("--bare-word", action="store_true", help="accept only the bare option, as the authors do (default: off)")
    add("--blind", action="store_true", help="a control: show each question another example's images (default: off)")
    add("--likelihood", action="store_true", help="take the likeliest option, and rank each pair (default: off)")
    add("--limit", **count, help="the first N questions, and the rest of their groups (default: all)")
    add("--batch-size", **count, default=32, help="questions at a time on a rank (default: 32)")
    add("--max-new-tokens", **count, help="the longest reply (default: as trained; else 1024 with --think, or 128)")
    add("--max-pixels", **count, help="an image (default: as trained, else 262144; general benchmarks: the source's)")
    add("--cuda-graphs", **switch, default=True, help="on a GPU, decode by replaying CUDA graphs (default: on)")
    reward = parser.add_mutually_exclusive_group().add_argument
    reward("--reward", metavar="FILE:FUNCTION", help="judge `questions` as train.py's does (default: by their answers)")
    reward("--batch-reward", metavar="FILE:FUNCTION", help="the same, called once on a rank's replies (default: none)")
    precision = parser.add_mutually_exclusive_group().add_argument
    precision("--fp32", action="store_true", help="not bf16, on a GPU (default: off)")
    precision("--bf16", action="store_true", help="bf16 on a CPU too: faster if it has it (default: off)")
    return parser


def named_path(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    name = name.lower()
    if kind(name) not in BENCHMARKS or not path or "/" in name:
        names = ", ".join(BENCHMARKS)
        raise argparse.ArgumentTypeError(f"give NAME=PATH, with a name from {names}")
    return name, Path(path).expanduser()


def positive(text: str) -> int:
    number = int(text)
    if number < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number
