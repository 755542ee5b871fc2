"""Save a network, load it on another backend, and continue its training as if never stopped."""

import tempfile
from pathlib import Path

import numpy as np
from _common import image_task

import minidnn as nn


def main() -> None:
    task = image_task(__doc__, epochs=10, tiny_epochs=2)
    layers = [nn.Rescale(1 / 255), nn.Conv2D(16, 3), nn.ReLU(), nn.MaxPool2D(2)]
    layers += [nn.Flatten(), nn.Dropout(0.25), nn.Dense(task.classes)]
    net = nn.Sequential(layers, task.input_shape, task.backend)
    net.class_names = task.train.class_names
    net.compile(nn.Adam(2e-3), nn.SoftmaxCrossEntropy())
    net.fit(task.train, epochs=task.epochs)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.mdnn"
        net.save(path)
        print(f"Saved {path.stat().st_size:,} bytes")
        portable, resumed = nn.load(path, backend="numpy"), nn.load(path, backend=task.backend)

    # The file holds the scaling and the class names, so the loaded network takes raw images.
    images = task.test.x[:3]
    for guess, truth in zip(portable.classify(images), task.test.y[:3], strict=True):
        print(f"{task.test.class_names[truth]}: {guess.label} at {guess.probability:.0%}")
    difference = np.abs(portable.predict(images) - net.predict(images)).max()
    print(f"Largest difference between {net.backend} and {portable.backend}: {difference:.1e}")

    # It also holds the optimizer's state, and the random state of shuffling and dropout.
    net.fit(task.train)
    resumed.fit(task.train)
    same = all(map(np.array_equal, net.get_weights(), resumed.get_weights()))
    print(f"Same bits after one more epoch: {same}")
    print(f"Test accuracy: {resumed.evaluate(task.test)['accuracy']:.3f}")


if __name__ == "__main__":
    main()
