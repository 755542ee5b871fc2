"""A training run: planning it, resuming it, and carrying it out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidnn.backends.registry import why_unusable
from minidnn.buffers import Array
from minidnn.classify import PIXEL_RANGE, SAMPLE_RATE
from minidnn.data import Dataset
from minidnn.errors import ArgumentError, DataError, ShapeError, listing
from minidnn.model import IMAGE_READING, engine_of
from minidnn.network import Network, load
from minidnn.recipes import finetuning, front_end, models, phases, pixels, signals
from minidnn.recipes.models import Settings
from minidnn.recipes.opening import Source, load_for, load_in_detail
from minidnn.recipes.record import Record, fingerprints, is_unfinished, position, recorded, subset
from minidnn.recipes.scores import Scores
from minidnn.recipes.wording import Voice, count, noun, size
from minidnn.training.callbacks import Callback

# With a class this many times the size of another, balancing is suggested.
LOPSIDED = 3
# With fewer photos, a pretrained network is suggested.
FEW_PHOTOS = 10_000
# A run is saved only after a step for every so many weights, or saving would outlast training.
WEIGHTS_PER_STEP = 250_000


@dataclass
class Run:
    """A compiled network with its data. Saved at any time, the network can be resumed."""

    net: Network
    record: Record
    training: Dataset
    unseen: Dataset | None  # The held-out images, or the data's own test part.
    voice: Voice
    _probabilities: Iterable[Array] | None = None  # For the unseen images, if training left them.

    def fit(
        self,
        *callbacks: Callback,
        save: Callable[[Network], None] | None = None,
        comm: Any = None,
    ) -> None:
        """Train for the epochs that are left, calling `save` between them."""
        net, record, training = self.net, self.record, self.training
        if record.phase == phases.HEAD:
            verbose = self.voice.verbose
            self._probabilities = phases.train_head(
                net, record, training, self.unseen, verbose, comm
            )
            record.store(net)
        if record.phase in (phases.HEAD, phases.KEPT_HEAD, phases.KEPT_UNFROZEN):
            return
        if record.phase == phases.UNFROZEN:
            learnt, judged = phases.judging_split(training.y, record.options["seed"])
            training = subset(training, learnt)
        learner, unseen = net, self.unseen
        if halves := front_end.split(net):
            front, learner = halves
            training = front_end.features(front, training)
            unseen = unseen and front_end.features(front, unseen)
        learner.fit(
            training,
            epochs=max(record.epochs - net.epoch, 0),
            batch_size=record.options["batch_size"],
            validation_data=unseen,
            class_weight="balanced" if record.options["balance"] else None,
            callbacks=[*callbacks, _Recorder(net, record, save)],
            verbose=self.voice.verbose,
            comm=comm,
        )
        if learner is not net:
            front_end.copy_state(learner, net)
        if record.phase == phases.UNFROZEN and not is_unfinished(net):
            phases.keep_the_better(net, record, subset(self.training, judged), self.voice)
            record.store(net)

    def scores(self) -> Scores:
        """On the unseen images, if there are any."""
        if not self.unseen:
            return Scores(self.net, self.training, "training")
        part = "held-out" if self.record.held_out else "test"
        return Scores(self.net, self.unseen, part, self._probabilities)

    def advice(self) -> str | None:
        """What would probably give a better model."""
        options, option = self.record.options, self.voice.option
        if self.training.kind != "image":
            return None
        if self.record.phase and not (options["freeze"] or options["unfreeze"]):
            return (
                f"Only the last layer was trained. {option('unfreeze')} goes on to the others, "
                "which is far slower, and helps most on many images that are unlike everyday photos"
            )
        is_few = models.is_photo(self.net.input.shape) and len(self.training) < FEW_PHOTOS
        if options["model"] == "default" and is_few:
            return (
                f"With {count(len(self.training), 'photo')}, a pretrained network is usually far "
                f"more accurate: try {option('model', 'resnet18')}, which downloads 47 MB"
            )
        return None


class _Recorder(Callback):
    """`whole` is the network that is trained, or that with its front end."""

    def __init__(
        self, whole: Network, record: Record, save: Callable[[Network], None] | None
    ) -> None:
        self.whole, self.record, self.save = whole, record, save
        self.saved_at = 0  # In steps.

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        for name, value in logs.items():
            if name != "lr":  # The options decide it, and a resumed record may not have it.
                self.record.history.setdefault(name, []).append(value)
        if self.network is not self.whole:
            front_end.copy_state(self.network, self.whole)
        self.record.store(self.whole)
        engine = engine_of(self.whole)
        steps = engine.cursor.step - self.saved_at
        is_due = steps * WEIGHTS_PER_STEP >= engine.layout.arenas["weights"].size
        if self.save and is_due and epoch + 1 < self.record.epochs:
            self.save(self.whole)
            self.saved_at = engine.cursor.step


def start(source: Source, settings: Settings, voice: Voice, hold_out: bool = True) -> Run:
    """Plan a new run on the data of `source`.

    Data without a test part gives up a fifth of each class, unless `hold_out` is False.
    """
    base = finetuning.open_base(settings, voice)
    if pretrained := finetuning.pretrained_source(settings):
        if settings.size:
            data = load_for(None, source, settings.size, voice.verbose)
        else:
            data = load_in_detail(source, pretrained.side, voice)
    else:
        data = load_for(base, source, settings.size, voice.verbose, is_new_run=True)
    if len(np.unique(data.y)) < 2:
        where = f"{source}: " if isinstance(source, str) else ""
        found = f"only {data.class_names[data.y[0]]!r}" if len(data) else "none"
        raise DataError(f"{where}expected {noun(data)}s of two or more classes, found {found}")
    record = Record({}, "", len(data), fingerprints(data))
    if hold_out and data.test is None:
        record.split(data, settings.seed, earlier=Record.of(base) if base else None)
    training, unseen = record.parts(data)
    if base is None and data.kind == "signal":
        net, epochs, batch_size = signals.recipe(settings, training, voice)
    elif base is None:
        values = pixels.measure(training)
        net, epochs, batch_size = _named_recipe(settings, training, values, voice)
    else:
        values = pixels.measure(training)
        recipe, unfreezes = finetuning.recipe(base, settings, training, values, voice)
        net, epochs, batch_size = recipe
        settings, record.phase = settings._replace(unfreeze=unfreezes), phases.HEAD
    net.class_names = data.class_names
    if data.kind == "image":
        net.metadata[PIXEL_RANGE] = values.pixel_range
        net.metadata[IMAGE_READING] = pixels.reading(training, values)
        settings = settings._replace(size=list(data.x.shape[1:3]))
    elif data.sample_rate:
        net.metadata[SAMPLE_RATE] = data.sample_rate
    settled = settings._replace(epochs=epochs, batch_size=batch_size)
    record.options, record.backend = recorded(settled._asdict()), net.backend
    record.store(net)
    if hold_out and unseen is None:
        voice.warn(f"no {noun(data)} can be held out, so the accuracy says nothing about new ones")
    return _announced(Run(net, record, training, unseen, voice))


def resume(path: str, source: str, given: Mapping[str, Any], voice: Voice) -> Run:
    """Continue the run that is saved in `path`. Any `given` settings must be its own."""
    net = load(path, given.get("backend", "auto"))
    record, as_base = Record.of(net), voice.option("model", path)
    if record is None:
        raise ArgumentError(
            f"cannot resume {path}: minidnn train did not make it. "
            f"To train it further, use {as_base}"
        )
    for name, value in recorded(given).items():
        if value != record.options.get(name):
            raise ArgumentError(
                f"cannot resume {path} with other settings: it was started with "
                f"{voice.option(name, record.options.get(name))}, not {voice.option(name, value)}. "
                f"A new run can start from its weights, with {as_base}"
            )
    run = rejoin(net, record, source, voice)
    if "backend" not in given and why_unusable(record.backend) is None:
        net.to(record.backend)
    if not is_unfinished(net):
        voice.note(f"{path} is finished already")
        return run
    if record.backend != net.backend:
        voice.warn(f"the run began on {record.backend}, and {net.backend} rounds differently")
    voice.note(f"Resuming {path} after {position(net)}")
    return _announced(run)


def rejoin(net: Network, record: Record, source: str, voice: Voice) -> Run:
    """A run that has begun, with its data loaded again, which must not have changed."""
    data, names = load_for(net, source, verbose=voice.verbose), net.class_names or []
    if data.class_names != names:
        change = f"its classes were {listing(names)}, not {listing(data.class_names)}"
    elif len(data) != record.samples:
        change = f"it had {count(record.samples, noun(data))}, not {len(data):,}"
    elif fingerprints(data) != record.fingerprints:
        change = f"some {noun(data)}s or labels have changed"
    else:
        return Run(net, record, *record.parts(data), voice)
    raise DataError(f"{source} is not the data that the run began with: {change}")


def _named_recipe(
    settings: Settings, data: Dataset, values: pixels.Values, voice: Voice
) -> models.Recipe:
    shape, option = data.x.shape[1:], voice.option
    try:
        return models.recipe(settings, shape, len(data.class_names), len(data), values.span)
    except ShapeError as error:
        raise ShapeError(
            f"{option('model', settings.model)} cannot take images of {size(shape)} ({error}): "
            f"choose another {option('model')} or {option('size')}"
        ) from None


def _announced(run: Run) -> Run:
    net, record, training, unseen, voice = run.net, run.record, run.training, run.unseen, run.voice
    purpose = "held out" if record.held_out else "for testing"
    kept = "" if unseen is None else f", {len(unseen):,} more {purpose}"
    samples = count(len(training), noun(training))
    rate = f" at {training.sample_rate} Hz" if training.sample_rate else ""
    voice.note(
        f"Training {record.options['model']} on {net.backend}: {samples} "
        f"of {size(training.x.shape[1:])}{rate} in {len(training.class_names)} classes{kept}"
    )
    sizes = np.unique(training.y, return_counts=True)[1]
    if sizes.max() >= LOPSIDED * sizes.min() and not record.options["balance"]:
        remedy = voice.option("balance")
        largest = count(sizes.max(), noun(training))
        voice.note(f"The classes have {sizes.min():,} to {largest}: try {remedy}")
    return run
