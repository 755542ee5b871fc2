"""Devices, streams, events and graphs.

Work is done as soon as it is queued. Each stream also has a vector clock, which says what a real
GPU would be sure to have finished by then, so a missing wait is an error however the timing falls.
"""

import collections
import itertools
import threading
import time
import weakref

DEVICE_COUNT = 2
# Unless the host waits, it sees work finish only when this much more has been queued behind it.
LAG = 16

lock = threading.RLock()
# How often each thing has happened, for tests: "kernel", "replay", "upload", "wait" and others.
counts = collections.Counter()
# Faults found while an object was being freed, where raising would go unheard.
late_faults = []
_finished = {}  # The host's clock: the last work of each stream that it knows to be done.
_streams = weakref.WeakValueDictionary()


class Misuse(AssertionError):
    """Something that real CuPy would let pass, and a real GPU would get wrong."""


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA runtime error {status}")
        self.status = status


class CUDADriverError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA driver error {status}")
        self.status = status


def _merge(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


def is_finished(work):
    stream, tick = work
    return _finished.get(stream, 0) >= tick


def _host_waits(clock):
    with lock:
        counts["wait"] += 1
        _merge(_finished, clock)
        raise_late_faults()


def raise_late_faults():
    if late_faults:
        fault = late_faults[0]
        late_faults.clear()
        raise Misuse(fault)


class _Thread(threading.local):
    def __init__(self):
        self.devices = [0]
        self.streams = list(_default_streams)
        self.entered = [[stream] for stream in _default_streams]


def current_device():
    return _thread.devices[-1]


def get_current_stream():
    return _thread.streams[current_device()]


def stream_at(ptr):
    return _streams[current_device(), ptr]


class Device:
    def __init__(self, device=None):
        self.id = current_device() if device is None else int(device)

    def __enter__(self):
        if not 0 <= self.id < DEVICE_COUNT:
            raise CUDARuntimeError(101)
        _thread.devices.append(self.id)
        return self

    def __exit__(self, *_):
        _thread.devices.pop()

    def synchronize(self):
        for stream in list(_streams.values()):
            if stream.device_id == self.id:
                stream.synchronize()


class Stream:
    _numbers = itertools.count(3)

    def __init__(self, *, non_blocking=False):
        self._start(current_device(), next(self._numbers), blocking=not non_blocking)

    def _start(self, device_id, ptr, blocking):
        self.device_id, self.ptr, self._blocking = device_id, ptr, blocking
        self._name = device_id, ptr
        self._clock = {self._name: 0}
        self._captured = None
        _streams[self._name] = self
        return self

    @staticmethod
    def from_external(other):
        return stream_at(other.__cuda_stream__()[1])

    def use(self):
        self._check_device()
        _thread.streams[self.device_id] = self
        return self

    def __enter__(self):
        _thread.entered[self.device_id].append(self.use())
        return self

    def __exit__(self, *_):
        """As in CuPy, this returns to the enclosing `with`, and forgets any `use` since."""
        entered = _thread.entered[self.device_id]
        entered.pop()
        _thread.streams[self.device_id] = entered[-1]

    def _check_device(self):
        if self.device_id != current_device():
            raise Misuse(f"a stream of GPU {self.device_id} is used on GPU {current_device()}")

    def is_capturing(self):
        return self._captured is not None

    def refuse_capture(self, what):
        if self.is_capturing():
            raise Misuse(f"{what} is not allowed during capture")

    def follows(self, work):
        stream, tick = work
        return self._clock.get(stream, 0) >= tick or is_finished(work)

    def _join_default_stream(self):
        """The default stream and the blocking streams of its GPU wait for one another."""
        for other in list(_streams.values()) if self._blocking else ():
            if other._blocking and other.device_id == self.device_id and 0 in (self.ptr, other.ptr):
                _merge(self._clock, other._clock)

    def queue(self, kind, reads=(), writes=()):
        """Account for work on blocks of memory, and return its (stream, tick)."""
        self.refuse_capture(kind)
        self._check_device()
        with lock:
            raise_late_faults()
            counts[kind] += 1
            self._join_default_stream()
            self._clock[self._name] += 1
            work = self._name, self._clock[self._name]
            for blocks, writing in ((reads, False), (writes, True)):
                for block in blocks:
                    block.access(self, work, writing)
            return work

    def synchronize(self):
        self.refuse_capture("synchronisation")
        self._join_default_stream()
        _host_waits(self._clock)

    def record(self, event=None):
        self.refuse_capture("an event")
        event = event or Event()
        if event._device_id != self.device_id:
            raise CUDARuntimeError(400)
        with lock:
            self._join_default_stream()
            event._stream, event._clock, event._time = self, dict(self._clock), time.perf_counter()
        return event

    def wait_event(self, event):
        self.refuse_capture("waiting for an event")
        with lock:
            _merge(self._clock, event._clock)

    def begin_capture(self):
        if self.ptr == 0:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self.refuse_capture("capture")
        self._captured = []

    def end_capture(self):
        launches, self._captured = self._captured, None
        counts["capture"] += 1
        return Graph(launches)

    def launch(self, launch, turn):
        if self.is_capturing():
            self._captured.append(launch)
        else:
            with lock:
                self.queue("kernel", launch.reads, launch.writes)
                launch.run(turn)


class Event:
    def __init__(self, *, disable_timing=False):
        self._timed, self._device_id = not disable_timing, current_device()

    @property
    def done(self):
        with lock:
            name = self._stream._name
            if self._stream._clock[name] >= self._clock[name] + LAG:
                _merge(_finished, self._clock)
            return is_finished((name, self._clock[name]))

    def synchronize(self):
        _host_waits(self._clock)


def get_elapsed_time(start, end):
    if not (start._timed and end._timed and end.done):
        raise CUDARuntimeError(600)
    return 1000 * (end._time - start._time)


class Graph:
    """Launches with their arguments frozen. Each replay takes the threads in another order."""

    def __init__(self, launches):
        self._launches = launches
        self._turns = itertools.count()

    def launch(self, stream=None):
        stream, turn = stream or get_current_stream(), next(self._turns)
        reads = {block for launch in self._launches for block in launch.reads}
        writes = {block for launch in self._launches for block in launch.writes}
        with lock:
            stream.queue("replay", reads, writes)
            for launch in self._launches:
                launch.run(turn)


_default_streams = [
    Stream.__new__(Stream)._start(device, 0, blocking=True) for device in range(DEVICE_COUNT)
]
Stream.null = _default_streams[0]
_thread = _Thread()
