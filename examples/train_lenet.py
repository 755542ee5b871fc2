"""Train today's usual form of LeNet: ReLU, max pooling and a softmax loss."""

from _common import image_task

import minidnn as nn


def main() -> None:
    task = image_task(__doc__, epochs=30)
    net = nn.Sequential(
        [
            nn.Rescale(1 / 255),
            *(nn.Conv2D(6, 5, padding="same"), nn.ReLU(), nn.MaxPool2D(2)),
            *(nn.Conv2D(16, 5), nn.ReLU(), nn.MaxPool2D(2)),
            nn.Flatten(),
            *(nn.Dense(120), nn.ReLU()),
            *(nn.Dense(84), nn.ReLU()),
            nn.Dense(task.classes),
        ],
        task.input_shape,
        task.backend,
    )
    net.summary()
    net.compile(nn.Adam(nn.OneCycle(5e-3, task.steps)), nn.SoftmaxCrossEntropy())
    history = net.fit(task.train, epochs=task.epochs, validation_data=task.test)
    print(f"Test accuracy: {history['val_accuracy'][-1]:.3f}")


if __name__ == "__main__":
    main()
