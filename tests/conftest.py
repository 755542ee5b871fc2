import os

import pytest

pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long checks")
    parser.addoption(
        "--backends",
        help="comma-separated backends for tests that take one (default: numpy and avx)",
    )


def pytest_generate_tests(metafunc):
    """A test with a `backend` argument runs once on each backend."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "backend" in metafunc.fixturenames and not any("backend" in mark.args[0] for mark in marks):
        chosen = metafunc.config.getoption("backends")
        metafunc.parametrize("backend", chosen.split(",") if chosen else ["numpy", "avx"])


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_sessionfinish(session):
    """CI installs everything, so a skip there means that something went untested."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("MINIDNN_FORBID_SKIPS") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nMINIDNN_FORBID_SKIPS is set, and tests were skipped", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
