"""The sections of the benchmark. Each is a function from a `Session` to tables."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.jobs.ours import Training
from benchmarks.workers import Entry, Method, Worker

LAYOUTS = {"channels-last": True, "contiguous": False}


class Session(NamedTuple):
    method: Method
    ours: Worker
    peer: Worker
    backend: str
    only: Sequence[str]
    quick: bool
    photos: str | None = None

    def chosen(self, names: Iterable[str]) -> Iterator[str]:
        """Those that --only allows. Without it, --quick takes the first alone."""
        allowed = [name for name in names if not self.only or name in self.only]
        for name in allowed[:1] if self.quick and not self.only else allowed:
            print(f"  {name}", file=sys.stderr)
            yield name

    @property
    def data_set(self) -> str:
        return "fashion-mnist-sample" if self.quick else "fashion-mnist"

    def training(self, training: Training) -> Entry:
        return Entry(self.ours, "ours.train", (training,))

    def layouts(self, function: str, *arguments: object) -> dict[str, Entry]:
        """A PyTorch job in each memory layout."""
        return {
            layout: Entry(self.peer, function, (*arguments, channels_last))
            for layout, channels_last in LAYOUTS.items()
        }
