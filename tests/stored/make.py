"""Has a released commit write one folder of each kind, and packs them for test_stored.py.

git worktree add /tmp/release COMMIT
python tests/stored/make.py /tmp/release tests/stored/COMMIT.tar.xz

It calls the newest release's modules. An earlier archive was made by this file as the next release had it.
"""

import json
import os
import shutil
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

RUNS = {
    "run": "--data run/scenes --format-warmup 1 --mirror",
    "questions-run": "--data questions.jsonl",
    "sft-run": "--data run/scenes --method sft",
}
TRAINING = "--model base --steps 4 --batch-size 4 --group-size 3 --max-new-tokens 5 --val-size 3 --eval-every 2"
TRAINING += " --max-pixels 3136 --lr 1e-2 --lora-rank 1 --save-every 2 --keep 9 --resume"
EVALUATION = "--model base --benchmark triplets=run/scenes --batch-size 4 --max-new-tokens 3 --max-pixels 3136"
GRID = "--model base --out grid --benchmark triplets=run/scenes --variants base --max-pixels 3136"
GRID_FLAGS = [*GRID.split(), "--evaluate-flags=--limit 4 --max-new-tokens 1"]


def write_questions():
    """With what releases have read in different ways: markers, a system text, options, a second image, a thought."""
    images = sorted(map(str, Path("run/scenes/images").iterdir()))
    rows = [{"images": [images[n]], "prompt": "How many?", "answer": n, "task": "ab"[n % 2]} for n in range(10)]
    rows[0] |= {"prompt": "In <image>?"}
    rows[1] |= {"system": "Be brief.", "Task": "c", "problem": "Other?", "solution": "other"}
    rows[2] |= {"prompt": "<image><image>", "answer": 2.50}
    rows[3] |= {"choices": ["3", "4"], "image2": images[10]}
    rows[4] |= {"images": [], "prompt": "In <img>a.png</img>, <bbox>?"}
    shutil.copy(images[11], "a.png")
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_folders():
    from safetensors.numpy import load_file
    from weights import draw_weights

    import evaluate
    import experiments
    import filter_data
    import helpers
    import random_models
    import report
    import scenes
    from cr3.evaluation import predictions
    from cr3.report import charts

    random_models.save_tiny(Path("base"), "qwen")
    shapes = {name: weight.shape for name, weight in load_file("base/model.safetensors").items()}
    Path("base/shapes.json").write_text(json.dumps(shapes))
    draw_weights(Path("base"))
    scenes.write_scenes(Path("run/scenes"), 9, test=1)
    write_questions()
    for name, flags in RUNS.items():
        helpers.train_with_random_reward(f"{TRAINING} {flags} --out {name}".split())
    report.embed = charts.embed = lambda *_: "the release's chart"
    report.main(["run"])

    evaluate.main(f"{EVALUATION} --limit 8 --out evaluation".split())
    items, _ = predictions.read_predictions("triplets", Path("evaluation/triplets.tsv"))
    predictions.write_predictions(Path("quoted.tsv"), items, ["'=A", "=A"] * 4)
    experiments.main(GRID_FLAGS)
    filter_data.text_scores = lambda name, triplets: [0.8] * len(triplets)
    filter_data.image_scores = lambda name, triplets, batch_size: [0.8] * len(triplets)
    filter_data.main("--source run/scenes --sample 3 --out filtered".split())


if __name__ == "__main__":
    release, archive = (Path(name).resolve() for name in sys.argv[1:])
    sys.path[:0] = [str(release / folder) for folder in ("", "tools", "tests")]
    socket.gethostname = lambda: "host"
    with tempfile.TemporaryDirectory() as folder, tarfile.open(archive, "w:xz") as packed:
        os.chdir(folder)
        write_folders()
        for file in sorted(Path().rglob("*")):
            is_large = file.suffix == ".safetensors" or file.name == "filter.png" or "step-4" in file.parts
            if file.is_file() and not is_large:
                packed.add(file)
