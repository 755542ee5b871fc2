"""Turning a pretrained, saved or imported model into the start of a run on other data."""

from __future__ import annotations

import math
import os

import numpy as np

from minidnn import layers
from minidnn.buffers import Array
from minidnn.classify import EIGHT_BIT, PIXEL_RANGE
from minidnn.data import Dataset
from minidnn.diagnostics.reports import multiply_adds
from minidnn.errors import ArgumentError, ModelFileError, ShapeError
from minidnn.graph.layer import Input, Layer, Tensor
from minidnn.interop.onnx import from_onnx
from minidnn.layers.conv import Linear
from minidnn.model import engine_of
from minidnn.network import Graph, Network
from minidnn.recipes import cutting, heads, imagenet, phases
from minidnn.recipes.models import LEAST_EPOCHS, NAMES, Recipe, Settings, augmentation, run_length
from minidnn.recipes.opening import is_onnx, open_model
from minidnn.recipes.pixels import Values, scales_pixels
from minidnn.recipes.wording import Voice, count, noun, size
from minidnn.training.losses import SoftmaxCrossEntropy
from minidnn.training.optimizers import AdamW
from minidnn.training.schedules import OneCycle

LEAST_STEPS = 100
# Up to so many multiply-adds an image, and weights, all layers train about as quickly as a recipe.
SMALL_NETWORK, FEW_WEIGHTS = 10**8, 2 * 10**6
BATCH_OF_LARGE_NETWORK = 16
# Adam's peak rate, as a share of a usual weight. Without batch norm, errors grow with depth.
SHARE_WITH_NORM, SHARE_WITHOUT = 1e-2, 1e-2
# A pretrained network sees small images enlarged by this factor, but to within these sides.
ENLARGEMENT, ENLARGED_SIDES = 4, (64, 224)


def pretrained_source(settings: Settings) -> imagenet.Source | None:
    """A file goes before a pretrained network of the same name."""
    return None if os.path.isfile(settings.model) else imagenet.SOURCES.get(settings.model)


def open_base(settings: Settings, voice: Voice) -> Network | None:
    """The model to fine-tune, or None for a named recipe."""
    path, option = settings.model, voice.option
    if settings.freeze and settings.unfreeze:
        raise ArgumentError(f"give {option('freeze')} or {option('unfreeze')}, not both")
    if pretrained_source(settings):
        base = imagenet.build(path, 2, (224, 224, 3), settings.weights, "numpy", voice)
        if credit := base.metadata.get(imagenet.CREDIT):
            voice.note(f"Starting from {credit}")
        return base
    if settings.weights or path.endswith(".safetensors"):
        raise ArgumentError(
            f"a safetensors file goes in {option('weights')}, with {option('model')} one of "
            + ", ".join(imagenet.SOURCES)
        )
    if path in NAMES:
        for name in ("freeze", "unfreeze", "mean", "std"):
            if getattr(settings, name):
                remedy = f"give {option('model')} a file"
                raise ArgumentError(f"{option(name)} is for fine-tuning: {remedy}")
        return None
    if not os.path.exists(path):
        names = ", ".join([*NAMES, *imagenet.SOURCES])
        raise ArgumentError(f"{option('model', path)}: no such file, and the names are {names}")
    try:
        return open_model(path, "numpy", voice, if_sizes_are_free=f"give {option('size')}")
    except ModelFileError:
        if not (settings.size and is_onnx(path)):
            raise
    # An ONNX model may leave its height and width free.
    refusals = []
    for shape in ((*settings.size, 3), (*settings.size, 1)):
        try:
            return from_onnx(path, "numpy", data_format="channels_last", input_shape=shape)
        except (ModelFileError, ShapeError) as error:
            refusals.append(error)
    raise refusals[0]


def recipe(
    base: Network, settings: Settings, data: Dataset, values: Values, voice: Voice
) -> tuple[Recipe, bool]:
    """The base under a last layer for the data's classes, and whether it will be unfrozen.

    The recipe's length and optimizer are those of the last phase.
    """
    try:
        net = _network(base, settings, data, values, voice)
    except ShapeError as error:
        raise ShapeError(
            f"{settings.model} cannot take {noun(data)}s of {size(data.x.shape[1:])}: {error}"
        ) from None
    if imagenet.CREDIT in base.metadata:
        net.metadata[imagenet.CREDIT] = base.metadata[imagenet.CREDIT]
    is_small = multiply_adds(engine_of(net).lowering(1).predict()).total() <= SMALL_NETWORK
    is_asked = bool(settings.unfreeze or settings.epochs or settings.lr)
    learnt, judged = phases.judging_split(data.y, settings.seed)
    is_quick = is_small and engine_of(net).layout.arenas["weights"].size <= FEW_WEIGHTS
    unfreezes = not settings.freeze and (is_asked or is_quick)
    if unfreezes and not len(judged):
        voice.note(f"With one {noun(data)} a class, only the last layer can be trained")
        unfreezes = False

    if unfreezes:
        if not is_small and not settings.batch_size:
            settings = settings._replace(batch_size=BATCH_OF_LARGE_NETWORK)
        epochs, batch_size, steps = run_length(settings, len(learnt), LEAST_EPOCHS, LEAST_STEPS)
        peak = settings.lr or _safe_rate(net)
    else:
        least = heads.LEAST_EPOCHS, heads.LEAST_STEPS
        epochs, batch_size, steps = run_length(settings, len(data), *least)
        peak = settings.lr or heads.PEAK_RATE
    net.compile(AdamW(OneCycle(peak, steps)), SoftmaxCrossEntropy())
    return Recipe(net, epochs, batch_size), unfreezes


def _network(
    base: Network, settings: Settings, data: Dataset, values: Values, voice: Voice
) -> Network:
    features, old_head = cutting.cut(base)
    names, old_names = data.class_names, base.class_names or []
    keeps_head = bool(old_head) and sorted(names) == sorted(old_names)
    keeps_head = keeps_head and old_head[0].shape[1] == len(names)
    earlier = None if keeps_head else cutting.earlier_stage(features)
    end = cutting.as_vector(features)
    if earlier:
        end = layers.Concat()([cutting.as_vector(earlier), end])
    trunk = Graph(base.input, end, "numpy", dtype=base.dtype)
    trunk.trainable = False

    image = Input(data.x.shape[1:])
    head = layers.Dense(len(names), initializer="zeros")
    logits = head(trunk(_adapted(image, base, settings, values, voice)))
    net = Graph(image, logits, settings.backend, settings.seed)
    weights = head.get_weights()
    # Another image size may have changed the number of features.
    if keeps_head and old_head[0].shape == weights[0].shape:
        columns = [old_names.index(name) for name in names]
        for array, old in zip(weights, old_head, strict=False):
            array[...] = old[..., columns]
        head.set_weights(weights)
    else:
        voice.note(f"Starting a new last layer for {len(names)} classes")
    return net


def _adapted(x: Tensor, base: Network, settings: Settings, values: Values, voice: Voice) -> Tensor:
    """The data's images, as the base wants them. Signals were loaded to suit it."""
    if len(x.shape) == 2:
        for name in ("augment", "mean", "std"):
            if getattr(settings, name):
                raise ArgumentError(
                    f"{voice.option(name)} does not apply to fine-tuning on signals"
                )
        return x
    height, width, channels = x.shape
    stack = augmentation(x.shape) if settings.augment else []
    if scaling := _scaling(base, settings, values, channels, voice):
        stack.append(scaling)
    if pretrained_source(settings) and not settings.size:
        least, most = (side / max(height, width) for side in ENLARGED_SIDES)
        factor = min(max(ENLARGEMENT, least), most)
        if factor > 1:
            stack.append(layers.Resize((round(height * factor), round(width * factor))))
    for layer in stack:
        x = layer(x)
    return layers.Concat()([x] * 3) if (channels, base.input.shape[-1]) == (1, 3) else x


def _safe_rate(net: Network) -> float:
    """Adam moves each weight by about its rate, so the rate must follow the size of the weights."""
    linear = [item for item in net.layers[:-1] if isinstance(item, Linear)]
    sizes = [float(layer.get_weights()[0].std()) for layer in linear] or [1.0]
    usual = float(np.quantile(sizes, 0.25)) or max(sizes)
    has_norm = any(isinstance(layer, layers.BatchNorm) for layer in net.layers)
    share = SHARE_WITH_NORM if has_norm else SHARE_WITHOUT / math.sqrt(len(sizes))
    return float(f"{share * usual:.1e}")


def _scaling(
    base: Network, settings: Settings, values: Values, channels: int, voice: Voice
) -> Layer | None:
    """The layer that brings the data's values to what the base expects, if they differ."""
    mean, std = voice.option("mean"), voice.option("std")
    if settings.mean or settings.std:
        if scales_pixels(base):
            raise ArgumentError(f"{settings.model} has its own scaling: leave out {mean} and {std}")
        black, white = _normalised_range(settings, channels, voice)
    elif pretrained_source(settings):
        # Values that are no image format's, or use little of its range, are stretched.
        low, high = values.span
        is_right = [low, high] == EIGHT_BIT
        return None if is_right else layers.Rescale(255 / (high - low), -255 * low / (high - low))
    elif is_onnx(settings.model) and not scales_pixels(base):
        voice.note(f"No {mean} or {std} was given, so the model gets pixels from 0 to 1")
        black, white = np.array([0.0, 1.0])
    else:
        expected = base.metadata.get(PIXEL_RANGE, EIGHT_BIT)
        if expected is None or values.pixel_range in (expected, None):
            return None
        black, white = np.array(expected, np.float64)
    low, high = values.pixel_range or values.span
    scale = (white - black) / (high - low)
    return layers.Rescale(scale.tolist(), (black - low * scale).tolist())


def _normalised_range(settings: Settings, channels: int, voice: Voice) -> tuple[Array, Array]:
    """What black and white become under the `mean` and `std` of the settings."""
    mean, std = np.array(settings.mean or [0.0]), np.array(settings.std or [1.0])
    names = voice.option("mean"), voice.option("std")
    for name, numbers in zip(names, (mean, std), strict=True):
        if len(numbers) not in (1, channels):
            raise ArgumentError(
                f"{name}: expected one number, or one for each of the model's "
                f"{count(channels, 'channel')}, got {len(numbers)}"
            )
    if std.min() <= 0:
        raise ArgumentError(f"{voice.option('std')} must be above 0, got {std.min():g}")
    white = 1
    if max(*mean, *std) > 1:
        voice.note(f"{' or '.join(names)} is above 1, so both are read for pixels from 0 to 255")
        white = 255
    return -mean / std, (white - mean) / std
