"""Names the files and their identifiers, and writes the .h file."""

from __future__ import annotations

import math
import os
import re
import textwrap
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from minidnn.classify import EIGHT_BIT, PIXEL_RANGE, image_shape, sample_rate_of
from minidnn.errors import ArgumentError, ModelFileError
from minidnn.interop.c.calls import Entry, Library
from minidnn.interop.c.literals import literal, quoted
from minidnn.interop.preprocessing import image_rule
from minidnn.model import Model, engine_of
from minidnn.serialization import check_writable
from minidnn.serialization.files import reading
from minidnn.training.probabilities import missing_squash

MARK = "// Written by minidnn."  # Both files begin with it.
ARENA_ALIGNMENT = 16
SOURCE_ENDINGS = (".c", ".cc", ".cpp")
_STANDARD_HEADERS = ("math", "stddef", "stdint", "string")  # Those that the kernels include.
_Section = tuple[str, Mapping[str, object]]  # A comment, and the macros under it.


class Names(NamedTuple):
    source_path: str
    header_path: str
    prefix: str  # Of functions; macros have it in capitals.

    @staticmethod
    def of(path: str) -> Names:
        base, ending = os.path.splitext(path)
        stem = os.path.basename(base)
        if ending.lower() not in SOURCE_ENDINGS:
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


def check_replaceable(names: Names) -> None:
    """Each file must be new, empty or an earlier export, so that writing it loses nothing."""
    for path in (names.source_path, names.header_path):
        check_writable(path)
        if os.path.isfile(path):
            with reading(path) as file:
                start = file.read(len(MARK))
            if start not in (b"", MARK.encode()):
                raise ModelFileError(f"{path} exists, and export replaces only C that it wrote")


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


def _sections(net: Model, library: Library, arena_bytes: int) -> Iterator[_Section]:
    engine = engine_of(net)
    layout = f", row-major and {engine.topology.data_format.replace('_', ' ')}"
    shapes = (*engine.input_shapes, *engine.output_shapes)
    for name, shape in zip(parameters(library).values(), shapes, strict=True):
        comment = f"`{name}` has shape {shape}{layout if len(shape) > 1 else ''}."
        yield comment, {f"{name.upper()}_SIZE": math.prod(shape)}
    yield from _about_the_input(net)
    if net.class_names:
        yield from _about_the_classes(net, net.class_names)
    if library.defines:
        yield "", library.defines
    comment = (
        f"`arena` is scratch memory, aligned to {ARENA_ALIGNMENT} bytes. It may hold anything "
        "before a call and nothing of use after it. Calls that run at once each need their own. "
        "Inputs, outputs and the arena must not overlap."
    )
    yield comment, {"ARENA_BYTES": arena_bytes}


def _about_the_input(net: Model) -> Iterator[_Section]:
    if rate := sample_rate_of(net):
        yield f"Sound has {rate} samples a second, each from -1 to 1.", {"SAMPLE_RATE": rate}
    if rule := image_rule(net):
        height, width, channels = image_shape(net)
        black, white = map(float, net.metadata.get(PIXEL_RANGE, EIGHT_BIT))
        facts = {"HEIGHT": height, "WIDTH": width, "CHANNELS": channels}
        facts["CHANNELS_FIRST"] = engine_of(net).topology.data_format == "channels_first"
        named = {**facts, "BLACK": black, "WHITE": white}.items()
        yield rule["description"], {f"IMAGE_{name}": value for name, value in named}


def _about_the_classes(net: Model, names: Sequence[str]) -> Iterator[_Section]:
    listed = "".join(f"    {quoted(str(name))}, \\\n" for name in names)
    classes = {"CLASS_COUNT": len(names), "CLASS_NAMES": f"{{ \\\n{listed}}}"}
    yield "The classes in order, in UTF-8: an array's initializer.", classes
    loss = net.loss[0] if isinstance(net.loss, list) else net.loss
    squash = missing_squash(engine_of(net).topology.outputs[0], loss)
    comment = (
        "Which function, if any, turns the classes' scores into probabilities. A single score for "
        "two classes is the second's."
    )
    yield comment, {f"NEEDS_{name.upper()}": squash == name for name in ("softmax", "sigmoid")}
