"""Image files, as people have them, to plain RGB pixels."""

import hashlib
import io
import mmap

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from cr3.errors import UserError
from tasks import ImageFile

MAX_PIXELS = 120_000_000
MAX_ASPECT = 200  # Qwen's processor refuses a thinner strip
BYTES_A_PIXEL = 20  # of memory, to decode an image and then shrink it for a model
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # 64 MB of metadata, also in one piece
TURNS = {  # EXIF's orientation, and what sets it upright
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_image(source: ImageFile) -> Image.Image:
    """Any common image as upright 8-bit RGB, with transparency on white."""
    try:
        return decode(source)
    except FileNotFoundError:
        raise UserError(f"{source!s} does not exist; paths are relative to the data file") from None
    except Exception as error:  # each of Pillow's decoders has its own errors
        name = "an embedded image" if isinstance(source, bytes) else source
        cause = "there is too little memory to decode it" if isinstance(error, MemoryError) else error
        raise UserError(f"{name} cannot be used ({cause}); mend or replace it") from error


def decode(source: ImageFile) -> Image.Image:
    readable = io.BytesIO(source) if isinstance(source, bytes) else source
    with Image.open(readable) as file:
        check_size(*file.size)  # from the header: nothing is decoded yet
        check_room(*file.size)
        file.load()
        image = upright(file)
    if image.mode.startswith(("I", "F")):  # which convert() would clip
        image = in_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # or a model's processor would read the orientation again
    return image


def in_8_bits(grey: Image.Image) -> Image.Image:
    """16 bits have their white at 65,535. Floats and 32 bits have none, so it is the first usual one that fits."""
    values = np.asarray(grey, dtype=np.float32)
    finite = values[np.isfinite(values)]
    black, most = min(0, finite.min(initial=0)), finite.max(initial=0)
    whites = (65535,) if grey.mode.startswith("I;") else (1, 255, 65535)
    white = next((white for white in whites if most <= white and not black), most)
    scaled = (np.nan_to_num(values).clip(black, white) - black) * (255 / (white - black))
    return Image.fromarray(scaled.round().astype(np.uint8))


def upright(image: Image.Image) -> Image.Image:
    """Not ImageOps.exif_transpose, which also writes the metadata back, and fails on any odd entry in it."""
    try:
        turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # metadata that cannot be read says nothing about the pixels
        turn = None
    return image if turn is None else image.transpose(turn)


def check_size(width: int, height: int) -> None:
    too_large = width * height > MAX_PIXELS
    too_thin = max(width, height) > MAX_ASPECT * min(width, height)
    if too_large or too_thin:
        raise UserError(f"{width}x{height} is past {MAX_PIXELS:,} pixels or {MAX_ASPECT}:1; resize or crop it")


def check_room(width: int, height: int) -> None:
    """Ask for the memory and hand it back untouched, which takes no time."""
    needed = width * height * BYTES_A_PIXEL
    try:
        mmap.mmap(-1, needed, access=mmap.ACCESS_COPY).close()
    except OSError:
        need = f"{width}x{height} pixels need {needed / 1e9:.2g} GB of memory, at {BYTES_A_PIXEL} bytes each"
        raise UserError(f"{need}, which is more than this process may take; resize it") from None


def digest_image(image: ImageFile) -> str | ValueError:
    """A hash of the decoded pixels, or why there are none."""
    try:
        pixels = load_image(image)
        return hashlib.sha256(f"{pixels.size}".encode() + pixels.tobytes()).hexdigest()
    except UserError as error:
        return error
    except MemoryError:  # other threads took the room since it was checked
        return UserError("there is too little memory to check this row's image beside the others; resize it")
