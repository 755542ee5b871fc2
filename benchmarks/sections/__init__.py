"""The sections of the benchmark. Each is a function from a `Session` to tables."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.workers import Method, Worker


class Session(NamedTuple):
    method: Method
    ours: Worker
    peer: Worker
    backend: str
    only: Sequence[str]
    quick: bool

    def chosen(self, names: Iterable[str]) -> Iterator[str]:
        """Those that --only allows. Without it, --quick takes the first alone."""
        allowed = [name for name in names if not self.only or name in self.only]
        for name in allowed[:1] if self.quick and not self.only else allowed:
            print(f"  {name}", file=sys.stderr)
            yield name
