"""After a rank is lost: new communicators, late writes, and ends in any order."""

import contextlib
import ctypes
import gc
import json
import os
import signal
import threading
import time

import pytest
import torch

import shuttle_ep
from tests.python.harness import rounds
from tests.python.harness.apis import ShuttleEnd, connect
from tests.python.harness.failures import raises
from tests.python.harness.halts import FailureMode, lose_last_rank
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.masks import MaskedLayer, connect_with_masks
from tests.python.harness.network import split_into_nodes
from tests.python.harness.rank import MIB
from tests.python.harness.resources import assert_no_growth, resources

KEPT, COMMUNICATORS = [], []
CANARY = 0x5A


def test_survivors_take_in_one_replacement_after_another_and_leak_nothing(killable):
    def cycle(number):
        *survivors, victim = workers = killable.take(3)
        killable.run(workers, outlive_a_rank, number)
        killable.remove(victim)
        return killable.run(survivors, resources)

    before = cycle(0)  # What is loaded at first use stays, and is no leak.
    for number in range(1, 4):
        after = cycle(number)
    for used in zip(before, after, strict=True):
        assert_no_growth(*used)


def outlive_a_rank(rank, number):
    """The errors are kept, as a log might keep them, with the frames that they refer to."""
    api, heap_bytes = ("shuttle_ep", "deep_ep")[number % 2], (1 + number) * MIB
    layer, decoding = Layer(rank, experts=6, seed=number), MaskedLayer(rank, seed=number)
    with contextlib.ExitStack() as stack:
        pairs = []
        for ranks_per_node in (3, 1):
            with split_into_nodes(ranks_per_node):
                plain = stack.enter_context(connect(rank, api, heap_bytes=heap_bytes))
                masked = stack.enter_context(connect_with_masks(rank, api))
            layer.round(plain)
            decoding.expect(masked, [])
            pairs.append((plain, masked))
        rank.gather()
        if rank.index == 2:
            rank.report()
            FailureMode.KILLED.inject()
        for plain, masked in pairs:
            with raises("timeout", 2) as caught:
                layer.run(plain)
            KEPT.append(caught.value)
            decoding.expect(masked, [2])


@pytest.mark.parametrize("ranks_per_node", [3, 1])
def test_a_stopped_rank_that_wakes_in_its_dispatch_touches_nothing_in_use(killable, ranks_per_node):
    *survivors, victim = workers = killable.take(3)
    killable.run(workers, give_up_on_a_rank, ranks_per_node)
    successors = [*survivors, killable.take(4)[3]]
    killable.run(successors, fill_memory, ranks_per_node)
    killable.resume(victim)
    killable.collect([victim])
    killable.run(successors, check_memory)


def give_up_on_a_rank(rank, ranks_per_node):
    def fail(end, halt):
        layer = Layer(rank, 64, experts=6)
        if halt.point == rounds.IN_DISPATCH:
            KEPT.append(end.comm.empty((MIB,), torch.uint8).fill_(CANARY))
        with raises("timeout", 2):
            while True:
                rounds.throughput_round(end, layer, halt)
        with raises("timeout", 2):  # The blocks of that call are free, but nobody may have them.
            end.comm.empty((MIB,), torch.uint8)

    with (
        split_into_nodes(ranks_per_node),
        connect(rank, "shuttle_ep", heap_bytes=4 * MIB, timeout=1.5) as first,
        connect(rank, "shuttle_ep", heap_bytes=4 * MIB, timeout=1.5) as second,
    ):
        tasks = [
            (rounds.IN_DISPATCH, lambda halt: fail(first, halt)),
            (rounds.AFTER_PLAN, lambda halt: fail(second, halt)),
        ]
        lose_last_rank(rank, FailureMode.STOPPED, tasks)


def fill_memory(rank, ranks_per_node):
    """Whole heaps of new communicators, and ordinary tensors, in place of what has been freed."""
    gc.collect()
    with split_into_nodes(ranks_per_node):
        COMMUNICATORS.extend(shuttle_ep.Communicator(rank.group, heap_bytes=4 * MIB) for _ in "ab")
    for comm in COMMUNICATORS:
        KEPT.extend(comm.empty((MIB // 4,), torch.uint8).fill_(CANARY) for _ in range(32))
        assert comm.in_heap(KEPT[-32]) and not comm.in_heap(KEPT[-1])


def check_memory(rank):
    for comm in COMMUNICATORS:
        Layer(rank, experts=6).round(ShuttleEnd(comm))
    assert all((tensor == CANARY).all() for tensor in KEPT)


def close_all(ends):
    for end in ends:
        end.close()


def drop_all(ends):
    ends.clear()
    gc.collect()


def raise_in_their_context(ends):
    with contextlib.suppress(ZeroDivisionError), contextlib.ExitStack() as stack:
        for end in ends:
            stack.enter_context(end.comm)
        raise ZeroDivisionError


def keep_all(ends):
    KEPT.extend(ends)


def leave_a_hook(ends):
    KEPT.extend((end, end.layer.dispatch(end, hook=True)) for end in ends)


def leave_a_thread_in_a_call(ends):
    """PyTorch itself aborts if a daemon thread makes or frees a tensor as the interpreter ends."""

    def call(end):
        try:
            end.layer.run(end)
        except shuttle_ep.Error:
            threading.Event().wait()  # The traceback keeps the call's tensors.

    for end in ends:
        threading.Thread(target=call, args=(end,), daemon=True).start()
    for end in ends:
        while not any(map(json.loads(end.comm.dump()).get, ("waiting", "fault"))):
            time.sleep(0.01)


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    "endings",
    [
        (leave_a_thread_in_a_call, keep_all, raise_in_their_context, drop_all),
        (terminate, leave_a_hook, close_all, leave_a_thread_in_a_call),
    ],
    ids=lambda endings: "-".join(ending.__name__ for ending in endings),
)
def test_interpreters_end_in_any_way_and_order_and_leave_nothing(killable, endings):
    """Each ends while the later ones stand still, with their communicators open."""
    shared = set(os.listdir("/dev/shm"))
    workers = killable.take(len(endings))
    groups = killable.run(workers, end_when_resumed, endings)
    for worker, ending, group in zip(workers, endings, groups, strict=True):
        killable.resume(worker)
        assert killable.exit_status(worker, 20) == (-signal.SIGTERM if ending is terminate else 0)
        with pytest.raises(ProcessLookupError):
            os.killpg(group, 0)
    assert set(os.listdir("/dev/shm")) <= shared


def end_when_resumed(rank, endings):
    os.setpgid(0, 0)  # Any process that it starts is then in its group.
    ends, staging = [], shuttle_ep.staging_bytes(rank.size, 8, 2048, 2)
    for ranks_per_node in (4, 2):
        with split_into_nodes(ranks_per_node):
            options = {"heap_bytes": MIB, "staging_bytes": staging, "timeout": 600}
            ends.append(ShuttleEnd(shuttle_ep.Communicator(rank.group, **options)))
        KEPT.append(Layer(rank).round(ends[-1]))
        ends[-1].layer = LowLatencyLayer(rank)
        ends[-1].layer.round(ends[-1])
    rank.report(os.getpid())
    rank.await_resumption()
    endings[rank.index](ends)
    ctypes.pythonapi.Py_Exit(0)  # A worker's own way out skips the interpreter's finalization.
