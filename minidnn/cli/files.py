"""Opening models, and choosing where a run saves."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass

import minidnn as nn
from minidnn.cli import console
from minidnn.cli.pixels import scales_pixels
from minidnn.cli.record import Record, is_unfinished, position
from minidnn.errors import ArgumentError, ModelFileError

CHECKPOINT_SUFFIX = ".checkpoint"


@dataclass
class Destination:
    """A run saves to `checkpoint` as it goes, and to `out` when it is finished.

    They are one file unless `out` was there before the run: that model stays until the end.
    """

    out: str
    checkpoint: str
    # A default name is not the run's own until its first save: another run may take it sooner.
    is_provisional: bool = False

    def save_unfinished(self, net: nn.Network) -> None:
        self._save(net, self.checkpoint)

    def finish(self, net: nn.Network) -> None:
        self._save(net, self.out)
        if self.checkpoint != self.out and os.path.exists(self.checkpoint):
            os.remove(self.checkpoint)

    def _save(self, net: nn.Network, path: str) -> None:
        if self.is_provisional:
            self.out = self.checkpoint = _save_under_free_name(net)
            self.is_provisional = False
        else:
            net.save(path)


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx")


def open_model(
    path: str, backend: str | None, if_sizes_are_free: str = "export it with fixed sizes"
) -> nn.Network:
    if is_onnx(path):
        try:
            return nn.from_onnx(path, backend or "auto")
        except ModelFileError as error:
            # The command line has no `input_shape`.
            message = str(error).replace("give input_shape", if_sizes_are_free)
            raise ModelFileError(message) from None
    net = nn.load(path, backend or "auto")
    record = Record.of(net)
    if record and is_unfinished(net):
        console.warn(
            f"{path} is unfinished: its training stopped after {position(net, record)}. "
            "Repeat the train command with --resume"
        )
    return net


def open_classifier(path: str, backend: str | None) -> nn.Network:
    """A model to give images to. Most ONNX models from elsewhere expect them to be normalised."""
    net = open_model(path, backend)
    if is_onnx(path) and not scales_pixels(net):
        console.warn(
            f"{path} has no scaling of its own, and gets the pixels as they are. "
            "If it was trained on normalised ones, its answers are wrong"
        )
    return net


def for_new_run(out: str | None) -> Destination:
    is_default = out is None
    if out is None:
        out = next(_free_names())
    elif is_onnx(out):
        raise ArgumentError(f"--out {out}: train writes a .mdnn file, which export turns into ONNX")
    saves = _saves(out)
    destination = Destination(out, out + CHECKPOINT_SUFFIX if saves else out, is_default)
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


def _free_names() -> Iterator[str]:
    return (name for name in _default_names() if not _saves(name))


def _save_under_free_name(net: nn.Network) -> str:
    """The model is written first, so that the name is an empty file for only an instant."""
    temporary = f".minidnn-{os.urandom(8).hex()}.tmp"
    try:
        net.save(temporary)
        name = next(filter(_create, _free_names()))
        os.replace(temporary, name)
        return name
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)


def _create(path: str) -> bool:
    """Of several processes that try, one succeeds."""
    try:
        with open(path, "xb"):
            return True
    except FileExistsError:
        return False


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

    for path in (destination.out, destination.checkpoint):
        check_writable(path)
