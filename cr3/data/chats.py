"""A prompt that is saved as a chat: TRL's and verl's roles and contents, or VLM-R1's speakers and values."""

import re
from dataclasses import dataclass, field
from typing import Any

from cr3.errors import UserError

MARKER = "<image>"
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}


@dataclass(frozen=True)
class Chat:
    prompt: Any  # with a MARKER for each image that it places
    system: Any = None
    reply: Any = None
    images: list[Any] = field(default_factory=list)  # those that the user's turns themselves hold or name
    history: list[Any] = field(default_factory=list)  # before the prompt: what the user said, the reply, and so on


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) for turn in value)


def read_chat(turns: list[dict[str, Any]]) -> Chat:
    """
    >>> read_chat([{"from": "human", "value": "<image>Which?"}, {"from": "gpt", "value": "red"}])
    Chat(prompt='<image>Which?', system=None, reply='red', images=[], history=[])
    """
    roles = [role_of(turn) for turn in turns]
    if not re.fullmatch("(system,)?(user,assistant,)*user(,assistant)?", ",".join(roles)):
        shown = ", ".join(roles[:8])
        raise UserError(f"the chat's turns are {shown}; after any system turn, user and assistant must take turns")
    texts = list(map(text_of, turns))
    system = texts.pop(0) if roles[0] == "system" else None
    reply = texts.pop() if roles[-1] == "assistant" else None
    images = [image for turn in turns if role_of(turn) == "user" for image in images_of(turn)]
    return Chat(texts[-1], system, reply, images, history=texts[:-1])


def role_of(turn: dict[str, Any]) -> str:
    speaker = turn.get("role") or turn.get("from")
    if speaker is None:
        raise UserError('a turn of the chat has no "role"; write it as {"role": "user", "content": ...}')
    return ROLES.get(str(speaker).lower(), str(speaker))


def content_of(turn: dict[str, Any]) -> Any:
    content = turn.get("content")
    return turn.get("value") if content is None else content


def parts_of(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Empty, unless the content is a list of {"type": ...}."""
    content = content_of(turn)
    return content if is_chat(content) and all("type" in part for part in content) else []


def text_of(turn: dict[str, Any]) -> Any:
    parts = parts_of(turn)
    return "".join(map(part_text, parts)) if parts else content_of(turn)


def part_text(part: dict[str, Any]) -> str:
    if part["type"] in ("image", "image_url"):
        return MARKER
    if part["type"] == "text" and isinstance(part.get("text"), str):
        return part["text"]
    raise UserError(f"a part of the chat, of type {part['type']}, is neither text nor an image; drop it")


def images_of(turn: dict[str, Any]) -> list[Any]:
    """A part that is only {"type": "image"} takes its image from the row's column."""
    images = []
    for part in parts_of(turn):
        held = [value for key, value in part.items() if key in ("image", "image_url", "path", "url") and value]
        images += held[:1]
    return images
