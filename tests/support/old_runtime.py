"""Runs each NAME.onnx of a folder on NAME.npy, in a Python that has no minidnn.

It writes the outputs to NAME.npz, or what went wrong to NAME.txt.
"""

import sys
from pathlib import Path

import numpy as np


def onnxruntime(path, x):
    import onnxruntime

    assert onnxruntime.__version__.startswith("1.16.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return session.run(None, {"input": x})


def opencv(path, x):
    import cv2

    assert cv2.__version__.startswith("4.6.")
    net = cv2.dnn.readNetFromONNX(path)
    net.setInput(x)
    return [net.forward()]


if __name__ == "__main__":
    run = {"onnxruntime": onnxruntime, "opencv": opencv}[sys.argv[1]]
    for model in sorted(Path(sys.argv[2]).glob("*.onnx")):
        try:
            np.savez(
                model.with_suffix(".npz"), *run(str(model), np.load(model.with_suffix(".npy")))
            )
        except Exception as error:
            model.with_suffix(".txt").write_text(repr(error), encoding="utf-8")
