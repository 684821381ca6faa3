"""A call that fails on the GPU after it has returned: the error comes before any of its results."""

import ctypes
import gzip
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import ShuttleEnd, both_apis, connect_low_latency
from tests.python.harness.failures import default_async_errors, raises
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same

STALL_SECONDS = 0.1  # Holds the device back until the host has queued its calls.


def spoilt(layer):
    layer.ids[0, 0] = layer.experts
    return layer


def calls_of(rank, end):
    """Each makes a call that fails on the device, and gives a tensor that the call writes."""
    good, layer = Layer(rank), spoilt(Layer(rank))
    decode, bad_decode = LowLatencyLayer(rank), spoilt(LowLatencyLayer(rank))
    decode.run(end)  # A kernel that is loaded at its first launch would make the host wait.
    good.run(end, max_rows=8)

    def after_failed_dispatch(wait):
        got = end.dispatch(*layer.arguments, 8, wait)
        return end.combine(got.x, got.handle, wait)

    def with_hook():
        got = bad_decode.dispatch(end, hook=True)
        got.receive()
        return got.counts

    def low_latency_combine():
        got = decode.dispatch(end)
        return end.low_latency_combine(got.x, bad_decode.ids, decode.weights, got.handle).x

    return {
        "dispatch": lambda: end.dispatch(*layer.arguments, 8).ids,
        "combine": lambda: after_failed_dispatch(True),
        "asynchronous": lambda: after_failed_dispatch(False),
        "low-latency dispatch": lambda: bad_decode.dispatch(end).counts,
        "hook": with_hook,
        "low-latency combine": low_latency_combine,
    }


@pytest.mark.gpu
@both_apis
@pytest.mark.parametrize(
    "call",
    ["dispatch", "combine", "asynchronous", "low-latency dispatch", "hook", "low-latency combine"],
)
@on_ranks(1)
def test_no_result_reaches_the_host_and_the_error_comes_once(rank, api, call):
    seen = []
    with default_async_errors(), connect_low_latency(rank, api) as end:
        make_call = calls_of(rank, end)[call]
        rank.stall(STALL_SECONDS)
        with raises("bad_expert_id", 0, "has expert id 4"):
            seen.append(make_call().tolist())
        time.sleep(0.15)  # A second error would arrive here, and closing would raise a third.
    assert seen == []
    with connect_low_latency(rank, api) as end:
        Layer(rank).round(end)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["synchronize", "close"])
@on_ranks(1)
def test_a_wait_in_shuttle_raises_it_once(rank, way):
    with default_async_errors(), connect_low_latency(rank, "shuttle_ep") as end:
        make_call = calls_of(rank, end)["low-latency dispatch"]
        rank.stall(STALL_SECONDS)
        with raises("bad_expert_id", 0):
            make_call()
            getattr(end.comm, way)()
        time.sleep(0.15)


@pytest.mark.gpu
@on_ranks(1)
def test_only_the_thread_that_made_the_call_gets_it(rank):
    def read():
        with raises("bad_expert_id", 0):
            rank.stall(STALL_SECONDS)
            make_call().tolist()

    with default_async_errors(), connect_low_latency(rank, "shuttle_ep") as end:
        make_call = calls_of(rank, end)["low-latency dispatch"]  # This thread's calls all succeed.
        with ThreadPoolExecutor(1) as other:
            other.submit(read).result()
        time.sleep(0.15)


@pytest.mark.gpu
@pytest.mark.parametrize("ended", [False, True], ids=["idle", "ended"])
@on_ranks(1)
def test_the_main_thread_gets_it_for_a_worker_that_has_handed_its_result_on(rank, ended):
    with (
        default_async_errors(),
        connect_low_latency(rank, "shuttle_ep") as end,
        ThreadPoolExecutor(1) as other,
    ):
        make_call = calls_of(rank, end)["low-latency dispatch"]
        rank.stall(STALL_SECONDS)
        counts = other.submit(make_call).result()
        if ended:
            other.shutdown()
        with raises("bad_expert_id", 0):
            counts.tolist()


@pytest.mark.gpu
@on_ranks(2)
def test_an_abort_from_another_thread_is_raised_in_the_one_that_waits_for_the_result(rank):
    with default_async_errors(), connect_low_latency(rank, "shuttle_ep", timeout=5) as end:
        if rank.index == 0:
            aborter = threading.Timer(0.2, end.comm.abort)
            aborter.start()
            with raises("aborted", 0):
                LowLatencyLayer(rank).dispatch(end).counts.tolist()
            aborter.join()
        rank.gather()


@pytest.mark.gpu
def test_an_abort_from_a_signal_handler_is_raised_in_the_code_that_it_interrupted(killable):
    killable.run(killable.take(2), abort_on_a_signal)


def abort_on_a_signal(rank):
    with default_async_errors(), connect_low_latency(rank, "shuttle_ep", timeout=5) as end:
        if rank.index == 0:
            before = signal.signal(signal.SIGUSR2, lambda *_: end.comm.abort())
            with raises("aborted", 0):
                counts = LowLatencyLayer(rank).dispatch(end).counts
                signal.raise_signal(signal.SIGUSR2)
                counts.tolist()
            signal.signal(signal.SIGUSR2, before)
        rank.gather()


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True], ids=["queued", "waiting between calls"])
@on_ranks(2)
def test_a_failure_in_the_backward_pass_is_raised_in_the_thread_of_the_forward_pass(rank, waits):
    layer = Layer(rank)
    x = layer.x.requires_grad_()
    with default_async_errors(), rank.communicator(timeout=5) as comm:
        for last in (False, True):
            got = shuttle_ep.dispatch(comm, x, layer.ids, num_experts=4)
            if waits:
                got.x.register_hook(lambda _: torch.cuda.current_stream().synchronize())
            loss = shuttle_ep.combine(comm, got.x, got.handle).x.sum()
            if not last:
                loss.backward()
        comm.synchronize()
        rank.gather()
        if rank.index == 1:
            comm.close()
        else:
            with raises("timeout", 1, "has died or closed"):
                loss.backward()
                x.grad.tolist()
            time.sleep(0.15)
        rank.gather()


@pytest.mark.gpu
@on_ranks(1)
def test_a_caller_who_polls_gets_poison_and_then_the_error(rank):
    layer = spoilt(Layer(rank))
    with default_async_errors(), rank.communicator(async_errors=False) as comm:
        got = ShuttleEnd(comm).dispatch(*layer.arguments, 8)
        assert_same(got.ids, torch.full_like(got.ids, -1), "the ids")
        with raises("bad_expert_id", 0):
            comm.synchronize()


def make_pending():
    from shuttle_ep import _async_errors

    raiser = _async_errors.raiser_of(shuttle_ep.Error("the text", "timeout", 3))
    thread = ctypes.c_ulong(threading.get_ident())
    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(raiser))


def make_pending_in_a_handler():
    try:
        raise KeyError
    except KeyError:
        make_pending()


def make_pending_in_a_finalizer():
    type("Garbage", (), {"__del__": lambda _: make_pending()})()


@pytest.mark.parametrize(
    "trigger", [make_pending, make_pending_in_a_handler, make_pending_in_a_finalizer]
)
def test_a_pending_error_is_an_ordinary_one_wherever_it_arrives(trigger):
    with raises("timeout", 3, "the text") as caught:
        trigger()
        time.sleep(0.01)
    assert type(caught.value) is shuttle_ep.Error
    assert pickle.loads(pickle.dumps(caught.value)).culprit == 3


def test_a_process_that_must_end_first_writes_out_its_files(killable, tmp_path):
    (worker,) = killable.take(1)
    killable.run([worker], write_and_end, tmp_path)
    assert killable.exit_status(worker, 10) == 70
    assert (tmp_path / "answers").read_text() == "answer\n" * 20
    with gzip.open(tmp_path / "answers.gz") as packed:
        assert packed.read(6) == b"answer"


def write_and_end(rank, folder):
    from shuttle_ep import _async_errors

    with open(folder / "answers", "w") as plain, gzip.open(folder / "answers.gz", "wb") as packed:
        plain.write("answer\n" * 20)
        packed.write(b"answer")
        _async_errors.flush_files()
        rank.report()
        os._exit(70)
