"""`bench --model --replicas` reports what the layer really did, and notices wrong gradients."""

import contextlib
import io
import json
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

from shuttle_ep import ExpertParallel, plan_balance
from shuttle_ep.cli.bench.layer.command import LayerBench
from shuttle_ep.cli.bench.layer.reference import ExpertReference
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.workload import ExpertLoad, Workload
from shuttle_ep.cli.main import main
from tests.python.harness.balance import TRIAL_CALLS
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
TOKENS, HIDDEN, INTERMEDIATE = 256, 16, 8
# Every token chooses experts 0 and 1, which are both on the first of two ranks.
SKEWED = Workload(2, TOKENS, HIDDEN, 5, 2, 0, ExpertLoad("loads.csv", "0", (1, 1, 0, 0, 0)))


def printed_by(rank, as_json):
    bench = LayerBench("olmoe", SKEWED, INTERMEDIATE, None, 1, as_json, replicas=2)
    with contextlib.redirect_stdout(io.StringIO()) as printed, torch.no_grad():
        assert bench(LocalRanks([rank.group], False))
    return printed.getvalue()


def test_the_flag_reaches_the_layer():
    with mock.patch("shuttle_ep.cli.common.ranks.run", return_value=0) as run:
        assert main(["bench", "--model", "olmoe", "--ranks", "1", "--replicas", "3"]) == 0
    assert [job.replicas for job in run.call_args.args[0].jobs] == [3]


@on_ranks(2)
def test_the_json_has_the_rows_and_bytes_of_the_layer(rank):
    real, rows = ExpertParallel.forward, []

    def forward(layer, *inputs):
        with layer.experts.register_forward_pre_hook(lambda _, got: rows.append(len(got[0]))):
            return real(layer, *inputs)

    with mock.patch.object(ExpertParallel, "forward", forward):
        printed = printed_by(rank, as_json=True)
    assert set(rows[TRIAL_CALLS:]) == {2 * TOKENS}
    if rank.index != 0:
        return
    report = json.loads(printed)
    assert [report[key] for key in ("version", "replicas", "fullest_rank")] == [1, 2, 2]
    expert, batch = 3 * HIDDEN * INTERMEDIATE * 2, TOKENS * HIDDEN * 2
    assert report["balance"] == {
        "fullest_rank": 1,
        "rows_before": [4 * TOKENS, 0],
        "rows_after": [2 * TOKENS, 2 * TOKENS],
        "slots_used": 1,
        "weight_bytes": expert,
        "token_bytes": 4 * batch,  # Each rank's batch goes to the other, and comes back.
        "link_gb_per_second": 400,
        "weight_microseconds": pytest.approx(expert / 400e3, abs=0.01),
        "token_microseconds": pytest.approx(2 * batch / 400e3, abs=0.01),
    }


@on_ranks(2)
def test_the_table_gives_the_fullest_rank_with_and_without_replicas(rank):
    printed = printed_by(rank, as_json=False)
    if rank.index == 0:
        assert "had 1.00 times that, and without replicas would have 2.00" in printed
        assert "With 1 of 4 slots used" in printed


@on_ranks(2)
def test_the_gradient_of_a_lent_expert_is_checked(rank):
    real, errors = ExpertReference.check, []

    def check(reference, got):
        """Keeps the error, since the other rank would wait for one that had raised it."""
        halved = [gradient.clone() for gradient in got.expert_gradients]
        for gradient in halved:
            gradient[0] /= 2
        try:
            real(reference, got._replace(expert_gradients=halved))
        except WrongResultError as error:
            errors.append(str(error))

    with mock.patch.object(ExpertReference, "check", check):
        printed_by(rank, as_json=True)
    wanted = "rank 0: the layer's gradient for expert 0 is off by 50% of its norm"
    assert errors == ([wanted] if rank.index == 0 else [])


def run_plan_benchmark(flags, **replaced):
    run = runpy.run_path(BENCHMARKS / "balance_plan.py")["run"]
    variables = {"SHUTTLE_BACKEND": "cpu", "SHUTTLE_TIMEOUT": 30, "SHUTTLE_IN_TURN": 0}
    with (
        environment(**variables, CUDA_DEVICE_MAX_CONNECTIONS=32),
        mock.patch.dict(run.__globals__, replaced),
    ):
        return run(["--ranks", "2", "--tokens", "1024", "--topk", "2", "--repeats", "1", *flags])


def test_the_plan_benchmark_balances_and_draws_a_files_loads(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(BENCHMARKS)
    loads, chart = tmp_path / "loads.csv", tmp_path / "rows.svg"
    loads.write_text("layer,expert_0,expert_1,expert_2,expert_3\n7,1,1,0,0\n")
    assert run_plan_benchmark(["--expert-load", str(loads), "--plot", str(chart)]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "layer 7" in line)
    assert line.split()[-7:-2] == ["1", "2.000", "1.000", "88", "59"]
    assert "no replicas: up to 2.00 x mean" in chart.read_text()


@pytest.mark.parametrize(
    ("field", "message"), [("expert_ids", "a physical id is not"), ("rows_after", "the plan gives")]
)
def test_the_plan_benchmark_notices_a_wrong_plan(field, message):
    def plan(*arguments, **options):
        balance = plan_balance(*arguments, **options)
        getattr(balance, field)[:1] += 1
        return balance

    with pytest.raises(WrongResultError, match=message):
        run_plan_benchmark([], plan_balance=plan)
