"""Run the paper's experiments for any model, and put the results in one table beside the paper's.

    python tools/experiments.py --model Qwen/Qwen2.5-VL-3B-Instruct --ranks 8 --tables 3 5 \\
        --benchmark mmvp=DIR --benchmark winoground=DIR --benchmark cola=DIR

Finished work is skipped and unfinished runs resume. Flags that this script does not know go to every train.py.
"""

import argparse
import itertools
import json
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import benchmarks
import scoring
from evaluate import kind
from internals.evaluation_folder import write_json

FORMAT_WEIGHTS = (0.0, 0.3, 0.5, 0.8, 1.3)
LAMBDA_VARIANTS = {f"lambda-{weight}": f"--format-weight {weight}" for weight in FORMAT_WEIGHTS}
VARIANTS = {  # name -> its flags for train.py
    "base": "",
    "sft": "--method sft --format-warmup 0",
    "cr3": "",
    "vg-tcr-only": "--mixing vg-tcr",
    "tg-vcr-only": "--mixing tg-vcr",
    "citm-only": "--mixing citm",
    "uniform": "--mixing uniform",
    "fixed-ratio": "--mixing tg-vcr=0.5,vg-tcr=0.25,citm=0.25",  # the paper does not give its ratio
    **LAMBDA_VARIANTS,
    "beta-0.04": "--beta 0.04",
    "no-mirror": "",  # not in the paper: cr3 without the --mirror that the others were given
}
TABLES = {
    "1": ["base"],
    "3": ["base", "sft", "cr3"],
    "4": ["base", "sft", "cr3"],
    "5": ["base", "vg-tcr-only", "tg-vcr-only", "citm-only", "uniform", "fixed-ratio", "cr3"],
    "6": [*LAMBDA_VARIANTS, "cr3"],
    "beta": ["beta-0.04", "cr3"],
}
FOUR_WAY = ("winoground", "cola", "triplets")
OUT_OF_DOMAIN = [*benchmarks.TSV_FILES, "vsr", "tallyqa"]
METRICS = {  # shown in place of a benchmark's score
    **dict.fromkeys(FOUR_WAY, ("text", "image", "group")),
    "tallyqa": ("simple", "complex"),
}

Plan = dict[str, list[str]]  # variant -> the benchmarks that it is evaluated on
Predictions = dict[str, tuple[list[scoring.Item], list[str]]]  # benchmark -> its items and replies


def wanted(table: str, name: str) -> bool:
    """Whether a table uses this benchmark. Table 1 compares triplets-raw with triplets-filtered."""
    if table == "1":
        return name.startswith("triplets")
    if name in ("triplets-raw", "triplets-filtered"):
        return False
    if table == "4":
        return kind(name) in OUT_OF_DOMAIN
    return kind(name) not in OUT_OF_DOMAIN


def make_plan(names: Sequence[str], tables: Sequence[str], variants: Sequence[str] | None) -> Plan:
    """The given variants on every benchmark, or else whatever the tables need."""
    if variants:
        return {variant: list(names) for variant in variants}
    plan: Plan = {}
    for variant in VARIANTS:
        its_tables = [table for table in tables if variant in TABLES[table]]
        for name in names:
            if any(wanted(table, name) for table in its_tables):
                plan.setdefault(variant, []).append(name)
    return plan


def commands(args: argparse.Namespace, train_flags: list[str], variant: str, names: list[str]) -> list[list[str]]:
    """What is left to run for one variant."""
    folder = args.out / variant
    todo = []
    if variant != "base" and not (folder / "model").exists():
        todo.append(train_command(args, train_flags, variant))
    scored = results_of(folder)
    unscored = [name for name in names if name not in scored]
    if unscored:
        todo.append(evaluate_command(args, variant, unscored))
    if args.max_pixels:
        for command in todo:
            command += ["--max-pixels", str(args.max_pixels)]
    return todo


def train_command(args: argparse.Namespace, train_flags: list[str], variant: str) -> list[str]:
    if variant == "no-mirror":
        train_flags = [flag for flag in train_flags if flag != "--mirror"]
    command = launch("train.py", args.ranks)
    command += ["--model", args.model]
    command += ["--out", str(args.out / variant), "--resume"]
    command += train_flags
    command += VARIANTS[variant].split()
    return command


def evaluate_command(args: argparse.Namespace, variant: str, names: list[str]) -> list[str]:
    folder = args.out / variant
    model = args.model if variant == "base" else str(folder / "model")
    command = launch("evaluate.py", args.ranks)
    command += ["--model", model]
    command += ["--out", str(folder / "eval")]
    for name in names:
        command += ["--benchmark", f"{name}={args.benchmark[name]}"]
    if variant not in ("base", "sft"):
        command.append("--think")
    command += shlex.split(args.evaluate_flags)
    return command


def launch(script: str, ranks: int) -> list[str]:
    command = [sys.executable]
    if ranks > 1:
        command += ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    return [*command, str(ROOT / script)]


def results_of(folder: Path) -> dict[str, dict[str, float]]:
    file = folder / "eval/results.json"
    if not file.exists():
        return {}
    return json.loads(file.read_text())


def predictions_of(folder: Path, name: str) -> Predictions:
    """One benchmark's predictions or, for "table3", those of its three."""
    names = list(dict(scoring.TABLE_3)) if name == "table3" else [name]
    predictions = {}
    for benchmark in names:
        file = folder / f"eval/{benchmark}.tsv"
        predictions[benchmark] = benchmarks.read_predictions(kind(benchmark), file)
    return predictions


def questions_asked(predictions: Predictions) -> list[str]:
    texts = []
    for items, _ in predictions.values():
        texts += [item.question.text for item in items]
    return texts


def intervals(name: str, folder: Path, other: Path) -> tuple[str, str]:
    """A variant's score, and its paired difference from the other if both were asked the same: with intervals."""
    scores = results_of(folder)[name]
    other_scores = results_of(other).get(name)
    ours = predictions_of(folder, name)
    if name == "table3":
        draws = scoring.resampled_table_3(ours)
        low, high = np.percentile(draws, [2.5, 97.5])
    else:
        low = scores["score_low"]
        high = scores["score_high"]
    score = f"{scores['score']:.1f} ({low:.1f} to {high:.1f})"

    if not other_scores or folder == other:
        return score, ""
    theirs = predictions_of(other, name)
    if questions_asked(ours) != questions_asked(theirs):
        return score, ""
    if name == "table3":
        gap = scores["score"] - other_scores["score"]
        gaps = draws - scoring.resampled_table_3(theirs)
        low, high = np.percentile(gaps, [2.5, 97.5])
    else:
        items, their_replies = theirs[name]
        _, our_replies = ours[name]
        gap, low, high = scoring.difference(kind(name), items, their_replies, our_replies)
    return score, f"{gap:+.1f} ({low:+.1f} to {high:+.1f})"


def papers_figures(model: str) -> dict[str, dict[str, str]]:
    """Variant -> benchmark -> what the paper reports. Empty for a model that it does not have."""
    file = Path(__file__).parent / "paper.json"
    for name, figures in json.loads(file.read_text()).items():
        if name.lower() in model.lower():
            return figures
    return {}


def table(args: argparse.Namespace, variants: Iterable[str]) -> str:
    """Markdown, with a row for each benchmark and variant that has results."""
    paper = papers_figures(args.model)
    lines = [
        f"| benchmark | variant | ours | the paper's | score, 95% interval | less {args.against}, paired |",
        "|---|---|---|---|---|---|",
    ]
    names = [*args.benchmark, "table3"]
    for name, variant in itertools.product(names, variants):
        folder = args.out / variant
        scores = results_of(folder).get(name)
        if not scores:
            continue
        label, ours = shown_metrics(name, scores)
        papers = paper.get(variant, {}).get(name, "")
        score, gap = intervals(name, folder, args.out / args.against)
        lines.append(f"| {label} | {variant} | {ours} | {papers} | {score} | {gap} |")
    return "\n".join(lines) + "\n"


def shown_metrics(name: str, scores: dict[str, float]) -> tuple[str, str]:
    """A row's label and figures, such as "tallyqa (simple / complex)" and "80.0 / 60.0"."""
    metrics = METRICS.get(kind(name))
    if metrics:
        label = f"{name} ({' / '.join(metrics)})"
    else:
        label = name
        metrics = ("score",)
    figures = [f"{scores[metric]:.1f}" for metric in metrics if metric in scores]
    return label, " / ".join(figures)


def claim_folder(args: argparse.Namespace, train_flags: list[str]) -> None:
    """Finished work is reused, so it must come from the same settings and files. Benchmarks may be added."""
    now = {"settings": [args.model, *train_flags, args.max_pixels, args.evaluate_flags]}
    for name, path in args.benchmark.items():
        now[name] = [str(Path(path).resolve())]
    file = args.out / "recipe.json"
    has_models = any(args.out.glob("*/model"))
    has_results = any(args.out.glob("*/eval/results.json"))
    was = {}
    if file.exists() and (has_models or has_results):
        was = json.loads(file.read_text())
    changed = [key for key in now if key in was and was[key] != now[key]]
    if changed:
        sys.exit(f"error: {args.out} holds runs with other {', '.join(changed)} (see {file}): choose another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    write_json(file, was | now)


def check_benchmarks(paths: dict[str, str]) -> None:
    """A wrong path should be found before days of training."""
    try:
        for name, path in paths.items():
            benchmarks.load(kind(name), Path(path), limit=1)
    except (ValueError, KeyError) as error:
        sys.exit(f"error: --benchmark: {error}")


def run_plan(args: argparse.Namespace, train_flags: list[str], plan: Plan) -> None:
    for variant, names in plan.items():
        for command in commands(args, train_flags, variant, names):
            print(shlex.join(command), flush=True)
            if args.dry_run:
                continue
            finished = subprocess.run(command)
            if finished.returncode != 0:
                sys.exit(f"error: {variant} failed. Mend the cause, then run the same command to continue")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model", required=True)
    add("--benchmark", action="append", required=True, metavar="NAME=PATH", help="as for evaluate.py")
    add("--out", type=Path, help="a folder for each variant goes here (default: runs/grid- and the model's name)")
    add("--tables", nargs="+", choices=TABLES, default=list(TABLES), help="default: all")
    add("--variants", nargs="+", choices=VARIANTS, help="run these on every benchmark, in place of --tables")
    add("--against", choices=VARIANTS, default="cr3", help="the variant that differences are taken from (default: cr3)")
    add("--ranks", type=int, default=1, help="processes for each command (default: 1)")
    add("--max-pixels", type=int, help="for training and evaluation alike (default: theirs)")
    add("--evaluate-flags", default="", help='more flags for evaluate.py, as in --evaluate-flags="--limit 8"')
    add("--dry-run", action="store_true", help="print the commands and run nothing")
    return parser


def named_paths(entries: Sequence[str]) -> dict[str, str]:
    """From each NAME=PATH."""
    paths = {}
    for entry in entries:
        name, _, path = entry.partition("=")
        paths[name.lower()] = path
    return paths


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args, train_flags = parser.parse_known_args(argv)
    if not args.out:
        args.out = Path(f"runs/grid-{Path(args.model).name}")
    args.benchmark = named_paths(args.benchmark)
    plan = make_plan(list(args.benchmark), args.tables, args.variants)
    if not plan:
        parser.error("none of these tables uses these benchmarks")

    if not args.dry_run:
        check_benchmarks(args.benchmark)
        claim_folder(args, train_flags)
    run_plan(args, train_flags, plan)
    if not args.dry_run:
        results = table(args, plan)
        (args.out / "results.md").write_text(results)
        print(f"\n{results}")


if __name__ == "__main__":
    main()
