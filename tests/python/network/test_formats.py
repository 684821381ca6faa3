"""Quantised rows and gated combines between nodes."""

import pytest

from tests.python.harness.network import bytes_between_nodes, split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.producer import expect_gated
from tests.python.harness.quantised import (
    Quantised,
    Returned,
    connect_for,
    cut_off_last_rank,
    layouts_of,
)

TOKENS = (9, 0, 12, 5)
LONG = 14336 + 128

all_ways = pytest.mark.parametrize(
    "way",
    [("mesh", "libfabric"), ("rails", "wire"), ("mesh", "wire", True), ("rails", "wire", True)],
    ids=["mesh", "rails", "eager", "rails-eager"],
)


@all_ways
@on_ranks(4)
def test_low_latency_calls_in_every_format(rank, way):
    with split_into_nodes(2, *way), connect_for(rank, 12, LONG) as end:
        for format, hidden in (
            ("nvfp4", 32),
            ("nvfp4", 2880),
            ("nvfp4", LONG),
            ("mxfp8", 96),
            ("mxfp8", 7168),
            ("fp8", 640),
        ):
            batch = Quantised(rank, format, TOKENS, hidden, seed=hidden)
            batch.expect(end)
            layout = layouts_of(format)[-1 - rank.index % 2]
            batch.expect(end, layout, token_scales=True, quantised=rank.index < 3, hook=True)
        for hidden in (128, 2560, LONG):
            Returned(rank, TOKENS, hidden, "fp8", seed=hidden).expect(end, hook=hidden == 2560)
        assert bytes_between_nodes(end.comm) > 0


@pytest.mark.parametrize("way", [("mesh", "libfabric"), ("rails", "wire")], ids=["mesh", "rails"])
@on_ranks(4)
def test_throughput_dispatches_in_the_formats_with_small_groups(rank, way):
    with split_into_nodes(2, *way), rank.communicator() as comm:
        for format, hidden in (("nvfp4", 32), ("nvfp4", 2880), ("mxfp8", 96), ("mxfp8", LONG)):
            batch = Quantised(rank, format, TOKENS, hidden, seed=hidden)
            batch.expect_throughput(comm)
            batch.expect_throughput(comm, 4, column_major=True, max_rows=90)
        assert bytes_between_nodes(comm) > 0


@all_ways
@on_ranks(4)
def test_gated_combines(rank, way):
    with split_into_nodes(2, *way), connect_for(rank, 12, 2560) as end:
        expect_gated(end, Returned(rank, TOKENS, 2560))
        expect_gated(end, Returned(rank, TOKENS, 384, seed=1), 5, hook=True)
        expect_gated(end, Returned(rank, TOKENS, 2560, "fp8", seed=2), 4)
        assert bytes_between_nodes(end.comm) > 0


@on_ranks(4)
def test_formats_and_gates_with_a_masked_rank(rank):
    with split_into_nodes(2), connect_for(rank, 12, 384, masks=True) as end:
        masked = cut_off_last_rank(rank, end)
        Quantised(rank, "nvfp4", TOKENS, 96, masked=masked).expect(end, token_scales=True)
        expect_gated(end, Returned(rank, TOKENS, 384, "fp8", masked=masked), 5, hook=True)
