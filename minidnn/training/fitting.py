"""`fit`: everything that can be checked is checked, and then the loop runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from minidnn import arguments
from minidnn.errors import ArgumentError, DataError, ShapeError
from minidnn.runtime.engine import Engine
from minidnn.training.distributed import team_for
from minidnn.training.loop import History, Loop, Stoppable
from minidnn.training.samples import Samples, ShuffledEpochs, Stream, is_dataset
from minidnn.training.schedules import Schedule
from minidnn.training.trainer import Trainer, compiled


def fit(
    network: Stoppable,
    engine: Engine,
    trainer: Trainer | None,
    x: Any,
    y: Any,
    *,
    epochs: int,
    callbacks: Any,
    verbose: Any,
    validation_data: Any,
    comm: Any,
    **data_options: Any,
) -> History:
    """The caller holds `Gate.fit`. `network` is what callbacks see."""
    team = team_for(comm, engine)
    network.stop_training = False
    seed = team.first(engine.cursor.seed)
    with team.agreeing() as facts:
        trainer = compiled(trainer, "fit")
        epochs = arguments.integer("fit", "epochs", epochs, least=0)
        trainer.check_augmentation()
        try:
            validation = _validation_source(trainer, validation_data)
        except (DataError, ShapeError) as error:  # Its "x" and "y" would blame the training data.
            raise type(error)(f"validation_data: {error}") from None
        data, validation = _training_source(trainer, x, y, validation, seed, **data_options)
        for name, source in (("fit", data), ("validation_data", validation)):
            if isinstance(source, Stream):
                source.check_repeatable(name, epochs)
        loop = Loop(network, trainer, team, data, validation, callbacks, verbose)
        if team.size > 1:
            facts.update(_facts(trainer, data, validation), epochs=epochs)
    with team.working():
        team.follow_first(engine)
    return loop.run(epochs)


def _training_source(
    trainer: Trainer,
    x: Any,
    y: Any,
    validation: Iterable[Samples] | None,
    seed: int,
    *,
    batch_size: int,
    shuffle: bool,
    validation_split: float,
    sample_weight: Any,
    class_weight: Any,
) -> tuple[ShuffledEpochs | Stream, Iterable[Samples] | None]:
    batch_size = arguments.integer("fit", "batch_size", batch_size)
    shuffle = arguments.flag("fit", "shuffle", shuffle)
    fraction = arguments.number("fit", "validation_split", validation_split, least=0, below=1)
    if fraction and validation is not None:
        raise ArgumentError("fit: give validation_data or validation_split, not both")
    if y is None and not is_dataset(x):
        stream = Stream(trainer.engine, trainer.objectives, x, class_weight)
        if fraction or sample_weight is not None:
            raise ArgumentError("fit: validation_split and sample_weight need arrays, not a stream")
        return stream, validation
    samples = trainer.samples(x, y, sample_weight)
    if fraction:
        samples, held_out = samples.split(fraction, seed)
        validation = [held_out]
    samples.weigh_classes(class_weight)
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


def _facts(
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
        "[samples, batch size, shuffle]": data.layout,
        "the number of batches": data.length,
        "the samples": identify([data.samples] if isinstance(data, ShuffledEpochs) else data),
        "the validation data": identify(validation),
    }
