"""Run one network on every backend: how well each agrees with float64 NumPy, and how fast it is."""

import time

import numpy as np
from _common import Task, image_task

import minidnn as nn

BUILT_IN = ("numpy", "avx", "cupy")


def convnet(task: Task, backend: str, dtype: str = "float32") -> nn.Network:
    layers = [
        nn.Rescale(1 / 255),
        *(nn.Conv2D(16, 3), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Conv2D(32, 3), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Flatten(), nn.Dense(task.classes)),
    ]
    net = nn.Sequential(layers, task.input_shape, backend, dtype=dtype)
    net.compile(nn.Adam(3e-3), nn.SoftmaxCrossEntropy())
    return net


def one_step(net: nn.Network, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """The outputs and all the weights' gradients, for a few images."""
    x, y = task.train.x[:8], task.train.y[:8]
    outputs = net.predict(x)
    net.train_step(x, y)
    return outputs, np.concatenate([gradient.ravel() for gradient in net.get_gradients()])


def images_per_second(net: nn.Network, task: Task) -> float:
    net.fit(task.train, verbose=False)  # The first epoch includes compiling.
    start = time.perf_counter()
    net.fit(task.train, epochs=task.epochs, verbose=False)
    return task.epochs * len(task.train) / (time.perf_counter() - start)


def main() -> None:
    task = image_task(__doc__, epochs=4, tiny_epochs=1, choose_backend=False)
    expected = one_step(convnet(task, "numpy", "float64"), task)

    unusable, errors = [], []
    print("backend   output error   gradient error   images/s   test accuracy")
    for backend in dict.fromkeys([*BUILT_IN, *nn.available_backends()]):
        try:
            net = convnet(task, backend)
        except nn.BackendError as error:
            unusable.append(f"{backend} is not usable: {error}")
            continue
        output_error, gradient_error = (
            np.linalg.norm(found - right) / np.linalg.norm(right)
            for found, right in zip(one_step(net, task), expected, strict=True)
        )
        errors += [output_error, gradient_error]
        speed, accuracy = images_per_second(net, task), net.evaluate(task.test)["accuracy"]
        print(
            f"{backend:7}{output_error:15.1e}{gradient_error:17.1e}{speed:11,.0f}{accuracy:16.3f}"
        )
    print("", *unusable, sep="\n")
    print(f"Largest relative error: {np.max(errors):.1e}")


if __name__ == "__main__":
    main()
