"""ResNet-8: the CIFAR network of "Deep Residual Learning" (He et al., 2015) at its shallowest.

It has one block at each of three widths, and a projection where a shortcut changes shape.
"""

from typing import Any

from _common import image_task

import minidnn as nn


def conv_norm(x: Any, filters: int, stride: int = 1) -> Any:
    return nn.BatchNorm()(nn.Conv2D(filters, 3, stride, padding=1, use_bias=False)(x))


def residual_block(x: Any, filters: int, stride: int) -> Any:
    y = nn.ReLU()(conv_norm(x, filters, stride))
    y = conv_norm(y, filters)
    shortcut = x if stride == 1 else nn.Conv2D(filters, 1, stride)(x)
    return nn.ReLU()(nn.Add()([shortcut, y]))


def resnet8(input_shape: tuple[int, ...], classes: int, backend: str) -> nn.Network:
    image = nn.Input(input_shape)
    x = nn.Rescale(1 / 255)(nn.RandomFlip()(image))
    x = nn.ReLU()(conv_norm(x, 16))
    for filters, stride in [(16, 1), (32, 2), (64, 2)]:
        x = residual_block(x, filters, stride)
    return nn.Graph(image, nn.Dense(classes)(nn.GlobalAvgPool2D()(x)), backend)


def main() -> None:
    task = image_task(__doc__, epochs=10, tiny_epochs=4)
    net = resnet8(task.input_shape, task.classes, task.backend)
    net.summary()
    net.compile(nn.AdamW(nn.OneCycle(1e-2, task.steps)), nn.SoftmaxCrossEntropy(0.1))
    net.fit(task.train, epochs=task.epochs)
    print(f"Test accuracy: {net.evaluate(task.test)['accuracy']:.3f}")


if __name__ == "__main__":
    main()
