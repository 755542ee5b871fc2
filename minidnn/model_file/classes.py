"""Layers, losses, optimizers and schedules as a registered name and constructor arguments."""

from __future__ import annotations

import copy
import inspect
import reprlib
from typing import Any, NamedTuple

from minidnn.arguments import Registry
from minidnn.errors import MinidnnError, ModelFileError
from minidnn.graph.layer import LAYERS
from minidnn.model_file import fields
from minidnn.training.losses import LOSSES
from minidnn.training.optimizers import OPTIMIZERS
from minidnn.training.schedules import SCHEDULES


class Family(NamedTuple):
    noun: str
    registry: Registry
    remedy: str

    def describe(self, instance: Any) -> dict[str, Any]:
        cls = type(instance)
        name = self.registry.name_of(cls)
        if name is None:
            name = getattr(instance, "__name__", cls.__name__)
            raise ModelFileError(f"the {self.noun} {name} is not registered: {self.remedy}")
        return {"type": name, "config": dict(instance.get_config())}

    def make(self, place: str, entry: dict[str, Any], **given: Any) -> Any:
        """The object that an entry describes. `given` are arguments stored outside its config."""
        name = fields.typed(f"{place}.type", entry["type"], str)
        config = fields.typed(f"{place}.config", entry["config"], dict)
        if name not in self.registry:
            raise ModelFileError(
                f"{place}: unknown {self.noun} {reprlib.repr(name)}. "
                f"Upgrade minidnn if the file is from a newer one, or {self.remedy}"
            )
        for key in config:
            if type(key) is not str or key in given:
                raise fields.refusal(f"{place}.config", f"the arguments of {name}", key)
        try:
            # The copy is the object's own, and does not keep the whole file in memory.
            return _construct(self.registry[name], {**copy.deepcopy(config), **given})
        except MinidnnError as error:
            raise ModelFileError(f"{place}: {error}") from None
        except Exception as error:  # A user's constructor may raise anything.
            raise ModelFileError(
                f"{place}: {name} cannot be made from its arguments: {error!r}"
            ) from error


def _construct(cls: Any, arguments: dict[str, Any]) -> Any:
    """Call `cls` with arguments by name, though it may take some only by position."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    starred = any(
        item.kind is item.VAR_POSITIONAL and item.name in arguments for item in parameters
    )
    positional = []
    for item in parameters:
        if item.name not in arguments:
            break
        if item.kind is item.VAR_POSITIONAL:
            positional += arguments.pop(item.name)
        elif item.kind is item.POSITIONAL_ONLY or (starred and item.kind < item.VAR_POSITIONAL):
            positional.append(arguments.pop(item.name))
    return cls(*positional, **arguments)


LAYER = Family("layer", LAYERS, "pass your nn.CustomLayer subclass to nn.register_layer first")
LOSS = Family("loss", LOSSES, "pass your nn.CustomLoss subclass to nn.register_loss first")
OPTIMIZER = Family("optimizer", OPTIMIZERS, f"use one of {', '.join(OPTIMIZERS)}")
SCHEDULE = Family(
    "learning-rate schedule",
    SCHEDULES,
    f"set optimizer.lr to a number or one of {', '.join(SCHEDULES)}",
)
