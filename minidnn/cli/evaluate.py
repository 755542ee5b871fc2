"""`minidnn evaluate`."""

from __future__ import annotations

import argparse
import time
import unicodedata

import numpy as np

import minidnn as nn
from minidnn.classify import PIXEL_RANGE, class_labels, image_shape
from minidnn.cli import console, files, pixels, report
from minidnn.cli.planning import subset
from minidnn.cli.record import Record, digests
from minidnn.cli.scores import Scores
from minidnn.data import Dataset
from minidnn.data.parts import listing
from minidnn.data.split import fingerprint
from minidnn.errors import DataError


def run(options: argparse.Namespace) -> int:
    net = files.open_classifier(options.model, options.backend)
    height, width, channels = image_shape(net)
    report.check(options.report)
    data = nn.data.load(options.data, size=(height, width), channels=channels)
    data, part = _choose_images(data, Record.of(net), options.all)
    _check_values(net, data)
    data = _renumbered(data, net, options.data)

    start = time.perf_counter()
    scores = Scores(net, data, part)
    result = {"backend": net.backend, "seconds": time.perf_counter() - start}
    scores.warn_of_false_success()
    console.show(options, scores.as_json() | result, scores.lines(with_confusion=True))
    if options.report:
        report.write(options.report, net, scores)
    return 0


def _choose_images(data: Dataset, record: Record | None, wants_all: bool) -> tuple[Dataset, str]:
    """The images to score, and a word for them."""
    if data.test is not None:
        return data.test, "test"
    if record is None or wants_all:
        return data, "all"
    if not record.trained:
        if fingerprint(data) == record.fingerprints[0]:
            console.warn("the model was trained on these images, so their score flatters it")
        return data, "all"

    trained, held_out, new = record.origins(digests(data))
    # Other data may share a few images with the training data, without being it.
    is_training_data = 2 * (len(trained) + len(held_out)) >= min(len(data), record.samples)
    if is_training_data and len(trained) and len(held_out):
        added = f", and not the {len(new):,} added or changed since" if len(new) else ""
        console.note(
            "The model was trained on this data: scoring only the "
            f"{console.count(len(held_out), 'held-out image')}{added} "
            "(--all scores every image)"
        )
        return subset(data, held_out), "held-out"
    if len(trained):
        console.warn(f"the model was trained on {len(trained):,} of these {len(data):,} images")
    return data, "all"


def _check_values(net: nn.Network, data: Dataset) -> None:
    """8-bit images are scaled to suit the model, and all other values are taken as they are."""
    expected = net.metadata.get(PIXEL_RANGE)
    if expected and data.x.dtype != np.uint8:
        values = pixels.measure(data.x)
        if values.pixel_range != expected:
            console.warn(
                f"the model was trained on pixels from {expected[0]} to {expected[1]}, "
                f"but these run from {values.low:g} to {values.high:g}"
            )


def _renumbered(data: Dataset, net: nn.Network, source: str) -> Dataset:
    """The data with its classes numbered as the model's of the same names."""
    names = class_labels(net)
    numbers = {unicodedata.normalize("NFC", name): number for number, name in enumerate(names)}
    digits = {str(number): number for number in range(len(names))}
    used = [data.class_names[label] for label in np.unique(data.y)]
    if set(used) <= digits.keys() and not any(name.isdecimal() for name in names):
        console.note("The data's classes have no names, so they are numbered as the model's")
        numbers = digits
    elif not net.class_names and len(data.class_names) == len(names) and set(used) - digits.keys():
        console.note("The model's classes have no names, so they are taken in the data's order")
        numbers = {name: number for number, name in enumerate(data.class_names)}
    unknown = [name for name in used if name not in numbers]
    if unknown:
        raise DataError(
            f"{source}: the model has no class {listing(unknown)}: it knows {listing(names, 12)}"
        )
    new_labels = np.array([numbers.get(name, -1) for name in data.class_names])
    return Dataset(data.x, new_labels[data.y], names, paths=data.paths)
