"""The folders here need a CuPy that runs kernels, so they wait for `--backends cupy`; see run.sh.

device/ runs on any such CuPy. gpu/ needs a real one, harness/ the stand-in, and sanitized/ the
stand-in under sanitizers.
"""

import importlib

FOLDERS = ("device", "gpu", "harness", "sanitized")


def pytest_configure(config):
    config.addinivalue_line("markers", "rung(*numbers): its rungs of the ladder in docs/cuda.md")


def runnable_folders(config):
    if "cupy" not in (config.getoption("backends") or ""):
        return ()
    if importlib.import_module("cupy").__version__ != "stand-in":
        return "device", "gpu"
    sanitizing = importlib.import_module("cupy._sanitizers").SANITIZING
    return "device", "sanitized" if sanitizing else "harness"


def pytest_ignore_collect(collection_path, config):
    name = collection_path.name
    return True if name in FOLDERS and name not in runnable_folders(config) else None
