"""Write a layer in NumPy, check its gradients, train it between built-in layers, and save it.

The layer is the PReLU of "Delving Deep into Rectifiers" (He et al., 2015).
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from _common import image_task

import minidnn as nn


@nn.register_layer
class PReLU(nn.CustomLayer):
    """max(0, x) + slope * min(0, x), with a learned slope for each channel."""

    def __init__(self, initial_slope: float = 0.25) -> None:
        super().__init__()
        self.initial_slope = initial_slope

    def initial_weights(
        self, rng: np.random.Generator, *shapes: tuple[int, ...]
    ) -> list[np.ndarray]:
        return [np.full(shapes[0][-1], self.initial_slope)]

    def forward(self, x: np.ndarray, slope: np.ndarray) -> tuple[np.ndarray, Any]:
        """The output, and whatever `backward` will need."""
        return np.maximum(x, 0) + slope * np.minimum(x, 0), (x, slope)

    def backward(self, saved: Any, dy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A gradient for each argument of `forward`."""
        x, slope = saved
        dslope = (dy * np.minimum(x, 0)).reshape(-1, len(slope)).sum(axis=0)
        return np.where(x > 0, dy, slope * dy), dslope


def check_gradients() -> None:
    """Against finite differences."""
    net = nn.Sequential([nn.Dense(5), PReLU(), nn.Dense(2)], (3,))
    net.compile(nn.SGD(), nn.MSE())
    rng = np.random.default_rng(0)
    error = nn.gradient_check(net, rng.normal(size=(4, 3)), np.zeros((4, 2)))
    print(f"Worst relative error of a gradient: {error:.1e}")


def main() -> None:
    task = image_task(__doc__, epochs=15)
    check_gradients()

    first = PReLU()
    layers = [
        nn.Rescale(1 / 255),
        *(nn.Conv2D(8, 5), nn.MaxPool2D(2), first),
        *(nn.Conv2D(32, 5), nn.MaxPool2D(2), PReLU()),
        *(nn.Flatten(), nn.Dense(task.classes)),
    ]
    net = nn.Sequential(layers, task.input_shape, task.backend)
    net.compile(nn.Adam(nn.OneCycle(1e-2, task.steps)), nn.SoftmaxCrossEntropy())
    net.fit(task.train, epochs=task.epochs)
    print("Slopes of the first PReLU:", *(f"{slope:.3f}" for slope in first.get_weights()[0]))

    # A file names the layer but holds no code, so whoever loads it must register the class too.
    with tempfile.TemporaryDirectory() as folder:
        net.save(Path(folder) / "prelu.mdnn")
        loaded = nn.load(Path(folder) / "prelu.mdnn", task.backend)
    print(f"Test accuracy: {loaded.evaluate(task.test)['accuracy']:.3f}")


if __name__ == "__main__":
    main()
