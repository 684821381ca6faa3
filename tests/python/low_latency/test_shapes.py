"""A whole low-latency layer in unusual shapes."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.python.harness.apis import both_apis, connect_low_latency
from tests.python.harness.case import Payload
from tests.python.harness.failures import raises
from tests.python.harness.low_latency_case import Exchange, LowLatencyCase
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.pool import on_ranks


@both_apis
@on_ranks(2)
def test_an_idle_rank_still_serves_its_experts(rank, api):
    with connect_low_latency(rank, api) as end:
        for fp8, hook in itertools.product((None, "ue8m0"), (False, True)):
            for seed, tokens in enumerate([(4, 0), (0, 0), (4, 4)]):
                _, combined = LowLatencyLayer(rank, tokens, 8, fp8, seed).round(end, hook=hook)
                assert combined.shape == (tokens[rank.index], 2048)


@both_apis
@on_ranks(2)
def test_odd_token_counts_that_fill_the_capacity_are_exact(rank, api):
    with connect_low_latency(rank, api, 4095) as end:
        for tokens in (1, 3, 127, 4095):
            LowLatencyLayer(rank, tokens, tokens).round(end)
        for tokens in (1, 3, 127):  # The scales' columns then start at odd addresses.
            LowLatencyLayer(rank, tokens, tokens, "plain").round(end)


@both_apis
@on_ranks(2)
def test_a_hidden_size_is_exact_or_refused_with_the_rule(rank, api):
    with connect_low_latency(rank, api, hidden=3072) as end:
        for hidden in (8, 128, 2880, 3072):
            LowLatencyLayer(rank, hidden=hidden).round(end)
        for hidden, fp8, rule in ((7, None, "multiple of 8"), (2880, "plain", "multiple of 128")):
            with raises("invalid_argument", rank.index, f"hidden size is {hidden}", rule):
                LowLatencyLayer(rank, fp8=fp8, hidden=hidden).dispatch(end)
        for hidden in (128, 3072):
            LowLatencyLayer(rank, fp8="plain", hidden=hidden).round(end)


@both_apis
@on_ranks(2)
def test_a_large_top_k_of_many_experts_is_exact(rank, api):
    with connect_low_latency(rank, api, hidden=3584, topk=16) as end:
        for topk in (1, 12, 16):
            LowLatencyLayer(rank, hidden=3584, topk=topk, experts=896).round(end)


@pytest.mark.parametrize("ranks", [1, 3, 5, 6])
def test_rank_counts_that_are_no_power_of_two_are_exact(pool, ranks):
    for api in ("shuttle_ep", "deep_ep"):
        pool.run(ranks, rounds_with_two_experts_per_rank, api)


def rounds_with_two_experts_per_rank(rank, api):
    with connect_low_latency(rank, api) as end:
        for fp8 in (None, "plain"):
            LowLatencyLayer(rank, fp8=fp8, experts=2 * rank.size).round(end)


@both_apis
@on_ranks(3)
def test_the_last_experts_have_an_owner_when_ranks_do_not_divide_them(rank, api):
    ids = [torch.arange(6, 8, device=rank.device).repeat(4, 1)] * 3
    with connect_low_latency(rank, api) as end:
        got, _ = LowLatencyLayer(rank, experts=8, ids=ids).round(end)
        assert got.counts.tolist() == [[0, 0, 0], [0, 0, 0], [12, 12]][rank.index]


@both_apis
@on_ranks(4)
def test_one_expert_gets_every_slot_while_some_ranks_hold_none(rank, api):
    with connect_low_latency(rank, api, topk=5) as end:
        for fp8 in (None, "ue8m0"):
            layer = LowLatencyLayer(rank, 8, 8, fp8, topk=5, experts=2, among=range(1, 2))
            got, _ = layer.round(end)
            assert got.counts.tolist() == [[0], [], [32], []][rank.index]


@on_ranks(7)
def test_the_largest_top_k_and_number_of_experts(rank):
    case = LowLatencyCase((33, 0, 1, 32, 31, 33, 20), 33, topk=32, experts=4096)
    with connect_low_latency(rank, "shuttle_ep", staging=case.staging_bytes) as end:
        Exchange(rank, case).run(end)


@on_ranks(8)
def test_the_shape_of_a_large_model_on_eight_ranks(rank):
    tokens, rows = 128 if rank.on_gpu else 4, Payload(hidden=7168)
    case = LowLatencyCase((tokens,) * 8, tokens, rows, "plain", 8, 256, unused=0, output=rows)
    with connect_low_latency(rank, "deep_ep", staging=case.staging_bytes) as end:
        exchange = Exchange(rank, case)
        for hook in (False, True):
            exchange.run(end, hook=hook)


@on_ranks(2)
def test_every_type_and_very_wide_rows_are_exact(rank):
    wide = Payload(torch.float32, 40_008)
    case = LowLatencyCase((5, 8), payload=wide, id_dtype=torch.int32, output=wide)
    with connect_low_latency(rank, "shuttle_ep", staging=case.staging_bytes) as end:
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            rows = replace(wide, dtype=dtype)
            Exchange(rank, replace(case, payload=rows, output=rows)).run(end)
        rows = Payload(hidden=39_040)
        Exchange(rank, replace(case, payload=rows, fp8="ue8m0", output=rows, logfmt=True)).run(end)


@both_apis
@on_ranks(2)
def test_strided_and_misaligned_inputs_are_exact(rank, api):
    def misaligned(x):
        return x.new_zeros(x.numel() + 1)[1:].view_as(x).copy_(x)

    def widened(x, extra):
        return x.new_full((*x.shape[:2], 64 + extra), torch.nan)[:, :, :64].copy_(x)

    layer = LowLatencyLayer(rank, 7, hidden=64)
    layer.x = misaligned(layer.x)
    layer.ids, layer.weights = layer.ids.T.contiguous().T, layer.weights.T.contiguous().T
    output = layer.output
    rows_first = output.transpose(0, 1).contiguous().transpose(0, 1)
    with connect_low_latency(rank, api) as end:
        for view in (misaligned(output), widened(output, 8), widened(output, 3), rows_first):
            layer.round(end, output=view)
