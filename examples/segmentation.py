"""Label every pixel with a small SegNet (Badrinarayanan et al., 2015).

The decoder enlarges by max unpooling: each value goes back to where its pool found the maximum.
The images are drawn here: a disc, a square and a diamond of random brightness, under noise.
"""

import numpy as np
from _common import command_line

import minidnn as nn

SIDE, BATCH_SIZE = 32, 16
# Each shape is a ball in some norm. Class 0 is the background.
NORMS = {"disc": 2, "square": np.inf, "diamond": 1}
CLASSES = ["background", *NORMS]


def draw_shapes(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Images, and the class of each pixel."""
    images, labels = np.zeros((count, SIDE, SIDE)), np.zeros((count, SIDE, SIDE), int)
    pixels = np.stack(np.mgrid[:SIDE, :SIDE], axis=-1)
    for image, mask in zip(images, labels, strict=True):
        for label in rng.permutation(len(NORMS)) + 1:
            centre, radius = rng.uniform(4, SIDE - 4, 2), rng.uniform(4, 7)
            inside = np.linalg.norm(pixels - centre, NORMS[CLASSES[label]], axis=-1) <= radius
            image[inside], mask[inside] = rng.uniform(0.4, 1), label
    return (images + rng.normal(0, 0.05, images.shape))[..., None], labels


def block(filters: int) -> list[nn.Layer]:
    return [nn.Conv2D(filters, 3, padding="same", use_bias=False), nn.BatchNorm(), nn.ReLU()]


def segnet(backend: str) -> nn.Network:
    outer, inner = nn.MaxPool2D(2), nn.MaxPool2D(2)
    encoder = [*block(16), outer, *block(32), inner, *block(32)]
    decoder = [*block(32), nn.MaxUnpool2D(inner), *block(16), nn.MaxUnpool2D(outer), *block(16)]
    classifier = nn.Conv2D(len(CLASSES), 3, padding="same")
    return nn.Sequential([*encoder, *decoder, classifier], (SIDE, SIDE, 1), backend)


def main() -> None:
    options = command_line(__doc__).parse_args()
    batches, epochs = (16, 6) if options.tiny else (192, 8)
    rng = np.random.default_rng(0)
    x, y = draw_shapes(batches * BATCH_SIZE, rng)
    x_test, y_test = draw_shapes(len(x) // 8, rng)

    net = segnet(options.backend)
    net.compile(nn.AdamW(nn.OneCycle(2e-2, batches * epochs)), nn.SoftmaxCrossEntropy())
    net.fit(x, y, epochs=epochs, batch_size=BATCH_SIZE)

    found = net.predict(x_test).argmax(axis=-1)
    symbols = np.array(list(".o#x"))
    print("The first test image, as drawn and as found:")
    for truth, guess in zip(y_test[0], found[0], strict=True):
        print("".join(symbols[truth]), "  ", "".join(symbols[guess]))
    overlaps = []
    for label, name in enumerate(CLASSES):
        drawn, predicted = y_test == label, found == label
        overlaps.append((drawn & predicted).sum() / (drawn | predicted).sum())
        print(f"{name}: {overlaps[-1]:.3f}")
    print(f"Mean intersection over union: {np.mean(overlaps):.3f}")


if __name__ == "__main__":
    main()
