"""Check cr3 on this machine's GPUs, and print a table to paste into a bug report. Needs no network and no weights.

    python tools/check_gpu.py                           # one 80 GB GPU, and 55 GB of disk
    torchrun --nproc-per-node 8 tools/check_gpu.py      # each GPU gets the work of one
    python tools/check_gpu.py --tiny                    # a tiny model, anywhere: checks only that the command works

It holds tiny models of each family to the plain policy (tests/parity.py). Then a random Qwen2.5-VL-3B, with train.py's
default flags, takes steps whose completions have a tail to 1,024 tokens, validates and saves. The plain policy
resumes from that. TRL, if it is installed, gets the same work on one GPU.
Each part has a process of its own, so one that fails or runs out of memory does not end the others.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import itertools
import math
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
import bench
import parity
import train
from cr3 import fsdp, launch
from cr3.errors import UserError, first_line, reported
from cr3.model import checkpoint
from cr3.model.prompts import Processor
from cr3.training import prepare, resources
from cr3.training.learner import Learner
from cr3.training.settings import Settings
from forced_replies import forced_replies
from tasks import Question

DISK_BYTES = 55_000_000_000  # the 3B in bf16, and one checkpoint of it
VAL_REPEATS = 24  # of a step's questions
PAPER_STEPS = 1119  # one pass over 17,900 triplets
PAPER_VAL_QUESTIONS = 3000
GOALS = "a step 4 times as fast as TRL's, and 10,000 decoded tokens a second on an H100"

Figures = dict[str, Any]
Line = tuple[str, str]  # what was checked, and the result


@dataclass(frozen=True)
class Job:
    """What every part is given."""

    work: bench.Workload
    folder: Path
    model: str
    questions: list[Question]
    machine: str
    ranks: int


# The parts that every rank takes part in


def set_up(work: bench.Workload, folder: Path, tiny: bool) -> Job:
    """The first rank's files serve all ranks."""
    with launch.ranks() as device:
        if device.type == "cpu" and not tiny:
            raise UserError("there is no GPU here: add --tiny to try the command")
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        machine = f"{fsdp.world_size()} x {name}, {resources.free_memory(device) / 1e9:.0f} GB free on each"

        def write_files() -> Job:
            free = shutil.disk_usage(folder).free
            if free < DISK_BYTES and not tiny:
                raise UserError(
                    f"this needs {resources.amount(DISK_BYTES)} of disk space, and {folder.parent} has "
                    f"{resources.amount(free)} free: give another folder as --scratch"
                )
            model = bench.make_model(work.model, folder / "model")
            return Job(work, folder, model, bench.make_questions(work, folder), machine, fsdp.world_size())

        return fsdp.on_first_rank(write_files)


def check_parity(job: Job, families: list[str]) -> list[Line]:
    with launch.ranks() as device:
        return [line for family in families for line in parity.check(family, job.folder / family, device)]


def train_and_save(job: Job) -> Figures:
    with launch.ranks() as device:
        learner, settings = make_learner(job, device, plain=False)
        figures = steps(job, learner, settings, count=3) | {"val_s": time_validation(job, learner, settings)}
        figures["peak_gb"] = peak_gb(device)
        figures["graphs"] = bool(learner.graphs and learner.graphs.recordings)
        started = bench.now()
        checkpoint.save(job.folder / "checkpoints/step-2", learner.state(), {"sums": fsdp.gather(sums(learner))})
        return figures | {"save_s": bench.now() - started}


def resume_plainly(job: Job) -> Figures:
    with launch.ranks() as device:
        learner, settings = make_learner(job, device, plain=True)
        started = bench.now()
        progress = checkpoint.load(job.folder / "checkpoints/step-2", learner.state())
        load_s = bench.now() - started
        if fsdp.gather(sums(learner)) != progress["sums"]:
            raise RuntimeError("the parameters or Adam's state differ from those that were saved")
        figures = steps(job, learner, settings, count=1)
        return figures | {"load_s": load_s, "peak_gb": peak_gb(device)}


def make_learner(job: Job, device: torch.device, plain: bool) -> tuple[Learner, Settings]:
    """As train.py would make it."""
    batch_size = job.work.questions * fsdp.world_size()
    settings = Settings(job.model, dtype="bf16", batch_size=batch_size, max_new_tokens=job.work.limit, plain=plain)
    processor = Processor(job.model)
    settings = prepare.fit_in_memory(settings, processor, resources.measure(processor.config, 0, 0, False), device)
    return bench.make_learner(settings, device), settings


def steps(job: Job, learner: Learner, settings: Settings, count: int) -> Figures:
    """The last one's figures. The others warm up, and record the graphs."""
    return [bench.time_step(job.work, learner, settings, job.questions) for _ in range(count)][-1]


def time_validation(job: Job, learner: Learner, settings: Settings) -> float:
    """With lengths like a step's. Each question has its own words, but they share a step's images."""
    asked = job.questions * VAL_REPEATS * fsdp.world_size()
    questions = [replace(question, parts=(*question.parts, f" {n}")) for n, question in enumerate(asked)]
    started = bench.now()
    with forced_replies(itertools.cycle(job.work.lengths(len(questions))), []):
        train.validate(learner, settings, questions)
    return bench.now() - started


def peak_gb(device: torch.device) -> float:
    return max(fsdp.gather(resources.peak_memory(device))) / 1e9


def paper_hours(job: Job, figures: Figures) -> str:
    """Computed from the times above. On several ranks it is an upper bound: each did the work of a whole step."""
    validations = math.ceil(PAPER_STEPS / Settings.eval_every) + 1
    a_validation = figures["val_s"] * PAPER_VAL_QUESTIONS / (len(job.questions) * VAL_REPEATS * job.ranks)
    seconds = {
        f"{PAPER_STEPS:,} steps": PAPER_STEPS * figures["step_s"],
        "validation": validations * a_validation,
        "saving": math.ceil(PAPER_STEPS / Settings.save_every) * figures["save_s"],
    }
    parts = ", ".join(f"{name} {value / 3600:.2f}" for name, value in seconds.items())
    return f"{'at most ' * (job.ranks > 1)}{sum(seconds.values()) / 3600:.1f} ({parts})"


def sums(learner: Learner) -> list[float]:
    """Of this rank's part of each tensor that a checkpoint holds."""
    shards = [getattr(tensor, "_local_tensor", tensor) for tensor in learner.state().values()]
    return torch.stack([shard.sum().float() for shard in shards]).tolist()


# The baseline, on one GPU


def run_trl(job: Job) -> Figures:
    return bench.run_trl(job.work, job.model, job.questions, str(job.folder / "trl"))


def leave_torchrun() -> None:
    """Later processes see one GPU and no other rank."""
    for name in "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split():
        os.environ.pop(name, None)
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


# The table


class Table:
    def __init__(self, work: bench.Workload) -> None:
        self.tokens = sum(work.lengths())
        self.lines: list[Line] = []

    def attempt(self, title: str, part: Callable[..., Any], *arguments: Any) -> Any:
        """The part's result, or None, and a line, if it fails."""
        print(f"{title} ...", file=sys.stderr, flush=True)
        try:
            return bench.in_new_process(quietly, part, *arguments)
        except Exception as error:
            traceback.print_exception(error)
            self.lines.append((title, f"{parity.FAILED}: {type(error).__name__}: {first_line(error)}"))
            return None

    def time(self, title: str, part: Callable[[Job], Figures], job: Job) -> Figures:
        figures = self.attempt(title, part, job) or {}
        if figures:
            self.add_figures(title, figures)
        return figures

    def add_figures(self, title: str, figures: Figures) -> None:
        seconds = [f"{key.removesuffix('_s')} {value:.2f}" for key, value in figures.items() if key.endswith("_s")]
        self.lines.append((f"{title}: seconds", ", ".join(seconds)))
        self.lines.append((f"{title}: decoded tokens a second", f"{self.tokens / figures['decode_s']:,.0f}"))
        if "peak_gb" in figures:
            self.lines.append((f"{title}: peak GB", f"{figures['peak_gb']:.1f}"))

    def failed(self) -> bool:
        return any(result.startswith(parity.FAILED) for _, result in self.lines)

    def markdown(self) -> str:
        lines = [f"| {title} | {result.replace('|', '/')} |" for title, result in self.lines]
        return "\n".join(["| Check | Result |", "|---|---|", *lines])


def quietly(part: Callable[..., Any], *arguments: Any) -> Any:
    transformers.logging.disable_progress_bar()
    with contextlib.redirect_stdout(sys.stderr):
        return part(*arguments)


def describe(job: Job) -> list[Line]:
    work = job.work
    installed = [name for name in ("torch", "transformers", "trl") if importlib.util.find_spec(name)]
    completions = f"{work.questions} questions x {bench.GROUP} completions of {work.shortest} to {work.longest} tokens"
    completions += f", and one in fifty of {work.tail}" * bool(work.tail)
    return [
        ("machine", job.machine),
        ("versions", ", ".join(f"{name} {importlib.metadata.version(name)}" for name in installed)),
        ("work a rank", f"a random {work.model} model in bf16, {completions}"),
        ("goals", GOALS),
    ]


def compare(table: Table, job: Job, ours: dict[str, Figures]) -> None:
    leave_torchrun()
    if not importlib.util.find_spec("trl"):
        table.lines.append(("TRL", "not installed"))
        return
    theirs = table.time("TRL", run_trl, job)
    for title, figures in ours.items():
        if theirs and figures:
            speed = theirs["step_s"] / figures["step_s"]
            table.lines.append((f"{title}: a step beside TRL's", f"{speed:.1f}x as fast"))


@reported()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to check that the command works")
    parser.add_argument("--scratch", type=Path, help="where its files go while it runs (default: the temporary folder)")
    args = parser.parse_args()
    if args.scratch and not args.scratch.is_dir():
        parser.error(f"--scratch {args.scratch} is not a folder")
    work = bench.workload_of("gpu-tail", None, args.tiny)
    is_first_rank = os.environ.get("RANK", "0") == "0"

    with tempfile.TemporaryDirectory(prefix="cr3-check-", dir=args.scratch) as folder:
        job = bench.in_new_process(quietly, set_up, work, Path(folder), args.tiny)
        table = Table(work)
        table.lines += describe(job)
        families = ["qwen"] if args.tiny else parity.FAMILIES
        table.lines += table.attempt("parity", check_parity, job, families) or []
        ours = {"cr3": table.time("cr3", train_and_save, job)}
        if ours["cr3"]:
            table.lines.append(("cr3: CUDA graphs", "replayed" if ours["cr3"]["graphs"] else "not used"))
            table.lines.append(("cr3: hours for the paper's run, computed", paper_hours(job, ours["cr3"])))
            ours["cr3 --plain, resumed"] = table.time("cr3 --plain, resumed", resume_plainly, job)
        if not is_first_rank:  # torchrun would stop the first one if this failed
            return
        compare(table, job, ours)
    print(table.markdown())
    sys.exit(table.failed())


if __name__ == "__main__":
    main()
