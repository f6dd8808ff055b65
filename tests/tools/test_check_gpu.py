"""The commands for a real GPU, at a tiny size."""

import json
import sys
from concurrent.futures import ProcessPoolExecutor

import bench
import parity
import stand_in
from cr3 import launch
from cr3.fast.gpu import graphs, layers
from helpers import FORKS, command, run_ranks, torchrun


def test_the_check_runs_under_torchrun_and_leaves_no_files(tmp_path):
    printed = command(torchrun("--nproc-per-node", 2, "tools/check_gpu.py", "--tiny", "--scratch", tmp_path))
    table = dict(line.strip("| ").split(" | ") for line in printed.splitlines() if " | " in line)
    assert table["machine"].startswith("2 x cpu") and table["qwen: gaps from the plain policy"].startswith("ok")
    assert "save" in table["cr3: seconds"] and "load" in table["cr3 --plain, resumed: seconds"]
    assert float(table["cr3: peak GB"]) > 0 and table["cr3: a step beside TRL's"].endswith("x as fast")
    assert "TRL: decoded tokens a second" in table and "validation" in table["cr3: hours for the paper's run, computed"]
    assert list(tmp_path.iterdir()) == []


def check_parity_with_seeded_faults(folder):
    stand_in.install()
    with launch.ranks() as device:
        assert [result[:3] for _, result in parity.check("qwen", folder, device)] == ["ok:", "ok:"]

        graphs.Recording.replay = lambda self: self.eager().roll(1, 0)  # each lane gets its neighbour's result
        assert parity.graphs_against_eager(str(folder), device).startswith("FAILED")

        layers.rotate = lambda x, cos, sin: x
        assert parity.against_plain(str(folder), device).startswith("FAILED")


def test_parity_passes_on_the_stand_in_and_fails_on_a_wrong_graph_or_kernel(tmp_path):
    run_ranks(1, check_parity_with_seeded_faults, tmp_path)


def test_the_benchmark_gives_both_sides_the_same_lengths(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "ProcessPoolExecutor", lambda *_: ProcessPoolExecutor(1, FORKS))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["bench.py", "--workload=long", "--tiny", f"--json={tmp_path}/bench.json"])
    bench.main()
    ours, theirs = json.loads((tmp_path / "bench.json").read_text())["long"].values()
    assert ours["length"] == theirs["length"]
    assert all(side[key] > 0 for side in (ours, theirs) for key in ("step_s", "peak_gb"))
