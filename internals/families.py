"""What differs between model families: one small piece each, and the table of them at the end."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

TowerInputs = dict[str, Tensor]


def count_up(config: Any, ids: Sequence[int], images: Sequence[TowerInputs]) -> Tensor:
    """[1, P]: one axis of positions, on which an image's tokens count like text."""
    return torch.arange(len(ids))[None]


def last_features(output: Any) -> Tensor:
    return torch.cat(list(output.pooler_output))


@dataclass(frozen=True)
class Family:
    # (processor, config, max_pixels): have the processor show the tower at most that. Returns an image's most tokens.
    bound_images: Callable[[Any, Any, int], int]
    # (config, a prompt's ids, its images) -> [axes, P]
    positions: Callable[[Any, Sequence[int], Sequence[TowerInputs]], Tensor] = count_up
    # (image, its most tokens) -> the image to give the processor
    fit_image: Callable[[Image.Image, int], Image.Image] = lambda image, most_tokens: image
    # the inputs of several images, joined -> the arguments of get_image_features()
    tower_arguments: Callable[[TowerInputs], TowerInputs] = lambda inputs: inputs
    # what get_image_features() returns -> [image tokens, D], or wider if the decoder takes more of an image
    features: Callable[[Any], Tensor] = last_features
    # (config, embeddings [B, L, D or wider]) -> the decoder's arguments. A word's extra width holds zeros.
    decoder_arguments: Callable[[Any, Tensor], dict[str, Any]] = lambda config, x: {"inputs_embeds": x}
    # changes to a loaded model
    adapt: Callable[[Any], None] = lambda model: None
    # what a reply starts with, after the chat template's generation prompt
    reply_prefix: str = ""


def most_tokens(max_pixels: int, token_side: int) -> int:
    """How many image tokens fit into max_pixels, if each covers token_side x token_side."""
    least = 4 * token_side**2
    if max_pixels < least:
        raise ValueError(f"--max-pixels {max_pixels} is too few: it is an area, and at least {least} here")
    return max_pixels // token_side**2


def tiling(max_pixels: int, tile_side: int, token_side: int) -> tuple[int, int]:
    """The side and the number of tiles that fit into max_pixels."""
    whole_tokens = math.isqrt(max_pixels) // token_side * token_side
    side = min(tile_side, whole_tokens)  # below one tile, the tile shrinks
    tiles = max(1, max_pixels // tile_side**2 - 1)  # an image cut into tiles also gets a thumbnail
    return side, tiles


# Qwen2-VL and Qwen2.5-VL: an image keeps its shape, and its tokens have positions on a grid.


def bound_qwen_images(processor: Any, config: Any, max_pixels: int) -> int:
    token_side = config.vision_config.patch_size * config.vision_config.spatial_merge_size
    min_pixels = min(4 * token_side**2, max_pixels // 4)
    processor.image_processor.size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
    return most_tokens(max_pixels, token_side)


def shorten_strip(image: Image.Image, most_tokens: int) -> Image.Image:
    """The processor keeps the aspect ratio, so a thin strip could overrun the bound."""
    aspect = min(most_tokens, 200)
    width = min(image.width, image.height * aspect)
    height = min(image.height, image.width * aspect)
    return image.resize((width, height))


def grid_positions(config: Any, ids: Sequence[int], images: Sequence[TowerInputs]) -> Tensor:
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


QWEN = Family(bound_qwen_images, positions=grid_positions, fit_image=shorten_strip)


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


# InternVL3: an image is cut into up to 12 square tiles.


def bound_internvl_images(processor: Any, config: Any, max_pixels: int) -> int:
    token_side = round(config.vision_config.patch_size[0] / config.downsample_ratio)
    side, tiles = tiling(max_pixels, config.vision_config.image_size[0], token_side)
    processor.image_processor.size = {"height": side, "width": side}
    processor.image_processor.max_patches = min(tiles, 12)
    processor.image_seq_length = (side // token_side) ** 2
    return most_tokens(max_pixels, token_side)


INTERNVL = Family(bound_internvl_images)


# SmolVLM and SmolVLM2: an image is cut into up to 4 x 4 square tiles.


def bound_smolvlm_images(processor: Any, config: Any, max_pixels: int) -> int:
    token_side = config.vision_config.patch_size * config.scale_factor
    side, tiles = tiling(max_pixels, config.vision_config.image_size, token_side)
    across = min(math.isqrt(tiles), 4)
    processor.image_processor.size = {"longest_edge": across * side}
    processor.image_processor.max_image_size = {"longest_edge": side}
    processor.image_processor.do_image_splitting = across > 1
    processor.image_seq_len = (side // token_side) ** 2
    return most_tokens(max_pixels, token_side)


def add_batch_axis(inputs: TowerInputs) -> TowerInputs:
    return {"pixel_values": inputs["pixel_values"][None]}


def make_patches_contiguous(model: Any) -> None:
    """Transposed patches would cost every block of the tower two copies."""
    embeddings = model.get_encoder("image").embeddings
    embeddings.register_forward_hook(lambda module, inputs, patches: patches.contiguous())


SMOLVLM = Family(
    bound_smolvlm_images,
    tower_arguments=add_batch_axis,
    adapt=make_patches_contiguous,
    reply_prefix=" ",  # its prompt ends at "Assistant:"
)


BY_MODEL_TYPE = {
    "qwen2_vl": QWEN,
    "qwen2_5_vl": QWEN,
    "qwen3_vl": QWEN3,
    "internvl": INTERNVL,
    "idefics3": SMOLVLM,  # SmolVLM's checkpoints have either type
    "smolvlm": SMOLVLM,
}
FAMILIES = tuple(BY_MODEL_TYPE)


def bound_images(processor: Any, config: Any, max_pixels: int) -> int:
    """Set the family's own knobs so that the tower sees at most max_pixels an image. Returns the most tokens."""
    return BY_MODEL_TYPE[config.model_type].bound_images(processor, config, max_pixels)
