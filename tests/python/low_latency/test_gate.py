"""A low-latency combine that sends its rows while they are still being written."""

import time

import pytest
import torch

from shuttle_ep import Gate
from tests.python.harness.failures import fails, raises
from tests.python.harness.graphs import replayable
from tests.python.harness.pool import on_ranks
from tests.python.harness.producer import Producer, expect_gated, gated_combine
from tests.python.harness.quantised import Returned, connect_for, cut_off_last_rank
from tests.python.harness.reference import assert_same

both_forms = pytest.mark.parametrize("block_rows", [None, 5], ids=["by-expert", "by-block"])


@both_forms
@pytest.mark.parametrize("format", [None, "fp8"])
@on_ranks(3)
def test_no_row_is_read_before_its_counter_comes(rank, format, block_rows):
    with connect_for(rank, 16, 7168) as end:
        for hidden, options in ((7168, {}), (384, {"hook": True}), (2048, {"wait": False})):
            batch = Returned(rank, (16, 0, 11), hidden, format, seed=hidden)
            expect_gated(end, batch, block_rows, **options)


@on_ranks(2)
def test_any_block_size_number_of_sms_and_target_give_the_ungated_bits(rank):
    batch = Returned(rank, (7, 4), 1024)
    small = batch.output.div_(1024)  # So that LogFMT encodes it.
    with connect_for(rank, 7, 1024) as end:
        handle = batch.dispatch(end).handle
        for block_rows, sms, dtype, start, format in (
            (1, 1, torch.int32, 0, None),
            (64, 32, torch.uint32, 2**32 - 3, "logfmt"),
            (None, 2, torch.int32, 2**31, None),
            (3, 3, torch.uint32, 130, "logfmt"),
        ):
            producer = Producer(batch, block_rows, dtype, start)
            gate = producer.gate(sms=sms)
            sums = gated_combine(end, batch, handle, producer, gate, format=format, sms=sms)
            assert_same(sums, batch.combine(end, handle, small, format=format).x, "gated sums")
            counts = producer.counters.view(torch.int32).long() % 2**32
            expected = [gate.target if i in producer.pieces else start for i in range(len(counts))]
            assert counts.tolist() == expected, "the combine wrote to the counters"


@both_forms
@on_ranks(3)
def test_ranks_without_a_gate_rows_or_experts_take_part(rank, block_rows):
    with connect_for(rank, 6, 256) as end:
        for tokens, experts in (((6, 3, 0), 2), ((0, 0, 0), 6)):
            batch = Returned(rank, tokens, experts=experts)
            expect_gated(end, batch, block_rows)
            producer, handle = Producer(batch, block_rows), batch.dispatch(end).handle
            if rank.index == 1:
                batch.check(batch.combine(end, handle).x)
            else:
                batch.check(gated_combine(end, batch, handle, producer))


@on_ranks(2)
def test_a_gate_that_is_open_from_the_start_may_have_spare_counters(rank):
    batch = Returned(rank, (6, 4))
    counters = torch.zeros(100, dtype=torch.int32, device=rank.device)
    with connect_for(rank, 6, 256) as end:
        for block_rows in (None, 4):
            batch.redraw()
            batch.expect(end, gate=Gate(counters[1:], 0, block_rows))


@both_forms
@on_ranks(3)
def test_masked_ranks_get_and_add_nothing(rank, block_rows):
    with connect_for(rank, 9, 384, masks=True) as end:
        expect_gated(end, Returned(rank, (9, 2, 5), 384), block_rows)
        batch = Returned(rank, (9, 6, 5), 384, seed=1, masked=cut_off_last_rank(rank, end))
        expect_gated(end, batch, block_rows, hook=True)


@both_forms
@on_ranks(2)
def test_a_producer_and_its_combine_replay_in_one_graph(rank, block_rows):
    def step():
        handle = batch.dispatch(end).handle
        return gated_combine(end, batch, handle, producer, hook=block_rows is not None)

    batch = Returned(rank, (8, 5), 2048)
    producer = Producer(batch, block_rows)
    with connect_for(rank, 8, 2048) as end:
        replay = replayable(rank, step)
        for _ in range(3):
            batch.redraw()
            producer.source.copy_(batch.output)
            sums = replay()
            end.settle()
            batch.check(sums)


@pytest.mark.gpu
@on_ranks(2)
def test_the_input_and_the_counters_may_be_dropped_while_the_send_waits(rank):
    batch, side = Returned(rank, (7, 4), 1024), torch.cuda.Stream()
    with connect_for(rank, 7, 1024) as end:
        handle = batch.dispatch(end).handle
        for _ in range(2):  # The first may wait for the stall while it loads a kernel.
            x = batch.output.clone()
            counters = torch.ones(len(x), dtype=torch.int32, device=rank.device)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                rank.stall(0.05)
                combined = batch.combine(end, handle, x, gate=Gate(counters, 1))
            del x, counters
            later = [torch.full_like(batch.output, torch.nan) for _ in range(4)]
            later += [torch.zeros(8, dtype=torch.int32, device=rank.device) for _ in range(16)]
            side.synchronize()
            batch.check(combined.x)


@pytest.mark.parametrize(
    ("block_rows", "value", "hook"), [(None, 76, False), (2, 78, True)], ids=["short", "over"]
)
@on_ranks(3)
def test_a_counter_that_misses_its_target_is_named_and_peers_name_its_rank(
    rank, block_rows, value, hook
):
    batch = Returned(rank, (8, 8, 8), experts=9)
    producer = Producer(batch, block_rows)
    counters, texts = producer.counters.fill_(77), ()
    if rank.index == 1:
        counter = max(producer.pieces)
        counters[counter] = value
        texts = f"counter {counter}", "expert", str(value), "77"
    # The peers would wait much longer, so they must be told.
    with connect_for(rank, 8, 256, **{"timeout": 1} if rank.index == 1 else {}) as end:
        handle = batch.dispatch(end).handle
        end.settle()
        rank.gather()
        start = time.monotonic()
        with fails(rank, end, "timeout", 1, *texts):
            batch.combine(end, handle, gate=Gate(counters, 77, block_rows), hook=hook).receive()
        assert time.monotonic() - start < 8
        rank.gather()  # Or the peers could learn of it by this rank's leaving.


@on_ranks(2)
def test_the_counter_is_named_even_if_a_peer_times_out_first(rank):
    batch = Returned(rank, (8, 8))
    with connect_for(rank, 8, 256, **{"timeout": 1} if rank.index == 0 else {}) as end:
        got = batch.dispatch(end)
        gate = Gate(torch.full_like(got.counts, 1 - rank.index), 1)
        texts = ("a counter of its gate", "counter 0") if rank.index == 1 else ()
        end.settle()
        rank.gather()
        with fails(rank, end, "timeout", 1, *texts):
            batch.combine(end, got.handle, gate=gate)
        rank.gather()


@on_ranks(3)
def test_with_masks_peers_go_on_without_a_rank_whose_counter_never_comes(rank):
    batch = Returned(rank, (8, 8, 8), experts=9)
    counters = torch.full((3,), int(rank.index != 1), dtype=torch.int32, device=rank.device)
    with connect_for(rank, 8, 256, masks=True, timeout=1 if rank.index == 1 else 3) as end:
        handle = batch.dispatch(end).handle
        end.settle()
        rank.gather()
        if rank.index == 1:
            with fails(rank, end, "timeout", 1, "counter"):
                batch.combine(end, handle, gate=Gate(counters, 1))
        else:
            sums = batch.combine(end, handle, gate=Gate(counters, 1)).x
            end.settle()
            assert end.masks().tolist() == [0, 1, 0]
            batch.masked = [1]
            assert_same(sums, batch.weighted(batch.outputs).bfloat16(), "the other ranks' sum")


@on_ranks(2)
def test_bad_gates_are_refused_by_name(rank):
    batch = Returned(rank, (4, 4), experts=4)  # Two experts of 8 rows.
    counters = torch.zeros(8, dtype=torch.int32, device=rank.device)
    refusals = [
        ("gate", counters),
        ("counters", Gate(None, 0)),
        ("counters", Gate(counters[:1], 0)),
        ("counters", Gate(counters[:5], 0, 3)),
        ("counters", Gate(counters.long(), 0)),
        ("counters", Gate(counters.float(), 0)),
        ("counters", Gate(counters.view(2, 4), 0)),
        ("counters", Gate(counters[::2], 0)),
        ("counters", Gate(counters.to("meta"), 0)),
        ("target", Gate(counters, -1)),
        ("target", Gate(counters, 2**32)),
        ("rows in a gate's block", Gate(counters, 0, 0)),
        ("sms", Gate(counters, 0, None, 0)),
    ]
    with connect_for(rank, 4, 256) as end:
        handle = batch.dispatch(end).handle
        for text, gate in refusals:
            with raises("invalid_argument", rank.index) as caught:
                batch.combine(end, handle, gate=gate)
            assert text in str(caught.value).lower(), (text, caught.value)
        # A copy would be made before the rows are written.
        with raises("invalid_argument", rank.index, "x ", "gate"):
            batch.combine(end, handle, batch.output.mT.contiguous().mT, gate=Gate(counters, 0))
        batch.expect(end, gate=Gate(counters[:6], 0, 3))
