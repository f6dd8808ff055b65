"""What a row keeps outside its prompt, put back into it: more images, earlier turns, and the boxes of placeholders."""

import itertools
import json
import re
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from cr3.data.cells import clean_text
from cr3.data.chats import MARKER, Chat, is_chat, read_chat
from cr3.data.columns import PICTURE, Columns, is_blank, normalised, seems_an_image, structure
from cr3.data.records import with_numbers
from cr3.errors import UserError

IMAGE_TAG = re.compile(r"<img>([^<>]+)</img>")
LINKED_IMAGE = re.compile(r"""<img\s[^<>]*?src=["']([^"'<>]+)["'][^<>]*>|!\[[^][]*\]\(([^()]+)\)""")  # HTML, Markdown
NUMBERED = re.compile(r"<image[ _]?(\d{1,3})>")  # MMMU's "<image 1>"
PLACEHOLDER = re.compile(r"<(ref)-object>|<(bbox)>")  # ms-swift's
NAMES_AN_IMAGE = re.compile(rf"{PICTURE}s?_?(?:id|name|file|file_?name|path|url|key|idx|index|base64|b64|fn|data)?s?")


def with_texts(chat: Chat, columns: Columns) -> Chat:
    """With the columns "input", "history" and "response", and with "objects" in the places that stand for them."""
    for name in columns.alpaca_input():
        chat = replace(chat, prompt=f"{chat.prompt}\n{clean_text(name, columns.record[name])}")
    for name in columns.extra("history"):
        chat = replace(chat, history=history_in(name, structure(columns.record[name])) + chat.history)
    if chat.reply is None:
        chat = replace(chat, reply=next(map(columns.record.get, columns.extra("reply")), None))
    if isinstance(chat.reply, str) and "</think>" in chat.reply and "<answer>" not in chat.reply:
        thought, end, answer = chat.reply.rpartition("</think>")
        chat = replace(chat, reply=f"{thought}{end}<answer>{answer.strip()}</answer>")
    return with_objects(chat, columns)


def history_in(name: str, cell: list[Any]) -> list[Any]:
    if is_chat(cell):
        return read_chat([*cell, {"role": "user"}]).history
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in cell):
        raise UserError(f'"{name}" is not a list of [question, reply] pairs; mend it, or rename that column')
    return list(itertools.chain(*cell))


def with_objects(chat: Chat, columns: Columns) -> Chat:
    names = columns.extra("objects")
    if not names:
        if "<ref-object>" in f"{chat.prompt}{chat.reply}" or str(chat.reply).strip() == "<bbox>":
            raise UserError('it has <ref-object> or <bbox>, and no "objects" to fill them from; write them out')
        return chat
    left = {kind: iter(values) for kind, values in objects_in(columns.record[names[0]]).items()}

    def value(placeholder: re.Match[str]) -> str:
        found = next(left[placeholder[1] or placeholder[2]], None)
        if found is None:
            raise UserError(f'"objects" has too few values for the {placeholder[0]} of its texts; give one for each')
        return found if isinstance(found, str) else json.dumps(found)

    texts = [*chat.history, chat.prompt, chat.reply]
    *history, prompt, reply = (PLACEHOLDER.sub(value, text) if isinstance(text, str) else text for text in texts)
    return replace(chat, history=history, prompt=prompt, reply=reply)


def objects_in(cell: Any) -> dict[str, list[Any]]:
    """{"ref": [...], "bbox": [...]}, or a list of {"caption", "bbox"}; either perhaps as JSON in a text."""
    objects = with_numbers(structure(cell))
    if is_chat(objects):
        return {"ref": [each.get("caption") for each in objects], "bbox": [each.get("bbox") for each in objects]}
    if not isinstance(objects, dict) or not all(isinstance(objects.get(kind) or [], list) for kind in ("ref", "bbox")):
        raise UserError('"objects" should be {"ref": [names], "bbox": [boxes]}, to fill <ref-object> and <bbox> from')
    return {kind: objects.get(kind) or [] for kind in ("ref", "bbox")}


def with_images(chat: Chat, columns: Columns) -> Chat:
    """With the images of further columns, in the columns' order, or else those that the text names."""
    by_number = dict(enumerate(chat.images, 1)) if not columns.extra("more images") else in_columns(columns)
    images = list(by_number.values())
    texts = [*chat.history, chat.prompt]
    said = "".join(map(str, texts[::2]))  # by the user

    numbers = [int(number) for number in NUMBERED.findall(said)]
    tag = IMAGE_TAG if "images" in columns.names or images or IMAGE_TAG.search(said) else LINKED_IMAGE
    named = [next(filter(None, match.groups())).strip() for match in tag.finditer(said)]
    if numbers and images and MARKER not in said:
        if missing := set(numbers) - by_number.keys():
            raise UserError(f"the prompt has <image {min(missing)}>, and the row has no image of that number; add it")
        unplaced = [image for number, image in by_number.items() if number not in numbers]
        images = unplaced + [by_number[number] for number in numbers]
        texts[0] = MARKER * len(unplaced) + texts[0]
        tag = NUMBERED
    elif named and images and file_names(images) not in ([], file_names(named)):
        raise UserError("its <img> tags name other images than its column does; keep one of the two")
    texts[::2] = [tag.sub(MARKER, text) if isinstance(text, str) else text for text in texts[::2]]
    return replace(chat, images=images or named, history=texts[:-1], prompt=texts[-1])


def in_columns(columns: Columns) -> dict[int, Any]:
    """The images, in the columns' order. Each has its column's number, if those tell them apart, or else its place."""
    names = [name for name in columns.record if name in (*columns.extra("more images"), columns.names.get("images"))]
    cells = {name: columns.record[name] for name in names if not is_blank(columns.record[name])}
    images = [image for cell in cells.values() for image in (cell if isinstance(cell, list) else [cell])]
    numbers = [int(re.sub(r"\D", "", name) or 1) for name in cells]
    return dict(
        zip(numbers, images, strict=True) if len(set(numbers)) == len(images) == len(cells) else enumerate(images, 1)
    )


def file_names(images: list[Any]) -> list[str]:
    return [PureWindowsPath(image).name for image in images if isinstance(image, str)]


def refuse_unread(chat: Chat, columns: Columns, has_reward: bool) -> None:
    """A question may have no image, but must not be asked without one that it has. A reward may read a further one."""
    paths = file_names(chat.images)
    if not chat.images and NUMBERED.search(str(chat.prompt)):
        raise UserError('the prompt has a numbered <image>, and the row no image; give them in "images"')
    for name in columns.others():
        cell = columns.record[name]
        if is_blank(cell) or cell == [] or name in columns.extra("more images"):
            continue
        if re.fullmatch("(video|audio)s?(_path)?", normalised(name)):
            raise UserError(f'"{name}" holds a video or a sound, and cr3 reads only images; give frames as "images"')
        if not chat.images and (seems_an_image(cell) or NAMES_AN_IMAGE.fullmatch(normalised(name))):
            raise UserError(f'"{name}" seems to hold an image, and is not read as one; give its path in "images"')
        is_its_name = isinstance(cell, str) and (not paths or PureWindowsPath(cell).name in paths)
        if re.search(PICTURE, normalised(name)) and seems_an_image(cell) and not (is_its_name or has_reward):
            mend = 'name it "image2" to show it, or without "image" to leave it out'
            raise UserError(f'"{name}" seems to hold a further image, and is not read as one; {mend}')
