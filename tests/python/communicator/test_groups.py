"""The groups that start-up takes, and how its wait for their ranks ends."""

import contextlib
import datetime
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import deep_ep
import shuttle_ep
from tests.python.harness.apis import DeepEnd, ShuttleEnd
from tests.python.harness.elastic import MAX_TOKENS, Batch
from tests.python.harness.failures import raises
from tests.python.harness.layer import Layer
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import MIB, environment
from tests.python.harness.worker import LOOPBACK

pytestmark = pytest.mark.lengthy

MIN_SECONDS = 3  # That start-up waits for ranks to arrive.


def group_from_store(path, index, size):
    """As vLLM's elastic mode makes one. `torch.distributed` knows nothing of it."""
    store = dist.FileStore(str(path), size)
    group = dist.ProcessGroup(store, index, size)
    backend = dist.ProcessGroupGloo(store, index, size, datetime.timedelta(seconds=600))
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


def use_group_from_store(rank, path):
    rank.group = group_from_store(path, rank.index, rank.size)
    with rank.communicator() as comm:
        Layer(rank).round(ShuttleEnd(comm))
    with rank.buffer() as buffer:
        Layer(rank).round(DeepEnd(buffer, rank))
    with rank.elastic_buffer(num_bytes=None, num_max_tokens_per_rank=MAX_TOKENS) as buffer:
        batch = Batch(rank)
        batch.check_combine(buffer, batch.dispatch(buffer)[3], expand=False)
    assert deep_ep.get_physical_domain_size(rank.group) == (1, rank.size)


def test_a_group_from_a_store_works_beside_a_default_group(pool, tmp_path):
    pool.run((2, 3), use_group_from_store, tmp_path / "store")


def test_a_group_from_a_store_works_without_a_default_group(killable, tmp_path):
    killable.run(killable.take(2), use_group_from_store, tmp_path / "store")


@on_ranks(2)
def test_start_up_depends_on_no_default_or_mode(rank):
    with contextlib.ExitStack() as stack:
        torch.set_default_dtype(torch.float16)
        try:
            with torch.device("meta"), torch.inference_mode():
                comm = stack.enter_context(rank.communicator())
                buffer = stack.enter_context(rank.buffer())
        finally:
            torch.set_default_dtype(torch.float32)
        for end in (ShuttleEnd(comm), DeepEnd(buffer, rank)):
            Layer(rank).round(end)


@pytest.mark.parametrize("api", ["shuttle_ep", "deep_ep"])
def test_a_peer_that_never_arrives_is_an_error_at_the_timeout(pool, tmp_path, api):
    pool.run(2, wait_for_absent_peer, tmp_path / "store", api, seconds=20)


def wait_for_absent_peer(rank, path, api):
    def start():
        if api == "shuttle_ep":
            shuttle_ep.Communicator(group, timeout=1)
        with environment(SHUTTLE_TIMEOUT=1):
            deep_ep.ElasticBuffer(group, MIB)

    group = group_from_store(path, rank.index, 2)
    if rank.index == 0:
        began = time.monotonic()
        with raises("timeout", -1, "rank 0: start-up: not every rank came within 3 s", "alive"):
            start()
        assert MIN_SECONDS - 0.1 < time.monotonic() - began < MIN_SECONDS + 2
        with raises("invalid_argument", 0, "out of step", "new group"):
            start()
    rank.gather()


@contextlib.contextmanager
def stalling_communicator(stalled_round, on_stall=lambda: None):
    """Of one rank. As in MPI's all-gather, no signal interrupts the round that stalls."""

    def all_gather(mine):
        if next(rounds) == stalled_round:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                on_stall()
                released.wait(3 * MIN_SECONDS)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return [mine]

    rounds, released = itertools.count(), threading.Event()
    began = time.monotonic()
    try:
        yield SimpleNamespace(Get_rank=lambda: 0, Get_size=lambda: 1, allgather=all_gather)
    finally:
        released.set()
    assert time.monotonic() - began < 2 * MIN_SECONDS


@on_ranks(1)
def test_the_timeout_ends_the_wait_on_an_mpi4py_communicator(rank):
    with stalling_communicator(0) as group, raises("timeout", -1, "rank 0: start-up"):
        shuttle_ep.Communicator(group, heap_bytes=0, timeout=1)


@pytest.mark.parametrize("stalled_round", [0, 3])
@on_ranks(1)
def test_ctrl_c_ends_any_round_on_an_mpi4py_communicator(rank, stalled_round):
    ctrl_c = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            stalling_communicator(stalled_round, ctrl_c.start) as group,
            pytest.raises(KeyboardInterrupt),
        ):
            shuttle_ep.Communicator(group, heap_bytes=0)
    finally:
        signal.signal(signal.SIGINT, previous)


PROGRAM = """
import signal, sys, torch.distributed as dist, shuttle_ep
signal.signal(signal.SIGINT, signal.default_int_handler)
rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
print("ready", flush=True)
try:
    shuttle_ep.Communicator(backend="cpu") if rank == 0 else sys.stdin.read()
except KeyboardInterrupt:
    sys.exit(3)
finally:
    dist.destroy_process_group()
"""


def test_ctrl_c_ends_a_process_that_waits_for_a_peer(tmp_path):
    with contextlib.ExitStack() as stack:
        ranks = []
        for index in range(2):
            process = subprocess.Popen(
                [sys.executable, "-c", PROGRAM, str(index), tmp_path / "store"],
                env=os.environ | LOOPBACK,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert b"ready\n" in ranks[0].stdout
        time.sleep(1)
        ranks[0].send_signal(signal.SIGINT)
        assert ranks[0].wait(15) == 3
