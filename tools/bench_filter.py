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

import torch

from bench import in_new_process

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import benchmarks
import filter_data
import memory
import tasks


def mmvp_rows(folder: Path) -> list[dict[str, str]]:
    """The 150 true pairs, each followed by a shuffled one. A caption is the question with that image's answer."""
    items = benchmarks.load("mmvp", folder)
    sides = [
        (str(i.question.images[0]), f"{i.question.text.splitlines()[0]} {i.options[i.question.answer]}") for i in items
    ]
    keys = ("image", "caption", "neg_image", "neg_caption")
    pairs = [(n, (n + step) % len(sides)) for n in range(0, len(sides), 2) for step in (1, 151)]
    return [dict(zip(keys, sides[a] + sides[b], strict=True)) for a, b in pairs]


def run(rows: list[dict[str, str]], flags: list[str]) -> None:
    """Thresholds of -1 send every pair through both encoders. Loading the models is not timed."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder) / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        argv = [f"--source={source}", f"--out={folder}/out", "--text-threshold=-1", "--image-threshold=-1", *flags]
        args = filter_data.parse(argv)
        sbert, (processor, dino) = (
            filter_data.encoder("text", args.text_model),
            filter_data.encoder("image", args.image_model),
        )
        started = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            filter_data.main(argv)
        ours, peak = time.perf_counter() - started, memory.peak(dino.device)
        records = [json.loads(line) for line in (args.out / "triplets.jsonl").read_text().splitlines()]

    images = [tasks.load_image(Path(row[key])) for row in rows for key in ("image", "neg_image")]
    pixels, started = processor(images=images, return_tensors="pt")["pixel_values"], time.perf_counter()
    sbert.encode([row[key] for row in rows for key in ("caption", "neg_caption")], batch_size=64)
    with torch.inference_mode():
        for batch in pixels.split(2 * args.batch_size):
            dino(batch.to(dino.device)).pooler_output.cpu()
    bare = time.perf_counter() - started
    print(
        f"{len(rows)} pairs: {ours:.1f} s, the bare encoders {bare:.1f} s ({bare / ours:.0%}), peak {peak / 1e9:.2f} GB"
    )
    for name, part in (("true", records[0::2]), ("shuffled", records[1::2])):
        text, image = (median(record[key] for record in part) for key in ("text_score", "image_score"))
        passing = sum(record["text_score"] >= 0.7 and record["image_score"] >= 0.75 for record in part)
        print(
            f"  {name}: median text {text:.2f}, image {image:.2f}; {passing} of {len(part)} pass the paper's thresholds"
        )


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    every_row = mmvp_rows(Path(sys.argv[1]))
    for count in (len(every_row) // 10, len(every_row)):
        in_new_process(run, every_row[:count], sys.argv[2:])
