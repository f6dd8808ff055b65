"""The whole method on real photos: pair, filter, warm up, train by GRPO, evaluate beside controls, and report.

    python tools/photos.py DIR                          # what `make photos COCO=DIR` runs
    python tools/photos.py DIR --controls --mmvp DIR    # also more seeds, SFT, uniform mixing and unfiltered pairs

Finished work is skipped and unfinished work resumes. docs/results.md says what the recipe reaches.
"""

import argparse
import hashlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import benchmarks
import fsdp
import settings
from internals import feature_store, folders
from internals.coco_files import read_photos
from internals.reporting import photo_page, photo_scores
from internals.reporting.comparison import results_of
from internals.reporting.photo_scores import BLIND, LIKELIHOOD, MAIN, REPLIES, UNTRAINED, WARMED_UP, folder_name

MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
RECIPE = {
    "pairs": "--val-pairs 32",
    "filter": "--sample 512 --text-threshold 0.4 --image-threshold 0.2",
    "training": "--lora-rank 16 --lora-layers 20 --max-new-tokens 24",
    "warm-up": "--batch-size 3 --format-warmup 30 --warmup-lr 1e-3 --steps 0 --val-size 0",
    "steps": "--mirror --batch-size 12 --group-size 128 --lr 3e-4 --steps 32 --eval-every 16",
    "evaluation": "--max-new-tokens 24",
}
LIMITS = {"triplets": 400, "sugarcrepe": 200, "mmvp": 300}  # the most questions that a benchmark asks
EVALUATIONS = {REPLIES: [], BLIND: ["--blind"], LIKELIHOOD: ["--likelihood"]}  # by their folders in a run's
SEEDS = {MAIN: [0, 1, 2], "sft": [0, 1], "uniform": [0, 1], "unfiltered": [0, 1]}  # with --controls
REPORTS = ["report.html", "results.md", "scores.png"]

Command = list[str | Path]  # a script of this project, and its arguments


def commands(args: argparse.Namespace) -> Iterator[Command]:
    """What is left to do. Each command must have run before the next is asked for."""
    pairs = args.out / "pairs"
    yield ["tools/coco.py", args.folder, "--out", pairs, *flags("pairs")]
    yield ["filter_data.py", "--source", pairs / "triplets.jsonl", "--out", args.out / "hard", *flags("filter")]

    runs = [(UNTRAINED, 0), (WARMED_UP, 0), (MAIN, 0)]
    if args.controls:
        runs += [(variant, seed) for seed in range(3) for variant in SEEDS if seed in SEEDS[variant]]
    for variant, seed in dict.fromkeys(runs):
        folder = args.out / folder_name(variant, seed)
        if variant != UNTRAINED and not (folder / "model").exists():
            yield [*training(args, variant, seed), "--out", folder, "--resume"]
        yield from evaluations(args, variant, folder)


def training(args: argparse.Namespace, variant: str, seed: int) -> Command:
    """A control differs from the main recipe in one thing. All but SFT, which uses no tags, share one warm-up."""
    data = args.out / ("pairs/triplets.jsonl" if variant == "unfiltered" else "hard")
    start = args.model if variant in (WARMED_UP, "sft") else args.out / WARMED_UP / "model"
    command: Command = ["train.py", "--model", start, "--data", data, "--dtype", args.dtype, *flags("training")]
    if variant == WARMED_UP:
        return command + flags("warm-up")
    command += [*flags("steps"), "--seed", str(seed)]
    if variant == "sft":
        command += ["--method", "sft"]
    if variant == "uniform":  # it needs no validation; without --val-data, a seed deals the rows in another order
        return [*command, "--mixing", "uniform", "--val-size", "0"]
    return [*command, "--val-data", args.out / "pairs/val.jsonl"]


def evaluations(args: argparse.Namespace, variant: str, folder: Path) -> Iterator[Command]:
    paths = {"triplets": args.out / "pairs/test.jsonl"}
    if (args.out / "pairs/sugarcrepe").exists():
        paths["sugarcrepe"] = args.out / "pairs"
    wanted = [(REPLIES, name) for name in paths]
    wanted.append((LIKELIHOOD, "triplets"))
    if variant == MAIN:
        wanted += [(BLIND, name) for name in paths]
    if args.mmvp:
        paths["mmvp"] = args.mmvp
        wanted.append((REPLIES, "mmvp"))

    think = [] if variant in (UNTRAINED, "sft") else ["--think"]
    for evaluation, name in wanted:
        if name not in results_of(folder, evaluation):
            command: Command = ["evaluate.py", "--model", model_of(args, variant, folder), f"--{args.dtype}"]
            command += [*think, *EVALUATIONS[evaluation], *flags("evaluation")]
            command += ["--benchmark", f"{name}={paths[name]}", "--limit", str(LIMITS[name])]
            yield [*command, "--out", folder / evaluation]


def model_of(args: argparse.Namespace, variant: str, folder: Path) -> str | Path:
    if variant == UNTRAINED:
        return args.model
    if variant == WARMED_UP:  # exactly what GRPO starts from
        return folder / "model"
    last_step = settings.parse(["--model", args.model, *RECIPE["steps"].split()]).last_step
    return folder / f"checkpoints/step-{last_step}"  # its adapters stay apart, so bf16 does not round them away


def fastest_dtype() -> str:
    if torch.cuda.is_available():
        return "bf16" if fsdp.has_bf16(torch.device("cuda")) else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def flags(stage: str) -> Command:
    return [*RECIPE[stage].split()]


def run(command: Command, out: Path) -> None:
    script, *arguments = map(str, command)
    print(f"\npython {shlex.join([script, *arguments])}", flush=True)
    environment = {feature_store.VARIABLE: str(out / "features"), **os.environ}
    if subprocess.run([sys.executable, ROOT / script, *arguments], env=environment).returncode != 0:
        sys.exit(f"error: {script} failed. Mend the cause, then run the same command to continue")


def check_folder(folder: folders.Folder, args: argparse.Namespace) -> None:
    """Finished work is reused, so it must come from the same photos, model and recipe."""
    described = [(photo.file.name, photo.captions, photo.areas) for photo in read_photos(args.folder)]
    now = {"photos": hashlib.sha256(repr(described).encode()).hexdigest(), "model": args.model, "recipe": RECIPE}
    now["dtype"] = args.dtype
    was = folder.read().get("made_from", now)
    changed = [name for name in now if was.get(name) != now[name]]
    has_work = any(args.out.glob("*/model")) or any(args.out.glob("*/eval/results.json"))
    if changed and has_work:
        raise ValueError(f"{args.out} holds runs that differ in their {' and '.join(changed)}: choose another --out")
    folder.check(REPORTS)
    folder.update(made_from=now)


def write_reports(folder: folders.Folder) -> None:
    runs = photo_scores.find_runs(folder.path, list(SEEDS))
    tables = photo_scores.tables(runs)
    chart = photo_page.chart(runs)
    folder.write("results.md", photo_scores.markdown(tables))
    folder.write("scores.png", chart)
    folder.write("report.html", photo_page.page(folder.path, runs, tables, chart).encode("utf-8", "replace"))
    print(f"\n{photo_scores.markdown(tables)}\nThe report is in {folder.path / 'report.html'}")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    def path(typed: str) -> Path:
        return Path(typed).expanduser()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=path, metavar="DIR", help="COCO's photos and annotations, and perhaps sugarcrepe/")
    add("--out", type=path, default=Path("runs/photos"), help="the folder for everything (default: runs/photos)")
    add("--model", type=os.path.expanduser, default=MODEL, help=f"the model to train (default: {MODEL})")
    add("--dtype", choices=["bf16", "fp32"], default=fastest_dtype(), help="(default: bf16 if the hardware has it)")
    add("--controls", action="store_true", help="also run more seeds, and the paper's comparisons (default: off)")
    add("--mmvp", type=path, metavar="DIR", help="also score every model on MMVP")
    add("--report-only", action="store_true", help="report on what has finished, and run nothing (default: off)")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    try:
        if args.mmvp:  # a wrong path should be found before hours of training
            benchmarks.load("mmvp", args.mmvp, limit=1)
        with folders.claim(args.out, "photos") as folder:
            check_folder(folder, args)
            for command in [] if args.report_only else commands(args):
                run(command, args.out)
            write_reports(folder)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped: run the same command to continue")


if __name__ == "__main__":
    main()
