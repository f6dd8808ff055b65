"""Running the commands: in this process, as forked ranks, or under the real torchrun."""

import contextlib
import json
import multiprocessing
import multiprocessing.forkserver
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from cr3.fast.choice import load_policy
from cr3.fast.policy import FastPolicy
from cr3.model.export import Export
from cr3.model.prompts import Processor
from cr3.training import supervised
from oracle import DEVICE

ROOT = Path(__file__).resolve().parents[1]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUICK = "--steps 4 --batch-size 4 --group-size 3 --max-new-tokens 5 --val-size 3 --eval-every 2"
QUICK += " --max-pixels 16384 --lr 1e-3"
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
FORKS = multiprocessing.get_context("forkserver")  # imports once, so that a new process starts in a moment
FORKS.set_forkserver_preload(["train", "evaluate", "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl", "pytest"])


def flags(model, data, out, more=""):
    return ["--model", str(model), "--data", str(data), "--out", str(out), *QUICK.split(), *more.split()]


def policy_of(name, processor=None, device=DEVICE, dtype=torch.float32, plain=False):
    """As a command loads it, and on the device."""
    policy = load_policy(processor or Processor(str(name)), device, dtype, plain)
    assert isinstance(policy, FastPolicy) != plain
    return policy.to(device, dtype)


def teach(learner, questions, replies, instruction, lr):
    """One step of SFT."""
    return supervised.raise_log_probs(learner, supervised.samples(learner, questions, replies, instruction), lr)


def export(target, model, processor, **remembered):
    Export(model, processor, remembered).write(target)


def random_reward(completion, answer, format_weight=1.0):
    """Stands in for rewards.score, under which a random model's groups would all tie."""
    value = float(sum(completion.encode()) % 3 == 0)
    return {"accuracy": value, "format": 0.0, "reward": value}


def train_with_random_reward(argv):
    import rewards
    import train

    original, rewards.score = rewards.score, random_reward
    try:
        train.main(argv)
    finally:
        rewards.score = original


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def as_rank(environment, log, function, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    if log:
        sys.stdout = sys.stderr = open(f"{log}-{environment['RANK']}", "w", buffering=1)  # noqa: SIM115
    function(*arguments)


def start_ranks(count, function, *arguments, log=None):
    with contextlib.chdir(ROOT):  # anywhere else, the server would preload Hugging Face's evaluate
        multiprocessing.forkserver.ensure_running()
    shared = ON_CPU | {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes = [
        FORKS.Process(target=as_rank, args=(shared | {"RANK": str(r)}, log, function, arguments)) for r in range(count)
    ]
    for process in processes:
        process.start()
    return processes


def exit_codes(processes, seconds=400):
    """A hang shows as -9."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    for process in processes:
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def run_ranks(count, function, *arguments, log=None):
    assert exit_codes(start_ranks(count, function, *arguments, log=log)) == [0] * count


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def torchrun(*arguments, nodes=""):
    launch = nodes.split() or ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)]


def command(arguments, cwd=ROOT, env=None):
    done = subprocess.run(
        list(map(str, arguments)),
        cwd=cwd,
        env=os.environ | ON_CPU | (env or {}),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def history(run):
    """The metrics that do not depend on the clock or the allocator."""
    return [{k: v for k, v in line.items() if not k.endswith(("_s", "_gb"))} for line in lines(run / "metrics.jsonl")]


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_same_run(one, other, apart_from=()):
    first, second = ([{k: line[k] for k in line if k not in apart_from} for line in history(r)] for r in (one, other))
    assert first == second and lines(one / "samples.jsonl") == lines(other / "samples.jsonl")
    torch.testing.assert_close(weights(one / "model"), weights(other / "model"), rtol=0, atol=0)


def mmvp_triplets(real_data, file, count):
    """Real photos: an MMVP pair's question with each image's right option makes the two captions."""
    from cr3.evaluation import benchmarks

    items, records = benchmarks.load("mmvp", real_data / "mmvp", 2 * count), []
    for pair in zip(items[::2], items[1::2], strict=True):
        record = {"id": pair[0].unit}
        for prefix, item in zip(("", "neg_"), pair, strict=True):
            record[prefix + "image"] = str(item.question.images[0])
            record[prefix + "caption"] = f"{item.question.text.splitlines()[0]} {item.options[item.question.answer]}"
        records.append(record)
    return write_lines(file, records)
