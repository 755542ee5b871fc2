"""Bugs that leave the results right, so that only a sanitizer sees them. It ends the process."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.rung(3, 5)
SCRIPT = '''
import sys, cupy, numpy as np
source = """template <class T> __global__ void peek(int in_global, int in_shared, int big, T *x) {
    __shared__ T staged[8];
    T *volatile row = staged;
    x[0] = x[in_global] + row[in_shared] + big * 2;
}"""
kernel = cupy.RawModule(code=source, name_expressions=["peek<float>"]).get_function("peek<float>")
view = cupy.zeros(64, np.float32)[16:21]
kernel((1,), (1,), (*np.array(sys.argv[1:], np.int32), view))
'''


@pytest.mark.parametrize(
    ("arguments", "report"),
    [
        ("4 7 0", ""),
        ("5 7 0", "use-after-poison"),
        ("-1 7 0", "use-after-poison"),
        ("4 8 0", "global-buffer-overflow"),
        ("4 7 2000000000", "signed integer overflow"),
    ],
)
def test_the_sanitizers_see(arguments, report):
    command = [sys.executable, "-c", SCRIPT, *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode != 0) == bool(report) and report in done.stderr
