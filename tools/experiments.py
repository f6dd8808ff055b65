"""Run the paper's experiments for any model, and put the results in one table beside the paper's.

    python tools/experiments.py --model Qwen/Qwen2.5-VL-3B-Instruct --ranks 8 --tables 3 5 \\
        --benchmark mmvp=DIR --benchmark winoground=DIR --benchmark cola=DIR

Finished work is skipped and unfinished runs resume. Flags that this script does not know go to every train.py.
With --seeds 0 1 2, each variant is trained three times, and shown as a mean with its standard deviation.
"""

import argparse
import contextlib
import hashlib
import io
import json
import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import grid
from cr3 import outputs
from cr3.data import dataset
from cr3.data.data_sets import TRAIN, VALIDATION
from cr3.data.records import read_json
from cr3.errors import UserError, reported
from cr3.evaluation import benchmarks
from cr3.evaluation.benchmarks import kind
from cr3.evaluation.flags import named_path
from cr3.evaluation.flags import parse as parse_evaluation
from cr3.evaluation.scoring import Item
from cr3.outputs import digest_of, user_path
from cr3.report import comparison
from cr3.stored.runs import is_run, read_config
from cr3.training.settings import Settings, parse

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

Plan = dict[str, list[str]]  # variant -> the benchmarks that it is evaluated on
Seed = int | None  # None is the seed that train.py's flags give, or its default


def wanted(table: str, name: str) -> bool:
    """Whether a table uses this benchmark. Table 1 compares triplets-raw with triplets-filtered."""
    if table == "1":
        return name.startswith("triplets")
    if name in ("triplets-raw", "triplets-filtered"):
        return False
    if table == "4":
        return kind(name) in benchmarks.GENERAL
    return kind(name) not in benchmarks.GENERAL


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


def trial_of(
    args: argparse.Namespace, train_flags: list[str], variant: str, names: list[str], seed: Seed
) -> grid.Trial:
    size = ["--max-pixels", str(args.max_pixels)] if args.max_pixels else []
    training = [flag for flag in train_flags if (flag, variant) != ("--mirror", "no-mirror")]
    training = [*map(expand_home, training), *VARIANTS[variant].split(), *size]
    if seed is not None:
        training += ["--seed", str(seed)]
    paths = {name: args.benchmark[name] for name in names}
    evaluation = grid.Evaluation("eval", paths, [*shlex.split(args.evaluate_flags), *size])
    folder = folder_of(args.out, variant, seed)
    return grid.Trial(folder, args.model, None if variant == "base" else training, [evaluation])


def expand_home(flag: str) -> str:
    """A shell leaves the ~ of --data=~/mine.jsonl as it is."""
    name, equals, value = flag.partition("=")
    if name.startswith("--") and value.startswith("~/"):
        return name + equals + os.path.expanduser(value)
    return os.path.expanduser(flag) if flag.startswith("~/") else flag


def papers_figures(model: str) -> dict[str, dict[str, str]]:
    """Variant -> benchmark -> what the paper reports. Empty for a model that it does not have."""
    file = Path(__file__).parent / "paper.json"
    for name, figures in read_json(file).items():
        if name.lower() in model.lower():
            return figures
    return {}


# Checks before any work


def settings_of(trial: grid.Trial) -> Settings:
    return parse(list(map(str, trial.training_command[1:])))


def digest(items: Sequence[Item]) -> str:
    """Of all that a benchmark shows and accepts."""
    content = [(item.question.text, item.question.answers, [*map(digest_of, item.question.images)]) for item in items]
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def check_data(trial: grid.Trial) -> None:
    """A run that has begun is reused, so its data must be what it would be given today."""
    if trial.training is None or not is_run(trial.folder):
        return
    from cr3.training import papers_data, run_data

    saved = read_config(trial.folder)
    settings = settings_of(trial)
    path = dataset.data_file(Path(settings.data or papers_data.FILE))
    has_reward = bool(settings.own_reward)
    with contextlib.redirect_stdout(io.StringIO()):
        data = run_data.read(
            path, settings.val_data, settings.val_size, has_reward, settings.method == "sft", saved, {}
        )
    for key, now in {"data": path, "val": settings.val_data}.items():
        if data.fingerprints.get(f"{key}_fingerprint") != saved.get(f"{key}_fingerprint"):
            raise UserError(f"{now} differs from what {trial.folder} was trained with: choose another --out")


def check_commands(trials: Sequence[grid.Trial]) -> None:
    """Parse each, and read the rows of each data file once."""
    files = set()
    for trial in trials:
        for script, *arguments in trial.commands():
            if script == "evaluate.py":
                parse_evaluation(list(map(str, arguments)))
                continue
            settings = settings_of(trial)
            has_reward = bool(settings.own_reward)
            files.add((settings.data, TRAIN, has_reward, settings.method == "sft"))
            files.add((settings.val_data, VALIDATION, has_reward, False))
    for name, split, has_reward, is_sft in files:
        if name:
            dataset.read_data(dataset.data_file(Path(name)), split, has_reward, is_sft)


def disk_line(trials: Sequence[grid.Trial]) -> str:
    """A finished run keeps its export, and the weights of its last and its best checkpoint."""
    from cr3.model.loading import load_config
    from cr3.training.resources import FP32, WITH_ADAM, amount, measure

    config = load_config(str(trials[0].model))
    finished = running = 0
    for settings in (settings_of(trial) for trial in trials if trial.training is not None):
        sizes = measure(config, settings.lora_rank, settings.lora_layers, settings.freeze_vision)
        finished += sizes.export_bytes + FP32 * sizes.trained * (1 + settings.validates)
        running = max(running, WITH_ADAM * sizes.trained * (settings.keep + 1))
    return f"# disk, computed: {amount(finished)} at the end, and up to {amount(running)} more meanwhile"


def claim_folder(args: argparse.Namespace, train_flags: list[str]) -> None:
    """Also loads each benchmark: a wrong path should be found before days of training."""
    has_reward = "-reward" in args.evaluate_flags
    now = {"settings": [args.model, *train_flags, args.max_pixels, args.evaluate_flags]}
    for name, path in args.benchmark.items():
        now[name] = [str(Path(path).resolve())]
        items = benchmarks.load(kind(name), Path(path), has_reward=kind(name) == "questions" and has_reward)
        now[f"questions in {name}"] = [digest(items)]  # 0.2's "questions of" is of the rows as it read them
    file = args.out / "recipe.json"
    was = read_json(file) if any(args.out.glob("*/")) and file.exists() else {}
    outputs.Folder(args.out, "grid").check(["recipe.json", "results.md"])
    grid.check_recipe(args.out, was, now)
    if not args.dry_run:
        outputs.write(file, json.dumps(was | now, indent=2) + "\n", "grid")


# The command


def table(args: argparse.Namespace, variants: Iterable[str], all_seeds: Sequence[Seed] = (None,)) -> str:
    evaluations = {}
    for variant in (*variants, args.against):
        evaluations[variant] = {seed: folder_of(args.out, variant, seed) / "eval" for seed in all_seeds}
    return comparison.markdown(comparison.tables(evaluations, args.benchmark, args.against, papers_figures(args.model)))


def run_grid(args: argparse.Namespace, train_flags: list[str], plan: Plan) -> None:
    all_seeds = chosen_seeds(args.seeds, train_flags)
    every = [trial_of(args, train_flags, variant, names, seed) for seed in all_seeds for variant, names in plan.items()]
    trials = list({trial.folder: trial for trial in every}.values())
    for trial in trials:
        check_data(trial)
    claim_folder(args, train_flags)
    if args.dry_run:
        check_commands(trials)
        print(disk_line(trials))
        for trial in trials:
            for command in trial.commands():
                print(shlex.join(grid.spelt_out(command, args.ranks)))
        return
    for trial in trials:
        grid.run_trial(trial, args.ranks)
    results = table(args, plan, all_seeds)
    print(f"\n{results}")
    outputs.write(args.out / "results.md", results, "grid")


def chosen_seeds(numbers: Sequence[int] | None, train_flags: list[str]) -> list[Seed]:
    """The run that the flags alone would make keeps its folder, so that seeds can be added to a finished grid."""
    if not numbers:
        return [None]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--seed", type=int, default=Settings.seed)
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
    add(
        "--benchmark",
        type=named_path,
        action="append",
        required=True,
        metavar="NAME=PATH",
        help="as for evaluate.py",
    )
    add("--out", type=user_path, help="gets a folder for each variant (default: runs/grid- and the model's name)")
    add("--tables", nargs="+", choices=TABLES, default=list(TABLES), help="default: all")
    add("--variants", nargs="+", choices=VARIANTS, help="run these on every benchmark, in place of --tables")
    add("--against", choices=VARIANTS, default="cr3", help="the variant that differences are taken from (default: cr3)")
    add("--seeds", nargs="+", type=int, metavar="N", help="train each variant with each (default: train.py's --seed)")
    add("--ranks", type=int, default=1, help="processes for each command (default: 1)")
    add("--max-pixels", type=int, help="for training and evaluation alike (default: theirs)")
    add("--evaluate-flags", default="", help='more flags for evaluate.py, as in --evaluate-flags="--limit 8"')
    add("--dry-run", action="store_true", help="check the flags and paths, and print the commands and the disk space")
    return parser


@reported()
def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args, train_flags = parser.parse_known_args(argv)
    if not args.out:
        args.out = Path(f"runs/grid-{Path(args.model).name}")
    args.benchmark = dict(args.benchmark)
    plan = make_plan(list(args.benchmark), args.tables, args.variants)
    if not plan:
        parser.error("none of these tables uses these benchmarks")
    run_grid(args, train_flags, plan)


if __name__ == "__main__":
    main()
