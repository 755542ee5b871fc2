"""Opening models, and choosing where a run saves."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

import minidnn as nn
from minidnn.cli import console
from minidnn.cli.record import Record, is_unfinished, position
from minidnn.errors import ArgumentError, ModelFileError

CHECKPOINT_SUFFIX = ".checkpoint"


class Destination(NamedTuple):
    """A run saves to `checkpoint` as it goes, and to `out` when it is finished.

    They are one file unless `out` was there before the run: that model stays until the end.
    """

    out: str
    checkpoint: str

    def finish(self, net: nn.Network) -> None:
        net.save(self.out)
        if self.checkpoint != self.out and os.path.exists(self.checkpoint):
            os.remove(self.checkpoint)


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx")


def open_model(path: str, backend: str | None) -> nn.Network:
    if is_onnx(path):
        return nn.from_onnx(path, backend or "auto")
    net = nn.load(path, backend or "auto")
    record = Record.of(net)
    if record and is_unfinished(net):
        console.warn(
            f"{path} is unfinished: its training stopped after {position(net, record)}. "
            "Repeat the train command with --resume"
        )
    return net


def for_new_run(out: str | None) -> Destination:
    if out is None:
        out = next(name for name in _default_names() if not _saves(name))
    elif is_onnx(out):
        raise ArgumentError(f"--out {out}: train writes a .mdnn file, which export turns into ONNX")
    saves = _saves(out)
    destination = Destination(out, out + CHECKPOINT_SUFFIX if saves else out)
    _check(destination)
    if saves and _holds_unfinished_run(saves[0]):
        console.warn(f"starting afresh, though --resume would continue the run in {saves[0]}")
    return destination


def for_resuming(out: str | None) -> Destination:
    """Without `out`, the last of model.mdnn, model-2.mdnn and on, an unfinished one if any."""
    if out is None:
        taken = list(itertools.takewhile(_saves, _default_names()))
        unfinished = [name for name in taken if _holds_unfinished_run(_saves(name)[0])]
        out = (unfinished or taken or [next(_default_names())])[-1]
    if not _saves(out):
        raise ArgumentError(f"nothing to resume: no run has saved to {out}. Leave out --resume")
    destination = Destination(out, _saves(out)[0])
    _check(destination)
    return destination


def _default_names() -> Iterator[str]:
    yield "model.mdnn"
    yield from (f"model-{number}.mdnn" for number in itertools.count(2))


def _saves(out: str) -> list[str]:
    """What runs have left under this name, the newest first."""
    return [path for path in (out + CHECKPOINT_SUFFIX, out) if os.path.exists(path)]


def _holds_unfinished_run(path: str) -> bool:
    try:
        return is_unfinished(nn.load(path, "numpy"))
    except ModelFileError:
        return False


def _check(destination: Destination) -> None:
    from minidnn.serialization import check_writable

    for path in destination:
        check_writable(path)
