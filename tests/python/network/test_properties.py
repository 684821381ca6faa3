"""Random sequences of both modes on random nodes. Repeat a failure with `--seeds N:N+1`."""

import random

from tests.python.harness.network import split_into_nodes
from tests.python.harness.rank import MIB
from tests.python.low_latency import test_properties as low_latency
from tests.python.throughput import test_properties as throughput

NODES = ((2, 1), (4, 2), (3, 1), (6, 3), (4, 2), (6, 2), (8, 4))  # Ranks, and those of a node.
# The network, and whether delivery is eager.
NETWORKS = (("wire", False), ("wire", True), ("wire", False), ("libfabric", False))


def test_random_sequences_match_the_reference(pool, seed):
    ranks, ranks_per_node = NODES[seed % len(NODES)]
    nodes = (ranks_per_node, ("mesh", "rails")[seed % 2], *NETWORKS[seed // 2 % 4], seed)
    chance = random.Random(seed)
    cases = [low_latency.random_case(chance, ranks, 100 * seed + n) for n in range(2)]
    steps = low_latency.random_steps(chance, cases)
    steps.insert(chance.randint(0, len(steps)), throughput.random_case(chance, ranks, seed))
    heaps = [chance.choice((0, 10 * MIB, 64 * MIB)) for _ in range(ranks)]
    print(f"seed {seed}: nodes {nodes}, heaps {heaps}, steps {steps}")
    pool.run(ranks, check_sequence, nodes, heaps, cases, steps, seed)


def check_sequence(rank, nodes, heaps, cases, steps, seed):
    with split_into_nodes(*nodes):
        staging = max(case.staging_bytes for case in cases)
        low_latency.check_sequence(rank, staging, heaps[rank.index], cases, steps, seed)
