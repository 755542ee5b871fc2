"""Rung 1 needs only NVRTC. The other tests here run when `--backends` names cupy; see run.sh."""


def pytest_configure(config):
    config.addinivalue_line("markers", "rung(number): its rung of the ladder in docs/cuda.md")


def pytest_ignore_collect(collection_path, config):
    on_cupy = "cupy" in (config.getoption("backends") or "")
    return True if collection_path.name in ("device", "harness") and not on_cupy else None
