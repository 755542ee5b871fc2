"""RawModule and RawKernel. Every launch is checked against the kernel's real signature."""

import ctypes
import functools
import itertools
import json
import math
from pathlib import Path

import numpy as np

from cupy import _build
from cupy._arrays import ndarray
from cupy._memory import MemoryPointer
from cupy._sanitizers import only_reachable
from cupy._streams import CUDADriverError, Misuse, get_current_stream

MOST_GRID = (2**31 - 1, 65535, 65535)
MOST_BLOCK = (1024, 1024, 64)
MOST_THREADS = 1024
MOST_ARGUMENT_BYTES = 4096
ORDERS = ("forward", "reverse", "random")
FAULTS = (None, "reached a barrier with only some of a block", "shuffled with only some of a warp")
# What CuPy makes of Python's own numbers.
PYTHON_TYPES = {bool: np.bool_, int: np.int64, float: np.float64}


class _Parameter(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_char),
        ("pointer", ctypes.c_bool),
        ("constant", ctypes.c_bool),
        ("size", ctypes.c_int),
    )

    def check(self, dtype):
        expected = f"{self.kind.decode()}{self.size}"
        if self.kind != b"v" and f"{dtype.kind}{dtype.itemsize}" != expected:
            raise Misuse(f"is {dtype}, and the kernel takes {expected}")


class _Entry(ctypes.Structure):
    _fields_ = (
        ("body", ctypes.c_void_p),
        ("parameters", ctypes.POINTER(_Parameter)),
        ("count", ctypes.c_int),
    )


class _Library:
    def __init__(self, code, names):
        path = _build.build(code, names)
        self.loaded = ctypes.CDLL(str(path))
        entries = (_Entry * len(names)).in_dll(self.loaded, "kernels")
        self.entries = dict(zip(names, entries, strict=True))
        origin = ctypes.addressof(entries)
        shared = [(origin + offset, size) for offset, size in _build.shared_arrays(path)]
        self.shared = np.array([*shared, (0, 0)], np.uintp)


_library = functools.cache(_Library)


def compile_using_nvrtc(source, options=(), *, name_expressions):
    """The "binary" is the source, and a symbol is its name expression with a prefix.

    As in CuPy, it lacks the final zero byte that a file of it needs.
    """
    symbols = {name: f"_Z{name}" for name in name_expressions}
    return json.dumps([source, symbols]).encode(), symbols


class RawModule:
    def __init__(self, *, code=None, path=None, options=(), name_expressions=()):
        if not isinstance(options, tuple) or not isinstance(code or path, str):
            raise TypeError("options must be a tuple, and the code or path a string")
        self._code, self._path = code, path
        self._symbols = {name: name for name in name_expressions}

    def get_function(self, symbol):
        code, symbols = self._code, self._symbols
        if self._path:
            binary = Path(self._path).read_bytes()
            if not binary.endswith(b"\0"):
                raise CUDADriverError(200)
            code, symbols = json.loads(binary[:-1])
        names = [name for name in symbols if symbols[name] == symbol]
        if not names:
            raise CUDADriverError(500)
        flush_denormals = not self._path and "double" not in symbol
        return RawKernel(_library(code, tuple(symbols)), names[0], flush_denormals)


class RawKernel:
    """Each launch takes the threads in another order."""

    def __init__(self, library, name, flush_denormals):
        self.library, self.name, self.flush_denormals = library, name, flush_denormals
        self._turns = itertools.count()

    def __call__(self, grid, block, args):
        get_current_stream().launch(_Launch(self, grid, block, args), next(self._turns))


def _dimensions(sizes, limits):
    if not isinstance(sizes, tuple):
        raise TypeError("the grid and the block must be tuples")
    sizes = [max(size, 1) for size in (*sizes, 1, 1)[:3]]
    if any(size > limit for size, limit in zip(sizes, limits, strict=True)):
        raise CUDADriverError(1)
    return sizes


class _Launch:
    """A kernel with the bytes of its arguments. It keeps no array alive."""

    def __init__(self, kernel, grid, block, args):
        self.kernel, self.entry = kernel, kernel.library.entries[kernel.name]
        grid, block = _dimensions(grid, MOST_GRID), _dimensions(block, MOST_BLOCK)
        if math.prod(block) > MOST_THREADS:
            raise CUDADriverError(1)
        self.sizes = (ctypes.c_uint * 6)(*grid, *block)
        if len(args) != self.entry.count:
            raise Misuse(f"{kernel.name} takes {self.entry.count} arguments, got {len(args)}")
        self.reads, self.writes, self.spans, self.values = set(), set(), [], []
        for index, argument in enumerate(args):
            parameter = self.entry.parameters[index]
            try:
                pack = self._pointer if parameter.pointer else self._value
                self.values.append(pack(parameter, argument))
            except Misuse as error:
                raise Misuse(f"argument {index} of {kernel.name} {error}") from None
        if sum(value.nbytes for value in self.values) > MOST_ARGUMENT_BYTES:
            raise CUDADriverError(1)
        self.pointers = np.array([value.ctypes.data for value in self.values], np.uintp)

    def _pointer(self, parameter, argument):
        if argument is None:
            return np.zeros(1, np.uintp)
        if isinstance(argument, ndarray):
            parameter.check(argument.dtype)
            if not argument.flags.c_contiguous:
                raise Misuse("is not contiguous, and the kernel would ignore its strides")
            pointer, span = argument.data, (argument.data.ptr, argument.nbytes)
        elif isinstance(argument, MemoryPointer) and parameter.kind == b"v":
            pointer, span = argument, (argument.block.address, argument.block.size)
        else:
            raise Misuse(f"is {type(argument).__name__}, and the kernel takes a device array")
        (self.reads if parameter.constant else self.writes).add(pointer.block)
        self.spans.append(span)
        return np.array([pointer.ptr], np.uintp)

    @staticmethod
    def _value(parameter, argument):
        if type(argument) in PYTHON_TYPES:
            argument = PYTHON_TYPES[type(argument)](argument)
        if not isinstance(argument, np.generic | np.ndarray) or argument.size != 1:
            raise Misuse(f"is {type(argument).__name__}, and the kernel takes one value")
        parameter.check(argument.dtype)
        return np.array(argument)

    def run(self, turn):
        library, blocks = self.kernel.library, self.reads | self.writes
        arguments = self.sizes, self.pointers.ctypes, library.shared.ctypes, turn % len(ORDERS)
        flush_denormals = self.kernel.flush_denormals
        with only_reachable(blocks, self.spans):
            fault = library.loaded.launch(ctypes.byref(self.entry), *arguments, flush_denormals)
        if fault:
            raise Misuse(f"{self.kernel.name} {FAULTS[fault]}")
        for block in blocks:
            block.check_guard_bands(self.kernel.name)
