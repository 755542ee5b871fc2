"""`Classifier`: the recipes as a scikit-learn estimator, which needs no scikit-learn."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidnn import arguments
from minidnn.buffers import Array
from minidnn.classify import probabilities, sample_rate_of, takes_signals
from minidnn.data import Dataset
from minidnn.data.sounds import check_timing
from minidnn.errors import ArgumentError, DataError, StateError
from minidnn.network import Network
from minidnn.recipes import runs
from minidnn.recipes.models import Settings
from minidnn.recipes.opening import DataPath, Source
from minidnn.recipes.samples import as_samples, as_source, encoded_labels
from minidnn.recipes.wording import Voice


class Classifier:
    """What `minidnn train` does, as a scikit-learn estimator: `Classifier("resnet18").fit(x, y)`.

    model: "default", "lenet" or "convnet" to train from scratch; a name that `nn.pretrained`
        knows, or a .mdnn or .onnx file, to fine-tune.
    epochs, batch_size, lr: by default, chosen from the data.
    augment: True alters the training samples at random, False never; None leaves it to the recipe.
    balance: weighs each class alike in the loss.
    seed: fixes every random choice.
    size: an int or (height, width) to resize the images to.
    freeze, unfreeze: fine-tune the last layer only, or go on to all layers.
    weights: a local safetensors file for a pretrained network.
    mean, std: what an ONNX model's input was normalised with.
    kind: "image" or "signal". By default an array of three axes holds signals if they have at
        least 8 steps for each channel, as (N, 128, 6) has, and else grey images.
    sample_rate: says that arrays are sound at this rate; sound files are brought to it.
    hold_out: keeps a fifth of each class out of training, as the command does, unless the data
        has a test part.
    verbose: shows remarks and progress on standard error.

    After `fit`, `classes_` holds the labels in the order of `predict_proba`'s columns, and
    `network_` the `Network`, to save or export.
    """

    _estimator_type = "classifier"  # For scikit-learn before 1.6.
    classes_: Array
    network_: Network

    def __init__(
        self,
        model: str | os.PathLike[str] = "default",
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        augment: bool | None = None,
        balance: bool = False,
        backend: str = "auto",
        seed: int = 0,
        size: int | Sequence[int] | None = None,
        freeze: bool = False,
        unfreeze: bool = False,
        weights: str | os.PathLike[str] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        kind: str | None = None,
        sample_rate: int | None = None,
        hold_out: bool = False,
        verbose: bool = False,
    ) -> None:
        # scikit-learn's `clone` wants them kept as they are, so `fit` checks them.
        self.model, self.weights, self.mean, self.std = model, weights, mean, std
        self.epochs, self.batch_size, self.lr = epochs, batch_size, lr
        self.augment, self.balance, self.size = augment, balance, size
        self.freeze, self.unfreeze, self.hold_out = freeze, unfreeze, hold_out
        self.kind, self.sample_rate = kind, sample_rate
        self.backend, self.seed, self.verbose = backend, seed, verbose

    def fit(self, x: Any, y: Any = None) -> Classifier:
        """Train afresh on samples and labels, a `Dataset`, or what `nn.data.load` finds at x.

        Images are an array, (N, height, width) or with channels last, or a list of files or arrays
        of any sizes. Signals are (N, length, channels), or a list of sound files or of arrays.
        Labels are any values that can be sorted.
        """
        classes = None
        source: Source
        rate, _ = check_timing("Classifier", self.sample_rate, None)
        kinds = ("signal",) if rate else ("image", "signal")
        kind = self.kind and arguments.choice("Classifier", "kind", self.kind, kinds)
        kind = "signal" if rate else kind
        if isinstance(x, Dataset | str | os.PathLike):
            if y is not None:
                raise ArgumentError("Classifier.fit: a data set has its own labels: leave out y")
            if not isinstance(x, Dataset):
                given = {"kind": kind, "sample_rate": rate}
                source = DataPath(os.fsdecode(x), **{key: at for key, at in given.items() if at})
            elif kind not in (None, x.kind) or rate not in (None, x.sample_rate):
                raise ArgumentError(f"Classifier.fit: kind and sample_rate do not describe {x!r}")
            else:
                source = x
        else:
            classes, numbers = encoded_labels(y)
            source = as_source(x, numbers, [str(label) for label in classes], kind, rate)
        run = plan(self, source, Voice(_show) if self.verbose else Voice(verbose=False))
        run.fit()
        self.network_ = run.net
        self.classes_ = np.array(run.training.class_names) if classes is None else classes
        return self

    def predict_proba(self, x: Any) -> Array:
        """A row for each sample, with the probability of each of `classes_`."""
        if not hasattr(self, "network_"):
            raise StateError("this Classifier is not fitted yet: call fit first")
        nothing = np.empty((0, len(self.classes_)), np.float32)
        net = self.network_
        if isinstance(x, Dataset) and x.sample_rate not in (None, sample_rate_of(net)):
            raise DataError(f"the model's sample rate is {sample_rate_of(net)}, but it got {x!r}")
        samples = as_samples(x, "signal" if takes_signals(net) else "image")
        return np.concatenate([nothing, *probabilities(net, samples)])

    def predict(self, x: Any) -> Array:
        """The likeliest label for each sample."""
        best = self.predict_proba(x).argmax(axis=1)
        return np.asarray(self.classes_[best])

    def score(self, x: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The share of samples that get their label. A `Dataset`'s classes are matched by name."""
        predicted = self.predict(x).tolist()
        if isinstance(x, Dataset) and y is None:
            predicted, truth = list(map(str, predicted)), [x.class_names[at] for at in x.y]
        else:
            classes, numbers = encoded_labels(y)
            truth = classes[numbers].tolist()
        if len(truth) != len(predicted):
            raise DataError(f"expected a label for each of {len(predicted)} images: {len(truth)}")
        right = [ours == label for ours, label in zip(predicted, truth, strict=True)]
        return float(np.average(right, weights=sample_weight))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, by name."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Classifier:
        """Change some of the constructor's arguments, for the next `fit`."""
        for name in params:
            arguments.choice("Classifier", "a parameter", name, self.get_params())
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        shown = (f"{name}={value!r}" for name, value in self.get_params().items())
        usual = {f"{name}={item.default!r}" for name, item in defaults.items()}
        return f"{type(self).__name__}({', '.join(item for item in shown if item not in usual)})"

    def __sklearn_tags__(self) -> Any:
        utils = importlib.import_module("sklearn.utils")  # Only scikit-learn calls this.
        return utils.Tags(
            estimator_type="classifier",
            target_tags=utils.TargetTags(required=True),
            classifier_tags=utils.ClassifierTags(),
            input_tags=utils.InputTags(two_d_array=False, three_d_array=True),
        )


def plan(classifier: Classifier, source: Source, voice: Voice) -> runs.Run:
    """The run that `fit` carries out. The command line saves it as it goes."""
    given = {name: getattr(classifier, name) for name in Settings._fields}
    hold_out = arguments.flag("Classifier", "hold_out", classifier.hold_out)
    return runs.start(source, Settings(**given).checked("Classifier"), voice, hold_out)


def _show(remark: str) -> None:
    print(remark, file=sys.stderr)
