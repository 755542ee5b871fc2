"""What ties a network to those that its layers came from."""

from __future__ import annotations

import weakref
from typing import cast

from minidnn.compiler.layout import Layout
from minidnn.errors import ArgumentError
from minidnn.graph.layer import Layer, home_of, label
from minidnn.runtime.parameters import Parameters


class Originals:
    """Links the layers that are shared, and remembers where nested copies came from."""

    def __init__(self, layout: Layout, parameters: Parameters) -> None:
        topology = layout.topology
        self._copied: list[tuple[Layer, weakref.ref[Parameters]]] = []
        for layer, source in topology.sources.items():
            home = home_of(source)
            if home is None or not home.slots:
                continue
            store = cast(Parameters, home.store)
            if layer in topology.shared:
                if store.dtype != parameters.dtype:
                    raise ArgumentError(
                        f"{label(source)} is {store.dtype}, so a network of {parameters.dtype} "
                        "cannot share it: give both the same dtype"
                    )
                parameters.share(layout.slots[layer], store, home.slots)
            elif layer in topology.nested:
                self._copied.append((layer, weakref.ref(store)))

    def note_training(self) -> None:
        for layer, reference in self._copied:
            store = reference()
            if store and layer.trainable and store.outdated is not None:
                store.outdated = True
