"""A process among those that get killed. It serves as a rank of one group after another."""

import gc
import os
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from random import Random
from typing import Any

import torch

from shuttle_ep import Communicator, Error
from shuttle_ep.cli.common.ranks import end_with_parent
from shuttle_ep.cli.soak.resources import Resources
from shuttle_ep.cli.soak.sequence import RoundSequence, draw_shapes, staging_bytes
from shuttle_ep.cli.soak.verifier import Verifier

_HEAP_BYTES = 16 << 20
_TIMEOUT_SECONDS = 60  # So long that it is never what ends a wait for the dead.
_SHAPES_PER_MODE = 2
_ROUNDS_PER_SEQUENCE = 40


@dataclass(frozen=True)
class Membership:
    rank: int
    ranks: int
    seed: int


@dataclass(frozen=True)
class Gather:
    """Asks for every rank's value."""

    value: Any


@dataclass(frozen=True)
class Running:
    """The rounds are under way, and the kill may come."""


@dataclass(frozen=True)
class Outcome:
    raised_at: float  # On the monotonic clock, which all processes share.
    code: str
    culprit: int
    message: str
    compared: int
    faults: list[str]


@dataclass(frozen=True)
class _PipeGroup:
    """What start-up uses of an mpi4py communicator, through the parent."""

    pipe: Connection
    membership: Membership

    def Get_rank(self) -> int:
        return self.membership.rank

    def Get_size(self) -> int:
        return self.membership.ranks

    def allgather(self, value: Any) -> list[Any]:
        self.pipe.send(Gather(value))
        return list(self.pipe.recv())


def serve(pipe: Connection, parent: int) -> None:
    """Answers each Membership with Gathers, Running and an Outcome, until it is sent None."""
    if not end_with_parent(parent):
        return
    os.setpgid(0, 0)  # Whatever it starts can then be found.
    torch.set_num_threads(1)
    gc.freeze()  # A collection would otherwise go through all of PyTorch's objects.
    resources = Resources()
    while (membership := pipe.recv()) is not None:
        try:
            outcome = _take_part(_PipeGroup(pipe, membership))
        except Error as error:
            outcome = Outcome(time.monotonic(), error.code, error.culprit, str(error), 0, [])
        outcome.faults.extend(f"rank {membership.rank}: {leak}" for leak in resources.leaks())
        pipe.send(outcome)


def _take_part(group: _PipeGroup) -> Outcome:
    random, ranks = Random(group.membership.seed), group.membership.ranks
    with Communicator(
        group,
        heap_bytes=random.choice((0, _HEAP_BYTES)),
        staging_bytes=staging_bytes(ranks, _ranks_per_node(ranks)),
        timeout=_TIMEOUT_SECONDS,
        backend="cpu",
    ) as comm:
        verifier = Verifier(comm.device)
        to_spare = int(random.random() < 0.75)  # Some kills must meet a group's first calls.
        while True:
            shapes = [
                shape
                for low_latency in (True, False)
                for shape in random.sample(draw_shapes(random, comm, low_latency), _SHAPES_PER_MODE)
            ]
            sequence = RoundSequence(random, [comm], shapes, _ROUNDS_PER_SEQUENCE)
            sequence.draw()
            if to_spare == 0:
                group.pipe.send(Running())
            to_spare -= 1
            try:
                sequence.compare(sequence.run(), verifier, "a sequence before the kill")
            except Error as error:
                raised_at = time.monotonic()
                sequence.compare(sequence.collect(), verifier, "the sequence of the kill")
                return Outcome(
                    raised_at, error.code, error.culprit, str(error), *verifier.collect()
                )


def _ranks_per_node(ranks: int) -> int | None:
    """All are on one host, unless the variable splits it."""
    return None if os.environ.get("SHUTTLE_RANKS_PER_NODE", "").strip() else ranks
