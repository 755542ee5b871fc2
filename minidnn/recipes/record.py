"""What a run keeps in a model's metadata, to resume it and to evaluate it fairly."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minidnn.buffers import Array
from minidnn.data import Dataset, storage
from minidnn.data.split import Rows, fingerprint, hold_out
from minidnn.model import engine_of
from minidnn.network import Network

KEY = "run"
HELD_OUT = 0.2
DIGEST_BYTES = 8
_OPTION_TYPES = (int, float, str, list, type(None))


class Origins(NamedTuple):
    """The rows of a data set, by what a run did with them."""

    trained: Array
    held_out: Array
    new: Array


@dataclass
class Record:
    # The `recorded` settings, with the defaults that depend on the data filled in.
    options: dict[str, Any]
    backend: str
    samples: int
    fingerprints: list[str]  # Of the training part, and of the test part if there is one.
    # Without a test part: the `digests` of the images on either side of the split, joined.
    trained: bytes = b""
    held_out: bytes = b""
    history: dict[str, list[float]] = field(default_factory=dict)
    phase: str = ""  # When fine-tuning: one of those in `phases`.

    @classmethod
    def of(cls, net: Network) -> Record | None:
        """None for a network that no run made, or whose record was changed."""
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
        of_phases = ("lr", "augment", "freeze", "unfreeze") if self.phase else ()
        return (
            self.options.keys() >= {"model", "balance", *of_phases}
            and all(isinstance(value, _OPTION_TYPES) for value in self.options.values())
            and _is_list_of(int, [*counts, self.samples])
            and _is_list_of(bytes, [self.trained, self.held_out])
            and _is_list_of(str, [self.backend, self.phase])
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

    def split(self, data: Dataset, seed: int, earlier: Record | None) -> None:
        """Choose the images to hold out.

        A model that is fine-tuned keeps its `earlier` split, or it would be tested on images
        that it knows.
        """
        found = digests(data)
        trained, held_out, new = (earlier or self).origins(found)
        if len(held_out) == len(found):  # Some must be trained on.
            held_out, new = new, held_out
        to_train, to_hold = hold_out(data.y[new], HELD_OUT, seed)
        self.trained = b"".join(found[row] for row in (*trained, *new[to_train]))
        self.held_out = b"".join(found[row] for row in (*held_out, *new[to_hold]))

    def parts(self, data: Dataset) -> tuple[Dataset, Dataset | None]:
        """The images to train on, and those to report on."""
        if not self.held_out:
            return data, data.test
        origins = self.origins(digests(data))
        return subset(data, origins.trained), subset(data, origins.held_out)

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


def recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide the result, as files hold them: a flag that is off is None.

    Of a model's path only the name is kept, as the rest may be private or may change.
    """
    kept = {name: None if value is False else value for name, value in settings.items()}
    kept.pop("backend", None)
    if "augment" in kept:  # Here False is not the default.
        kept["augment"] = settings["augment"]
    for name in ("model", "weights"):
        if kept.get(name):
            kept[name] = os.path.basename(settings[name])
    return kept


def subset(data: Dataset, rows: Array) -> Dataset:
    paths = None if data.paths is None else [data.paths[row] for row in rows]
    facts: dict[str, Any] = {"sample_rate": data.sample_rate, "reading": data.reading}
    return Dataset(Rows(data.x, rows), data.y[rows], data.class_names, paths=paths, **facts)


def fingerprints(data: Dataset) -> list[str]:
    return [fingerprint(part) for part in (data, data.test) if part is not None]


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


def position(net: Network) -> str:
    """How far the network's run has come, in words."""
    batches, epochs = engine_of(net).cursor.batch, net.metadata[KEY]["options"]["epochs"]
    if batches:
        return f"batch {batches} of epoch {net.epoch + 1}/{epochs}"
    return f"epoch {net.epoch}/{epochs}"


def _is_list_of(kind: type, values: object) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _cut(joined: bytes) -> list[bytes]:
    return [joined[at : at + DIGEST_BYTES] for at in range(0, len(joined), DIGEST_BYTES)]
