"""Check cr3 on this machine's GPUs, and print a table to paste into a bug report. Needs no network and no weights.

    python tools/check_gpu.py                           # one 80 GB GPU, and 55 GB of disk
    torchrun --nproc-per-node 8 tools/check_gpu.py      # each GPU gets the work of one
    python tools/check_gpu.py --tiny                    # a tiny model, anywhere: checks only that the command works

It holds tiny models of each family to the stock forward (parity.py). Then a random Qwen2.5-VL-3B validates, takes two
steps, saves, and resumes with CUDA graphs. Stock generate() and TRL, if it is installed, get the same work on one GPU.
Each part has a process of its own, so one that fails or runs out of memory does not end the others.
"""

import argparse
import importlib.metadata
import importlib.util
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

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import bench
import checkpoint
import fsdp
import memory
import parity
import prepare
import train
from internals import disk
from learner import Learner
from policy import Processor
from settings import Settings
from tasks import Question

DISK_BYTES = 55_000_000_000  # the 3B in bf16, and one checkpoint of it
VALIDATION_TOKENS = 32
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


# The parts that every rank takes part in


def set_up(work: bench.Workload, folder: Path, tiny: bool) -> Job:
    """The first rank's files serve all ranks."""
    with fsdp.ranks() as device:
        if device.type == "cpu" and not tiny:
            raise OSError("there is no GPU here: add --tiny to try the command")
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        machine = f"{fsdp.world_size()} x {name}, {memory.available(device) / 1e9:.0f} GB each"

        def write_files() -> Job:
            free = shutil.disk_usage(folder).free
            if free < DISK_BYTES and not tiny:
                raise OSError(
                    f"this needs {disk.amount(DISK_BYTES)} of disk space, and {folder.parent} has {disk.amount(free)} "
                    "free: give another folder as --scratch"
                )
            model = bench.make_model(work.model, folder / "model")
            return Job(work, folder, model, bench.make_questions(work, folder), machine)

        return fsdp.on_first_rank(write_files)


def check_parity(job: Job, families: list[str]) -> list[Line]:
    with fsdp.ranks() as device:
        return [line for family in families for line in parity.check(family, job.folder / family, device)]


def train_and_save(job: Job) -> Figures:
    with fsdp.ranks() as device:
        learner = make_learner(job, device, cuda_graphs=False)
        val_s = time_validation(job, learner)
        figures = two_steps(job, learner)
        started = bench.now()
        progress = {"step": 2, "sums": fsdp.gather(sums(learner))}
        checkpoint.save(job.folder / "checkpoints", learner.state(), progress, keep=1)
        return figures | {"val_s": val_s, "save_s": bench.now() - started}


def resume_with_graphs(job: Job) -> Figures:
    with fsdp.ranks() as device:
        learner = make_learner(job, device, cuda_graphs=True)
        started = bench.now()
        progress = checkpoint.load(job.folder / "checkpoints/step-2", learner.state())
        load_s = bench.now() - started
        if fsdp.gather(sums(learner)) != progress["sums"]:
            raise RuntimeError("the parameters or Adam's state differ from those that were saved")
        return two_steps(job, learner) | {"load_s": load_s}


def make_learner(job: Job, device: torch.device, cuda_graphs: bool) -> Learner:
    batch_size = job.work.questions * fsdp.world_size()
    settings = Settings(job.model, dtype="bf16", batch_size=batch_size, max_new_tokens=job.work.longest)
    settings = prepare.for_device(replace(settings, cuda_graphs=cuda_graphs), device)
    return Learner(settings, Processor(job.model), device)


def time_validation(job: Job, learner: Learner) -> float:
    settings = replace(learner.settings, max_new_tokens=min(VALIDATION_TOKENS, job.work.longest))
    return train.validate(learner, settings, job.questions, stopping=lambda: False)["val_s"]


def two_steps(job: Job, learner: Learner) -> Figures:
    """The second one's figures, since the first warms up."""
    bench.force_train(job.work)
    for _ in range(2):
        figures = bench.time_step(job.work, learner, learner.settings, job.questions)
    device = learner.policy.device
    shape = replace(prepare.shape_of(job.questions, learner.policy.processor), val_questions=len(job.questions))
    estimate = memory.estimate(shape, learner.settings, fsdp.world_size(), device.type, job.work.longest)
    return figures | {"peak_gb": max(fsdp.gather(memory.peak(device))) / 1e9, "estimate_gb": estimate / 1e9}


def sums(learner: Learner) -> list[float]:
    """Of this rank's part of each tensor that a checkpoint holds."""
    shards = [getattr(tensor, "_local_tensor", tensor) for tensor in learner.state().values()]
    return torch.stack([shard.sum().float() for shard in shards]).tolist()


# The baselines, on one GPU


def run_generate(job: Job) -> Figures:
    """The same completions from the stock model in bf16. The second call is timed."""
    with fsdp.ranks() as device:
        stock = transformers.AutoModelForImageTextToText.from_pretrained(job.model, dtype=torch.bfloat16).to(device)
        processor = Processor(job.model).stock
        rows = [bench.trl_row(question) for question in job.questions for _ in range(bench.GROUP)]
        texts = [processor.apply_chat_template(row["prompt"], add_generation_prompt=True) for row in rows]
        images = [row["images"] for row in rows]
        inputs = processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt").to(device)
        marks: bench.Marks = {}
        bench.force_generate(stock, job.work, processor.tokenizer.eos_token_id, marks)
        for length in (2, job.work.longest):
            stock.generate(**inputs, max_new_tokens=length, do_sample=True, top_k=0)
    return {"prefill_s": marks["prefilled"] - marks["generating"], "decode_s": marks["generated"] - marks["prefilled"]}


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
            self.lines.append((title, f"{parity.FAILED}: {type(error).__name__}: {disk.describe(error)}"))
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
            estimate = f" (estimated: {figures['estimate_gb']:.1f})" if "estimate_gb" in figures else ""
            self.lines.append((f"{title}: peak GB", f"{figures['peak_gb']:.1f}{estimate}"))

    def failed(self) -> bool:
        return any(result.startswith(parity.FAILED) for _, result in self.lines)

    def markdown(self) -> str:
        lines = [f"| {title} | {result.replace('|', '/')} |" for title, result in self.lines]
        return "\n".join(["| Check | Result |", "|---|---|", *lines])


def quietly(part: Callable[..., Any], *arguments: Any) -> Any:
    transformers.logging.disable_progress_bar()
    return part(*arguments)


def describe(job: Job) -> list[Line]:
    work = job.work
    installed = [name for name in ("torch", "transformers", "trl") if importlib.util.find_spec(name)]
    completions = f"{work.questions} questions x {bench.GROUP} completions of {work.shortest} to {work.longest} tokens"
    return [
        ("machine", job.machine),
        ("versions", ", ".join(f"{name} {importlib.metadata.version(name)}" for name in installed)),
        ("work a rank", f"a random {work.model} model in bf16, {completions}"),
        ("goals", GOALS),
    ]


def compare(table: Table, job: Job, ours: dict[str, Figures]) -> None:
    leave_torchrun()
    table.time("generate()", run_generate, job)
    if not importlib.util.find_spec("trl"):
        table.lines.append(("TRL", "not installed"))
        return
    theirs = table.time("TRL", run_trl, job)
    for title, figures in ours.items():
        if theirs and figures:
            speed = theirs["step_s"] / figures["step_s"]
            table.lines.append((f"{title}: a step beside TRL's", f"{speed:.1f}x as fast"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to check that the command works")
    parser.add_argument("--scratch", type=Path, help="where its files go while it runs (default: the temporary folder)")
    args = parser.parse_args()
    if args.scratch and not args.scratch.is_dir():
        parser.error(f"--scratch {args.scratch} is not a folder")
    work = bench.workload_of("gpu", None, args.tiny)
    is_first_rank = os.environ.get("RANK", "0") == "0"

    with tempfile.TemporaryDirectory(prefix="cr3-check-", dir=args.scratch) as folder:
        try:
            job = bench.in_new_process(quietly, set_up, work, Path(folder), args.tiny)
        except OSError as error:
            sys.exit(f"error: {error}")
        table = Table(work)
        table.lines += describe(job)
        families = ["qwen"] if args.tiny else parity.FAMILIES
        table.lines += table.attempt("parity", check_parity, job, families) or []
        ours = {"cr3": table.time("cr3", train_and_save, job)}
        if ours["cr3"]:
            title = "cr3, resumed with --cuda-graphs"
            ours[title] = table.time(title, resume_with_graphs, job)
        if not is_first_rank:  # torchrun would stop the first one if this failed
            return
        compare(table, job, ours)
    print(table.markdown())
    sys.exit(table.failed())


if __name__ == "__main__":
    main()
