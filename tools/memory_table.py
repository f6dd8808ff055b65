"""The memory estimate for the paper's four models at its settings, as the table in docs/training.md."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from random_models import PAPER, make_config

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import memory
from settings import Settings

CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "8 GPUs": (8, {}),
    "8 GPUs, `--beta 0.04`": (8, {"beta": 0.04}),
    "1 GPU": (1, {}),
    "1 GPU, `--lora-rank 16`": (1, {"lora_rank": 16}),
}

if __name__ == "__main__":
    settings = Settings("", dtype="bf16", recompute="on", token_budget=8192)
    print("| Model |", " | ".join(CASES), "|\n" + "|---" * (1 + len(CASES)) + "|")
    for name, (family, *rest) in PAPER.items():
        side = 504 if family == "qwen" else 448  # of each of two images, at the default --max-pixels
        shape = memory.measure(make_config(family, *rest), 2 * (side // 28) ** 2 + 110, 2 * side**2)  # type: ignore[arg-type]
        needs = [
            memory.estimate(shape, replace(settings, **more), ranks, "cuda", 1024) for ranks, more in CASES.values()
        ]
        print(f"| {name} |", " | ".join(f"{need / 1e9:.0f}" for need in needs), "|")
