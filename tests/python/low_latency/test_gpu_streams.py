"""What a low-latency call holds, and what it leaves free, while a peer is held back."""

import pytest
import torch

from tests.python.harness.apis import both_apis, connect_low_latency
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same
from tests.python.harness.whole_gpu import fills_the_gpu

pytestmark = pytest.mark.gpu


def before_the_peer(rank, call, meanwhile):
    """Rank 1 makes the call only after rank 0 has made it and then done `meanwhile`."""
    rank.synchronize()
    rank.gather()
    if rank.index == 1:
        rank.gather()
        return call()
    result = call()
    meanwhile()
    rank.gather()
    return result


@on_ranks(1)
def test_the_kernel_that_needs_every_sm_leaves_room_for_nothing_else(rank):
    assert fills_the_gpu(seconds=2)
    assert not fills_the_gpu(seconds=0.02, extra_blocks=1)


@both_apis
@on_ranks(2)
def test_a_kernel_that_needs_every_sm_runs_between_a_send_and_its_hook(rank, api):
    def take_every_sm():
        """It follows the send on its stream, so the send must have ended too."""
        assert fills_the_gpu(seconds=2), "some SM is still held"
        torch.cuda.synchronize()

    layer = LowLatencyLayer(rank, 128, 128, "plain", hidden=7168, topk=8, experts=16)
    with connect_low_latency(rank, api, 128, 7168, 8) as end:
        layer.round(end, hook=True)
        got = before_the_peer(rank, lambda: layer.dispatch(end, hook=True), take_every_sm)
        got.receive()
        combined = before_the_peer(rank, lambda: layer.combine(end, got, hook=True), take_every_sm)
        combined.receive()
        end.settle()
        layer.check(got, combined.x)


@both_apis
@on_ranks(2)
def test_the_host_never_waits(rank, api):
    def still_waiting():
        assert not torch.cuda.current_stream().query()

    layer = LowLatencyLayer(rank, fp8="plain")
    with connect_low_latency(rank, api) as end:
        for options in ({}, {"hook": True}, {"wait": False}):
            layer.round(end, **options)  # Loading a kernel may wait for those that are running.
            results = before_the_peer(rank, lambda o=options: layer.run(end, **o), still_waiting)
            layer.check(*results)


@both_apis
@on_ranks(2)
def test_a_hook_receives_on_the_stream_of_its_call(rank, api):
    layers = [LowLatencyLayer(rank, seed=seed).prepared() for seed in range(2)]
    side = torch.cuda.Stream()
    with connect_low_latency(rank, api) as end:
        for layer in layers:  # The first pass loads the kernels.
            output = layer.output
            rank.synchronize()
            rank.lag(1, 0.02)
            with torch.cuda.stream(side):
                got = layer.dispatch(end, hook=True)
            got.receive()
            with torch.cuda.stream(side):
                layer.arrival.check(got)
            layer.check(got, layer.combine(end, got, output).x)


@on_ranks(2)
def test_inputs_may_be_dropped_right_after_an_asynchronous_call(rank):
    def scribble(*likes):
        return [torch.full_like(like, 3) for like in likes for _ in range(4)]

    layer = LowLatencyLayer(rank, 64, 64).prepared()
    output = layer.output
    with connect_low_latency(rank, "shuttle_ep", 64) as end:
        comm = end.comm
        for _ in range(2):  # In the first pass, loading a kernel may wait for the call.
            rank.lag(1, 0.02)  # Rank 0's combine is still behind its dispatch when its inputs go.
            got = comm.low_latency_dispatch(
                layer.x.clone(), layer.ids.clone(), num_experts=4, max_tokens=64, wait=False
            )
            combined = comm.low_latency_combine(
                output.clone(),
                got.handle,
                layer.weights.clone(),
                expert_ids=layer.ids.clone(),
                wait=False,
            )
            del got
            scribble(layer.x, layer.ids, layer.weights, output)
            combined.wait()
            assert_same(combined.x, layer.result, "the layer's result")
