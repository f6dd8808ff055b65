"""What the fast policy must know of a model family: one small piece each, and the table of them at the end.

The *tower* turns a picture into *features*, which stand in the prompt among the embeddings of its words. The *decoder*
turns those into hidden states. A *picture* is what the tower takes alone: a whole image or, in some families, a tile.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor

Inputs = dict[str, Tensor]


def tiles(config: Any, inputs: Inputs) -> list[tuple[Inputs, int]]:
    """All are of one size."""
    pixels = inputs["pixel_values"].flatten(0, -4)  # [tiles, channels, height, width]
    tokens = int((inputs["input_ids"] == config.image_token_id).sum()) // len(pixels)
    return [({"pixel_values": tile}, tokens) for tile in pixels.split(1)]


def count_up(config: Any, ids: Sequence[int], pictures: Sequence[Inputs]) -> Tensor:
    """[1, P]: one axis of positions, on which an image's tokens count like text."""
    return torch.arange(len(ids))[None]


def last_features(output: Any) -> Tensor:
    return torch.cat(list(output.pooler_output))


@dataclass(frozen=True)
class Family:
    # (config, a prompt's inputs) -> each picture's inputs, and its number of tokens
    pictures: Callable[[Any, Inputs], list[tuple[Inputs, int]]] = tiles
    # (config, a prompt's ids, its pictures) -> [axes, P]
    positions: Callable[[Any, Sequence[int], Sequence[Inputs]], Tensor] = count_up
    # the inputs of several pictures, joined -> the arguments of get_image_features()
    tower_arguments: Callable[[Inputs], Inputs] = lambda inputs: inputs
    # what get_image_features() returns -> [image tokens, D], or wider if the decoder takes more of an image
    features: Callable[[Any], Tensor] = last_features
    # (config, embeddings [B, L, D or wider]) -> the decoder's arguments. A word's extra width holds zeros.
    decoder_arguments: Callable[[Any, Tensor], dict[str, Any]] = lambda config, x: {"inputs_embeds": x}
    # changes to a loaded model
    adapt: Callable[[Any], None] = lambda model: None


# Qwen2-VL and Qwen2.5-VL: an image keeps its shape, and its tokens have positions on a grid.


def whole_images(config: Any, inputs: Inputs) -> list[tuple[Inputs, int]]:
    grids = inputs["image_grid_thw"]  # [images, 3], in patches
    pictures = []
    for patches, grid in zip(inputs["pixel_values"].split(grids.prod(1).tolist()), grids.split(1), strict=True):
        tokens = len(patches) // config.vision_config.spatial_merge_size**2
        pictures.append(({"pixel_values": patches, "image_grid_thw": grid}, tokens))
    return pictures


def grid_positions(config: Any, ids: Sequence[int], images: Sequence[Inputs]) -> Tensor:
    """[3, P]: time, height and width. Text counts up on all three axes, and an image's tokens lie on a grid."""
    waiting = iter(images)
    spans = []
    start = 0
    for is_image, tokens in itertools.groupby(ids, lambda token: token == config.image_token_id):
        if is_image:
            patches = next(waiting)["image_grid_thw"][0]
            _, height, width = (patches // config.vision_config.spatial_merge_size).tolist()
            span = torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width)).T
        else:
            span = torch.arange(len(list(tokens))).expand(3, -1)
        spans.append(start + span)
        start += int(span.max()) + 1
    return torch.cat(spans, 1)


QWEN = Family(whole_images, grid_positions)


# Qwen3-VL: as above, and features from inside the tower are added after the decoder's first layers (DeepStack).
# The decoder itself interleaves the three axes of its positions.


def stack_features(output: Any) -> Tensor:
    """[image tokens, levels * D]: the tower's last features, then one set for each of the decoder's first layers."""
    levels = [output.pooler_output, *output.deepstack_features]
    return torch.cat([torch.cat(level) for level in levels], 1)


def unstack_features(config: Any, embeddings: Tensor) -> dict[str, Any]:
    first, *deeper = embeddings.split(config.text_config.hidden_size, -1)
    everywhere = torch.ones_like(first[..., 0], dtype=torch.bool)  # at a word, zeros are added
    return {
        "inputs_embeds": first,
        "visual_pos_masks": everywhere,
        "deepstack_visual_embeds": [level.flatten(0, 1) for level in deeper],
    }


QWEN3 = replace(QWEN, features=stack_features, decoder_arguments=unstack_features)


# SmolVLM and SmolVLM2


def add_batch_axis(inputs: Inputs) -> Inputs:
    return {"pixel_values": inputs["pixel_values"][None]}


def make_patches_contiguous(model: Any) -> None:
    """Transposed patches would cost every block of the tower two copies."""
    embeddings = model.get_encoder("image").embeddings
    embeddings.register_forward_hook(lambda module, inputs, patches: patches.contiguous())


SMOLVLM = Family(tower_arguments=add_batch_axis, adapt=make_patches_contiguous)


BY_MODEL_TYPE = {
    "qwen2_vl": QWEN,
    "qwen2_5_vl": QWEN,
    "qwen3_vl": QWEN3,
    "internvl": Family(),
    "idefics3": SMOLVLM,  # SmolVLM's checkpoints have either type
    "smolvlm": SMOLVLM,
}


def why_not(config: Any) -> str | None:
    """Why the fast policy does not apply, if it does not. The short question of check.py might not show these."""
    if config.model_type not in BY_MODEL_TYPE:
        return f"the fast one does not know {config.model_type}"
    decoder = config.text_config
    window = decoder.sliding_window if hasattr(type(decoder), "sliding_window") else None
    kinds = set(getattr(decoder, "layer_types", None) or ["sliding_attention" if window else "full_attention"])
    others = kinds - {"full_attention", "sliding_attention"}
    if others:
        return f"its decoder has layers of type {', '.join(sorted(others))}"
    if "sliding_attention" in kinds and window and window < decoder.max_position_embeddings:
        return f"its decoder has a sliding window of {window} tokens"
    if getattr(decoder, "attn_logit_softcapping", None):
        return "its decoder has a cap on its attention scores"
    if (getattr(decoder, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return "its decoder has rotary frequencies that change with the length (longrope)"
    with torch.device("meta"):
        names = [name for name, _ in transformers.AutoModel.from_config(decoder).named_parameters()]
    if any(name.endswith(".sinks") for name in names):  # no config tells of these
        return "its decoder has attention sinks"
    return None
