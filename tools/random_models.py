"""The real classes with random parameters, as ordinary model folders: for tests and benchmarks, with no download.

python tools/random_models.py qwen runs/tiny-qwen
"""

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import scenes
import tasks
from cr3 import outputs
from cr3.errors import reported

FAMILIES = ("qwen", "internvl", "smolvlm")
RELATIVES = {"qwen2": "qwen", "qwen3": "qwen", "smolvlm2": "smolvlm"}  # more families, and whose tokens each has
TILE_TOKENS = " ".join(f"<row_{y}_col_{x}>" for y, x in itertools.product(range(1, 5), repeat=2))
SPECIAL = {  # the first ends a turn, and the second stands for an image
    "qwen": "<|im_end|> <|image_pad|> <|video_pad|> <|vision_start|> <|vision_end|>",
    "internvl": "<|im_end|> <IMG_CONTEXT> <video> <img> </img>",
    "smolvlm": f"<end_of_utterance> <image> <fake_token_around_image> <global-img> {TILE_TOKENS}",
}
IMAGE = {
    "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
    "internvl": "<IMG_CONTEXT>\n",
    "smolvlm": "<image>",
}
TEMPLATE = (  # each family fills in IMAGE and END
    "{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}"
    "{% if part.type == 'image' %}{{ 'IMAGE' }}{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}"
    "{% endif %}"
    "END\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def decoder(width: int, mlp: int, layers: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **more,
    }


QWEN_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
INTERN_TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
PAPER: dict[str, tuple[str, dict[str, Any], dict[str, Any], bool]] = {  # family, decoder, tower, tied embeddings
    "Qwen2.5-VL-3B": ("qwen", decoder(2048, 11008, 36, 16, 2, vocab_size=151936), QWEN_TOWER, True),
    "Qwen2.5-VL-7B": ("qwen", decoder(3584, 18944, 28, 28, 4, vocab_size=152064), QWEN_TOWER, False),
    "InternVL3-2B": ("internvl", decoder(1536, 8960, 28, 12, 2, vocab_size=151674), INTERN_TOWER, False),
    "InternVL3-8B": ("internvl", decoder(3584, 18944, 28, 28, 4, vocab_size=151674), INTERN_TOWER, False),
}
TINY_TOWERS: dict[str, dict[str, Any]] = {
    "qwen": {"depth": 2, "num_heads": 2},
    "qwen2": {"depth": 2, "num_heads": 2},
    "qwen3": {"depth": 3, "num_heads": 2, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    "internvl": {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 56},
    "smolvlm": {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 128, "patch_size": 16},
    "smolvlm2": {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 128, "patch_size": 16},
}


def known_texts() -> list[str]:
    """The words of the prompts, the scenes and a reply."""
    colours = " ".join([*scenes.COLOURS, "left of"])
    shapes = " ".join(scenes.SHAPES)
    triplet = tasks.Triplet("", b"", colours, b"", shapes)
    texts = []
    for task in tasks.TASKS:
        question = tasks.make_question(triplet, task, swap=False)
        texts.append(question.text + tasks.THINK)
    texts.append("user\nassistant\n<think>Let me look.</think><answer>Yes</answer>No\nSecond")
    return texts


def make_tokenizer(family: str, more_texts: Sequence[str] = ()) -> Any:
    special = ["<|endoftext|>", "<|im_start|>", *SPECIAL[family].split()]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([*known_texts(), *more_texts], trainer)

    extra = {}
    if family == "internvl":  # its processor asks the tokenizer for these by name
        names = ("context_image_token", "video_token", "start_image_token", "end_image_token")
        extra["extra_special_tokens"] = dict(zip(names, special[3:], strict=True))
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special[2], pad_token=special[0], **extra)


def make_processor(family: str, tile: int, more_texts: Sequence[str] = ()) -> Any:
    """The family's real processor, around a small tokenizer that knows the words of the prompts and scenes."""
    relative = RELATIVES.get(family, family)
    tokenizer = make_tokenizer(relative, more_texts)
    template = TEMPLATE.replace("IMAGE", IMAGE[relative])
    template = template.replace("END", tokenizer.eos_token)
    if family == "qwen":
        images = hf.Qwen2VLImageProcessor()
        videos = hf.Qwen2VLVideoProcessor()
        return hf.Qwen2_5_VLProcessor(images, tokenizer, videos, chat_template=template)
    if family == "qwen2":
        images = hf.Qwen2VLImageProcessor()
        videos = hf.Qwen2VLVideoProcessor()
        return hf.Qwen2VLProcessor(images, tokenizer, videos, chat_template=template)
    if family == "qwen3":
        images = hf.Qwen2VLImageProcessor(patch_size=16)
        videos = hf.Qwen3VLVideoProcessor()
        return hf.Qwen3VLProcessor(images, tokenizer, videos, chat_template=template)
    if family == "internvl":
        images = hf.GotOcr2ImageProcessor(size={"height": tile, "width": tile})
        videos = hf.InternVLVideoProcessor()
        tokens_a_tile = (tile // 28) ** 2
        return hf.InternVLProcessor(images, tokenizer, videos, tokens_a_tile, chat_template=template)
    sizes = {"size": {"longest_edge": 4 * tile}, "max_image_size": {"longest_edge": tile}}
    tokens_a_tile = (tile // 64) ** 2
    if family == "smolvlm2":
        images = hf.SmolVLMImageProcessor(**sizes)
        videos = hf.SmolVLMVideoProcessor()
        return hf.SmolVLMProcessor(images, tokenizer, videos, tokens_a_tile, chat_template=template)
    images = hf.Idefics3ImageProcessor(**sizes)
    return hf.Idefics3Processor(images, tokenizer, image_seq_len=tokens_a_tile, chat_template=template)


def make_config(
    family: str, text: dict[str, Any], tower: dict[str, Any], tied: bool, model_type: str = "idefics3"
) -> Any:
    """Token ids are those of make_processor: 0 pads, 2 ends a turn, 3 stands for an image."""
    text = {
        "max_position_embeddings": 8192,
        "bos_token_id": None,
        "eos_token_id": 2,
        "pad_token_id": 0,
        **text,
        "tie_word_embeddings": tied,
    }
    tower = dict(tower)
    shared = {
        "text_config": text,
        "vision_config": tower,
        "tie_word_embeddings": tied,
        "image_token_id": 3,
    }
    qwen_tokens = {"video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
    if family == "qwen":
        text["rope_parameters"] = qwen_rope(text["hidden_size"], text["num_attention_heads"])
        tower["out_hidden_size"] = text["hidden_size"]
        tower["fullatt_block_indexes"] = full_attention_blocks(tower["depth"])
        return hf.Qwen2_5_VLConfig(**shared, **qwen_tokens)
    if family == "qwen2":
        text["rope_parameters"] = qwen_rope(text["hidden_size"], text["num_attention_heads"])
        tower["embed_dim"] = tower["hidden_size"]
        tower["mlp_ratio"] = tower.pop("intermediate_size") // tower["embed_dim"]
        tower["hidden_size"] = text["hidden_size"]
        return hf.Qwen2VLConfig(**shared, **qwen_tokens)
    if family == "qwen3":
        text["rope_parameters"] = qwen3_rope(text["head_dim"])
        tower["out_hidden_size"] = text["hidden_size"]
        return hf.Qwen3VLConfig(**shared, **qwen_tokens)
    if family == "internvl":
        text["rope_parameters"] = {"rope_type": "dynamic", "rope_theta": 1e6, "factor": 2.0}
        return hf.InternVLConfig(**shared)
    if family == "smolvlm2":
        model_type = "smolvlm"
    return hf.AutoConfig.for_model(model_type, **shared, scale_factor=4, pad_token_id=0)


def qwen_rope(width: int, heads: int) -> dict[str, Any]:
    """A head's frequencies are shared 2:3:3 between time, height and width."""
    frequencies = width // heads // 2
    temporal = frequencies // 4
    spatial = 3 * frequencies // 8
    return {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [temporal, spatial, spatial]}


def qwen3_rope(head_width: int) -> dict[str, Any]:
    """A head's frequencies go in turn to time, height and width, and the slowest to time: 6:5:5 in all."""
    frequencies = head_width // 2
    spatial = 5 * frequencies // 16
    sections = [frequencies - 2 * spatial, spatial, spatial]
    return {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections, "mrope_interleaved": True}


def full_attention_blocks(depth: int) -> list[int]:
    """Every eighth block of Qwen's tower, and the last. The others attend within windows."""
    return [block for block in range(depth) if block % 8 == 7 or block == depth - 1]


def save_random(
    folder: Path, family: str, config: Any, spread: float = 0.02, dtype: torch.dtype = torch.float32
) -> str:
    tile = getattr(config.vision_config, "image_size", 0)
    if not isinstance(tile, int):
        tile = tile[0]
    make_processor(family, tile).save_pretrained(folder)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    if spread != 0.02:  # which is the default
        spread_parameters(model, spread)
    model.generation_config.eos_token_id = 2
    model.save_pretrained(folder)
    return str(folder)


def spread_parameters(model: torch.nn.Module, spread: float) -> None:
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, spread)
        else:  # a norm's scale stays near 1, and a bias near 0
            noise = torch.randn_like(parameter)
            parameter.data.add_(noise * spread / 2)


def save_tiny(folder: Path, family: str, tied: bool = False, spread: float = 0.2, **more: Any) -> str:
    """Two layers. Parameters are spread widely, since near-uniform attention would hide a wrong mask or position."""
    tower = {"hidden_size": 16, "intermediate_size": 32, **TINY_TOWERS[family]}
    text = decoder(64, 96, 2, 4, 2, vocab_size=608)  # a head wider than the tokenizer, as Qwen's is
    if family == "qwen3":  # a third layer reads what DeepStack adds after the second; heads are wide, as in the 4B
        text |= {"num_hidden_layers": 3, "head_dim": 32}
    model_type = more.pop("model_type", "idefics3")
    config = make_config(family, text, tower, tied, model_type)
    return save_random(folder, family, config, spread, **more)


@reported()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=[*FAMILIES, *RELATIVES])
    parser.add_argument("folder", type=outputs.user_path)
    args = parser.parse_args(argv)
    with outputs.partial_for(args.folder.absolute()) as partial:
        save_tiny(partial, args.family)
        outputs.publish(partial, outputs.Folder(args.folder, "random-model"))  # never over another model
    print(args.folder)


if __name__ == "__main__":
    main()
