"""`shuttle-ep doctor`: real start-ups on the CPU, and GPUs and NICs that are made up."""

import contextlib
import io
import os
import re
import resource
from dataclasses import replace
from unittest import mock

import pytest

from shuttle_ep import _native
from shuttle_ep._group import as_group
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.doctor.command import Doctor
from shuttle_ep.cli.doctor.findings import RankReport, diagnose
from shuttle_ep.cli.doctor.host import Gpu, Host, Library, Missing, Nic, Offer, survey
from shuttle_ep.cli.doctor.paths import Paths, Refusal, probe_paths
from shuttle_ep.cli.doctor.summary import print_summary
from shuttle_ep.cli.main import main
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment

pytestmark = pytest.mark.lengthy

GPU = Gpu("NVIDIA H100", "0000:1A:00.0", 90, 132, 80 << 30, True, True, [])
ABSENT = Missing("it is absent; install it")
VERBS = Library("1.22", [Offer("verbs;ofi_rxm", "mlx5_0", True, True)])
TCP = Library("1.22", [Offer("tcp", "eth0", False, False)])
NVSHMEM = Library("3.4.5")
HEALTHY = Host(
    name="host0",
    variables={},
    gpus=[GPU, GPU],
    torch_finds_gpu=True,
    nics=[Nic("mlx5_0", "InfiniBand", True)],
    nearest_nics=["mlx5_0"] * 2,
    closed_devices=[],
    peermem=True,
    ports={},
    locked_bytes=None,
    open_files=1024,
)
IBGDA = Paths(2, False, "NVSHMEM 3.4.5 (IBGDA on mlx5_0)", "", ".PNX")
MANY_PEERS = Paths(1, False, "libfabric (efa on rdmap0)", "", "." + "N" * 299)


def report(gpu=0, sharers=0, paths=IBGDA, libfabric=VERBS, nvshmem=NVSHMEM, **host):
    ports = {"libfabric": libfabric, "NVSHMEM": nvshmem}
    return RankReport(replace(HEALTHY, ports=ports, **host), gpu, sharers, paths)


def run_doctor(rank):
    """Whether all is well, and what rank 0 printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        well = Doctor()(LocalRanks([rank.group], False))
    return well, rank.gather(printed.getvalue())[0]


def matrix(printed):
    return [row.replace(" ", "") for row in re.findall(r"^ +\d+ ([.A-Z ]+)$", printed, re.M)]


@on_ranks(3)
def test_one_node_works_without_the_network(rank):
    well, printed = run_doctor(rank)
    assert well, printed
    assert "1 node of 3 ranks. The network is not used" in printed
    assert matrix(printed) == ([".GG", "G.G", "GG."] if rank.on_gpu else [".MM", "M.M", "MM."])
    assert re.search(r"libfabric +all ranks +\d\.\d+: tcp.* on .*lo", printed), printed


@pytest.mark.parametrize(("topology", "off_rail"), [("mesh", "X"), ("rails", "R")])
@on_ranks(4)
def test_the_paths_between_nodes_follow_the_topology(rank, topology, off_rail):
    with split_into_nodes(2, topology), environment(SHUTTLE_BACKEND="cpu"):
        well, printed = run_doctor(rank)
    assert well, printed
    assert matrix(printed) == [
        row.replace("?", off_rail) for row in (".MN?", "M.?N", "N?.M", "?NM.")
    ]
    assert re.search(rf"{off_rail} +4 +0 to 3 ", printed)
    assert re.search(r"Network +all ranks +libfabric \(tcp.* on lo\)", printed)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"SHUTTLE_NIC": "[bold]x\x1b\udcff"}, "no NIC called [bold]x\\x1b\ufffd"),
        ({"SHUTTLE_TOPOLOGY": "rails"}, "pass the same on every rank"),
        ({"SHUTTLE_HEAP_BYTES": "lots"}, "SHUTTLE_HEAP_BYTES"),
    ],
)
@on_ranks(2)
def test_one_ranks_mistake_fails_all_and_names_that_rank(rank, variables, words):
    with split_into_nodes(1), environment(**(variables if rank.index == 1 else {})):
        well, printed = run_doctor(rank)
    assert not well
    (problem,) = re.findall(r"^Problem.*", printed, re.M)
    assert problem.startswith("Problem on rank 1: start-up fails")
    assert words in problem
    assert "\x1b" not in printed


@on_ranks(3)
def test_ranks_on_one_gpu_are_told_from_peers(rank):
    real = _native.probe_startup
    with mock.patch.object(_native, "probe_startup", lambda *given: real(*given[:3], False)):
        paths = probe_paths(as_group(rank.group), ["first", "first", "second"])
    assert paths.letters == [".GP", "G.P", "PP."][rank.index]


def test_the_command_reports_a_back_end_that_cannot_be_had_with_status_1(capfd):
    with environment(SHUTTLE_BACKEND="tpu", GLOO_SOCKET_IFNAME="lo"):
        assert main(["doctor", "--ranks", "1"]) == 1
        assert os.environ["SHUTTLE_BACKEND"] == "tpu"
    printed = capfd.readouterr().out
    assert re.search(r"Problem on rank 0: .*SHUTTLE_BACKEND.*cpu or cuda", printed)
    assert "SHUTTLE_BACKEND=tpu" in printed


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text + "\n")


def add_nic(root, name, switch, verbs, state="4: ACTIVE", link="InfiniBand"):
    nic = root / "sys/class/infiniband" / name
    write(nic / "ports/1/state", state)
    write(nic / "ports/1/link_layer", link)
    write(nic / "node_type", "1: CA")
    write(root / "sys/devices" / switch / name / "numa_node", "0")
    (nic / "device").symlink_to(root / "sys/devices" / switch / name)
    write(root / "sys/class/infiniband_verbs" / verbs / "ibdev", name)


def add_gpu(root, address, switch):
    device, link = root / "sys/devices" / switch / address, root / "sys/bus/pci/devices" / address
    write(device / "numa_node", "0")
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(device)
    return GPU._replace(pci_address=address.upper())


@pytest.fixture
def survey_of(monkeypatch):
    """libfabric reads its variables once, so this process must not load it."""

    def run(root, gpus=()):
        monkeypatch.setattr(_native, "probe_host", lambda: (list(gpus), {}))
        monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, resource.RLIM_INFINITY))
        return survey(root)

    return run


def test_the_survey_reads_nics_their_devices_and_the_nearest_for_each_gpu(tmp_path, survey_of):
    add_nic(tmp_path, "mlx5_0", "left", "uverbs2")
    add_nic(tmp_path, "mlx5_1", "left", "uverbs0", state="1: DOWN")
    add_nic(tmp_path, "mlx5_2", "right", "uverbs1", link="Ethernet")
    gpus = [add_gpu(tmp_path, "0000:9a:00.0", "right"), add_gpu(tmp_path, "0000:1a:00.0", "left")]
    write(tmp_path / "dev/infiniband/uverbs2")
    write(tmp_path / "sys/module/nvidia_peermem/version", "580.65")
    host = survey_of(tmp_path, gpus)
    assert host.active_nics == [("mlx5_0", "InfiniBand", True), ("mlx5_2", "RoCE", True)]
    assert [nic.name for nic in host.nics if not nic.active] == ["mlx5_1"]
    assert host.nearest_nics == ["mlx5_2", "mlx5_0"]
    assert host.closed_devices == ["/dev/infiniband/uverbs1", "/dev/infiniband/rdma_cm"]
    assert host.peermem


def test_the_survey_of_an_empty_host_finds_nothing(tmp_path, survey_of):
    host = survey_of(tmp_path, [GPU])
    assert (host.nics, host.nearest_nics, host.closed_devices, host.peermem) == ([], [], [], False)


@pytest.mark.parametrize(("capabilities", "locked"), [("a80425fb", 65536), ("a80465fb", None)])
def test_cap_ipc_lock_lifts_the_limit_on_locked_memory(tmp_path, survey_of, capabilities, locked):
    write(tmp_path / "proc/self/status", f"Name:\tpython\nCapEff:\t00000000{capabilities}")
    assert survey_of(tmp_path).locked_bytes == locked


@pytest.mark.parametrize(
    "healthy",
    [
        report(),
        report(peermem=False),
        report(libfabric=ABSENT),
        report(nics=[], nvshmem=ABSENT, libfabric=TCP, peermem=False, locked_bytes=65536),
        report(
            nics=[Nic("rdmap0", "EFA", True)], gpus=[GPU._replace(dma_buf=False)], peermem=False
        ),
        report(gpu=None, gpus=ABSENT, variables={"SHUTTLE_BACKEND": "cpu"}),
        report(paths=MANY_PEERS),
        report(paths=MANY_PEERS, variables={"FI_UNIVERSE_SIZE": "300"}),
    ],
)
def test_what_does_no_harm_is_no_finding(healthy):
    assert diagnose([healthy]) == {}


@pytest.mark.parametrize(
    ("faulty", "remedy", "fatal"),
    [
        (report(gpu=None, gpus=ABSENT, torch_finds_gpu=False), "install it", False),
        (report(gpu=None, gpus=ABSENT), "install it", True),
        (report(gpu=None, torch_finds_gpu=False), "install a PyTorch", True),
        (report(paths=Refusal(-1, "it broke; mend it")), "mend it", True),
        (report(sharers=1), "nvidia-cuda-mps-control", False),
        (report(gpus=[GPU._replace(unreachable=[1]), GPU]), "nvidia-smi topo", False),
        (report(nics=[Nic("mlx5_0", "other", False)]), "ibstat", False),
        (report(closed_devices=["/dev/infiniband/uverbs0"]), "--device /dev/infiniband", False),
        (report(nvshmem=ABSENT), "install it", False),
        (report(nics=[], libfabric=ABSENT), "install it", False),
        (report(nics=[Nic("rdmap0", "EFA", True)], libfabric=TCP), "efa provider", False),
        (report(gpus=[GPU._replace(rdma=False)]), "SHUTTLE_HOST_STAGING=1", False),
        (report(gpus=[GPU._replace(dma_buf=False)], peermem=False), "modprobe", False),
        (
            report(paths=replace(IBGDA, fallback_reason="not NVSHMEM: it runs; end it")),
            "end it",
            False,
        ),
        (report(paths=replace(IBGDA, port="(its host proxy, without IBGDA,")), "DEBUG=INFO", False),
        (report(paths=replace(IBGDA, port="staged through host memory")), "an RDMA NIC", False),
        (
            report(paths=MANY_PEERS, variables={"FI_UNIVERSE_SIZE": "256"}),
            "FI_UNIVERSE_SIZE=300",
            False,
        ),
        (report(locked_bytes=65536), "ulimit -l unlimited", False),
        (report(open_files=200), "ulimit -n to 260", False),
    ],
)
def test_each_problem_is_one_finding_with_a_remedy(faulty, remedy, fatal):
    ((finding, ranks),) = diagnose([faulty]).items()
    assert remedy in finding.text.partition("; ")[2]
    assert (finding.fatal, ranks) == (fatal, [0])


def test_a_thousand_ranks_fit_a_screen_and_the_odd_host_stands_out(capsys):
    def on_rails(rank):
        rail, node = "R" * (rank % 8) + "N" + "R" * (7 - rank % 8), rank // 8
        inside = rail.replace("R", "P").replace("N", ".")
        letters = rail * node + inside + rail * (127 - node)
        paths = Paths(8, True, f"NVSHMEM 3.4.5 (IBGDA on mlx5_{rank % 8})", "", letters)
        return report(paths=paths, name=f"host{node}", locked_bytes=65536 if node == 5 else None)

    reports = [on_rails(rank) for rank in range(1024)]
    print_summary(reports, diagnose(reports))
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) < 45, printed
    assert "128 nodes of 8 ranks on rails" in printed
    assert "host7 and 120 more" in printed
    for letter, pairs in (("P", 1024 * 7), ("N", 1024 * 127), ("R", 1024 * 127 * 7)):
        assert re.search(rf"{letter} +{pairs:,} ", printed)
    assert re.findall(r"Warning on (.*?):", printed) == ["ranks 40-47"]


def test_text_from_the_system_stays_text(capsys):
    name = "[/red]:smile:\x1b[2J"
    odd = report(name=name, nics=[Nic(name, "other", False)], paths=Refusal(0, f"{name}; mend it"))
    print_summary([odd], diagnose([odd]))
    assert capsys.readouterr().out.count("[/red]:smile:\\x1b[2J") == 4
