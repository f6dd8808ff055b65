"""COCO's photos with their captions and objects, from its own annotation files or from a photos.jsonl."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cr3.data.records import read_json, read_records
from cr3.errors import UserError
from cr3.evaluation.cells import text_cell
from cr3.evaluation.files import image_finder

WHERE = "cocodataset.org has val2017.zip and annotations_trainval2017.zip: unpack both into one folder"

Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the photo


@dataclass(frozen=True)
class Photo:
    file: Path
    captions: list[str]
    areas: dict[str, float]  # kind of object -> the share of the photo that its boxes cover, summed
    boxes: list[tuple[str, Box]]  # each object's kind and place


def read_photos(folder: Path) -> list[Photo]:
    """Those that have a caption and an object, each once, by name. Those whose files are missing are counted."""
    listing = folder / "photos.jsonl"
    listed = list(listed_photos(listing) if listing.exists() else annotated_photos(folder))
    if not listed:
        raise UserError(f"{folder} has no photos.jsonl, nor captions_*.json beside instances_*.json. {WHERE}")
    present = [photo for photo in listed if photo.file.is_file()]
    if not present:
        raise UserError(f"none of the {len(listed)} photos is there, such as {listed[0].file}. {WHERE}")
    usable = {photo.file.name: photo for photo in present if photo.captions and photo.areas}
    missing = len(listed) - len(present)
    print(f"{len(usable)} photos can be paired, of {len(listed)} that are listed; {missing} are missing")
    return [usable[name] for name in sorted(usable)]


@contextlib.contextmanager
def reading(source: object) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"{source}: missing {error}. Mend that, or download the file again") from None
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"{source}: {error}. Mend that, or download the file again") from None


def listed_photos(file: Path) -> Iterator[Photo]:
    """A row has a file, its captions, and objects with a name and a box, whose edges are shares of the photo."""
    locate = image_finder(file, "images")
    for source, row in read_records(file):
        with reading(source):
            if isinstance(row, ValueError):
                raise row
            boxes = []
            for thing in row["objects"]:
                left, top, right, bottom = map(float, thing["box"])
                boxes.append((thing["name"], (right - left) * (bottom - top), (left, top, right, bottom)))
            if not isinstance(row["captions"], list):
                raise UserError("captions should be a list")
            photo = make_photo(locate(text_cell("file", row["file"])), row["captions"], boxes)
        yield photo


def annotated_photos(folder: Path) -> Iterator[Photo]:
    """Of each part, such as val2017. One whose photos were not downloaded is not read, if another's were."""
    files = sorted([*folder.glob("captions_*.json"), *folder.glob("annotations/captions_*.json")])
    downloaded = [file for file in files if any((place / part_of(file)).is_dir() for place in places(file))]
    for file in downloaded or files:
        yield from photos_of_part(file)


def part_of(captions_file: Path) -> str:
    return captions_file.stem.removeprefix("captions_")


def places(captions_file: Path) -> list[Path]:
    above = captions_file.absolute().parents[:2]
    return [*above, *(folder / "images" for folder in above)]


def photos_of_part(captions_file: Path) -> list[Photo]:
    part = part_of(captions_file)
    instances_file = captions_file.with_name(f"instances_{part}.json")
    locate = image_finder(captions_file, part, f"images/{part}", "images")

    captions = defaultdict(list)
    described = read_json(captions_file)
    with reading(captions_file):
        for note in described["annotations"]:
            captions[note["image_id"]].append(note["caption"])

    boxes = defaultdict(list)
    instances = read_json(instances_file)
    with reading(instances_file):
        kinds = {kind["id"]: kind["name"] for kind in instances["categories"]}
        for note in instances["annotations"]:
            boxes[note["image_id"]].append((kinds[note["category_id"]], note["bbox"]))  # in pixels
        photos = []
        for image in instances["images"]:
            wide, high = image["width"], image["height"]
            shares = []
            for kind, (left, top, width, height) in boxes[image["id"]]:
                box = (left / wide, top / high, (left + width) / wide, (top + height) / high)
                shares.append((kind, width * height / (wide * high), box))
            photos.append(make_photo(locate(image["file_name"]), captions[image["id"]], shares))
    return photos


def make_photo(file: Path, captions: list[Any], boxes: list[tuple[str, float, Box]]) -> Photo:
    areas: dict[str, float] = {}
    for kind, area, _ in boxes:
        if area > 0:
            areas[str(kind)] = areas.get(str(kind), 0) + area
    texts = [" ".join(caption.split()) for caption in captions if isinstance(caption, str)]
    return Photo(file, [text for text in texts if text], areas, [(str(kind), box) for kind, _, box in boxes])
