"""The command's low-latency bench, on the CPU. Its GPU methods run as far as they can here."""

import json
import os
import re
import sys

import pytest
import torch
import torch.distributed as dist

import shuttle_ep
from shuttle_ep.cli.bench.command import Bench
from shuttle_ep.cli.bench.host_cost import measure_host_costs
from shuttle_ep.cli.bench.low_latency import LowLatencyOperations
from shuttle_ep.cli.common import ranks
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.formats import FORMATS, global_scale
from shuttle_ep.cli.common.low_latency_reference import LowLatencyReference
from shuttle_ep.cli.common.reference import bits
from shuttle_ep.cli.common.workload import Workload
from shuttle_ep.cli.main import main
from tests.python.cli.test_nodes import pretend_gpu
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment

pytestmark = pytest.mark.lengthy

OPERATIONS = ["FP8 dispatch", "BF16 dispatch", "combine"]
IN_OTHER_FORMATS = ["MXFP8 dispatch", "NVFP4 dispatch", "FP8 combine"]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with environment(SHUTTLE_BACKEND="cpu", GLOO_SOCKET_IFNAME="lo"):
        yield


def test_bench_reports_the_bytes_of_a_known_routing(tmp_path, capfd):
    # Every token takes experts 0 and 1, both on rank 0.
    (tmp_path / "loads.csv").write_text("expert_0,expert_1,expert_2,expert_3\n5,1,0,0\n")
    flags = "bench --low-latency --tokens 1 128 --hidden 1024 --repeats 2 --json --expert-load"
    assert main([*flags.split(), str(tmp_path / "loads.csv")]) == 0
    first, report = map(json.loads, capfd.readouterr().out.splitlines())
    assert (first["tokens"], first["max_tokens"]) == (1, 128)

    wanted = {"version": 1, "low_latency": True, "method": "eager", "folded": False, "ranks": 2}
    wanted |= {"tokens": 128, "max_tokens": 128, "topk": 2, "host_costs": []}
    assert {key: report[key] for key in wanted} == wanted
    assert report["communication_bytes_per_rank"] >= shuttle_ep.staging_bytes(2, 128, 1024, 2)
    assert [result["operation"] for result in report["results"]] == OPERATIONS + IN_OTHER_FORMATS
    for result, row_bytes, remote_rows in zip(
        report["results"],
        (1024 + 32, 2048, 2048, 1024 + 32, 512 + 64, 1024 + 32),
        (128, 128, 256) * 2,
        strict=True,
    ):
        least = remote_rows * row_bytes
        experts_row_bytes = 2048 if "combine" in result["operation"] else row_bytes
        assert result["least_bytes"] == 256 * 2048 + 512 * experts_row_bytes
        assert result["least_bytes_between_ranks"] == least
        assert least <= result["bytes_between_ranks"] <= 1.1 * least
        assert result["send_microseconds"] is None


@pytest.mark.parametrize(("nodes", "masks"), [(1, False), (1, True), (3, False)])
def test_ranks_in_turn_share_one_thread_and_report_times_per_rank(nodes, masks, capsys):
    local_ranks = ranks.in_one_process(3)
    work = Workload(3, 5, 256, 7, 3, 0, None)

    variables = {"SHUTTLE_RANKS_PER_NODE": 3 // nodes, "SHUTTLE_NETWORK": "wire"}
    with pretend_gpu(), environment(SHUTTLE_TIMEOUT=10, **variables):
        assert Bench(work, None, 3, False, 8, as_json=True, masks=masks)(local_ranks)
        report = json.loads(capsys.readouterr().out)
        assert Bench(work, None, 3, False, 8, as_json=False)(local_ranks)

    assert re.search(r"per rank.*Send, us.*Receive, us.*combine", capsys.readouterr().out, re.S)
    assert (report["method"], report["nodes"], report["masks"]) == ("in_turn", nodes, masks)
    for result in report["results"]:
        parts = result["send_microseconds"] + result["receive_microseconds"]
        assert result["microseconds"] == pytest.approx(parts, abs=0.02)
        assert result["floor_microseconds"] == pytest.approx(result["least_bytes"] / 3e3, abs=0.01)


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("api", ["deep_ep", "shuttle_ep"])
def test_host_costs_say_which_api_they_went_through(api, masks, monkeypatch):
    if api == "shuttle_ep":
        monkeypatch.setitem(sys.modules, "deep_ep", None)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        local_ranks = ranks.LocalRanks([None], False)
        operations = LowLatencyOperations(Workload(1, 5, 128, 4, 2, 0, None), local_ranks, 8, masks)
        with local_ranks.connect([0], operations.staging_bytes(), masks) as (comm,):
            costs = measure_host_costs(local_ranks, comm, operations)
    finally:
        dist.destroy_process_group()
    assert [(cost.operation, cost.api) for cost in costs] == [(name, api) for name in OPERATIONS]
    assert all(cost.microseconds > 0 and cost.microseconds_with_hook > 0 for cost in costs)


def test_a_run_in_turn_leaves_no_variable_for_the_next_run(monkeypatch):
    def run(*_):
        seen.append(os.environ.get("SHUTTLE_IN_TURN"))
        return 0

    seen, before = [], dict(os.environ)
    monkeypatch.setattr(ranks, "run_folded", run)
    monkeypatch.setattr(ranks, "run", run)
    for flag in ("--in-turn", "--low-latency", "--folded"):
        assert main(["bench", flag]) == 0
    assert seen == ["1", None, "0"]
    assert dict(os.environ) == before


@pytest.mark.parametrize("format", [None, *FORMATS])
@on_ranks(2)
def test_the_reference_notices_one_flipped_bit_in_any_result(rank, format):
    batches = Workload(2, 12, 640, 7, 3, 0, None).inexact_batches(torch.bfloat16, rank.device)
    batch, reference = batches[rank.index], LowLatencyReference(batches, rank.index, 7, 16)
    with rank.communicator(0, staging_bytes=shuttle_ep.staging_bytes(2, 16, 640)) as comm:
        got = comm.low_latency_dispatch(
            batch.x,
            batch.ids,
            num_experts=7,
            max_tokens=16,
            format=format,
            global_scale=global_scale(format, rank.device),
        )
        combined = comm.low_latency_combine(reference.expert_output(), got.handle, batch.weights)

    def check():
        reference.check_dispatch(got, format)
        reference.check_combine(combined)

    row = int(got.counts[2]) - 1
    cases = [
        ("x", bits(got.x), [2, row, got.x.shape[2] - 1]),
        ("a count", got.counts, [2]),
        ("a run", got.runs, [2, 1]),
        ("a source token", got.source_tokens, [2, row]),
        ("combine", bits(combined.x), [11, 639]),
    ]
    if format is not None:  # The first word of an expert is in the same place in every layout.
        cases.append(("a scale", bits(got.scales), [2, 0 if format == "nvfp4" else row, 0]))
    for name, tensor, index in cases:
        check()
        tensor[tuple(index)] ^= 1
        with pytest.raises(WrongResultError, match=re.escape(f"{name} at {index} is")):
            check()
        tensor[tuple(index)] ^= 1
