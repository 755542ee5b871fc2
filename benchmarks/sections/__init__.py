"""The sections of the benchmark. Each is a function from a `Session` to tables."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.jobs.ours import Training
from benchmarks.workers import Entry, Method, Side, Worker


class Session(NamedTuple):
    method: Method
    ours: Worker
    peer: Worker
    baseline: Worker | None
    baseline_checkout: Path | None
    with_peers: bool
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

    def training(self, training: Training) -> Side:
        return [Entry(self.ours, "ours.train", (training,))]

    def layouts(self, function: str, *arguments: object) -> Side:
        """A PyTorch job, channels last and not."""
        return [Entry(self.peer, function, (*arguments, last)) for last in (True, False)]
