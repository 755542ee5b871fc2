"""Opening a model file, and loading data as that model takes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from minidnn import data
from minidnn.classify import fitted, image_shape, reading_of
from minidnn.data import Dataset, storage
from minidnn.errors import ModelFileError, ShapeError
from minidnn.interop.onnx import from_onnx
from minidnn.network import Network, load
from minidnn.recipes.record import is_unfinished, position
from minidnn.recipes.wording import Voice

# A data set, what `nn.data.load` takes, or a function that loads at a size and with channels.
Source: TypeAlias = Dataset | str | Callable[[Sequence[int] | None, int | None], Dataset]
# What photos are shrunk to when no size is asked for.
LOADED_SIZE = (64, 64)


class DataPath(str):
    """A data set's name or path, with options for `nn.data.load`."""

    options: dict[str, Any]

    def __new__(cls, path: str, **options: Any) -> DataPath:
        self = super().__new__(cls, path)
        self.options = options
        return self


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx")


def open_model(
    path: str, backend: str, voice: Voice, if_sizes_are_free: str = "export it with fixed sizes"
) -> Network:
    """A .mdnn or .onnx file. The caller has no `input_shape` to give, and offers its own remedy."""
    if is_onnx(path):
        try:
            return from_onnx(path, backend)
        except ModelFileError as error:
            message = str(error).replace("give input_shape", if_sizes_are_free)
            raise ModelFileError(message) from None
    net = load(path, backend)
    if is_unfinished(net):
        voice.warn(
            f"{path} is unfinished: its training stopped after {position(net)}. "
            f"Repeat the train command with {voice.option('resume')}"
        )
    return net


def load_for(
    net: Network | None,
    source: Source,
    size: Sequence[int] | None = None,
    verbose: bool = True,
    *,
    is_new_run: bool = False,
) -> Dataset:
    """Images with the network's channels, and with its size unless another is given.

    Files are read as its training data was, except for a new run, which follows its own data.
    """
    channels, options = None, getattr(source, "options", {})
    if net is not None:
        height, width, channels = image_shape(net)
        size = size or (height, width)
        options = {"kind": "image", **({} if is_new_run else reading_of(net)), **options}
    if isinstance(source, Dataset):
        return _converted(source, size, channels)
    if callable(source):
        return source(size, channels)
    return data.load(source, size=size, channels=channels, verbose=verbose, **options)


def load_in_detail(source: Source, side: int, voice: Voice) -> Dataset:
    """Photos and large images at side × side. Small images keep their size."""
    found = load_for(None, source, verbose=voice.verbose)
    is_shrunk = found.paths is not None and found.x.shape[1:3] == LOADED_SIZE
    if is_shrunk and isinstance(source, Dataset):
        voice.warn(
            "the data set holds 64x64 images. If its files are larger, a pretrained network does "
            f"far better with their detail: load them with size={side}, or give fit their folder"
        )
    elif is_shrunk or max(found.x.shape[1:3]) > side:
        return load_for(None, source, (side, side), voice.verbose)
    return found


def _converted(images: Dataset, size: Sequence[int] | None, channels: int | None) -> Dataset:
    if len(images.x.shape) not in (3, 4):
        raise ShapeError(f"expected images of (N, height, width, channels), got {images.x.shape}")
    height, width, found = (*images.x.shape[1:], 1)[:3]
    shape = (*(size or (height, width)), channels or found)
    if shape == images.x.shape[1:] or not len(images):
        return images
    each = (image for chunk in storage.chunks(images.x) for image in chunk)
    x = storage.concatenate(fitted(image, shape)[None] for image in each)
    test = _converted(images.test, size, channels) if images.test else None
    return Dataset(
        x, images.y, images.class_names, test, paths=images.paths, reading=images.reading
    )
