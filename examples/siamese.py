"""Learn whether two images are of one class, with one tower that both go through."""

import numpy as np
from _common import image_task

import minidnn as nn


def pairs(data, count, rng):
    """Two arrays of images, and 1 where they are of one class, as about half are."""
    x, y = np.asarray(data.x), np.asarray(data.y)
    first, second = rng.integers(len(y), size=(2, count))
    for at in range(0, count, 2):
        second[at] = rng.choice(np.flatnonzero(y == y[first[at]]))
    return [x[first], x[second]], (y[first] == y[second]).astype(np.float32)


def contrastive(distance, same):
    """Pulls a pair of one class together, and pushes any other at least 1 apart."""
    return same * distance**2 + (1 - same) * nn.math.maximum(1 - distance, 0) ** 2


task, rng = image_task(__doc__, epochs=10), np.random.default_rng(0)
tower = nn.Sequential(
    [
        nn.Rescale(1 / 255),
        *(nn.Conv2D(16, 3), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Conv2D(32, 3), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Flatten(), nn.Dense(16)),
    ],
    task.input_shape,
    task.backend,
)
left, right = nn.Input(task.input_shape), nn.Input(task.input_shape)
gap = tower.shared()(left) - tower.shared()(right)
siamese = nn.Graph([left, right], nn.math.sqrt(nn.math.sum(gap**2) + 1e-6), task.backend)
siamese.compile(nn.Adam(2e-3), contrastive)
siamese.fit(*pairs(task.train, 4 * min(len(task.train), 10_000), rng), epochs=task.epochs)

x, same = pairs(task.test, 2_000, rng)
print(f"Pairs judged rightly: {np.mean((siamese.predict(x)[:, 0] < 0.5) == same):.3f}")

# The tower itself has been trained, so it can place new images among the known ones.
known, new = tower.predict(task.train.x), tower.predict(task.test.x)
nearest = np.array([np.square(known - place).sum(axis=1).argmin() for place in new])
print(f"Test accuracy: {np.mean(np.asarray(task.train.y)[nearest] == task.test.y):.3f}")
