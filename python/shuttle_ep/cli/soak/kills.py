"""Kills one rank after another, and holds the survivors to what the library promises."""

import multiprocessing
import os
import time
from collections.abc import Iterable
from multiprocessing.connection import wait
from pathlib import Path
from random import Random
from typing import Any

from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.soak import resources, worker
from shuttle_ep.cli.soak.progress import Progress
from shuttle_ep.cli.soak.worker import Gather, Membership, Outcome, Running

_PROMISED_SECONDS = 2
_HUNG_SECONDS = 30
_MAX_SECONDS_TO_LIVE = 0.3  # Several sequences.


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("fork")  # Importing PyTorch would take seconds.
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=worker.serve, args=(theirs, os.getpid()))
        self.process.start()
        theirs.close()
        assert self.process.pid is not None
        self.pid = self.process.pid

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def left_a_process(self) -> bool:
        try:
            os.killpg(self.pid, 0)
        except ProcessLookupError:
            return False
        return True


class Kills:
    """Always on the CPU: a process that is killed in a kernel can take others on its GPU along."""

    def __init__(self, ranks: int, seed: int) -> None:
        self._ranks = ranks
        self._random = Random(f"kills {seed}")
        self._workers: list[_Worker] = []
        self._shared_files: set[Path] = set()
        self._compared = 0
        self._slowest = 0.0

    def run(self, kills: int) -> None:
        """Raises WrongResultError at the first broken promise."""
        progress = Progress(f"kills among {self._ranks} CPU ranks", kills)
        before = set(resources.SHARED_MEMORY.glob("*"))
        try:
            for done in range(1, kills + 1):
                try:
                    self._kill_one()
                except WrongResultError as error:
                    raise WrongResultError(f"kill {done}: {error}") from None
                progress.report(
                    done,
                    f"every survivor named the rank within {self._slowest:.2f} s;"
                    f" {self._compared:,} elements compared, none wrong",
                )
            self._dismiss()
        finally:
            for one in self._workers:
                one.kill()
        # Other programs make files there too.
        for path in set(resources.SHARED_MEMORY.glob("*")) - before:
            if path in self._shared_files or "shuttle" in path.name:
                raise WrongResultError(f"the ranks left {str(path)!r} behind")

    def _kill_one(self) -> None:
        while len(self._workers) < self._ranks:
            self._workers.append(_Worker())
        # Ranks are assigned anew. The first process is spared, so that a slow leak adds up in it.
        members = dict(enumerate(self._random.sample(self._workers, self._ranks)))
        victim = self._random.choice([r for r in members if members[r] is not self._workers[0]])
        self._connect(members)
        for one in self._workers:
            self._shared_files |= resources.shared_files(one.pid)
        time.sleep(self._random.uniform(0, _MAX_SECONDS_TO_LIVE))

        dead, killed_at = members.pop(victim), time.monotonic()
        dead.kill()
        self._workers.remove(dead)
        faults = [f"rank {victim} left a process behind"] if dead.left_a_process() else []
        for rank, outcome in _hear(members, f"after rank {victim} was killed").items():
            seconds = outcome.raised_at - killed_at
            self._slowest = max(self._slowest, seconds)
            self._compared += outcome.compared
            faults += outcome.faults
            if not _names(outcome, victim) or not 0 <= seconds <= _PROMISED_SECONDS:
                faults.append(
                    f"rank {rank} had {_PROMISED_SECONDS} s to name rank {victim}, and raised"
                    f" after {seconds:.2f} s, blaming rank {outcome.culprit}: {outcome.message}"
                )
        if faults:
            raise WrongResultError("\n".join(faults))

    def _connect(self, members: dict[int, _Worker]) -> None:
        seed = self._random.getrandbits(63)
        for rank, one in members.items():
            one.pipe.send(Membership(rank, self._ranks, seed))
        while True:
            messages = _hear(members, "at start-up").values()
            if all(isinstance(message, Running) for message in messages):
                return
            for message in messages:
                if isinstance(message, Outcome):
                    raise WrongResultError(message.message.removeprefix("shuttle: "))
            _tell(members.values(), [one.value for one in messages if isinstance(one, Gather)])

    def _dismiss(self) -> None:
        _tell(self._workers, None)
        for one in self._workers:
            one.process.join(_HUNG_SECONDS)
            if one.process.exitcode != 0 or one.left_a_process():
                raise WrongResultError(f"process {one.pid} did not end cleanly after the last kill")


def _names(outcome: Outcome, victim: int) -> bool:
    blamed = (outcome.code, outcome.culprit) == ("timeout", victim)
    return blamed and f"rank {victim} " in outcome.message


def _tell(workers: Iterable[_Worker], message: Any) -> None:
    for one in workers:
        one.pipe.send(message)


def _hear(members: dict[int, _Worker], when: str) -> dict[int, Any]:
    """A message from each, in the order of their ranks."""
    deadline, messages = time.monotonic() + _HUNG_SECONDS, {}
    for rank, one in members.items():
        if not wait([one.pipe], max(deadline - time.monotonic(), 0)):
            raise WrongResultError(f"rank {rank} hung for {_HUNG_SECONDS} s {when}")
        try:
            messages[rank] = one.pipe.recv()
        except (EOFError, ConnectionError):
            raise WrongResultError(f"rank {rank} ended by itself {when}") from None
    return messages
