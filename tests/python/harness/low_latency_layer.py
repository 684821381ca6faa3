"""The exact layer in the low-latency mode. Its few distinct values pass through FP8 unharmed."""

from functools import cached_property

import torch

from tests.python.harness.draw import Draw
from tests.python.harness.formats import GROUP, dequantize
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_reference import Arrival, LowLatencyRoutes
from tests.python.harness.reference import assert_same


class LowLatencyLayer(Layer):
    def __init__(self, rank, tokens=4, max_tokens=8, fp8=None, seed=0, **shape):
        super().__init__(rank, tokens, seed=seed, **shape)
        self.max_tokens = max_tokens
        self.fp8 = fp8
        if fp8 is not None:
            # All scales would be equal, and so a stale or misplaced one would not show.
            x = torch.cat(self.all_x)
            sizes = 1 << Draw(rank.device, seed).integers(0, 7, len(x), -(-x.shape[1] // GROUP))
            x *= sizes.repeat_interleave(GROUP, 1)[:, : x.shape[1]]
            self.all_x = x.split([len(part) for part in self.all_x])
            self.x = self.all_x[rank.index].clone()

    @cached_property
    def routes(self):
        return LowLatencyRoutes(self.all_ids, self.experts)

    @cached_property
    def arrival(self):
        return Arrival(self.routes, self.index, self.max_tokens, self.all_x, self.fp8)

    @cached_property
    def output(self):
        """What the experts must put out, for a combine that owes nothing to dispatch's rows."""
        return self._times_factors(self.arrival.spread(self.received))

    def prepared(self):
        """Works out now what the checks need, since on a GPU that makes the host wait."""
        _ = self.arrival, self.result
        return self

    def dispatch(self, end, **options):
        return end.low_latency_dispatch(
            self.x, self.ids, self.experts, self.max_tokens, fp8=self.fp8, **options
        )

    def run_experts(self, got):
        x = got.x if got.scales is None else dequantize(got.x, got.scales).bfloat16()
        return self._times_factors(x)

    def combine(self, end, got, output=None, **options):
        output = self.run_experts(got) if output is None else output
        return end.low_latency_combine(output, self.ids, self.weights, got.handle, **options)

    def run(self, end, output=None, **options):
        got = self.dispatch(end, **options)
        got.receive()
        combined = self.combine(end, got, output, **options)
        combined.receive()
        return got, combined.x

    def check(self, got, combined, same=assert_same):
        self.arrival.check(got, same)
        same(combined, self.result, "the layer's result")

    def _times_factors(self, x):
        experts = torch.arange(self._first_expert, self._first_expert + len(x), device=x.device)
        return x * (1 + experts % 3).to(x.dtype)[:, None, None]


def run_staggered(end, a, b):
    """Two micro-batches, each in flight while the other's experts run."""
    got_a = a.dispatch(end, hook=True)
    got_a.receive()
    got_b = b.dispatch(end, hook=True)
    output_a = a.run_experts(got_a)
    got_b.receive()
    combined_a = a.combine(end, got_a, output_a, hook=True)
    output_b = b.run_experts(got_b)
    combined_a.receive()
    combined_b = b.combine(end, got_b, output_b, hook=True)
    combined_b.receive()
    return (got_a, combined_a.x), (got_b, combined_b.x)


def run_together(end, a, b):
    """Two micro-batches, in flight at once: both in dispatch, one in each, and both in combine."""
    got_a = a.dispatch(end, hook=True)
    got_b = b.dispatch(end, hook=True)
    got_a.receive()
    combined_a = a.combine(end, got_a, hook=True)
    got_b.receive()
    combined_b = b.combine(end, got_b, hook=True)
    combined_a.receive()
    combined_b.receive()
    return (got_a, combined_a.x), (got_b, combined_b.x)
