"""The phases of fine-tuning: the last layer, and then perhaps all, which must prove better."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidnn.buffers import Array
from minidnn.classify import probabilities
from minidnn.data import Dataset
from minidnn.data.split import hold_out
from minidnn.model import engine_of
from minidnn.network import Network, Sequential
from minidnn.recipes import heads
from minidnn.recipes.models import Settings, augmentation, run_length
from minidnn.recipes.record import Record, subset
from minidnn.recipes.wording import Voice, count, noun

# The values of `Record.phase`, in their order. The last two are the possible ends.
HEAD, UNFROZEN, KEPT_HEAD, KEPT_UNFROZEN = "head", "unfrozen", "kept head", "kept unfrozen"
# The metadata key under which an unfinished run holds the first phase's weights and score.
RIVAL = "first phase"
JUDGED_SHARE, MOST_JUDGED = 0.2, 1000


class Score(NamedTuple):
    accuracy: float
    # Each image's squared error of probabilities. Unlike cross-entropy, it is bounded.
    errors: Array

    def beats(self, rival: Score) -> bool:
        """By more than one standard error, since a few images can favour either by luck."""
        gains = rival.errors - self.errors
        is_clear = gains.mean() * np.sqrt(len(gains) - 1) > gains.std()
        return self.accuracy >= rival.accuracy and bool(is_clear)


def judging_split(labels: Array, seed: int) -> tuple[Array, Array]:
    """The training images that the second phase learns, and those that judge it."""
    return hold_out(labels, min(JUDGED_SHARE, MOST_JUDGED / len(labels)), seed)


def train_head(
    net: Network,
    record: Record,
    training: Dataset,
    unseen: Dataset | None,
    verbose: bool,
    comm: Any,
) -> Iterable[Array] | None:
    """The first phase. If it is also the last, returns the probabilities for the unseen images.

    The network changes only at the end, so a run that is stopped repeats this phase. Each rank of
    `comm` does the whole of it, and none goes on unless all can.
    """
    options, last = record.options, net.layers[-1]
    parts = [training] if unseen is None or options["unfreeze"] else [training, unseen]
    learnt, judged = judging_split(training.y, options["seed"])
    try:
        known, *others = heads.features(net, parts, _augmenter(net, options), verbose)
        scored, plan = next(iter(others), None), _plan(options, len(known))
        shows_epochs = verbose and bool(options["freeze"])
        head = heads.train(net, known, len(training), scored, plan, shows_epochs)
        if options["unfreeze"]:
            views = np.concatenate([learnt + at for at in range(0, len(known), len(training))])
            start = heads.train(net, subset(known, views), len(learnt), None, plan, False)
    except heads.Stopped:
        pass
    if any(comm.allgather(net.stop_training)) if comm else net.stop_training:
        return None

    last.set_weights(head.weights)
    if not options["unfreeze"]:
        record.phase, record.history = KEPT_HEAD, head.history
        engine_of(net).cursor.epoch = record.epochs
        return None if scored is None else _Probabilities(head.on_features, scored)
    score = _score(_Probabilities(start.on_features, subset(known, judged)), known.y[judged])
    net.metadata[RIVAL] = {"weights": net.get_weights(), "score": list(score)}
    last.set_weights(start.weights)
    net.trainable, record.phase = True, UNFROZEN
    return None


def keep_the_better(net: Network, record: Record, judged: Dataset, voice: Voice) -> None:
    """End the second phase. Neither side has learnt the `judged` images in this run."""
    rival = net.metadata.pop(RIVAL)
    old = Score(*rival["score"])
    new = _score(probabilities(net, judged.x), judged.y)
    wins = new.beats(old)
    if not wins:
        net.set_weights(rival["weights"])
    net.compile(net.optimizer, net.loss)  # The optimizer's state would triple the file.
    record.phase = KEPT_UNFROZEN if wins else KEPT_HEAD
    verdict = "keeping all" if wins else "that is no clear gain, so keeping the last alone"
    voice.note(
        f"On {count(len(judged), f'training {noun(judged)}')} set aside, training all layers "
        f"scores {new.accuracy:.1%}, and the last alone {old.accuracy:.1%}: {verdict}"
    )


def _plan(options: dict[str, Any], samples: int) -> heads.Plan:
    """The run's length and rate are those of its last phase."""
    plan = heads.Plan(*(options[name] for name in heads.Plan._fields))
    if not options["unfreeze"]:
        return plan
    epochs, batch_size, _ = run_length(Settings(), samples, heads.LEAST_EPOCHS, heads.LEAST_STEPS)
    return plan._replace(epochs=epochs, batch_size=batch_size, lr=None)


def _augmenter(net: Network, options: dict[str, Any]) -> Network | None:
    if not options["augment"]:
        return None
    stack = augmentation(net.input_shape)
    return Sequential(stack, net.input_shape, net.backend, options["seed"])


@dataclass
class _Probabilities:
    """A head's, for a few images at a time, since there may be many classes."""

    head: Network
    features: Dataset

    def __iter__(self) -> Iterator[Array]:
        step = engine_of(self.head).chunk
        for start in range(0, len(self.features), step):
            logits = self.head.predict(self.features.x[start : start + step]).astype(np.float64)
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            yield odds / odds.sum(axis=1, keepdims=True)


def _score(blocks: Iterable[Array], labels: Array) -> Score:
    rows = zip((row for chances in blocks for row in chances), labels, strict=True)
    right, errors = np.transpose(
        [
            (row.argmax() == label, np.square(row - (np.arange(len(row)) == label)).sum())
            for row, label in rows
        ]
    )
    return Score(float(right.mean()), np.ascontiguousarray(errors))
