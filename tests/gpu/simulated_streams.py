"""The streams and memory of the simulated GPU, which report what would be a race on a real one.

Everything runs at once, but each stream carries a vector clock: how much of every stream's work is
sure to be done before its own next step. Two uses of a buffer that no wait has ordered are a fault.
"""

import threading
import traceback
import weakref

import cupy
import numpy as np

from camels_lake.kernels.gpu import scheduling


class SimulatedGpu:
    """The state of one simulated GPU: its memory, its streams and the faults found so far."""

    def __init__(self):
        self.capacity = 80 * 10**9
        self.used = self.peak = 0
        self.uploaded = 0  # bytes
        self.plans_made = self.pool_releases = 0
        self.faults = []
        self.lock = threading.RLock()
        self.host_clock = {}
        self.streams = []
        self.pinned = weakref.WeakSet()
        self.buffers = {}
        self.local = threading.local()
        self.default_stream = Stream(self, non_blocking=True)

    @property
    def stream(self):
        """The calling thread's current stream."""
        return getattr(self.local, "stream", self.default_stream)

    def fault(self, message):
        """Record a fault, with the stack at which it happened."""
        self.faults.append(f"{message}\n{''.join(traceback.format_stack(limit=12))}")

    def synchronize(self):
        """Make the host wait for all streams."""
        for stream in self.streams:
            stream.synchronize()

    def buffer_of(self, array):
        """Return the record of the memory under an array, which is allocated if it is new."""
        owner = _owner(array)
        with self.lock:
            if id(owner) not in self.buffers:
                task = getattr(scheduling._this_thread, "task", None)
                assert not task or task.has_turn, "memory was allocated out of turn"
                self.claim(owner.nbytes)
                self.used += owner.nbytes
                self.buffers[id(owner)] = Buffer(self.stream)
                weakref.finalize(owner, self._free, id(owner), owner.nbytes)
            return self.buffers[id(owner)]

    def claim(self, size):
        """Count `size` more bytes towards the peak, or raise CuPy's error if they do not fit."""
        if self.used + size > self.capacity:
            raise cupy.cuda.memory.OutOfMemoryError(size, self.used)
        self.peak = max(self.peak, self.used + size)

    def _free(self, key, size):
        """Free a buffer, and record a fault if another stream may still be using it.

        The pool gives the memory at once to the next array of the stream that allocated it.
        """
        with self.lock:
            self.used -= size
            buffer = self.buffers.pop(key)
            if not _covers(_merged(buffer.stream.clock, self.host_clock), buffer.uses):
                self.fault("memory was freed while another stream could still be using it")

    def use(self, read=(), written=(), stream=None):
        """Record one step of a stream that reads and writes some arrays, and any race in it."""
        stream = stream or self.stream
        with self.lock:
            stream.clock = _merged(stream.clock, self.host_clock)
            for arrays, writes in ((read, False), (written, True)):
                for buffer in map(self.buffer_of, arrays):
                    if not _covers(stream.clock, buffer.uses if writes else buffer.write):
                        self.fault("two streams use an array without a wait between them")
            now = stream.clock[stream] = stream.clock.get(stream, 0) + 1
            for array in (*read, *written):
                self.buffer_of(array).uses[stream] = now
            for array in written:
                self.buffer_of(array).write = {stream: now}

    def upload(self, target, source, stream):
        """Record a copy to the GPU, and later a fault if its pinned source is freed too early."""
        self.use(written=[target], stream=stream)
        self.uploaded += source.nbytes
        address, copy = source.ctypes.data, {stream: stream.clock[stream]}

        def check():
            if not _covers(self.host_clock, copy):
                self.fault("pinned memory went back to its pool during a copy")

        if any(0 <= address - memory.ptr < memory.size for memory in list(self.pinned)):
            weakref.finalize(_owner(source), check)
        else:
            assert stream is self.default_stream or not source.size, "the source is not pinned"


class Buffer:
    """The record of one allocation: each stream's last use of it, and its last write."""

    def __init__(self, stream):
        self.stream = stream
        # The last owner of this memory may have had work queued on the same stream.
        self.uses = {stream: stream.clock.get(stream, 0)}
        self.write = dict(self.uses)


class Event:
    """A stand-in for `cupy.cuda.Event`: a stream's clock at one moment."""

    def __init__(self, state, clock):
        self._state, self._clock = state, dict(clock)

    def synchronize(self):
        with self._state.lock:
            self._state.host_clock = _merged(self._state.host_clock, self._clock)


class Stream:
    """A stand-in for `cupy.cuda.Stream`, with a vector clock."""

    def __init__(self, state, non_blocking=False):
        assert non_blocking, "any other stream waits for the default one"
        self._state, self.clock = state, {}
        state.streams.append(self)

    def __enter__(self):
        self._outer, self._state.local.stream = self._state.stream, self

    def __exit__(self, *_):
        self._state.local.stream = self._outer

    def record(self):
        with self._state.lock:
            return Event(self._state, self.clock)

    def wait_event(self, event):
        with self._state.lock:
            self.clock = _merged(self.clock, event._clock)

    def synchronize(self):
        self.record().synchronize()


class PinnedMemory:
    """Ordinary memory, for CuPy's real pool of pinned memory to hand out."""

    def __init__(self, state, size, flags):
        self._bytes = np.full(size, 0x7F, np.uint8)
        self.ptr, self.size = self._bytes.ctypes.data, size
        state.pinned.add(self)


def _owner(array):
    """Return the array that owns the memory of a view."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _merged(first, second):
    """Return the vector clock that has the later step of two clocks for each stream."""
    return {key: max(first.get(key, 0), second.get(key, 0)) for key in first | second}


def _covers(clock, steps):
    """Return whether a vector clock has reached all these steps, given by stream."""
    return all(clock.get(stream, 0) >= step for stream, step in steps.items())
