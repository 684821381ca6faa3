"""Memory is not reused while a stream still needs it."""

import pytest
import torch

import deep_ep
from tests.python.harness.apis import DeepEnd, ShuttleEnd, both_apis, connect
from tests.python.harness.layer import Layer
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import HEAP_BYTES, MIB
from tests.python.harness.reference import assert_same

pytestmark = pytest.mark.gpu
both_ways = pytest.mark.parametrize("heap", [0, HEAP_BYTES], ids=["window", "heap"])


@both_ways
@on_ranks(2)
def test_a_call_after_an_event_spares_a_block_that_a_slow_kernel_still_reads(rank, heap):
    layer = Layer(rank, 512)
    other = -layer.x
    with rank.buffer(heap) as buffer:
        got, _ = layer.round(DeepEnd(buffer, rank))
        handle, output = got.handle, layer.run_experts(*got[:3])
        for on_comm_stream in (False, True, False):
            # Blocks of just the sizes that the calls below ask for.
            victims = [buffer.dispatch(layer.x, handle)[0], layer.received.clone(), other.clone()]
            options = {
                "previous_event": deep_ep.Buffer.capture(),
                "async_finish": True,
                "allocate_on_comm_stream": on_comm_stream,
            }
            rank.stall(0.02)
            copies = [victim.clone() for victim in victims]
            del victims
            received = buffer.dispatch(other, handle, **options)[0]
            combined, _, event = buffer.combine(output, handle, **options)
            event.current_stream_wait()
            for copy, value in zip(copies, (layer.received, layer.received, other), strict=True):
                assert_same(copy, value, "what the slow kernel read")
            assert_same(received, -layer.received, "received rows")
            assert_same(combined, layer.result, "the layer's result")


@on_ranks(2)
def test_a_host_that_runs_ahead_keeps_the_heap(rank):
    layer = Layer(rank, 512)  # Its rows take about 3 MiB.
    inputs = [layer.x, -layer.x]
    with rank.communicator(16 * MIB) as comm:
        handle = layer.round(ShuttleEnd(comm))[0].handle
        copies = [torch.empty_like(layer.received) for _ in range(13)]
        rank.synchronize()
        rank.stall(0.05)
        for i, copy in enumerate(copies[:-1]):
            rows = comm.dispatch(inputs[i % 2], handle=handle).x
            assert comm.in_heap(rows)
            event = torch.cuda.current_stream().record_event()
            rank.stall(0.002)
            copy.copy_(rows)
            del rows
        # This one overtakes the last copy, and so must not get its block.
        copies[-1].copy_(comm.dispatch(inputs[0], handle=handle, after=event).x)
        for i, copy in enumerate(copies):
            assert_same(copy, -layer.received if i % 2 else layer.received, f"the rows of call {i}")
        rank.synchronize()
        assert comm.in_heap(comm.dispatch(layer.x, handle=handle, after=event).x)


@on_ranks(2)
def test_a_freed_heap_block_is_spared_whichever_stream_the_caller_uses(rank):
    layer = Layer(rank, 512)
    other = -layer.x
    with rank.communicator() as comm:
        handle = layer.round(ShuttleEnd(comm))[0].handle
        rank.synchronize()
        # PyTorch deals out 32 streams in turn, so one of these is any that the library took.
        for _ in range(32):
            with torch.cuda.stream(torch.cuda.Stream()):
                victim = comm.dispatch(layer.x, handle=handle).x
                copy = torch.empty_like(victim)
                event = torch.cuda.current_stream().record_event()
                rank.stall(0.005)
                copy.copy_(victim)
                del victim
                comm.dispatch(other, handle=handle, after=event)
            rank.synchronize()
            assert_same(copy, layer.received, "what the slow kernel read")


@both_ways
@on_ranks(2)
def test_inputs_may_be_dropped_right_after_an_asynchronous_call(rank, heap):
    def scribble(*likes):
        return [torch.full_like(like, 3) for like in likes for _ in range(4)]

    layer = Layer(rank, 512)
    with rank.communicator(heap) as comm:
        for _ in range(2):  # In the first pass, loading a kernel may wait for the call.
            rank.lag(1, 0.02)  # Rank 0's call is still waiting when its inputs go.
            inputs = [tensor.clone() for tensor in layer.arguments[:3]]
            got = comm.dispatch(*inputs, num_experts=4, max_rows=1024, wait=False)
            del inputs
            scribble(*layer.arguments[:3])
            got.wait()
            assert_same(got.x[: len(layer.received)], layer.received, "received rows")

            output = layer.run_experts(got.x, got.expert_ids, got.weights)
            rank.lag(1, 0.02)
            combined = comm.combine(output, got.handle, bias=layer.x * 0, wait=False)
            del output
            scribble(got.x, layer.x)
            combined.wait()
            assert_same(combined.x, layer.result, "the layer's result")


@both_apis
@on_ranks(2)
def test_a_call_follows_the_callers_work_on_the_communication_stream(rank, api):
    layer = Layer(rank, 512)
    with connect(rank, api) as end:
        handle = layer.round(end)[0].handle  # After this the stream is known to be idle.
        output = layer.run_experts(*end.dispatch(*layer.arguments)[:3])
        late = torch.zeros_like(output)
        rank.synchronize()
        with torch.cuda.stream(
            end.comm.stream if api == "shuttle_ep" else end.buffer.get_comm_stream()
        ):
            rank.stall(0.02)
            late.copy_(output)
        assert_same(end.combine(late, handle), layer.result, "the layer's result")


@on_ranks(2)
def test_a_call_follows_its_own_copy_of_an_input_on_the_communication_stream(rank):
    layer = Layer(rank, 512)
    with rank.buffer() as buffer:
        handle = layer.round(DeepEnd(buffer, rank))[0].handle
        for sign in (1, -1, 1):
            rank.synchronize()
            buffer.dispatch(layer.x, handle)  # After this the stream is known to be idle.
            rank.stall(0.02)
            strided = (sign * layer.x).t().contiguous().t()
            received = buffer.dispatch(strided, handle, allocate_on_comm_stream=True)[0]
            assert_same(received, sign * layer.received, "received rows")
