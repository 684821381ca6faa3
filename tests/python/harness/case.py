"""Any use of `shuttle_ep` as plain data, and the check of one against the reference."""

import time
from dataclasses import dataclass

import torch

from tests.python.harness.draw import Draw
from tests.python.harness.reference import (
    Routes,
    assert_same,
    bits,
    count,
    local_experts,
    tokens_per_node,
)


@dataclass(frozen=True)
class Payload:
    dtype: torch.dtype = torch.bfloat16
    hidden: int = 64
    scale_dtype: torch.dtype | None = None
    scale_columns: int = 0
    scale_layout: str = "row-major"  # Or "column-major" or "odd".


@dataclass(frozen=True)
class Case:
    """A dispatch, a combine, and perhaps a dispatch by the handle. Tuples go round the ranks."""

    tokens: tuple
    payload: Payload = Payload()
    topk: int = 2
    experts: int = 8
    id_dtype: torch.dtype = torch.int64
    among: range | None = None  # The experts that get tokens; by default all.
    unused: float = 0.1  # The share of ids that are -1.
    alignment: int | None = None  # None asks for rank-major order.
    spare_rows: tuple = (None,)  # How far max_rows exceeds the need; None waits on the host.
    weights: bool = True
    output: Payload = Payload()  # What the experts give to combine.
    output_in_heap: tuple = (False,)
    output_weights: bool = True
    biases: tuple = (0,)
    again: Payload | None = None
    sms: tuple = (None,)
    wait: tuple = (True,)
    delays: tuple = (0,)  # Seconds before each call.
    seed: int = 0
    factors: bool = False
    partial_sums: bool = True


def check_case(rank, comm, case):
    try:
        _Check(rank, comm, case).run()
    except Exception as error:
        raise AssertionError(f"seed {case.seed}: {case}") from error


def draw_ids(draw, case):
    among = case.among or range(case.experts)
    ids = draw.ids(sum(case.tokens), case.topk, len(among), case.unused)
    return torch.where(ids < 0, ids, ids + among.start).to(case.id_dtype).split(case.tokens)


class _Check:
    def __init__(self, rank, comm, case):
        self.index, self.comm, self.case = rank.index, comm, case
        self.draw = Draw(rank.device, case.seed)
        self.ids = draw_ids(self.draw, case)
        self.routes = Routes(
            self.ids, case.experts, case.alignment, ranks_per_node=comm.ranks_per_node
        )
        self.rows = self.routes.rows(rank.index)
        self.held = self.rows + (self.mine(case.spare_rows) or 0)

    def run(self):
        self.layout()
        handle = self.dispatch()
        self.combine(handle)
        if self.case.again is not None:
            xs, scales = self.payloads(self.case.again)
            got = self.call(
                self.comm.dispatch, xs[self.index], scales=scales[self.index], handle=handle
            )
            self.check_payload(got, xs, scales)
            self.combine(handle)

    def mine(self, values):
        return values[self.index % len(values)]

    def call(self, method, *args, **kwargs):
        time.sleep(self.mine(self.case.delays))
        result = method(
            *args, **kwargs, sms=self.mine(self.case.sms), wait=self.mine(self.case.wait)
        )
        result.wait()
        self.comm.synchronize()
        return result

    def layout(self):
        ids, starts = self.ids[self.index], self.routes.starts
        got = self.call(self.comm.layout, ids, self.case.experts)
        in_rank = self.routes.in_rank[starts[self.index] : starts[self.index + 1]]
        assert_same(got.token_in_rank, in_rank, "token_in_rank")
        assert_same(got.tokens_per_rank, in_rank.sum(0).int(), "tokens_per_rank")
        assert_same(got.tokens_per_expert, count(ids, self.case.experts), "tokens_per_expert")
        per_node = tokens_per_node(in_rank, self.routes.ranks_per_node)
        if per_node is None:
            assert got.tokens_per_node is None
        else:
            assert_same(got.tokens_per_node, per_node, "tokens_per_node")
        held = local_experts(self.index, self.routes.ranks, self.case.experts)
        assert list(self.comm.local_experts(self.case.experts)) == held

    def dispatch(self):
        case, routes, index = self.case, self.routes, self.index
        xs, scales = self.payloads(case.payload)
        weights = self.draw.reals(torch.float32, sum(case.tokens), case.topk).split(case.tokens)
        host_waits = self.mine(case.spare_rows) is None
        got = self.call(
            self.comm.dispatch,
            xs[index],
            self.ids[index],
            weights[index] if case.weights else None,
            num_experts=case.experts,
            scales=scales[index],
            expert_major=case.alignment is not None,
            alignment=case.alignment or 1,
            max_rows=None if host_waits else self.held,
        )
        handle, counts = got.handle, routes.deliveries[index].counts
        assert (handle.tokens, handle.rows) == (case.tokens[index], self.held)
        assert handle.host_counts == (counts.tolist() if host_waits else None)
        assert_same(handle.counts, counts, "counts")
        self.check_payload(got, xs, scales)
        sources = self.padded(routes.received_sources(index), -1)
        assert_same(handle.source_tokens, sources, "source tokens")
        if case.alignment is None:
            assert_same(got.expert_ids, self.padded(routes.received_ids(index), -1), "ids")
        else:
            assert got.expert_ids is None
        if case.weights:
            expected = self.padded(routes.received_weights(index, weights), 0)
            assert_same(got.weights, expected, "weights")
        else:
            assert got.weights is None
        return handle

    def combine(self, handle):
        """The outputs owe nothing to the dispatch, so that no two mistakes can cancel."""
        case, routes, index = self.case, self.routes, self.index
        dtype, hidden = case.output.dtype, case.output.hidden
        rows = [routes.rows(peer) for peer in range(routes.ranks)]
        outputs = self.draw.reals(dtype, sum(rows), hidden).split(rows)
        slots = (case.topk,) if case.alignment is None else ()
        weights = self.draw.reals(torch.float32, sum(rows), *slots).split(rows)
        biases = [
            self.draw.reals(dtype, sum(case.tokens), hidden).split(case.tokens)[index]
            for _ in range(max(case.biases))
        ][: self.mine(case.biases)]
        factors = self.draw.reals(torch.float32, sum(rows)).split(rows) if case.factors else None

        x = self.padded(outputs[index], torch.nan)
        if self.mine(case.output_in_heap):
            x = self.comm.empty(x.shape, dtype).copy_(x)
        got = self.call(
            self.comm.combine,
            x,
            handle,
            self.padded(weights[index], torch.nan) if case.output_weights else None,
            bias=biases[0] if len(biases) == 1 else biases or None,
            factors=self.padded(factors[index], torch.nan) if case.factors else None,
            partial_sums=case.partial_sums,
        )
        expected = routes.combined(index, outputs, biases, factors, case.partial_sums)
        assert_same(got.x, expected, "combined rows")
        if case.output_weights:
            expected = routes.combined_weights(index, weights, case.partial_sums)
            assert_same(got.weights, expected, "combined weights")
        else:
            assert got.weights is None

    def payloads(self, payload):
        tokens = self.case.tokens
        xs = self.draw.bits(payload.dtype, sum(tokens), payload.hidden).split(tokens)
        if payload.scale_dtype is None:
            return xs, [None] * len(tokens)
        scales = self.draw.bits(payload.scale_dtype, sum(tokens), payload.scale_columns)
        return xs, [laid_out(part, payload.scale_layout) for part in scales.split(tokens)]

    def check_payload(self, got, xs, scales):
        assert len(got.x) == self.held
        assert_same(got.x[: self.rows], self.routes.received(self.index, xs), "received rows")
        if scales[0] is None:
            assert got.scales is None
            return
        assert len(got.scales) == self.held
        assert got.scales.is_contiguous()
        assert_same(got.scales[: self.rows], self.routes.received(self.index, scales), "scales")

    def padded(self, values, filler):
        spare = values.new_full((self.held - self.rows, *values.shape[1:]), filler)
        return torch.cat([values, spare])


def laid_out(scales, layout):
    """The same values with other strides."""
    if layout == "row-major":
        return scales
    rows, columns = scales.shape
    if layout == "column-major":
        view = bits(scales).new_zeros(columns, rows + -rows % 4).T[:rows]
    else:
        view = bits(scales).new_zeros(rows, 3 * columns + 2)[:, 1 : 3 * columns + 1 : 3]
    return view.copy_(bits(scales)).view(scales.dtype)
