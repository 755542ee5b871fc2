"""Every kernel under the real compiler, with the options that CuPy gives it."""

import re
import struct
from pathlib import Path

import pytest

from minidnn.backends.cupy import device, library

pytestmark = [pytest.mark.ci, pytest.mark.rung(1)]

NO_SPILLS = ("--warn-on-spills", "--warn-on-local-memory-usage", "--warning-as-error")
# These convert any type, or add in float64 on purpose.
MAY_USE_FLOAT64 = ("take<", "guard_squares", "guard_decide", "tally")


def compiled(source, kernels, architecture, *options):
    """The PTX of each kernel. The machine code is built too, which is where spills show."""
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    options = (
        *library.OPTIONS,
        *("--device-as-default-execution-space", f"-arch={architecture}"),
        *(f"--ptxas-options={option}" for option in NO_SPILLS),
        *options,
    )
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        for kernel in kernels:
            nvrtc.addNameExpression(program, kernel)
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            raise AssertionError(nvrtc.getProgramLog(program)) from None
        assert "warning" not in nvrtc.getProgramLog(program)
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        entries = re.split(r"\.entry (\w+)", nvrtc.getPTX(program).decode())
        bodies = (text.partition("\n.func")[0] for text in entries[2::2])
        by_symbol = dict(zip(entries[1::2], bodies, strict=True))
        assert all("ret;" in body for body in by_symbol.values())
        return {kernel: by_symbol[nvrtc.getLoweredName(program, kernel)] for kernel in kernels}
    finally:
        nvrtc.destroyProgram(program)


def strays(ptx_by_kernel):
    """Kernels with float64 by accident, which is slow, or with atomics, which do not repeat."""
    return [
        kernel
        for kernel, ptx in ptx_by_kernel.items()
        if re.search(r"\b(atom|red)\.", ptx)
        or (".f64" in ptx and "double" not in kernel and not kernel.startswith(MAY_USE_FLOAT64))
    ]


@pytest.mark.parametrize("file", library.KERNELS)
@pytest.mark.parametrize(
    "architecture",
    ["sm_80", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_75", "sm_90"))],
)
def test_kernels_compile_without_spills(file, architecture):
    options = () if file in library.KEEP_DENORMALS else ("-ftz=true",)
    ptx = compiled(library.source(file), library.KERNELS[file], architecture, *options)
    assert strays(ptx) == []
    if not options:
        assert "setp.gt.f32" in ptx["pool<float, MAX>"]  # With flushing, it is setp.gt.ftz.f32.


def test_cupy_itself_compiles_pooling_to_a_whole_file(monkeypatch):
    """Real CuPy does everything here but ask the driver for the architecture and load the code."""
    pytest.importorskip("cupy_backends")
    import cupy

    target = "-arch=sm_80", "cubin"
    monkeypatch.setattr(cupy.cuda.compiler, "_get_arch_for_options_for_nvrtc", lambda _: target)

    class Unloaded(cupy.RawModule):
        def get_function(self, symbol):
            elf = Path(self.file_path).read_bytes()
            programs, sections = struct.unpack_from("<QQ", elf, 32)
            sizes = struct.unpack_from("<4H", elf, 54)
            end = max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
            return len(elf) >= end and f"\0{symbol}\0".encode() in elf

    monkeypatch.setattr(cupy, "RawModule", Unloaded)
    assert device._compile(cupy, "pooling.cu") == dict.fromkeys(library.KERNELS["pooling.cu"], True)


def test_every_kernel_is_listed():
    for path in library.FOLDER.glob("*.cu"):
        defined = re.findall(r"__global__ void(?: __launch_bounds__\S+)?\s+(\w+)", path.read_text())
        assert set(defined) == {name.partition("<")[0] for name in library.KERNELS[path.name]}


def test_a_spill_is_caught():
    source = """__global__ void spills(volatile float *x) {
        float held[64];
        _Pragma("unroll") for (int i = 0; i < 64; i++) held[i] = x[i];
        _Pragma("unroll") for (int i = 0; i < 64; i++) x[i] = held[63 - i];
    }"""
    compiled(source, ["spills"], "sm_80")
    with pytest.raises(AssertionError, match=r"spill|[Ll]ocal memory"):
        compiled(source, ["spills"], "sm_80", "--maxrregcount=32")


@pytest.mark.parametrize("statement", ["*x *= 0.1;", "atomicAdd(x, 1.0f);"])
def test_stray_float64_and_atomics_are_caught(statement):
    source = f"__global__ void stray(float *x) {{ {statement} }}"
    assert strays(compiled(source, ["stray"], "sm_80")) == ["stray"]
