"""FP8, LogFMT and values that are not finite, in the low-latency mode."""

import itertools

import torch

from tests.python.harness.apis import both_apis, connect_low_latency
from tests.python.harness.case import Payload
from tests.python.harness.draw import Draw
from tests.python.harness.formats import FP8_KINDS, GROUP, dequantize, logfmt_error
from tests.python.harness.low_latency_case import Exchange, LowLatencyCase
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.low_latency_reference import Arrival, LowLatencyRoutes
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same


def swap(rank, end, x, fp8=None):
    """Each of two ranks sends the same `x` to the other's only expert, and so gets it back."""
    ids = [torch.full((len(x), 1), 1 - source, device=rank.device) for source in range(2)]
    got = end.low_latency_dispatch(x, ids[rank.index], 2, len(x), fp8=fp8)
    routes = LowLatencyRoutes(ids, 2)
    arrival = Arrival(routes, rank.index, len(x), [x, x], fp8)
    arrival.check(got)
    return got, routes, arrival, ids[rank.index]


@both_apis
@on_ranks(2)
def test_scales_of_zero_tiny_and_vast_groups_are_sound(rank, api):
    sizes = torch.tensor([0, 1e-30, 1e30, 1], device=rank.device).repeat(4, 4)
    sizes = sizes.repeat_interleave(GROUP, 1)
    x = (Draw(rank.device, 0).integers(-2, 2, 4, 2048) * sizes).bfloat16()
    with connect_low_latency(rank, api) as end:
        for fp8 in FP8_KINDS:
            got, *_ = swap(rank, end, x, fp8)
            data, scales = got.x[0, :4], got.scales[0, :4]
            factors = dequantize(torch.ones_like(x), scales)
            assert (factors.isfinite() & (factors > 0)).all()
            assert fp8 == "plain" or (factors.cpu().frexp().mantissa == 0.5).all()
            values = dequantize(data, scales)
            assert (values[sizes < 1] == 0).all()
            assert ((values - x).abs() <= x.abs() / 16)[sizes >= 1].all()


@both_apis
@on_ranks(2)
def test_every_finite_bfloat16_is_quantised_by_the_formula(rank, api):
    """In order, neighbours share a scale and meet ties. Shuffled, most become subnormal or zero."""
    magnitudes = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)
    values = torch.cat([magnitudes, -magnitudes])
    shuffled = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
    # With 448 as the largest of a group, its scale is on the edge between two powers of two.
    small = values[values.abs() <= 448][: 255 * (GROUP - 1)].view(255, GROUP - 1)
    edge = torch.cat([small, small.new_full((255, 1), 448)], 1)
    x = torch.cat([values, shuffled, edge.flatten()]).view(-1, 15 * GROUP).to(rank.device)
    with connect_low_latency(rank, api, len(x)) as end:
        for fp8 in FP8_KINDS:
            swap(rank, end, x, fp8)


@both_apis
@on_ranks(3)
def test_scales_follow_their_rows_at_any_hidden_size(rank, api):
    with connect_low_latency(rank, api, 9, 7168, 3) as end:
        for fp8, hidden in itertools.product(FP8_KINDS, (128, 640, 7168)):
            case = LowLatencyCase((9, 1, 5), 9, Payload(hidden=hidden), fp8, 3, combines=())
            Exchange(rank, case).run(end)


@both_apis
@on_ranks(2)
def test_a_nan_or_an_infinity_stays_in_its_token(rank, api):
    with connect_low_latency(rank, api) as end:
        for fp8, logfmt in ((None, False), (None, True), *((kind, False) for kind in FP8_KINDS)):
            layer = LowLatencyLayer(rank, 8, fp8=fp8)
            expected = layer.result
            layer.x[1, 5], layer.x[3, 200], layer.x[4, 2047] = torch.nan, torch.inf, -torch.inf
            got = layer.dispatch(end)
            combined = layer.combine(end, got, logfmt=logfmt).x
            sound = [0, 2, 5, 6, 7]
            assert_same(combined[sound], expected[sound], "the other tokens")
            assert combined[1, 5].isnan()
            assert not (combined[3, 200].isfinite() or combined[4, 2047].isfinite())
            # The largest magnitude ignores NaN, so not even its group suffers.
            assert_same(combined[1, 6:], expected[1, 6:], "the neighbours of NaN")
            assert_same(combined[3, 256:], expected[3, 256:], "the groups beside an infinity")


def logfmt_rows(rank, hidden):
    """Rows 0 to 2 suit LogFMT throughout. In the others, one group spoils the first block."""
    draw = Draw(rank.device, hidden)
    x = draw.reals(torch.float32, 8, hidden).clamp_(-3.9, 3.9) / 4
    x[1, ::7] = 0  # This widens the grid to its limit of 32 octaves,
    x[2] /= 1 << draw.integers(0, 30, hidden)
    x[2, ::5] *= 2.0**-20  # and these fall below it.
    x[3, 300] = 1
    x[4, 300] = -2.5
    x[5, 128:256] = 0
    x[6, 128:256] = x[6, 128:256].sign() / 8
    x[7, 300] = 1e30
    return x.bfloat16()


@both_apis
@on_ranks(2)
def test_logfmt_is_within_half_a_step_and_leaves_other_blocks_exact(rank, api):
    with connect_low_latency(rank, api, hidden=2880) as end:
        for hidden, block in ((2048, 1024), (1536, 512), (2880, 512), (384, 512)):
            x = logfmt_rows(rank, hidden)
            got, routes, arrival, ids = swap(rank, end, x)
            ones = torch.ones(8, 1, device=rank.device)
            combined = end.low_latency_combine(
                arrival.spread(x), ids, ones, got.handle, logfmt=True
            ).x
            routes.check_sum(rank.index, combined, [x, x], ids, ones, logfmt=True)

            whole = hidden - hidden % block
            assert not logfmt_error(x)[3:, :block].any()
            assert_same(combined[:, whole:], x[:, whole:] + 0, "the partial block")
            changed = (combined != x)[:, :whole].unflatten(1, (whole // block, block)).any(2)
            assert changed[:3].all() and changed[:, 1:].all(), "a block was not encoded"
            assert (combined[x == 0] == 0).all()


@both_apis
@on_ranks(3)
def test_logfmt_sums_encoded_and_plain_blocks_with_weights(rank, api):
    with connect_low_latency(rank, api, hidden=7168, topk=8) as end:
        for hidden in (7168, 2560):
            rows = Payload(hidden=hidden)
            case = LowLatencyCase((8, 0, 5), topk=8, experts=24, output=rows, logfmt=True)
            Exchange(rank, case).run(end)
