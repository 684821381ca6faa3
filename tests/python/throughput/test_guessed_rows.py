"""A small dispatch that repeats a shape launches before the host knows its counts."""

import json

import pytest
import torch

from tests.python.harness.apis import ShuttleEnd
from tests.python.harness.failures import fails
from tests.python.harness.layer import Layer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import HEAP_BYTES
from tests.python.harness.reference import Routes, assert_same

TOKENS = 300


def bytes_past(tensor):
    """What its storage holds besides it."""
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return whole[tensor.nbytes :]


def dispatch_and_check(rank, comm, layer, alignment):
    """Returns whether this rank's results were allocated for a guess."""
    routes = Routes(layer.all_ids, layer.experts, alignment=alignment)
    order = {} if alignment is None else {"expert_major": True, "alignment": alignment}
    scales = [weights.half() for weights in layer.all_weights]
    got = comm.dispatch(*layer.arguments[:3], num_experts=4, scales=scales[rank.index], **order)
    expected = [
        (got.x, routes.received(rank.index, layer.all_x)),
        (got.scales, routes.received(rank.index, scales)),
        (got.weights, routes.received_weights(rank.index, layer.all_weights)),
        (got.handle.source_tokens, routes.received_sources(rank.index)),
    ]
    if alignment is None:
        expected.append((got.expert_ids, routes.received_ids(rank.index)))
    for tensor, values in expected:
        assert_same(tensor, values, "a result")
        assert not bytes_past(tensor).any()
    assert got.handle.host_counts == routes.deliveries[rank.index].counts.tolist()

    assert_same(comm.dispatch(layer.x, handle=got.handle).x, got.x, "the rows by its handle")
    outputs = [routes.received(peer, layer.all_x) for peer in range(rank.size)]
    assert_same(comm.combine(got.x, got.handle).x, routes.combined(rank.index, outputs), "the sums")
    return len(bytes_past(got.x)) > 0


@pytest.mark.parametrize("alignment", [None, 1, 16])
@pytest.mark.parametrize(("heap", "per_node"), [(HEAP_BYTES, 2), (0, 2), (HEAP_BYTES, 1)])
@on_ranks(2)
def test_results_are_exact_and_only_zeros_follow_them(rank, heap, per_node, alignment):
    # Which experts are chosen, and which ranks' guesses then hold.
    steps = [
        (range(2), [False, False]),  # A new shape.
        (range(4), [True, False]),
        (range(4), [True, True]),
        (range(2, 4), [True, False]),  # Rank 0 gets nothing at all.
        (range(2, 4), [True, True]),
    ]
    with split_into_nodes(per_node), rank.communicator(heap) as comm:
        comm._engine.guesses_rows = True  # On the CPU it gains nothing, and so is off.
        for seed, (among, guessed) in enumerate(steps):
            layer = Layer(rank, TOKENS, seed=seed, among=among)
            assert dispatch_and_check(rank, comm, layer, alignment) == guessed[rank.index], seed


@on_ranks(2)
def test_only_a_gpu_guesses_and_only_for_small_results(rank):
    with rank.communicator() as comm:
        for tokens, small in ((TOKENS, True), (4000, False)):
            layer = Layer(rank, tokens)
            found = [dispatch_and_check(rank, comm, layer, None) for _ in range(2)]
            assert found == [False, small and rank.on_gpu]


@on_ranks(2)
def test_a_guess_that_was_too_low_leaves_no_call_in_the_dump(rank):
    with rank.communicator() as comm:
        comm._engine.guesses_rows = True
        for among in (range(2), range(2, 4)):
            layer = Layer(rank, TOKENS, among=among)
            comm.dispatch(layer.x, layer.ids, num_experts=4)
        comm.synchronize()
        assert len(json.loads(comm.dump())["calls"]) == 4  # A plan and a dispatch for each.


@on_ranks(2)
def test_a_plan_that_fails_still_raises_in_its_call(rank):
    layer = Layer(rank, TOKENS)
    with rank.communicator() as comm:
        comm._engine.guesses_rows = True
        layer.round(ShuttleEnd(comm))
        if rank.index == 1:
            layer.ids[2, 1] = 4
        with fails(rank, ShuttleEnd(comm), "bad_expert_id", 1, "token 2 of rank 1"):
            comm.dispatch(*layer.arguments[:3], num_experts=4)
            pytest.fail("it returned")
