"""What is wrong with a rank's set-up, and the remedy.

Start-up is the judge of whether Shuttle works. What is read off the host is mostly a warning, since
it may concern a NIC or a library that these ranks do not use.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shuttle_ep.cli.doctor.host import Host, Missing
from shuttle_ep.cli.doctor.paths import Paths, Refusal

_MIN_LOCKED_BYTES = 1 << 30
_FILES_BESIDES_PEERS = 256  # For Python, PyTorch and CUDA.
_DEFAULT_UNIVERSE = 1024
_FIRST_WITH_DMA_BUF = (1, 20)


@dataclass(frozen=True)
class RankReport:
    """All that is known of one rank."""

    host: Host
    gpu: int | None  # The ordinal of its own.
    gpu_sharers: int  # The other ranks on that GPU.
    paths: Paths | Refusal


class Finding(NamedTuple):
    text: str  # "problem; remedy".
    fatal: bool = False


def diagnose(reports: list[RankReport]) -> dict[Finding, list[int]]:
    """The ranks that each finding concerns. Fatal ones come first."""
    found: dict[Finding, list[int]] = defaultdict(list)
    for rank, report in enumerate(reports):
        # Every rank hears of a refusal, but it concerns only the one that is blamed.
        if isinstance(report.paths, Refusal) and report.paths.culprit in (rank, -1):
            found[Finding(f"start-up fails: {report.paths.reason}", fatal=True)].append(rank)
        for check in (_back_end, _gpu, _nics, _libraries, _gpudirect, _port, _limits):
            for finding in check(report):
                found[finding].append(rank)
    return dict(sorted(found.items(), key=lambda item: not item[0].fatal))


def _back_end(report: RankReport) -> Iterator[Finding]:
    """A program's GPU tensors are of no use to a communicator that fell back to the CPU."""
    host = report.host
    if report.gpu is not None or host.variables.get("SHUTTLE_BACKEND", "").strip() == "cpu":
        return
    if isinstance(host.gpus, Missing):
        lead = "PyTorch finds a GPU, but" if host.torch_finds_gpu else "only the CPU can be used:"
        yield Finding(f"{lead} {host.gpus.reason}", fatal=host.torch_finds_gpu)
    elif host.gpus and not host.torch_finds_gpu:
        yield Finding(
            "Shuttle finds a GPU, but PyTorch does not; install a PyTorch that is built with a CUDA"
            " which the driver supports, or set SHUTTLE_BACKEND=cpu",
            fatal=True,
        )


def _gpu(report: RankReport) -> Iterator[Finding]:
    if report.gpu_sharers:
        yield Finding(
            "ranks share a GPU, and take turns unless they run under MPS; give each its own, or"
            " start nvidia-cuda-mps-control"
        )
    if report.gpu is not None and any(gpu.unreachable for gpu in report.host.found_gpus):
        yield Finding(
            "some GPUs have no peer access, so a node with both passes its rows through host"
            " memory, which is slower; find sets that have with nvidia-smi topo -p2p r, and choose"
            " one in CUDA_VISIBLE_DEVICES"
        )


def _nics(report: RankReport) -> Iterator[Finding]:
    host = report.host
    if down := [nic.name for nic in host.nics if not nic.active]:
        yield Finding(
            f"no port is active on {', '.join(down)}; if it is meant to be used, check the cable"
            " and the subnet manager with ibstat"
        )
    if host.closed_devices:
        yield Finding(
            f"RDMA needs {', '.join(host.closed_devices)}, which this process cannot open; load"
            " ib_uverbs and rdma_ucm, allow the user to read and write there, and give a container"
            " --device /dev/infiniband"
        )


def _libraries(report: RankReport) -> Iterator[Finding]:
    host = report.host
    nvshmem, libfabric = host.ports["NVSHMEM"], host.ports["libfabric"]
    if report.gpu is not None and any(nic.uses_verbs for nic in host.active_nics):
        if not isinstance(nvshmem, Missing):
            return  # It is the default here, and needs no libfabric.
        yield Finding(f"kernels cannot drive the NIC themselves: {nvshmem.reason}")
    if isinstance(libfabric, Missing):
        yield Finding(f"several nodes need libfabric: {libfabric.reason}")
    elif host.active_nics and not any(offer.rdma for offer in libfabric.offers or ()):
        yield Finding(
            "libfabric offers none of the RDMA NICs; check FI_PROVIDER, install rdma-core and a"
            " libfabric with the verbs or efa provider, and for verbs give the NIC an IP address"
        )


def _gpudirect(report: RankReport) -> Iterator[Finding]:
    host = report.host
    if report.gpu is None or not host.found_gpus or not host.active_nics:
        return
    gpu, or_stage = host.found_gpus[report.gpu], ", or set SHUTTLE_HOST_STAGING=1"
    nvshmem, libfabric = host.ports["NVSHMEM"], host.ports["libfabric"]
    takes_dma_buf = not isinstance(nvshmem, Missing) or (
        not isinstance(libfabric, Missing) and libfabric.release >= _FIRST_WITH_DMA_BUF
    )
    needs_peermem = any(nic.uses_verbs for nic in host.active_nics) and not (
        gpu.dma_buf and takes_dma_buf
    )
    if not gpu.rdma:
        yield Finding(f"the GPU has no GPUDirect RDMA; across nodes, use one that has{or_stage}")
    elif needs_peermem and not host.peermem:
        yield Finding(
            "a NIC has no way to register GPU memory; run modprobe nvidia-peermem, or use NVIDIA's"
            f" open kernel modules with NVSHMEM or libfabric 1.20 or later{or_stage}"
        )


def _port(report: RankReport) -> Iterator[Finding]:
    paths = report.paths
    if isinstance(paths, Refusal):
        return
    # That NVSHMEM is missing altogether has been said.
    if paths.fallback_reason and not isinstance(report.host.ports["NVSHMEM"], Missing):
        yield Finding(f"start-up chose {paths.port.partition(' ')[0]}, {paths.fallback_reason}")
    if "without IBGDA" in paths.port:
        yield Finding(
            "IBGDA did not start, so a host thread issues each write; run with NVSHMEM_DEBUG=INFO"
            " to see why"
        )
    if "staged through host memory" in paths.port:
        yield Finding(
            "rows between nodes pass through host memory, which is slow; use an RDMA NIC with"
            " GPUDirect, and leave SHUTTLE_HOST_STAGING unset"
        )
    universe = report.host.variables.get("FI_UNIVERSE_SIZE", "")
    expected = int(universe) if universe.isdecimal() else _DEFAULT_UNIVERSE
    if paths.port.startswith("libfabric") and paths.network_peers > expected:
        yield Finding(
            f"libfabric expects {expected} peers, and there are {paths.network_peers}; set"
            f" FI_UNIVERSE_SIZE={len(paths.letters)}"
        )


def _limits(report: RankReport) -> Iterator[Finding]:
    host = report.host
    locked = host.locked_bytes
    if host.active_nics and locked is not None and locked < _MIN_LOCKED_BYTES:
        yield Finding(
            f"RDMA pins its queues and host buffers, and only {locked >> 10:,} KiB may be locked;"
            " run ulimit -l unlimited, or give a container --ulimit memlock=-1"
        )
    # Over tcp, two ranks that connect to each other at once have two sockets.
    peers = 0 if isinstance(report.paths, Refusal) else report.paths.network_peers
    wanted = _FILES_BESIDES_PEERS + 2 * peers
    if host.open_files is not None and host.open_files < wanted:
        yield Finding(
            f"only {host.open_files} files may be open, which may be too few; raise ulimit -n to"
            f" {wanted} or more"
        )
