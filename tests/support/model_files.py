"""Small networks to save, and ways to write model files that `save` never would."""

import hashlib
import multiprocessing
import struct
from pathlib import Path

import numpy as np
import pytest

import minidnn as nn
from minidnn.serialization import values

GOLDEN = Path(__file__).parent.parent / "files" / "golden"
X = np.random.default_rng(0).normal(size=(10, 6, 6, 2)).astype(np.float32)
Y = np.arange(10) % 3


class StopAfterOneBatch(nn.Callback):
    def on_batch_end(self, batch, logs):
        self.network.stop_training = True


def trained(backend="numpy", **options):
    """Stopped in the middle of its second epoch, so that every part of a file is in use."""
    pool = nn.MaxPool2D(2)
    layers = [
        nn.Conv2D(2, 3, use_bias=False, connection_table=[[1, 0], [1, 1]], name="conv"),
        nn.BatchNorm(name="norm"),
        pool,
        nn.MaxUnpool2D(pool),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Dense(3, name="head"),
    ]
    net = nn.Sequential(layers, X.shape[1:], backend, seed=5, **options)
    net.compile(nn.Adam(nn.CosineDecay(0.01, 20)), nn.SoftmaxCrossEntropy(0.1))
    net.fit(X, Y, batch_size=4, verbose=False)
    net.fit(X, Y, batch_size=4, verbose=False, callbacks=[StopAfterOneBatch()])
    net.class_names = ["cat", "dög", "鳥"]
    net.metadata = {"held_out": np.arange(3), "size": (6, 6)}
    return net


def sealed(structure, data=b"", version=2, structure_length=None):
    """A file with a right length and checksum around any content."""
    length = 24 + len(structure) + len(data) + 32
    claimed = len(structure) if structure_length is None else structure_length
    body = b"\x89MDNN\r\n\x1a" + struct.pack("<IQI", version, length, claimed) + structure + data
    return body + hashlib.sha256(body).digest()


def forged(document):
    structure, arrays = values.encode(document)
    return sealed(structure, b"".join(arrays))


def refusal(path, content, match=None):
    """Load a file of this content, which must be refused by name."""
    path.unlink(missing_ok=True)  # Overwriting makes ext4 wait for the disk.
    path.write_bytes(content)
    with pytest.raises(nn.ModelFileError, match=match) as caught:
        nn.load(path, "numpy")
    assert str(path) in str(caught.value)
    return str(caught.value)


def same_weights(first, second):
    return [array.tobytes() for array in first.get_weights()] == [
        array.tobytes() for array in second.get_weights()
    ]


def start_child(function):
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    return child


def run_in_child(function):
    """For checks that limit their own process. A failure prints its traceback."""
    child = start_child(function)
    child.join(120)
    assert child.exitcode == 0
