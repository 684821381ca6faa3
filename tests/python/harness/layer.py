"""A mixture-of-experts layer whose arithmetic is exact in bfloat16, up to a top-k of 16.

Inputs are integers from -2 to 2, weights are 0.5 or 1, and expert e multiplies by 1 + e % 3.
"""

from functools import cached_property

import torch

from tests.python.harness.draw import Draw
from tests.python.harness.reference import Routes, assert_same, local_experts


class Layer:
    """One batch of every rank. `x`, `ids` and `weights` are this rank's."""

    def __init__(
        self, rank, tokens=4, hidden=2048, topk=2, experts=4, seed=0, among=None, ids=None
    ):
        """`tokens` is one number or one for each rank; `among` is a range of ids to pick from.

        `ids` gives those of every rank instead.
        """
        tokens = [tokens] * rank.size if isinstance(tokens, int) else tokens
        among = among or range(experts)
        draw = Draw(rank.device, seed)
        self.index = rank.index
        self.experts = experts
        self.all_x = draw.integers(-2, 2, sum(tokens), hidden).bfloat16().split(tokens)
        self.all_ids = ids or (draw.ids(sum(tokens), topk, len(among)) + among.start).split(tokens)
        self.all_weights = (draw.integers(1, 2, sum(tokens), topk) / 2).split(tokens)
        self.x = self.all_x[rank.index].clone()
        self.ids = self.all_ids[rank.index].clone()
        self.weights = self.all_weights[rank.index].clone()
        self._first_expert = min(local_experts(rank.index, rank.size, experts), default=0)

    @property
    def arguments(self):
        return self.x, self.ids, self.weights, self.experts

    @cached_property
    def routes(self):
        return Routes(self.all_ids, self.experts)

    @cached_property
    def received(self):
        """What dispatch must give as `x`."""
        return self.routes.received(self.index, self.all_x)

    @cached_property
    def result(self):
        """What combine must give, worked out with no routing at all."""
        return scaled(self.x, self.ids, self.weights, 0)

    def run_experts(self, x, local_ids, weights):
        return scaled(x, local_ids, weights, self._first_expert)

    def run(self, end, max_rows=None, wait=True):
        got = end.dispatch(*self.arguments, max_rows, wait)
        return got, end.combine(self.run_experts(*got[:3]), got.handle, wait)

    def check(self, got, combined):
        self.check_dispatch(got)
        assert_same(combined, self.result, "the layer's result")

    def check_dispatch(self, got):
        routes, index = self.routes, self.index
        rows = routes.rows(index)
        if got.counts is None:
            assert (got.ids[rows:] == -1).all(), "a spare row has an id"
            assert (got.sources[rows:] == -1).all(), "a spare row has a source"
        else:
            assert got.counts == routes.deliveries[index].counts.tolist(), got.counts
            assert len(got.x) == rows, len(got.x)
        self.check_rows(got.x, got.ids, got.weights)
        assert_same(got.sources[:rows], routes.received_sources(index), "source tokens")

    def check_rows(self, x, ids, weights):
        """The defined rows of a dispatch that gives one row for each token."""
        routes, index = self.routes, self.index
        rows = routes.rows(index)
        assert_same(x[:rows], self.received, "received rows")
        assert_same(ids[:rows], routes.received_ids(index), "received ids")
        expected = routes.received_weights(index, self.all_weights)
        assert_same(weights[:rows], expected, "received weights")

    def round(self, end, **options):
        """Runs the layer and checks both halves."""
        got, combined = self.run(end, **options)
        end.settle()
        self.check(got, combined)
        return got, combined


def scaled(x, ids, weights, first_expert):
    factor = torch.where(ids >= 0, (1 + (ids + first_expert) % 3) * weights, 0).sum(1, keepdim=True)
    return x * factor.to(x.dtype) + 0  # A sum that starts from +0 never gives -0.
