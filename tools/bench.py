"""Time one GRPO step of ours beside one of TRL's GRPOTrainer, each in its own process, after a warm-up step.

    pip install trl && python tools/bench.py --json bench.json
    python tools/bench.py --workload gpu          # a random Qwen2.5-VL-3B; needs an 80 GB GPU and no download
    python tools/bench.py --workload launches     # counts of the GPU's code, by tests/launches.py; needs no GPU

Both sides get the same parameters, processor, questions, precision, loss, rewards and completion lengths.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
import random_models
import scenes
import tasks
import train
from cr3 import clock, launch, outputs
from cr3.data.dataset import read_data
from cr3.data.images import load_image
from cr3.errors import reported
from cr3.model.prompts import Processor
from cr3.training import resources
from cr3.training.learner import Learner
from cr3.training.prepare import for_device
from cr3.training.settings import Settings

GROUP = 8
Figures = dict[str, float]
Marks = dict[str, float]  # when each part of TRL's latest step began or ended


@dataclass(frozen=True)
class Workload:
    model: str  # a hub name, or one of make_model's
    questions: int = 2  # one image and two images in turn
    shortest: int = 64  # completion lengths are spread evenly over this range
    longest: int = 64
    tail: int = 0  # the length of one completion in fifty
    tied: bool = False  # the one-image groups tie
    bf16: bool = False
    trl_micro_batch: int = 4

    @property
    def completions(self) -> int:
        return self.questions * GROUP

    @property
    def limit(self) -> int:
        return max(self.longest, self.tail)

    def lengths(self, count: int = 0) -> list[int]:
        count = count or self.completions
        span = self.longest - self.shortest
        spread = [self.shortest + span * n // (count - 1) for n in range(count)]
        if self.tail:
            spread[25::50] = [self.tail] * len(spread[25::50])
        return random.Random(0).sample(spread, count)

    def reward(self, row: int) -> float:
        """0 and 1 in turn, unless the group ties. `row` is a completion's index in the step."""
        question = row // GROUP
        if self.tied and question % 2 == 0:
            return 0.0
        return float(row % 2)


SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORKLOADS = {
    "headline": Workload(SMOLVLM),
    "long": Workload("small-qwen", shortest=16, longest=1024, trl_micro_batch=1),
    "tied": Workload(SMOLVLM, tied=True),
    "length-16": Workload("small-qwen", shortest=16, longest=16),
    "length-128": Workload("small-qwen", shortest=128, longest=128),
    "length-1024": Workload("small-qwen", shortest=1024, longest=1024),
    "gpu": Workload("Qwen2.5-VL-3B", questions=16, shortest=100, longest=300, bf16=True, trl_micro_batch=8),
}
WORKLOADS["gpu-tail"] = replace(WORKLOADS["gpu"], tail=1024)


def make_model(name: str, folder: Path) -> str:
    if name == "tiny":
        return random_models.save_tiny(folder, "qwen", spread=0.02)
    if name == "small-qwen":  # 3B's proportions at an eighth of its width
        text = random_models.decoder(256, 1376, 8, 4, 2, vocab_size=16384)
        tower = {"depth": 8, "hidden_size": 160, "intermediate_size": 428, "num_heads": 2}
        config = random_models.make_config("qwen", text, tower, tied=True)
        return random_models.save_random(folder, "qwen", config)
    if name in random_models.PAPER:
        config = random_models.make_config(*random_models.PAPER[name])
        with torch.device(launch.choose_device()):  # a CPU would take a minute to draw the parameters
            return random_models.save_random(folder, "qwen", config, dtype=torch.bfloat16)
    return name


def make_questions(work: Workload, folder: Path) -> list[tasks.Question]:
    file = scenes.write_scenes(folder / "scenes", work.questions)
    rows, _ = read_data(file)
    questions = []
    for number, row in enumerate(rows):
        for image in row.images:
            load_image(image).resize((512, 512)).save(image)  # type: ignore[arg-type]
        two_images, one_image, *_ = tasks.all_questions([row])
        questions.append(one_image if number % 2 == 0 else two_images)
    return questions


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


# Our side.


@dataclass(frozen=True)
class Forced(Settings):
    """Gives each step the workload's rewards."""

    work: Any = None

    @property
    def own_reward(self) -> Any:
        def rewards(texts: Sequence[Sequence[str]], *_: object) -> list[list[dict[str, float]]]:
            rows = itertools.count()
            return [
                [dict.fromkeys(("reward", "accuracy"), self.work.reward(next(rows))) for _ in each] for each in texts
            ]

        return rewards


def make_learner(settings: Settings, device: torch.device) -> Learner:
    """One whose completions stop only at their limits."""
    learner = Learner(settings, Processor(settings.model), device)
    learner.policy.stops = set()
    placeholders = list(learner.policy.processor.placeholders)

    def ban(_: object, __: object, logits: torch.Tensor) -> None:
        if torch.is_inference_mode_enabled():
            logits[..., placeholders] = -torch.inf

    if not learner.is_fast:  # as for TRL: the stock forward would look for their images
        learner.whole_copy.model.lm_head.register_forward_hook(ban)
    return learner


def run_ours(work: Workload, model: str, questions: list[tasks.Question], plain: bool) -> Figures:
    """train.grpo_step itself. Only the lengths and the rewards are forced."""
    with launch.ranks() as device:
        settings = for_device(Settings(model, dtype="bf16" if work.bf16 else "fp32", plain=plain), device)
        learner = make_learner(settings, device)
        time_step(work, learner, settings, questions)  # the warm-up
        figures = time_step(work, learner, settings, questions)
        return figures | {"peak_gb": resources.peak_memory(device) / 1e9}


def time_step(work: Workload, learner: Learner, settings: Settings, questions: list[tasks.Question]) -> Figures:
    settings = replace(Forced(**vars(settings), work=work), max_new_tokens=work.lengths())  # type: ignore[arg-type]
    seeds = range(len(questions))  # fixed, for some would give two equal completions
    clock.take()
    started = now()
    metrics, groups = train.grpo_step(learner, settings, questions, seeds, 1e-6)
    figures = {"step_s": now() - started, **clock.take()}

    completions = [tuple(completion.tokens) for group in groups for completion in group.completions]
    assert len(set(completions)) == work.completions  # the update would run equal ones once, which is less work
    assert mean(group.tied for group in groups) == (0.5 if work.tied else 0.0) and metrics["grad_norm"] > 0, metrics
    return figures | {"length": mean(map(len, completions))}


# TRL's side.


def run_trl(work: Workload, model: str, questions: list[tasks.Question], folder: str) -> Figures:
    import datasets
    import transformers
    import trl

    network = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    processor = Processor(model).stock
    processor.tokenizer.padding_side = "left"  # as TRL requires
    marks: Marks = {}
    force_generate(network, work, processor.tokenizer.eos_token_id, marks)

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert list(map(len, completion_ids)) == work.lengths()
        return [work.reward(index) for index in range(len(completion_ids))]

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks["begin"] = now()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks["end"] = now()

    config = trl_config(work, folder)
    data = datasets.Dataset.from_list(list(map(trl_row, questions)))
    trainer = trl.GRPOTrainer(network, reward, config, data, processing_class=processor, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return {
        "step_s": marks["end"] - marks["begin"],
        "prefill_s": marks["prefilled"] - marks["generating"],
        "decode_s": marks["generated"] - marks["prefilled"],
        "update_s": marks["end"] - marks["generated"],
        "length": sum(work.lengths()) / work.completions,
        "peak_gb": resources.peak_memory(network.device) / 1e9,
    }


def force_generate(network: Any, work: Workload, stop: int, marks: Marks) -> None:
    """Replace network.generate with one that stops at the workload's lengths, and marks its times."""
    generate = network.generate
    video = getattr(network.config, "video_token_id", stop)
    banned = [stop, network.config.image_token_id, video]  # a sampled placeholder crashes TRL

    def forced_generate(**inputs: Any) -> Any:
        prompt_length = inputs["input_ids"].shape[1]
        lengths = torch.tensor(work.lengths(), device=network.device)

        def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            length = ids.shape[1] - prompt_length + 1
            if length == 1:
                marks["prefilled"] = now()
            scores[:, banned] = -torch.inf
            scores[:, stop] = torch.where(lengths == length, 1e4, -torch.inf)
            return scores

        marks["generating"] = now()
        output = generate(**inputs, logits_processor=[force])
        marks["generated"] = now()
        return output

    network.generate = forced_generate


def trl_config(work: Workload, folder: str) -> Any:
    import trl

    gpu = torch.cuda.is_available()
    return trl.GRPOConfig(
        folder,
        max_steps=2,  # the first warms up
        learning_rate=1e-6,
        beta=0.0,
        loss_type="grpo",
        num_generations=GROUP,
        max_completion_length=work.limit,
        per_device_train_batch_size=work.trl_micro_batch,
        gradient_accumulation_steps=work.completions // work.trl_micro_batch,
        shuffle_dataset=False,
        gradient_checkpointing=gpu,
        bf16=work.bf16,
        use_cpu=not gpu,
        optim="adamw_torch_fused",
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )


def trl_row(question: tasks.Question) -> dict[str, Any]:
    """The question as a row of TRL's data set."""
    content = []
    images = []
    for part in question.content():
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        else:
            content.append({"type": "image"})
            images.append(load_image(part))
    message = {"role": "user", "content": content}
    return {"prompt": [message], "images": images}


# The command.


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_sides(work: Workload, sides: Sequence[str], plain: bool) -> Iterator[tuple[str, Figures]]:
    """Each side's figures, as soon as it has them."""
    with tempfile.TemporaryDirectory() as folder:
        model = in_new_process(make_model, work.model, Path(folder) / "model")
        questions = make_questions(work, Path(folder))
        if "cr3" in sides:
            yield "cr3", in_new_process(run_ours, work, model, questions, plain)
        if "trl" in sides:
            yield "trl", in_new_process(run_trl, work, model, questions, folder)


def count_launches(tiny: bool) -> Figures:
    import launches  # here, so that timing does not need the stand-in's private calls of PyTorch

    depths = (2, 2) if tiny else ()
    counts = in_new_process(launches.count, *depths)
    launches.print_counts(counts)
    return counts


def runnable_workloads() -> list[str]:
    return [name for name in WORKLOADS if torch.cuda.is_available() or not name.startswith("gpu")]


def workload_of(name: str, trl_micro_batch: int | None, tiny: bool) -> Workload:
    work = WORKLOADS[name]
    if trl_micro_batch:
        work = replace(work, trl_micro_batch=trl_micro_batch)
    if tiny:
        work = replace(work, model="tiny", questions=2, shortest=3, longest=6, tail=0)
    return work


def print_figures(name: str, side: str, figures: Figures) -> None:
    cells = [f"{key} {value:.2f}" for key, value in figures.items()]
    print(f"{name:12}{side:4}", *cells, sep="  ", flush=True)


def print_comparison(name: str, ours: Figures, theirs: Figures) -> None:
    speed = theirs["step_s"] / ours["step_s"]
    share = ours["peak_gb"] / theirs["peak_gb"]
    print(f"{name:12}{speed:.1f}x as fast, in {share:.0%} of the memory")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--workload", choices=[*WORKLOADS, "launches"], action="append", help="default: all that can be timed here")
    add("--json", type=Path, help="also write the figures here")
    add("--trl-micro-batch", type=int, choices=(1, 2, 4, 8, 16), help="default: the workload's own")
    add("--only", choices=("cr3", "trl"), help="run one side (default: both)")
    add("--plain", action="store_true", help="time the plain policy, and not the fast one (default: off)")
    add("--tiny", action="store_true", help="a tiny model, to check that the command works (default: off)")
    args = parser.parse_args()
    needs_gpu = any(name.startswith("gpu") for name in args.workload or []) and not args.tiny
    if needs_gpu and not torch.cuda.is_available():
        parser.error("the gpu workload needs a GPU; add --tiny to try the command here")
    return args


@reported()
def main() -> None:
    args = parse()
    if args.json:
        outputs.Folder(args.json.parent, "bench").check([args.json.name])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[0]  # TRL refuses more
    sides = [args.only] if args.only else ["cr3", "trl"]
    results: dict[str, Any] = {}

    def save() -> None:
        if args.json:
            outputs.write(args.json, json.dumps(results, indent=2) + "\n", "bench")

    for name in args.workload or runnable_workloads():
        if name == "launches":
            results[name] = count_launches(args.tiny)
            save()
            continue
        work = workload_of(name, args.trl_micro_batch, args.tiny)
        by_side = results.setdefault(name, {})
        for side, figures in run_sides(work, sides, args.plain):
            by_side[side] = figures
            save()
            print_figures(name, side, figures)
        if not args.only:
            print_comparison(name, by_side["cr3"], by_side["trl"])


if __name__ == "__main__":
    main()
