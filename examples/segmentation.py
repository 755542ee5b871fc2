"""Label every pixel with a small U-Net (Ronneberger et al., 2015), trained with a Dice loss.

The decoder enlarges bilinearly, and joins the encoder's features of the same size.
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


def block(x, filters: int):
    for _ in range(2):
        x = nn.Conv2D(filters, 3, padding="same", use_bias=False)(x)
        x = nn.ReLU()(nn.GroupNorm(4)(x))
    return x


def unet(backend: str) -> nn.Network:
    image = nn.Input((SIDE, SIDE, 1))
    x, skips = image, []
    for filters in (8, 16):
        skips.append(block(x, filters))
        x = nn.MaxPool2D(2)(skips[-1])
    x = block(x, 32)
    for skip in reversed(skips):
        x = block(nn.Concat()([skip, nn.Resize(skip.shape[:2])(x)]), skip.shape[-1])
    return nn.Graph(image, nn.Conv2D(len(CLASSES), 1)(x), backend)


def main() -> None:
    options = command_line(__doc__).parse_args()
    batches, epochs = (32, 6) if options.tiny else (192, 8)
    rng = np.random.default_rng(0)
    x, y = draw_shapes(batches * BATCH_SIZE, rng)
    x_test, y_test = draw_shapes(len(x) // 8, rng)

    net = unet(options.backend)
    # Dice counts a small class as much as the background, and cross-entropy steadies the start.
    loss = nn.Dice() + 0.5 * nn.SoftmaxCrossEntropy()
    net.compile(nn.AdamW(nn.OneCycle(2e-2, batches * epochs)), loss, metrics=["iou"])
    net.fit(x, y, epochs=epochs, batch_size=BATCH_SIZE)

    symbols = np.array(list(".o#x"))
    print("The first test image, as drawn and as found:")
    for truth, guess in zip(y_test[0], net.predict(x_test[:1])[0].argmax(axis=-1), strict=True):
        print("".join(symbols[truth]), "  ", "".join(symbols[guess]))
    print(f"Mean intersection over union: {net.evaluate(x_test, y_test)['iou']:.3f}")


if __name__ == "__main__":
    main()
