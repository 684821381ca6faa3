"""`wait=False` while autograd records, and a shared expert beside the dispatch."""

import contextlib
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import shuttle_ep
from tests.python.harness.exact_batch import EXPERTS, Batch, Gains
from tests.python.harness.failures import raises
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks

ROUTING = {"num_experts": EXPERTS, "expert_major": True, "max_rows": 64}


def copying_saved_tensors():
    return torch.autograd.graph.saved_tensors_hooks(lambda one: one.detach().clone(), lambda x: x)


def overlapped_layer(rank, comm, batch, run=lambda call: call()):
    """The inputs of each call are dropped before its wait."""
    got = run(
        lambda: comm.dispatch(batch.x * 1, batch.ids, batch.weights * 1, **ROUTING, wait=False)
    )
    got.wait()
    again = run(lambda: comm.dispatch(batch.x * 2, handle=got.handle, wait=False))
    again.wait()
    y = Gains(rank)(again.x - got.x, got.handle.counts)
    sums = run(lambda: comm.combine(y * 1, got.handle, factors=got.weights, wait=False))
    sums.wait()
    return sums.x


@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_calls_that_do_not_wait_have_gradients(rank, ranks_per_node):
    batch = Batch(rank)
    with split_into_nodes(ranks_per_node, network="wire"), rank.communicator() as comm:
        batch.expect(overlapped_layer(rank, comm, batch))


@pytest.mark.gpu
@on_ranks(2)
def test_the_callers_stream_goes_on_while_a_peer_has_not_come(rank):
    def before_the_peer(call):
        if rank.index == 1:
            rank.gather()
            return call()
        result = call()
        scribble()
        torch.cuda.current_stream().record_event().synchronize()
        assert not result.done.query()
        rank.gather()
        return result

    def scribble():
        return [torch.full((size,), 3.0, device=rank.device) for size in (32, 256, 1024) * 4]

    with rank.communicator() as comm, copying_saved_tensors():
        # Loading a kernel may wait for a call, so the first pass holds no rank back.
        scribble()
        for seed, run in enumerate([lambda call: call(), before_the_peer]):
            batch = Batch(rank, seed, tokens=(9, 11))
            batch.expect(overlapped_layer(rank, comm, batch, run))


@on_ranks(2)
def test_no_hook_for_saved_tensors_sees_results_before_the_wait(rank):
    batch, seen = Batch(rank, tokens=(9, 11)), []
    hooks = torch.autograd.graph.saved_tensors_hooks(seen.append, lambda _: None)
    with rank.communicator() as comm, hooks:
        comm.dispatch(*batch.inputs, **ROUTING, wait=False).wait()
    assert not seen


@on_ranks(1)
def test_ids_that_the_backward_pass_needs_may_not_be_edited(rank):
    batch = Batch(rank)
    with rank.communicator() as comm:
        got = comm.dispatch(*batch.inputs, num_experts=EXPERTS, wait=False)
        got.wait()
        got.expert_ids.add_(1)
        with raises("invalid_argument", 0, "expert_ids, which were edited"):
            got.weights.sum().backward()


WRAPPERS = {
    "plain": lambda layer: layer,
    "checkpoint": lambda layer: functools.partial(checkpoint, layer, use_reentrant=False),
    "selective": lambda layer: functools.partial(
        checkpoint,
        layer,
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts([]),
    ),
}


@pytest.mark.parametrize("max_rows", [None, 64])
@on_ranks(4)
def test_a_shared_expert_is_added_to_the_layers_result(rank, max_rows):
    batch = Batch(rank)
    with rank.communicator() as comm:
        layer = shuttle_ep.ExpertParallel(comm, Gains(rank), EXPERTS, max_rows=max_rows)
        for wrap in WRAPPERS.values():
            for surroundings in (contextlib.nullcontext, copying_saved_tensors):
                with surroundings():
                    result = wrap(layer)(*batch.inputs, shared=torch.square)
                batch.expect(result, batch.result() + batch.x.square())
        with torch.no_grad():
            result = layer(*(one[None] for one in batch.inputs), shared=torch.square)
        assert torch.equal(result, (batch.result() + batch.x.square())[None])
        with raises("invalid_argument", rank.index, "shared is a Tensor; pass a module"):
            layer(*batch.inputs, shared=batch.x)


@pytest.mark.parametrize(
    ("mistake", "text"),
    [(torch.relu_, "shared wrote to x"), (print, "shared returned a NoneType; return one tensor")],
)
@on_ranks(2)
def test_every_rank_hears_of_a_faulty_shared_expert(rank, mistake, text):
    batch = Batch(rank, tokens=(9, 11))
    with rank.communicator() as comm:
        layer = shuttle_ep.ExpertParallel(comm, Gains(rank), EXPERTS)
        shared = mistake if rank.index == 1 else torch.square
        with raises("invalid_argument", 1, text):
            layer(batch.x * 1, batch.ids, batch.weights, shared=shared)
            comm.synchronize()


@on_ranks(1)
def test_a_shared_expert_runs_in_inference_mode(rank):
    batch = Batch(rank)
    with rank.communicator() as comm, torch.inference_mode():
        layer = shuttle_ep.ExpertParallel(comm, Gains(rank), EXPERTS)
        result = layer(batch.x * 1, batch.ids, batch.weights, shared=torch.square)
        assert torch.equal(result, batch.result() + batch.x.square())
