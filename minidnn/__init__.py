"""minidnn: small CNNs, trained fast on an ordinary CPU. Start with `Sequential`."""

import importlib as _importlib
import sys as _sys
import typing as _typing

import minidnn.startup as _startup  # noqa: F401  (first, to cover the imports below)
from minidnn import data, functional, layers, plot
from minidnn import math as math  # Not in __all__, where `import *` would hide Python's own.
from minidnn.backends.registry import available_backends, register_backend
from minidnn.backends.threads import get_num_threads, set_num_threads
from minidnn.diagnostics.gradient_check import gradient_check
from minidnn.diagnostics.spellings import missing_name as _missing_name
from minidnn.errors import (
    BackendError,
    DataError,
    DivergenceError,
    MinidnnError,
    ModelFileError,
    ShapeError,
)
from minidnn.graph.layer import Input, Layer
from minidnn.interop.c import to_c
from minidnn.interop.onnx import from_onnx, to_onnx
from minidnn.layers import *  # noqa: F403
from minidnn.layers.custom import CustomLayer, register_layer
from minidnn.network import Graph, Network, Sequential, load, quantize
from minidnn.recipes.classifier import Classifier
from minidnn.recipes.imagenet import pretrained
from minidnn.training.callbacks import (
    Callback,
    CSVLogger,
    EarlyStopping,
    ModelCheckpoint,
    ReduceLROnPlateau,
)
from minidnn.training.composed_losses import BinaryCrossEntropy, Dice, Focal, Huber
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
    "BinaryCrossEntropy",
    "CSVLogger",
    "Callback",
    "Classifier",
    "CosineDecay",
    "CrossEntropy",
    "CustomLayer",
    "CustomLoss",
    "DataError",
    "Dice",
    "DivergenceError",
    "EarlyStopping",
    "Focal",
    "Graph",
    "Huber",
    "Input",
    "Layer",
    "MinidnnError",
    "ModelCheckpoint",
    "ModelFileError",
    "Network",
    "OneCycle",
    "RMSprop",
    "ReduceLROnPlateau",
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
    "pretrained",
    "quantize",
    "register_backend",
    "register_layer",
    "register_loss",
    "set_num_threads",
    "to_c",
    "to_onnx",
]
__all__ += layers.__all__

# Pickles name the module of each class that they hold, so a released path must keep working.
_MOVED = {
    "eager": "runtime.eager",
    "engine": "runtime.engine",
    "layers.base": "graph.layer",
    "snapshot": "training.snapshot",
    "tables": "ir.tables",
    "topology": "graph.topology",
}
for _old, _new in _MOVED.items():
    _sys.modules[f"minidnn.{_old}"] = _importlib.import_module(f"minidnn.{_new}")

if not _typing.TYPE_CHECKING:  # A type checker would then accept any name.

    def __getattr__(name):
        raise _missing_name(__name__, name, __all__)
