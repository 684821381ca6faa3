"""Formats by their names in the calls with gradients. MXFP8 has them, and NVFP4 has none."""

import pytest
import torch

import shuttle_ep
from tests.python.harness.encoding import decode, encode
from tests.python.harness.exact_batch import EXPERTS, Batch, Gains, gain
from tests.python.harness.failures import raises
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same

TOKENS = (9, 17)


def uneven_batch(rank, hidden):
    """Each 32 channels have a scale of their own, and E4M3 holds them exactly."""
    batch = Batch(rank, tokens=TOKENS, hidden=hidden, dtype=torch.bfloat16)
    with torch.no_grad():
        batch.x *= 1 << torch.arange(hidden, device=rank.device) // 32 % 3
    # So that the weights' gradients stay small enough to be exact.
    batch.gradient[:, 1::2] = 0
    return batch


class Dequantizing(Gains):
    def forward(self, rows, counts):
        return super().forward(rows.dequantize(), counts)


class OneExpert(torch.nn.Module):
    def __init__(self, expert, group):
        super().__init__()
        self.gain, self.group = gain(expert), group

    def forward(self, rows):
        assert isinstance(rows, shuttle_ep.Fp8Rows) and len(rows) == 3 and rows.group == self.group
        return rows.dequantize() * self.gain


@pytest.mark.parametrize("hidden", [96, 128, 2880])
@on_ranks(2)
def test_the_rows_gradient_returns_to_the_tokens_unrounded(rank, hidden):
    batch = uneven_batch(rank, hidden)
    x, ids = (batch.x.detach() * 0.37).requires_grad_(), batch.ids[:, :1]
    values = decode(*encode(x.detach(), "mxfp8"), "mxfp8").to(x) * (ids >= 0)
    gradient = batch.gradient * 0.013
    with rank.communicator() as comm:
        first = shuttle_ep.dispatch(comm, x, ids, num_experts=EXPERTS, max_rows=33, format="mxfp8")
        again = comm.dispatch(x, handle=first.handle, format="mxfp8", column_major_scales=True)
        for got in (first, again):
            assert got.format == "mxfp8" and got.placeholder.shape == got.x.shape
            sums = comm.combine(got.dequantize(), got.handle).x
            assert torch.equal(sums, values)
            assert torch.equal(torch.autograd.grad(sums, x, gradient)[0], gradient * (ids >= 0))


@pytest.mark.parametrize(("format", "group"), [("mxfp8", 32), ("fp8_ue8m0", 128)])
@on_ranks(2)
def test_the_layers_experts_know_the_group_where_shapes_do_not_tell_it(rank, format, group):
    batch = uneven_batch(rank, 128)
    with rank.communicator() as comm:
        listed = [OneExpert(expert, group) for expert in comm.local_experts(EXPERTS)]
        for experts, options in (
            (listed, {"alignment": 4}),
            (Dequantizing(rank), {"max_rows": 64}),
        ):
            layer = shuttle_ep.ExpertParallel(comm, experts, EXPERTS, format=format, **options)
            batch.expect(layer(*batch.inputs))


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "backend", ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.slow)]
)
@on_ranks(2, seconds=280)
def test_a_layer_compiles_to_one_graph(rank, backend):
    torch.compiler.reset()
    batch = uneven_batch(rank, 128)
    with rank.communicator(timeout=240) as comm:
        options = {"format": "mxfp8", "max_rows": 65}
        layer = shuttle_ep.ExpertParallel(comm, Dequantizing(rank), EXPERTS, **options)
        batch.expect(torch.compile(layer, fullgraph=True, backend=backend)(*batch.inputs))


@on_ranks(1)
def test_rows_of_the_wrong_class_are_not_dequantised(rank):
    x = uneven_batch(rank, 256).x.detach()
    members = [*(part.to(rank.device) for part in encode(x, "mxfp8")), None]
    assert_same(shuttle_ep.MxFp8Rows(*members).dequantize(), x, "dequantised rows")
    with raises("invalid_argument", -1, "apply your own scales yourself"):
        shuttle_ep.Fp8Rows(*members).dequantize()


@on_ranks(1)
def test_a_callers_own_scales_are_not_guessed_at_where_two_formats_have_their_shape(rank):
    x = uneven_batch(rank, 128).x.detach()
    data, scales = (part.to(rank.device) for part in encode(x, "mxfp8"))
    ids = torch.zeros(len(x), 1, dtype=torch.int64, device=rank.device)
    with rank.communicator() as comm:
        got = comm.dispatch(data, ids, num_experts=1, scales=scales)
    with raises("invalid_argument", -1, "could be UE8M0 or MXFP8"):
        got.dequantize()
    assert_same(shuttle_ep.MxFp8Rows(got.x, got.scales, None).dequantize(), x, "dequantised rows")


@on_ranks(2)
def test_what_has_no_backward_pass_is_refused(rank):
    batch = uneven_batch(rank, 128)
    scale = torch.ones(1, device=rank.device)
    with rank.communicator() as comm:
        handle = comm.dispatch(*batch.inputs, num_experts=EXPERTS).handle
        for routing in ({"expert_ids": batch.ids, "num_experts": EXPERTS}, {"handle": handle}):
            for format, text in (
                ("nvfp4", "NVFP4 rows have no backward pass"),
                ("mxfp8", "global_scale has no backward pass"),
            ):
                with raises("invalid_argument", rank.index, text):
                    comm.dispatch(batch.x, **routing, format=format, global_scale=scale)
            with raises("invalid_argument", rank.index, "format is 'fp4'"):
                comm.dispatch(batch.x, **routing, format="fp4")
            with torch.no_grad():
                got = comm.dispatch(batch.x, **routing, format="nvfp4", global_scale=scale)
            assert got.x.dtype == torch.uint8
        both = {"format": "mxfp8", "fp8": "plain"}
        with raises("invalid_argument", rank.index, "format and fp8"):
            shuttle_ep.dispatch(comm, *batch.inputs, num_experts=EXPERTS, **both)
        for options, text in ((both, "format and fp8"), ({"format": "nvfp4"}, "format is 'nvfp4'")):
            with raises("invalid_argument", rank.index, text):
                shuttle_ep.ExpertParallel(comm, Dequantizing(rank), EXPERTS, **options)
