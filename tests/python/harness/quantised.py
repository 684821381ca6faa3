"""A batch in any format, and what either dispatch and the low-latency combine must make of it."""

from functools import cached_property

import torch

import shuttle_ep
from tests.python.harness.apis import connect_low_latency
from tests.python.harness.draw import Draw
from tests.python.harness.encoding import BYTE_SCALED, GROUPS, decode, encode, untiled
from tests.python.harness.low_latency_reference import Arrival, LowLatencyRoutes
from tests.python.harness.reference import Routes, assert_same, owners

TOPK = 3


def connect_for(rank, max_tokens, hidden, api="shuttle_ep", masks=False, **options):
    """With no more staging than bfloat16 rows need."""
    staging = shuttle_ep.staging_bytes(rank.size, max_tokens, hidden, TOPK, masks=masks)
    return connect_low_latency(
        rank, api, staging=staging, **options | ({"masks": True} if masks else {})
    )


def cut_off_last_rank(rank, end):
    """It and the others mask each other. Returns those that this rank has masked."""
    last = rank.size - 1
    masked = range(last) if rank.index == last else [last]
    for peer in masked:
        end.set_mask(peer)
    return masked


def layouts_of(format):
    return ("column_major", "row_major", *["tiled"] * (format in BYTE_SCALED))


def varied_rows(draw, rows, hidden):
    """Each 16 channels have a size of their own, so that a misplaced scale shows."""
    sizes = 2.0 ** draw.integers(-6, 6, rows, -(-hidden // 16))
    sizes = sizes.repeat_interleave(16, 1)[:, :hidden]
    return (draw.reals(torch.float32, rows, hidden) * sizes).bfloat16()


class Routed:
    """Every rank draws the ids of all, on the CPU. Each token has an expert, and ids may repeat."""

    def __init__(self, rank, tokens, max_tokens=None, experts=None, seed=0, masked=()):
        self.rank, self.tokens, self.masked = rank, tokens, masked
        self.max_tokens = max_tokens or max(*tokens, 1)
        self.experts = experts or 2 * rank.size + 1
        self.draw = Draw("cpu", seed)
        ids = self.draw.ids(sum(tokens), TOPK, self.experts, unused=0.2)
        ids[:, 1] = self.draw.integers(0, self.experts - 1, len(ids))
        all_ids = self.by_rank(ids)
        self.ids = all_ids[rank.index].clone()
        self.all_ids = [
            torch.full_like(part, -1) if source in masked else part
            for source, part in enumerate(all_ids)
        ]
        self.routes = LowLatencyRoutes(self.all_ids, self.experts)

    def by_rank(self, whole):
        return whole.to(self.rank.device).split(self.tokens)

    def arrival_of(self, parts):
        return Arrival(self.routes, self.rank.index, self.max_tokens, parts)


class Quantised(Routed):
    """Tokens to be dispatched in `format`. Unless one is given, ranks' global scales differ."""

    def __init__(self, rank, format, tokens, hidden=256, x=None, global_scale=None, **options):
        super().__init__(rank, tokens, **options)
        self.format = format
        xs = (varied_rows(self.draw, sum(tokens), hidden) if x is None else x).split(tokens)
        factors = [
            1.7 + source if global_scale is None else global_scale for source in range(len(xs))
        ]
        encoded = [encode(x, format, factor) for x, factor in zip(xs, factors, strict=True)]
        self.x = xs[rank.index].to(rank.device, copy=True)
        self.data, self.scales = (
            [part.to(rank.device) for part in parts] for parts in zip(*encoded, strict=True)
        )
        self.token_scales = self.by_rank(self.draw.bits(torch.float32, sum(tokens), 1)[:, 0])
        self.form = {"format": format}
        if format == "nvfp4":
            self.form["global_scale"] = torch.tensor(factors[rank.index], device=rank.device)

    def scramble(self):
        """Any bits, NaNs among them, in place of what quantising gives."""
        for parts in (self.data, self.scales):
            drawn = self.draw.bits(parts[0].dtype, sum(self.tokens), parts[0].shape[1])
            if parts is self.scales and self.format in BYTE_SCALED:
                drawn.view(torch.uint8)[:, self.x.shape[1] // GROUPS[self.format] :] = 0
            parts[:] = self.by_rank(drawn)
        vars(self).pop("arrival", None)
        return self

    @cached_property
    def arrival(self):
        arrival = self.arrival_of(self.data)
        arrival.scales = self.routes.received(self.rank.index, self.scales)
        return arrival

    def dispatch(self, end, quantised=False, token_scales=False, **options):
        """In the low-latency mode. With `quantised`, the reference has done that."""
        index = self.rank.index
        x, form = self.x, self.form
        if quantised:
            x, form = self.data[index], {"format": self.format, "scales": self.scales[index]}
        if token_scales:
            options["token_scales"] = self.token_scales[index]
        return end.low_latency_dispatch(
            x, self.ids, self.experts, self.max_tokens, **form | options
        )

    def check(self, got, scale_layout=None, token_scales=False):
        arrival, scales = self.arrival, got.scales
        experts, rows = arrival.shape
        layout = scale_layout or ("tiled" if self.format == "nvfp4" else "column_major")
        assert (scales.mT if layout == "column_major" else scales).is_contiguous(), layout
        if layout == "tiled":
            assert scales.shape[:2] == (experts, -(-rows // 128) * 128), scales.shape
            scales = untiled(scales, rows)
        arrival.check(got._replace(scales=scales))
        if token_scales:
            expected = self.routes.received(self.rank.index, self.token_scales)
            assert_same(arrival.rows_of(got.token_scales), expected, "token scales")
        else:
            assert got.token_scales is None

    def expect(self, end, scale_layout=None, token_scales=False, **options):
        got = self.dispatch(end, token_scales=token_scales, scale_layout=scale_layout, **options)
        got.receive()
        end.settle()
        self.check(got, scale_layout, token_scales)
        return got

    def expect_throughput(self, comm, alignment=None, column_major=False, max_rows=None):
        """A dispatch, and another by its handle."""
        order = {} if alignment is None else {"expert_major": True, "alignment": alignment}
        form = self.form | {"column_major_scales": column_major}
        first = comm.dispatch(
            self.x, self.ids, num_experts=self.experts, max_rows=max_rows, **order, **form
        )
        routes = Routes(self.all_ids, self.experts, alignment)
        for got in (first, comm.dispatch(self.x, handle=first.handle, **form)):
            self.check_throughput(got, routes)
            if column_major:
                assert got.scales.stride(0) == 1 and got.scales.stride(1) % 4 == 0
            else:
                assert got.scales.is_contiguous()
        return first

    def check_throughput(self, got, routes):
        assert got.format == self.format
        for name, found, sent in (("scales", got.scales, self.scales), ("x", got.x, self.data)):
            expected = routes.received(self.rank.index, sent)
            assert_same(found[: len(expected)], expected, f"{self.format}: {name}")


class Returned(Routed):
    """The experts' output for a low-latency combine in `format`. It owes nothing to a dispatch."""

    def __init__(self, rank, tokens, hidden=256, format=None, **options):
        super().__init__(rank, tokens, **options)
        self.hidden, self.format = hidden, format
        weights = self.by_rank(self.draw.reals(torch.float32, sum(tokens), TOPK))[rank.index]
        self.weights = weights.masked_fill(self.ids < 0, torch.nan)
        self._tokens = self.by_rank(torch.zeros(sum(tokens), 8, dtype=torch.bfloat16))
        self.arrival = self.arrival_of(self._tokens)
        self.redraw()

    def redraw(self, rows=None):
        """New outputs for the same routing. Given `rows`, each rank puts out the first of those."""
        # Ranks that mask others count other rows, and must still draw the same ones for the rest.
        seed = int(self.draw.integers(0, 1 << 20, 1))
        counts = [self.routes.rows(peer) for peer in range(self.rank.size)]
        outputs = [
            varied_rows(Draw("cpu", seed + peer), count, self.hidden)
            if rows is None
            else rows[:count]
            for peer, count in enumerate(counts)
        ]
        self.outputs = [part.to(self.rank.device) for part in outputs]
        self.output = self.arrival.spread(self.outputs[self.rank.index])
        if self.format is not None:
            outputs = [decode(*encode(part, self.format), self.format) for part in outputs]
        self.result = self.weighted([part.to(self.rank.device) for part in outputs]).bfloat16()

    def weighted(self, outputs, weights=None):
        """The float32 sum of the rows that the ranks which are not masked put out."""
        ids, owner = self.ids, owners(self.ids, self.rank.size, self.experts)
        for peer in self.masked:
            ids = ids.masked_fill(owner == peer, -1)
        weights = self.weights if weights is None else weights
        return self.routes.weighted(self.rank.index, outputs, ids, weights)

    def dispatch(self, end):
        x = self._tokens[self.rank.index]
        return end.low_latency_dispatch(x, self.ids, self.experts, self.max_tokens)

    def combine(self, end, handle, output=None, **options):
        if self.format is not None:
            options["format"] = self.format
        output = self.output if output is None else output
        return end.low_latency_combine(output, self.ids, self.weights, handle, **options)

    def expect(self, end, **options):
        combined = self.combine(end, self.dispatch(end).handle, **options)
        combined.receive()
        end.settle()
        self.check(combined.x)
        return combined

    def check(self, sums):
        """The bits of a NaN are the hardware's choice."""
        both = sums.isnan() & self.result.isnan()
        assert_same(sums.masked_fill(both, 0), self.result.masked_fill(both, 0), "combined rows")
