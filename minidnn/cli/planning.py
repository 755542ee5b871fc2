"""All that `minidnn train` settles before its first step: the data, the network and the files."""

from __future__ import annotations

import argparse
import os
from typing import Any, NamedTuple

import numpy as np

import minidnn as nn
from minidnn.backends.registry import why_unusable
from minidnn.buffers import Array
from minidnn.classify import PIXEL_RANGE, image_shape
from minidnn.cli import console, files, finetuning, models, pixels
from minidnn.cli.record import Record, digests, position
from minidnn.data import Dataset
from minidnn.data.parts import listing
from minidnn.data.split import Rows, fingerprint, hold_out
from minidnn.errors import ArgumentError, DataError, ShapeError

HELD_OUT = 0.2
FOR_FINE_TUNING = ("freeze", "mean", "std")
# These change the result, so a run records them and --resume keeps them.
DECIDING = ("model", "epochs", "batch_size", "lr", "size", "balance", "seed", *FOR_FINE_TUNING)


class Plan(NamedTuple):
    net: nn.Network
    record: Record
    data: Dataset
    destination: files.Destination


def new_run(options: argparse.Namespace) -> Plan:
    options.model, options.seed = options.model or "default", options.seed or 0
    _refuse_overwriting_data(options)
    destination = files.for_new_run(options.out)
    base = _base(options)
    shape = image_shape(base) if base else None
    data = nn.data.load(
        options.data,
        size=options.size or (shape and shape[:2]),
        channels=shape[2] if shape else None,
    )
    if len(np.unique(data.y)) < 2:
        raise DataError(
            f"{options.data}: expected images of two or more classes, "
            f"found only {data.class_names[data.y[0]]!r}"
        )

    record = Record({}, "", len(data), _fingerprints(data))
    if data.test is None:
        _choose_held_out(record, data, options.seed, Record.of(base) if base else None)
    training, _ = parts(data, record)
    values = pixels.measure(training.x)
    if base is None:
        recipe = _named_recipe(options, training, values)
    else:
        shape, names = data.x.shape[1:], data.class_names
        recipe = finetuning.recipe(base, options, shape, names, len(training), values)
    net = recipe.network
    net.class_names, net.metadata[PIXEL_RANGE] = data.class_names, values.pixel_range
    record.backend = net.backend
    record.options = _deciding(options) | {
        "epochs": recipe.epochs,
        "batch_size": recipe.batch_size,
        "size": list(data.x.shape[1:3]),
    }
    return Plan(net, record, data, destination)


def resumed_run(options: argparse.Namespace) -> Plan:
    destination = files.for_resuming(options.out)
    net = nn.load(destination.checkpoint, options.backend or "auto")
    record = Record.of(net)
    if record is None:
        raise ArgumentError(
            f"cannot resume {destination.checkpoint}: minidnn train did not make it. "
            f"To train it further, use --model {destination.checkpoint}"
        )
    for name, given in _deciding(options).items():
        recorded = record.options.get(name)
        if given not in (None, recorded):
            raise ArgumentError(
                f"cannot resume {destination.checkpoint} with other settings: it was started "
                f"with {_option(name, recorded)}, not {_option(name, given)}. "
                f"A new run can start from its weights, with --model {destination.checkpoint}"
            )
    data = load_again(options.data, net, record)
    if options.backend is None and why_unusable(record.backend) is None:
        net.to(record.backend)
    if net.epoch >= record.epochs:
        console.note(f"{destination.checkpoint} is finished already")
        return Plan(net, record, data, destination)
    if record.backend != net.backend:
        console.warn(f"the run began on {record.backend}, and {net.backend} rounds differently")
    console.note(f"Resuming {destination.checkpoint} after {position(net, record)}")
    return Plan(net, record, data, destination)


def load_again(source: str, net: nn.Network, record: Record, verbose: bool = True) -> Dataset:
    """The data of a run that has begun, which must not have changed."""
    height, width, channels = image_shape(net)
    data = nn.data.load(source, size=(height, width), channels=channels, verbose=verbose)
    names = net.class_names or []
    if data.class_names != names:
        change = f"its classes were {listing(names)}, not {listing(data.class_names)}"
    elif len(data) != record.samples:
        change = f"it had {console.count(record.samples, 'image')}, not {len(data):,}"
    elif _fingerprints(data) != record.fingerprints:
        change = "some images or labels have changed"
    else:
        return data
    raise DataError(f"{source} is not the data that the run began with: {change}")


def parts(data: Dataset, record: Record) -> tuple[Dataset, Dataset | None]:
    """The images to train on, and those to report on."""
    if not record.held_out:
        return data, data.test
    origins = record.origins(digests(data))
    return subset(data, origins.trained), subset(data, origins.held_out)


def subset(data: Dataset, rows: Array) -> Dataset:
    paths = None if data.paths is None else [data.paths[row] for row in rows]
    return Dataset(Rows(data.x, rows), data.y[rows], data.class_names, paths=paths)


def _choose_held_out(record: Record, data: Dataset, seed: int, earlier: Record | None) -> None:
    """A model that is fine-tuned keeps its split, or it would be tested on images it knows."""
    found = digests(data)
    trained, held_out, new = (earlier or record).origins(found)
    if len(held_out) == len(found):  # Some must be trained on.
        held_out, new = new, held_out
    to_train, to_hold = hold_out(data.y[new], HELD_OUT, seed)
    record.trained = b"".join(found[row] for row in (*trained, *new[to_train]))
    record.held_out = b"".join(found[row] for row in (*held_out, *new[to_hold]))


def _base(options: argparse.Namespace) -> nn.Network | None:
    """The model to fine-tune, if --model is a file."""
    if options.model in models.NAMES:
        for name in FOR_FINE_TUNING:
            if getattr(options, name) is not None:
                raise ArgumentError(f"--{name} is for fine-tuning: give --model a file")
        return None
    if not os.path.exists(options.model):
        raise ArgumentError(
            f"--model {options.model}: no such file, and the names are {', '.join(models.NAMES)}"
        )
    return finetuning.open_base(options.model, options.size)


def _named_recipe(
    options: argparse.Namespace, training: Dataset, values: pixels.Values
) -> models.Recipe:
    shape = training.x.shape[1:]
    settings = {name: getattr(options, name) for name in ("epochs", "batch_size", "seed", "lr")}
    try:
        return models.recipe(
            options.model,
            shape,
            len(training.class_names),
            len(training),
            backend=options.backend or "auto",
            value_range=values.span,
            **settings,
        )
    except ShapeError as error:
        raise ShapeError(
            f"--model {options.model} cannot take images of {console.size(shape)} ({error}): "
            "choose another --model or --size"
        ) from None


def _deciding(options: argparse.Namespace) -> dict[str, Any]:
    """Of a model's path only the name is kept, as the rest may be private or may change."""
    values = {name: getattr(options, name) for name in DECIDING}
    return values | {"model": options.model and os.path.basename(options.model)}


def _refuse_overwriting_data(options: argparse.Namespace) -> None:
    paths = options.out, options.data
    if all(path and os.path.isfile(path) for path in paths) and os.path.samefile(*paths):
        raise ArgumentError(f"--out {options.out} would overwrite the data")


def _fingerprints(data: Dataset) -> list[str]:
    return [fingerprint(part) for part in (data, data.test) if part is not None]


def _option(name: str, value: Any) -> str:
    """As it is typed."""
    flag = f"--{name.replace('_', '-')}"
    if value is None or value is True:
        return flag if value else f"no {flag}"
    if isinstance(value, list):
        value = ("x" if name == "size" else ",").join(map(str, value))
    return f"{flag} {value}"
