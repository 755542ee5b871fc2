"""Reads the C files in `kernels/`, and puts together the parts of them that an export uses.

A definition is a function that begins with INLINE or HELPER, a `typedef struct`, or a one-line use
of a macro whose first argument names a function. It takes the comment above it along.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from pathlib import Path

FOLDER = Path(__file__).with_name("kernels")
_DEFINITION = re.compile(
    r"""^(?://.*\n)* (?:
        (?:INLINE|HELPER)\ [^(]*?\b(?P<function>\w+)\( (?:[^{]*\{.*\}|(?s:.*?)^\})
        | typedef\ struct\ \{ (?P<fields>[^}]*) \}\ (?P<struct>\w+);
        | [A-Z_]+\( (?P<made>[a-z]\w*) ,.*\)
    )\n""",
    re.MULTILINE | re.VERBOSE,
)
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_TYPEDEF = re.compile(r"^typedef (?!struct)\w+ (\w+)", re.MULTILINE)
_MACRO = re.compile(r"^#define (\w+)", re.MULTILINE)
_COMMENT = re.compile(r"//.*")


@functools.cache
def _files() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.h"))}


def _name(definition: re.Match[str]) -> str:
    return definition["function"] or definition["struct"] or definition["made"]


@functools.cache
def _definitions() -> dict[str, tuple[str, re.Match[str]]]:
    """By name: its file, and its text."""
    return {
        _name(found): (file, found)
        for file, text in _files().items()
        for found in _DEFINITION.finditer(text)
    }


def shape_of(kernel: str) -> tuple[str, list[str]]:
    """The struct that the kernel takes first, and its fields in order."""
    struct = _definitions()[kernel][1][0].partition(f"{kernel}(const ")[2].split()[0]
    fields = _COMMENT.sub("", _definitions()[struct][1]["fields"])
    return struct, re.findall(r"(\w+)(?:\[\w+\])*[,;]", fields)


def assembled(names: Iterable[str]) -> str:
    """These definitions, and all that they need, as one text."""
    texts: dict[str, str] = {}

    def include(file: str) -> None:
        if file not in texts:
            for needed in _INCLUDE.findall(_files()[file]):
                include(needed)
            texts[file] = _INCLUDE.sub("", _files()[file]).replace("#pragma once\n", "")

    used = set(names)
    for file in ("base.h", *sorted({_definitions()[name][0] for name in used})):
        include(file)
    text = "\n".join(texts.values())
    used |= _words(_DEFINITION.sub("", text))
    # C defines a name before it uses it, so one pass from the end finds all.
    for definition in reversed(list(_DEFINITION.finditer(text))):
        if _name(definition) in used:
            used |= _words(definition[0])
    text = _DEFINITION.sub(lambda found: found[0] if _name(found) in used else "", text)
    return re.sub(r"\n{3,}", "\n\n", text)


def enclosed(code: str, more_names: Iterable[str], prefix: str) -> str:
    """Gives the code's own names a prefix and ends its macros, so that any other can follow it."""
    own = [*map(_name, _DEFINITION.finditer(code)), *_TYPEDEF.findall(code), *more_names]
    own = list(dict.fromkeys(own))
    renames = "".join(f"#define {name} {prefix}_own_{name}\n" for name in own)
    ends = "".join(f"#undef {name}\n" for name in dict.fromkeys([*own, *_MACRO.findall(code)]))
    start = code.index("\ntypedef ")  # After the standard headers.
    comment = "// So that several models can be included in one file."
    return f"{code[:start]}\n{comment}\n{renames}{code[start:]}\n{ends}"


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", _COMMENT.sub("", code)))
