"""A forked child, such as a data loader's worker, leaves what is its parent's alone."""

import gc
import os
import signal

import pytest

import deep_ep
from tests.python.harness.apis import DeepEnd, both_apis, connect
from tests.python.harness.failures import raises
from tests.python.harness.layer import Layer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import HEAP_BYTES


def start_child(action):
    if (child := os.fork()) == 0:
        signal.alarm(10)
        status = 1
        try:
            action()
            status = 0
        finally:
            os._exit(status)
    return child


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def in_a_child(action):
    return status_of(start_child(action))


@pytest.mark.parametrize("ranks_per_node", [2, 1])
@on_ranks(2)
def test_a_childs_collector_destroys_no_buffer(rank, ranks_per_node):
    layer = Layer(rank, 512)
    with split_into_nodes(ranks_per_node):
        cycle = [DeepEnd(deep_ep.Buffer(rank.group, HEAP_BYTES), rank)]
    cycle += [cycle, layer.round(cycle[0])]
    gc.disable()
    try:
        del cycle
        assert in_a_child(gc.collect) == 0
        (end,) = [one for one in gc.get_objects() if type(one) is DeepEnd]
    finally:
        gc.enable()
    rank.gather()
    layer.round(end)


@both_apis
@on_ranks(2)
def test_a_child_can_neither_call_nor_abort_nor_close(rank, api):
    def meddle():
        with raises("invalid_argument", rank.index, "belongs to the parent process"):
            (end.comm if api == "shuttle_ep" else end.buffer._engine).synchronize()
        if not rank.on_gpu:  # PyTorch itself refuses CUDA there.
            with raises("invalid_argument", rank.index, "belongs to the parent process"):
                end.dispatch(*layer.arguments)
        if api == "shuttle_ep":
            end.comm.abort()
        end.close()

    layer = Layer(rank)
    with connect(rank, api) as end:
        assert in_a_child(meddle) == 0
        layer.round(end)


def test_a_child_reads_the_results_that_it_inherits_and_its_writes_are_its_own(killable):
    killable.run(killable.take(2), overwrite_in_a_child)


def overwrite_in_a_child(rank):
    def overwrite():
        layer.check_dispatch(got)
        got.x.fill_(7)

    layer = Layer(rank)
    with connect(rank, "shuttle_ep") as end:
        got, _ = layer.round(end)
        assert end.comm.in_heap(got.x)
        assert in_a_child(overwrite) == 0
        layer.check_dispatch(got)
    assert in_a_child(overwrite) == 0
    layer.check_dispatch(got)


@pytest.mark.parametrize("then", ["dispatch", "close"])
def test_a_childs_results_stay_as_they_were_at_the_fork(killable, then):
    killable.run(killable.take(2), move_on_in_the_parent, then)


def move_on_in_the_parent(rank, then):
    def check_later():
        os.read(reader, 1)
        layer.check_dispatch(got)

    layer = Layer(rank)
    reader, writer = os.pipe()
    with connect(rank, "shuttle_ep") as end:
        got, _ = layer.round(end)
        child = start_child(check_later)
        got = None
        if then == "dispatch":
            Layer(rank, seed=1).round(end)
    os.write(writer, b".")
    assert status_of(child) == 0
    os.close(reader)
    os.close(writer)
