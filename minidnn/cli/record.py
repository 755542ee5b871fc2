"""What `minidnn train` keeps in a model's metadata, to resume it and to evaluate it fairly."""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minidnn.buffers import Array
from minidnn.data import Dataset, storage
from minidnn.model import engine_of
from minidnn.network import Network

KEY = "run"
DIGEST_BYTES = 8
_OPTION_TYPES = (int, float, str, list, type(None))


class Origins(NamedTuple):
    """The rows of a data set, by what a run did with them."""

    trained: Array
    held_out: Array
    new: Array


@dataclass
class Record:
    # The options that decide the result, with the defaults that depend on the data filled in.
    options: dict[str, Any]
    backend: str
    samples: int
    fingerprints: list[str]  # Of the training part, and of the test part if there is one.
    # Without a test part: the `digests` of the images on either side of the split, joined.
    trained: bytes = b""
    held_out: bytes = b""
    history: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def of(cls, net: Network) -> Record | None:
        """None for a network that `minidnn train` did not make, or whose record was changed."""
        try:
            record = cls(**net.metadata[KEY])
        except (KeyError, TypeError):
            return None
        return record if record._is_well_formed() else None

    def _is_well_formed(self) -> bool:
        """The metadata is the user's to change, and loading does not check it."""
        if not (isinstance(self.options, dict) and isinstance(self.history, dict)):
            return False
        counts = [self.options.get(name) for name in ("epochs", "batch_size", "seed")]
        logs = self.history.values()
        return (
            self.options.keys() >= {"model", "balance"}
            and all(isinstance(value, _OPTION_TYPES) for value in self.options.values())
            and _is_list_of(int, [*counts, self.samples])
            and _is_list_of(bytes, [self.trained, self.held_out])
            and isinstance(self.backend, str)
            and _is_list_of(str, self.fingerprints)
            and len(self.fingerprints) > 0
            and all(_is_list_of(float, values) for values in logs)
            and len(set(map(len, logs))) <= 1
        )

    def store(self, net: Network) -> None:
        net.metadata[KEY] = asdict(self)

    @property
    def epochs(self) -> int:
        return int(self.options["epochs"])

    def origins(self, found: list[bytes]) -> Origins:
        """Sort images by their digests. Of equal images, as many are held out as were then."""
        trained, held_out = set(_cut(self.trained)), Counter(_cut(self.held_out))
        rows: dict[str, list[int]] = {origin: [] for origin in Origins._fields}
        for row, digest in enumerate(found):
            if held_out[digest]:
                held_out[digest] -= 1
                rows["held_out"].append(row)
            else:
                rows["trained" if digest in trained else "new"].append(row)
        return Origins(*(np.array(part, np.intp) for part in rows.values()))


def digests(data: Dataset) -> list[bytes]:
    """Recognises each image by its pixels and class, wherever its file has moved."""
    names = [name.encode(errors="replace") for name in data.class_names]
    dtype = data.x.dtype.newbyteorder("<")
    images = (image for chunk in storage.chunks(data.x) for image in chunk.astype(dtype))
    return [
        hashlib.sha256(image.tobytes() + names[label]).digest()[:DIGEST_BYTES]
        for image, label in zip(images, data.y, strict=True)
    ]


def is_unfinished(net: Network) -> bool:
    record = Record.of(net)
    return record is not None and net.epoch < record.epochs


def position(net: Network, record: Record) -> str:
    """How far a run has come, in words."""
    batches = engine_of(net).cursor.batch
    if batches:
        return f"batch {batches} of epoch {net.epoch + 1}/{record.epochs}"
    return f"epoch {net.epoch}/{record.epochs}"


def _is_list_of(kind: type, values: object) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _cut(joined: bytes) -> list[bytes]:
    return [joined[at : at + DIGEST_BYTES] for at in range(0, len(joined), DIGEST_BYTES)]
