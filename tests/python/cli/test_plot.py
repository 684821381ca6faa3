"""`shuttle-ep bench --plot`, and the drawing of saved reports."""

import contextlib
import io
import json
import sys
from unittest import mock

import pytest

from shuttle_ep.cli.bench import command as bench
from shuttle_ep.cli.bench.plot.chart import draw, save
from shuttle_ep.cli.bench.plot.command import plotted
from shuttle_ep.cli.common import ranks
from shuttle_ep.cli.common.errors import UsageError
from shuttle_ep.cli.common.workload import Workload
from shuttle_ep.cli.main import main
from tests.python.cli.test_nodes import TO_THE_SECOND_NODE, pretend_gpu, report_of
from tests.python.harness.pool import on_ranks

pytestmark = pytest.mark.lengthy

VERSION = b"chart version 1"


def report(tokens, sms=(4, 16), **changes):
    """A dispatch takes tokens / SMs, a combine twice that, and their floor is tokens / 32."""
    results = [
        {
            "operation": operation,
            "sms": count,
            "microseconds": factor * tokens / (count or 32),
            "floor_microseconds": tokens / 32,
        }
        for factor, operation in ((1, "dispatch"), (2, "combine"))
        for count in sms
    ]
    return {
        "version": 1,
        "hardware": "1 x NVIDIA H200, shared by 2 ranks",
        "method": "folded",
        **dict.fromkeys(("low_latency", "masks", "expert_major"), False),
        "ranks": 2,
        "nodes": 1,
        "ranks_per_node": 2,
        "network_variables": {},
        "tokens": tokens,
        "hidden": 7168,
        "experts": 256,
        "topk": 8,
        "expert_load": None,
        "results": results,
        "routed_tokens": [[tokens, 1], [2, 3]],
    } | changes


def lines(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def run_command(rank, arguments):
    """On the pool's ranks, since new processes take seconds to start."""
    with (
        pretend_gpu(),
        mock.patch.object(
            ranks, "run", lambda job, _: int(not job(ranks.LocalRanks([rank.group], False)))
        ),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        assert main(arguments) == 0
    return printed.getvalue()


def test_the_command_draws_the_runs_that_it_prints(pool, tmp_path):
    flags = (
        "bench --ranks 2 --tokens 8 16 --hidden 32 --experts 4 --expert-major --repeats 1 --json"
    )
    printed, _ = pool.run(2, run_command, [*flags.split(), "--plot", str(tmp_path / "now.png")])
    save([json.loads(line) for line in printed.splitlines()], tmp_path / "later.png")
    picture = (tmp_path / "now.png").read_bytes()
    assert picture.startswith(b"\x89PNG")
    assert VERSION in picture
    assert picture == (tmp_path / "later.png").read_bytes()


@on_ranks(4)
def test_the_map_has_a_row_for_each_source(rank):
    work = Workload(4, 5, 32, 8, 3, 0, TO_THE_SECOND_NODE)
    found = report_of(bench.Bench(work, None, 1, True, None, as_json=True), rank)
    assert found["routed_tokens"] == [[0, 0, 5, 5]] * 4


@pytest.mark.parametrize("max_tokens", [None, 32], ids=["throughput", "low latency"])
@on_ranks(4)
def test_the_map_is_of_the_routing_that_was_timed(rank, max_tokens):
    work, expert_major = Workload(4, 32, 128, 9, 2, 7, None), max_tokens is None
    job = bench.Bench(work, None, 1, expert_major, max_tokens, as_json=True)
    found = report_of(job, rank)
    remote = sum(sum(row) - row[source] for source, row in enumerate(found["routed_tokens"]))
    assert found["results"][1]["least_bytes_between_ranks"] == remote * 256


def test_each_panel_shows_its_times_and_floors():
    by_tokens, by_sms, traffic, _ = draw([report(256), report(64)]).axes
    floor = [[64, 2], [256, 8]]
    assert lines(by_tokens) == [[[64, 4], [256, 16]], floor, [[64, 8], [256, 32]], floor]
    floor = [[4, 8], [16, 8]]
    assert lines(by_sms) == [[[4, 64], [16, 16]], floor, [[4, 128], [16, 32]], floor]
    assert by_tokens.get_title().endswith("SMs per rank: 16")
    assert by_sms.get_title().endswith("Tokens per rank: 256")
    assert traffic.images[0].get_array().tolist() == [[256, 1], [2, 3]]
    assert "Derived from the routing, not counted" in traffic.get_title()


def test_separate_sweeps_each_fill_their_panel():
    reports = [report(64, [None]), report(256, [None]), report(64, [2, 4])]
    by_tokens, by_sms, *_ = draw(reports).axes
    assert lines(by_tokens)[0] == [[64, 2], [256, 8]]
    assert [time for _, time in lines(by_sms)[0]] == [32, 16, 2]
    assert {label.get_text() for label in by_sms.get_xticklabels()} == {"2", "4", "default"}


@pytest.mark.parametrize(
    ("hardware", "words"),
    [
        ("1 x NVIDIA H200, shared by 2 ranks", "on 1 x NVIDIA H200, shared by 2 ranks\n"),
        ("2 x NVIDIA H200", "on 2 x NVIDIA H200, one for each rank\n"),
        ("CPU (x86_64, 2 cores)", "on CPU (x86_64, 2 cores), with no GPU\n"),
    ],
)
def test_the_title_names_the_hardware_and_who_shares_it(hardware, words):
    assert words in draw([report(64, hardware=hardware)]).get_suptitle()


def test_a_report_without_routing_gets_no_map():
    traffic = draw([report(64, routed_tokens=None)]).axes[2]
    assert (len(traffic.images), traffic.get_title().splitlines()[0]) == (0, "No traffic map")


@pytest.mark.parametrize("name", ["chart.svg", "chart.PDF"])
def test_every_format_has_a_version_and_takes_names_as_text(tmp_path, name):
    save([report(64, hardware=r"2 x $\nonsense{$")], tmp_path / name)
    assert VERSION in (tmp_path / name).read_bytes()


@pytest.mark.parametrize(
    ("reports", "words"),
    [
        ([], "no report"),
        ([report(64, version=2)], "has version 2"),
        ([report(64), report(128, hidden=16)], "differ in hidden"),
        ([report(64), report(128, expert_load={"loads": [1]})], "differ in expert_load"),
    ],
)
def test_reports_that_cannot_share_a_chart_are_refused(reports, words):
    with pytest.raises(UsageError, match=words):
        draw(reports)


@pytest.mark.parametrize(
    ("path", "hidden", "words"),
    [
        ("chart.gif", {}, "end it in .png, .svg or .pdf"),
        ("absent/chart.png", {}, "cannot write 'absent/chart.png': No such file"),
        ("folder.png", {}, "Is a directory"),
        ("chart.png", {"matplotlib.figure": None}, "pip install matplotlib"),
    ],
)
def test_an_obstacle_is_found_before_any_rank_starts(
    path, hidden, words, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.png").mkdir()
    with mock.patch.object(ranks, "run") as run, mock.patch.dict(sys.modules, hidden):
        assert main(["bench", "--plot", path]) == 2
    run.assert_not_called()
    assert words in capsys.readouterr().err


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with mock.patch.object(ranks, "run", return_value=0) as run:
        assert main(["bench", "--plot=~/chart.png"]) == 0
    assert run.call_args.args[0].path == str(tmp_path / "chart.png")


def test_trying_the_path_changes_no_file(tmp_path):
    (tmp_path / "old.png").write_text("kept")
    for name in ("old.png", "new.png"):
        plotted([], str(tmp_path / name))
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"old.png": "kept"}


@on_ranks(2)
def test_under_torchrun_all_ranks_stop_if_the_first_cannot_write(rank):
    with mock.patch.object(ranks, "under_torchrun", lambda: True):
        job = plotted([], f"/dev/null/rank{rank.index}.png")
        with pytest.raises(UsageError, match=r"rank0\.png': Not a directory"):
            job(ranks.LocalRanks([rank.group], False))
