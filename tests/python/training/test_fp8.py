"""Rows travel as E4M3, and their gradients as bfloat16.

Tokens are small integers, which scales that are powers of two keep exactly. The gradients have more
bits than E4M3 holds, so one that was rounded to it would show.
"""

import itertools

import pytest
import torch
from torch import nn

import shuttle_ep
from tests.python.harness.exact_batch import EXPERTS, TOKENS, Batch, Gains, gain
from tests.python.harness.failures import raises
from tests.python.harness.formats import FP8_KINDS, dequantize, quantize
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks

HIDDEN = 512


def fp8_batch(rank, tokens=TOKENS):
    batch = Batch(rank, tokens=tokens, hidden=HIDDEN, dtype=torch.bfloat16)
    batch.gradient[:, 0] = 1 + 1 / 8
    return batch


class LikeAGemm(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x, scales, _placeholder):
        return dequantize(x, scales).bfloat16()

    @staticmethod
    def backward(_ctx, gradient):
        return None, None, gradient


class Fp8Gains(Gains):
    """It takes both ways to the rows."""

    def forward(self, rows, counts):
        return super().forward((LikeAGemm.apply(*rows) + rows.dequantize()) / 2, counts)


class Fp8Gain(nn.Module):
    def __init__(self, expert):
        super().__init__()
        self.gain = gain(expert)

    def forward(self, rows):
        return LikeAGemm.apply(*rows) * self.gain


@pytest.mark.parametrize("kind", FP8_KINDS)
@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_the_rows_gradient_returns_to_the_tokens_unrounded(rank, ranks_per_node, kind):
    batch = fp8_batch(rank)
    x = (batch.x.detach() * 0.37).requires_grad_()
    # One expert, so that each sum has one row and is exact.
    ids = batch.ids[:, :1]
    values = dequantize(*quantize(x.detach(), kind)).bfloat16() * (ids >= 0)
    gradient = batch.gradient * 0.013
    with split_into_nodes(ranks_per_node, network="wire"), rank.communicator() as comm:
        for expert_major, max_rows in itertools.product((False, True), (None, 33)):
            form = {"fp8": kind, "column_major_scales": expert_major, "wait": max_rows is None}
            first = comm.dispatch(
                x, ids, num_experts=EXPERTS, expert_major=expert_major, max_rows=max_rows, **form
            )
            first.wait()
            for got in (first, comm.dispatch(x, handle=first.handle, **form)):
                got.wait()
                held, spare = got.placeholder, first.handle.source_tokens < 0
                assert (held.shape, held.dtype, held.stride()) == (got.x.shape, x.dtype, (0, 0))
                assert held.isnan().all() and not got.scales.requires_grad
                assert not got.x.view(torch.uint8)[spare].any() and not got.scales[spare].any()
                sums = comm.combine(got.dequantize(), got.handle).x
                assert torch.equal(sums, values)
                assert torch.equal(torch.autograd.grad(sums, x, gradient)[0], gradient * (ids >= 0))


@pytest.mark.parametrize("kind", ["power_of_two", "ue8m0"])
@on_ranks(4)
def test_the_layers_experts_get_rows_scales_and_placeholder(rank, kind):
    batch = fp8_batch(rank)
    placement = [3, 0, 0, 3, 1, 0, 3, 1]  # Rank 2 has none.
    listed = [Fp8Gain(expert) for expert, owner in enumerate(placement) if owner == rank.index]
    with rank.communicator() as comm:
        for experts, options in (
            (listed, {"placement": placement}),
            (listed, {"placement": placement, "alignment": 4, "column_major_scales": True}),
            (Fp8Gains(rank), {"max_rows": 64}),
        ):
            layer = shuttle_ep.ExpertParallel(comm, experts, EXPERTS, fp8=kind, **options)
            batch.expect(layer(*batch.inputs))
            with torch.no_grad(), torch.autocast(rank.device.type, torch.bfloat16):
                result = layer(batch.x.float(), batch.ids, batch.weights)
            assert torch.equal(result, batch.result())
        with raises("invalid_argument", rank.index, "fp8 is True; pass one of None, 'plain'"):
            shuttle_ep.ExpertParallel(comm, listed, EXPERTS, fp8=True)


@on_ranks(2)
def test_a_gradient_that_reaches_the_e4m3_rows_is_an_error(rank):
    batch = fp8_batch(rank, (9, 17))
    with rank.communicator() as comm:
        first = comm.dispatch(*batch.inputs, num_experts=EXPERTS, fp8="plain")
        for got in (first, comm.dispatch(batch.x, handle=first.handle, fp8="plain")):
            loss = 1e-9 * got.x.float().sum() + got.dequantize().sum()  # In E4M3 that is zero.
            with raises("invalid_argument", rank.index, "E4M3 rows", "use dequantize()"):
                loss.backward()


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        ("aot_eager_decomp_partition", "ue8m0"),
        *(pytest.param("inductor", kind, marks=pytest.mark.slow) for kind in FP8_KINDS[1:]),
    ],
)
@on_ranks(2, seconds=280)
def test_it_compiles_and_with_max_rows_is_one_graph(rank, backend, kind):
    torch.compiler.reset()
    batch = fp8_batch(rank, (9, 17))
    with rank.communicator(timeout=240) as comm:
        options = {"fp8": kind, "column_major_scales": True, "max_rows": 65}
        layer = shuttle_ep.ExpertParallel(comm, Fp8Gains(rank), EXPERTS, **options)
        batch.expect(torch.compile(layer, fullgraph=True, backend=backend)(*batch.inputs))
        waiting = shuttle_ep.ExpertParallel(comm, Fp8Gains(rank), EXPERTS, fp8=kind)
        result = torch.compile(waiting, backend=backend)(*batch.inputs, shared=torch.zeros_like)
        batch.expect(result)

        def misuse(x):
            return comm.dispatch(x, batch.ids, num_experts=EXPERTS, **options).x.float().sum()

        with pytest.raises(RuntimeError, match="a gradient has reached a dispatch's E4M3 rows"):
            torch.compile(misuse, fullgraph=True, backend=backend)(batch.x).backward()


@on_ranks(1)
def test_the_compiler_is_told_the_true_form_of_rows_scales_and_flag(rank):
    x = torch.ones(5, 1024, dtype=torch.bfloat16, device=rank.device)
    ids = torch.zeros(5, 1, dtype=torch.int64, device=rank.device)
    with rank.communicator() as comm:
        for kind, column_major, backward in itertools.product((1, 2, 3, 4), (0, 1), (0, 1)):
            shape = [comm._engine.key, 1, 1, 5, 2, 2, 1, 1, 7, -1, backward]
            numbers = [*shape, 1, 1, kind, column_major, 1]
            real, told = (
                [
                    (result.shape, result.stride(), result.dtype)
                    for result in torch.ops.shuttle_ep.dispatch(x.to(at), ids.to(at), None, numbers)
                ]
                for at in (rank.device, "meta")
            )
            assert told == real


@on_ranks(1)
def test_autocast_to_float16_is_named_as_the_cause(rank):
    with rank.communicator() as comm, torch.autocast(rank.device.type, torch.float16):
        layer = shuttle_ep.ExpertParallel(comm, Fp8Gains(rank), EXPERTS, fp8="plain")
        with raises("invalid_argument", 0, "autocast makes the rows torch.float16"):
            layer(*fp8_batch(rank).inputs)


@on_ranks(1)
def test_dequantize_refuses_scales_of_another_kind(rank):
    batch = fp8_batch(rank)
    x = batch.x.detach().to(torch.float8_e4m3fn)
    with rank.communicator() as comm:
        for columns, dtype in ((4, torch.uint8), (16, torch.float32), (4, torch.int32)):
            scales = torch.ones(len(x), columns, dtype=dtype, device=rank.device)
            got = comm.dispatch(x, batch.ids, num_experts=EXPERTS, scales=scales)
            with raises("invalid_argument", -1, "apply your own scales yourself"):
                got.dequantize()
