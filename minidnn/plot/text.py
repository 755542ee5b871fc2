"""Names come from files and folders. Wherever they are shown, they must stay plain text."""

from __future__ import annotations

import re

# Control codes, line separators, changes of writing direction, and undecodable bytes of a path.
_UNPRINTABLE = "[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """One line that a terminal or a picture shows as it is."""
    return re.sub(_UNPRINTABLE, lambda found: ascii(found[0])[1:-1], text)


def shortened(text: str, most: int) -> str:
    """The middle gives way, as names often differ only at one end."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def spreadsheet_cell(text: str) -> str:
    """A spreadsheet would run a name such as "=1+1" as a formula."""
    text = printable(text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not re.fullmatch(r"-[0-9.]+(e-?[0-9]+)?", text) else text


def dot_string(*lines: str) -> str:
    """A quoted Graphviz label. Graphviz expands backslash codes and HTML entities in those."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
