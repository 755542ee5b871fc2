"""Cut the embedded sample from Fashion-MNIST: the first images of each class, in their order.

Usage: python tools/cut_sample.py [OUT.npz]
"""

import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from minidnn.data import Dataset, load
from minidnn.data.named import SAMPLE

TRAIN_PER_CLASS = 300
TEST_PER_CLASS = 100


def first_of_each_class(data: Dataset, count: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    by_class = [np.flatnonzero(data.y == label)[:count] for label in np.unique(data.y)]
    chosen = np.sort(np.concatenate(by_class))
    return data.x[chosen], data.y[chosen].astype(np.uint8)


def main(out: Path) -> None:
    full = load("fashion-mnist")
    assert full.test is not None
    x_train, y_train = first_of_each_class(full, TRAIN_PER_CLASS)
    x_test, y_test = first_of_each_class(full.test, TEST_PER_CLASS)
    with out.open("wb") as file:
        np.savez_compressed(
            file,
            x_train=x_train,
            y_train=y_train,
            x_test=x_test,
            y_test=y_test,
            class_names=np.array(full.class_names),
        )
    print(f"{out}: {out.stat().st_size:,} bytes")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else SAMPLE)
