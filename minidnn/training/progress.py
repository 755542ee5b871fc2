"""The progress bar of one epoch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping

BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar:10}| {elapsed}, {remaining} left{postfix}"
OPEN_FORMAT = "{desc} batch {n}, {elapsed}{postfix}"


class Progress:
    def __init__(self, title: str, done: int, total: int | None) -> None:
        from tqdm import tqdm

        self._bar = tqdm(
            desc=title,
            initial=done,
            total=total,
            bar_format=BAR_FORMAT if total else OPEN_FORMAT,
            # A log file needs far fewer lines than a terminal.
            mininterval=0.1 if sys.stderr is not None and sys.stderr.isatty() else 5.0,
        )

    def advance(self, steps: int, logs: Callable[[], Mapping[str, float]]) -> None:
        if self._bar.update(steps):
            self.show(logs())

    def show(self, logs: Mapping[str, float]) -> None:
        self._bar.set_postfix_str(", ".join(f"{name} {value:.4g}" for name, value in logs.items()))

    def close(self) -> None:
        self._bar.close()
