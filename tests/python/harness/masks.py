"""The exact layer on a communicator with masks, where any ranks may be missing from any call."""

from typing import NamedTuple

import torch

import deep_ep
import shuttle_ep
from tests.python.harness.apis import Packed, Summed, connect_low_latency
from tests.python.harness.layer import scaled
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.low_latency_reference import Arrival, LowLatencyRoutes
from tests.python.harness.reference import assert_same, owners


def connect_with_masks(rank, api, max_tokens=8, hidden=2048, **options):
    """With the staging that each API asks for."""
    experts = 2 * rank.size
    if api == "shuttle_ep":
        shape = (rank.size, max_tokens, hidden, 2)
        staging = shuttle_ep.staging_bytes(*shape, masks=True, num_experts=experts)
        return connect_low_latency(rank, api, staging=staging, masks=True, **options)
    staging = deep_ep.Buffer.get_low_latency_rdma_size_hint(max_tokens, hidden, rank.size, experts)
    return connect_low_latency(rank, api, staging=staging, enable_shrink=True, **options)


def masked_ranks(masks):
    assert masks.dtype == torch.int32 and set(masks.tolist()) <= {0, 1}, masks
    return [rank for rank, masked in enumerate(masks.tolist()) if masked]


class Step(NamedTuple):
    """Each call's result, and the masks that it left."""

    got: Packed
    masks_of_dispatch: torch.Tensor
    combined: Summed
    masks_of_combine: torch.Tensor


class MaskedLayer(LowLatencyLayer):
    """Every rank has two experts."""

    def __init__(self, rank, tokens=8, **options):
        super().__init__(rank, tokens, experts=2 * rank.size, **options)

    def step(self, end, between=lambda: None, **options):
        got = self.dispatch(end, **options)
        got.receive()
        masks = end.masks()
        between()
        combined = self.combine(end, got, **options)
        combined.receive()
        return Step(got, masks, combined, end.masks())

    def expect(self, end, masked, masked_in_dispatch=None, **options):
        """Runs a step that must do without the `masked` ranks, by default in both calls."""
        step = self.step(end, **options)
        end.settle()
        first = masked if masked_in_dispatch is None else masked_in_dispatch
        found = self.check_step(step)
        assert found == (list(first), list(masked)), found

    def check_step(self, step):
        """Against the masks that the step reports. Returns the masked ranks of both calls."""
        first, second = masked_ranks(step.masks_of_dispatch), masked_ranks(step.masks_of_combine)
        ids = [
            torch.full_like(part, -1) if source in first else part
            for source, part in enumerate(self.all_ids)
        ]
        routes = LowLatencyRoutes(ids, self.experts)
        Arrival(routes, self.index, self.max_tokens, self.all_x, self.fp8).check(step.got)
        result, incomplete = self.without({*first, *second})
        assert_same(step.combined.x, result, "the sum over the live experts")
        if step.combined.incomplete is not None:
            assert_same(step.combined.incomplete, incomplete, "incomplete")
        return first, second

    def without(self, ranks):
        """The result with no expert of `ranks`, and which tokens that takes a row from."""
        owner_ranks = owners(self.ids, len(self.all_ids), self.experts)
        lost = torch.zeros_like(owner_ranks, dtype=torch.bool)
        for rank in ranks:
            lost |= owner_ranks == rank
        return scaled(self.x, self.ids.masked_fill(lost, -1), self.weights, 0), lost.any(1)
