"""`minidnn predict`."""

from __future__ import annotations

import argparse
import glob
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from minidnn.buffers import Array
from minidnn.classify import (
    class_labels,
    image_shape,
    noun_of,
    probabilities,
    reading_of,
    sample_rate_of,
    takes_signals,
)
from minidnn.cli import console, files
from minidnn.data import folders, read_image, signal_files
from minidnn.errors import DataError
from minidnn.network import Network
from minidnn.serialization.text import printable

# What follows the name of a file with many signals, as in data.npz:x_train[1234].
ROW_NUMBER_WIDTH = 14


def run(options: argparse.Namespace) -> int:
    """A file that cannot be read is reported and fails the command, but stops no other."""
    net = files.open_classifier(options.model, options.backend)
    names, noun = class_labels(net), noun_of(net)
    if noun == "image":
        image_shape(net)  # Refuses a network that takes neither images nor signals.
    given = (one for word in options.paths for one in _expanded(word))
    paths = [path for one in given for path in _files(one, noun)]
    readable: list[str] = []
    failed: list[str] = []

    def samples() -> Iterator[Array]:
        hidden = sys.stdout.isatty() or None  # On a terminal, the results show the progress.
        for path in tqdm(paths, unit="file", delay=2, leave=False, disable=hidden):
            try:
                for name, sample in _read(net, path):
                    readable.append(name)
                    yield sample
            except (DataError, OSError) as error:
                console.fail(error)
                failed.append(path)

    rows = itertools.chain.from_iterable(probabilities(net, samples()))
    answers = ((readable[index], names[row.argmax()], row) for index, row in enumerate(rows))
    if first := list(itertools.islice(answers, 1)):
        every = itertools.chain(first, answers)
        results = (
            {
                "path": path,
                "label": label,
                "probability": float(row.max()),
                "probabilities": dict(zip(names, row.tolist(), strict=True)),
            }
            for path, label, row in every
        )
        left, middle = (max(len(printable(text)) for text in column) for column in (paths, names))
        left += ROW_NUMBER_WIDTH if noun == "signal" else 0
        lines = (
            f"{printable(path):{left}}  {printable(label):{middle}}  {row.max():6.1%}"
            for path, label, row in every
        )
        console.show(options, results, lines)
    return 1 if failed else 0


def _read(net: Network, path: str) -> Iterator[tuple[str, Array]]:
    """Each sample in a file, with its name."""
    if takes_signals(net):
        yield from signal_files.read(path, net.input.shape, sample_rate_of(net))
    else:
        height, width, channels = image_shape(net)
        yield path, read_image(path, size=(height, width), channels=channels, **reading_of(net))


def _expanded(word: str) -> list[str]:
    """Windows's shells leave patterns to the program, and take brackets as part of a name."""
    if os.path.lexists(word):
        return [word]
    found = (glob.glob(pattern, recursive=True) for pattern in (word.replace("[", "[[]"), word))
    return sorted(next(filter(None, found), [word]))


def _files(given: str, noun: str) -> list[str]:
    if not os.path.isdir(given):
        return [given]
    if noun == "signal":
        found = sorted(at for at in Path(given).rglob("*") if signal_files.is_listed(at))
    else:
        found = (folders.sound_files if noun == "sound" else folders.image_files)(Path(given))
    if not found:
        raise DataError(f"{given}: the folder holds no {noun}s")
    return [str(path) for path in found]
