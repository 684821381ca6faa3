"""Waits that end before the timeout: a local peer has gone, or the caller gives up."""

import os
import signal
import socket
import threading
import time

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import ShuttleEnd, both_apis, connect, connect_low_latency
from tests.python.harness.failures import fails, raises
from tests.python.harness.graphs import replayable
from tests.python.harness.lag import Lag
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import Pool, on_ranks
from tests.python.harness.rank import MIB
from tests.python.harness.sockets import loopback_address, own_sockets

pytestmark = pytest.mark.lengthy

LONG_TIMEOUT = {"timeout": 15}  # Far beyond what any of these may take.
CALLS = ("dispatch", "combine", "low-latency dispatch", "low-latency combine")
KEPT = {}


def open_end(rank):
    staging = shuttle_ep.staging_bytes(rank.size, 8, 2048, 2)
    return ShuttleEnd(
        shuttle_ep.Communicator(rank.group, heap_bytes=MIB, staging_bytes=staging, **LONG_TIMEOUT)
    )


def prepare(rank, end, call):
    """Makes the calls that come before `call`, and returns a function that makes it."""
    layer = Layer(rank)
    if call == "dispatch":
        return lambda: end.dispatch(*layer.arguments)
    if call == "combine":
        got = end.dispatch(*layer.arguments)
        end.settle()
        return lambda: end.combine(got.x, got.handle)
    decode = LowLatencyLayer(rank)
    if call == "low-latency dispatch":
        return lambda: decode.dispatch(end)
    packed = decode.dispatch(end)
    end.settle()
    return lambda: decode.combine(end, packed)


def expect_end_of(rank, end, culprit, call, make_call):
    start = time.monotonic()
    with fails(rank, end, "timeout", culprit, f"{call}: rank {culprit} has died or closed"):
        make_call()
    assert time.monotonic() - start < 2
    end.close()


@pytest.mark.parametrize("call", CALLS)
@on_ranks(3)
def test_a_rank_that_closes_early_is_named_even_while_another_is_late(rank, call):
    end = open_end(rank)
    make_call = prepare(rank, end, call)
    rank.gather()
    if rank.index == 2:
        end.close()
    if rank.index == 0:
        expect_end_of(rank, end, 2, call, make_call)
    rank.gather()
    if rank.index == 1:
        expect_end_of(rank, end, 2, "", make_call)


@on_ranks(3)
def test_a_rank_that_closes_after_its_part_fails_no_slow_peer(rank):
    end, layer = open_end(rank), LowLatencyLayer(rank)
    rank.lag(1, 0.6)
    got = layer.dispatch(end, hook=True)
    if rank.index != 2:
        got.receive()
        end.settle()
        layer.arrival.check(got)
    end.close()
    rank.gather()


def test_a_killed_rank_is_named_in_every_node_though_its_forked_child_lives(pytestconfig):
    if pytestconfig.getoption("backend") != "cpu":
        pytest.skip("killing a process can harm the others that share its GPU")
    with Pool(4, "cpu") as own_pool:
        child = own_pool.run(4, open_and_fork)[3]
        try:
            own_pool.end_worker(3, kill=True)
            own_pool.run(3, call_without_rank_3)
        finally:
            os.kill(child, signal.SIGKILL)


def open_and_fork(rank):
    for call in CALLS:
        for nodes in (1, 2):
            with split_into_nodes(rank.size // nodes, "rails", "wire"):
                end = open_end(rank)
            KEPT[call, nodes] = end, prepare(rank, end, call)
    rank.gather()
    if rank.index == 3 and (child := os.fork()) != 0:
        return child
    if rank.index == 3:
        time.sleep(60)
        os._exit(0)
    return None


def call_without_rank_3(rank):
    for (call, _), (end, make_call) in KEPT.items():
        rank.gather()
        expect_end_of(rank, end, 3, call, make_call)


@pytest.mark.parametrize("call", CALLS)
@on_ranks(2)
def test_abort_from_another_thread_ends_the_wait_and_tells_the_peer(rank, call):
    end = open_end(rank)
    make_call = prepare(rank, end, call)
    if rank.index == 0:
        aborter = threading.Timer(0.2, end.comm.abort)
        aborter.start()
        start = time.monotonic()
        with fails(rank, end, "aborted", 0, "rank 0 was aborted"):
            make_call()
        rank.synchronize()
        assert time.monotonic() - start < 2
        aborter.join()
    rank.gather()
    with fails(rank, end, "aborted", 0, "rank 0 was aborted"):
        make_call()
    end.close()
    end.comm.abort()  # It has nothing left to end.


@on_ranks(2)
def test_a_rank_that_aborts_and_closes_is_named_though_its_graph_lives(rank):
    end, layer = open_end(rank), LowLatencyLayer(rank)
    replay = replayable(rank, lambda: layer.dispatch(end))
    end.settle()
    rank.gather()
    if rank.index == 1:
        end.comm.abort()
        end.close()
    else:
        # The communicator does not know of a replay, so only the stream can wait for it.
        expect_end_of(rank, end, 1, "low-latency dispatch", lambda: (replay(), rank.synchronize()))
    rank.gather()


@pytest.mark.parametrize("call", CALLS)
@on_ranks(2)
def test_an_idle_rank_that_aborts_is_named_before_it_closes(rank, call):
    end = open_end(rank)
    make_call = prepare(rank, end, call)
    rank.gather()
    if rank.index == 1:
        end.comm.abort()
    else:
        expect_end_of(rank, end, 1, call, make_call)
    rank.gather()
    end.close()


@on_ranks(1)
def test_an_idle_rank_that_aborts_makes_no_further_call(rank):
    with rank.communicator() as comm:
        comm.abort()
        with raises("aborted", 0, "make a new communicator"):
            ShuttleEnd(comm).dispatch(*Layer(rank).arguments)


@both_apis
@on_ranks(2)
def test_ctrl_c_interrupts_a_wait_for_counts(rank, api):
    with connect(rank, api, **LONG_TIMEOUT) as end:
        if rank.index == 0:
            expect_interrupt(lambda: end.dispatch(*Layer(rank).arguments))
        rank.gather()


@on_ranks(2)
def test_ctrl_c_interrupts_a_wait_that_fell_to_other_threads_or_the_gpu(rank):
    with rank.communicator(**LONG_TIMEOUT) as comm:
        got = ShuttleEnd(comm).dispatch(*Layer(rank).arguments)
        if rank.index == 0:
            expect_interrupt(lambda: (comm.combine(got.x, got.handle, sms=4), comm.synchronize()))
        rank.gather()


def expect_interrupt(call):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    presser = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    start = time.monotonic()
    presser.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        presser.join()
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - start < 2


@on_ranks(2)
def test_a_signal_whose_handler_returns_disturbs_no_wait(rank):
    heard = []
    before = signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
    with rank.communicator(**LONG_TIMEOUT) as comm:
        sender = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1))
        sender.start()
        rank.lag(1, 0.6)
        Layer(rank).round(ShuttleEnd(comm))
        sender.join()
    signal.signal(signal.SIGUSR1, before)
    assert heard == [True]


@on_ranks(2)
def test_a_signal_handler_that_makes_a_call_is_refused_and_does_not_hang(rank):
    def handler(*_):
        for ids in (layer.ids, None):  # The second would send a refusal.
            with pytest.raises(shuttle_ep.Error) as caught:
                comm.layout(ids, 4)
            heard.append(str(caught.value))
        heard.append(comm.dump())

    heard, layer = [], Layer(rank)
    before = signal.signal(signal.SIGUSR1, handler)
    with rank.communicator(**LONG_TIMEOUT) as comm:
        sender = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1))
        if rank.index == 0:
            sender.start()
        rank.lag(1, 0.8)
        layer.round(ShuttleEnd(comm))
    signal.signal(signal.SIGUSR1, before)
    if rank.index == 0:
        assert "rank 0: signal handler: the call that it interrupted is still waiting" in heard[0]
        assert len(heard) == 3, heard


@on_ranks(2)
def test_abort_after_close_ends_the_wait_of_another_thread(rank):
    def give_up():
        time.sleep(0.3)
        closer.start()  # On a GPU it waits for the call too.
        time.sleep(0.1)
        aborted.append(time.monotonic())
        end.comm.abort()

    end, aborted = open_end(rank), []
    closer, other = threading.Thread(target=end.close), threading.Thread(target=give_up)
    if rank.index == 0:
        other.start()
        with Lag() as lag:
            with pytest.raises(shuttle_ep.Error):
                end.dispatch(*Layer(rank).arguments)
            assert lag.fair_now(aborted[0]) - aborted[0] < 0.2
        other.join()
        closer.join()
    rank.gather()
    end.close()


@pytest.mark.gpu
@on_ranks(2)
def test_an_exception_leaves_the_context_at_once_and_peers_are_told(rank):
    end = open_end(rank)
    make_call = prepare(rank, end, "combine")
    if rank.index == 0:
        start = time.monotonic()
        with pytest.raises(ZeroDivisionError), end.comm:
            make_call()
            _ = 1 / 0
        assert time.monotonic() - start < 1
    rank.gather()
    if rank.index == 1:
        with fails(rank, end, "aborted", 0):
            make_call()
        end.close()


@pytest.mark.gpu
@on_ranks(2)
def test_an_orderly_exit_from_the_context_still_waits_for_the_call(rank):
    layer, end = Layer(rank), open_end(rank)
    got = end.dispatch(*layer.arguments)
    with pytest.raises(SystemExit), end.comm:
        rank.lag(1, 0.4)
        combined = end.combine(layer.run_experts(*got[:3]), got.handle)
        raise SystemExit(0)
    layer.check(got, combined)


@pytest.mark.gpu
@pytest.mark.parametrize("peer_closes", [False, True])
@on_ranks(2)
def test_a_rank_that_closes_is_named_though_its_graph_lives(rank, peer_closes):
    """Ranks that have both closed can still replay, however late one is."""
    end, layer = open_end(rank), LowLatencyLayer(rank)
    replay = replayable(rank, lambda: layer.dispatch(end))
    end.settle()
    if rank.index == 1 or peer_closes:
        end.close()
    rank.gather()
    if peer_closes:
        rank.lag(1, 1.5)
        layer.arrival.check(replay())
    elif rank.index == 0:
        expect_end_of(rank, end, 1, "low-latency dispatch", lambda: (replay(), rank.synchronize()))
    rank.gather()


@pytest.mark.parametrize("ending", ["close", "die"])
def test_a_rank_whose_port_another_socket_has_taken_is_named(killable, ending):
    workers = killable.take(2)
    port = killable.run(workers, open_and_tell_the_port)[1]
    if ending == "die":
        killable.remove(workers[1])
    else:
        killable.run(workers[1:], close_the_kept_one)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as successor:
        successor.bind(("127.0.0.1", port))
        killable.run(workers[:1], call_without_rank_1)


def open_and_tell_the_port(rank):
    end = open_end(rank)
    KEPT["alone"] = end, prepare(rank, end, "dispatch")
    (row,) = own_sockets("udp")
    return loopback_address(row)[1]


def close_the_kept_one(_):
    KEPT.pop("alone")[0].close()


def call_without_rank_1(rank):
    end, make_call = KEPT.pop("alone")
    expect_end_of(rank, end, 1, "dispatch", make_call)


@both_apis
@pytest.mark.parametrize("ranks_per_node", [2, 1])
@on_ranks(2)
def test_a_result_that_is_dropped_unreceived_holds_up_no_later_call(rank, api, ranks_per_node):
    layer = LowLatencyLayer(rank)
    with split_into_nodes(ranks_per_node), connect_low_latency(rank, api) as end:
        for _ in range(3):
            layer.dispatch(end, hook=True)
        got, combined = layer.run(end)
        layer.check(got, combined)

        out = torch.full_like(layer.x, 7)
        for _ in range(3):
            summed = layer.combine(end, got, out=out if rank.index == 0 else None, hook=True)
            if rank.index == 1:  # The peer's own result is whole.
                summed.receive()
                layer.check(got, summed.x)
            del summed
        layer.check(*layer.run(end))
        assert (out == 7).all()
