"""A dispatch that quantises as it sends, and scales that arrive column-major."""

import itertools

import pytest
import torch

import shuttle_ep
from tests.python.harness.draw import Draw
from tests.python.harness.failures import raises
from tests.python.harness.formats import FP8_KINDS, dequantize, quantize
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import Routes, assert_same

TOKENS, HIDDEN, TOPK, EXPERTS = (21, 0, 33, 5), 1024, 3, 8
ORDERS = {None: {}, 1: {"expert_major": True}, 8: {"expert_major": True, "alignment": 8}}


def tokens_and_ids(rank):
    """Of all ranks. Groups differ widely in size, and one is all zeros. Ids are distinct."""
    draw, total = Draw(rank.device, 3), sum(TOKENS)
    sizes = 4.0 ** draw.integers(-9, 6, total, HIDDEN // 128).float()
    x = (draw.reals(torch.float32, total, HIDDEN) * sizes.repeat_interleave(128, 1)).bfloat16()
    x[0, :128] = 0
    ids = draw.reals(torch.float32, total, EXPERTS).topk(TOPK).indices
    return x, ids.masked_fill_(draw.chance(0.2, total, TOPK), -1)


def expect_rows(rank, routes, got, x, scales, column_major):
    for found, sent in ((got.x.view(torch.uint8), x.view(torch.uint8)), (got.scales, scales)):
        expected = routes.received(rank.index, sent.split(TOKENS))
        assert_same(found[: len(expected)].contiguous(), expected, "rows or scales")
    rows, columns = got.scales.shape
    if column_major:
        assert got.scales.stride(0) == 1 and got.scales.stride(1) % 4 == 0
    else:
        assert got.scales.stride() == (columns, 1)
    assert got.x.dtype == torch.float8_e4m3fn and got.placeholder is None and len(got.x) == rows


@pytest.mark.parametrize("kind", FP8_KINDS)
@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_rows_and_scales_have_the_bits_of_the_reference(rank, ranks_per_node, kind):
    all_x, all_ids = tokens_and_ids(rank)
    x, ids = (whole.split(TOKENS)[rank.index] for whole in (all_x, all_ids))
    with split_into_nodes(ranks_per_node, network="wire"), rank.communicator() as comm:
        for alignment, max_rows, column_major in itertools.product(
            ORDERS, (None, 90), (False, True)
        ):
            routes = Routes(all_ids.split(TOKENS), EXPERTS, alignment=alignment)
            form = {"fp8": kind, "column_major_scales": column_major}
            got = comm.dispatch(
                x, ids, num_experts=EXPERTS, max_rows=max_rows, **ORDERS[alignment], **form
            )
            expect_rows(rank, routes, got, *quantize(all_x, kind), column_major)
            again = comm.dispatch(3 * x, handle=got.handle, **form)
            expect_rows(rank, routes, again, *quantize(3 * all_x, kind), column_major)


@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_the_bits_are_those_of_the_low_latency_dispatch(rank, ranks_per_node):
    x, ids = (whole.split(TOKENS)[rank.index] for whole in tokens_and_ids(rank))
    staging = shuttle_ep.staging_bytes(rank.size, max(TOKENS), HIDDEN, TOPK)
    with (
        split_into_nodes(ranks_per_node, network="wire"),
        rank.communicator(staging_bytes=staging) as comm,
    ):
        for kind in FP8_KINDS:
            options = {"num_experts": EXPERTS, "fp8": kind}
            got = comm.dispatch(x, ids, expert_major=True, **options)
            other = comm.low_latency_dispatch(x, ids, max_tokens=max(TOKENS), **options)
            used = torch.arange(other.x.shape[1], device=rank.device) < other.counts[:, None]
            assert_same(got.x.view(torch.uint8), other.x.view(torch.uint8)[used], "rows")
            assert_same(got.scales, other.scales[used], "scales")
            assert_same(got.dequantize(), dequantize(got.x, got.scales).bfloat16(), "values")


@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_the_callers_own_scales_can_arrive_column_major_on_some_ranks(rank, ranks_per_node):
    all_x, all_ids = tokens_and_ids(rank)
    all_x, all_scales = quantize(all_x, "plain")
    x, scales, ids = (whole.split(TOKENS)[rank.index] for whole in (all_x, all_scales, all_ids))
    options = {"num_experts": EXPERTS, "column_major_scales": rank.index != 2}
    with split_into_nodes(ranks_per_node, network="wire"), rank.communicator() as comm:
        for alignment, order in ORDERS.items():
            routes = Routes(all_ids.split(TOKENS), EXPERTS, alignment=alignment)
            got = comm.dispatch(x, ids, scales=scales, **order, **options)
            expect_rows(rank, routes, got, all_x, all_scales, rank.index != 2)


@on_ranks(2)
def test_what_cannot_be_quantised_is_refused(rank):
    x, ids = (whole[:5] for whole in tokens_and_ids(rank))
    with rank.communicator() as comm:
        plain = comm.dispatch(x, ids, num_experts=EXPERTS)
        for tokens, kind, text in (
            (x, "e5m2", "fp8 is"),
            (x.float(), "plain", "bfloat16"),
            (x[:, :64], "plain", "128"),
        ):
            for given in (tokens, tokens.clone().requires_grad_()):
                with raises("invalid_argument", rank.index, text):
                    comm.dispatch(given, ids, num_experts=EXPERTS, fp8=kind)
                with raises("invalid_argument", rank.index, text):
                    comm.dispatch(given, handle=plain.handle, fp8=kind)
        with raises("invalid_argument", -1, "dispatch with fp8"):
            plain.dequantize()
