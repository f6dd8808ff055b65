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
from evaluate import kind, write_json

FORMAT_WEIGHTS = (0.0, 0.3, 0.5, 0.8, 1.3)
VARIANTS = {
    "base": "",
    "sft": "--method sft --format-warmup 0",
    "cr3": "",
    **{f"{task}-only": f"--mixing {task}" for task in ("vg-tcr", "tg-vcr", "citm")},
    "uniform": "--mixing uniform",
    "fixed-ratio": "--mixing tg-vcr=0.5,vg-tcr=0.25,citm=0.25",  # the paper does not give its ratio
    **{f"lambda-{weight}": f"--format-weight {weight}" for weight in FORMAT_WEIGHTS},
    "beta-0.04": "--beta 0.04",
    "no-mirror": "",  # not in the paper: cr3 without the --mirror that the others were given
}
TABLES = {
    "1": ["base"],
    "3": ["base", "sft", "cr3"],
    "4": ["base", "sft", "cr3"],
    "5": ["base", "vg-tcr-only", "tg-vcr-only", "citm-only", "uniform", "fixed-ratio", "cr3"],
    "6": [*(f"lambda-{weight}" for weight in FORMAT_WEIGHTS), "cr3"],
    "beta": ["beta-0.04", "cr3"],
}
FOUR_WAY = ("winoground", "cola", "triplets")
OUT_OF_DOMAIN = [*benchmarks.TSV_FILES, "vsr", "tallyqa"]
METRICS = {**dict.fromkeys(FOUR_WAY, ("text", "image", "group")), "tallyqa": ("simple", "complex")}


def wanted(table: str, name: str) -> bool:
    """Whether a table uses this benchmark. Table 1 compares triplets-raw with triplets-filtered."""
    if table == "1" or name in ("triplets-raw", "triplets-filtered"):
        return table == "1" and name.startswith("triplets")
    return (kind(name) in OUT_OF_DOMAIN) == (table == "4")


def commands(args: argparse.Namespace, train_flags: list[str], variant: str, names: list[str]) -> list[list[str]]:
    """What is left to run for one variant."""
    launch = [
        sys.executable,
        *(["-m", "torch.distributed.run", "--nproc-per-node", str(args.ranks)] if args.ranks > 1 else []),
    ]
    folder, todo = args.out / variant, []
    model = args.model if variant == "base" else str(folder / "model")
    if variant != "base" and not (folder / "model").exists():
        flags = [flag for flag in train_flags if (flag, variant) != ("--mirror", "no-mirror")]
        flags += VARIANTS[variant].split()
        todo.append([*launch, str(ROOT / "train.py"), "--model", args.model, "--out", str(folder), "--resume", *flags])
    scored = results_of(folder)
    if missing := [
        word for name in names if name not in scored for word in ("--benchmark", f"{name}={args.benchmark[name]}")
    ]:
        flags = ["--think"] * (variant not in ("base", "sft")) + shlex.split(args.evaluate_flags)
        todo.append(
            [*launch, str(ROOT / "evaluate.py"), "--model", model, "--out", str(folder / "eval"), *missing, *flags]
        )
    return [command + ["--max-pixels", str(args.max_pixels)] * bool(args.max_pixels) for command in todo]


def results_of(folder: Path) -> dict[str, dict[str, float]]:
    return json.loads(file.read_text()) if (file := folder / "eval/results.json").exists() else {}


def intervals(name: str, folder: Path, other: Path) -> tuple[str, str]:
    """A variant's score, and its paired difference from the other if both were asked the same: with intervals."""
    parts = list(dict(scoring.TABLE_3)) if name == "table3" else [name]
    scores, other_scores = results_of(folder)[name], results_of(other).get(name)
    ours, theirs = (
        {part: benchmarks.read_predictions(kind(part), run / f"eval/{part}.tsv") for part in parts}
        for run in (folder, other if other_scores else folder)
    )
    if name == "table3":
        draws = scoring.resampled_table_3(ours)
        ends = np.percentile(draws, [2.5, 97.5])
    else:
        ends = np.array([scores["score_low"], scores["score_high"]])
    score = "{:.1f} ({:.1f} to {:.1f})".format(scores["score"], *ends)
    asked = [[item.question.text for items, _ in side.values() for item in items] for side in (ours, theirs)]
    if not other_scores or folder == other or asked[0] != asked[1]:
        return score, ""
    if name == "table3":
        gaps = draws - scoring.resampled_table_3(theirs)
        gap = (scores["score"] - other_scores["score"], *np.percentile(gaps, [2.5, 97.5]))
    else:
        gap = scoring.difference(kind(name), *theirs[name], ours[name][1])
    return score, "{:+.1f} ({:+.1f} to {:+.1f})".format(*gap)


def table(args: argparse.Namespace, variants: Iterable[str]) -> str:
    published = json.loads((Path(__file__).parent / "paper.json").read_text())
    paper: dict[str, dict[str, str]] = next(
        (figures for model, figures in published.items() if model.lower() in args.model.lower()), {}
    )
    lines = [
        f"| benchmark | variant | ours | the paper's | score, 95% interval | less {args.against}, paired |",
        "|---" * 6 + "|",
    ]
    for name, variant in itertools.product([*args.benchmark, "table3"], variants):
        if scores := results_of(args.out / variant).get(name):
            metrics = METRICS.get(kind(name), ())
            label = name + (f" ({' / '.join(metrics)})" if metrics else "")
            ours = " / ".join(f"{scores[metric]:.1f}" for metric in metrics or ["score"] if metric in scores)
            score, gap = intervals(name, args.out / variant, args.out / args.against)
            lines.append(f"| {label} | {variant} | {ours} | {paper.get(variant, {}).get(name, '')} | {score} | {gap} |")
    return "\n".join(lines) + "\n"


def claim_folder(args: argparse.Namespace, train_flags: list[str]) -> None:
    """Finished work is reused, so it must come from the same settings and files. Benchmarks may be added."""
    now = {"settings": [args.model, *train_flags, args.max_pixels, args.evaluate_flags]}
    now |= {name: [str(Path(path).resolve())] for name, path in args.benchmark.items()}
    file = args.out / "recipe.json"
    has_work = any(args.out.glob("*/model")) or any(args.out.glob("*/eval/results.json"))
    was = json.loads(file.read_text()) if file.exists() and has_work else {}
    if changed := [key for key in now if was.get(key, now[key]) != now[key]]:
        sys.exit(f"error: {args.out} holds runs with other {', '.join(changed)} (see {file}): choose another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    write_json(file, was | now)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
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
    args, train_flags = parser.parse_known_args(argv)
    args.out = args.out or Path(f"runs/grid-{Path(args.model).name}")
    args.benchmark = {name.lower(): path for name, _, path in (entry.partition("=") for entry in args.benchmark)}
    plan = {
        variant: [
            n
            for n in args.benchmark
            if args.variants or any(variant in TABLES[t] and wanted(t, n) for t in args.tables)
        ]
        for variant in args.variants or VARIANTS
    }
    plan = {variant: names for variant, names in plan.items() if names}
    if not plan:
        parser.error("none of these tables uses these benchmarks")
    if not args.dry_run:
        try:  # before days of training
            for name, path in args.benchmark.items():
                benchmarks.load(kind(name), Path(path), limit=1)
        except (ValueError, KeyError) as error:
            sys.exit(f"error: --benchmark: {error}")
        claim_folder(args, train_flags)
    for variant, names in plan.items():
        for command in commands(args, train_flags, variant, names):
            print(shlex.join(command), flush=True)
            if not args.dry_run and subprocess.run(command).returncode:
                sys.exit(f"error: {variant} failed. Mend the cause, then run the same command to continue")
    if not args.dry_run:
        (args.out / "results.md").write_text(results := table(args, plan))
        print(f"\n{results}")


if __name__ == "__main__":
    main()
