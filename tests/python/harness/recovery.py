"""What survivors do next."""

import torch

from tests.python.harness.apis import connect_low_latency
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.rank import HEAP_BYTES
from tests.python.harness.reference import assert_same


def work_on(rank):
    """A matmul, and an exact round of each mode on a new communicator."""
    column = torch.arange(64.0, device=rank.device)[:, None]
    product = column.expand(64, 32).contiguous() @ torch.ones(32, 8, device=rank.device)
    assert_same(product, 32 * column.expand(64, 8), "the product")
    layers = [kind(rank, experts=2 * rank.size, seed=77) for kind in (Layer, LowLatencyLayer)]
    with connect_low_latency(rank, "shuttle_ep", heap_bytes=HEAP_BYTES // 4) as end:
        for layer in layers:
            layer.round(end)
