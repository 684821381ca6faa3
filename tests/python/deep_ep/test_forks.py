"""The low-latency calls of DeepEP's forks: NVFP4, and a combine with `overlap`."""

import inspect
import itertools

import pytest
import torch

from deep_ep import Buffer
from tests.python.harness.apis import as_packed
from tests.python.harness.encoding import scale_bytes
from tests.python.harness.failures import fails, raises
from tests.python.harness.pool import on_ranks
from tests.python.harness.producer import Producer
from tests.python.harness.quantised import Quantised, Returned, connect_for
from tests.python.harness.reference import assert_same, bits

WAYS = ({}, {"return_recv_hook": True}, {"async_finish": True})


def complete(event, hook):
    with event:
        if hook is not None:
            hook()


def untile(batch, tiled, hidden):
    """Checks the form of tiled scales, and gives their bytes as [experts, rows, groups]."""
    experts, rows = batch.arrival.shape
    tiles, words = -(-rows // 128), -(-hidden // 64)
    assert tiled.shape == (32, 4, tiles, 4, words, experts), tiled.shape
    assert tiled.permute(5, 2, 4, 0, 1, 3).is_contiguous()
    r = torch.arange(rows, device=tiled.device)[:, None]
    j = torch.arange(hidden // 16, device=tiled.device)
    return bits(tiled)[r % 32, r % 128 // 32, r // 128, j % 4, j // 4].permute(2, 0, 1)


def check(batch, data, scales, counts, handle, hidden):
    """`data` and `scales` are bytes, [experts, rows, any]."""
    assert handle[2:] == (batch.max_tokens, hidden, batch.experts)
    batch.arrival_of(batch.data).check(as_packed(data, counts, handle))
    expected = scale_bytes(batch.arrival.scales)[:, : hidden // 16]
    assert_same(batch.arrival.rows_of(scales), expected, "scales")


def test_the_fp4_dispatch_has_the_arguments_of_sglangs_fork():
    parameters = inspect.signature(Buffer.low_latency_dispatch_fp4).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == (
        "self, x, x_scales, topk_idx, num_max_dispatch_tokens_per_rank, num_experts,"
        " per_token_scale=None, async_finish=False, return_recv_hook=False, swizzle_scales=False"
    )


@on_ranks(2)
def test_use_nvfp4_gives_permuted_rows_and_tiled_scales_and_a_handle_for_bfloat16(rank):
    with connect_for(rank, 100, 2880, "deep_ep") as end:
        for way, tokens, hidden in zip(
            WAYS, ((100, 90), (7, 0), (3, 5)), (96, 2880, 256), strict=True
        ):
            batch = Quantised(rank, "nvfp4", tokens, hidden, experts=3)
            scale = batch.form["global_scale"].repeat(2)
            routing = batch.ids, batch.max_tokens, batch.experts
            (data, scales), counts, handle, *rest = end.buffer.low_latency_dispatch(
                batch.x, *routing, use_fp8=False, use_nvfp4=True, x_global_scale=scale, **way
            )
            complete(*rest)
            experts, rows = batch.arrival.shape
            assert data.shape == (rows, hidden // 2, experts)
            assert data.stride() == (hidden // 2, 1, rows * hidden // 2)
            assert scales.dtype == torch.float8_e4m3fn
            check(
                batch, data.permute(2, 0, 1), untile(batch, scales, hidden), counts, handle, hidden
            )
            back = Returned(rank, tokens, hidden, experts=3)
            back.check(back.combine(end, handle).x)


@on_ranks(3)
def test_the_fp4_dispatch_carries_any_bits(rank):
    """Rank 1 has no tokens, and rank 2 no experts."""
    forms = itertools.product((96, 2880), (torch.uint8, torch.float8_e4m3fn), (False, True))
    with connect_for(rank, 50, 2880, "deep_ep") as end:
        for turn, (hidden, dtype, swizzle) in enumerate(forms):
            batch = Quantised(rank, "nvfp4", (50, 0, 4), hidden, experts=2, seed=turn).scramble()
            given = scale_bytes(batch.scales[rank.index])[:, : hidden // 16].view(dtype)
            of_tokens = batch.token_scales[rank.index] if turn % 4 else None
            options = {"per_token_scale": of_tokens, "swizzle_scales": swizzle, **WAYS[turn % 3]}
            payload, counts, handle, *rest = end.buffer.low_latency_dispatch_fp4(
                batch.data[rank.index], given, batch.ids, 50, 2, **options
            )
            complete(*rest)
            data, scales, token_scales = payload
            assert data.is_contiguous() and scales.dtype == dtype
            scales = untile(batch, scales, hidden) if swizzle else bits(scales)
            check(batch, data, scales, counts, handle, hidden)
            if of_tokens is None:
                assert token_scales is None
            else:
                expected = batch.routes.received(rank.index, batch.token_scales)
                assert_same(batch.arrival.rows_of(token_scales), expected, "token scales")


@pytest.mark.parametrize("block_m", [None, 64, 16], ids=["by-expert", "by-block", "small-blocks"])
@on_ranks(2)
def test_overlap_sends_rows_as_their_signals_come(rank, block_m):
    batch = Returned(rank, (70, 60), 512, experts=4)
    producer = Producer(batch, block_m, torch.int32 if block_m else torch.uint32)
    with connect_for(rank, 70, 512, "deep_ep") as end:
        got = batch.dispatch(end)
        if block_m is None:
            form = {"src_signals": producer.counters, "src_signal_expect_value": producer.target}
        else:
            form = {"comp_signal": producer.counters, "threshold": producer.target}
            form |= {"packed_recv_count": got.counts}
            form |= {} if block_m == 64 else {"block_m": block_m, "num_sms": 2}
        for way in WAYS if block_m is None else WAYS[1:2] * 2:
            batch.redraw()
            producer.source.copy_(batch.output)
            with producer.running():
                sums, *rest = end.buffer.low_latency_combine(
                    producer.x, batch.ids, batch.weights, got.handle, overlap=True, **form, **way
                )
                complete(*rest)
            batch.check(sums)
        arguments = batch.output, batch.ids, batch.weights, got.handle
        batch.check(end.buffer.low_latency_combine(*arguments, overlap=True, src_signals=None)[0])


@on_ranks(2)
def test_bad_arguments_are_refused_by_the_names_that_they_have_here(rank):
    def nvfp4(**changes):
        options = {"use_fp8": False, "use_nvfp4": True, "x_global_scale": floats} | changes
        buffer.low_latency_dispatch(batch.x, batch.ids, 4, 4, **options)

    def fp4(**changes):
        options = {"x": data, "x_scales": scales, "per_token_scale": floats} | changes
        buffer.low_latency_dispatch_fp4(
            topk_idx=batch.ids, num_max_dispatch_tokens_per_rank=4, num_experts=4, **options
        )

    def combine(**options):
        buffer.low_latency_combine(
            back.output, back.ids, back.weights, handle, overlap=True, **options
        )

    def by_block(**changes):
        combine(**{"comp_signal": counters, "threshold": 1, "return_recv_hook": True} | changes)

    batch, back = Quantised(rank, "nvfp4", (4, 4), experts=4), Returned(rank, (4, 4), experts=4)
    data, scales = batch.data[rank.index], scale_bytes(batch.scales[rank.index])
    floats = torch.ones(4, device=rank.device)
    counters = torch.ones(4, dtype=torch.int32, device=rank.device)
    refusals = [
        (nvfp4, {"use_fp8": True}, "use_nvfp4 excludes use_fp8"),
        (nvfp4, {"use_ue8m0_for_sf": True}, "use_ue8m0_for_sf"),
        (nvfp4, {"topk_weights": floats}, "topk_weights"),
        (nvfp4, {"x_global_scale": None}, "x_global_scale is a NoneType"),
        (nvfp4, {"x_global_scale": floats.half()}, "x_global_scale has dtype"),
        (nvfp4, {"x_global_scale": floats[:0]}, "x_global_scale is empty"),
        (nvfp4, {"x_global_scale": floats.to("meta")}, "x_global_scale is on meta"),
        (fp4, {"x": batch.x}, "x has dtype"),
        (fp4, {"x": data[0]}, "x has shape [128]; it must be [any, any]"),
        (fp4, {"x": data[:, :24]}, "x has 24 bytes in a row"),
        (fp4, {"x_scales": scales[:, :8]}, "x_scales has shape [4, 8]; it must be [4, 16]"),
        (fp4, {"x_scales": scales.float()}, "x_scales has dtype"),
        (fp4, {"per_token_scale": floats[:, None]}, "per_token_scale has shape [4, 1]"),
        (fp4, {"async_finish": True, "return_recv_hook": True}, "async_finish"),
        (combine, {"src_signals": counters[:1]}, "src_signals has 1 counters; pass at least 2"),
        (combine, {"src_signals": floats}, "src_signals has dtype"),
        (combine, {"src_signals": counters[::2]}, "src_signals has stride 2"),
        (combine, {"src_signals": counters}, "src_signal_expect_value is 0"),
        (combine, {"src_signals": counters, "src_signal_expect_value": -1}, "src_signal_expect_"),
        (combine, {"threshold": 1}, "no comp_signal"),
        (combine, {"threshold": counters}, "threshold is"),
        (by_block, {"comp_signal": counters.view(2, 2)}, "pass comp_signal.view(-1)"),
        (by_block, {"return_recv_hook": False}, "return_recv_hook"),
        (by_block, {"threshold": 0}, "threshold is 0"),
        (by_block, {"block_m": 0}, "block_m is 0"),
        (by_block, {"num_sms": 0}, "num_sms is 0"),
        (by_block, {"block_m": 3}, "comp_signal has 4 counters; pass at least 6"),
        (by_block, {"comp_signal": None, "packed_recv_count": counters[:2]}, "comp_signal is a"),
        (by_block, {"packed_recv_count": counters}, "packed_recv_count has shape [4]"),
        (by_block, {"src_signals": counters}, "src_signals excludes comp_signal"),
    ]
    with connect_for(rank, 4, 256, "deep_ep") as end:
        buffer, handle = end.buffer, back.dispatch(end).handle
        for call, changes, text in refusals:
            with raises("invalid_argument", rank.index, text):
                call(**changes)
        back.expect(end)
        rank.gather()
        with fails(rank, end, "invalid_argument", 1, "src_signals has 1 counters"):
            combine(src_signals=counters[: 2 - rank.index], src_signal_expect_value=1)
