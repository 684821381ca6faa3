"""What a low-latency call keeps alive, and what it tells autograd of its writes."""

import gc
import weakref

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import ShuttleEnd, both_apis, connect_low_latency
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.pool import on_ranks


@both_apis
@on_ranks(2)
def test_an_unrun_hook_in_a_cycle_is_collected_and_holds_up_no_later_call(rank, api):
    layer = LowLatencyLayer(rank)
    with connect_low_latency(rank, api) as end:
        for _ in range(3):
            got = layer.dispatch(end, hook=True)
            got.x.result = got
            del got
            gc.collect()
        layer.check(*layer.run(end))


@pytest.mark.parametrize("hook_is_kept", [False, True])
@on_ranks(1)
def test_a_communicator_in_a_cycle_through_an_unreceived_result_is_collected(rank, hook_is_kept):
    layer = LowLatencyLayer(rank)
    staging = shuttle_ep.staging_bytes(1, 8, 2048, 2)
    end = ShuttleEnd(shuttle_ep.Communicator(rank.group, heap_bytes=0, staging_bytes=staging))
    got = layer.dispatch(end, hook=True)
    got.x.owner = got if hook_is_kept else end
    engine = weakref.ref(end.comm._engine)
    rows = weakref.ref(got.x)
    del got, end
    for _ in range(2):  # The first hands the hook's tensors to the communicator.
        gc.collect()
    assert engine() is None
    assert rows() is None


@both_apis
@on_ranks(2)
def test_a_backward_pass_notices_that_its_saved_tensor_was_a_combines_output(rank, api):
    layer = LowLatencyLayer(rank)
    out = torch.ones_like(layer.x)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    with connect_low_latency(rank, api) as end:
        layer.combine(end, layer.dispatch(end), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
