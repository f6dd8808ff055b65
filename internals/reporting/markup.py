"""Pieces of HTML. Whatever a user wrote or a model said goes through text()."""

import base64
import html
import io
from collections.abc import Iterable, Sequence


def text(value: object) -> str:
    return html.escape(str(value))


def shortened(name: str, most: int) -> str:
    """Both ends stay, because names tend to differ there.

    >>> shortened("runs/a-long-name/seed-1", 13)
    'runs/a…seed-1'
    """
    if len(name) <= most:
        return name
    kept = (most - 1) // 2
    return f"{name[:kept]}…{name[-kept:]}"


def image_tag(file: io.BytesIO, codec: str, description: str, style: str) -> str:
    data = base64.b64encode(file.getvalue()).decode()
    source = f"data:image/{codec};base64,{data}"
    return f'<img class="{style}" alt="{text(description)}" src="{source}">'


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    body = "".join(table_line("td", cells) for cells in lines)
    return f"<table>{table_line('th', header)}{body}</table>"


def table_line(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{text(cell)}</{tag}>" for cell in cells) + "</tr>"
