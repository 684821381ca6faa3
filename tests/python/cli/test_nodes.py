"""The command's jobs across nodes, on the pool's ranks and over the test wire."""

import contextlib
import io
import json
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from shuttle_ep.cli.bench import command as bench
from shuttle_ep.cli.bench.timing import InStepTimer
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.reference import Reference, expert_factor
from shuttle_ep.cli.common.replay import replay
from shuttle_ep.cli.common.workload import ExpertLoad, Workload
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment

pytestmark = pytest.mark.lengthy

TWO_NODES = {"SHUTTLE_RANKS_PER_NODE": 2, "SHUTTLE_NETWORK": "wire"}
# Every token takes experts 4, 5 and 6: two on rank 2 and one on rank 3.
TO_THE_SECOND_NODE = ExpertLoad("loads.csv", "0", (0, 0, 0, 0, 1, 1, 1, 0))


class HostEvent:
    """Stands in for a CUDA event, behind a gate that never opens too soon."""

    def __init__(self, enable_timing):
        self.synchronize = lambda: None

    def query(self):
        return False

    def record(self):
        self.seconds = time.perf_counter()

    def elapsed_time(self, end):
        return (end.seconds - self.seconds) * 1e3


@contextlib.contextmanager
def pretend_gpu():
    """Lets the timers of kernels run on the CPU. Yields the stand-in for their gate."""
    gate = mock.Mock()
    with (
        environment(SHUTTLE_BACKEND="cpu"),
        mock.patch.object(bench, "copy_rate", lambda _: 1e9),
        mock.patch.multiple(
            torch.cuda,
            Event=HostEvent,
            _sleep=gate,
            get_device_properties=lambda _: SimpleNamespace(L2_cache_size=1),
        ),
    ):
        yield gate


def report_of(job, rank, **variables):
    with (
        pretend_gpu(),
        environment(**TWO_NODES, **variables),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        assert job(LocalRanks([rank.group], False))
    return json.loads(rank.gather(printed.getvalue())[0])


@on_ranks(4)
def test_a_token_crosses_the_network_once_for_all_its_experts_in_a_node(rank):
    work = Workload(4, 64, 7168, 8, 3, 0, TO_THE_SECOND_NODE)
    report = report_of(bench.Bench(work, None, 1, True, None, as_json=True, in_step=True), rank)
    assert (report["method"], report["nodes"], report["ranks_per_node"]) == ("in_step", 2, 2)
    assert report["network_variables"]["SHUTTLE_NETWORK"] == "wire"
    # Only the last row, without partial sums, returns each of a token's three rows by itself.
    expected = [(7168 + 224, 1), *[(14336, 1)] * 4, (14336, 3)]
    for result, (row_bytes, rows) in zip(report["results"], expected, strict=True):
        moved, least = result["bytes_between_nodes"], result["least_bytes_between_nodes"]
        assert least == 2 * 64 * row_bytes
        assert rows * least <= moved <= 1.05 * rows * least
        rate = moved / 4 / result["microseconds"] / 1e3
        assert result["network_gb_per_second_per_rank"] == pytest.approx(rate, rel=0.01, abs=1e-3)


@pytest.mark.parametrize(("topology", "eager", "copies"), [("mesh", 1, 2), ("rails", 0, 1)])
@on_ranks(4)
def test_low_latency_bench_shows_the_copies_that_a_topology_sends(rank, topology, eager, copies):
    work = Workload(4, 16, 7168, 8, 3, 0, TO_THE_SECOND_NODE)
    job = bench.Bench(work, None, 1, False, 16, as_json=True)
    report = report_of(job, rank, SHUTTLE_TOPOLOGY=topology, SHUTTLE_EAGER=eager)
    _, dispatch, combine, *_ = report["results"]
    for result, least_rows, rows in ((dispatch, 1, copies), (combine, 3, 3)):
        bytes_per_row = 2 * 16 * 14336
        assert result["least_bytes_between_nodes"] == least_rows * bytes_per_row
        assert rows <= result["bytes_between_nodes"] / bytes_per_row < 1.2 * rows


@on_ranks(2)
def test_ranks_in_step_all_repeat_a_sample_that_one_queued_late_and_report_the_slowest(rank):
    def run():
        comm.dispatch(torch.zeros(1, 8), torch.tensor([[0]]), num_experts=2)
        rank.lag(1, 0.05)
        return SimpleNamespace(x=torch.zeros(1))

    opened_early = [rank.index == 1, False, False, False]
    with (
        pretend_gpu() as gate,
        mock.patch.object(HostEvent, "query", side_effect=opened_early),
        rank.communicator() as comm,
    ):
        (seconds,), _ = InStepTimer(LocalRanks([rank.group], False), 1, comm).time(
            [run], lambda: None
        )
    first, *later = (call.args[0] for call in gate.call_args_list)
    assert later == [2 * first] * 3
    assert seconds >= 0.05


@pytest.mark.parametrize("alignment", [None, 1], ids=["rank-major", "expert-major"])
@on_ranks(4)
def test_the_reference_tells_a_sum_by_nodes_from_any_other(rank, alignment):
    batches = Workload(4, 12, 128, 11, 6, 0, None).inexact_batches(torch.bfloat16, rank.device)
    batch, reference = batches[rank.index], Reference(batches, rank.index, 11, alignment)
    with environment(**TWO_NODES), rank.communicator() as comm:
        got = comm.dispatch(batch.x, batch.ids, num_experts=11, expert_major=alignment is not None)
        bias = batch.x.flip(1)
        combined = comm.combine(got.x * expert_factor(rank.index), got.handle, bias=bias).x
    matches = [size for size in (1, 2, 4) if combined.equal(reference.combined(size, bias))]
    assert matches == [2]


def test_a_wrong_round_is_reported_only_after_the_last():
    def check(index):
        if index == 1:
            raise WrongResultError("x differs")
        return 1

    loaded = []
    comm = SimpleNamespace(device=torch.device("cpu"), synchronize=lambda: None)
    with pytest.raises(WrongResultError, match="x differs in round 1"):
        replay(comm, 3, lambda: loaded[-1], lambda index: loaded.append(index) or check)
    assert loaded == [0, 1, 2]
