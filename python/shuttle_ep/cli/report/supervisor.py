"""Runs the steps in worker processes, so that a crash or a hang costs only its own step.

Alone, one supervisor has all ranks' workers. Under torchrun each process is the supervisor of one.
They agree through a store on how a step ended, and after a failure all start new workers.
"""

import contextlib
import datetime
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from shuttle_ep import Error
from shuttle_ep.cli.common import ranks
from shuttle_ep.cli.report.links import Json
from shuttle_ep.cli.report.steps import Found, Plan, Step
from shuttle_ep.cli.report.worker import Meeting, serve

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2.0  # For a process to end by itself, or to say what it saw of a failure.
_AGREE_SECONDS = 10.0
_STORE_TIMEOUT = datetime.timedelta(minutes=2)
_MAX_ERRORS = 4
_LOG_BYTES = 600

Status = Literal["passed", "failed", "timed out", "skipped"]


@dataclass(frozen=True)
class Outcome:
    status: Status
    seconds: float = 0.0
    errors: list[str] = field(default_factory=list)  # The earliest first.
    data: Json | None = None


class _Worker:
    def __init__(self, plan: Plan, rank: int, meeting: Meeting, folder: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.rank = rank
        self._log = Path(folder, f"rank{rank}.log")
        self.pipe, theirs = context.Pipe()
        arguments = (plan, rank, meeting, str(self._log), theirs, os.getpid())
        self.process = context.Process(target=serve, args=arguments)
        self.process.start()
        theirs.close()

    def send(self, step: Step | None) -> None:
        with contextlib.suppress(OSError):  # `receive` finds that it has ended.
            self.pipe.send(step)

    def receive(self) -> Found | str | None:
        try:
            answer: Found | str | None = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(_GRACE_SECONDS)
            code = self.process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return f"the process ended: {cause}{self._last_words()}"
        return answer

    def _last_words(self) -> str:
        """Whole lines only, since a part of a path or a name would not be known as one."""
        lines = self._log.read_bytes().splitlines()[-3:] if self._log.exists() else []
        return "".join(
            f"\n{line.decode(errors='replace')}" for line in lines if len(line) <= _LOG_BYTES
        )


class Supervisor:
    def __init__(self, plan: Plan, folder: str) -> None:
        self._plan = plan
        self._folder = folder
        self._count = plan.timed.ranks
        self._workers: list[_Worker] = []
        self._steps = 0
        self._ranks = list(range(self._count))
        store: dist.Store = dist.HashStore()
        if ranks.under_torchrun():
            store, rank, _ = next(dist.rendezvous("env://", timeout=_STORE_TIMEOUT))
            self._ranks = [rank]
        self._prefix = f"shuttle-report-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self._store = dist.PrefixStore(self._prefix, store)
        self.is_leader = self._ranks[0] == 0

    def collect(self, key: str, mine: Any) -> list[Any]:
        """Gives the leader every supervisor's value, and the others nothing."""
        self._store.set(f"{key}/{self._ranks[0]}", json.dumps(mine))
        firsts = range(0, self._count, len(self._ranks)) if self.is_leader else ()
        return [json.loads(self._store.get(f"{key}/{first}")) for first in firsts]

    def run(self, step: Step, seconds: float) -> Outcome:
        """Only the leader's outcome has the step's data and its problems."""
        start = time.monotonic()
        self._steps += 1
        try:
            found = self._await(step, seconds)
            failure = self._failure(start + seconds)
        except dist.DistError as error:
            found, failure = None, ("failed", [f"the ranks have lost each other: {error}"])
        taken = round(time.monotonic() - start, 1)
        if failure is not None:
            self.stop_workers(0)
            return Outcome(failure[0], taken, failure[1])
        if found is None:
            return Outcome("skipped")
        status: Status = "failed" if found.problems else "passed"
        return Outcome(status, taken, found.problems[:_MAX_ERRORS], found.data)

    def stop_workers(self, seconds: float = _GRACE_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        for worker in self._workers:
            worker.send(None)
        for worker in self._workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
            worker.process.kill()
        for worker in self._workers:
            worker.process.join(_GRACE_SECONDS)
            worker.pipe.close()
        self._workers.clear()

    def share_status(self, status: int) -> int:
        """The leader's. torchrun ends all ranks once one has failed, so none may leave first."""
        with contextlib.suppress(dist.DistError):
            if self.is_leader:
                self._store.set("status", str(status))
            status = int(self._store.get("status"))
            self._store.add("left", len(self._ranks))
            if self.is_leader:  # The store may be this process's.
                self._all_come("left")
        return status

    def _await(self, step: Step, seconds: float) -> Found | None:
        """Gives rank 0's result. Every worker here is counted as ended, in one way or another."""
        deadline = time.monotonic() + seconds
        if not self._workers:
            start = f"start{self._steps}"
            file = None if ranks.under_torchrun() else os.path.join(self._folder, start)
            meeting = Meeting(file, f"{self._prefix}/{start}")
            for rank in self._ranks:
                self._workers.append(_Worker(self._plan, rank, meeting, self._folder))
        for worker in self._workers:
            worker.send(step)

        found, failed = None, False
        running: dict[Any, _Worker] = {worker.pipe: worker for worker in self._workers}
        while running and time.monotonic() < deadline:
            for pipe in multiprocessing.connection.wait(running, _POLL_SECONDS):
                worker = running.pop(pipe)
                answer = worker.receive()
                if isinstance(answer, str):
                    lead = "" if answer.startswith("rank ") else f"rank {worker.rank}: "
                    self._post("failed", lead + answer)
                elif answer is not None:
                    found = answer
            if not failed and self._store.add(self._key("failures"), 0) > 0:
                failed, deadline = True, min(deadline, time.monotonic() + _GRACE_SECONDS)
        if running and not failed:
            self._post("timed out", f"not done after {seconds:.0f} s; raise --time-limit")
        self._store.add(self._key("ended"), len(self._ranks))
        return found

    def _post(self, status: Status, text: str) -> None:
        number = self._store.add(self._key("failures"), 1)
        self._store.set(self._key(f"failure{number}"), json.dumps([status, text]))

    def _failure(self, deadline: float) -> tuple[Status, list[str]] | None:
        """The same on every supervisor, since each posts its failures before its end."""
        if not self._all_come(self._key("ended"), deadline):
            return "failed", ["some ranks no longer answer"]
        count = min(self._store.add(self._key("failures"), 0), _MAX_ERRORS)
        posts = [json.loads(self._store.get(self._key(f"failure{n + 1}"))) for n in range(count)]
        if not posts:
            return None
        status = posts[0][0]
        # Ranks that are stopped for being late make their peers fail, which says nothing.
        return status, [text for _, text in (posts if status == "failed" else posts[:1])]

    def _all_come(self, counter: str, deadline: float = 0.0) -> bool:
        deadline = max(deadline, time.monotonic()) + _AGREE_SECONDS
        while self._store.add(counter, 0) < self._count:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _key(self, name: str) -> str:
        return f"step{self._steps}/{name}"


@contextlib.contextmanager
def supervise(plan: Plan) -> Iterator[Supervisor]:
    with tempfile.TemporaryDirectory(prefix="shuttle-ep-") as folder:
        try:
            supervisor = Supervisor(plan, folder)
            try:
                yield supervisor
            finally:
                supervisor.stop_workers(0)
        except dist.DistError as error:
            raise Error(f"the ranks did not meet: {error}; run report on every host") from None
