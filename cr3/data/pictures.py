"""A question's images, wherever its row keeps them: in further columns, or named in its text."""

import re
from pathlib import PureWindowsPath
from typing import Any

from cr3.data.cells import is_blank, listed, seems_an_image
from cr3.data.columns import NAMES_A_VIDEO, NAMES_AN_IMAGE, PICTURE, Columns, normalised
from cr3.data.records import Record
from cr3.data.rows import MARKER
from cr3.errors import UserError

IMAGE_TAG = re.compile(r"<img>([^<>]+)</img>")
LINKED_IMAGE = re.compile(r"""<img\s[^<>]*?src=["']([^"'<>]+)["'][^<>]*>|!\[[^][]*\]\(([^()]+)\)""")  # HTML, Markdown
NUMBERED = re.compile(r"<image[ _]?(\d{1,3})>")  # MMMU's "<image 1>"


def gather(row: Record, record: Record, columns: Columns) -> None:
    """Gives the row all its "images", in the order in which they are shown, with a MARKER for each that has a place."""
    by_number = in_columns(record, columns) or dict(enumerate(row["images"], 1))
    images = list(by_number.values())
    turns = row["turns"]
    said = "".join(turns[::2])  # by the user

    if numbers := [int(number) for number in NUMBERED.findall(said)] if MARKER not in said else []:
        if missing := set(numbers) - by_number.keys():
            raise UserError(f"the prompt has <image {min(missing)}>, and the row has no image of that number; add it")
        unplaced = [image for number, image in by_number.items() if number not in numbers]
        images = unplaced + [by_number[number] for number in numbers]
        turns[0] = MARKER * len(unplaced) + turns[0]
        tag = NUMBERED
    else:
        tag = IMAGE_TAG if images or "images" in columns.roles or "<img>" in said else LINKED_IMAGE
        named = [next(filter(None, match.groups())).strip() for match in tag.finditer(said)]
        if named and file_names(images) not in ([], file_names(named)):
            raise UserError("its <img> tags name other images than its column does; keep one of the two")
        images = images or named
    turns[::2] = [tag.sub(MARKER, text) for text in turns[::2]]
    row["images"] = images
    row["markers_are_text"] &= not images


def in_columns(record: Record, columns: Columns) -> dict[int, Any]:
    """Of a file with several columns of images. Each has its column's number, or its place if those are alike."""
    if "more images" not in columns.roles:
        return {}
    wanted = columns.roles["more images"] + columns.roles.get("images", [])
    names = [name for name in columns.names if name in wanted and listed(record.get(name))]
    images = [image for name in names for image in listed(record[name])]
    numbers = [int(re.sub(r"\D", "", name) or 1) for name in names]
    are_numbered = len(set(numbers)) == len(images) == len(names)
    return dict(zip(numbers, images, strict=True) if are_numbered else enumerate(images, 1))


def file_names(images: list[Any]) -> list[str]:
    return [PureWindowsPath(image).name for image in images if isinstance(image, str)]


def refuse_unread(row: Record, record: Record, columns: Columns, has_reward: bool) -> None:
    """A question may have no image, but must not be asked without one that it has. A reward may read a further one."""
    for name in columns.suspects:
        cell = record.get(name)
        if is_blank(cell) or cell == []:
            continue
        if re.fullmatch(NAMES_A_VIDEO, normalised(name)):
            raise UserError(f'"{name}" holds a video or a sound, and cr3 reads only images; give frames as "images"')
        if not row["images"] and (seems_an_image(cell) or re.fullmatch(NAMES_AN_IMAGE, normalised(name))):
            raise UserError(f'"{name}" seems to hold an image, and is not read as one; give its path in "images"')
        if re.search(PICTURE, normalised(name)) and seems_an_image(cell) and not has_reward:
            shown = file_names(row["images"])
            if not isinstance(cell, str) or (shown and PureWindowsPath(cell).name not in shown):
                mend = 'name it "image2" to show it, or without "image" to leave it out'
                raise UserError(f'"{name}" seems to hold a further image, and is not read as one; {mend}')
