"""The memory estimate for the paper's four models at its settings, as the table in docs/training.md."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from random_models import PAPER, make_config

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from cr3.training import memory
from cr3.training.settings import Settings

CASES: dict[str, tuple[int, dict[str, Any]]] = {  # ranks, and changes to the settings
    "8 GPUs": (8, {}),
    "8 GPUs, `--beta 0.04`": (8, {"beta": 0.04}),
    "1 GPU": (1, {}),
    "1 GPU, `--lora-rank 16`": (1, {"lora_rank": 16}),
}


def shape_of(name: str) -> memory.Shape:
    """For a prompt of two images, at the default --max-pixels, and 110 tokens of text."""
    family, text, tower, tied = PAPER[name]
    config = make_config(family, text, tower, tied)
    side = 504 if family == "qwen" else 448
    image_tokens = (side // 28) ** 2
    return memory.measure(
        config, prompt_tokens=2 * image_tokens + 110, prompt_numbers=2 * side**2 * (6 if family == "qwen" else 3)
    )


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|")


def main() -> None:
    settings = Settings("", dtype="bf16", recompute="on", token_budget=8192)
    header = ["Model", *CASES]
    print_row(header)
    print("|---" * len(header) + "|")
    for name in PAPER:
        shape = shape_of(name)
        cells = [name]
        for ranks, changes in CASES.values():
            changed = replace(settings, **changes)
            need = memory.estimate(shape, changed, ranks, on_gpu=True)
            cells.append(f"{need / 1e9:.0f}")
        print_row(cells)


if __name__ == "__main__":
    main()
