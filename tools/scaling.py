"""How time and memory grow with ten times the batch, the completions and the data, and over 200 steps.

    python tools/scaling.py

Runs train.py on the benchmark's scaled-down Qwen, with a reward that never ties so that no group is skipped.
"""

import contextlib
import io
import itertools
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

BASE = "--steps 3 --batch-size 2 --max-new-tokens 32 --max-pixels 50176 --val-size 0 --overwrite"
CASES = {
    "base": (400, ""),
    "10 x batch": (400, "--batch-size 20"),
    "10 x completion": (400, "--max-new-tokens 320"),
    "10 x data": (4000, ""),
    "200 steps": (400, "--steps 200 --max-new-tokens 8"),
}


def write_data(folder: Path, count: int) -> Path:
    rng, rows = random.Random(0), []
    for n in range(count):
        Image.frombytes("RGB", (8, 8), rng.randbytes(192)).resize((224, 224)).save(folder / f"{n}.jpg")
        rows.append(json.dumps({"images": [f"{n}.jpg"], "prompt": "Which?" * rng.randint(1, 20), "answer": "A"}))
    (folder / "data.jsonl").write_text("\n".join(rows))
    return folder / "data.jsonl"


def run(flags: str, out: Path) -> tuple[float, list[dict[str, Any]]]:
    values, started = itertools.cycle([0.0, 1.0]), time.perf_counter()
    vars(train)["reward"] = lambda *_: dict.fromkeys(("reward", "accuracy"), next(values))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        train.main([*flags.split(), "--out", str(out)])
    return time.perf_counter() - started, [
        json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = make_model("small-qwen", folder / "model")
        for case, (rows, more) in CASES.items():
            seconds, steps = in_new_process(
                run, f"--model {model} --data {write_data(folder, rows)} {BASE} {more}", folder / "run"
            )
            outside = seconds - sum(step["step_s"] for step in steps)
            peaks = ", ".join(f"{step['peak_gb']:.2f}" for step in steps[19::60] or steps[-1:])
            typical = median(step["step_s"] for step in steps[1:])
            print(f"{case:16} step {typical:.2f} s, start and end {outside:.1f} s, peak {peaks} GB")
