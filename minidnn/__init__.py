"""minidnn: small CNNs, trained fast on an ordinary CPU. Start with `Sequential`."""

import importlib as _importlib
import typing as _typing

from minidnn import layers
from minidnn.backends.registry import available_backends, register_backend
from minidnn.errors import (
    BackendError,
    DataError,
    DivergenceError,
    MinidnnError,
    ModelFileError,
    ShapeError,
)
from minidnn.gradient_check import gradient_check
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

if _typing.TYPE_CHECKING:
    from minidnn import data, functional, plot
else:

    def __getattr__(name):
        """These load on first use, which keeps `import minidnn` quick."""
        if name in ("data", "functional", "plot"):
            return _importlib.import_module(f"minidnn.{name}")
        raise AttributeError(f"module 'minidnn' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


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
__all__ += layers.__all__
