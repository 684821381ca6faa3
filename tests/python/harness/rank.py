"""What a test's body gets in each worker."""

import contextlib
import os
import time
from types import SimpleNamespace
from unittest import mock

import torch

import deep_ep
import shuttle_ep

MIB = 1 << 20
HEAP_BYTES = 64 * MIB
_CYCLES_PER_SECOND = 1.7e9


class Rank:
    def __init__(self, worker, members, device, groups, pipe):
        self.index = members.index(worker)
        self.size = len(members)
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.group = self._like_mpi() if groups is None else groups[members]
        self._worker = worker
        self._groups = groups
        self._pipe = pipe

    def within(self, members):
        """This rank as a member of a smaller group. It cannot `gather` there."""
        return Rank(self._worker, members, self.device, self._groups, None)

    def gather(self, value=None):
        """Every rank's value, and so a barrier. Unlike Gloo's, it ends if a peer's test does."""
        self._pipe.send(("gather", value))
        everyone = self._pipe.recv()
        assert everyone is not None, "a peer left the test early"
        return everyone

    def report(self, value=None):
        """Answers the job early, for a rank that may never return. See `KillablePool.collect`."""
        self._pipe.send(("done", value))

    def await_resumption(self):
        """Until `KillablePool.resume`."""
        self._pipe.recv()

    def synchronize(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def lag(self, index, seconds):
        """Makes the host of rank `index` late."""
        if self.index == index:
            time.sleep(seconds)

    def stall(self, seconds):
        """Queues a slow kernel on the current stream, if there is one."""
        if self.on_gpu:
            torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))

    def communicator(self, heap_bytes=HEAP_BYTES, **options):
        comm = shuttle_ep.Communicator(self.group, heap_bytes=heap_bytes, **options)
        return closing(comm, lambda: comm.dispatch(None), comm.close)

    def buffer(self, heap_bytes=HEAP_BYTES, timeout=None, **options):
        with environment(**({} if timeout is None else {"SHUTTLE_TIMEOUT": timeout})):
            buffer = deep_ep.Buffer(self.group, heap_bytes, explicitly_destroy=True, **options)
        return closing(buffer, lambda: buffer.dispatch(None), buffer.destroy)

    def elastic_buffer(self, **options):
        options = {"num_bytes": HEAP_BYTES, "explicitly_destroy": True} | options
        buffer = deep_ep.ElasticBuffer(self.group, **options)
        return closing(buffer, lambda: buffer.dispatch(None), buffer.destroy)

    def _like_mpi(self):
        return SimpleNamespace(
            Get_rank=lambda: self.index, Get_size=lambda: self.size, allgather=self.gather
        )


def environment(**variables):
    return mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()})


@contextlib.contextmanager
def closing(resource, make_bad_call, close):
    try:
        yield resource
    except BaseException:
        # Peers hear of a refused call at once, and so do not wait out their timeout.
        for action in (make_bad_call, close):
            with contextlib.suppress(Exception):
                action()
        raise
    close()
