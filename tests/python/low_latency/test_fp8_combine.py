"""A low-latency combine whose rows travel as E4M3."""

import torch

from tests.python.harness.failures import fails, raises
from tests.python.harness.graphs import replayable
from tests.python.harness.hard_values import HIDDEN, hard_rows
from tests.python.harness.pool import on_ranks
from tests.python.harness.quantised import Returned, connect_for, cut_off_last_rank
from tests.python.harness.reference import assert_same


@on_ranks(3)
def test_sums_have_the_bits_of_the_reference_and_are_within_the_stated_error(rank):
    def largest_error(rows):
        size = rows.float().abs()
        largest = size.unflatten(1, (rows.shape[1] // 128, 128)).amax(2).clamp(min=1e-4)
        return torch.maximum(size / 16, largest.repeat_interleave(128, 1) / (448 * 1024))

    sizes = (128, 640, 7168, 14336 + 128, 28672 + 384)
    with connect_for(rank, 5, max(sizes)) as end:
        for turn, hidden in enumerate(sizes):
            batch = Returned(rank, (5, 0, 3), hidden, "fp8", seed=hidden)
            sums = batch.expect(end, hook=turn % 2 == 1).x.float()
            slack = batch.weighted([largest_error(x) for x in batch.outputs], batch.weights.abs())
            error = (sums - batch.weighted(batch.outputs)).abs()
            assert (error <= slack + sums.abs() / 256).all()


@on_ranks(2)
def test_special_values_and_every_tie_have_the_bits_of_the_reference(rank):
    """Each token has one row, of weight 1, so that no sum hides a difference."""
    x = hard_rows()
    batch = Returned(rank, (len(x) // 2, len(x) - len(x) // 2), HIDDEN, "fp8", experts=1)
    batch.ids[:, ::2] = -1
    batch.weights[:, 1] = 1
    batch.redraw(x)
    with connect_for(rank, batch.max_tokens, HIDDEN) as end:
        batch.expect(end)


@on_ranks(2)
def test_rows_with_gaps_between_them_and_a_given_output(rank):
    batch = Returned(rank, (6, 4), 384, "fp8")
    spaced = torch.cat([batch.output, torch.full_like(batch.output, torch.nan)], 2)[:, :, :384]
    out = torch.empty_like(batch.result)
    with connect_for(rank, 6, 384) as end:
        assert batch.expect(end, output=spaced, out=out, wait=False).x is out


@on_ranks(3)
def test_masked_ranks_add_nothing(rank):
    with connect_for(rank, 6, 384, masks=True) as end:
        Returned(rank, (6, 2, 5), 384, "fp8").expect(end)
        masked = cut_off_last_rank(rank, end)
        assert (
            Returned(rank, (6, 6, 5), 384, "fp8", seed=1, masked=masked)
            .expect(end)
            .incomplete.any()
        )


@on_ranks(2)
def test_replays_follow_new_rows(rank):
    batch = Returned(rank, (8, 5), 2048, "fp8")
    static = batch.output.clone()
    with connect_for(rank, 8, 2048) as end:
        replay = replayable(rank, lambda: batch.combine(end, batch.dispatch(end).handle, static).x)
        for _ in range(3):
            batch.redraw()
            static.copy_(batch.output)
            batch.check(replay())


@on_ranks(3)
def test_ranks_must_agree_on_the_format(rank):
    batch = Returned(rank, (3, 4, 2), format="fp8" if rank.index == 1 else None)
    with connect_for(rank, 4, 256) as end:
        handle = batch.dispatch(end).handle
        end.settle()
        rank.gather()
        with fails(rank, end, "mismatch", 1, "the wire format is FP8 on rank 1"):
            batch.combine(end, handle)


@on_ranks(2)
def test_logfmt_has_two_names_and_other_formats_are_refused(rank):
    batch = Returned(rank, (4, 4), 512)
    small = batch.output / 1024
    with connect_for(rank, 4, 512) as end:
        handle = batch.dispatch(end).handle
        for text, rows, options in (
            ("format is 'fp4'", small, {"format": "fp4"}),
            ("MXFP8", small, {"format": "mxfp8"}),
            ("UE8M0", small, {"format": "fp8_ue8m0"}),
            ("format and logfmt", small, {"format": "fp8", "logfmt": True}),
            ("bfloat16", small.half(), {"format": "fp8"}),
            ("multiple of 128", small[:, :, :96], {"format": "fp8"}),
        ):
            with raises("invalid_argument", rank.index, text):
                batch.combine(end, handle, rows, **options)
        named, short, plain = (
            batch.combine(end, handle, small, **options).x
            for options in ({"format": "logfmt"}, {"logfmt": True}, {})
        )
        assert_same(named, short, "LogFMT")
        assert not torch.equal(named, plain)
