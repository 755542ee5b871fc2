"""The stand-in must catch the mistakes that it is there to catch."""

import contextlib
import re

import cupy
import numpy as np
import pytest
from support.cuda import Foreign, stripes, tiny_cnn

from minidnn.backends.conformance import CASES, check
from minidnn.backends.cupy import create, device, library

pytestmark = pytest.mark.rung(5)
SOURCE = """
__global__ void add(int count, float step, float *x) {
    if (int(threadIdx.x) < count) x[threadIdx.x] += step;
}
__global__ void shift(int by, float *x) {
    __shared__ float staged[64];
    staged[threadIdx.x] = threadIdx.x;
    x[threadIdx.x] = staged[min(max(threadIdx.x + by, 0), 63)];
}
__global__ void lonely_barrier(float *) { if (threadIdx.x < 40) __syncthreads(); }
__global__ void lonely_shuffle(float *x) { if (threadIdx.x < 9) __shfl_xor_sync(~0u, *x, 1); }
"""
ONE = np.float32(1)


def launch(name, *arguments, grid=1, block=64):
    module = cupy.RawModule(code=SOURCE, name_expressions=re.findall(r"void (\w+)", SOURCE))
    module.get_function(name)((grid,), (block,), arguments)


def floats(count=64):
    return cupy.zeros(count, np.float32)


def test_a_sound_launch_passes_even_with_an_empty_grid():
    x = floats(5)
    launch("add", np.int32(4), ONE, x, grid=0)
    assert x.get().tolist() == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: (4, ONE, floats()), "argument 0 of add is int64"),
        (lambda: (np.int32(4), 1.0, floats()), "argument 1 of add is float64"),
        (lambda: (np.int32(4), ONE, cupy.zeros(4, np.int32)), "argument 2 of add is int32"),
        (lambda: (np.int32(4), ONE, np.zeros(4, np.float32)), "takes a device array"),
        (lambda: (np.int32(4), ONE, floats()[::2]), "not contiguous"),
        (lambda: (np.int32(4), floats()), "takes 3 arguments"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(cupy.Misuse, match=message):
        launch("add", *arguments())


def test_denormals_are_flushed_in_kernels_only():
    x, tiny = floats(1), np.float32(1e-40)
    launch("add", np.int32(1), tiny, x)
    assert x.get() == 0 < tiny + tiny


def test_overrun():
    with pytest.raises(cupy.Misuse, match="wrote outside"):
        launch("shift", np.int32(0), floats(63))


@pytest.mark.parametrize("kernel", ["lonely_barrier", "lonely_shuffle"])
def test_divergence(kernel):
    with pytest.raises(cupy.Misuse, match="with only some"):
        launch(kernel, floats())


def test_limits_of_a_launch():
    with pytest.raises(cupy.cuda.driver.CUDADriverError):
        launch("add", np.int32(0), ONE, floats(), block=1025)


def captured(stream, *arguments):
    with stream:
        stream.begin_capture()
        launch(*arguments)
        return stream.end_capture()


@pytest.mark.parametrize(
    ("by", "hidden_in"), [(-1, [True, False, False]), (1, [False, True, False])]
)
def test_each_order_of_threads_hides_a_missing_barrier_that_another_shows(by, hidden_in):
    x = floats()
    graph = captured(cupy.cuda.Stream(), "shift", np.int32(by), x)
    assert not x.get().any()
    for hidden in hidden_in:
        graph.launch()
        assert np.isfinite(x.get()).all() == hidden


def test_a_graph_keeps_no_array_alive():
    graph = captured(cupy.cuda.Stream(), "add", np.int32(1), ONE, floats())
    with pytest.raises(cupy.Misuse, match="after its array was freed"):
        graph.launch()


def test_capture_refuses_the_default_stream_copies_and_waits():
    with pytest.raises(RuntimeError, match="default"):
        cupy.cuda.Stream.null.begin_capture()
    x = floats(1)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        for action in (x.get, stream.synchronize, lambda: x.set(np.ones(1, np.float32))):
            with pytest.raises(cupy.Misuse, match="during capture"):
                action()
        stream.end_capture()


def test_transfers_are_explicit_and_exact():
    x = floats(2)
    for action in (lambda: np.asarray(x), lambda: x.set(np.ones(2))):
        with pytest.raises(TypeError):
            action()
    with pytest.raises(ValueError, match="Shape"):
        x.set(np.ones((1, 2), np.float32))
    with pytest.raises(cupy.Misuse, match="not pinned"):
        x.data.copy_from_host_async(np.ones(1).ctypes.data, 8)


@pytest.fixture
def late_faults_cleared():
    yield
    cupy._streams.late_faults.clear()


@pytest.mark.usefixtures("late_faults_cleared")
class TestInTheBackend:
    def test_not_waiting_for_the_callers_stream(self, monkeypatch):
        monkeypatch.setattr(device.Device, "in_callers_order", lambda *_: contextlib.nullcontext())
        with pytest.raises(cupy.Misuse, match="neither waits"):
            tiny_cnn("cupy").predict(cupy.asarray(stripes(2)[0]))

    def test_freeing_pinned_memory_early(self, monkeypatch):
        monkeypatch.setattr(device.Device, "_lend", lambda *_: None)
        with pytest.raises(cupy.Misuse, match="pinned memory was freed"):
            tiny_cnn("cupy")

    def test_letting_go_of_a_foreign_array_early(self, monkeypatch):
        ordered = device.Device.in_callers_order
        monkeypatch.setattr(device.Device, "in_callers_order", lambda self, _: ordered(self, None))
        with cupy.cuda.Stream(non_blocking=True) as stream:
            foreign = Foreign(cupy.asarray(stripes(2)[0]), stream)
        result = tiny_cnn("cupy").predict(foreign)
        del foreign
        with pytest.raises(cupy.Misuse, match="freed while another stream"):
            result.get()


def barriers(file):
    return range(library.source(file).count("__syncthreads();"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "name", "barrier"),
    [
        ("updates.cu", "guard-clips", 0),
        # The first is block_sum's, which convolution does not call.
        *(("conv.cu", "conv2d-valid", barrier) for barrier in barriers("conv.cu")[1:]),
    ],
)
def test_each_barrier_of_the_real_kernels_is_missed(monkeypatch, file, name, barrier):
    pieces = library.source(file).split("__syncthreads();")
    pieces[barrier : barrier + 2] = [pieces[barrier] + pieces[barrier + 1]]
    backend = create()
    monkeypatch.setattr(library, "source", lambda _: "__syncthreads();".join(pieces))
    (case,) = (case for case in CASES if case.name == name)
    with pytest.raises(AssertionError, match=f"^{name}: .* (is wrong|changed)"):
        check(backend, case)
