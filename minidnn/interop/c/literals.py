"""Values and users' text, written as C."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn.buffers import Array

_NOT_FINITE = {"inf": "FLOAT_INFINITY", "-inf": "-FLOAT_INFINITY", "nan": "FLOAT_NAN"}


def c_type(dtype: np.dtype[Any]) -> str:
    return "float" if dtype == np.float32 else f"{dtype.name}_t"


def numbers(values: Array) -> list[str]:
    """Floats get the fewest digits that give the same bits."""
    with np.printoptions(legacy=False):
        texts: list[str] = values.astype(str).tolist()
    if values.dtype.kind != "f":
        return texts
    return [_NOT_FINITE.get(text) or f"{text}f" for text in texts]


def literal(value: Any) -> str:
    """A number, a tuple of such for an initializer, or text that is C already."""
    if isinstance(value, str):
        return value
    if isinstance(value, tuple):
        return f"{{{', '.join(map(literal, value))}}}"
    if isinstance(value, float | np.floating):
        with np.errstate(over="ignore"):
            return numbers(np.array([value], np.float32))[0]
    return str(int(value))


def quoted(text: str) -> str:
    """A string literal of the UTF-8 bytes, in plain ASCII. It is safe in a comment too."""
    # A question mark could begin a trigraph, and an asterisk begin or end a comment.
    characters = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?*' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace")
    )
    return f'"{"".join(characters)}"'
