"""Workers for tests that kill and stop them: cheap to start, and able to form any group."""

import multiprocessing
import os
import signal
from multiprocessing import forkserver
from unittest import mock

from tests.python.harness import worker
from tests.python.harness.pool import JOB_SECONDS, START_SECONDS, Pool

# Tests open many communicators, and libfabric's buffers would take 85 MB and 0.15 s for each.
_VARIABLES = worker.LOOPBACK | {"FI_OFI_RXM_MSG_RX_SIZE": "64", "FI_OFI_RXM_BUFFER_SIZE": "1024"}


class KillablePool(Pool):
    """Workers are numbered as they are started, and any list of them can run a job."""

    def __init__(self, backend):
        super().__init__(0, backend)

    def __exit__(self, *_):
        self.kill()

    def take(self, count):
        """The first `count` workers that are left, with new ones if those are too few."""
        left = [index for index, pipe in enumerate(self._pipes) if not pipe.closed]
        started = [self._start_worker() for _ in range(count - len(left))]
        self.collect(started, START_SECONDS)
        return (left + started)[:count]

    def collect(self, workers, seconds=JOB_SECONDS):
        """The results of workers that went on with their job after `Rank.report`."""
        return self._collect([self._pipes[index] for index in workers], seconds)

    def resume(self, index):
        """Continues a worker if it is stopped, and ends its `Rank.await_resumption`."""
        os.kill(self._processes[index].pid, signal.SIGCONT)
        self._pipes[index].send(None)

    def remove(self, index):
        self.end_worker(index, kill=True)

    def exit_status(self, index, seconds):
        """Of a worker that is to end by itself; None if it has not."""
        self._processes[index].join(seconds)
        status = self._processes[index].exitcode
        self.remove(index)
        return status

    def _start_worker(self):
        index, context = len(self._pipes), _fork_server()
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, index, self.backend), daemon=True)
        process.start()
        theirs.close()
        self._processes.append(process)
        self._pipes.append(ours)
        return index


def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.python.harness.preload"])
    # Before Python 3.12.8 the server does not get this process's `sys.path`.
    with mock.patch.dict(os.environ, PYTHONPATH=worker.python_path(), OMP_NUM_THREADS="1"):
        forkserver.ensure_running()
    return context


def _serve(pipe, index, backend):
    worker.serve(pipe, os.getppid(), index, None, backend, None, None, _VARIABLES)
