"""What the examples share: their command line, and the images that they learn from."""

import argparse
import math
from typing import NamedTuple

import minidnn as nn
from minidnn.data import Dataset

BATCH_SIZE = 64
TINY_TRAINING, TINY_TEST = 512, 200


class Task(NamedTuple):
    train: Dataset
    test: Dataset
    epochs: int
    backend: str

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.train.x.shape[1:])

    @property
    def classes(self) -> int:
        return len(self.train.class_names)

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(len(self.train) / BATCH_SIZE)


def command_line(description: str | None, choose_backend: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="a short run, for a quick check")
    parser.set_defaults(backend="auto")
    if choose_backend:
        parser.add_argument("--backend")
    return parser


def image_task(
    description: str | None, epochs: int, tiny_epochs: int = 3, choose_backend: bool = True
) -> Task:
    """The data set that the command line names. One of over 10,000 images gets fewer epochs."""
    parser = command_line(description, choose_backend)
    parser.add_argument(
        "data",
        nargs="?",
        default="fashion-mnist-sample",
        help="a name such as fashion-mnist, or a folder or file with a test part",
    )
    options = parser.parse_args()
    try:
        train = nn.data.load(options.data)
    except nn.DataError as error:
        parser.error(str(error))
    test = train.test
    if test is None:
        parser.error(f"{options.data} has no test part: `minidnn train` can hold one out")
    if options.tiny:
        train, test = _spread(train, TINY_TRAINING), _spread(test, TINY_TEST)
        epochs = tiny_epochs
    elif len(train) > 10_000:
        epochs = math.ceil(epochs / 5)
    return Task(train, test, epochs, options.backend)


def _spread(data: Dataset, count: int) -> Dataset:
    """At most `count` images from all over a data set, which may be sorted by class."""
    rows = slice(None, None, math.ceil(len(data) / count))
    return Dataset(data.x[rows], data.y[rows], data.class_names)
