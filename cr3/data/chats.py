"""A prompt that is saved as a chat: TRL's and verl's roles and contents, or VLM-R1's speakers and values."""

import re
from typing import Any

from cr3.data.records import Record
from cr3.data.rows import MARKER
from cr3.errors import UserError

ROLES = {"human": "user", "gpt": "assistant"}


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(turn, dict) for turn in cell)


def read_chat(turns: list[Record]) -> Record:
    """`turns` ends with the question. `images` are those that the user's turns themselves hold or name.

    >>> read_chat([{"from": "human", "value": "<image>Which?"}, {"from": "gpt", "value": "red"}])
    {'system': None, 'turns': ['<image>Which?'], 'reply': 'red', 'images': []}
    """
    roles = list(map(role_of, turns))
    if not re.fullmatch("(system,)?(user,assistant,)*user(,assistant)?", ",".join(roles)):
        shown = ", ".join(roles[:8])
        raise UserError(f"the chat's turns are {shown}; after any system turn, user and assistant must take turns")
    texts = list(map(text_of, turns))
    system = texts.pop(0) if roles[0] == "system" else None
    reply = texts.pop() if roles[-1] == "assistant" else None
    images = []
    for turn, role in zip(turns, roles, strict=True):
        for part in parts_of(turn) if role == "user" else []:
            images += [part[key] for key in ("image", "image_url", "path", "url") if part.get(key)][:1]
    return {"system": system, "turns": texts, "reply": reply, "images": images}


def role_of(turn: Record) -> str:
    speaker = str(turn.get("role") or turn.get("from") or "").lower()
    if not speaker:
        raise UserError('a turn of the chat has no "role"; write it as {"role": "user", "content": ...}')
    return ROLES.get(speaker, speaker)


def parts_of(turn: Record) -> list[Record]:
    """Empty, unless the content is a list of {"type": ...}."""
    content = content_of(turn)
    return content if is_chat(content) and all("type" in part for part in content) else []


def content_of(turn: Record) -> Any:
    return turn.get("value") if turn.get("content") is None else turn["content"]


def text_of(turn: Record) -> Any:
    parts = parts_of(turn)
    return "".join(map(part_text, parts)) if parts else content_of(turn)


def part_text(part: Record) -> str:
    if part["type"] in ("image", "image_url"):
        return MARKER
    if part["type"] == "text" and isinstance(part.get("text"), str):
        return part["text"]
    raise UserError(f"a part of the chat, of type {part['type']}, is neither text nor an image; drop it")
