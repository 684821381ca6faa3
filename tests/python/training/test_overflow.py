"""`overflow="drop"`: a row that does not fit is as if its id had been -1, and sets a flag."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shuttle_ep
from tests.python.harness.dropping import kept_ids
from tests.python.harness.exact_batch import EXPERTS, Batch, Gains, gain
from tests.python.harness.failures import raises
from tests.python.harness.graphs import replayable
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks

ORDERS = [{"expert_major": False}, {"expert_major": True}, {"expert_major": True, "alignment": 4}]
LIMITS = [(64, 64, 64, 64), (64, 64, 7, 64), (11, 0, 14, 5)]
FULL, LIGHT = (9, 17), (2, 1)  # Tokens, of which only the second always fit the layers below.


def dropping_layer(rank, comm):
    options = {"max_rows": 26, "alignment": 2, "overflow": "drop"}
    return shuttle_ep.ExpertParallel(comm, Gains(rank), EXPERTS, **options)


def dropped_result(batch):
    return batch.result(kept_ids(batch.all_ids, EXPERTS, (26, 26), alignment=2)[batch.own])


def weighted_sums(rank, comm, got, partial_sums=True, alignment=1):
    if got.expert_ids is None:
        counts = (got.handle.counts + alignment - 1) // alignment * alignment
        y, factors = Gains(rank)(got.x, counts), got.weights
    else:
        experts = got.expert_ids + comm.local_experts(EXPERTS)[0]
        y, factors = got.x, (gain(experts) * got.weights).sum(1)
    return comm.combine(y, got.handle, factors=factors, partial_sums=partial_sums).x


@pytest.mark.parametrize("partial_sums", [True, False])
@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_results_and_gradients_are_those_of_the_kept_ids(rank, ranks_per_node, partial_sums):
    batch = Batch(rank)
    with split_into_nodes(ranks_per_node, network="wire"), rank.communicator() as comm:
        for order in ORDERS:
            for limits in LIMITS:
                kept = kept_ids(batch.all_ids, EXPERTS, limits, **order)
                options = {"num_experts": EXPERTS, "max_rows": limits[rank.index], **order}
                for recording in (False, True):
                    with torch.set_grad_enabled(recording):
                        got = comm.dispatch(*batch.inputs, **options, overflow="drop")
                        sums = weighted_sums(
                            rank, comm, got, partial_sums, order.get("alignment", 1)
                        )
                    flag = got.handle.overflowed
                    assert (flag.shape, flag.dtype, flag.device) == ((), torch.bool, comm.device)
                    assert flag.item() == (min(limits) < 64)
                    assert torch.equal(sums, batch.result(kept[batch.own]))
                batch.expect(sums, batch.result(kept[batch.own]))
        assert comm.dispatch(*batch.inputs, num_experts=EXPERTS).handle.overflowed is None


@on_ranks(2)
def test_the_layers_flag_stays_set_until_it_is_cleared(rank):
    full, light = Batch(rank, tokens=FULL), Batch(rank, tokens=LIGHT)
    with rank.communicator() as comm:
        with torch.device("meta"):
            layer = dropping_layer(rank, comm)
        flag = layer.to_empty(device=rank.device).overflowed
        twin = copy.deepcopy(layer)
        for run in (layer, functools.partial(checkpoint, layer, use_reentrant=False)):
            light.expect(run(*light.inputs))
            assert not flag
            full.expect(run(*full.inputs), dropped_result(full))
            light.expect(run(*light.inputs))
            assert flag and flag is layer.overflowed and not twin.overflowed
            flag.zero_()
        assert not layer.state_dict() and not list(layer.buffers())
        assert shuttle_ep.ExpertParallel(comm, Gains(rank), EXPERTS).overflowed is None


@on_ranks(2)
def test_each_replay_has_its_own_flag_and_adds_to_the_layers(rank):
    batch = Batch(rank, tokens=FULL)
    x, ids, weights = (one.detach().clone() for one in batch.inputs)

    def step():
        got = comm.dispatch(x, ids, num_experts=EXPERTS, max_rows=4, overflow="drop")
        return got.handle.overflowed, layer(x, ids, weights, shared=torch.square)

    with rank.communicator() as comm:
        layer = dropping_layer(rank, comm)
        replay = replayable(rank, step)
        layer.overflowed.zero_()
        for routed, ever in ((False, False), (True, True), (False, True)):
            ids.copy_(batch.ids if routed else torch.full_like(ids, -1))
            flag, result = replay()
            assert (flag.item(), layer.overflowed.item()) == (routed, ever)
            assert torch.equal(result, dropped_result(batch) * routed + x.square())


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("backend", "checkpointed"),
    [
        ("aot_eager_decomp_partition", True),
        pytest.param("inductor", False, marks=pytest.mark.slow),
        pytest.param("inductor", True, marks=pytest.mark.slow),
    ],
)
@on_ranks(2, seconds=280)
def test_a_layer_that_drops_and_has_a_shared_expert_is_one_graph(rank, backend, checkpointed):
    torch.compiler.reset()
    batch = Batch(rank, tokens=FULL)
    with rank.communicator(timeout=240) as comm:
        layer = dropping_layer(rank, comm)

        def run(*inputs):
            if checkpointed:
                return checkpoint(layer, *inputs, shared=torch.square, use_reentrant=False)
            return layer(*inputs, shared=torch.square)

        compiled = torch.compile(run, fullgraph=True, backend=backend)
        compiled(batch.x, torch.full_like(batch.ids, -1), batch.weights)
        assert not layer.overflowed
        result = compiled(batch.x, batch.ids.clone(), batch.weights)
        assert layer.overflowed
        batch.expect(result, dropped_result(batch) + batch.x.square())


@pytest.mark.gpu
@pytest.mark.slow
@on_ranks(2, seconds=280)
def test_the_flag_does_not_keep_inductor_from_cuda_graphs(rank):
    torch.compiler.reset()
    with rank.communicator(timeout=60) as comm:
        layer = dropping_layer(rank, comm)
        compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
        for _ in range(4):  # A first run, the capture, and replays.
            torch.compiler.cudagraph_mark_step_begin()
            batch = Batch(rank, tokens=FULL)
            layer.overflowed.zero_()
            batch.expect(compiled(*batch.inputs), dropped_result(batch))
            assert layer.overflowed
        assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
    torch.compiler.reset()


@on_ranks(2)
def test_an_overflow_that_cannot_work_is_refused(rank):
    batch = Batch(rank, tokens=FULL)
    refused = functools.partial(raises, "invalid_argument", rank.index)
    with rank.communicator() as comm:
        handle = comm.dispatch(*batch.inputs, num_experts=EXPERTS).handle
        with refused("a handle fixes the routing"):
            comm.dispatch(batch.x, handle=handle, overflow="drop")
        for options, text in (
            ({"overflow": "drop"}, "max_rows"),
            ({"overflow": "clip", "max_rows": 8}, "'clip'"),
        ):
            with refused(text):
                comm.dispatch(*batch.inputs, num_experts=EXPERTS, **options)
            with refused(text):
                shuttle_ep.ExpertParallel(comm, Gains(rank), EXPERTS, **options)
