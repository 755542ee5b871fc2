"""Opening a model file, and loading data as that model takes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from minidnn import data
from minidnn.classify import fitted, image_shape, noun_of, reading_of, sample_rate_of, takes_signals
from minidnn.data import Dataset, storage
from minidnn.data.signals import fitted_signal
from minidnn.errors import ArgumentError, DataError, ModelFileError, ShapeError
from minidnn.interop.onnx import from_onnx
from minidnn.network import Network, load
from minidnn.recipes.record import is_unfinished, position
from minidnn.recipes.wording import Voice, noun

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
    """Samples with the network's channels, and with its size unless another is given.

    Files are read as its training data was, except for a new run, which follows its own data.
    """
    channels, options = None, getattr(source, "options", {})
    if net is not None and takes_signals(net):
        if size:
            raise ArgumentError(f"a size is for images, and the model takes {noun_of(net)}s")
        return _signals_for(net, source, verbose, options)
    if net is not None:
        height, width, channels = image_shape(net)
        size = size or (height, width)
        options = {"kind": "image", **({} if is_new_run else reading_of(net)), **options}
    if isinstance(source, Dataset):
        if source.kind == "signal":
            if size:
                raise DataError("the data holds signals, but images are asked for")
            return source
        return _converted(source, size, channels)
    if callable(source):
        return source(size, channels)
    return data.load(source, size=size, verbose=verbose, **{"channels": channels, **options})


def _signals_for(net: Network, source: Source, verbose: bool, options: dict[str, Any]) -> Dataset:
    (length, channels), rate = net.input.shape, sample_rate_of(net)
    if isinstance(source, str):
        wanted = {"kind": "signal", "length": length, "channels": channels, "sample_rate": rate}
        found = data.load(source, verbose=verbose, **{**wanted, **options})
    else:
        found = source if isinstance(source, Dataset) else source(None, None)
    if found.kind != "signal" or found.sample_rate != rate:
        has, takes = (f" at {at} Hz" if at else "" for at in (found.sample_rate, rate))
        raise DataError(f"the model takes {noun_of(net)}s{takes}, not {noun(found)}s{has}")
    return _at_length(found, net.input.shape)


def _at_length(signals: Dataset, shape: tuple[int, ...]) -> Dataset:
    if signals.x.shape[1:] == shape:
        return signals
    each = (signal for chunk in storage.chunks(signals.x) for signal in chunk)
    x = storage.concatenate(fitted_signal(one, shape, signals.sample_rate)[None] for one in each)
    test = _at_length(signals.test, shape) if signals.test else None
    facts: dict[str, Any] = {"paths": signals.paths, "sample_rate": signals.sample_rate}
    return Dataset(x, signals.y, signals.class_names, test, **facts)


def load_in_detail(source: Source, side: int, voice: Voice) -> Dataset:
    """Photos and large images at side × side. Small images keep their size."""
    found = load_for(None, source, verbose=voice.verbose)
    if found.kind == "signal":
        raise DataError(f"the pretrained networks take images, and the data holds {noun(found)}s")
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
    if len(images.x.shape) != 4:
        raise ShapeError(f"expected images of (N, height, width, channels), got {images.x.shape}")
    height, width, found = images.x.shape[1:]
    shape = (*(size or (height, width)), channels or found)
    if shape == images.x.shape[1:] or not len(images):
        return images
    each = (image for chunk in storage.chunks(images.x) for image in chunk)
    x = storage.concatenate(fitted(image, shape)[None] for image in each)
    test = _converted(images.test, size, channels) if images.test else None
    return Dataset(
        x, images.y, images.class_names, test, paths=images.paths, reading=images.reading
    )
