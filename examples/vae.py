"""A variational autoencoder (Kingma and Welling, 2013), written as its formulas.

The network has two outputs, each with a loss: the image's logits, and the code's divergence from a
standard normal distribution. Their sum is the negative evidence lower bound, in nats an image.
"""

import math

import numpy as np
from _common import BATCH_SIZE, image_task

import minidnn as nn

CODE, HIDDEN = 8, 256


def autoencoder(shape: tuple[int, ...], backend: str) -> nn.Network:
    image = nn.Input(shape)
    features = nn.ReLU()(nn.Dense(HIDDEN)(nn.Flatten()(image)))
    mean, log_variance = nn.Dense(CODE)(features), nn.Dense(CODE, initializer="zeros")(features)
    noise = nn.GaussianNoise(1.0)(0 * mean)  # Outside training it is 0.
    code = mean + nn.math.exp(log_variance / 2) * noise
    divergence = nn.math.sum(mean**2 + nn.math.exp(log_variance) - log_variance - 1) / 2

    hidden = nn.ReLU()(nn.Dense(HIDDEN, name="decoder")(code))
    logits = nn.Reshape(shape)(nn.Dense(math.prod(shape))(hidden))
    return nn.Graph(image, [logits, divergence], backend)


def main() -> None:
    task = image_task(__doc__, epochs=30, tiny_epochs=20)
    x, x_test = (data.x[:] / np.float32(255) for data in (task.train, task.test))
    net = autoencoder(task.input_shape, task.backend)
    by_image = x[0].size * nn.SigmoidCrossEntropy()  # The loss itself is a mean over pixels.
    net.compile(nn.Adam(2e-3), [by_image, lambda divergence, _: divergence])
    net.fit(x, [x, np.zeros(len(x))], epochs=task.epochs, batch_size=BATCH_SIZE)

    decoder = nn.Graph(net.get_layer("decoder").input, nn.Sigmoid()(net.output[0]), task.backend)
    dreamt = decoder.predict(np.random.default_rng(0).standard_normal((3, CODE))).mean(axis=-1)
    print("Three images from random codes:")
    for row in np.hstack(dreamt)[::2]:
        print("".join(" .:*#"[min(int(5 * value), 4)] for value in row))

    logits, divergence = net.predict(x_test)
    error = np.abs(1 / (1 + np.exp(-logits)) - x_test).mean()
    print(f"Pixel error of the average image: {np.abs(x.mean(axis=0) - x_test).mean():.3f}")
    print(f"Pixel error of reconstructions: {error:.3f}")
    print(f"Nats in a code: {divergence.mean():.1f}")


if __name__ == "__main__":
    main()
