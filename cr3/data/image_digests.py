"""Digests of images' pixels, remembered by their files' bytes: hashing a file is much quicker than decoding it."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tqdm import tqdm

from cr3.data.images import digest_image
from cr3.errors import UserError
from tasks import ImageFile

Known = dict[str, str]  # a hash of a file's bytes -> the digest of its pixels


def digest_images(images: Sequence[ImageFile], known: Known) -> dict[ImageFile, str | ValueError]:
    """Each image's digest, or why it has none. New digests are added to `known`."""
    with ThreadPoolExecutor() as pool:
        digests = pool.map(partial(look_up_or_decode, known), images)
        progress = tqdm(digests, "checking images", len(images), delay=2, leave=False)
        return dict(zip(images, progress, strict=True))


def look_up_or_decode(known: Known, image: ImageFile) -> str | ValueError:
    try:
        key = hash_bytes(image)
    except (OSError, ValueError):
        return digest_image(image)  # which says what is wrong
    digest = known.get(key) or digest_image(image)
    if isinstance(digest, str):
        known[key] = digest
    return digest


def hash_bytes(image: ImageFile) -> str:
    if isinstance(image, bytes):
        return hashlib.sha256(image).hexdigest()
    if not image.is_file():  # a device may never end
        raise UserError(f"{image} is not a file")
    with open(image, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
