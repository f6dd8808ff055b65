"""A trained model/ folder in lmms-eval, which lives in an environment of its own: CR3_LMMS_PYTHON is its python."""

import json
import os

import pytest

import train
from helpers import command, write_lines
from oracle import noise

PYTHON = os.environ.get("CR3_LMMS_PYTHON")
TASK = """
task: brightness
dataset_path: json
dataset_kwargs: {data_files: {test: test.jsonl}}
test_split: test
output_type: generate_until
doc_to_visual: !function pictures.load
doc_to_text: prompt
doc_to_target: answer
generation_kwargs: {max_new_tokens: 4, temperature: 0}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""
LOADER = "from PIL import Image\ndef load(row): return [Image.open(name) for name in row['images']]"


@pytest.mark.skipif(not PYTHON, reason="needs lmms-eval: set CR3_LMMS_PYTHON (docs/changing.md)")
@pytest.mark.parametrize(
    ("family", "name", "options"),
    [("qwen", "qwen2_5_vl", ",min_pixels=3136,system_prompt="), ("internvl", "internvl_hf", ",max_patches=1")],
)
def test_lmms_eval_sees_what_training_taught(tiny, tmp_path, family, name, options):
    rows = []
    for n in range(24):
        noise(56, 56, n).point(lambda value, n=n: value // 16 + 230 * (n % 2)).save(tmp_path / f"{n}.png")
        rows.append({"images": [f"{n}.png"], "prompt": "Which?", "answer": "AB"[n % 2]})
    data = write_lines(tmp_path / "train.jsonl", rows[:16])
    flags = f"--model {tiny(family, spread=0.02)} --data {data} --out {tmp_path}/run --max-pixels 16384 --val-size 0"
    train.main(f"{flags} --method sft --lr 3e-3 --steps 60 --batch-size 4".split())

    write_lines(tmp_path / "test.jsonl", rows[16:])
    (tmp_path / "task.yaml").write_text(TASK)
    (tmp_path / "pictures.py").write_text(LOADER)
    flags = f"--model {name} --model_args pretrained=run/model,device=cpu,device_map=cpu{options} --batch_size 1"
    flags += " --tasks brightness --include_path . --output_path out --log_samples --verbosity DEBUG"
    command([PYTHON, "-m", "lmms_eval", *flags.split()], tmp_path, {"HF_DATASETS_CACHE": str(tmp_path / "cache")})
    [results] = tmp_path.glob("out/*/*results.json")
    assert json.loads(results.read_text())["results"]["brightness"]["exact_match,none"] == 1
