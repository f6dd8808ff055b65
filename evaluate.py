"""Ask a model a benchmark's questions, greedily, and print the scores; or score saved predictions.

    python evaluate.py --model runs/demo/model --think --benchmark mmvp=data/MMVP
    torchrun --nproc-per-node 8 evaluate.py --model M --benchmark winoground=DIR --benchmark mme=MME.tsv
    python evaluate.py --score mme=predictions.tsv
    python evaluate.py --model M --benchmark sugarcrepe=DIR --blind          # a control: the wrong images

Replies are saved as they come: run the same command again to continue. docs/evaluation.md has the protocols.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Any

import benchmarks
import scoring
from internals import controls, evaluation_folder
from internals.benchmark_files import parse_shallow
from internals.evaluation_folder import claim_folder, key, sample_digest, saved_replies, write_json  # noqa: F401
from scoring import Item
from tasks import Question, with_instruction

# Whatever needs torch is imported where it is used, so that --help, --score and a missing file need not wait for it.
if TYPE_CHECKING:
    from policy import Policy, Processor, Prompt

Results = dict[str, dict[str, float]]  # benchmark -> metric -> value
PROTOCOL = ("bare_word", "blind", "likelihood")  # the flags that a result notes, since they change what it means


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    results: Results = {}
    try:
        for name, path in args.score:
            items, replies = benchmarks.read_predictions(kind(name), path, args.limit)
            with evaluation_folder.lock_out(args.out):
                evaluation_folder.claim_result(args.out, name, path, len(items), args.limit, asks=False)
                report(args, results, name, items, replies)
        if args.model:
            ask_model(args, results)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped: run the same command to continue")


def ask_model(args: argparse.Namespace, results: Results) -> None:
    """Ask each benchmark's questions, save the predictions, and report their scores."""
    loaded = {}
    for name, path in args.benchmark:
        loaded[name] = benchmarks.load(kind(name), path, args.limit)
        if args.blind:
            loaded[name] = controls.blinded(name, loaded[name])
        if args.likelihood:
            loaded[name] = controls.with_options(name, loaded[name])

    import transformers

    import fsdp
    from internals.evaluation_batches import collect_replies
    from internals.stock_check import check_against_stock
    from policy import Processor, load_policy

    transformers.logging.disable_progress_bar()
    with fsdp.ranks() as device, evaluation_folder.lock_out(args.out, active=fsdp.rank() == 0):
        for name, path in args.benchmark if fsdp.rank() == 0 else []:
            evaluation_folder.claim_result(args.out, name, path, len(loaded[name]), args.limit, asks=True)
        processor = Processor(args.model, args.max_pixels)
        if args.think and args.instruction is None:
            args.instruction = processor.instruction
        fsdp.on_first_rank(lambda: claim_folder(args, processor.max_pixels, fsdp.world_size()))
        bf16 = fsdp.infers_in_bf16(device, args.fp32, getattr(args, "bf16", False))
        policy = load_policy(args.model, processor, freeze_vision=True, merge=not bf16)
        policy = fsdp.for_inference(policy, device, args.fp32, bf16)
        check_against_stock(policy)  # every rank
        ask = partial(greedy_replies, policy, think=args.think, max_new_tokens=args.max_new_tokens)
        if args.likelihood:
            ask = partial(weighed_options, policy, think=args.think)

        for name, items in loaded.items():
            items = [replace(item, question=with_instruction(item.question, args.instruction)) for item in items]
            replies = collect_replies(ask, items, args.batch_size, args.out, title=name)
            log_probs = []
            if args.likelihood:
                log_probs = list(map(json.loads, replies))
                replies = list(map(controls.likeliest, log_probs))
            if fsdp.rank() == 0:
                with evaluation_folder.predictions_file(args.out, name) as file:
                    benchmarks.write_predictions(file, items, replies, args.bare_word, log_probs)
                report(args, results, name, items, replies, log_probs)


def greedy_replies(policy: "Policy", questions: Sequence[Question], think: bool, max_new_tokens: int) -> list[str]:
    from rollout import rollout

    prompts = []
    for question in questions:
        prompts.append(make_prompt(policy.processor, question, think, max_new_tokens))
    groups = rollout(policy, prompts, max_new_tokens)  # one completion each; greedy, since there are no seeds
    return [policy.text(completion.tokens) for [completion] in groups]


def weighed_options(policy: "Policy", questions: Sequence[Question], think: bool) -> list[str]:
    """For each question, the log-prob that its reply opens with each option, as JSON: saved replies are text."""
    import torch

    from train import THOUGHT

    weighed = []
    for question in questions:
        texts = [f"{THOUGHT}<answer>{option}</answer>" if think else option for option in question.choices]
        replies = [policy.processor.reply(text) for text in texts]
        if not any(one != other and one.startswith(other) for one in texts for other in texts):  # as 10 does with 1
            replies = [tokens[:-1] for tokens in replies]  # no stop token, so "A. a dog" counts for A
        prompt = make_prompt(policy.processor, question, think, max(map(len, replies)))
        with torch.inference_mode():
            totals = policy([prompt] * len(replies), replies).sum(1)
        weighed.append(json.dumps(dict(zip(question.choices, totals.tolist(), strict=True))))
    return weighed


def make_prompt(processor: "Processor", question: Question, think: bool, max_new_tokens: int) -> "Prompt":
    """The question's prompt, or a ValueError that names its row."""
    try:
        prompt = processor.prompt(question.content(think))
    except (OSError, ValueError) as error:
        raise ValueError(f"{question.source}: an image cannot be used ({error}). Mend it and rerun") from error
    if len(prompt) + max_new_tokens > processor.context:
        raise ValueError(f"{question.source}: {len(prompt)} tokens leave no room to reply: lower --max-pixels")
    return prompt


def report(
    args: argparse.Namespace,
    results: Results,
    name: str,
    items: Sequence[Item],
    replies: Sequence[str],
    log_probs: Sequence[controls.LogProbs] = (),
) -> None:
    """Print a benchmark's scores, and add them to the results and their file."""
    scores = scoring.score(kind(name), items, replies, args.bare_word)
    if log_probs:
        scores |= controls.ranking(kind(name), items, log_probs)
    print_scores(name, scores)
    if args.limit:
        scores["limit"] = args.limit
    for flag in PROTOCOL:
        if getattr(args, flag, False):
            scores[flag] = 1

    file = args.out / "results.json" if args.out else None
    if file and file.exists():  # an earlier evaluation's
        results |= read_results(file)
    results[name] = scores

    results.pop("table3", None)
    average = table_3_average(results)
    if average is not None:
        results["table3"] = {"score": average}
        if name in dict(scoring.TABLE_3):
            print(f"\nTable 3 average: {average:.2f}")
    if file:
        evaluation_folder.save_results(args.out, results)


def read_results(file: Path) -> Results:
    saved = parse_shallow(file.read_bytes(), file)
    if not isinstance(saved, dict) or not all(isinstance(scores, dict) for scores in saved.values()):
        raise ValueError(f"{file} does not hold an evaluation's results: move it, or choose another --out")
    return saved


def print_scores(name: str, scores: dict[str, float]) -> None:
    interval = f"{scores['score_low']:.2f} to {scores['score_high']:.2f}"
    print(f"\n{name}: {scores['score']:.2f} (95% interval {interval})")
    for metric, value in scores.items():
        if metric == "questions":
            print(f"  {metric:28}{value:>9d}")
        elif not metric.startswith("score"):
            print(f"  {metric:28}{value:>9.2f}")


def table_3_average(results: Results) -> float | None:
    """The mean of Table 3's seven figures, if its three benchmarks are all here and were scored alike."""
    protocols = set()
    for benchmark, _ in scoring.TABLE_3:
        scores = results.get(benchmark)
        if not scores:
            return None
        protocols.add(tuple(scores.get(flag) for flag in ("limit", *PROTOCOL)))
    if len(protocols) > 1:
        return None
    return mean(results[benchmark][metric] for benchmark, metric in scoring.TABLE_3)


def kind(name: str) -> str:
    """The benchmark of a name that may have a label.

    >>> kind("triplets-raw")
    'triplets'
    """
    return name.split("-")[0]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser()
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

    args.think = args.think or args.instruction is not None
    if args.max_new_tokens is None:
        args.max_new_tokens = 1024 if args.think else 128
    if args.model and not args.out:
        suffix = "-blind" * args.blind + "-likelihood" * args.likelihood
        args.out = Path(f"{default_folder(args.model, args.think)}{suffix}")
    return args


def default_folder(model: str, think: bool) -> Path:
    """For runs/demo/model with --think, it is runs/eval/demo-model-think."""
    last_two = Path(model).resolve().parts[-2:]
    if last_two[0] == "checkpoints":  # named after its run
        last_two = Path(model).resolve().parts[-3::2]
    name = "-".join(last_two)
    if think:
        name += "-think"
    return Path("runs/eval") / name


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ", ".join(benchmarks.LOADERS)
    paths: dict[str, Any] = {"type": named_path, "action": "append", "default": [], "metavar": "NAME=PATH"}
    count: dict[str, Any] = {"type": positive, "metavar": "N"}
    add = parser.add_argument
    add("--model", help="hub name, folder, or RUN/checkpoints/step-N")
    add("--benchmark", **paths, help=f"one of {names}; NAME-LABEL keeps two of a kind apart")
    add("--score", **paths, help="score a predictions file, ours or VLMEvalKit's (TSV, CSV, .xlsx), with no model")
    add("--out", type=Path, help="folder for predictions and results.json (default: under runs/eval; none for --score)")
    add("--think", action="store_true", help="ask for <think> and <answer> tags, as GRPO training does (default: off)")
    add("--instruction", metavar="TEXT", help="--think, with this text after each prompt (default: as trained)")
    add("--bare-word", action="store_true", help="accept only the bare option, as the authors do (default: off)")
    add("--blind", action="store_true", help="a control: show each question another example's images (default: off)")
    add("--likelihood", action="store_true", help="take the likeliest option, and rank each pair (default: off)")
    add("--limit", **count, help="the first N questions, and the rest of their groups (default: all)")
    add("--batch-size", **count, default=32, help="questions at a time on a rank (default: 32)")
    add("--max-new-tokens", **count, help="the longest reply (default: 1024 with --think, else 128)")
    add("--max-pixels", **count, help="of an image (default: as trained, else 262144)")
    precision = parser.add_mutually_exclusive_group().add_argument
    precision("--fp32", action="store_true", help="not bf16 on a GPU, which can round a run away (default: off)")
    precision("--bf16", action="store_true", help="bf16 on a CPU too: faster if it has it (default: off)")
    return parser


def named_path(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    name = name.lower()
    if kind(name) not in benchmarks.LOADERS or not path or "/" in name:
        names = ", ".join(benchmarks.LOADERS)
        raise argparse.ArgumentTypeError(f"give NAME=PATH, with a name from {names}")
    return name, Path(path).expanduser()


def positive(text: str) -> int:
    number = int(text)
    if number < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


if __name__ == "__main__":
    main()
