"""Device memory, which starts as NaN between guard bands, and pinned memory."""

import ctypes
import gc
import sys
import weakref

import numpy as np

from cupy import _streams
from cupy._streams import Misuse, get_current_stream

GUARD_BYTES = 256
POISON = 0xFF


class OutOfMemoryError(MemoryError):
    pass


class Pool:
    """Tests may lower `capacity`."""

    capacity = 4 << 30
    used = 0

    def free_bytes(self):
        return 0


pool = Pool()


def memory_info():
    return max(pool.capacity - pool.used, 0), pool.capacity


class Block:
    """The bytes of one allocation, and the work that last touched them."""

    def __init__(self, size):
        self.stream = get_current_stream()
        self.size, self.freed = size, False
        self.bytes = np.full(size + 2 * GUARD_BYTES, POISON, np.uint8)
        self.address = self.bytes.ctypes.data + GUARD_BYTES
        # The pool hands out memory that earlier work on this stream may still be using.
        self.written = self.stream._name, self.stream._clock[self.stream._name]
        self.read = {}

    def _unordered(self, stream, writing):
        earlier = [self.written, *(self.read.items() if writing else ())]
        return not all(map(stream.follows, earlier))

    def access(self, stream, work, writing):
        if self.freed:
            raise Misuse("memory is used after its array was freed")
        if stream.device_id != self.stream.device_id:
            raise Misuse(f"memory of GPU {self.stream.device_id} is used on another")
        if self._unordered(stream, writing):
            raise Misuse("two streams use the same memory, and neither waits for the other")
        if writing:
            self.written, self.read = work, {}
        else:
            self.read[work[0]] = work[1]

    def check_guard_bands(self, culprit):
        band = bytes([POISON]) * GUARD_BYTES
        if not self.bytes[:GUARD_BYTES].tobytes() == self.bytes[-GUARD_BYTES:].tobytes() == band:
            raise Misuse(f"{culprit} wrote outside its array")

    def free(self):
        """CuPy reuses freed memory at once, for the stream that allocated it."""
        pool.used -= self.size
        self.freed = True
        if self._unordered(self.stream, writing=True):
            _streams.late_faults.append("an array was freed while another stream was using it")


class Memory:
    """Owns a block. Arrays keep this alive, and graphs do not."""

    def __init__(self, size):
        if size > memory_info()[0]:
            gc.collect()
        if size > memory_info()[0]:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        pool.used += size
        self.block = Block(size)
        weakref.finalize(self, self.block.free).atexit = False


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.offset = mem, offset
        self.block = mem.block
        self.ptr = self.block.address + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.offset + offset)

    def _checked(self, size):
        if not 0 <= self.offset <= self.offset + size <= self.block.size:
            raise Misuse("a copy runs outside its array")
        return self.ptr

    def copy_from_device_async(self, source, size, stream=None):
        (stream or get_current_stream()).queue("device copy", [source.block], [self.block])
        ctypes.memmove(self._checked(size), source._checked(size), size)

    def copy_from_host_async(self, address, size, stream=None):
        pinned = _pinned.get(address)
        if pinned is None or size > len(pinned):
            raise Misuse("a copy from memory that is not pinned may wait for the stream")
        work = (stream or get_current_stream()).queue("upload", writes=[self.block])
        pinned.copies.append((work, size, bytes(pinned[:size])))
        ctypes.memmove(self._checked(size), address, size)


_pinned = weakref.WeakValueDictionary()


class PinnedMemoryPointer(bytearray):
    """Only one use is modelled: it is filled, copied from, and freed when the copy is done."""

    def __init__(self, size):
        super().__init__(bytes([POISON]) * size)
        self.ptr = np.frombuffer(self, np.uint8).ctypes.data
        self.copies = []
        _pinned[self.ptr] = self

    def __del__(self, is_finalizing=sys.is_finalizing):
        for work, size, copied in () if is_finalizing() else self.copies:
            faults = _streams.late_faults
            if not _streams.is_finished(work):
                faults.append("pinned memory was freed before the copy from it was done")
            elif self[:size] != copied:
                faults.append("pinned memory was changed after a copy from it was queued")


def alloc_pinned_memory(size):
    return PinnedMemoryPointer(size)
