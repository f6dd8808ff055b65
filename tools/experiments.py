"""Run the paper's experiments for any model, and put the results in one table beside the paper's.

    python tools/experiments.py --model Qwen/Qwen2.5-VL-3B-Instruct --ranks 8 --tables 3 5 \\
        --benchmark mmvp=DIR --benchmark winoground=DIR --benchmark cola=DIR

Finished work is skipped and unfinished runs resume. Flags that this script does not know go to every train.py.
With --seeds 0 1 2, each variant is trained three times, and shown as a mean with its standard deviation.
"""

import argparse
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import benchmarks
from evaluate import kind
from internals import folders
from internals.reporting import seeds
from internals.reporting.comparison import intervals, paired_gap, results_of
from internals.reporting.files import read_object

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
Seed = int | None  # None is the seed that train.py's flags give, or its default

MEANS_TITLE = "Over seeds: the mean ± the sample standard deviation. A difference is taken seed by seed."
RUNS_TITLE = "Each run. An interval is over the test examples, not over seeds."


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


def folder_of(out: Path, variant: str, seed: Seed) -> Path:
    """The base model is not trained, so it has one folder for all seeds."""
    if seed is None or variant == "base":
        return out / variant
    return out / f"{variant}-seed-{seed}"


def commands(
    args: argparse.Namespace, train_flags: list[str], variant: str, names: list[str], seed: Seed = None
) -> list[list[str]]:
    """What is left to run for one variant and seed."""
    folder = folder_of(args.out, variant, seed)
    todo = []
    if variant != "base" and not (folder / "model").exists():
        todo.append(train_command(args, train_flags, variant, seed))
    scored = results_of(folder)
    unscored = [name for name in names if name not in scored]
    if unscored:
        todo.append(evaluate_command(args, variant, unscored, folder))
    if args.max_pixels:
        for command in todo:
            command += ["--max-pixels", str(args.max_pixels)]
    return todo


def train_command(args: argparse.Namespace, train_flags: list[str], variant: str, seed: Seed) -> list[str]:
    if variant == "no-mirror":
        train_flags = [flag for flag in train_flags if flag != "--mirror"]
    command = launch("train.py", args.ranks)
    command += ["--model", args.model]
    command += ["--out", str(folder_of(args.out, variant, seed)), "--resume"]
    command += map(expand_home, train_flags)
    command += VARIANTS[variant].split()
    if seed is not None:
        command += ["--seed", str(seed)]
    return command


def expand_home(flag: str) -> str:
    """A shell leaves the ~ of --data=~/mine.jsonl as it is."""
    name, equals, value = flag.partition("=")
    if name.startswith("--") and value.startswith("~/"):
        return name + equals + os.path.expanduser(value)
    return os.path.expanduser(flag) if flag.startswith("~/") else flag


def evaluate_command(args: argparse.Namespace, variant: str, names: list[str], folder: Path) -> list[str]:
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


def papers_figures(model: str) -> dict[str, dict[str, str]]:
    """Variant -> benchmark -> what the paper reports. Empty for a model that it does not have."""
    file = Path(__file__).parent / "paper.json"
    for name, figures in json.loads(file.read_text()).items():
        if name.lower() in model.lower():
            return figures
    return {}


def table(args: argparse.Namespace, variants: Iterable[str], all_seeds: Sequence[Seed] = (None,)) -> str:
    """Markdown, with a line for each benchmark and run that has results. With several seeds, their means come first."""
    paper = papers_figures(args.model)
    means = header("seeds", args.against)
    runs = header("score, 95% interval", args.against)
    for name, variant in itertools.product([*args.benchmark, "table3"], variants):
        papers = paper.get(variant, {}).get(name, "")
        pairs = scored_pairs(args.out, name, variant, args.against, all_seeds)
        if not pairs:
            continue
        means += mean_line(name, variant, papers, pairs)
        one_each = pairs[:1] if variant == "base" else pairs
        for folder, other in one_each:
            runs += run_line(name, papers, folder, other)
    if len(all_seeds) == 1:
        return runs
    return f"{MEANS_TITLE}\n\n{means}\n{RUNS_TITLE}\n\n{runs}"


def scored_pairs(
    out: Path, name: str, variant: str, against: str, all_seeds: Sequence[Seed]
) -> list[tuple[Path, Path]]:
    """For each seed that has this benchmark's results: the variant's folder, and the one that it is compared with."""
    pairs = []
    for seed in all_seeds:
        folder = folder_of(out, variant, seed)
        if results_of(folder).get(name):
            pairs.append((folder, folder_of(out, against, seed)))
    return pairs


def run_line(name: str, papers: str, folder: Path, other: Path) -> str:
    label, ours = shown_metrics(name, [folder])
    score, gap = intervals(name, folder, other)
    return table_line(label, folder.name, ours, papers, score, gap)


def mean_line(name: str, variant: str, papers: str, pairs: Sequence[tuple[Path, Path]]) -> str:
    folders = list(dict.fromkeys(folder for folder, _ in pairs))
    label, ours = shown_metrics(name, folders)
    count = "not trained" if variant == "base" else count_seeds(folders)
    gaps = [paired_gap(name, folder, other) for folder, other in pairs]
    known = [gap for gap in gaps if gap is not None]
    gap = seeds.mean_and_spread(known, sign="+") if known == gaps else ""
    return table_line(label, variant, ours, papers, count, gap)


def count_seeds(folders: Sequence[Path]) -> str:
    """With whatever else sets the runs apart: the code, say, may have changed between two seeds."""
    files = [folder / "config.json" for folder in folders]
    differing = seeds.differences([read_object(file) for file in files if file.exists()])
    if differing:
        return f"{len(folders)}, which also differ in {', '.join(differing)}"
    return str(len(folders))


def shown_metrics(name: str, folders: Sequence[Path]) -> tuple[str, str]:
    """A line's label and figures, such as "tallyqa (simple / complex)" and "80.0 ± 1.4 / 60.0 ± 0.7"."""
    metrics = METRICS.get(kind(name))
    if metrics:
        label = f"{name} ({' / '.join(metrics)})"
    else:
        label = name
        metrics = ("score",)
    results = [results_of(folder)[name] for folder in folders]
    figures = []
    for metric in metrics:
        if all(metric in scores for scores in results):
            figures.append(seeds.mean_and_spread([scores[metric] for scores in results]))
    return label, " / ".join(figures)


def header(fifth: str, against: str) -> str:
    titles = table_line("benchmark", "variant", "ours", "the paper's", fifth, f"less {against}, paired")
    return titles + "|---" * 6 + "|\n"


def table_line(*cells: str) -> str:
    """A benchmark's label is the user's text, so Markdown's own characters are written as their codes."""
    escaped = [re.sub(r"[|<&*`\[\\\n]", lambda found: f"&#{ord(found[0])};", cell) for cell in cells]
    return "| " + " | ".join(escaped) + " |\n"


def claim_folder(args: argparse.Namespace, train_flags: list[str]) -> None:
    """Finished work is reused, so it must come from the same settings and files. Benchmarks and seeds may be added."""
    now = {"settings": [args.model, *train_flags, args.max_pixels, args.evaluate_flags]}
    for name, path in args.benchmark.items():
        now[name] = [str(Path(path).resolve())]
    file = args.out / "recipe.json"
    has_models = any(args.out.glob("*/model"))
    has_results = any(args.out.glob("*/eval/results.json"))
    was = {}
    if file.exists() and (has_models or has_results):
        was = read_object(file)
    folders.Folder(args.out, "grid").check(["recipe.json", "results.md"])
    changed = [key for key in now if key in was and was[key] != now[key]]
    if changed:
        sys.exit(f"error: {args.out} holds runs with other {', '.join(changed)} (see {file}): choose another --out")
    folders.write(file, json.dumps(was | now, indent=2) + "\n", "grid")


def check_benchmarks(paths: dict[str, str]) -> None:
    """A wrong path should be found before days of training."""
    try:
        for name, path in paths.items():
            benchmarks.load(kind(name), Path(path), limit=1)
    except (ValueError, KeyError) as error:
        sys.exit(f"error: --benchmark: {error}")


def run_plan(args: argparse.Namespace, train_flags: list[str], plan: Plan, seed: Seed) -> None:
    for variant, names in plan.items():
        for command in commands(args, train_flags, variant, names, seed):
            print(shlex.join(command), flush=True)
            if args.dry_run:
                continue
            finished = subprocess.run(command)
            if finished.returncode != 0:
                failed = folder_of(args.out, variant, seed).name
                sys.exit(f"error: {failed} failed. Mend the cause, then run the same command to continue")


def run_grid(args: argparse.Namespace, train_flags: list[str], plan: Plan) -> None:
    all_seeds = chosen_seeds(args.seeds, train_flags)
    if not args.dry_run:
        check_benchmarks(args.benchmark)
        claim_folder(args, train_flags)
    trained = {variant: names for variant, names in plan.items() if variant != "base"}
    run_plan(args, train_flags, plan, all_seeds[0])
    for seed in all_seeds[1:]:
        run_plan(args, train_flags, trained, seed)
    if not args.dry_run:
        results = table(args, plan, all_seeds)
        print(f"\n{results}")
        folders.write(args.out / "results.md", results, "grid")


def chosen_seeds(numbers: Sequence[int] | None, train_flags: list[str]) -> list[Seed]:
    """The run that the flags alone would make keeps its folder, so that seeds can be added to a finished grid."""
    if not numbers:
        return [None]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--seed", type=int, default=seeds.DEFAULTS["seed"])
    own = parser.parse_known_args(train_flags)[0].seed
    return [None if number == own else number for number in dict.fromkeys(numbers)]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model", type=os.path.expanduser, required=True)
    add("--benchmark", action="append", required=True, metavar="NAME=PATH", help="as for evaluate.py")
    add("--out", type=Path, help="a folder for each variant goes here (default: runs/grid- and the model's name)")
    add("--tables", nargs="+", choices=TABLES, default=list(TABLES), help="default: all")
    add("--variants", nargs="+", choices=VARIANTS, help="run these on every benchmark, in place of --tables")
    add("--against", choices=VARIANTS, default="cr3", help="the variant that differences are taken from (default: cr3)")
    add("--seeds", nargs="+", type=int, metavar="N", help="train each variant with each (default: train.py's --seed)")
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
        paths[name.lower()] = os.path.expanduser(path)
    return paths


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args, train_flags = parser.parse_known_args(argv)
    if not args.out:
        args.out = Path(f"runs/grid-{Path(args.model).name}")
    args.out = Path(os.path.expanduser(args.out))
    args.benchmark = named_paths(args.benchmark)
    plan = make_plan(list(args.benchmark), args.tables, args.variants)
    if not plan:
        parser.error("none of these tables uses these benchmarks")
    try:
        run_grid(args, train_flags, plan)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
