"""Persistent worker processes, one for each rank, that run the functions which tests send them."""

import functools
import inspect
import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import wait

import pytest

from tests.python.harness import worker

START_SECONDS = 180
JOB_SECONDS = 60
# How long peers may go on after one rank has failed. It outlasts the communicators' timeout,
# because killing a process in the middle of a kernel can harm the others under MPS.
GRACE_SECONDS = worker.TIMEOUT_SECONDS + 2


class Pool:
    """Starts at its first job, and again after a job that hung or lost a worker."""

    def __init__(self, size, backend, subgroups=None):
        """A job runs on all workers or on a subgroup: by default the first n, or 2 and 3."""
        if subgroups is None:
            subgroups = [range(count) for count in range(1, size)] + [(2, 3)] * (size > 3)
        self.size = size
        self.subgroups = [tuple(members) for members in subgroups]
        self.backend = backend
        self.breaks = 0
        self._processes = []
        self._pipes = []
        self._folder = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def run(self, ranks, function, *args, seconds=JOB_SECONDS, **kwargs):
        """Calls the module-level `function(rank, ...)` on the first `ranks` workers.

        `ranks` may also list the workers. Returns their results, or fails the test with their
        tracebacks.
        """
        if not self._processes:
            self._start()
        members = tuple(range(ranks) if isinstance(ranks, int) else ranks)
        pipes = [self._pipes[index] for index in members]
        for pipe in pipes:
            pipe.send((members, function.__module__, function.__name__, args, kwargs))
        return self._collect(pipes, seconds)

    def end_worker(self, index, kill):
        """Waits until one worker has exited, or has been killed. The others go on."""
        if kill:
            self._processes[index].kill()
        self._pipes[index].close()
        self._processes[index].join()

    def stop(self):
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + 3
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
        self.kill()

    def kill(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._processes, self._pipes = [], []
        if self._folder is not None:
            self._folder.cleanup()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory(prefix="shuttle-tests-")
        self._launch(self._folder.name)
        self._collect(self._pipes, START_SECONDS)

    def _launch(self, folder):
        store = os.path.join(folder, "store")
        context = multiprocessing.get_context("spawn")
        for index in range(self.size):
            ours, theirs = context.Pipe()
            args = (theirs, os.getpid(), index, self.size, self.backend, self.subgroups, store)
            process = context.Process(target=worker.serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _last_words(self, pipe):
        process = self._processes[self._pipes.index(pipe)]
        process.join(1)
        return f"exit code {process.exitcode}"

    def _collect(self, pipes, seconds):
        try:
            results, problems, healthy = self._listen(pipes, seconds)
        except BaseException:  # An interrupt leaves replies in the pipes.
            self.kill()
            raise
        if not healthy:
            self.breaks += 1
            self.stop()
        if problems:
            # The first to fail is the likely cause, and the last says whether any hung.
            shown = problems if len(problems) <= 3 else [*problems[:2], problems[-1]]
            pytest.fail("\n".join(shown), pytrace=False)
        return results

    def _listen(self, pipes, seconds):
        deadline, ranks = time.monotonic() + seconds, len(pipes)
        busy = {pipe: index for index, pipe in enumerate(pipes)}
        results, problems, gathered, healthy = [None] * ranks, [], {}, True
        while busy:
            ready = wait(list(busy), max(deadline - time.monotonic(), 0))
            if not ready:
                problems.append(f"ranks {sorted(busy.values())} missed the deadline")
                return results, problems, False
            for pipe in ready:
                index = busy[pipe]
                try:
                    kind, value = pipe.recv()
                except (EOFError, ConnectionError):
                    kind, value = "broken", self._last_words(pipe)
                if kind == "gather":
                    gathered[index] = value
                    continue
                del busy[pipe]
                if kind == "done":
                    results[index] = value
                    continue
                problems.append(f"--- rank {index} of {ranks} ---\n{value}")
                healthy = healthy and kind == "failed"
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if gathered and (len(gathered) == ranks or len(busy) < ranks):
                everyone = [gathered[i] for i in range(ranks)] if len(gathered) == ranks else None
                for index in gathered:
                    pipes[index].send(everyone)
                gathered = {}
        return results, problems, healthy


def on_ranks(ranks, seconds=JOB_SECONDS):
    """Makes `function(rank, parameters...)` a test whose body runs on each of `ranks` ranks."""

    def decorate(function):
        @functools.wraps(function)
        def test(pool, **parameters):
            pool.run(ranks, function, seconds=seconds, **parameters)

        first, *others = inspect.signature(function).parameters.values()
        test.__signature__ = inspect.Signature([first.replace(name="pool"), *others])
        return test

    return decorate
