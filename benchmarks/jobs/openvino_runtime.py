"""OpenVINO's runtime, on the model that ONNX Runtime gets."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from benchmarks.jobs import Job
from benchmarks.jobs.onnx_runtime import exported, images_for


def _core() -> Any:
    # The package would import its converter, which sends telemetry as it loads.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    return openvino.Core()


def default_precision() -> str:
    return str(_core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name())


def predict(name: str, images: int, precision: str, threads: int) -> Job:
    core = _core()
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
    settings["PERFORMANCE_HINT"] = "LATENCY"
    model = core.compile_model(core.read_model(exported(name, images)), "CPU", settings)
    request, x = model.create_infer_request(), images_for(name, images)

    def run() -> Any:
        return request.infer(x, share_inputs=True, share_outputs=True)

    return Job(run, np.moveaxis(run()[0].copy(), 1, -1))
