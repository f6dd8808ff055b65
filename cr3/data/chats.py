"""A prompt that is saved as a chat: TRL's and verl's roles and contents, or VLM-R1's speakers and values."""

from dataclasses import dataclass, field
from typing import Any

from cr3.errors import UserError

MARKER = "<image>"
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
ORDERS = (["user"], ["system", "user"], ["user", "assistant"], ["system", "user", "assistant"])


@dataclass(frozen=True)
class Chat:
    prompt: Any  # with a MARKER for each image that it places
    system: Any = None
    reply: Any = None
    images: list[Any] = field(default_factory=list)  # those that the user's turn itself holds or names


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) for turn in value)


def read_chat(turns: list[dict[str, Any]]) -> Chat:
    """
    >>> read_chat([{"from": "human", "value": "<image>Which?"}, {"from": "gpt", "value": "red"}])
    Chat(prompt='<image>Which?', system=None, reply='red', images=[])
    """
    roles = [role_of(turn) for turn in turns]
    if roles not in ORDERS:
        shown = ", ".join(roles[:6])
        raise UserError(f"the chat's turns are {shown}; give one user turn, with at most a system turn and a reply")
    by_role = dict(zip(roles, turns, strict=True))
    texts = {role: text_of(turn) for role, turn in by_role.items()}
    return Chat(texts["user"], texts.get("system"), texts.get("assistant"), images_of(by_role["user"]))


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
