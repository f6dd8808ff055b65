"""Pieces of HTML. Whatever a user wrote or a model said goes through text()."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from cr3.data.images import load_image

OPENING = (
    '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
)
CLOSING = "</body></html>\n"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #222 }
.chart { width: 100% } h2 { margin: 1.2em 0 .3em } table { border-collapse: collapse }
td, th { padding: 2px 10px; text-align: left; vertical-align: top }
.group { border: 1px solid #ddd; border-radius: 6px; padding: .2em 1em .8em; margin: 1em 0 }
.group img { max-height: 160px; margin-right: 8px; border: 1px solid #ddd }
.text { white-space: pre-wrap; overflow-wrap: anywhere; font-family: ui-monospace, monospace; font-size: 13px }
.up { background: #e2f4e4 } .down { background: #fbe6e4 }
"""


def document(title: str, body: str) -> str:
    head = f"{OPENING}<title>{text(title)}</title><style>{STYLE}</style></head>"
    return f"{head}<body><h1>{text(title)}</h1>{body}{CLOSING}"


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


def thumbnail(path: str | None) -> str:
    if not path or not isinstance(path, str):
        return "<p>(an image that is embedded in the data file)</p>"
    jpeg = io.BytesIO()
    try:
        image = load_image(Path(path))
        image.thumbnail((320, 320))
        image.save(jpeg, "JPEG", quality=88)
    except Exception:  # each of Pillow's decoders has its own errors
        return f"<p>(the image {text(shortened(path, 300))} is no longer there, or cannot be read)</p>"
    return image_tag(jpeg, "jpeg", Path(path).name, "photo")


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    body = "".join(table_line("td", cells) for cells in lines)
    return f"<table>{table_line('th', header)}{body}</table>"


def table_line(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{text(cell)}</{tag}>" for cell in cells) + "</tr>"
