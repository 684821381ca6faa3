"""One host split into nodes, and the checks that every way of connecting nodes must pass."""

import pytest
import torch

from tests.python.harness.apis import connect_low_latency
from tests.python.harness.case import Case, Payload, check_case
from tests.python.harness.graphs import load, replayable
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_case import Exchange, LowLatencyCase
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.rank import HEAP_BYTES, environment
from tests.python.harness.reference import DeferredChecks

both_topologies = pytest.mark.parametrize("topology", ["mesh", "rails"])
both_networks = pytest.mark.parametrize("network", ["libfabric", "wire"])


def split_into_nodes(ranks_per_node, topology="mesh", network="libfabric", eager=False, seed=1):
    """The environment for it. The wire splits its packets, except for eager delivery."""
    return environment(
        SHUTTLE_RANKS_PER_NODE=ranks_per_node,
        SHUTTLE_TOPOLOGY=topology,
        SHUTTLE_NETWORK=network,
        SHUTTLE_EAGER=int(eager),
        SHUTTLE_HOST_STAGING=int(network == "libfabric"),  # Even on a host with an RDMA NIC.
        SHUTTLE_WIRE=f"seed={seed},latency=20,jitter=200,split={int(not eager)}",
    )


def check_both_modes(rank, ranks_per_node, **options):
    """Real values, whose sums depend on their order, with the modes in turn on one communicator."""
    tokens = tuple((33, 0, 64, 7, 1)[index % 5] for index in range(rank.size))
    shape = {"topk": 6, "experts": 3 * rank.size + 1}
    wide, fp8 = Payload(hidden=2560), Payload(torch.float8_e4m3fn, 1024, torch.float32, 8, "odd")
    normal = [
        Case(tokens, fp8, **shape, output_in_heap=(True, True, False), biases=(2, 0), again=wide),
        Case(tokens, **shape, alignment=4, spare_rows=(3,), output=wide, biases=(1,), seed=1),
    ]
    decoding = [
        LowLatencyCase(tokens, 64, wide, **shape, combines=("same", "dropped")),
        LowLatencyCase(tokens, 64, Payload(hidden=512), "ue8m0", **shape, output=wide, seed=1),
    ]
    staging = max(case.staging_bytes for case in decoding)
    options = {"staging": staging, "heap_bytes": HEAP_BYTES} | options
    with connect_low_latency(rank, "shuttle_ep", **options) as end:
        assert end.comm.ranks_per_node == ranks_per_node, end.comm.ranks_per_node
        for case, low_latency_case, hook in zip(normal, decoding, (False, True), strict=True):
            check_case(rank, end.comm, case)
            Exchange(rank, low_latency_case).run(end, hook=hook)
        assert bytes_between_nodes(end.comm) > 0


def check_long_batch(rank, **options):
    """More than the rings between two nodes hold, in both directions."""
    tokens = [5] * rank.size
    tokens[0], tokens[-1] = 2600, 2200
    layer = Layer(rank, tokens, 4096, experts=2 * rank.size)
    with connect_low_latency(rank, "deep_ep", **{"heap_bytes": HEAP_BYTES} | options) as end:
        layer.round(end)


def check_replays(rank, api, **options):
    """A captured low-latency round follows new values and routing, with eager calls between."""
    tokens = [(16, 1, 9, 0, 16)[index % 5] for index in range(rank.size)]
    experts = 2 * rank.size
    shape = {"tokens": tokens, "max_tokens": 16, "fp8": "plain", "topk": 4, "experts": experts}
    static = LowLatencyLayer(rank, **shape)
    # In turn the tokens go to all nodes, only to the first, and only to the last.
    targets = (range(experts), range(2), range(experts - 3, experts))
    layers = [
        LowLatencyLayer(rank, **shape, seed=seed, among=targets[seed % 3]).prepared()
        for seed in range(1, 7)
    ]
    other = LowLatencyLayer(rank, 5, hidden=512, experts=experts, seed=100).prepared()
    normal = Layer(rank, experts=experts)
    with connect_low_latency(rank, api, 16, topk=4, **options) as end, DeferredChecks() as same:
        replay = replayable(rank, lambda: static.run(end, hook=api == "deep_ep"))
        for step, layer in enumerate(layers):
            load(static, layer)
            # Single calls, so that replays start at each of the staging buffers.
            for _ in range(step % 4):
                other.arrival.check(other.dispatch(end), same)
            if step == 4:
                normal.round(end)
            layer.check(*replay(), same)
        end.settle()


def bytes_between_nodes(comm):
    return comm._engine.bytes_between_nodes()
