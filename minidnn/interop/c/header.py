"""Names the files and their identifiers, and writes the .h file."""

from __future__ import annotations

import math
import os
import re
import textwrap
import unicodedata
from typing import NamedTuple

from minidnn.errors import ArgumentError
from minidnn.interop.c.calls import Entry, Library
from minidnn.interop.c.literals import literal, quoted
from minidnn.interop.preprocessing import image_rule
from minidnn.model import Model, engine_of
from minidnn.training.probabilities import final_squash, missing_squash

MARK = "// Written by minidnn."  # Both files begin with it.
ARENA_ALIGNMENT = 16
_STANDARD_HEADERS = ("math", "stddef", "stdint", "string")  # Those that the kernels include.


class Names(NamedTuple):
    source_path: str
    header_path: str
    prefix: str  # Of functions; macros have it in capitals.

    @staticmethod
    def of(path: str) -> Names:
        base, ending = os.path.splitext(path)
        stem = os.path.basename(base)
        if ending.lower() not in (".c", ".cc", ".cpp"):
            raise ArgumentError(f"{path}: this would be C source: end the name in .c")
        if not stem.isprintable() or re.search(r"""["'\\]|\?\?""", stem):
            raise ArgumentError(
                f"{path!r}: C cannot include a file whose name has quotes, a backslash, ?? or "
                "a control character"
            )
        if stem.lower() in _STANDARD_HEADERS:
            raise ArgumentError(f"{path}: {stem}.h would hide C's own header: choose another name")
        letters = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
        prefix = "_".join(re.findall("[A-Za-z0-9]+", letters))
        if not prefix:
            raise ArgumentError(
                f"{path}: the C function is named after the file, so the name needs an ASCII "
                "letter or digit"
            )
        return Names(path, f"{base}.h", f"model_{prefix}" if prefix[0].isdigit() else prefix)

    @property
    def header_file(self) -> str:
        return os.path.basename(self.header_path)


def parameters(library: Library) -> dict[str, str]:
    """What C calls the inputs x0, ... and the outputs y0, ..."""
    return {
        f"{feed}{index}": f"{name}{index if count > 1 else ''}"
        for feed, name, count in (("x", "input", library.inputs), ("y", "output", library.outputs))
        for index in range(count)
    }


def signature(names: Names, library: Library, entry: Entry) -> str:
    arrays = (
        f"{'const ' if feed[0] == 'x' else ''}{entry.c_type} *{name}"
        for feed, name in parameters(library).items()
    )
    return f"void {names.prefix}_{entry.suffix}({', '.join(arrays)}, void *arena)"


def text(names: Names, net: Model, library: Library, arena_bytes: int) -> str:
    macro = names.prefix.upper()
    lines = [MARK, f"#ifndef {macro}_MINIDNN_H", f"#define {macro}_MINIDNN_H", ""]
    lines += ["#include <stdint.h>", ""]
    if credit := net.metadata.get("credit"):
        lines += [f"// Credit for the weights: {quoted(str(credit))}", ""]
    for comment, defines in _sections(net, library, arena_bytes):
        lines += _comment(comment)
        lines += [f"#define {macro}_{name} {_operand(value)}" for name, value in defines.items()]
        lines.append("")
    lines += ["#ifdef __cplusplus", 'extern "C" {', "#endif", ""]
    for entry in library.entries:
        lines += [*_comment(entry.summary), f"{signature(names, library, entry)};", ""]
    lines += ["#ifdef __cplusplus", "}", "#endif", "", "#endif", ""]
    return "\n".join(lines)


def _comment(words: str) -> list[str]:
    return textwrap.wrap(words, 100, initial_indent="// ", subsequent_indent="// ")


def _operand(value: object) -> str:
    written = literal(value)
    return f"({written})" if written.startswith("-") else written


def _sections(
    net: Model, library: Library, arena_bytes: int
) -> list[tuple[str, dict[str, object]]]:
    """Each comment, and the macros under it."""
    engine = engine_of(net)
    shapes = (*engine.input_shapes, *engine.output_shapes)
    notes = [*[""] * library.inputs, *_output_notes(net)]
    sections: list[tuple[str, dict[str, object]]] = []
    for name, shape, note in zip(parameters(library).values(), shapes, notes, strict=True):
        layout = f", row-major and {engine.topology.data_format.replace('_', ' ')}"
        comment = f"`{name}` has shape {shape}{layout if len(shape) > 1 else ''}. {note}"
        sections.append((comment, {f"{name.upper()}_SIZE": math.prod(shape)}))
    if rule := image_rule(net):
        sizes = {"HEIGHT": rule["height"], "WIDTH": rule["width"], "CHANNELS": len(rule["mode"])}
        images = {f"IMAGE_{name}": size for name, size in sizes.items()}
        sections.insert(library.inputs, (rule["description"], images))
    if rate := sample_rate(net):
        comment = f"Sound has {rate} samples a second, each from -1 to 1."
        sections.insert(library.inputs, (comment, {"SAMPLE_RATE": rate}))
    if net.class_names:
        listed = "".join(f"    {quoted(str(name))}, \\\n" for name in net.class_names)
        classes = {"CLASS_COUNT": len(net.class_names), "CLASS_NAMES": f"{{ \\\n{listed}}}"}
        sections.append(("The classes in order, in UTF-8: an array's initializer.", classes))
    if library.defines:
        sections.append(("", dict(library.defines)))
    comment = (
        f"`arena` is scratch memory, aligned to {ARENA_ALIGNMENT} bytes. It may hold anything "
        "before a call and nothing of use after it. Calls that run at once each need their own. "
        "Inputs, outputs and the arena must not overlap."
    )
    return [*sections, (comment, {"ARENA_BYTES": arena_bytes})]


def sample_rate(net: Model) -> int | None:
    """That of the sound which the network takes, if it says."""
    rates = (getattr(layer, "sample_rate", None) for layer in engine_of(net).topology.layers)
    rate = next(filter(None, (*rates, net.metadata.get("sample_rate"))), None)
    return rate if isinstance(rate, int) else None


def _output_notes(net: Model) -> list[str]:
    """Only the first output has class names."""
    first, *others = engine_of(net).topology.outputs
    squash = missing_squash(first, net.loss[0] if isinstance(net.loss, list) else net.loss)
    note = (
        f"It holds scores, whose {squash} gives probabilities."
        if squash
        else "It holds probabilities."
    )
    return [note if net.class_names or final_squash(first) else "", *[""] * len(others)]
