"""The `shuttle-ep` command, on the CPU. Each process takes seconds to start, so there are few."""

import contextlib
import io
import json
import os
import re
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch

from shuttle_ep import _native
from shuttle_ep.cli.check.command import Check
from shuttle_ep.cli.check.low_latency import LowLatencyCheck
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.reference import Reference, expert_factor
from shuttle_ep.cli.common.workload import Workload
from shuttle_ep.cli.main import main
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment
from tests.python.harness.reference import bits

pytestmark = pytest.mark.lengthy

TINY = "--tokens 12 --hidden 32 --experts 7 --topk 3"


def run_python(arguments, **variables):
    variables |= {"SHUTTLE_BACKEND": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *arguments.split()]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_one_exact_report(printed, ranks):
    assert f"{ranks} ranks, 12 tokens each" in printed
    (count,) = re.findall(r"All (\d+) round trips are exact", printed)
    compared = re.findall(r"([\d,]+)\W+exact", printed)
    assert len(compared) == int(count) > 0, printed
    assert "0" not in compared, printed
    assert "low latency: hooks, two micro-batches" in printed


def test_check_starts_its_own_ranks_and_passes():
    printed = run_python(f"-m shuttle_ep check --ranks 3 {TINY}")
    assert_one_exact_report(printed, 3)
    assert "1 node of 3 ranks" in printed
    assert "libfabric" not in printed


@on_ranks(1)
def test_check_says_if_the_build_has_no_libfabric(rank):
    with (
        mock.patch.object(_native, "missing_network", lambda: "it has none; install it"),
        mock.patch.object(Check, "_round_trips", lambda *_: {}),
        mock.patch.object(LowLatencyCheck, "round_trips", lambda *_: {}),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        assert Check(Workload(1, 12, 32, 7, 3, 0, None))(LocalRanks([rank.group], False))
    assert printed.getvalue().endswith("libfabric, and it has none; install it.\n")


def test_check_takes_its_ranks_from_torchrun_and_its_nodes_from_the_environment():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
    printed = run_python(
        f"{torchrun} --nproc-per-node 2 -m shuttle_ep check {TINY}",
        SHUTTLE_RANKS_PER_NODE="1",
        SHUTTLE_NETWORK="libfabric",
        FI_PROVIDER="tcp",
        FI_TCP_IFACE="lo",
    )
    assert_one_exact_report(printed, 2)
    assert "2 nodes of 1 rank; SHUTTLE_NETWORK=libfabric" in printed
    assert "several times round the rings" in printed
    assert re.search(r"[1-9][\d,.]* MB crossed the network", printed)


@pytest.fixture(scope="module")
def report():
    flags = "--ranks 2 --tokens 256 --hidden 7168 --repeats 7 --json"
    return json.loads(run_python(f"-m shuttle_ep bench {flags}"))


@pytest.fixture(scope="module")
def results(report):
    return {result["operation"]: result for result in report["results"]}


def test_bench_json_has_a_version_and_says_what_was_run(report, results):
    wanted = {"version": 1, "ranks": 2, "tokens": 256, "hidden": 7168, "folded": False}
    wanted |= {"nodes": 1, "ranks_per_node": 2, "network_variables": {}}
    assert {key: report[key] for key in wanted} == wanted
    assert len(results) == len(report["results"]) == 8


def test_bench_figures_agree_with_each_other(report, results):
    """The tolerances are those of the rounding in the JSON."""
    for result in results.values():
        kilobytes, time = result["least_bytes"] / 1e3, result["microseconds"]
        floor = result["floor_microseconds"]
        assert result["gb_per_second"] == pytest.approx(kilobytes / time, rel=0.01, abs=0.06)
        assert report["copy_gb_per_second"] == pytest.approx(kilobytes / floor, rel=0.01, abs=0.06)
        assert result["times_floor"] == pytest.approx(time / floor, rel=0.01)


def test_bench_moves_hardly_more_than_the_least_bytes_between_ranks(results):
    for name, result in results.items():
        moved, least = result["bytes_between_ranks"], result["least_bytes_between_ranks"]
        if "all_to_all_single" in name:
            assert moved is None
        else:
            assert 0 < least <= moved <= 1.05 * least, name


def test_bench_round_trip_is_faster_than_all_to_all_single(results):
    baseline = results["round trip by all_to_all_single"]
    assert results["round trip"]["microseconds"] < baseline["microseconds"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --folded", "--folded times kernels and needs a GPU"),
        ("bench --in-turn", "--in-turn times kernels and needs a GPU"),
        ("bench --in-step", "--in-step times kernels and needs a GPU"),
        ("bench --in-step --folded", "--in-step is for the throughput mode with a process per"),
        ("bench --low-latency --tokens 1 99999", "--tokens is 99999 but the low-latency mode"),
        ("bench --in-turn --folded", "--folded is for the throughput mode"),
        ("bench --low-latency --folded", "--folded is for the throughput mode"),
        ("bench --low-latency --expert-major", "leave --expert-major out"),
        ("bench --low-latency --hidden 64", "FP8 scales need a multiple of 128"),
        ("bench --low-latency --tokens 16777216", "but the low-latency mode takes"),
        ("bench --low-latency --max-tokens 64", "--max-tokens is 64 but each rank has 128"),
        ("bench --max-tokens 64", "pass --low-latency with it"),
        ("bench --masks", "pass --low-latency with --masks"),
        ("bench --model olmoe --folded", "--model times a whole layer; leave --folded out"),
        ("bench --model olmoe --max-tokens 8", "leave --max-tokens out"),
        ("bench --model olmoe --intermediate 12", "--intermediate is 12; pass a multiple of 8"),
        ("bench --model olmoe --ranks 4 --experts 3", "4 ranks cannot share 3 experts"),
        ("bench --model dense", "--model: invalid choice: 'dense'"),
        ("bench --intermediate 64", "pass --model with it"),
        ("bench --replicas 2", "--replicas balances a layer's experts; pass --model with it"),
        ("bench --model olmoe --replicas -1", "--replicas: -1 is not from 0 to"),
        ("bench --model olmoe --ranks 8 --replicas 505", "at most 4096; lower it to 504"),
        ("", "required: command"),
        ("check --json", "unrecognized arguments: --json"),
        ("check --ranks 0", "--ranks: 0 is not from 1 to"),
        ("bench --tokens many", "--tokens: invalid integer value: 'many'"),
        ("bench --model olmoe --hidden 100", "--hidden is 100; BF16 rows need a multiple of 8"),
        ("check --hidden 24", "--hidden is 24; FP8 rows need a multiple of 16"),
        ("check --experts 2 --topk 3", "--topk is 3 but only 2 experts"),
        ("check --layer 7", "pass --expert-load with it"),
        ("check --expert-load absent.csv", "'absent.csv': No such file"),
        ("check --expert-load loads.csv --experts 4", "--experts is 4 but the file has 3"),
        ("check --expert-load loads.csv --topk 3", "--topk is 3 but only 2 experts"),
    ],
)
def test_bad_flags_give_a_message_and_status_2(arguments, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loads.csv").write_text("expert_0,expert_1,expert_2\n5,0,1\n")
    # Argparse exits by itself, and the rest returns a status.
    with environment(SHUTTLE_BACKEND="cpu"), pytest.raises(SystemExit) as caught:
        sys.exit(main(arguments.split()))
    printed = capsys.readouterr()
    assert (caught.value.code, printed.out) == (2, "")
    assert message in printed.err


@pytest.mark.parametrize("alignment", [None, 4], ids=["rank-major", "expert-major"])
@on_ranks(2)
def test_the_reference_notices_one_flipped_bit_in_any_result(rank, alignment):
    batches = Workload(2, 12, 32, 7, 3, 0, None).batches(torch.float8_e4m3fn, rank.device)
    batch, reference = batches[rank.index], Reference(batches, rank.index, 7, alignment)
    with rank.communicator() as comm:
        got = comm.dispatch(
            batch.x,
            batch.ids,
            batch.weights,
            num_experts=7,
            scales=batch.scales,
            expert_major=alignment is not None,
            alignment=alignment or 1,
        )
        output = got.x.bfloat16() * expert_factor(rank.index)
        combined = comm.combine(output, got.handle).x

    def check():
        reference.check_dispatch(got)
        reference.same("combine", combined, reference.combined(2))

    row = int((got.handle.source_tokens >= 0).nonzero()[-1])
    cases = [
        ("x", got.x, [row, 31]),
        ("a scale", got.scales, [row, 0]),
        ("a source token", got.handle.source_tokens, [row]),
        ("a weight", got.weights, [row] if alignment else [row, 2]),
        ("combine", combined, [11, 31]),
    ]
    if alignment is None:
        cases.append(("an expert id", got.expert_ids, [row, 2]))
    for name, tensor, index in cases:
        check()
        bits(tensor)[tuple(index)] ^= 1
        with pytest.raises(WrongResultError, match=re.escape(f"{name} at {index} is")):
            check()
        bits(tensor)[tuple(index)] ^= 1
