"""prepare.py FOLDER: trains a small network, and writes the model.c and samples.h for run.sh."""

import sys
from pathlib import Path

import minidnn as nn

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
data = nn.data.load("fashion-mnist-sample")
layers = [nn.Rescale(1 / 255), nn.Conv2D(8, 3), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten()]
net = nn.Sequential([*layers, nn.Dense(10)], input_shape=(28, 28, 1))
net.compile("adam", nn.SoftmaxCrossEntropy())
net.fit(data, epochs=3, verbose=False)

small = nn.quantize(net, data)
nn.to_c(small, folder / "model.c")
samples = small.quantize_input(data.x[:4])
rows = (", ".join(map(str, sample.ravel())) for sample in samples)
(folder / "samples.h").write_text("".join(f"{{{row}}},\n" for row in rows))
for output in small.predict_int8(samples):  # The firmware prints the same lines.
    print("output", *output)
