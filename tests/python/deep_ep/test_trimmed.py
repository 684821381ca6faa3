"""Combine needs no rows past the last real one, and callers leave them out."""

import itertools

import pytest
import torch

from tests.python.harness.elastic import Batch, open_buffer
from tests.python.harness.failures import raises
from tests.python.harness.layer import Layer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same


@pytest.mark.parametrize("partial_sums", [True, False])
@pytest.mark.parametrize("per_node", [4, 2])
@on_ranks(4)
def test_an_elastic_combine_takes_any_rows_that_cover_the_real_ones(rank, per_node, partial_sums):
    with (
        split_into_nodes(per_node, network="wire"),
        open_buffer(rank, allow_multiple_reduction=partial_sums) as buffer,
    ):
        for expand, synced in itertools.product((True, False), repeat=2):
            batch = Batch(rank, [4, 0, 3, 5], alignment=16, per_node=per_node)
            handle = batch.dispatch(buffer, do_expand=expand, do_cpu_sync=synced)[3]
            for held in (batch.real_rows(expand), batch.held(expand, synced) + 3):
                batch.check_combine(buffer, handle, expand, synced, held=held)


@pytest.mark.parametrize("partial_sums", [True, False])
@on_ranks(2)
def test_seven_rows_of_sixteen_are_enough_and_six_are_not(rank, partial_sums):
    ids = torch.tensor([[0, 1]] * 7, device=rank.device).split([4, 3])
    layer = Layer(rank, [4, 3], 256, experts=2, ids=ids)
    with open_buffer(rank, allow_multiple_reduction=partial_sums) as buffer:
        x, _, weights, handle, _ = buffer.dispatch(
            layer.x, layer.ids, layer.weights, num_experts=2, expert_alignment=16, do_expand=True
        )
        assert len(x) == 16
        output = x[:7] * (weights[:7, None] * (1 + rank.index)).to(x.dtype)
        combined, returned, _ = buffer.combine(output, handle, weights[:7])
        assert_same(combined, layer.result, "the layer's result")
        assert_same(returned, layer.weights, "returned weights")
        with raises("invalid_argument", 1, "x has shape [6, 256]"):
            buffer.combine(output[: 7 - rank.index], handle)
            buffer._engine.synchronize()


@on_ranks(2)
def test_too_few_rows_are_an_error_also_where_only_the_device_knows_them(rank):
    layer = Layer(rank)
    rows = layer.routes.rows(rank.index) - rank.index
    with rank.communicator() as comm:
        got = comm.dispatch(layer.x, layer.ids, num_experts=4, max_rows=16)
        with raises("capacity", 1, "rows to return"):
            comm.combine(got.x[:rows], got.handle)
            comm.synchronize()
