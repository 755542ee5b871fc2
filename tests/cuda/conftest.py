"""The folders here need a CuPy that runs kernels, so they wait for `--backends cupy`; see run.sh.

device/ runs on the stand-in or a GPU, harness/ on the stand-in, and sanitized/ under sanitizers.
"""

import importlib


def pytest_configure(config):
    config.addinivalue_line("markers", "rung(*numbers): its rungs of the ladder in docs/cuda.md")


def pytest_ignore_collect(collection_path, config):
    folder = collection_path.name
    if folder not in ("device", "harness", "sanitized"):
        return None
    if "cupy" not in (config.getoption("backends") or ""):
        return True
    if folder == "device":
        return None
    if importlib.import_module("cupy").__version__ != "stand-in":
        return True
    sanitizing = importlib.import_module("cupy._sanitizers").SANITIZING
    return None if sanitizing == (folder == "sanitized") else True
