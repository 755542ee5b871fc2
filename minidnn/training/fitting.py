"""From the arguments of `fit` to its batches. All that can be checked is, before any step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from minidnn import arguments
from minidnn.errors import ArgumentError, DataError, ShapeError
from minidnn.training.class_names import matched
from minidnn.training.samples import Samples, ShuffledEpochs, Stream, is_dataset
from minidnn.training.schedules import Schedule
from minidnn.training.trainer import Trainer


class Given(NamedTuple):
    """The arguments of `fit` that say what to train on."""

    x: Any
    y: Any
    batch_size: int
    shuffle: bool
    sample_weight: Any
    class_weight: Any


class HeldOut(NamedTuple):
    """Those that say what to validate on."""

    data: Any
    split: float
    stratify: bool


def sources(
    trainer: Trainer, given: Given, held: HeldOut, names: list[str] | None, seed: int
) -> tuple[ShuffledEpochs | Stream, Iterable[Samples] | None]:
    """What to train on, and what to validate on, with classes numbered as in `names`."""
    try:
        validation = _validation_source(trainer, matched(held.data, names))
    except (DataError, ShapeError) as error:  # Its "x" and "y" would blame the training data.
        raise type(error)(f"validation_data: {error}") from None
    batch_size = arguments.integer("fit", "batch_size", given.batch_size)
    shuffle = arguments.flag("fit", "shuffle", given.shuffle)
    fraction = arguments.number("fit", "validation_split", held.split, least=0, below=1)
    if fraction and validation is not None:
        raise ArgumentError("fit: give validation_data or validation_split, not both")
    stratify = arguments.flag("fit", "stratify", held.stratify)
    if stratify and not fraction:
        raise ArgumentError("fit: stratify needs a validation_split")
    x = matched(given.x, names) if given.y is None else given.x
    if given.y is None and not is_dataset(x):
        stream = Stream(trainer.engine, trainer.objectives, x, given.class_weight)
        if fraction or given.sample_weight is not None:
            raise ArgumentError("fit: validation_split and sample_weight need arrays, not a stream")
        return stream, validation
    samples = trainer.samples(x, given.y, given.sample_weight)
    if fraction:
        kinds = [meter.kind for meter in trainer.meters if stratify]
        samples, held_out = samples.split(fraction, seed, kinds)
        validation = [held_out]
    samples.weigh_classes(given.class_weight)
    return ShuffledEpochs(samples, batch_size, shuffle), validation


def _validation_source(trainer: Trainer, data: Any) -> Iterable[Samples] | None:
    if data is None:
        return None
    # A list of (x, y) tuples is a stream; any other pair or triple is the data itself.
    listed = isinstance(data, list) and all(isinstance(item, tuple) for item in data)
    if isinstance(data, tuple | list) and not (listed and data):
        if len(data) not in (2, 3):
            raise ArgumentError(f"fit: validation_data must be (x, y), got {len(data)} items")
        return trainer.source(*data)
    return trainer.source(data, None)


def common_facts(
    trainer: Trainer, data: ShuffledEpochs | Stream, validation: Iterable[Samples] | None
) -> dict[str, Any]:
    """What all ranks must have in common."""
    engine, optimizer = trainer.engine, trainer.optimizer
    rate = optimizer.lr

    def identify(source: Any) -> Any:
        return source[0].fingerprint() if isinstance(source, list) else source and "a stream"

    return {
        "the layers": [(type(node.layer).__name__, node.shape) for node in engine.topology.nodes],
        "the arena sizes": [arena.size for arena in engine.parameters.arenas.values()],
        "the dtype": engine.parameters.dtype.name,
        "the trainable layers": engine.trainable_flags(),
        "the optimizer": (trainer.rule, optimizer.clip_norm),
        "the learning rate": repr(rate) if isinstance(rate, float | Schedule) else "a function",
        "the losses": ([type(loss).__name__ for loss in trainer.losses], trainer.loss_weights),
        "the metrics": trainer.log_names(),
        "[samples, batch size, shuffle]": data.layout,
        "the number of batches": data.length,
        "the samples": identify([data.samples] if isinstance(data, ShuffledEpochs) else data),
        "the validation data": identify(validation),
    }
