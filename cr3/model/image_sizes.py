"""--max-pixels: the most pixels of an image that the model is shown.

Qwen, InternVL and SmolVLM have their processor's own knobs set, so that tiles and thumbnails count too. Any other model
is handed a shrunk image, of more than one token.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from PIL import Image, ImageOps

from cr3.data.images import MAX_PIXELS
from cr3.errors import UserError

Fit = Callable[[Image.Image], Image.Image]  # an image -> the one to give the processor


def bound_images(processor: Any, config: Any, max_pixels: int) -> Fit:
    if config.model_type in KNOBS:
        return KNOBS[config.model_type](processor, config, max_pixels)
    most_tokens(max_pixels, max(token_side(config), 28))  # refuses a side that was given for the area
    return lambda image: enlarge(shrink(image, max_pixels), token_side(config))


def token_side(config: Any) -> int:
    """The pixels across one token of an image, if the model keeps the image's size."""
    vision = getattr(config, "vision_config", config)
    patch = getattr(vision, "patch_size", None) or 16  # a tower that names none resizes every image
    merged = getattr(config, "spatial_merge_size", None) or getattr(vision, "spatial_merge_size", 1)
    return merged * (patch if isinstance(patch, int) else max(patch))


def own_pixels(processor: Any, config: Any) -> int:
    """The bound that leaves a fresh processor as its makers set it."""
    images = processor.image_processor
    knobs = KNOBS.get(config.model_type)
    if knobs is bound_qwen_images:
        return images.size["longest_edge"]
    if knobs is bound_internvl_images:
        return (images.max_patches + 1) * images.size["height"] ** 2  # with the thumbnail
    if knobs is bound_smolvlm_images:
        return images.do_image_splitting * images.size["longest_edge"] ** 2 + images.max_image_size["longest_edge"] ** 2
    return MAX_PIXELS


def enlargement(processor: Any, config: Any, max_pixels: int) -> str | None:
    """A line to say so, if the processor makes far more pixels of a shrunk image."""
    if config.model_type in KNOBS:
        return None
    side = min(math.isqrt(max_pixels), 4096)
    values = processor.image_processor([[Image.new("RGB", (side, side), "white")]], return_tensors="pt")
    frames = getattr(processor.image_processor, "temporal_patch_size", 1)
    pixels = int(values["pixel_values"].count_nonzero()) // (3 * frames) if "pixel_values" in values else 0  # 0 pads
    if pixels <= 1.25 * max_pixels:
        return None
    return f"Images are shrunk to {max_pixels:,} pixels, but this model's processor then enlarges them, to {pixels:,}"


def shrink(image: Image.Image, max_pixels: int) -> Image.Image:
    """
    >>> shrink(Image.new("RGB", (400, 100)), 10_000).size
    (200, 50)
    """
    scale = math.sqrt(max_pixels / (image.width * image.height))
    if scale >= 1:
        return image
    return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))


def enlarge(image: Image.Image, token_side: int) -> Image.Image:
    """Some stock forwards, such as Mistral 3's, fail on an image of a single token.

    >>> enlarge(Image.new("RGB", (32, 8)), 32).size, enlarge(Image.new("RGB", (33, 8)), 32).size
    ((64, 16), (33, 8))
    """
    if max(image.size) > token_side:
        return image
    return ImageOps.scale(image, 2 * token_side / max(image.size))


def as_it_is(image: Image.Image) -> Image.Image:
    return image


def most_tokens(max_pixels: int, token_side: int) -> int:
    """How many image tokens fit into max_pixels, if each covers token_side x token_side."""
    least = 4 * token_side**2
    if max_pixels < least:
        raise UserError(f"--max-pixels {max_pixels} is too few: it is an area, and at least {least} here")
    return max_pixels // token_side**2


def tiling(max_pixels: int, tile_side: int, token_side: int) -> tuple[int, int]:
    """The side and the number of tiles that fit into max_pixels."""
    most_tokens(max_pixels, token_side)  # refuses too few
    whole_tokens = math.isqrt(max_pixels) // token_side * token_side
    side = min(tile_side, whole_tokens)  # below one tile, the tile shrinks
    tiles = max(1, max_pixels // tile_side**2 - 1)  # an image cut into tiles also gets a thumbnail
    return side, tiles


def bound_qwen_images(processor: Any, config: Any, max_pixels: int) -> Fit:
    """An image keeps its shape."""
    min_pixels = min(4 * token_side(config) ** 2, max_pixels // 4)
    processor.image_processor.size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
    return partial(shorten_strip, most_tokens=most_tokens(max_pixels, token_side(config)))


def shorten_strip(image: Image.Image, most_tokens: int) -> Image.Image:
    """The processor keeps the aspect ratio, so a thin strip could overrun the bound."""
    aspect = min(most_tokens, 200)
    width = min(image.width, image.height * aspect)
    height = min(image.height, image.width * aspect)
    return image.resize((width, height))


def bound_internvl_images(processor: Any, config: Any, max_pixels: int) -> Fit:
    """An image is cut into up to 12 square tiles."""
    token_side = round(config.vision_config.patch_size[0] / config.downsample_ratio)
    side, tiles = tiling(max_pixels, config.vision_config.image_size[0], token_side)
    processor.image_processor.size = {"height": side, "width": side}
    processor.image_processor.max_patches = min(tiles, 12)
    processor.image_seq_length = (side // token_side) ** 2
    return as_it_is


def bound_smolvlm_images(processor: Any, config: Any, max_pixels: int) -> Fit:
    """An image is cut into up to 4 x 4 square tiles."""
    token_side = config.vision_config.patch_size * config.scale_factor
    side, tiles = tiling(max_pixels, config.vision_config.image_size, token_side)
    across = min(math.isqrt(tiles), 4)
    processor.image_processor.size = {"longest_edge": across * side}
    processor.image_processor.max_image_size = {"longest_edge": side}
    processor.image_processor.do_image_splitting = across > 1
    processor.image_seq_len = (side // token_side) ** 2
    return as_it_is


KNOBS = {
    "qwen2_vl": bound_qwen_images,
    "qwen2_5_vl": bound_qwen_images,
    "qwen3_vl": bound_qwen_images,
    "internvl": bound_internvl_images,
    "idefics3": bound_smolvlm_images,  # SmolVLM's checkpoints have either type
    "smolvlm": bound_smolvlm_images,
}
