"""The whole method on real photos: pair, filter, warm up, train by GRPO, evaluate beside controls, and report.

    python tools/photos.py DIR                          # what `make photos COCO=DIR` runs
    python tools/photos.py DIR --controls --mmvp DIR    # also more seeds, SFT, a random reward, and ablations

Finished work is skipped and unfinished work resumes. docs/results.md says what the recipe reaches.
"""

import argparse
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import grid
from coco_files import read_photos
from cr3 import launch, outputs
from cr3.errors import UserError, reported
from cr3.evaluation import benchmarks
from cr3.fast import features
from cr3.outputs import user_path
from cr3.report import comparison
from cr3.stored.runs import overall_accuracy
from cr3.training.run_folder import validations_in
from grid import Command

MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
RECIPE = {
    "pairs": "--val-pairs 12",
    "filter": "--sample 512 --text-threshold 0.4 --image-threshold 0.2",
    "training": "--lora-rank 16 --lora-layers 20 --mirror --max-new-tokens 24 --instruction=",
    "warm-up": "--format-warmup 45 --warmup-lr 1e-3",
    "steps": "--batch-size 12 --lr 3e-4 --steps 32 --eval-every 8 --max-grad-norm 0.1",
    "grpo": "--group-size 128 --beta 0.3",  # docs/results.md says why
    "evaluation": "--max-new-tokens 24",
}
LIMITS = {"triplets": 400, "sugarcrepe": 200, "mmvp": 300}  # the most questions that a benchmark asks
SEEDS = {"cr3": [0, 1, 2], "random": [0], "uniform": [0, 1], "unfiltered": [0, 1], "sft": [0, 1, 2]}  # with --controls
SFT_RATES = ("1e-4", "3e-4", "1e-3")
UNSEEDED = ("untrained", "warm-up")
REPORT = "results.md"


def trials(args: argparse.Namespace) -> Iterator[grid.Trial]:
    """Run each before you ask for the next: SFT's rate is chosen by the runs before it."""
    yield trial(args, "untrained", 0, None)
    yield trial(args, "cr3", 0, training(args, "cr3", 0))
    if not args.controls:
        return
    yield trial(args, "warm-up", 0, training(args, "warm-up", 0))
    for variant in ("cr3", "random", "uniform", "unfiltered"):
        for seed in SEEDS[variant]:
            if (variant, seed) != ("cr3", 0):
                yield trial(args, variant, seed, training(args, variant, seed))

    tried = {rate: args.out / f"sft-lr-{rate}" for rate in SFT_RATES}
    for rate, folder in tried.items():
        yield grid.Trial(folder, args.model, [*training(args, "sft", 0), "--lr", rate], evaluations=[])
    best = max(tried, key=lambda rate: overall_accuracy(validations_in(tried[rate])[-1]))
    yield replace(trial(args, "sft", 0, None), model=tried[best] / "model")  # which is trained already
    for seed in SEEDS["sft"][1:]:
        yield trial(args, "sft", seed, [*training(args, "sft", seed), "--lr", best])


def trial(args: argparse.Namespace, variant: str, seed: int, given: Command | None) -> grid.Trial:
    return grid.Trial(folder_of(args.out, variant, seed), args.model, given, list(evaluations(args, variant)))


def folder_of(out: Path, variant: str, seed: int) -> Path:
    return out / (variant if variant in UNSEEDED else f"{variant}-seed-{seed}")


def training(args: argparse.Namespace, variant: str, seed: int) -> Command:
    """A control differs from the main recipe in one thing. SFT writes no tags, so it needs no warm-up."""
    command: Command = ["--data", args.out / "hard", "--val-data", args.out / "pairs/val.jsonl", "--dtype", args.dtype]
    command += [*flags("training"), *flags("steps"), *flags("grpo"), "--seed", str(seed)]
    if variant == "sft":
        return [*command, "--method", "sft"]
    changes: dict[str, Command] = {
        "cr3": [],
        "warm-up": ["--steps", "0"],
        "random": ["--reward", f"{Path(__file__).with_name('random_reward.py')}:reward"],
        "uniform": ["--mixing", "uniform"],
        "unfiltered": ["--data", args.out / "pairs/triplets.jsonl"],
    }
    return [*command, *flags("warm-up"), *changes[variant]]


def evaluations(args: argparse.Namespace, variant: str) -> Iterator[grid.Evaluation]:
    paths = {"triplets": args.out / "pairs/test.jsonl"}
    if (args.out / "pairs/sugarcrepe").exists():
        paths["sugarcrepe"] = args.out / "pairs"
    wanted = [("", name) for name in paths]
    if args.controls:
        wanted.append(("likelihood", "triplets"))
    if variant == "cr3":
        wanted += [("blind", name) for name in paths]
    if args.mmvp:
        paths["mmvp"] = args.mmvp
        wanted.append(("", "mmvp"))
    for control, name in wanted:
        given = [f"--{args.dtype}", *flags("evaluation"), "--limit", str(LIMITS[name])]
        if control:
            yield grid.Evaluation(f"eval-{control}", {name: paths[name]}, [*given, f"--{control}"])
        else:
            yield grid.Evaluation("eval", {name: paths[name]}, given)


def flags(stage: str) -> Command:
    return [*RECIPE[stage].split()]


def check_folder(folder: outputs.Folder, args: argparse.Namespace) -> None:
    described = [(photo.file.name, photo.captions, photo.areas) for photo in read_photos(args.folder)]
    now = {"photos": hashlib.sha256(repr(described).encode()).hexdigest(), "model": args.model, "recipe": RECIPE}
    now["dtype"] = args.dtype
    grid.check_recipe(args.out, folder.notes().get("made_from", {}), now)
    folder.note(made_from=now)


def run_all(args: argparse.Namespace) -> None:
    os.environ.setdefault(features.VARIABLE, str(args.out / "features"))
    pairs = args.out / "pairs"
    grid.run(["tools/coco.py", args.folder, "--out", pairs, *flags("pairs")])
    grid.run(["filter_data.py", "--source", pairs / "triplets.jsonl", "--out", args.out / "hard", *flags("filter")])
    for each in trials(args):
        grid.run_trial(each)


def scored(out: Path) -> comparison.Evaluations:
    """Where each variant's evaluations are, or would be."""
    found: dict[str, dict[int | None, Path]] = {}
    for variant in (*UNSEEDED, *SEEDS):
        runs = {seed: folder_of(out, variant, seed) for seed in SEEDS["cr3"]}
        runs = {seed: run for seed, run in runs.items() if not seed or folder_of(out, "cr3", seed).exists()}
        found[variant] = {seed: run / "eval" for seed, run in runs.items()}
        for control in ("blind", "likelihood"):
            found[f"{variant}, {control}"] = {seed: run / f"eval-{control}" for seed, run in runs.items()}
    return found


def write_report(folder: outputs.Folder) -> None:
    tables = comparison.tables(scored(folder.path), list(LIMITS), against="cr3", papers={})
    if not tables[-1].lines:
        raise UserError(f"no evaluation in {folder.path} has finished, so there is nothing to report")
    text = comparison.markdown(tables)
    folder.write(REPORT, text)
    print(f"\n{text}\nThe report is in {folder.path / REPORT}")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=user_path, metavar="DIR", help="COCO's photos and annotations, and perhaps sugarcrepe/")
    add("--out", type=user_path, default=Path("runs/photos"), help="the folder for everything (default: runs/photos)")
    add("--model", type=os.path.expanduser, default=MODEL, help=f"the model to train (default: {MODEL})")
    add(
        "--dtype",
        choices=["bf16", "fp32"],
        default=launch.fastest_dtype(),
        help="(default: bf16 if the hardware has it)",
    )
    add("--controls", action="store_true", help="also run more seeds, and the paper's comparisons (default: off)")
    add("--mmvp", type=user_path, metavar="DIR", help="also score every model on MMVP")
    add("--report-only", action="store_true", help="report on what has finished, and run nothing (default: off)")
    return parser.parse_args(argv)


@reported()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    if args.mmvp:  # a wrong path should be found before hours of training
        benchmarks.load("mmvp", args.mmvp, limit=1)
    with outputs.claim(args.out, "photos") as folder:
        folder.check([REPORT])
        if not args.report_only:
            check_folder(folder, args)
            run_all(args)
        write_report(folder)


if __name__ == "__main__":
    main()
