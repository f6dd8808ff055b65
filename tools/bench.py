"""Time one GRPO step of ours beside one of TRL's GRPOTrainer, each in its own process, after a warm-up step.

    pip install trl && python tools/bench.py --json bench.json
    python tools/bench.py --workload gpu          # random-weight Qwen2.5-VL-3B; needs an 80 GB GPU and no download

Both sides get the same weights, processor, questions, precision, loss, rewards and completion lengths.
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
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import fsdp
import memory
import random_models
import scenes
import tasks
import train
from learner import Learner
from policy import Processor
from prepare import for_device
from rollout import rollout
from settings import Settings

GROUP = 8
Figures = dict[str, float]


@dataclass(frozen=True)
class Workload:
    model: str  # a hub name, or one of make_model's
    questions: int = 2  # one image and two images in turn
    shortest: int = 64  # completion lengths are spread evenly over this range
    longest: int = 64
    tied: bool = False  # the one-image groups tie
    bf16: bool = False
    trl_micro_batch: int = 4

    def lengths(self) -> list[int]:
        count = self.questions * GROUP
        spread = [self.shortest + (self.longest - self.shortest) * i // (count - 1) for i in range(count)]
        return random.Random(0).sample(spread, count)

    def reward(self, row: int) -> float:
        return 0.0 if self.tied and row // GROUP % 2 == 0 else float(row % 2)


SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORKLOADS = {
    "headline": Workload(SMOLVLM),
    "long": Workload("small-qwen", shortest=16, longest=1024, trl_micro_batch=1),
    "tied": Workload(SMOLVLM, tied=True),
    **{f"length-{n}": Workload("small-qwen", shortest=n, longest=n) for n in (16, 128, 1024)},
    "gpu": Workload("Qwen2.5-VL-3B", questions=16, shortest=100, longest=300, bf16=True, trl_micro_batch=8),
}


def make_model(name: str, folder: Path) -> str:
    if name == "tiny":
        return random_models.save_tiny(folder, "qwen", spread=0.02)
    if name == "small-qwen":  # 3B's proportions at an eighth of its width
        text = random_models.decoder(256, 1376, 8, 4, 2, vocab_size=16384)
        tower = {"depth": 8, "hidden_size": 160, "intermediate_size": 428, "num_heads": 2}
        return random_models.save_random(folder, "qwen", random_models.make_config("qwen", text, tower, True))
    if name in random_models.PAPER:
        config = random_models.make_config(*random_models.PAPER[name])
        return random_models.save_random(folder, "qwen", config, dtype=torch.bfloat16)
    return name


def make_questions(work: Workload, folder: Path) -> list[tasks.Question]:
    rows, _ = tasks.read_data(scenes.write_scenes(folder / "scenes", work.questions))
    for image in (image for row in rows for image in row.images):
        tasks.load_image(image).resize((512, 512)).save(image)  # type: ignore[arg-type]
    return [tasks.all_questions([row])[1 - n % 2] for n, row in enumerate(rows)]


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def matmul_rate(device: torch.device, bf16: bool) -> float:
    """The best FLOP/s of a few large matrix products."""
    size = 8192 if device.type == "cuda" else 1536
    matrix, best = torch.randn(size, size, device=device, dtype=torch.bfloat16 if bf16 else torch.float32), 0.0
    for _ in range(8):
        started = now()
        matrix @ matrix
        best = max(best, 2 * size**3 / (now() - started))
    return best


def run_ours(work: Workload, model: str, questions: list[tasks.Question], compile: bool) -> Figures:
    """train.grpo_step itself. Only the lengths, the last tokens and the rewards are forced."""
    rows, flops = itertools.cycle(range(work.questions * GROUP)), 0

    def count(layer: Any, inputs: Any, output: torch.Tensor) -> None:  # linear layers only, and nothing recomputed
        nonlocal flops
        if isinstance(layer, torch.nn.Linear) and torch._C._current_graph_task_id() == -1:
            flops += 2 * layer.in_features * output.numel() * (3 if output.requires_grad else 1)

    def forced_rollout(policy: Any, prompts: Any, _: int, *rest: Any) -> Any:
        policy.stops = set()
        groups = rollout(policy, prompts, work.lengths(), *rest)
        for group in groups:  # the update would run equal completions once, which is less work than TRL is given
            for n, completion in enumerate(group):
                completion.tokens[-1] = 100 + n
        return groups

    vars(train).update(rollout=forced_rollout, reward=lambda *_: {"reward": work.reward(next(rows))})
    with fsdp.ranks() as device:
        settings = Settings(model, dtype="bf16" if work.bf16 else "fp32", compile=compile)
        learner = Learner(settings := for_device(settings, device), Processor(model), device)

        def step(compile: bool = compile) -> Figures:
            started = now()
            seeds = [random.getrandbits(63) for _ in questions]
            metrics, _ = train.grpo_step(learner, replace(settings, compile=compile), questions, seeds, 1e-6)
            assert metrics["tied_groups"] == work.tied / 2 and metrics["grad_norm"] > 0, metrics
            return {
                "step_s": now() - started,
                **{k: metrics[k] for k in ("prefill_s", "decode_s", "update_s", "length")},
            }

        with torch.nn.modules.module.register_module_forward_hook(count):
            step(compile=False)
        if compile:
            step()
        figures = step() | {"peak_gb": memory.peak(device) / 1e9}
        return figures | {"matmul_share": flops / figures["step_s"] / matmul_rate(device, work.bf16)}


def run_trl(work: Workload, model: str, questions: list[tasks.Question], folder: str) -> Figures:
    import datasets
    import transformers
    import trl

    network = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    processor, gpu = Processor(model).stock, torch.cuda.is_available()
    processor.tokenizer.padding_side = "left"  # as TRL requires
    stop, config = processor.tokenizer.eos_token_id, network.config
    banned = [stop, config.image_token_id, getattr(config, "video_token_id", stop)]  # a sampled placeholder crashes TRL
    marks: dict[str, float] = {}
    generate = network.generate

    def forced_generate(**inputs: Any) -> Any:
        def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            length = ids.shape[1] - inputs["input_ids"].shape[1] + 1
            if length == 1:
                marks["prefilled"] = now()
            scores[:, banned] = -torch.inf
            scores[:, stop] = torch.where(lengths == length, 1e4, -torch.inf)
            return scores

        lengths, marks["generating"] = torch.tensor(work.lengths(), device=network.device), now()
        output = generate(**inputs, logits_processor=[force])
        marks["generated"] = now()
        return output

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert list(map(len, completion_ids)) == work.lengths()
        return [work.reward(row) for row in range(len(completion_ids))]

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks["begin"] = now()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks["end"] = now()

    def record(question: tasks.Question) -> dict[str, Any]:
        parts = question.content(think=True)
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        return {
            "prompt": [{"role": "user", "content": content}],
            "images": [p for p in parts if not isinstance(p, str)],
        }

    network.generate = forced_generate
    arguments = trl.GRPOConfig(
        folder, max_steps=2, learning_rate=1e-6, beta=0.0, loss_type="grpo", num_generations=GROUP,
        max_completion_length=work.longest, per_device_train_batch_size=work.trl_micro_batch,
        gradient_accumulation_steps=work.questions * GROUP // work.trl_micro_batch, shuffle_dataset=False,
        gradient_checkpointing=gpu, bf16=work.bf16, use_cpu=not gpu, optim="adamw_torch_fused",
        report_to="none", save_strategy="no", logging_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    data = datasets.Dataset.from_list([record(question) for question in questions])
    trainer = trl.GRPOTrainer(network, reward, arguments, data, processing_class=processor, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return {
        "step_s": marks["end"] - marks["begin"],
        "prefill_s": marks["prefilled"] - marks["generating"],
        "decode_s": marks["generated"] - marks["prefilled"],
        "update_s": marks["end"] - marks["generated"],
        "length": sum(work.lengths()) / len(work.lengths()),
        "peak_gb": memory.peak(network.device) / 1e9,
    }


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="default: all that this machine can run")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--trl-micro-batch", type=int, choices=(1, 2, 4, 8, 16), help="default: the workload's own")
    parser.add_argument("--only", choices=("cr3", "trl"), help="run one side (default: both)")
    parser.add_argument("--compile", action="store_true", help="compile our decode step (default: off)")
    parser.add_argument(
        "--tiny", action="store_true", help="a tiny model, to check that the command works (default: off)"
    )
    args = parser.parse_args()
    if args.workload and "gpu" in args.workload and not (args.tiny or torch.cuda.is_available()):
        parser.error("the gpu workload needs a GPU; add --tiny to try the command here")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # TRL refuses more
    results: dict[str, dict[str, Figures]] = {}
    for name in args.workload or [name for name in WORKLOADS if name != "gpu" or torch.cuda.is_available()]:
        work = replace(WORKLOADS[name], **({"trl_micro_batch": args.trl_micro_batch} if args.trl_micro_batch else {}))  # type: ignore[arg-type]
        work = replace(work, model="tiny", questions=2, shortest=2, longest=6) if args.tiny else work
        with tempfile.TemporaryDirectory() as folder:
            model, questions = (
                in_new_process(make_model, work.model, Path(folder) / "model"),
                make_questions(work, Path(folder)),
            )
            sides: dict[str, tuple[Callable[..., Figures], Any]] = {
                "cr3": (run_ours, args.compile),
                "trl": (run_trl, folder),
            }
            for side in [args.only] if args.only else sides:
                figures = in_new_process(sides[side][0], work, model, questions, sides[side][1])
                results.setdefault(name, {})[side] = figures
                if args.json:
                    args.json.write_text(json.dumps(results, indent=2) + "\n")
                print(
                    f"{name:12}{side:4}",
                    *(f"{key} {value:.2f}" for key, value in figures.items()),
                    sep="  ",
                    flush=True,
                )
        if not args.only:
            ours, theirs = results[name].values()
            speed, share = theirs["step_s"] / ours["step_s"], ours["peak_gb"] / theirs["peak_gb"]
            print(f"{name:12}{speed:.1f}x as fast, in {share:.0%} of the memory")


if __name__ == "__main__":
    main()
