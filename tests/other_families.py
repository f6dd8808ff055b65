"""Tiny random models of families that only the plain policy takes, each with its real processor."""

import torch
import transformers as hf
from tokenizers import AddedToken

import random_models
from random_models import TEMPLATE, decoder

TEXT = decoder(64, 96, 2, 4, 2, vocab_size=704, max_position_embeddings=8192, pad_token_id=0, eos_token_id=2)
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
THINKING = "{% if add_generation_prompt %}<think>\n{% if not enable_thinking %}\n</think>\n\n{% endif %}{% endif %}"


def tokenizer(*more, **named):
    made = random_models.make_tokenizer("qwen")
    made.add_tokens([AddedToken(token, special=True) for token in (*more, *named.values())])
    made = hf.PreTrainedTokenizerFast(
        tokenizer_object=made.backend_tokenizer,
        eos_token="<|endoftext|>",  # as Gemma's, it is not the token that ends a turn
        pad_token="<|endoftext|>",
        extra_special_tokens=named,
    )
    return made, made.convert_tokens_to_ids


def template(image):
    return TEMPLATE.replace("IMAGE", image).replace("END", "<|im_end|>")


def qwen3_5():
    processor = random_models.make_processor("qwen3", 0)
    processor.tokenizer.add_tokens(["<think>", "</think>"])
    processor.chat_template += THINKING
    rope = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    text = TEXT | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "rope_parameters": rope}
    text |= {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    tower = {"hidden_size": 16, "intermediate_size": 32, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
    tokens = {"image_token_id": 3, "video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
    return processor, hf.Qwen3_5Config(
        text_config=text, vision_config=tower | {"num_position_embeddings": 16}, **tokens
    )


def gemma3():
    tokens, number = tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<soft>")
    images = hf.Gemma3ImageProcessor(size={"height": 168, "width": 168})
    processor = hf.Gemma3Processor(images, tokens, template("<start_of_image>"), image_seq_length=4)
    text = TEXT | {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    ids = {"boi_token_index": number("<start_of_image>"), "eoi_token_index": number("<end_of_image>")}
    tower = TOWER | {"image_size": 168, "patch_size": 14}
    return processor, hf.Gemma3Config(
        text_config=text, vision_config=tower, mm_tokens_per_image=4, image_token_index=number("<soft>"), **ids
    )


def gemma4():
    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    names |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokens, number = tokenizer("<|video|>", **names)
    images = hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    parts = hf.Gemma4AudioFeatureExtractor(), images, tokens, hf.Gemma4VideoProcessor()
    processor = hf.Gemma4Processor(*parts, template("<|image|>"))
    text = TEXT | {"num_hidden_layers": 4, "head_dim": 16, "global_head_dim": 16, "sliding_window": 6}
    text |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    text |= {"vocab_size_per_layer_input": 704, "hidden_size_per_layer_input": 8}
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 256}
    tower |= {"use_clipped_linears": True, "standardize": True}
    ids = {f"{kind}_token_id": number(f"<|{kind}|>") for kind in ("image", "video", "audio")}
    ids |= {"boi_token_id": number("<|image>"), "eoi_token_id": number("<image|>")}
    return processor, hf.Gemma4Config(text_config=text, vision_config=tower, **ids)


def lfm2_vl():
    tokens, number = tokenizer("<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>")
    images = hf.Lfm2VlImageProcessor(min_image_tokens=4, max_image_tokens=16, do_image_splitting=False)
    processor = hf.Lfm2VlProcessor(images, tokens, template("<image>"))
    text = TEXT | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}
    tower = TOWER | {"model_type": "siglip2_vision_model", "num_patches": 16, "vision_use_head": False}
    config = {"image_token_id": number("<image>"), "projector_hidden_size": 32}
    return processor, hf.Lfm2VlConfig(text_config=text, vision_config=tower, **config)


def llava_with_sinks():
    tokens, number = tokenizer("<image>")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    processor = hf.LlavaProcessor(images, tokens, 14, "default", template("<image>"), num_additional_image_tokens=1)
    text = TEXT | {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 6, "num_local_experts": 2}
    text |= {"num_experts_per_tok": 2, "rope_parameters": {"rope_type": "default"}}
    tower = TOWER | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
    return processor, hf.LlavaConfig(text_config=text, vision_config=tower, image_token_index=number("<image>"))


def mistral3(patch=14, merge=2):
    tokens, number = tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    images = hf.PixtralImageProcessor(size={"longest_edge": 4 * patch * merge}, patch_size=patch)
    processor = hf.PixtralProcessor(images, tokens, patch, merge, template("[IMG]"))
    text = TEXT | {"model_type": "mistral", "head_dim": 16, "sliding_window": None}
    tower = TOWER | {"model_type": "pixtral", "image_size": 4 * patch * merge, "patch_size": patch, "head_dim": 8}
    more = {"image_token_index": number("[IMG]"), "spatial_merge_size": merge}
    return processor, hf.Mistral3Config(text_config=text, vision_config=tower, **more)


FAMILIES = {make.__name__: make for make in (qwen3_5, gemma3, gemma4, lfm2_vl, llava_with_sinks, mistral3)}


def save(folder, family):
    processor, config = FAMILIES[family]()
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    random_models.spread_parameters(model, 0.15)
    for name, buffer in model.named_buffers():
        if name.endswith(("std_bias", "std_scale", "layer_scalar")):  # saved with the weights, and so to be exported
            buffer.uniform_(0.8, 1.2)
    model.generation_config.eos_token_id = 2
    model.save_pretrained(folder)
    return str(folder)
