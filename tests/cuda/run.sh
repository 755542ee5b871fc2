#!/bin/sh
# The ladder of docs/cuda.md.
#   run.sh ci    rungs 1 to 5, with no GPU; `nvrtc`, `host` and `sanitized` are its three parts
#   run.sh gpu   the same tests on a real GPU, and then the benchmark
# Set PYTHON to choose the interpreter.
set -eu
cd "$(dirname "$0")/../.."
python=${PYTHON:-python}
suite="tests/backends/test_conformance.py tests/layers/test_contract.py tests/pooling
       tests/layers/test_recurrent.py tests/compiler/test_autodiff.py tests/cuda/device"

on_cupy() {
    # Other tests in these folders take no backend, and have run already.
    # shellcheck disable=SC2086
    "$python" -m pytest -q -p no:cacheprovider --backends cupy -k "cupy or cuda" "$@" $suite
}

case ${1:-} in
nvrtc)
    "$python" -c "import cupy"
    "$python" -m pytest -q -p no:cacheprovider --slow tests/cuda/test_nvrtc.py
    ;;
host)
    export PYTHONPATH="$PWD/tests/cuda_host${PYTHONPATH:+:$PYTHONPATH}"
    on_cupy --slow tests/cuda/harness
    ;;
sanitized)
    export PYTHONPATH="$PWD/tests/cuda_host${PYTHONPATH:+:$PYTHONPATH}"
    # ASan must find the C++ runtime at the start, or the first exception ends the process.
    LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
    export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0
    "$python" -c "from cupy._sanitizers import SANITIZING; assert SANITIZING"
    # Capturing file descriptors would swallow a sanitizer's last words.
    on_cupy --capture=sys tests/cuda/sanitized
    ;;
ci)
    export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
    report=$(mktemp)
    trap 'rm -f "$report"' EXIT
    failed=0
    sh tests/cuda/run.sh sanitized >"$report" 2>&1 &
    sh tests/cuda/run.sh nvrtc || failed=1
    sh tests/cuda/run.sh host || failed=1
    wait $! || failed=1
    cat "$report"
    exit $failed
    ;;
gpu)
    "$python" -c "
from minidnn.backends.registry import get_backend
hardware = get_backend('cupy').describe()
assert 'stand-in' not in hardware, 'take tests/cuda_host off PYTHONPATH'
print(hardware)"
    on_cupy --slow tests/cuda/gpu
    "$python" -m benchmarks --gpu
    ;;
*)
    echo "usage: tests/cuda/run.sh ci | gpu | nvrtc | host | sanitized" >&2
    exit 2
    ;;
esac
