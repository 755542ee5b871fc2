"""Estimate the frequency of a fading tone under noise, with one-dimensional convolutions."""

import numpy as np
from _common import BATCH_SIZE, command_line

import minidnn as nn

LENGTH = 256  # One second.
LOWEST_HZ, HIGHEST_HZ = 5, 40


def tones(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Signals of shape (LENGTH, 1), and their frequencies."""
    seconds = np.arange(LENGTH) / LENGTH
    hertz = rng.uniform(LOWEST_HZ, HIGHEST_HZ, (count, 1))
    phase, decay = rng.uniform(0, 2 * np.pi, (count, 1)), rng.uniform(0, 2, (count, 1))
    clean = np.exp(-decay * seconds) * np.sin(2 * np.pi * hertz * seconds + phase)
    return (clean + rng.normal(0, 0.3, clean.shape))[..., None], hertz


def main() -> None:
    options = command_line(__doc__).parse_args()
    batches, epochs = (10, 4) if options.tiny else (128, 15)
    rng = np.random.default_rng(0)
    x, y = tones(batches * BATCH_SIZE, rng)
    x_test, y_test = tones(len(x) // 8, rng)

    net = nn.Sequential(
        [
            *(nn.Conv1D(16, 9, padding="same"), nn.ReLU(), nn.MaxPool1D(2)),
            *(nn.Conv1D(32, 7, padding="same"), nn.ReLU(), nn.MaxPool1D(2)),
            *(nn.Conv1D(32, 7, padding="same", dilation=2), nn.ReLU()),
            *(nn.GlobalAvgPool1D(), nn.Dense(32), nn.ReLU(), nn.Dense(1)),
            # The weights learn values around ±1, and this turns them into hertz.
            nn.Rescale((HIGHEST_HZ - LOWEST_HZ) / 2, (HIGHEST_HZ + LOWEST_HZ) / 2),
        ],
        (LENGTH, 1),
        options.backend,
    )
    net.compile(nn.Adam(nn.OneCycle(5e-3, batches * epochs)), nn.MSE())
    net.fit(x, y, epochs=epochs)

    print(f"Mean error of always guessing the average: {np.abs(y_test - y.mean()).mean():.3f} Hz")
    print(f"Mean error on test signals: {net.evaluate(x_test, y_test)['mae']:.3f} Hz")


if __name__ == "__main__":
    main()
