"""`minidnn predict`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from minidnn.buffers import Array
from minidnn.classify import class_labels, image_shape, reading_of
from minidnn.cli import console, files
from minidnn.data import folders, read_image
from minidnn.errors import DataError


def run(options: argparse.Namespace) -> int:
    """An image that cannot be read is reported and fails the command, but stops no other."""
    net = files.open_classifier(options.model, options.backend)
    names, (height, width, channels) = class_labels(net), image_shape(net)
    paths = [path for given in options.paths for path in _image_paths(given)]
    readable: list[str] = []

    def images() -> Iterator[Array]:
        for path in tqdm(paths, unit="image", delay=2, leave=False, disable=None):
            try:
                image = read_image(path, size=(height, width), channels=channels, **reading_of(net))
            except (DataError, OSError) as error:
                console.fail(error)
            else:
                readable.append(path)
                yield image

    predictions = net.classify(images())
    if predictions:
        results = [
            {
                "path": path,
                "label": prediction.label,
                "probability": prediction.probability,
                "probabilities": dict(zip(names, prediction.probabilities.tolist(), strict=True)),
            }
            for path, prediction in zip(readable, predictions, strict=True)
        ]
        rows = [(row["path"], row["label"], f"{row['probability']:.1%}") for row in results]
        lines = console.table([("", "", ""), *rows], "<<>")[2:]
        console.show(options, results, lines)
    return 0 if len(readable) == len(paths) else 1


def _image_paths(given: str) -> list[str]:
    if not os.path.isdir(given):
        return [given]
    found = folders.image_files(Path(given))
    if not found:
        raise DataError(f"{given}: the folder holds no images")
    return [str(path) for path in found]
