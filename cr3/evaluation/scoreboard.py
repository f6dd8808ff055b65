"""A benchmark's scores: printed, and added to results.json with how they were had."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from cr3.data.records import read_json
from cr3.errors import UserError
from cr3.evaluation import controls, predictions, scoring
from cr3.evaluation.benchmarks import kind
from cr3.evaluation.out_folder import Reply
from cr3.evaluation.scoring import Item
from cr3.outputs import Folder

Results = dict[str, dict[str, Any]]  # benchmark -> metric -> value
PROTOCOL = ("limit", "bare_word", "blind", "likelihood")  # flags that a result notes if given: they change its meaning
ASKED = "think instruction max_pixels max_new_tokens bf16 blind likelihood cut_off reward_function".split()


def how_asked(args: argparse.Namespace, max_pixels: int, dtype: str) -> dict[str, Any]:
    asked = {"think": int(args.think), "max_pixels": max_pixels, "max_new_tokens": args.max_new_tokens}
    asked["bf16"] = int(dtype == "torch.bfloat16")
    return asked if args.instruction is None else asked | {"instruction": args.instruction}


def save_and_report(
    args: argparse.Namespace,
    results: Results,
    name: str,
    items: Sequence[Item],
    replies: Sequence[Reply],
    asked: dict[str, Any],
) -> None:
    """Write NAME.tsv, then report()."""
    texts = [reply.text for reply in replies]
    more = dict(asked)
    log_probs = []
    if args.likelihood:
        log_probs = list(map(json.loads, texts))
        texts = list(map(controls.likeliest, log_probs))
        more |= controls.ranking(kind(name), items, log_probs)
    if items[0].rule == "reward":
        more["reward_function"] = args.reward or args.batch_reward
    if known := [reply.cut_off for reply in replies if reply.cut_off is not None]:
        more["cut_off"] = 100 * sum(known) / len(known)
    with Folder(args.out, "evaluate").writing(f"{name}.tsv") as file:
        predictions.write_predictions(file, items, texts, args.bare_word, log_probs)
    report(args, results, name, items, texts, more)


def report(
    args: argparse.Namespace,
    results: Results,
    name: str,
    items: Sequence[Item],
    texts: Sequence[str],
    more: dict[str, Any] | None = None,
) -> None:
    """Print a benchmark's scores, and add them to the results and their file."""
    if args.out and (args.out / "results.json").exists():  # an earlier evaluation's
        results |= read_results(args.out / "results.json")
    if more is None:  # scoring a folder's own predictions again does not change how they were asked
        is_own = args.out and dict(args.score)[name].resolve() == (args.out / f"{name}.tsv").resolve()
        more = {key: value for key, value in results.get(name, {}).items() if key in ASKED and is_own}
    scores = scoring.score(kind(name), items, texts, args.bare_word) | more
    print_scores(name, scores)
    results[name] = scores | {flag: int(getattr(args, flag)) for flag in PROTOCOL if getattr(args, flag)}

    results.pop("table3", None)
    average = table_3_average(results)
    if average is not None:
        results["table3"] = {"score": average}
        if name in dict(scoring.TABLE_3):
            print(f"\nTable 3 average: {average:.2f}")
    if args.out:
        Folder(args.out, "evaluate").write("results.json", json.dumps(results, indent=2) + "\n")


def read_results(file: Path) -> Results:
    saved = read_json(file)
    if not all(isinstance(scores, dict) for scores in saved.values()):
        raise UserError(f"{file} does not hold an evaluation's results: move it, or choose another --out")
    return saved


def print_scores(name: str, scores: dict[str, Any]) -> None:
    interval = f"{scores['score_low']:.2f} to {scores['score_high']:.2f}"
    print(f"\n{name}: {scores['score']:.2f} (95% interval {interval})")
    for metric, value in scores.items():
        if isinstance(value, int | str):
            print(f"  {metric:28}{value!a:>9}")
        elif not metric.startswith("score"):
            print(f"  {metric:28}{value:>9.2f}")


def table_3_average(results: Results) -> float | None:
    """The mean of Table 3's seven figures, if its three benchmarks are all here and were scored alike."""
    protocols = set()
    for benchmark, _ in scoring.TABLE_3:
        scores = results.get(benchmark)
        if not scores:
            return None
        protocols.add(tuple(scores.get(flag) for flag in PROTOCOL))
    if len(protocols) > 1:
        return None
    return mean(results[benchmark][metric] for benchmark, metric in scoring.TABLE_3)
