"""Classify signals: convolutions find short events, and a GRU remembers their order.

The made-up signals hold the same three tones, in one of six orders, so a network that only averages
over time can do little more than guess. Give a data set of signals to train on that instead.
"""

import itertools
import math

import numpy as np
from _common import BATCH_SIZE, command_line

import minidnn as nn
from minidnn.data import Dataset

LENGTH, TONE = 128, 12
ORDERS = list(itertools.permutations((0.1, 0.22, 0.38)))  # In cycles per step.


def melodies(count: int, rng: np.random.Generator) -> Dataset:
    """One tone somewhere in each third of a noisy signal."""
    x, y = rng.normal(0, 0.3, (count, LENGTH, 1)), rng.integers(len(ORDERS), size=count)
    for signal, label in zip(x, y, strict=True):
        for third, pitch in enumerate(ORDERS[label]):
            start = third * LENGTH // 3 + rng.integers(LENGTH // 3 - TONE)
            cycles = pitch * np.arange(TONE) + rng.random()
            signal[start : start + TONE, 0] += np.sin(2 * np.pi * cycles)
    return Dataset(x.astype(np.float32), y, [str(order) for order in ORDERS])


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("data", nargs="?", help="a file or folder of signals, with a test part")
    options = parser.parse_args()
    count, epochs = (640, 8) if options.tiny else (4096, 20)
    if options.data is None:
        rng = np.random.default_rng(0)
        train, test = melodies(count, rng), melodies(count // 4, rng)
    else:
        try:
            train = nn.data.load(options.data, kind="signal")
        except nn.DataError as error:
            parser.error(str(error))
        if train.test is None:
            parser.error(f"{options.data} has no test part: `minidnn train` can hold one out")
        test = train.test

    net = nn.Sequential(
        [
            *(nn.Conv1D(32, 7, padding="same"), nn.BatchNorm(), nn.ReLU(), nn.MaxPool1D(2)),
            *(nn.Conv1D(32, 5, padding="same"), nn.BatchNorm(), nn.ReLU(), nn.MaxPool1D(4)),
            *(nn.GRU(48, bidirectional=True), nn.Dropout(0.2), nn.Dense(len(train.class_names))),
        ],
        train.x.shape[1:],
        options.backend,
    )
    steps = epochs * math.ceil(len(train) / BATCH_SIZE)
    # Clipping guards against the rare huge gradient that a long chain of steps can make.
    net.compile(nn.Adam(nn.OneCycle(1e-2, steps), clip_norm=1.0), nn.SoftmaxCrossEntropy())
    net.fit(train.x, train.y, epochs=epochs, batch_size=BATCH_SIZE)
    print(f"Test accuracy: {net.evaluate(test.x, test.y)['accuracy']:.4f}")


if __name__ == "__main__":
    main()
