"""The filter on MMVP's real photos: true pairs against shuffled ones, speed beside the bare encoders, and memory.

python tools/bench_filter.py MMVP_FOLDER [flags of filter_data.py]
"""

import contextlib
import io
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

from bench import in_new_process

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import filter_data
from cr3.data.images import load_image
from cr3.data.records import Record
from cr3.evaluation import benchmarks
from cr3.training import resources
from filter_data import IMAGE_THRESHOLD, TEXT_THRESHOLD


def mmvp_rows(folder: Path) -> list[dict[str, str]]:
    """The 150 true pairs, each followed by a shuffled one. A caption is the question with that image's answer."""
    images = []
    captions = []
    for item in benchmarks.load("mmvp", folder):
        question = item.question
        asked = question.text.splitlines()[0]
        answer = item.options[question.answer]
        images.append(str(question.images[0]))
        captions.append(f"{asked} {answer}")

    rows = []
    for positive in range(0, len(images), 2):
        for offset in (1, 151):  # its own partner, then one from the other half of the benchmark
            negative = (positive + offset) % len(images)
            row = {
                "image": images[positive],
                "caption": captions[positive],
                "neg_image": images[negative],
                "neg_caption": captions[negative],
            }
            rows.append(row)
    return rows


def run(rows: list[dict[str, str]], flags: list[str]) -> None:
    """Thresholds of -1 send every pair through both encoders. Loading the models is not timed."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "rows.jsonl"
        source.write_text("\n".join(map(json.dumps, rows)))
        argv = [f"--source={source}", f"--out={folder}/out"]
        argv += ["--text-threshold=-1", "--image-threshold=-1", *flags]
        args = filter_data.parse(argv)
        sbert = filter_data.encoder("text", args.text_model)
        processor, dino = filter_data.encoder("image", args.image_model)
        ours = time_filter(argv)
        peak_gb = resources.peak_memory(dino.device) / 1e9
        lines = (args.out / "triplets.jsonl").read_text().splitlines()

    bare = time_encoders(rows, sbert, processor, dino, args.batch_size)
    print(f"{len(rows)} pairs: {ours:.1f} s, the bare encoders {bare:.1f} s ({bare / ours:.0%}), peak {peak_gb:.2f} GB")
    records = [json.loads(line) for line in lines]
    print_scores("true", records[0::2])
    print_scores("shuffled", records[1::2])


def time_filter(argv: list[str]) -> float:
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        filter_data.main(argv)
    return time.perf_counter() - started


def time_encoders(rows: list[dict[str, str]], sbert: Any, processor: Any, dino: Any, batch_size: int) -> float:
    """Seconds for the two models alone, on images that are already decoded."""
    images = []
    captions = []
    for row in rows:
        images.append(load_image(Path(row["image"])))
        images.append(load_image(Path(row["neg_image"])))
        captions += [row["caption"], row["neg_caption"]]
    pixels = processor(images=images, return_tensors="pt")["pixel_values"]  # [2n, 3, H, W]

    started = time.perf_counter()
    sbert.encode(captions, batch_size=64)
    with torch.inference_mode():
        for batch in pixels.split(2 * batch_size):
            dino(batch.to(dino.device)).pooler_output.cpu()
    return time.perf_counter() - started


def print_scores(name: str, records: list[Record]) -> None:
    text = median(record["text_score"] for record in records)
    image = median(record["image_score"] for record in records)
    passing = 0
    for record in records:
        if record["text_score"] >= TEXT_THRESHOLD and record["image_score"] >= IMAGE_THRESHOLD:
            passing += 1
    medians = f"median text {text:.2f}, image {image:.2f}"
    print(f"  {name}: {medians}; {passing} of {len(records)} pass the paper's thresholds")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    every_row = mmvp_rows(Path(sys.argv[1]))
    for count in (len(every_row) // 10, len(every_row)):
        in_new_process(run, every_row[:count], sys.argv[2:])
