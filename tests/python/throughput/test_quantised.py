"""Every format of the throughput dispatch, bit for bit."""

import pytest

from tests.python.harness.encoding import FORMATS, GROUPS, decode
from tests.python.harness.failures import raises
from tests.python.harness.graphs import replayable
from tests.python.harness.hard_values import ODD_GLOBAL_SCALES, hard_rows
from tests.python.harness.pool import on_ranks
from tests.python.harness.quantised import Quantised
from tests.python.harness.rank import HEAP_BYTES
from tests.python.harness.reference import Routes, assert_same

all_formats = pytest.mark.parametrize("format", FORMATS)


@all_formats
@on_ranks(2)
def test_special_values_and_every_tie_have_the_bits_of_the_reference(rank, format):
    x = hard_rows()
    tokens = (len(x) // 2, len(x) - len(x) // 2)
    with rank.communicator() as comm:
        for global_scale in (1.0, *ODD_GLOBAL_SCALES * (format == "nvfp4")):
            Quantised(rank, format, tokens, x=x, global_scale=global_scale).expect_throughput(comm)


@all_formats
@pytest.mark.parametrize("heap_bytes", [HEAP_BYTES, 0])
@on_ranks(3)
def test_any_hidden_size_order_and_layout(rank, format, heap_bytes):
    """Ranks differ in the layout. The longest rows are sent in several pieces."""
    sizes = (32, 96, 128, 640, 2880, 7168, 14336 + 32, 14336 + 128, 28672 + 96, 28672 + 384)
    with rank.communicator(heap_bytes) as comm:
        for hidden in (size for size in sizes if size % max(GROUPS[format], 32) == 0):
            batch = Quantised(rank, format, (5, 0, 3), hidden, seed=hidden)
            batch.expect_throughput(comm, 4, column_major=rank.index != 1, max_rows=41)
            got = batch.expect_throughput(comm, column_major=rank.index == 1)
            if format != "nvfp4":
                expected = decode(got.x, got.scales, format).bfloat16()
                assert_same(got.dequantize().cpu(), expected, "dequantised rows")


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
@on_ranks(2)
def test_a_long_batch(rank, format):
    with rank.communicator() as comm:
        Quantised(rank, format, (700, 300), 1056).expect_throughput(comm, 8, rank.index == 0)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
@on_ranks(2)
def test_replays_follow_new_values_routing_and_global_scales(rank, format):
    static, *batches = (
        Quantised(rank, format, (8, 5), 2880, global_scale=3.0**seed, seed=seed)
        for seed in range(4)
    )
    options = {"num_experts": static.experts, "max_rows": 13, **static.form}
    with rank.communicator() as comm:
        replay = replayable(rank, lambda: comm.dispatch(static.x, static.ids, **options))
        for batch in batches:
            static.x.copy_(batch.x)
            static.ids.copy_(batch.ids)
            if format == "nvfp4":
                static.form["global_scale"].copy_(batch.form["global_scale"])
            batch.check_throughput(replay(), Routes(batch.all_ids, batch.experts))


@on_ranks(3)
def test_ranks_must_agree_on_the_format_even_where_its_sizes_are_the_same(rank):
    batch = Quantised(rank, "mxfp8" if rank.index == 1 else "fp8_ue8m0", (3, 4, 2), 128)
    with rank.communicator() as comm, raises("mismatch", 1, "the wire format is"):
        comm.dispatch(batch.x, batch.ids, num_experts=batch.experts, **batch.form)
        comm.synchronize()


@on_ranks(2)
def test_bad_formats_and_scales_are_refused_by_name(rank):
    batch = Quantised(rank, "nvfp4", (4, 4))
    x, one = batch.x, batch.form["global_scale"]
    with rank.communicator() as comm:
        got = batch.expect_throughput(comm)
        for text, rows, options in (
            ("format is 'fp4'", x, {"format": "fp4"}),
            ("logfmt", x, {"format": "logfmt"}),
            ("format and fp8", x, {"format": "fp8", "fp8": "plain"}),
            ("multiple of 32", x[:, :48], batch.form),
            ("has scales already", x, {"format": "mxfp8", "scales": batch.scales[rank.index]}),
            ("needs a global scale", x, {"format": "nvfp4"}),
            ("the global scale", x, {"format": "nvfp4", "global_scale": one.double()}),
            ("global scale", x, {"format": "mxfp8", "global_scale": one}),
        ):
            routings = {"expert_ids": batch.ids, "num_experts": 5}, {"handle": got.handle}
            for routing in routings:
                with raises("invalid_argument", rank.index) as caught:
                    comm.dispatch(rows, **routing, **options)
                assert text in str(caught.value).lower(), (text, caught.value)
        with raises("invalid_argument", -1, "NVFP4 rows need the global scale"):
            got.dequantize()
        batch.expect_throughput(comm)
