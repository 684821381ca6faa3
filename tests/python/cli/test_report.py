"""`shuttle-ep report`. Each start of its processes takes seconds, so there are few."""

import contextlib
import getpass
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from shuttle_ep.cli.common.ranks import LocalRanks, in_one_process
from shuttle_ep.cli.common.workload import ExpertLoad, Workload
from shuttle_ep.cli.main import main
from shuttle_ep.cli.report import command, copy_rates, links, output, page, steps, summary
from shuttle_ep.cli.report.document import assemble, describe_link
from shuttle_ep.cli.report.links import Link, classify, link_bytes
from shuttle_ep.cli.report.privacy import Redactor, local_names
from shuttle_ep.cli.report.supervisor import Outcome
from tests.python.cli.test_nodes import pretend_gpu
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment

pytestmark = pytest.mark.lengthy

TINY = "--tokens 8 --hidden 128 --experts 4 --topk 2 --repeats 1"
MARKUP = "<script>alert('&amp;')</script>\x1b[2J"


class Page(HTMLParser):
    """Asserts that the page stands alone."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)
        assert not {"script", "link", "img", "a", "iframe"} & set(self.tags)
        assert not any(mark in source for mark in ("://", "url(", "@import", "\x1b"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not any(name in ("src", "href") or name.startswith("on") for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def read(folder):
    return json.loads((folder / "r.json").read_text()), Page((folder / "r.html").read_text())


def test_under_torchrun_it_writes_a_page_without_names_that_claims_no_link(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loads = tmp_path / "secret loads.csv"
    loads.write_text("layer,expert_0,expert_1,expert_2,expert_3\n0,1,2,3,4\n")
    variables = {
        "SHUTTLE_BACKEND": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "SHUTTLE_DUMP_DIR": str(tmp_path / "secret dumps"),
        "CUDA_VISIBLE_DEVICES": "GPU-5ec2e7aa-1111-2222-3333-444455556666",
        "SHUTTLE_NOTE": "<b onclick=x>",
    }
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
    flags = f"{torchrun} --nproc-per-node 2 -m shuttle_ep report {TINY} --sms 2 1 --output r.html"
    done = subprocess.run(
        [sys.executable, *flags.split(), "--expert-load", loads],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    document, shown = read(tmp_path)
    names = ["doctor", "check", "throughput within a node", "low latency"]
    assert [step["name"] for step in document["steps"]] == names
    assert (document["version"], document["passed"], document["ranks"]) == (1, True, 2)
    assert [one["tokens"] for one in document["low_latency"]] == [1, 128]
    (link,) = document["links"]
    assert len(link["operations"]) == 4
    for operation in link["operations"]:
        assert [point["sms"] for point in operation["points"]] == [1, 2]
        assert operation["sms_to_fill"] is None
    for text in (shown.text, done.stdout):
        assert text.count("No link was measured within a node: the ranks run on CPUs") == 1
    assert shown.tags.count("svg") == 2
    assert "SHUTTLE_NOTE=<b onclick=x>" in shown.text
    assert document["doctor"]["inventory"][0]["found"] == "<host 0>"
    for secret in ("secret", "5ec2e7aa", str(tmp_path), "127.0.0.1"):
        assert secret not in json.dumps(document) + shown.text


def refuses(session):
    return steps.Found({}, [f"ask {getpass.getuser()} at {socket.gethostname()} about {MARKUP}"])


def crashes_on_one_rank(session):
    if torch.distributed.get_rank() == 1:
        print(f"last words from {Path.home()}/secret.py", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def hangs(session):
    time.sleep(600)


def test_steps_that_fail_crash_or_hang_are_reported_and_the_rest_runs(tmp_path):
    planted = {"refuses": refuses, "crashes": crashes_on_one_rank, "hangs": hangs}
    planted["doctor"] = steps.Session.doctor
    run = command.Supervisor.run
    with (
        environment(SHUTTLE_BACKEND="cpu"),
        mock.patch.object(command, "STEPS", planted),
        mock.patch("shuttle_ep.cli.report.supervisor._GRACE_SECONDS", 0.5),
        mock.patch.object(
            command.Supervisor,
            "run",
            lambda self, step, seconds: run(self, step, 0.2 if step is hangs else seconds),
        ),
    ):
        assert main(["report", "--output", str(tmp_path / "r.html")]) == 1
    document, shown = read(tmp_path)
    statuses = [step["status"] for step in document["steps"]]
    assert statuses == ["failed", "failed", "timed out", "passed"]
    assert not document["passed"]
    assert "ask <user> at <host 0> about <script>alert('&amp;')<" in shown.text
    assert "raise --time-limit" in shown.text
    assert "rank 1: the process ended: Killed\nlast words from <path>" in shown.text
    assert "secret" not in json.dumps(document)
    assert "Hardware and software" in shown.text


def test_a_step_that_hangs_leaves_the_others_half_of_the_time():
    clock, allowed = [0], []

    def hang(step, seconds):
        allowed.append(seconds)
        clock[0] += seconds
        return Outcome("timed out")

    with mock.patch.object(command, "time", mock.Mock(monotonic=lambda: clock[0])):
        command._run_steps(mock.Mock(run=hang, is_leader=False), 64)
    assert allowed == [32, 16, 8, 4, 2, 1, 1]


@on_ranks(8)
def test_each_node_is_timed_alone_and_the_network_against_its_own_copy_rate(rank):
    # Every token takes experts 4, 5 and 6. The second node has them.
    work = Workload(8, 8, 128, 8, 3, 0, ExpertLoad("loads.csv", "0", (0, 0, 0, 0, 1, 1, 1, 0)))
    with (
        environment(SHUTTLE_BACKEND="cpu", SHUTTLE_RANKS_PER_NODE=4, SHUTTLE_NETWORK="wire"),
        mock.patch.object(links, "_machine", lambda: str(rank.index // 4)),
        mock.patch.object(steps, "copy_rate", lambda _: 1e9),
        mock.patch.object(steps, "DECODE_TOKENS", 2),
        mock.patch.multiple(copy_rates, _CPU_BYTES=1 << 20, _SAMPLES=1),
    ):
        session = steps.Session(steps.Plan(work, work, [1], 1), LocalRanks([rank.group], False))
        found = {name: step(session) for name, step in list(steps.STEPS.items())[2:]}
    outcomes = {name: Outcome("passed", data=one.data) for name, one in found.items() if one}
    document = assemble(outcomes | {"check": Outcome("failed")}, 8, None)
    node, network = document["links"]
    assert (node["bench"]["ranks"], node["bench"]["nodes"]) == (4, 1)
    assert (network["bench"]["nodes"], network["no_link"]) == (2, None)
    assert "Gloo" in network["copy"]["method"]
    dispatch = network["operations"][1]
    assert dispatch["bytes"] == 4 * 8 * 256 // 8
    rate = dispatch["bytes"] / dispatch["best"]["microseconds"] / 1e3
    share = rate / network["copy"]["gb_per_second"]
    assert dispatch["best"]["share"] == round(share, 3)
    assert document["low_latency"][1]["operations"][2]["bytes"] == 4 * 2 * 3 * 256 // 8
    shown = Page(page.render(document))
    assert shown.tags.count("svg") == 3
    assert "no GPU's way to the network was measured" in shown.text


@pytest.mark.parametrize(
    ("kind", "ranks_per_gpu", "machines", "node", "network"),
    [
        ("peer", 1, "aa", ("peer", 1, None), None),
        ("peer", 1, "a", ("memory", 1, "there is only one rank"), None),
        ("peer", 2, "aa", ("memory", 1, "ranks share a GPU"), None),
        ("host", 2, "aa", ("host", 2, None), None),
        ("fabric", 1, "ab cd", ("fabric", 1, None), ("network", 1, None)),
        ("peer", 1, "a b", None, ("network", 1, None)),
        ("peer", 1, "aa aa", ("peer", 1, None), ("network", 1, "nodes share a machine")),
    ],
)
def test_only_what_joins_two_devices_is_a_link(kind, ranks_per_gpu, machines, node, network):
    found = classify(kind, ranks_per_gpu, [list(one) for one in machines.split()])
    assert found.node == (node and Link("node", *node))
    assert found.network == (network and Link("network", *network))


def test_the_fewest_sms_that_fill_a_link_are_those_that_first_reach_four_fifths():
    times = {16: 10.0, 2: 40.0, 4: 12.5, 8: 10.4}
    results = [
        {"operation": "x", "sms": sms, "microseconds": time, "least_bytes_between_ranks": 8 * 10**6}
        for sms, time in times.items()
    ]
    bench = {"ranks": 8, "method": "in_step", "low_latency": False, "hardware": "8 x H100"}

    def at(rate):
        copy = rate and {"gb_per_second": rate}
        link = describe_link(Link("node", "peer"), copy, bench | {"results": results})
        assert link["operations"][0]["best"]["gb_per_second"] == 100
        return summary.filling(link, link["operations"][0])

    assert at(100) == "fills the link with 4 SMs"
    assert at(200) == "stays below 80%; near its best with 8 SMs"
    assert at(None) == "near its best with 8 SMs"


def test_ranks_that_share_a_gpu_share_its_link_unless_they_run_in_turn():
    bench = {"ranks": 2, "tokens": 4, "topk": 3, "hidden": 128, "routed_tokens": [[4, 3], [2, 4]]}

    def moved(sharers, method, name):
        run = bench | {"method": method, "low_latency": method != "folded"}
        result = {"operation": name, "least_bytes_between_ranks": 5 * 256}
        return link_bytes(Link("node", "host", sharers), run, result)

    assert moved(2, "folded", "BF16 dispatch") == 2 * moved(1, "folded", "BF16 dispatch") == 5 * 256
    assert moved(2, "graph", "FP8 dispatch") == 13 * 132
    assert moved(2, "graph", "combine") == 2 * moved(2, "in_turn", "combine") == 24 * 256


def test_in_the_copies_between_peers_each_gpu_of_the_node_sends_and_receives_the_same():
    copies, zeros, patterns = [], torch.zeros, []

    def rate(_ranks, size, queued, _synchronize):
        copies.clear()
        for copy in queued:
            copy()
        for gpu in (0, 2, 3):
            assert sum(moved for source, _, moved in copies if source == gpu) == size
            assert sum(moved for _, target, moved in copies if target == gpu) == size
        patterns.append([copy[:2] for copy in copies])
        return 100 / len(copies)

    def record(target, source, receiving, sending):
        assert (source[0, 0], target[0, 0]) == (sending, receiving)
        copies.append((sending, receiving, source.nbytes))

    with (
        environment(SHUTTLE_BACKEND="cpu"),
        mock.patch.multiple(copy_rates, _rate=rate, _copy=record, _GPU_BYTES=1 << 14),
        mock.patch.object(torch, "zeros", lambda n, device, **k: zeros(n, **k) + device.index),
        mock.patch.object(LocalRanks, "cards", side_effect=[["0", "2", "3"], ["0", "9"]]),
        mock.patch.multiple(
            torch.cuda,
            device_count=lambda: 4,
            get_device_properties=lambda gpu: mock.Mock(uuid=gpu.index),
            Stream=lambda gpu: gpu.index,
        ),
    ):
        assert copy_rates.between_peers(in_one_process(1)).gb_per_second == 100 / 3
        assert copy_rates.between_peers(in_one_process(1)) is None
    assert patterns[0] == [(0, 2), (2, 3), (3, 0)]
    assert len(set(patterns[1])) == 6


def test_the_host_link_benchmark_runs_as_far_as_a_cpu_can(capsys):
    zeros, script = torch.zeros, Path(__file__).parents[3] / "benchmarks/host_link.py"
    with (
        pretend_gpu(),
        environment(SHUTTLE_PEER_ACCESS=0, SHUTTLE_IN_TURN=0),
        mock.patch.multiple(torch.cuda, Stream=object, stream=contextlib.nullcontext),
        mock.patch.object(torch, "zeros", lambda *a, pin_memory=False, **k: zeros(*a, **k)),
        mock.patch.object(LocalRanks, "cards", lambda _: ["one"]),
        mock.patch.object(copy_rates, "_GPU_BYTES", 1 << 20),
        mock.patch("shuttle_ep.cli.bench.timing.copy_rate", lambda _: 1e9),
    ):
        runpy.run_path(script)["run"](f"{TINY} --ranks 1 --sms 1".split())
    printed = capsys.readouterr().out
    assert "combine, ordinary input" in printed
    assert printed.count("A round of FP8 dispatch and combine") == 2


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("gpu-7.corp.example.com:29500, gpu-70", "<host 0>:29500, <host 1>"),
        ("shm_ada_3 is ada's, not Canada's", "shm_<user>_3 is <user>'s, not Canada's"),
        ("in /data/My Project/run/x.py: no", "in <path>: no"),
        ('File "/opt/a b/c.py", ~bob/x ../y lib/z.so', 'File "<path>", <path> <path> <path>'),
        ("LD=/a/b:/c /dev/shm/job7", "LD=<path>:<path> <path>"),
        ("[10.1.2.3]:80 10.0.0.1:99 tcp://db.corp:1", "[<address>]:80 <address> <address>"),
        ("fe80::1%eth0 [2001:db8::2] 0000:3b:00.0", "<address> [<address>] <address>"),
        ("0c:42:a1:00:11:22 enx0c42a1001122", "<address> <address>"),
        ("GPU-8932f937,8932f937-d72c-4106-c12f-20bd9faed9f6", "<uuid>,<uuid>"),
        ("--device /dev/infiniband, 50 GB/s, 2.11.0, c10::Error, mlx5_0, GPU-direct", None),
    ],
)
def test_names_paths_and_addresses_go_and_remedies_stay(text, wanted):
    names = [{"gpu-7": "host", "ada": "user"}, {"gpu-70": "host", "/data/My Project": "path"}]
    assert Redactor(names).text(text) == (wanted or text)


def test_every_hosts_names_and_private_variables_are_left_out_unless_asked_for():
    with (
        environment(SHUTTLE_DUMP_DIR="dumps of ada", MASTER_ADDR="head.corp", FI_X_KEY="hunter2"),
        mock.patch("socket.gethostname", lambda: "node.corp"),
    ):
        redactor = Redactor([local_names()])
    error = "dumps of ada, head.corp, node.corp, hunter2"
    outcomes = {"throughput within a node": Outcome("failed", errors=[error])}
    (step,) = assemble(outcomes, 2, redactor)["steps"]
    assert step["name"] == "throughput within a node"
    assert step["errors"] == ["<value>, <host 1>, <host 0>, <value>"]
    assert error in Page(page.render(assemble(outcomes, 2, None))).text


def test_no_file_is_replaced_unless_all_are_written(tmp_path):
    first, second = tmp_path / "r.json", tmp_path / "r.html"
    first.write_text("old")
    first.chmod(0o600)
    second.symlink_to("elsewhere.html")
    texts = {str(first): "new", str(second): "page"}
    with (
        mock.patch("os.fsync", side_effect=[None, OSError(28, "No space left on device")]),
        pytest.raises(OSError, match="No space"),
    ):
        output.write_all(texts)
    assert (first.read_text(), sorted(os.listdir(tmp_path))) == ("old", ["r.html", "r.json"])
    output.write_all(texts)
    assert (first.read_text(), first.stat().st_mode & 0o777) == ("new", 0o600)
    assert (tmp_path / "elsewhere.html").read_text() == "page"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output r.json", "ends in .html"),
        ("--output missing/r.html", "cannot write 'missing/r.html': No such file"),
        ("--output folder.html", "cannot write 'folder.json': It is not a regular file"),
        ("--hidden 144", "a multiple of 128"),
        ("--tokens 1 2", "one number"),
    ],
)
def test_bad_usage_is_refused_before_any_step(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.json").mkdir()
    assert main(["report", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["folder.json"]


def test_a_small_rate_is_not_shown_as_zero():
    assert [summary.figure(rate) for rate in (0.0021, 0.5, 1234.5)] == ["0.0021", "0.50", "1,234"]


def test_without_peer_access_no_more_sms_are_tried_than_a_call_takes(monkeypatch):
    properties = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _device: properties)
    ranks = SimpleNamespace(device=torch.device("cuda"), gather=lambda value: [value])
    for has_peer_access, most in ((True, 64), (False, 4)):
        session = steps.Session(SimpleNamespace(sms=None), ranks)
        session._links = links.Links(2, 1, None, None, has_peer_access)
        assert max(session._sms()) == most
