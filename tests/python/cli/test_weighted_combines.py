"""`shuttle-ep bench --expert-major` times the combines with factors, and verifies them."""

import contextlib
import io
from unittest import mock

import pytest
import torch

from shuttle_ep.cli.bench.command import Bench
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.reference import Reference
from shuttle_ep.cli.common.workload import ExpertLoad, Workload
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment

# So many of a token's experts are on rank 2 that BF16 cannot hold their sum.
LOAD = ExpertLoad("loads.csv", "0", (1,) * 64 + (4,) * 32 + (1,) * 32)
WORK = Workload(ranks=4, tokens=64, hidden=32, experts=128, topk=32, seed=0, load=LOAD)


@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_both_are_timed_and_only_partial_sums_save_bytes(rank, ranks_per_node):
    bench = Bench(WORK, None, repeats=1, expert_major=True, max_tokens=None, as_json=True)
    with (
        environment(SHUTTLE_RANKS_PER_NODE=ranks_per_node, SHUTTLE_NETWORK="wire"),
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch("shuttle_ep.cli.bench.command.copy_rate", return_value=1e9),
    ):
        *_, summed, unsummed = bench.run(LocalRanks([rank.group], False)).results
    assert summed.operation == "weighted combine, ordinary input"
    assert unsummed.operation == "weighted combine, no partial sums"
    assert unsummed.bytes_between_ranks > 2 * summed.bytes_between_ranks > 0


def test_the_reference_tells_the_places_of_rounding_apart():
    reference = Reference(WORK.batches(torch.bfloat16, torch.device("cpu")), 0, WORK.experts, 1)
    assert not torch.equal(reference.weighted(4, True), reference.weighted(4, False))
    assert not torch.equal(reference.weighted(4, True), reference.weighted(2, True))
    assert torch.equal(reference.weighted(4, False), reference.weighted(2, False))
