"""LeNet-5, from "Gradient-Based Learning Applied to Document Recognition" (LeCun et al., 1998).

C1 to F6 are the paper's, with its 60,000 free parameters. The departures:
- A dense layer with a softmax loss replaces the RBF units and their fixed character bitmaps.
- Adam on batches replaces the stochastic diagonal Levenberg-Marquardt method.
- The initial weights are minidnn's defaults.
- Subsampling scales the mean of four inputs rather than their sum: the same functions.
- The images are Fashion-MNIST's, unless you name MNIST's files.
"""

import numpy as np
from _common import image_task

import minidnn as nn

# The paper's Table I: which maps of S2 (rows) each map of C3 (columns) reads.
TABLE_I = [
    "X...XXX..XXXX.XX",
    "XX...XXX..XXXX.X",
    "XXX...XXX..X.XXX",
    ".XXX..XXXX..X.XX",
    "..XXX..XXXX.XX.X",
    "...XXX..XXXX.XXX",
]
BACKGROUND, FOREGROUND = -0.1, 1.175


def subsampling(name: str) -> list[nn.Layer]:
    """With one trainable coefficient and bias for each map."""
    return [nn.AvgPool2D(2), nn.ChannelScale(name=name), nn.ScaledTanh()]


def lenet5(input_shape: tuple[int, ...], classes: int, backend: str) -> nn.Network:
    table = np.array([[mark == "X" for mark in row] for row in TABLE_I])
    layers = [
        nn.ZeroPad2D(max(32 - input_shape[0], 0) // 2),
        nn.Rescale((FOREGROUND - BACKGROUND) / 255, BACKGROUND),
        *(nn.Conv2D(6, 5, name="C1"), nn.ScaledTanh()),
        *subsampling("S2"),
        *(nn.Conv2D(16, 5, connection_table=table, name="C3"), nn.ScaledTanh()),
        *subsampling("S4"),
        *(nn.Conv2D(120, 5, name="C5"), nn.ScaledTanh()),
        nn.Flatten(),
        *(nn.Dense(84, name="F6"), nn.ScaledTanh()),
        nn.Dense(classes, name="output"),
    ]
    return nn.Sequential(layers, input_shape, backend)


def main() -> None:
    task = image_task(__doc__, epochs=30)
    net = lenet5(task.input_shape, task.classes, task.backend)
    net.summary()
    net.compile(nn.Adam(nn.OneCycle(5e-3, task.steps)), nn.SoftmaxCrossEntropy())
    history = net.fit(task.train, epochs=task.epochs, validation_data=task.test)

    # The summary counts C3's whole kernel, but what the table leaves out stays zero.
    trained = [weight for layer in net.layers[:-1] for weight in layer.get_weights()]
    print(f"Nonzero parameters from C1 to F6: {sum(map(np.count_nonzero, trained)):,}")
    print(f"Test accuracy: {history['val_accuracy'][-1]:.3f}")


if __name__ == "__main__":
    main()
