"""Users' names in pictures, where they must stay plain text."""

from __future__ import annotations

from minidnn.serialization.text import printable


def shortened(text: str, most: int) -> str:
    """The middle gives way, as names often differ only at one end."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def dot_string(*lines: str) -> str:
    """A quoted Graphviz label. Graphviz expands backslash codes and HTML entities in those."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
