"""The other side of test_export.py, run under transformers 4.57.

It saves tiny models as the hub holds them into the folder given, and prints their names. Then, for each name that it
reads, it compares the model with the export of the run NAME-run, and prints "ok" or what is wrong.
"""

import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import transformers as hf

import random_models
from oracle import noise, stock_inputs
from random_models import decoder, spread_parameters

TEXT = decoder(64, 96, 2, 4, 2, vocab_size=608, eos_token_id=2, rope_theta=1e6, max_position_embeddings=8192)
TOWER = {"hidden_size": 16, "intermediate_size": 32}
QWEN_TOKENS = {"image_token_id": 3, "video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
QWEN_TOWER = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
TILED_TOWER = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "qwen": TEXT | QWEN_TOKENS | {  # flat, with a tied head, as the 3B's
        "model_type": "qwen2_5_vl",
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "sliding_window": 32,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
        "vision_config": QWEN_TOWER | {"fullatt_block_indexes": [1]},
    },
    "qwen3": QWEN_TOKENS | {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": False,
        "text_config": TEXT | {
            "head_dim": 16,
            "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True},
        },
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    },
    "internvl": {  # nothing says whether its head is tied, and it is not
        "model_type": "internvl",
        "image_token_id": 3,
        "text_config": TEXT | {"model_type": "qwen2", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        "vision_config": TILED_TOWER | {"image_size": 56},
    },
    "smolvlm": {
        "model_type": "idefics3",
        "image_token_id": 3,
        "pad_token_id": 0,
        "scale_factor": 4,
        "tie_word_embeddings": False,
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": TILED_TOWER | {"image_size": 256, "patch_size": 16},
    },
}  # fmt: skip


def save(folder, family):
    entries = CONFIGS[family] | {"torch_dtype": "bfloat16"}
    tokenizer = hf.Qwen2TokenizerFast if "qwen" in family else hf.PreTrainedTokenizerFast  # Qwen's processor insists
    with mock.patch.object(random_models.hf, "PreTrainedTokenizerFast", tokenizer):
        random_models.make_processor(family, entries["vision_config"].get("image_size", 0)).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(entries))
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    spread_parameters(model, 0.2)
    model.save_pretrained(folder, max_shard_size="150KB")
    (folder / "config.json").write_text(json.dumps(entries | {"architectures": [type(model).__name__]}))
    if family == "qwen":  # older than `size` and chat_template.jinja
        images = {"min_pixels": 3136, "max_pixels": 12845056, "image_processor_type": "Qwen2VLImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
        template = folder / "chat_template.jinja"
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
        template.unlink()


def compare(source, export, image_tokens):
    before = hf.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    after, report = hf.AutoModelForImageTextToText.from_pretrained(export, dtype="auto", output_loading_info=True)
    assert not any(report.values()) and after.dtype == torch.bfloat16, report
    after = hf.AutoModelForImageTextToText.from_pretrained(export, dtype=torch.float32)
    assert after.config.text_config.rope_theta == 1e6
    parts = [noise(400, 300), "Which?"]
    whole = stock_inputs(hf.AutoProcessor.from_pretrained(source), parts)
    inputs = stock_inputs(hf.AutoProcessor.from_pretrained(export), parts).to("cpu")
    assert (inputs["input_ids"] == 3).sum() == image_tokens < (whole["input_ids"] == 3).sum()
    assert torch.equal(after(**inputs).logits, before(**inputs).logits)


if __name__ == "__main__":
    assert hf.__version__.startswith("4.57")
    root = Path(sys.argv[1])
    for family in CONFIGS:
        save(root / family, family)
    print(*CONFIGS, flush=True)
    for line in sys.stdin:
        family, image_tokens = line.split()
        try:
            compare(root / family, root / f"{family}-run/model", int(image_tokens))
            print("ok", flush=True)
        except Exception:
            print(repr(traceback.format_exc()), flush=True)
