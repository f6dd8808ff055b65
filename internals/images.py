"""Image files, as people have them, to plain RGB pixels."""

import hashlib
import io
from pathlib import Path

from PIL import Image, ImageOps

MAX_PIXELS = 120_000_000
MAX_ASPECT = 200  # Qwen's processor refuses a thinner strip
Image.MAX_IMAGE_PIXELS = MAX_PIXELS

ImageFile = Path | bytes  # its path, or its contents


def load_image(source: ImageFile) -> Image.Image:
    """Any common image as upright 8-bit RGB, with transparency on white."""
    readable = io.BytesIO(source) if isinstance(source, bytes) else source
    with Image.open(readable) as file:
        check_size(*file.size)  # from the header: nothing is decoded yet
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def check_size(width: int, height: int) -> None:
    too_large = width * height > MAX_PIXELS
    too_thin = max(width, height) > MAX_ASPECT * min(width, height)
    if too_large or too_thin:
        raise ValueError(f"{width}x{height} is past {MAX_PIXELS:,} pixels or {MAX_ASPECT}:1; resize or crop it")


def digest_pixels(image: Image.Image) -> bytes:
    """Equal for images that look the same, whatever their files."""
    return hashlib.sha256(f"{image.size}".encode() + image.tobytes()).digest()


def digest_image(image: ImageFile) -> str | ValueError:
    """A hash of the decoded pixels, or why there are none."""
    try:
        pixels = load_image(image)
    except FileNotFoundError:
        return ValueError(f"{image!s} does not exist; paths are relative to the data file")
    except Exception as error:  # each of Pillow's decoders has its own errors
        name = "an embedded image" if isinstance(image, bytes) else image
        return ValueError(f"{name} cannot be used ({error}); replace it or drop the row")
    return digest_pixels(pixels).hex()
