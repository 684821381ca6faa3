"""Losing a rank at an exact point in a round, on many communicators at once.

Each communicator has a thread. On the victim, the last rank, each thread halts at its own point,
and when all have, the process sends itself a signal.
"""

import ctypes
import enum
import mmap
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

ANYWHERE = "at a random moment"  # The signal does not wait for this thread.
_REACH_SECONDS = 30

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.signal.argtypes = (ctypes.c_int, ctypes.c_void_p)
_thread = threading.local()


class FailureMode(enum.Enum):
    """The signal, and what an error says of it."""

    KILLED = signal.SIGKILL, "rank {} has died or closed"
    STOPPED = signal.SIGSTOP, "rank {} is unresponsive"
    LATE = 0, "timed out"

    def __str__(self):
        return self.name.lower()

    def inject(self):
        os.kill(os.getpid(), self.value[0])

    def text(self, victim):
        return self.value[1].format(victim)

    def limit(self, timeout):
        """Seconds within which the others must know."""
        return 2 if self is FailureMode.KILLED else timeout + 1


class Halt:
    """A round names each point that it passes, and on the victim stays at one of them."""

    def __init__(self, point, on_victim):
        self.point = point
        self.reached, self.released = threading.Event(), threading.Event()
        self._pending = on_victim
        if not on_victim or point == ANYWHERE:
            self.reached.set()

    def at(self, point):
        if self._pending and point == self.point:
            self._pending = False
            self.reached.set()
            self.released.wait()

    def inside(self, point, tensor):
        """Halts in native code, when this thread first touches the middle page of `tensor`."""
        if self._pending and point == self.point:
            assert tensor.is_contiguous() and tensor.nbytes >= 3 * mmap.PAGESIZE
            page = (tensor.data_ptr() + tensor.nbytes // 2) // mmap.PAGESIZE * mmap.PAGESIZE
            _thread.trap = self, page
            _libc.signal(signal.SIGSEGV, _on_fault)
            assert _libc.mprotect(page, mmap.PAGESIZE, 0) == 0


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_fault(number):
    """The instruction is tried again on return. With no trap set, it then crashes as it should."""
    trap = vars(_thread).pop("trap", None)
    if trap is None:
        _libc.signal(number, None)
        return
    halt, page = trap
    halt.at(halt.point)
    _libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)


def lose_last_rank(rank, failure, tasks):
    return lose_ranks(rank, [rank.size - 1], failure, tasks)


def lose_ranks(rank, victims, failure, tasks):
    """Runs each `(point, function of a Halt)` in a thread, and returns their results.

    A victim first reports the moment of its loss. It gets to its results only if it is resumed.
    """
    on_victim = rank.index in victims
    halts = [Halt(point, on_victim) for point, _ in tasks]
    rank.gather()
    with ThreadPoolExecutor(len(tasks)) as threads:
        futures = [threads.submit(task, halt) for (_, task), halt in zip(tasks, halts, strict=True)]
        try:
            if on_victim:
                _fail_once_halted(rank, failure, halts, futures)
        finally:
            for halt in halts:
                halt.released.set()
    return [future.result() for future in futures]


def _fail_once_halted(rank, failure, halts, futures):
    for halt, future in zip(halts, futures, strict=True):
        if not halt.reached.wait(_REACH_SECONDS):
            raise AssertionError(f"never got {halt.point}: {future.result(0)}")
    time.sleep(random.uniform(0.02, 0.06))
    rank.report(time.monotonic())
    failure.inject()
    rank.await_resumption()
