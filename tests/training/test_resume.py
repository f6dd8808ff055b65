"""Stopping, crashing and resuming, with real signals and real processes."""

import itertools
import os
import pickle
import pty
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pytest import approx

import rollout
import train
from commands import killed
from cr3 import fsdp
from cr3.stored.runs import checkpoints_of
from cr3.training.learner import Learner
from cr3.training.run import Run
from helpers import (
    ON_CPU,
    ROOT,
    assert_same_run,
    exit_codes,
    flags,
    history,
    run_ranks,
    start_ranks,
    torchrun,
    train_with_random_reward,
    wait_for,
)

LONG = "--val-size 7 --steps 7 --format-warmup 1 --resume"


def logged(run):
    return (run / "metrics.jsonl").read_text().count('"phase"') if (run / "metrics.jsonl").exists() else 0


def signal_after(step, number, argv):
    """The last rank gets the signal once that step has changed the weights."""
    original = Run.record_step

    def record_step(run, at, *rest):
        if at == step and fsdp.rank() == fsdp.world_size() - 1:
            os.kill(os.getpid(), number)
        original(run, at, *rest)

    Run.record_step = record_step
    train_with_random_reward(argv)


@pytest.mark.parametrize(
    ("family", "count", "number", "step", "more"),
    [
        ("qwen", 1, signal.SIGINT, 4, "--beta 0.1 --updates-per-rollout 2"),
        ("smolvlm", 1, signal.SIGHUP, 3, "--freeze-vision --mirror"),  # a validation is due after step 3
        ("internvl", 2, signal.SIGTERM, 4, "--beta 0.1 --dtype bf16"),
        ("qwen", 2, signal.SIGTERM, 5, "--lora-rank 2 --beta 0.1 --format-warmup 0"),
    ],
)
def test_a_signal_saves_and_the_resumed_run_is_bit_for_bit_the_same(
    tiny, scene_file, tmp_path, family, count, number, step, more
):
    whole, parts = (flags(tiny(family, tied=True), scene_file, tmp_path / name, f"{LONG} {more}") for name in "ab")
    run_ranks(count, train_with_random_reward, whole)
    assert exit_codes(start_ranks(count, signal_after, step, number, parts)) == [130] * count
    assert max(checkpoints_of(tmp_path / "b")) == step
    run_ranks(count, train_with_random_reward, parts)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert len({str(line["mix"]) for line in history(tmp_path / "a") if "mix" in line}) > 1


def signal_inside(place, call, argv):
    """The last rank gets it in that call of this function. In sampling it must not wait for the call to end."""
    owner = {"draw": rollout, "token_stats": Learner}[place]
    original, calls = getattr(owner, place), itertools.count(1)

    def signalled(*arguments):
        if next(calls) == call and fsdp.rank() == fsdp.world_size() - 1:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(1000 * (place == "draw"))
        return original(*arguments)

    setattr(owner, place, signalled)
    train_with_random_reward(argv)


@pytest.mark.parametrize(
    ("count", "place", "call", "more", "saved"),
    [
        (1, "draw", 12, "", 2),
        (2, "draw", 12, "--dtype bf16", 2),
        (2, "token_stats", 3, "--token-budget 8192", 2),
        (1, "token_stats", 4, "--token-budget 8192 --updates-per-rollout 2", 2),  # it has stepped, so it goes on
    ],
)
def test_a_signal_inside_a_step_saves_the_last_whole_one(tiny, scene_file, tmp_path, count, place, call, more, saved):
    whole, parts = (flags(tiny("qwen"), scene_file, tmp_path / name, f"--val-size 0 --resume {more}") for name in "ab")
    run_ranks(count, train_with_random_reward, whole)
    assert exit_codes(start_ranks(count, signal_inside, place, call, parts), seconds=90) == [130] * count
    assert list(checkpoints_of(tmp_path / "b")) == [saved] == [logged(tmp_path / "b")]
    run_ranks(count, train_with_random_reward, parts)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def lose_the_reader(connect, number, argv):
    """In step 2, as the signal comes. Without a signal, the run must go on."""
    reader, writer = connect()
    for descriptor in (1, 2):
        os.dup2(writer, descriptor)
    original = Run.record_step

    def record_step(run, step, *rest):
        if step == 2:
            os.close(reader)
            os.kill(os.getpid(), number)
            print("a line of the user's own", flush=True)
            print("and another", file=sys.stderr)
        original(run, step, *rest)

    Run.record_step = record_step
    train_with_random_reward(argv)


@pytest.mark.parametrize(
    ("connect", "number", "code", "saved"),
    [(os.pipe, signal.SIGINT, 130, 2), (pty.openpty, signal.SIGHUP, 130, 2), (os.pipe, 0, 0, 4)],
)
def test_a_run_whose_output_has_no_reader_loses_nothing(tiny, scene_file, tmp_path, connect, number, code, saved):
    argv = flags(tiny("qwen"), scene_file, tmp_path, "--val-size 0")
    assert exit_codes(start_ranks(1, lose_the_reader, connect, number, argv)) == [code]
    assert list(checkpoints_of(tmp_path)) == [saved]


def under_nohup(argv):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal_after(2, signal.SIGHUP, argv)


def test_under_nohup_a_closed_terminal_stops_nothing(tiny, scene_file, tmp_path):
    run_ranks(1, under_nohup, flags(tiny("qwen"), scene_file, tmp_path, "--val-size 0"))
    assert logged(tmp_path) == 4


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 3)])
def test_a_checkpoint_resumes_on_another_number_of_ranks(tiny, scene_file, tmp_path, before, after):
    more = "--steps 7 --resume --method sft"  # no sampling, where a rounding error could change a token
    whole, parts = (flags(tiny("qwen", tied=True), scene_file, tmp_path / name, more) for name in "ab")
    run_ranks(1, train_with_random_reward, whole)
    exit_codes(start_ranks(before, signal_after, 4, signal.SIGTERM, parts))
    assert logged(tmp_path / "b") == 4
    run_ranks(after, train_with_random_reward, parts)
    one, other = ([line.get("grad_norm", 0) for line in history(tmp_path / name)] for name in "ab")
    assert other == approx(one, rel=1e-3)


def test_kill_9_at_many_moments(tiny, scene_file, tmp_path):
    whole, parts = (
        flags(tiny("qwen"), scene_file, tmp_path / name, f"{LONG} --steps 16 --save-every 1 --keep 1 --val-size 0")
        for name in "ab"
    )
    run_ranks(1, train_with_random_reward, whole)
    run = tmp_path / "b"
    for count, ending, left in [  # before the count-th change to a path with this ending, and what then lies there
        (1, "metrics.jsonl", "config.json"),
        (3, "cr3-partial-step/__0_0.distcp", "checkpoints/cr3-partial-step"),
        (3, ".metadata.tmp", "checkpoints/cr3-partial-step/__0_0.distcp"),
        (2, "cr3-partial-step/progress.json", "checkpoints/cr3-partial-step/.metadata"),
        (1, "cr3-partial-step/cr3-partial-.cr3-checkpoint.json", "checkpoints/cr3-partial-step/checksums.json"),
        (1, "step-3/progress.json", "checkpoints/step-4/progress.json"),  # before the older one is pruned
        (1, "step-4/__0_0.distcp", "checkpoints/step-4"),  # halfway through that
        (9, "metrics.jsonl", "checkpoints"),
        (2, "samples.jsonl", "checkpoints"),
        (1, "model/cr3-partial-.cr3-export.json", "checkpoints/step-17"),
    ]:
        assert exit_codes(start_ranks(1, killed, (run, count, ending), train_with_random_reward, parts)) == [-9], ending
        assert (run / left).exists(), ending
        if (run / "metrics.jsonl").exists():
            with open(run / "metrics.jsonl", "a") as file:
                file.write('{"step": 99, "to')
    run_ranks(1, train_with_random_reward, parts)
    assert_same_run(tmp_path / "a", run)
    assert os.listdir(run / "checkpoints") == ["step-17"] and not list(run.glob("*partial*"))


def with_a_full_disk(argv):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if os.environ["RANK"] == str(int(os.environ["WORLD_SIZE"]) - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))  # the kernel now fails any longer write
    train_with_random_reward(argv)


@pytest.mark.parametrize("count", [1, 2])
def test_a_failed_write_leaves_the_last_checkpoint_good(tiny, scene_file, tmp_path, count):
    whole, parts = (
        flags(tiny("qwen"), scene_file, tmp_path / name, f"{LONG} --save-every 2 --keep 1") for name in "ab"
    )
    run_ranks(count, train_with_random_reward, whole)
    exit_codes(start_ranks(count, signal_after, 2, signal.SIGTERM, parts))
    assert exit_codes(start_ranks(count, with_a_full_disk, parts, log=tmp_path / "log")) == [1] * count
    assert "Earlier checkpoints are intact" in (tmp_path / "log-0").read_text()
    assert sorted(os.listdir(tmp_path / "b/checkpoints")) == ["step-1", "step-2"]  # the best, and the last
    run_ranks(count, train_with_random_reward, parts)
    assert_same_run(tmp_path / "a", tmp_path / "b")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_a_checkpoint_runs_no_code_from_it(tiny, scene_file, tmp_path):
    argv = flags(tiny("qwen"), scene_file, tmp_path / "run", "--steps 1 --resume")
    train.main(argv)
    folder = tmp_path / "run/checkpoints/step-1"
    shutil.copytree(folder, tmp_path / "good")
    for file in (".metadata", "__0_0.distcp"):
        (folder / file).write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
        with pytest.raises(SystemExit, match="cannot load .*step-1"):
            train.main(argv)
        assert not (tmp_path / "ran").exists()
        shutil.copy(tmp_path / "good" / file, folder)


def test_torchrun_restarts_a_killed_rank_and_passes_on_sigterm(tiny, scene_file, tmp_path):
    run, argv = (
        tmp_path / "run",
        flags(tiny("qwen"), scene_file, tmp_path / "run", "--steps 5000 --save-every 3 --overwrite"),
    )
    agent = subprocess.Popen(
        torchrun("--nproc-per-node", 2, "--max-restarts", 1, "train.py", *argv), cwd=ROOT, env=os.environ | ON_CPU
    )
    try:
        wait_for(lambda: logged(run) >= 4)
        worker = subprocess.check_output(["pgrep", "-P", str(agent.pid)]).split()[-1]
        first_line = (run / "metrics.jsonl").read_text().splitlines()[0]  # holds a time, so no two are equal
        os.kill(int(worker), signal.SIGKILL)
        reached = logged(run)
        wait_for(lambda: logged(run) >= reached + 5)
    finally:
        agent.terminate()
        agent.wait(100)
    steps = [line["step"] for line in history(run) if "phase" in line]
    assert steps == list(range(1, len(steps) + 1))
    assert (run / "metrics.jsonl").read_text().startswith(first_line)  # the restart resumed, despite --overwrite
    assert max(checkpoints_of(run)) == len(steps)
