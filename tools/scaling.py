"""How time and memory grow with ten times the batch, the completions and the data, and over 200 steps.

    python tools/scaling.py

Runs train.py on the benchmark's scaled-down Qwen, with a reward that never ties so that no group is skipped.
"""

import contextlib
import io
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from PIL import Image

from bench import in_new_process, make_model

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import train
from cr3.data.records import read_objects

BASE = "--steps 3 --batch-size 2 --max-new-tokens 32 --max-pixels 50176 --val-size 0 --overwrite"
CASES = {  # rows of data, and more flags
    "base": (400, ""),
    "10 x batch": (400, "--batch-size 20"),
    "10 x completion": (400, "--max-new-tokens 320"),
    "10 x data": (4000, ""),
    "200 steps": (400, "--steps 200 --max-new-tokens 8"),
}


def write_data(folder: Path, count: int) -> Path:
    """Questions of varied lengths, each about its own image of noise."""
    rng = random.Random(0)
    lines = []
    for number in range(count):
        name = f"{number}.jpg"
        noise = Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3))
        noise.resize((224, 224)).save(folder / name)
        prompt = "Which?" * rng.randint(1, 20)
        row = {"images": [name], "prompt": prompt, "answer": "A"}
        lines.append(json.dumps(row))
    file = folder / "data.jsonl"
    file.write_text("\n".join(lines))
    return file


def never_ties(completion: str, row: dict[str, Any]) -> dict[str, float]:
    return {"reward": random.random()}


def run(flags: str, out: Path) -> tuple[float, list[dict[str, Any]]]:
    """The seconds that train.py takes, and each step's metrics."""
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        train.main([*flags.split(), "--out", str(out), f"--reward={__file__}:never_ties"])
    seconds = time.perf_counter() - started
    return seconds, read_objects(out / "metrics.jsonl")


def describe(seconds: float, steps: list[dict[str, Any]]) -> str:
    step_seconds = [step["step_s"] for step in steps]
    typical = median(step_seconds[1:])  # the first step warms up
    outside = seconds - sum(step_seconds)
    shown = steps[19::60] or steps[-1:]  # steps 20, 80, 140 and 200 of a long run, or a short one's last
    peaks = ", ".join(f"{step['peak_gb']:.2f}" for step in shown)
    return f"step {typical:.2f} s, start and end {outside:.1f} s, peak {peaks} GB"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = make_model("small-qwen", folder / "model")
        for case, (count, more) in CASES.items():
            data = write_data(folder, count)
            flags = f"--model {model} --data {data} {BASE} {more}"
            seconds, steps = in_new_process(run, flags, folder / "run")
            print(f"{case:16} {describe(seconds, steps)}")


if __name__ == "__main__":
    main()
