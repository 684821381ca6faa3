"""A whole layer in unusual shapes, under both APIs."""

import pytest
import torch

from tests.python.harness.apis import ShuttleEnd, both_apis, connect
from tests.python.harness.failures import fails
from tests.python.harness.layer import Layer
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same


@both_apis
@on_ranks(2)
def test_an_idle_rank_still_serves_its_experts(rank, api):
    with connect(rank, api) as end:
        for seed, tokens in enumerate([(4, 0), (0, 0), (4, 4)]):
            _, combined = Layer(rank, tokens, seed=seed).round(end)
            assert combined.shape == (tokens[rank.index], 2048)


@both_apis
@on_ranks(2)
def test_odd_and_unequal_token_counts_are_exact(rank, api):
    with connect(rank, api) as end:
        for tokens in (1, 3, 127, 4095, (3, 7)):
            Layer(rank, tokens).round(end)


@both_apis
@on_ranks(2)
def test_any_row_of_a_multiple_of_16_bytes_is_exact_and_others_are_refused(rank, api):
    with connect(rank, api) as end:
        for hidden in (128, 2880, 3072):
            Layer(rank, hidden=hidden).round(end)
        with fails(rank, end, "invalid_argument", rank.index, "hidden size is 7", "16 bytes"):
            Layer(rank, hidden=7).run(end)

        layer = Layer(rank, hidden=2880)
        fp8 = torch.float8_e4m3fn
        got = end.dispatch(layer.x.to(fp8), *layer.arguments[1:])
        assert_same(got.x, layer.received.to(fp8), "FP8 rows")


@both_apis
@on_ranks(2)
def test_a_large_top_k_of_many_experts_is_exact(rank, api):
    with connect(rank, api) as end:
        for topk in (1, 12, 16):
            Layer(rank, hidden=3584, topk=topk, experts=896).round(end)


@both_apis
@pytest.mark.parametrize("ranks", [1, 3, 5, 6])
def test_rank_counts_that_are_no_power_of_two_are_exact(pool, ranks, api):
    pool.run(ranks, round_with_two_experts_per_rank, api)


def round_with_two_experts_per_rank(rank, api):
    with connect(rank, api) as end:
        Layer(rank, experts=2 * rank.size).round(end)


@both_apis
@on_ranks(3)
def test_the_last_experts_have_an_owner_when_ranks_do_not_divide_them(rank, api):
    with connect(rank, api) as end:
        got, _ = Layer(rank, experts=8, among=range(6, 8)).round(end)
        assert (len(got.x), len(got.counts)) == [(0, 3), (0, 3), (12, 2)][rank.index]


@both_apis
@on_ranks(2)
def test_spare_rows_of_a_fixed_output_have_no_ids_and_never_count(rank, api):
    with connect(rank, api) as end:
        for tokens in (8, 1):
            layer = Layer(rank, tokens, seed=tokens)
            got = end.dispatch(*layer.arguments, max_rows=16)
            output = layer.run_experts(*got[:3])
            output[layer.routes.rows(rank.index) :] = torch.nan
            assert len(got.x) == len(got.ids) == 16
            layer.check(got, end.combine(output, got.handle))


@both_apis
@on_ranks(2)
def test_strided_and_misaligned_inputs_are_exact(rank, api):
    with connect(rank, api) as end:
        layer = Layer(rank, 9, hidden=64)
        x = layer.x.new_zeros(layer.x.numel() + 1)[1:].view_as(layer.x).copy_(layer.x)
        ids, weights = layer.ids.T.contiguous().T, layer.weights.T.contiguous().T
        got = end.dispatch(x, ids, weights, layer.experts)
        layer.check(got, end.combine(layer.run_experts(*got[:3]).T.contiguous().T, got.handle))


class WithoutExchangeApi(torch.Tensor):
    """As tensors are in PyTorch 2.8."""

    __dlpack_c_exchange_api__ = None


@on_ranks(2)
def test_tensors_without_dlpacks_c_api_give_the_same_results(rank):
    layer = Layer(rank)
    with rank.communicator() as comm:
        if rank.index == 0:  # So that the ranks must also agree on the types.
            for name in ("x", "ids", "weights"):
                setattr(layer, name, getattr(layer, name).as_subclass(WithoutExchangeApi))
        layer.round(ShuttleEnd(comm))
