"""A call that fails on the device after the host has gone on."""

import pytest
import torch

from tests.python.harness.apis import ShuttleEnd, both_apis, connect
from tests.python.harness.failures import raises
from tests.python.harness.layer import Layer
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same

pytestmark = pytest.mark.gpu
STALL_SECONDS = 0.1  # Holds the device back until the host has queued its calls.


@pytest.mark.parametrize("cause", ["bad_expert_id", "capacity"])
@pytest.mark.parametrize("expert_major", [False, True])
@on_ranks(2)
def test_a_failed_call_leaves_poison_and_a_living_context(rank, cause, expert_major):
    def run(ids, max_rows):
        options = {"num_experts": 4, "expert_major": expert_major, "max_rows": max_rows}
        got = comm.dispatch(layer.x, ids, layer.weights, scales=layer.weights, **options)
        return got, comm.combine(got.x, got.handle, got.weights)

    layer = Layer(rank, among=range(2, 4))
    ids = layer.ids.clone()
    if cause == "bad_expert_id" and rank.index == 1:
        ids[0, 0] = 4
    with rank.communicator() as comm:
        run(layer.ids, 16)  # Its freed results would make plausible ones for the next.
        rank.synchronize()
        rank.stall(STALL_SECONDS)
        got, combined = run(ids, 3 if cause == "capacity" else 16)
        rank.synchronize()
        for tensor in (got.x, got.scales, got.weights, combined.x, combined.weights):
            assert tensor.isnan().all()
        assert expert_major or (got.expert_ids == -1).all()
        assert (got.handle.source_tokens == -1).all()
        assert got.handle.counts.tolist() == [0, 0]
        with raises(cause, 1):
            comm.synchronize()
        assert_same(layer.x, layer.all_x[rank.index], "the input")
    with rank.communicator() as comm:
        layer.round(ShuttleEnd(comm))


@both_apis
@pytest.mark.parametrize("reporter", ["call", "close"])
@on_ranks(2)
def test_the_next_call_or_else_closing_raises_the_failure(rank, api, reporter):
    layer = Layer(rank, among=range(2, 4))
    with connect(rank, api, heap_bytes=0) as end:
        got = end.dispatch(*layer.arguments, max_rows=7)
        torch.cuda.synchronize()
        assert got.x.isnan().all()
        with raises("capacity", 1, "room for 7"):
            if reporter == "call":
                layer.run(end)
            else:
                end.close()
        end.close()  # It does not raise what has been raised.
