"""minidnn: small CNNs, trained fast on an ordinary CPU. Start with `Sequential`."""

import importlib as _importlib
import typing as _typing

__version__ = "0.1.0"

__all__ = [
    "MAE",
    "MSE",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "BackendError",
    "CSVLogger",
    "Callback",
    "CosineDecay",
    "CrossEntropy",
    "CustomLayer",
    "CustomLoss",
    "DataError",
    "DivergenceError",
    "EarlyStopping",
    "Graph",
    "Input",
    "Layer",
    "MinidnnError",
    "ModelCheckpoint",
    "ModelFileError",
    "Network",
    "OneCycle",
    "RMSprop",
    "Sequential",
    "ShapeError",
    "SigmoidCrossEntropy",
    "SoftmaxCrossEntropy",
    "StepDecay",
    "available_backends",
    "data",
    "from_onnx",
    "functional",
    "get_num_threads",
    "gradient_check",
    "load",
    "plot",
    "register_backend",
    "register_layer",
    "register_loss",
    "set_num_threads",
    "to_onnx",
]

if _typing.TYPE_CHECKING:
    from minidnn import data, functional, plot
    from minidnn.backends.registry import available_backends, register_backend
    from minidnn.checking import gradient_check
    from minidnn.errors import (
        BackendError,
        DataError,
        DivergenceError,
        MinidnnError,
        ModelFileError,
        ShapeError,
    )
    from minidnn.interop.onnx import from_onnx, to_onnx
    from minidnn.layers import *  # noqa: F403
    from minidnn.layers.base import Input, Layer
    from minidnn.layers.custom import CustomLayer, register_layer
    from minidnn.loading import load
    from minidnn.network import Graph, Network, Sequential
    from minidnn.threads import get_num_threads, set_num_threads
    from minidnn.training.callbacks import Callback, CSVLogger, EarlyStopping, ModelCheckpoint
    from minidnn.training.losses import (
        MAE,
        MSE,
        CrossEntropy,
        CustomLoss,
        SigmoidCrossEntropy,
        SoftmaxCrossEntropy,
        register_loss,
    )
    from minidnn.training.optimizers import SGD, Adagrad, Adam, Adamax, AdamW, RMSprop
    from minidnn.training.schedules import CosineDecay, OneCycle, StepDecay
else:
    # A name is imported on first use, from the first of these modules that has it, so a program
    # that never gets to a network does not pay for one. `__all__` gains the layers the same way.
    _HOMES = (
        *("errors", "threads", "backends.registry", "layers", "layers.base", "layers.custom"),
        *("training.callbacks", "training.losses", "training.optimizers", "training.schedules"),
        *("network", "loading", "checking", "interop.onnx"),
    )
    _OWN_NAMES = globals().pop("__all__")

    def _module(name):
        return _importlib.import_module(f"minidnn.{name}")

    def __getattr__(name):
        if name in ("backends", "data", "errors", "functional", "layers", "plot"):
            return _module(name)
        if name == "__all__":
            return [*_OWN_NAMES, *_module("layers").__all__]
        if name in _OWN_NAMES or (name[:1].isupper() and name in _module("layers").__all__):
            home = next(module for module in map(_module, _HOMES) if hasattr(module, name))
            return globals().setdefault(name, getattr(home, name))
        raise AttributeError(f"module 'minidnn' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})
