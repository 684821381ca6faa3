"""The low-latency calls in one process and plain PyTorch. Nothing here comes from the library."""

import torch

from tests.python.harness.formats import logfmt_error, quantize
from tests.python.harness.reference import Routes, assert_same, bits, count, take


class LowLatencyRoutes(Routes):
    """Expert-major routes with no padding. `Arrival` spreads their rows over the experts."""

    def __init__(self, ids, experts):
        super().__init__(ids, experts, alignment=1)
        # Each slot's row, numbered through all ranks.
        self._rows = torch.full_like(self.ids, -1)
        first = 0
        for delivery in self.deliveries:
            self._rows = torch.where(delivery.slots >= 0, delivery.slots + first, self._rows)
            first += len(delivery.tokens)

    def weighted(self, rank, outputs, ids, weights):
        """The sum on `rank` before it is rounded. Each id is -1 or one that its token had."""
        mine = slice(self.starts[rank], self.starts[rank + 1])
        dispatched_in = (ids[:, :, None] == self.ids[mine][:, None, :]).int().argmax(2)
        rows = self._rows[mine].gather(1, dispatched_in).masked_fill_(ids < 0, -1)
        everything = torch.cat(outputs)
        total = everything.new_zeros((len(ids), everything.shape[1]), dtype=torch.float32)
        for row, weight in zip(rows.T, weights.masked_fill(ids < 0, 0).T, strict=True):
            total += weight[:, None] * take(everything, row, 0).float()
        return total

    def check_sum(self, rank, actual, outputs, ids, weights, logfmt=False):
        exact = self.weighted(rank, outputs, ids, weights)
        expected = exact.to(outputs[0].dtype)
        if logfmt:
            slack = self.weighted(rank, [logfmt_error(x) for x in outputs], ids, weights.abs())
            rounding = (exact.abs() + slack) * 2.0**-8
            close = (actual.float() - exact).abs() <= slack + rounding
            expected = torch.where(close & (slack > 0), actual, expected)
        assert_same(actual, expected, "combined rows")


class Arrival:
    """What a low-latency dispatch must give on one rank."""

    def __init__(self, routes, rank, max_tokens, xs, fp8=None):
        delivery = routes.deliveries[rank]
        device, local = delivery.counts.device, len(delivery.counts)
        self.shape = (local, routes.ranks * max_tokens)
        self.counts = delivery.counts
        used = torch.arange(self.shape[1], device=device) < self.counts[:, None]
        self.indices = used.nonzero(as_tuple=True)  # Each row's expert, and its position there.
        self.sources = routes.received_sources(rank)

        ends = torch.tensor(routes.starts[1:], device=device)
        senders = (delivery.tokens[:, None] >= ends).sum(1)
        lengths = count(self.indices[0] * routes.ranks + senders, local * routes.ranks)
        lengths = lengths.long().view(local, routes.ranks)
        self.runs = (lengths.cumsum(1) - lengths) << 32 | lengths

        data, scales = quantize(torch.cat(xs), fp8)
        self.x = routes.received(rank, [data])
        self.scales = None if scales is None else routes.received(rank, [scales])

    def rows_of(self, tensor):
        """The defined rows of a [local experts, capacity, ...] tensor."""
        assert tensor.shape[:2] == self.shape, tensor.shape
        return bits(tensor)[self.indices].view(tensor.dtype)

    def spread(self, rows):
        """The reverse, with NaN in the rows that nothing may read."""
        tensor = rows.new_full((*self.shape, rows.shape[1]), torch.nan)
        tensor[self.indices] = rows
        return tensor

    def check(self, got, same=assert_same):
        same(got.counts, self.counts, "counts")
        same(got.runs, self.runs, "runs")
        same(self.rows_of(got.sources), self.sources, "source tokens")
        if self.scales is None:
            assert got.scales is None
        else:
            same(self.rows_of(got.scales), self.scales, "scales")
        same(self.rows_of(got.x), self.x, "received rows")
