"""Opening a model file, and loading data as that model takes it."""

from __future__ import annotations

from minidnn import data
from minidnn.classify import image_shape
from minidnn.errors import ModelFileError
from minidnn.interop.onnx import from_onnx
from minidnn.network import Network, load
from minidnn.recipes.record import is_unfinished, position
from minidnn.recipes.wording import Voice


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
    net: Network | None, source: str, size: list[int] | None = None, verbose: bool = True
) -> data.Dataset:
    """Images with the network's channels, and with its size unless another is given."""
    if net is None:
        return data.load(source, size=size, verbose=verbose)
    height, width, channels = image_shape(net)
    return data.load(source, size=size or (height, width), channels=channels, verbose=verbose)
