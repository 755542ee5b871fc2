"""What a C file does: functions that are lists of kernel calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minidnn.buffers import Buffer


class UnsupportedError(Exception):
    """Says what cannot be exported, and why."""


@dataclass(eq=False)
class Call:
    """`kernel(&shape, *reads, *writes)`, for a function in one of the files in `kernels/`.

    `shape` has a value for each field of the kernel's struct: a number, a tuple for an array or an
    inner struct, or C text. A read may also be None for a null pointer, or C text. Calls that
    differ only in their buffers share their code.
    """

    kernel: str
    shape: Mapping[str, Any]
    reads: Mapping[str, Buffer | str | None]
    writes: Mapping[str, Buffer]  # The first is the result. The others may be scratch.
    # Reads whose place the result may take exactly, if no later call needs them.
    in_place: Sequence[Buffer] = ()
    # Reads that the result may likewise overlap, if it starts at least so many bytes before them.
    leads: Mapping[Buffer, int] = field(default_factory=dict)
    layer: str = ""

    @property
    def buffers(self) -> dict[str, Buffer]:
        arguments = {**self.reads, **self.writes}
        return {name: value for name, value in arguments.items() if isinstance(value, Buffer)}


class Entry(NamedTuple):
    """The public function NAME_`suffix`. Its inputs and outputs are named x0, ... and y0, ..."""

    suffix: str
    c_type: str  # Of its inputs and outputs.
    calls: Sequence[Call]
    summary: str  # Its comment in the header.


class Library(NamedTuple):
    entries: Sequence[Entry]
    inputs: int
    outputs: int
    alignment: int = 16  # Of temporaries and constants, in bytes.
    defines: Mapping[str, Any] = {}  # More numbers for the header, without the NAME_.
