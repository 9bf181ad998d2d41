"""HTML and SVG in which a plain string is always text."""

from __future__ import annotations

import html
from collections.abc import Iterable


class Markup(str):
    """What `tag` has built. Any other string is escaped."""


def _escaped(value: object) -> str:
    text = f"{value:.1f}".removesuffix(".0") if isinstance(value, float) else str(value)
    if not text.replace("\n", "").isprintable():  # control characters, and those that reorder text
        text = "".join(one if one.isprintable() or one == "\n" else ascii(one)[1:-1] for one in text)
    return html.escape(text)


def tag(name: str, /, *children: str | Iterable[str], **attributes: object) -> Markup:
    """`class_` gives `class`, and `text_anchor` gives `text-anchor`."""
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    inner = "".join(part if isinstance(part, Markup) else _escaped(part) for part in parts)
    spelt = "".join(f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{spelt}>{inner}</{name}>")


def shortened(text: str, length: int) -> str:
    """Keeps both ends, because the layers of a block differ at theirs."""
    head = (length - 1) // 3
    return text if len(text) <= length else f"{text[:head]}…{text[head + 1 - length :]}"
