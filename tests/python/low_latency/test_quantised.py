"""Every format of the low-latency dispatch, bit for bit, and rows that are already quantised."""

import itertools

import pytest
import torch

from tests.python.harness.encoding import FORMATS, GROUPS, encode
from tests.python.harness.failures import fails, raises
from tests.python.harness.formats import FP8_KINDS, quantize
from tests.python.harness.graphs import replayable
from tests.python.harness.hard_values import HIDDEN, ODD_GLOBAL_SCALES, hard_rows
from tests.python.harness.pool import on_ranks
from tests.python.harness.quantised import Quantised, connect_for, cut_off_last_rank, layouts_of
from tests.python.harness.reference import assert_same

all_formats = pytest.mark.parametrize("format", FORMATS)


def test_the_two_references_agree_on_finite_rows():
    x = hard_rows().nan_to_num(0, 0, 0)
    for kind, format in zip(FP8_KINDS, FORMATS, strict=False):
        for by_table, by_cast in zip(encode(x, format), quantize(x, kind), strict=True):
            assert_same(by_table, by_cast, format)


def test_the_reference_gives_an_example_of_nvfp4():
    x = [12, -12, 0.5, 1.5, 2.5, 3.5, 5, 7, 10, 10.5, 0, -0.0, -0.25, 1, 6, 8]
    data, scales = encode(torch.tensor([x + [torch.inf] + [1] * 15]), "nvfp4", 2.0)
    assert data.tolist() == [[0xF7, 0x20, 0x42, 0x64, 0x76, 0x80, 0x18, 0x65] + [0x77] * 8]
    assert scales.tolist() == [[0x7F48]]  # 4, and NaN.


@all_formats
@on_ranks(2)
def test_special_values_and_every_tie_have_the_bits_of_the_reference(rank, format):
    x = hard_rows()
    tokens = (len(x) // 2, len(x) - len(x) // 2)
    with connect_for(rank, max(tokens), HIDDEN) as end:
        for global_scale in (1.0, *ODD_GLOBAL_SCALES * (format == "nvfp4")):
            Quantised(rank, format, tokens, x=x, global_scale=global_scale).expect(end)


@all_formats
@on_ranks(3)
def test_any_hidden_size_in_any_layout(rank, format):
    """Ranks differ in the layout. The longest rows are sent in several pieces."""
    sizes = (32, 96, 128, 640, 2880, 7168, 14336 + 32, 14336 + 128, 28672 + 96, 28672 + 384)
    layouts = layouts_of(format)
    with connect_for(rank, 5, max(sizes)) as end:
        for hidden in (size for size in sizes if size % max(GROUPS[format], 32) == 0):
            batch = Quantised(rank, format, (5, 0, 3), hidden, seed=hidden)
            for turn in range(len(layouts)):
                layout = layouts[(turn + rank.index) % len(layouts)]
                batch.expect(end, layout, token_scales=turn == 1, hook=turn == 0)
            batch.scramble()
            batch.expect(end, layouts[-1], token_scales=True, quantised=True)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
@on_ranks(2)
def test_an_expert_with_several_tiles_of_rows_beside_a_rank_with_no_expert(rank, format):
    batch = Quantised(rank, format, (150, 141), 160, experts=1)
    with connect_for(rank, 150, 160) as end:
        for layout in (None, *layouts_of(format)):
            batch.expect(end, layout, token_scales=True)


@all_formats
@on_ranks(3)
def test_ranks_need_not_agree_on_who_quantises_and_may_have_no_tokens(rank, format):
    with connect_for(rank, 7, 384) as end:
        for tokens, token_scales in itertools.product(((7, 4, 0), (0, 0, 0)), (False, True)):
            batch = Quantised(rank, format, tokens, 384)
            batch.expect(end, token_scales=token_scales, quantised=rank.index != 1, wait=False)


@on_ranks(2)
def test_quantised_rows_and_their_scales_may_have_any_type_and_strides(rank):
    def strided(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    batch = Quantised(rank, "mxfp8", (4, 6), 256).scramble()
    x, scales = batch.data[rank.index].view(torch.uint8), batch.scales[rank.index]
    with connect_for(rank, 6, 256) as end:
        for dtype in (torch.uint8, torch.int16, torch.float32, torch.int64):
            got = end.low_latency_dispatch(
                strided(x.view(torch.int8)),
                batch.ids,
                batch.experts,
                6,
                format="mxfp8",
                scales=strided(scales.view(dtype)),
                token_scales=strided(batch.token_scales[rank.index].view(torch.int32)).view(
                    torch.float32
                ),
            )
            batch.check(got, token_scales=True)


@on_ranks(1)
def test_only_the_first_element_of_a_global_scale_counts(rank):
    batch = Quantised(rank, "nvfp4", (4,), global_scale=5.0)
    values = torch.arange(4.0, 13, device=rank.device)[1:]
    with connect_for(rank, 4, 256) as end:
        for scale in (values[0], values[:1], values, values[::2], values.view(2, 2, 2)):
            batch.expect(end, global_scale=scale)


@all_formats
@on_ranks(3)
def test_masked_ranks_send_nothing(rank, format):
    with connect_for(rank, 6, 384, masks=True) as end:
        Quantised(rank, format, (6, 2, 5), 384).expect(end)
        batch = Quantised(rank, format, (6, 2, 5), 384, seed=1, masked=cut_off_last_rank(rank, end))
        for quantised in (False, True):
            batch.expect(end, token_scales=True, quantised=quantised)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
@on_ranks(2)
def test_replays_follow_new_values_routing_and_global_scales(rank, format):
    static, *batches = (
        Quantised(rank, format, (8, 5), 2880, global_scale=3.0**seed, seed=seed)
        for seed in range(4)
    )
    with connect_for(rank, 8, 2880) as end:
        replay = replayable(rank, lambda: static.dispatch(end, token_scales=True))
        for batch in batches:
            static.x.copy_(batch.x)
            static.ids.copy_(batch.ids)
            static.token_scales[rank.index].copy_(batch.token_scales[rank.index])
            if format == "nvfp4":
                static.form["global_scale"].copy_(batch.form["global_scale"])
            batch.check(replay(), token_scales=True)


@pytest.mark.parametrize(
    ("formats", "token_scales"),
    [(("fp8_ue8m0", "mxfp8"), False), (("mxfp8", "nvfp4"), False), (("nvfp4", "nvfp4"), True)],
)
@on_ranks(3)
def test_ranks_must_agree_on_the_format_and_on_token_scales(rank, formats, token_scales):
    odd = rank.index == 1
    batch = Quantised(rank, formats[odd], (3, 4, 2), 128)
    text = "token_scales argument" if token_scales else "the wire format is"
    with connect_for(rank, 4, 128) as end, fails(rank, end, "mismatch", 1, text):
        batch.dispatch(end, token_scales=token_scales and odd)


@on_ranks(2)
def test_bad_formats_and_scales_are_refused_by_name(rank):
    batch = Quantised(rank, "nvfp4", (4, 4))
    x, data, scales = batch.x, batch.data[rank.index], batch.scales[rank.index]
    one, four = batch.form["global_scale"], batch.token_scales[rank.index]
    nvfp4, ready = {"format": "nvfp4"}, {"format": "nvfp4", "scales": scales}
    refusals = [
        ("format is 'fp4'", x, {"format": "fp4"}),
        ("logfmt", x, {"format": "logfmt"}),
        ("format and fp8", x, {"format": "fp8", "fp8": "plain"}),
        ("fp8 is 'mxfp8'", x, {"fp8": "mxfp8"}),
        ("bfloat16", x.half(), {"format": "mxfp8"}),
        ("multiple of 32", x[:, :48], {"format": "mxfp8"}),
        ("multiple of 32", x[:, :48], batch.form),
        ("needs a global scale", x, nvfp4),
        ("the global scale", x, nvfp4 | {"global_scale": 1.0}),
        ("the global scale", x, nvfp4 | {"global_scale": one.double()}),
        ("the global scale", x, nvfp4 | {"global_scale": four[:0]}),
        ("global scale", x, {"format": "mxfp8", "global_scale": one}),
        ("global scale", x, {"global_scale": one}),
        ("global scale", data, ready | {"global_scale": one}),
        ("scale layout is 'diagonal'", x, {"format": "fp8", "scale_layout": "diagonal"}),
        ("tiled", x, {"format": "fp8", "scale_layout": "tiled"}),
        ("no format", data, {"scales": scales}),
        ("scales", data, ready | {"scales": scales[:, 1:]}),
        ("scales", data, ready | {"scales": scales[1:]}),
        ("pass its bytes", x, ready),
        ("no format", x, {"token_scales": four}),
        ("token scales", data, ready | {"token_scales": four[1:]}),
        ("token scales", data, ready | {"token_scales": four.half()}),
    ]
    with connect_for(rank, 4, 256) as end:
        for text, rows, options in refusals:
            with raises("invalid_argument", rank.index) as caught:
                end.low_latency_dispatch(rows, batch.ids, batch.experts, 4, **options)
            assert text in str(caught.value).lower(), (text, caught.value)
        batch.expect(end)
