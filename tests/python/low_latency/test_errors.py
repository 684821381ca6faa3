"""A low-latency failure reaches every rank with its cause and its culprit."""

import time
from unittest.mock import ANY

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import both_apis, connect, connect_low_latency
from tests.python.harness.failures import fails, raises
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same

pytestmark = pytest.mark.lengthy

# The faces add nothing to an error that the library finds, so each is tried in only one way.
both_ways = pytest.mark.parametrize(
    ("api", "hook"), [("shuttle_ep", False), ("deep_ep", True)], ids=["shuttle_ep", "deep_ep-hook"]
)


@both_ways
@pytest.mark.parametrize("bad", [4, -2, 2**32 + 1])
@on_ranks(2)
def test_a_bad_id_is_named_with_its_token(rank, api, hook, bad):
    layer = LowLatencyLayer(rank)
    if rank.index == 1:
        layer.ids[2, 1] = bad
    text = f"token 2 of rank 1 has expert id {bad} in slot 1"
    with connect_low_latency(rank, api) as end:
        with fails(rank, end, "bad_expert_id", 1, text):
            layer.dispatch(end, hook=hook).receive()
        with raises("bad_expert_id", 1, text, "cannot be used again"):
            LowLatencyLayer(rank).dispatch(end)


@both_apis
@on_ranks(2)
def test_combine_refuses_ids_of_another_shape_and_follows_reordered_ones(rank, api):
    layer = LowLatencyLayer(rank, (3, 5))
    ids, weights = layer.ids, layer.weights
    with connect_low_latency(rank, api) as end:
        got = layer.dispatch(end)
        for other in (layer.all_ids[1 - rank.index], ids[:, :1], ids.repeat(1, 2)):
            with raises("invalid_argument", rank.index, f"has shape {list(other.shape)}"):
                end.low_latency_combine(layer.output, other, weights, got.handle)
        combined = end.low_latency_combine(layer.output, ids.flip(1), weights.flip(1), got.handle)
        layer.check(got, combined.x)


@both_ways
@pytest.mark.parametrize("other", [3, 4, 2**32])
@on_ranks(2)
def test_an_id_that_its_token_was_not_dispatched_to_is_an_error(rank, api, hook, other):
    ids = [torch.tensor([0, 2], device=rank.device).repeat(tokens, 1) for tokens in (3, 5)]
    ids[1][0, 1] = 3  # Another token's expert is no excuse.
    layer = LowLatencyLayer(rank, (3, 5), ids=ids)
    changed = layer.ids.clone()
    if rank.index == 1:
        changed[4, 1] = other
    with connect_low_latency(rank, api) as end:
        got = layer.dispatch(end)
        end.settle()
        rank.gather()
        with fails(rank, end, "bad_expert_id", 1, "token 4 of rank 1", f"expert id {other}"):
            end.low_latency_combine(
                layer.output, changed, layer.weights, got.handle, hook=hook
            ).receive()
            if rank.index == 0:  # Its own combine may have ended before rank 1 found out.
                layer.dispatch(end)


@both_apis
@on_ranks(2)
def test_unequal_token_counts_are_exact(rank, api):
    with connect_low_latency(rank, api) as end:
        LowLatencyLayer(rank, (3, 7)).round(end)


MISMATCHES = {
    "hidden": ({"hidden": 1024}, "the hidden size is 1024 on rank 1 but 2048 on rank 0"),
    "experts": ({"experts": 8}, "the number of experts is 8 on rank 1 but 4 on rank 0"),
    "capacity": ({"max_tokens": 16}, "the token capacity is 16 on rank 1 but 8 on rank 0"),
    "dtype": ({}, "the dtype is float16 on rank 1 but bfloat16 on rank 0"),
    "topk": ({"topk": 3}, "the top-k is 3 on rank 1 but 2 on rank 0"),
    "format": ({"fp8": "plain"}, "the wire format is FP8 on rank 1 but unquantised on rank 0"),
}


@both_ways
@pytest.mark.parametrize("field", MISMATCHES)
@on_ranks(2)
def test_a_mismatch_gives_the_field_and_both_values(rank, api, hook, field):
    change, text = MISMATCHES[field]
    layer = LowLatencyLayer(rank, (3, 7), **(change if rank.index == 1 else {}))
    if rank.index == 1 and field == "dtype":
        layer.x = layer.x.half()
    with connect_low_latency(rank, api, 16, topk=3) as end, fails(rank, end, "mismatch", 1, text):
        layer.dispatch(end, hook=hook).receive()


# What the odd rank does in place of a plain combine, given two dispatches.
ODD_COMBINES = {
    "hidden size": lambda layer, end, got, _: layer.combine(end, got, layer.output[..., :1024]),
    "dtype": lambda layer, end, got, _: layer.combine(end, got, layer.output.half()),
    "wire format": lambda layer, end, got, _: layer.combine(end, got, logfmt=True),
    "handle": lambda layer, end, _, other: layer.combine(end, other),
    "call": lambda layer, end, *_: layer.dispatch(end),
}


@pytest.mark.parametrize("field", ODD_COMBINES)
@on_ranks(3)
def test_the_rank_whose_combine_differs_from_most_is_the_culprit(rank, field):
    layer = LowLatencyLayer(rank)
    with connect_low_latency(rank, "shuttle_ep") as end:
        got, other = layer.dispatch(end), layer.dispatch(end)
        end.settle()
        rank.gather()
        with fails(rank, end, "mismatch", 0, f"the {field} "):
            if rank.index == 0:
                ODD_COMBINES[field](layer, end, got, other)
            else:
                layer.combine(end, got)


def call_in_either_mode(rank, end, normal, hook=False):
    if rank.index in normal:
        end.dispatch(*Layer(rank).arguments)
    else:
        LowLatencyLayer(rank).dispatch(end, hook=hook).receive()


@both_ways
@pytest.mark.parametrize("normal", [(1,), (0, 2)], ids=["one", "most"])
@on_ranks(3)
def test_calls_of_different_modes_are_an_error_at_once(rank, api, hook, normal):
    texts = ("the call is", "a new dispatch on rank", "low-latency dispatch on rank")
    with connect_low_latency(rank, api) as end:
        start = time.monotonic()
        with fails(rank, end, "mismatch", ANY, *texts):
            call_in_either_mode(rank, end, normal, hook)
        assert time.monotonic() - start < 5


@on_ranks(3)
def test_the_rank_whose_mode_differs_from_most_is_the_culprit(rank):
    with connect_low_latency(rank, "shuttle_ep") as end, fails(rank, end, "mismatch", 1):
        call_in_either_mode(rank, end, normal=(1,))


@on_ranks(2)
def test_a_rank_that_is_late_within_the_timeout_is_waited_for(rank):
    layer = LowLatencyLayer(rank)
    with connect_low_latency(rank, "deep_ep", timeout=10) as end:
        rank.lag(1, 0.6 if rank.on_gpu else 3)
        layer.round(end)


@both_ways
@on_ranks(2)
def test_a_rank_that_misses_the_timeout_is_named_and_hears_of_it(rank, api, hook):
    """Without a hook it misses a dispatch, and with one a combine."""
    layer = LowLatencyLayer(rank)
    timeout = 0.3 if rank.on_gpu else 1
    with connect_low_latency(rank, api) as warm_up:  # Loading kernels must not count as lateness.
        layer.round(warm_up, hook=hook)
    with connect_low_latency(rank, api, timeout=timeout) as end:
        if hook:
            rank.gather()
            got = layer.dispatch(end)
            end.settle()
        if rank.index == 1:
            rank.gather()
        start = time.monotonic()
        with fails(rank, end, "timeout", 1, f"{timeout} s for rank 1"):
            (layer.combine(end, got, hook=hook) if hook else layer.dispatch(end)).receive()
        waited = time.monotonic() - start
        if rank.index == 0:
            rank.gather()
            assert 0.9 * timeout < waited < timeout + 3
        with fails(rank, end, "timeout", 1):
            layer.run(end)


@on_ranks(2)
def test_the_time_between_a_send_and_its_hook_does_not_count(rank):
    layer = LowLatencyLayer(rank)
    timeout = 0.3 if rank.on_gpu else 1
    with connect_low_latency(rank, "shuttle_ep", timeout=timeout) as end:
        got = layer.dispatch(end, hook=True)
        time.sleep(1.2 * timeout)
        got.receive()
        end.settle()
        layer.arrival.check(got)


@pytest.mark.parametrize("call", ["dispatch", "combine"])
@on_ranks(2)
def test_a_failed_call_leaves_zero_counts_or_nan(rank, call):
    layer = LowLatencyLayer(rank)
    with connect_low_latency(rank, "shuttle_ep") as end:
        got, _ = layer.round(end)
        if call == "dispatch":
            result = LowLatencyLayer(rank, hidden=1024 << rank.index).dispatch(end, hook=True)
            result.counts.fill_(3)
        else:
            out = torch.ones_like(layer.x)
            result = layer.combine(end, got, out=out, logfmt=rank.index == 1, hook=True)
        rank.synchronize()
        rank.gather()
        with fails(rank, end, "mismatch", 1):
            result.receive()
        assert not result.counts.any() if call == "dispatch" else result.x.isnan().all()
        assert_same(layer.x, layer.all_x[rank.index], "the input")


@both_apis
@on_ranks(3)
def test_too_many_tokens_on_one_rank_end_the_communicator_on_all(rank, api):
    with connect_low_latency(rank, api, 16) as end:
        with fails(rank, end, "invalid_argument", 1, "9 tokens"):
            LowLatencyLayer(rank, (8, 9, 8)).dispatch(end)
        with fails(rank, end, "invalid_argument", 1, "rank 1 refused", "cannot be used again"):
            LowLatencyLayer(rank).run(end)


@both_apis
@on_ranks(2)
def test_calls_that_all_ranks_refuse_leave_the_communicator_usable(rank, api):
    layer = LowLatencyLayer(rank)
    x, ids, weights, output = layer.x, layer.ids, layer.weights, layer.output
    with connect_low_latency(rank, api) as end:
        dispatch, combine = end.low_latency_dispatch, end.low_latency_combine
        handle = layer.dispatch(end).handle
        columns = weights.T.contiguous().T
        calls = [
            ("4 tokens", lambda: dispatch(x, ids, 4, 3)),
            ("staging", lambda: dispatch(x, ids, 4, 512)),
            ("staging", lambda: dispatch(x.repeat(1, 64), ids, 4, 8)),
            ("staging", lambda: combine(output.repeat(1, 1, 64), ids, weights, handle)),
            ("max_tokens is 0", lambda: dispatch(x, ids, 4, 0)),
            ("experts is 4097", lambda: dispatch(x, ids, 4097, 8)),
            ("top-k is 34", lambda: dispatch(x, ids.repeat(1, 17), 4, 8)),
            ("x is a list", lambda: dispatch([1], ids, 4, 8)),
            ("torch.float32", lambda: dispatch(x, ids.float(), 4, 8)),
            ("bfloat16", lambda: dispatch(x.half(), ids, 4, 8, fp8="plain")),
            ("bfloat16", lambda: combine(output.half(), ids, weights, handle, logfmt=True)),
            ("x has shape [2, 8, 2048]", lambda: combine(output[:, :8], ids, weights, handle)),
            ("torch.float64", lambda: combine(output, ids, weights.double(), handle)),
            ("out has shape", lambda: combine(output, ids, weights, handle, out=x[:3])),
            ("contiguous", lambda: combine(output, ids, columns, handle, hook=True)),
        ]
        for text, call in calls:
            with raises("invalid_argument", rank.index, text):
                call()
            layer.round(end)


@on_ranks(2)
def test_a_handle_serves_only_its_own_mode(rank):
    layer, normal = LowLatencyLayer(rank), Layer(rank)
    with connect_low_latency(rank, "shuttle_ep") as end:
        fast, slow = layer.dispatch(end), end.dispatch(*normal.arguments)
        with raises("invalid_argument", rank.index, "the handle is a LowLatencyHandle"):
            end.combine(slow.x, fast.handle)
        with raises("invalid_argument", rank.index, "the handle is a Handle"):
            layer.combine(end, slow, layer.output)
        layer.check(fast, layer.combine(end, fast).x)


@pytest.mark.parametrize(
    ("api", "remedy"), [("shuttle_ep", "staging"), ("deep_ep", "low_latency_mode=True")]
)
@on_ranks(2)
def test_a_communicator_without_staging_says_what_it_lacks(rank, api, remedy):
    with connect(rank, api, heap_bytes=0) as end:
        with raises("invalid_argument", rank.index, remedy):
            LowLatencyLayer(rank).dispatch(end)
        Layer(rank).round(end)


@both_apis
@on_ranks(3)
def test_unequal_staging_fails_the_start_on_all_ranks(rank, api):
    staging = shuttle_ep.staging_bytes(3, 64 if rank.index == 2 else 8, 2048, 2)
    with raises("system", 2, "staging"), connect_low_latency(rank, api, staging=staging):
        pass


@on_ranks(2)
def test_a_number_is_checked_however_often_its_shape_has_been_dispatched(rank):
    layer = LowLatencyLayer(rank)
    size = shuttle_ep.staging_bytes(rank.size, 16, 2048)
    with rank.communicator(0, staging_bytes=size) as comm:

        def capacity(experts, max_tokens):
            got = comm.low_latency_dispatch(
                layer.x, layer.ids, num_experts=experts, max_tokens=max_tokens
            )
            return got.x.shape[1]

        most = torch.tensor(8)
        assert capacity(4, 8) == capacity(4, most) == 16
        assert capacity(4, most.mul_(2)) == 32
        with raises("invalid_argument", rank.index, "4.0; pass an integer"):
            capacity(4.0, 8)
