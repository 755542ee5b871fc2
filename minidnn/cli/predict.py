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
from minidnn.classify import class_labels, image_shape, probabilities, reading_of
from minidnn.cli import console, files
from minidnn.data import folders, read_image
from minidnn.errors import DataError
from minidnn.serialization.text import printable


def run(options: argparse.Namespace) -> int:
    """An image that cannot be read is reported and fails the command, but stops no other."""
    net = files.open_classifier(options.model, options.backend)
    names, (height, width, channels) = class_labels(net), image_shape(net)
    paths = [path for word in options.paths for one in _expanded(word) for path in _images(one)]
    readable: list[str] = []

    def images() -> Iterator[Array]:
        hidden = sys.stdout.isatty() or None  # On a terminal, the results show the progress.
        for path in tqdm(paths, unit="image", delay=2, leave=False, disable=hidden):
            try:
                image = read_image(path, size=(height, width), channels=channels, **reading_of(net))
            except (DataError, OSError) as error:
                console.fail(error)
            else:
                readable.append(path)
                yield image

    rows = itertools.chain.from_iterable(probabilities(net, images()))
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
        lines = (
            f"{printable(path):{left}}  {printable(label):{middle}}  {row.max():6.1%}"
            for path, label, row in every
        )
        console.show(options, results, lines)
    return 0 if len(readable) == len(paths) else 1


def _expanded(word: str) -> list[str]:
    """Windows's shells leave patterns to the program, and take brackets as part of a name."""
    if os.path.lexists(word):
        return [word]
    found = (glob.glob(pattern, recursive=True) for pattern in (word.replace("[", "[[]"), word))
    return sorted(next(filter(None, found), [word]))


def _images(given: str) -> list[str]:
    if not os.path.isdir(given):
        return [given]
    found = folders.image_files(Path(given))
    if not found:
        raise DataError(f"{given}: the folder holds no images")
    return [str(path) for path in found]
