"""Tensors whose values are not what lies at their address."""

import pytest
import torch
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tests.python.harness.apis import both_apis, connect_low_latency
from tests.python.harness.failures import raises
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same


def pending(tensor):
    """As a functional collective gives it."""
    return functional.AsyncCollectiveTensor(tensor.clone())


def negated(tensor):
    return torch._neg_view(-tensor)


def with_storage_of(fraction):
    def shrink(tensor):
        """A view that starts inside its storage, so that its address is not even null."""
        whole = tensor.new_zeros(64 + tensor.numel())
        view = whole.as_strided(tensor.shape, tensor.stride(), 64)
        whole.untyped_storage().resize_(int(whole.nbytes * fraction))
        return view

    return shrink


@pytest.mark.parametrize("api", ["shuttle_ep", "deep_ep", "elastic"])
@on_ranks(2)
def test_a_bias_from_a_functional_collective_is_added(rank, api):
    layer = Layer(rank)
    x, ids, weights, experts = layer.arguments
    bias = functional.all_reduce(torch.full_like(x, 1 + rank.index), "sum", rank.group)
    if api == "elastic":
        with rank.elastic_buffer(num_max_tokens_per_rank=4) as buffer:
            *got, handle, _ = buffer.dispatch(x, ids, weights, num_experts=experts)
            combined = buffer.combine(layer.run_experts(*got), handle, bias=bias)[0]
    else:
        with connect_low_latency(rank, api) as end:
            got = end.dispatch(*layer.arguments)
            rows = layer.run_experts(*got[:3])
            if api == "shuttle_ep":
                combined = end.comm.combine(rows, got.handle, bias=bias).x
            else:
                combined = end.buffer.combine(rows, got.handle, bias=bias)[0]
    assert_same(combined, layer.result + 3, "the sums with their bias")


@both_apis
@pytest.mark.parametrize("disguise", [pending, negated])
@on_ranks(2)
def test_every_input_is_read_for_its_values(rank, api, disguise):
    layer, decode = Layer(rank), LowLatencyLayer(rank)
    with connect_low_latency(rank, api) as end:
        got = end.dispatch(*map(disguise, layer.arguments[:3]), layer.experts)
        layer.check(got, end.combine(disguise(layer.run_experts(*got[:3])), got.handle))

        x, ids, weights = map(disguise, decode.arguments[:3])
        packed = end.low_latency_dispatch(x, ids, decode.experts, decode.max_tokens)
        rows = disguise(decode.run_experts(packed))
        decode.check(packed, end.low_latency_combine(rows, ids, weights, packed.handle).x)


@pytest.mark.parametrize("disguise", [pending, negated])
@on_ranks(2)
def test_scales_are_read_for_their_values(rank, disguise):
    layer = Layer(rank)
    with rank.communicator() as comm:
        got = comm.dispatch(layer.x, layer.ids, num_experts=4, scales=disguise(layer.weights))
    assert_same(got.scales, layer.routes.received(rank.index, layer.all_weights), "the scales")


@pytest.mark.parametrize("fraction", [0, 0.5], ids=["freed", "shrunk"])
@on_ranks(2)
def test_a_tensor_that_has_lost_its_storage_is_refused_by_name(rank, fraction):
    layer, spoil = LowLatencyLayer(rank), with_storage_of(fraction)
    x, ids, weights, experts = layer.arguments
    with connect_low_latency(rank, "shuttle_ep") as end:
        comm, packed = end.comm, layer.dispatch(end)
        got = comm.dispatch(x, ids, weights, num_experts=experts)
        routing, decoding = {"num_experts": experts}, {"num_experts": experts, "max_tokens": 8}
        calls = [
            ("x", lambda: comm.dispatch(spoil(x), ids, **routing)),
            ("x", lambda: comm.dispatch(spoil(x.t().contiguous().t()), ids, **routing)),
            ("x", lambda: comm.dispatch(spoil(x), handle=got.handle)),
            ("ids", lambda: comm.dispatch(x, spoil(ids), **routing)),
            ("ids", lambda: comm.layout(spoil(ids), experts)),
            ("weights", lambda: comm.dispatch(x, ids, spoil(weights), **routing)),
            ("scales", lambda: comm.dispatch(x, ids, scales=spoil(weights), **routing)),
            ("x", lambda: comm.combine(spoil(got.x), got.handle)),
            ("weights", lambda: comm.combine(got.x, got.handle, spoil(got.weights))),
            ("bias", lambda: comm.combine(got.x, got.handle, bias=spoil(x))),
            ("x", lambda: comm.low_latency_dispatch(spoil(x), ids, **decoding)),
            ("x", lambda: comm.low_latency_combine(spoil(packed.x), packed.handle, weights)),
            ("weights", lambda: comm.low_latency_combine(packed.x, packed.handle, spoil(weights))),
            ("out", lambda: layer.combine(end, packed, out=spoil(x))),
        ]
        for name, call in calls:
            with raises("invalid_argument", rank.index, f"{name} needs", "of its storage"):
                call()
        layer.check(*layer.run(end))


@on_ranks(2)
def test_a_tensor_that_has_no_plain_values_is_refused_by_name(rank):
    layer = LowLatencyLayer(rank)
    x, ids, _, experts = layer.arguments
    distributed = DTensor.from_local(x, DeviceMesh.from_group(rank.group, rank.device.type))
    with connect_low_latency(rank, "shuttle_ep") as end:
        comm, packed = end.comm, layer.dispatch(end)
        got = comm.dispatch(x, ids, num_experts=experts)

        def with_bias(bias):
            return comm.combine(got.x, got.handle, bias=bias).x

        calls = {
            "a bias is a DTensor": lambda: with_bias(distributed),
            "a bias has no memory": lambda: with_bias(x.to_sparse()),
            "a bias has no memory of its own": lambda: torch.vmap(with_bias)(x[None]),
            "out is a AsyncCollectiveTensor": lambda: layer.combine(end, packed, out=pending(x)),
            "out is a negated view": lambda: layer.combine(end, packed, out=negated(x)),
        }
        for text, call in calls.items():
            with raises("invalid_argument", rank.index, text):
                call()
        layer.check(*layer.run(end))


@both_apis
@pytest.mark.parametrize("freed", ["rows", "out", "weights", "dropped"])
@on_ranks(1)
def test_a_storage_that_is_freed_between_a_send_and_its_receive_is_an_error(rank, api, freed):
    layer = LowLatencyLayer(rank)
    out = torch.empty_like(layer.x)
    with connect_low_latency(rank, api) as end:
        sent = layer.dispatch(end, hook=freed == "rows")
        tensor = {"rows": sent.x, "weights": layer.weights}.get(freed, out)
        if freed != "rows":
            sent = layer.combine(end, sent, out=out, hook=True)
        rank.synchronize()
        tensor.untyped_storage().resize_(0)
        with raises("invalid_argument", 0, "] tensor was freed or replaced after the send"):
            if freed == "dropped":
                del sent
                layer.dispatch(end)
            else:
                sent.receive()
