"""The calls that Megatron-LM makes, in its order and with its tensors' lifetimes."""

import pytest
import torch

from deep_ep import Buffer, ElasticBuffer
from deep_ep.utils import EventHandle, EventOverlap
from tests.python.harness.clients import (
    SideStream,
    distinct_ids,
    first_expert,
    late,
    scribble,
)
from tests.python.harness.draw import Draw
from tests.python.harness.layer import Layer, scaled
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same

SHARDS, LOCAL, TOPK, EXPERTS = 2, 2, 2, 4  # Each expert is split over two ranks.


class Exchange:
    """The process's one buffer, which is dropped for a larger one whenever a call needs that."""

    def __init__(self, rank, overlapped):
        self.rank, self.overlapped = rank, overlapped
        self.buffer, self.buffers_made = None, 0

    def replace(self, buffer):
        self.buffer = buffer
        self.buffers_made += 1

    def finish(self, results):
        if self.overlapped:
            results[-1].current_stream_wait()
        return results[:-1]


class V1(Exchange):
    def dispatch(self, x, ids, weights, experts):
        buffer = self._buffer_for(x)
        per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
            ids, experts, **self._streams()
        )
        results = buffer.dispatch(
            x,
            topk_idx=ids,
            topk_weights=weights,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            **self._streams() | {"previous_event": event},
        )
        return self.finish(results)

    def dispatch_again(self, x, handle):
        return self.finish(self._buffer_for(x).dispatch(x, handle=handle, **self._streams()))[0]

    def combine(self, x, handle, weights=None):
        buffer = self._buffer_for(x)
        return self.finish(buffer.combine(x, handle, topk_weights=weights, **self._streams()))

    def _streams(self):
        return {
            "previous_event": EventOverlap(EventHandle()) if self.overlapped else None,
            "async_finish": self.overlapped,
            "allocate_on_comm_stream": self.overlapped,
        }

    def _buffer_for(self, x):
        group, shape = self.rank.group, (2 * x.shape[1], self.rank.size)
        configs = Buffer.get_dispatch_config(shape[1]), Buffer.get_combine_config(shape[1])
        nvl = max(config.get_nvl_buffer_size_hint(*shape) for config in configs)
        rdma = max(config.get_rdma_buffer_size_hint(*shape) for config in configs)
        old = self.buffer
        if (
            old is None
            or old.group != group
            or old.num_nvl_bytes < nvl
            or old.num_rdma_bytes < rdma
        ):
            self.replace(Buffer(group, nvl, rdma))
        return self.buffer


class V2(Exchange):
    """A handle stays with its buffer, so an outgrown one lives on beside the new one."""

    def dispatch(self, x, ids, weights, experts):
        shape = {"num_max_tokens_per_rank": len(x), "hidden": x.shape[1], "num_topk": ids.shape[1]}
        size = ElasticBuffer.get_buffer_size_hint(self.rank.group, **shape)
        old = self.buffer
        if old is None or old.num_bytes < size or old.num_max_tokens_per_rank < len(x):
            self.replace(ElasticBuffer(self.rank.group, size, deterministic=True, **shape))
        results = self.buffer.dispatch(
            x,
            topk_idx=ids,
            topk_weights=weights,
            num_experts=experts,
            num_max_tokens_per_rank=len(x),
            expert_alignment=1,
            **self._streams(),
        )
        *got, handle = self.finish(results)
        return *got, handle.num_recv_tokens_per_expert_list, (self.buffer, handle)

    def dispatch_again(self, x, saved):
        buffer, handle = saved
        options = {"num_sms": handle.num_sms, **self._streams()}
        return self.finish(buffer.dispatch(x, handle=handle, **options))[0]

    def combine(self, x, saved, weights=None):
        buffer, handle = saved
        options = {"num_sms": handle.num_sms, **self._streams()}
        return self.finish(buffer.combine(x, handle=handle, topk_weights=weights, **options))

    def _streams(self):
        return {
            "previous_event": self.buffer.capture() if self.overlapped else None,
            "async_with_compute_stream": self.overlapped,
            "allocate_on_comm_stream": self.overlapped,
        }


def sharded_layer(rank, tokens, hidden, seed):
    """A token goes to every shard of its experts, unless the router has dropped that choice."""
    ids = torch.cat(distinct_ids(rank, [tokens] * rank.size, TOPK, EXPERTS, seed))[:, :, None]
    shards = torch.arange(SHARDS, device=rank.device)
    dropped = Draw(rank.device, seed + 100).chance(0.25, *ids.shape)
    ids = ((ids // LOCAL * SHARDS + shards) * LOCAL + ids % LOCAL).masked_fill_(dropped, -1)
    ids = ids.flatten(1).split(tokens)
    return Layer(rank, tokens, hidden, TOPK * SHARDS, EXPERTS * SHARDS, seed, ids=ids)


def weight_gradients(x, gradient, ids, first):
    """Sums of small integers, and so exact."""
    products = (x.float() * gradient.float()).sum(1, keepdim=True)
    return torch.where(ids >= 0, (1 + (ids + first) % 3) * products, 0) + 0


def free_storage(rank, tensor):
    """What the overlapped schedule does to a step's input, as soon as the step is queued."""
    if rank.on_gpu:
        tensor.record_stream(torch.cuda.current_stream())
    tensor.untyped_storage().resize_(0)


def train(rank, exchange, side, layer, seed):
    """One layer and micro-batch. It stops after the forward pass, the backward pass and checks."""
    inputs = late(rank, layer.x), late(rank, layer.ids), late(rank, layer.weights)
    side.fork()
    with side.using(*inputs):
        x, ids, weights, counts, handle = exchange.dispatch(*inputs, layer.experts)
    side.join(x, ids, weights)
    permuted = late(rank, x)
    free_storage(rank, x)
    output = layer.run_experts(permuted, ids, weights)
    side.fork()
    with side.using():
        combined, _ = exchange.combine(output, handle)
        free_storage(rank, output)
    scribble(permuted)
    side.join(combined)
    yield

    draw, first = Draw(rank.device, seed), first_expert(rank, layer)
    all_gradients = draw.integers(-2, 2, rank.size, *layer.x.shape).bfloat16().unbind()
    gradient = all_gradients[rank.index]
    arrived = exchange.dispatch_again(late(rank, gradient), handle)
    x_gradient, weight_gradient = exchange.combine(
        layer.run_experts(arrived, ids, weights),
        handle,
        weight_gradients(permuted, arrived, ids, first),
    )
    del handle
    yield

    assert counts == layer.routes.deliveries[rank.index].counts.tolist()
    layer.check_rows(permuted, ids, weights)
    assert_same(combined, layer.result, "the layer's result")
    assert_same(arrived, layer.routes.received(rank.index, all_gradients), "received gradients")
    assert_same(x_gradient, scaled(gradient, layer.ids, layer.weights, 0), "the gradient of x")
    expected = weight_gradients(layer.x, gradient, layer.ids, 0)
    assert_same(weight_gradient, expected, "the gradient of the weights")
    yield


@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize("version", ["V1", "V2"])
@on_ranks(4)
def test_handles_serve_a_pipelines_backward_passes_while_the_buffer_grows(
    rank, version, overlapped
):
    exchange, side = {"V1": V1, "V2": V2}[version](rank, overlapped), SideStream(rank)
    # Three micro-batches of two layers. The second is larger, and finds the first's handles live.
    shapes = [(24, 256)] * 2 + [(40, 512)] * 2 + [(7, 256)] * 2
    passes = [
        train(rank, exchange, side, sharded_layer(rank, *shape, seed), 200 + seed)
        for seed, shape in enumerate(shapes)
    ]
    # Forward for the first; then forward for the next, layer by layer beside a backward pass.
    schedule = (0, 1, 2, 1, 3, 0, 4, 3, 5, 2, 5, 4)
    for index in schedule:
        next(passes[index])
    for checks in passes:
        assert len(list(checks)) == 1
    assert exchange.buffers_made == 2
