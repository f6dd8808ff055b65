"""Random-weight models of the real classes, as ordinary model folders: for tests and benchmarks, with no download.

python tools/random_models.py qwen /tmp/tiny-qwen
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import scenes
import tasks

FAMILIES = ("qwen", "internvl", "smolvlm")
SPECIAL = {
    "qwen": "<|im_end|> <|image_pad|> <|video_pad|> <|vision_start|> <|vision_end|>",
    "internvl": "<|im_end|> <IMG_CONTEXT> <video> <img> </img>",
    "smolvlm": "<end_of_utterance> <image> <fake_token_around_image> <global-img> "
    + " ".join(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
}
IMAGE = {"qwen": "<|vision_start|><|image_pad|><|vision_end|>", "internvl": "<IMG_CONTEXT>\n", "smolvlm": "<image>"}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}{{ 'IMAGE' }}{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}END\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def decoder(width: int, mlp: int, layers: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, (width, mlp, layers, heads, kv_heads), strict=True)) | more


QWEN_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
INTERN_TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
PAPER: dict[str, tuple[str, dict[str, Any], dict[str, Any], bool]] = {  # family, decoder, tower, tied embeddings
    "Qwen2.5-VL-3B": ("qwen", decoder(2048, 11008, 36, 16, 2, vocab_size=151936), QWEN_TOWER, True),
    "Qwen2.5-VL-7B": ("qwen", decoder(3584, 18944, 28, 28, 4, vocab_size=152064), QWEN_TOWER, False),
    "InternVL3-2B": ("internvl", decoder(1536, 8960, 28, 12, 2, vocab_size=151674), INTERN_TOWER, False),
    "InternVL3-8B": ("internvl", decoder(3584, 18944, 28, 28, 4, vocab_size=151674), INTERN_TOWER, False),
}


def make_processor(family: str, tile: int) -> Any:
    """The family's real processor, around a small tokenizer that knows the words of the prompts and scenes."""
    triplet = tasks.Triplet("", b"", " ".join([*scenes.COLOURS, "left of"]), b"", " ".join(scenes.SHAPES))
    words = [tasks.make_question(triplet, task, False).text + tasks.THINK for task in tasks.TASKS]
    words.append("user\nassistant\n<think>Let me look.</think><answer>Yes</answer>No\nSecond")
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<|endoftext|>", "<|im_start|>", *SPECIAL[family].split()], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(words, trainer)
    names = ("context_image_token", "video_token", "start_image_token", "end_image_token")
    extra = {"extra_special_tokens": dict(zip(names, special[3:], strict=True))} if family == "internvl" else {}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special[2], pad_token=special[0], **extra)
    template = TEMPLATE.replace("IMAGE", IMAGE[family]).replace("END", special[2])
    if family == "qwen":
        return hf.Qwen2_5_VLProcessor(
            hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=template
        )
    if family == "internvl":
        images = hf.GotOcr2ImageProcessor(size={"height": tile, "width": tile})
        return hf.InternVLProcessor(
            images, tokenizer, hf.InternVLVideoProcessor(), (tile // 28) ** 2, chat_template=template
        )
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 4 * tile}, max_image_size={"longest_edge": tile})
    return hf.Idefics3Processor(images, tokenizer, image_seq_len=(tile // 64) ** 2, chat_template=template)


def make_config(
    family: str, text: dict[str, Any], tower: dict[str, Any], tied: bool, model_type: str = "idefics3"
) -> Any:
    """Token ids are those of make_processor: 0 pads, 2 ends a turn, 3 stands for an image."""
    text = {"max_position_embeddings": 8192, "bos_token_id": None, "eos_token_id": 2, "pad_token_id": 0, **text}
    text["tie_word_embeddings"] = tied
    shared = {"text_config": text, "vision_config": dict(tower), "tie_word_embeddings": tied, "image_token_id": 3}
    if family == "qwen":
        half = text["hidden_size"] // text["num_attention_heads"] // 2
        sections = [half // 4, 3 * half // 8, 3 * half // 8]
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
        full = [block for block in range(tower["depth"]) if block % 8 == 7 or block == tower["depth"] - 1]
        shared["vision_config"] = tower | {"out_hidden_size": text["hidden_size"], "fullatt_block_indexes": full}
        return hf.Qwen2_5_VLConfig(**shared, video_token_id=4, vision_start_token_id=5, vision_end_token_id=6)
    if family == "internvl":
        text["rope_parameters"] = {"rope_type": "dynamic", "rope_theta": 1e6, "factor": 2.0}
        return hf.InternVLConfig(**shared)
    return hf.AutoConfig.for_model(model_type, **shared, scale_factor=4, pad_token_id=0)


def save_random(
    folder: Path, family: str, config: Any, spread: float = 0.02, dtype: torch.dtype = torch.float32
) -> str:
    tile = getattr(config.vision_config, "image_size", 0)
    make_processor(family, tile if isinstance(tile, int) else tile[0]).save_pretrained(folder)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    if spread != 0.02:  # which is the default
        for weight in model.parameters():
            weight.data.normal_(0, spread) if weight.ndim > 1 else weight.data.add_(
                torch.randn_like(weight) * spread / 2
            )
    model.generation_config.eos_token_id = 2
    model.save_pretrained(folder)
    return str(folder)


def save_tiny(folder: Path, family: str, tied: bool = False, spread: float = 0.2, **more: Any) -> str:
    """Two layers. The weights are spread widely, since near-uniform attention would hide a wrong mask or position."""
    tower: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 32}
    tower |= {"depth": 2, "num_heads": 2} if family == "qwen" else {"num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"qwen": {}, "internvl": {"image_size": 56}, "smolvlm": {"image_size": 128, "patch_size": 16}}[family]
    text = decoder(64, 96, 2, 4, 2, vocab_size=608)  # a head wider than the tokenizer, as Qwen's is
    config = make_config(family, text, tower, tied, more.pop("model_type", "idefics3"))
    return save_random(folder, family, config, spread, **more)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    print(save_tiny(arguments.folder, arguments.family))
