"""Networks that were trained on ImageNet, with timm's weights."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from minidnn import arguments, layers
from minidnn.backends import Backend
from minidnn.buffers import Array
from minidnn.classify import EIGHT_BIT, PIXEL_RANGE
from minidnn.errors import ArgumentError, ModelFileError, ShapeError, import_extra
from minidnn.graph.layer import Input, Layer, Tensor
from minidnn.network import Graph
from minidnn.recipes.architectures import LARGE, SMALL, mobilenetv3, resnet
from minidnn.recipes.wording import Voice

CLASSES = 1000
# The networks were trained on (pixel / 255 - MEAN) / STD.
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
FILE = "model.safetensors"
# The metadata key that says whose weights a model began with.
CREDIT = "credit"


class Source(NamedTuple):
    repository: str
    features: Callable[[Tensor], Tensor]
    head: str
    side: int  # Of the images on which timm scores it best.


SOURCES = {
    "resnet18": Source(
        "timm/resnet18.a1_in1k",
        partial(resnet, depths=(2, 2, 2, 2), has_bottlenecks=False),
        "fc",
        288,
    ),
    "resnet50": Source(
        "timm/resnet50.a1_in1k",
        partial(resnet, depths=(3, 4, 6, 3), has_bottlenecks=True),
        "fc",
        288,
    ),
    "mobilenetv3_small": Source(
        "timm/mobilenetv3_small_100.lamb_in1k",
        partial(mobilenetv3, stages=SMALL, features=1024),
        "classifier",
        224,
    ),
    "mobilenetv3_large": Source(
        "timm/mobilenetv3_large_100.ra_in1k",
        partial(mobilenetv3, stages=LARGE, features=1280),
        "classifier",
        224,
    ),
}


def pretrained(
    name: str,
    *,
    classes: int | None = None,
    input_shape: Sequence[int] = (224, 224, 3),
    weights: str | os.PathLike[str] | None = None,
    backend: str | Backend = "auto",
) -> Graph:
    """A network that was trained on ImageNet, as an ordinary `Graph` of pixels from 0 to 255.

    name: "resnet18", "resnet50", "mobilenetv3_small" or "mobilenetv3_large".
    classes: None for ImageNet's 1,000 logits, a number for a fresh last layer of that many, or 0
        for the pooled features.
    input_shape: any height and width, with 3 channels or, for grey images, 1.
    weights: a local safetensors file in timm's layout. By default timm's own (Ross Wightman,
        Apache-2.0) are downloaded from huggingface.co, once.

    Needs the `pretrained` extra. A file that cannot be had or does not fit raises `ModelFileError`.
    """
    return build(name, classes, input_shape, weights, backend, Voice())


def build(
    name: str,
    classes: int | None,
    input_shape: Sequence[int],
    weights: str | os.PathLike[str] | None,
    backend: str | Backend,
    voice: Voice,
) -> Graph:
    source = SOURCES[arguments.choice("pretrained", "name", name, SOURCES)]
    image = Input(arguments.integers("pretrained", "input_shape", input_shape))
    if len(image.shape) != 3 or image.shape[2] not in (1, 3):
        raise ShapeError(
            f"pretrained: input_shape must be (height, width, 3 or 1), got {image.shape}"
        )
    if classes is not None:
        classes = arguments.integer("pretrained", "classes", classes, least=0)
    if not isinstance(weights, str | os.PathLike | None):
        raise ArgumentError(f"pretrained: weights must be a file's path, got {weights!r}")
    path = _download(source, voice) if weights is None else os.fsdecode(weights)
    arrays = _read(path)

    colour = image if image.shape[2] == 3 else layers.Concat()([image] * 3)
    end = source.features(layers.Rescale(1 / (255 * STD), -MEAN / STD)(colour))
    if classes != 0:
        end = layers.Dense(classes or CLASSES, name=source.head)(end)
    net = Graph(image, end, backend)
    try:
        for layer in net.layers[: -1 if classes else None]:
            _fill(layer, arrays)
        # A deeper network of the same family holds every array that this one needs.
        unused = [key for key in arrays if key.endswith(".weight") and source.head not in key]
        if unused:
            raise ShapeError(f"{name} has no place for {unused[0]}")
    except ShapeError as error:
        raise ModelFileError(f"{path} does not hold the weights of {name}: {error}") from None
    net.metadata[PIXEL_RANGE] = list(EIGHT_BIT)
    if weights is None:
        net.metadata[CREDIT] = f"{source.repository} by Ross Wightman, Apache-2.0"
    return net


def _download(source: Source, voice: Voice) -> str:
    """The hub's client shows progress, and keeps the file for the next time."""
    hub = import_extra("huggingface_hub", "pretrained", "downloading a pretrained network")
    cached = hub.try_to_load_from_cache(source.repository, FILE)
    if isinstance(cached, str):
        return cached
    voice.note(f"Downloading {source.repository} from huggingface.co")
    try:
        return str(hub.hf_hub_download(source.repository, FILE))
    except Exception as error:  # Its errors share no base: some are its HTTP library's.
        raise ModelFileError(
            f"cannot download {source.repository} ({type(error).__name__}). Fetch "
            f"https://huggingface.co/{source.repository}/resolve/main/{FILE} "
            f"where there is a connection, and pass it as {voice.option('weights', FILE)}"
        ) from error


def _read(path: str) -> dict[str, Array]:
    safetensors = import_extra("safetensors", "pretrained", "a pretrained network")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise ModelFileError(f"{path} cannot be read as a safetensors file: {error}") from None


def _fill(layer: Layer, arrays: dict[str, Array]) -> None:
    """Move the layer's own arrays out of PyTorch's, whose kernels are (out, in, height, width)."""
    parts = ("weight", "bias", "running_mean", "running_var")
    found = []
    for part, old in zip(parts, layer.get_weights(), strict=False):
        key = f"{layer.name}.{part}"
        if key not in arrays:
            raise ShapeError(f"it lacks {key}")
        array = arrays.pop(key)
        if array.ndim == 4 and old.ndim == 4:
            array = array.transpose(2, 3, 1, 0)
        elif array.ndim > 1:
            array = array.reshape(len(array), -1).T
        found.append(array)
    if found:
        layer.set_weights(found)
