"""What one rank finds on its host. Nothing here judges it."""

import os
import resource
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from shuttle_ep import _native

_PREFIXES = ("SHUTTLE_", "FI_", "NVSHMEM_", "NCCL_IB_", "NCCL_SOCKET_", "CUDA_VISIBLE_DEVICES")
_SET_BY_THE_COMMAND = "SHUTTLE_TIMEOUT"
_PEERMEM = (
    "sys/module/nvidia_peermem",
    "sys/kernel/mm/memory_peers/nv_mem",
    "sys/kernel/mm/memory_peers/nv_mem_nc",
)
_CAP_IPC_LOCK = 14


class Missing(NamedTuple):
    reason: str  # "problem; remedy", in the library's words.


class Gpu(NamedTuple):
    name: str
    pci_address: str
    architecture: int
    sms: int
    memory_bytes: int
    rdma: bool
    dma_buf: bool
    unreachable: list[int]  # The other GPUs to which it has no peer access.


class Nic(NamedTuple):
    name: str
    kind: str
    active: bool

    @property
    def uses_verbs(self) -> bool:
        return self.kind in ("InfiniBand", "RoCE")


class Offer(NamedTuple):
    provider: str
    nic: str
    rdma: bool
    gpu_memory: bool


@dataclass(frozen=True)
class Library:
    """The one that a port loads."""

    version: str
    offers: list[Offer] | None = None  # None if the library has no such list.

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")))


@dataclass(frozen=True)
class Host:
    """As one process sees it: GPUs, variables and limits can differ between a host's ranks."""

    name: str
    variables: dict[str, str]
    gpus: list[Gpu] | Missing
    torch_finds_gpu: bool
    nics: list[Nic]
    nearest_nics: list[str]  # For each GPU, if any NIC is active.
    closed_devices: list[str]  # Those of active NICs that this process cannot open.
    peermem: bool
    ports: dict[str, Library | Missing]  # By their names in messages.
    locked_bytes: int | None  # None stands for no limit, here and in the next.
    open_files: int | None

    @property
    def found_gpus(self) -> list[Gpu]:
        return [] if isinstance(self.gpus, Missing) else self.gpus

    @property
    def active_nics(self) -> list[Nic]:
        return [nic for nic in self.nics if nic.active]


def survey(root: Path = Path("/")) -> Host:
    """`root` holds sys, dev and proc."""
    variables = {  # First, since libfabric's providers set some as they load.
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_PREFIXES) and name != _SET_BY_THE_COMMAND
    }
    sysfs = str(root / "sys")
    listed, ports = _native.probe_host()
    gpus = Missing(listed) if isinstance(listed, str) else [Gpu(*gpu) for gpu in listed]
    found = [] if isinstance(gpus, Missing) else gpus
    nics = [Nic(*nic) for nic in _native.nics(sysfs)]
    nearest = (_native.nearest_nic(sysfs, gpu.pci_address, i) for i, gpu in enumerate(found))
    return Host(
        name=socket.gethostname(),
        variables=variables,
        gpus=gpus,
        torch_finds_gpu=torch.cuda.is_available(),
        nics=nics,
        nearest_nics=[name for name in nearest if name is not None],
        closed_devices=_closed_devices(root, [nic for nic in nics if nic.active]),
        peermem=any(os.path.exists(root / folder / "version") for folder in _PEERMEM),
        ports={title: _library(report) for title, report in ports.items()},
        locked_bytes=None if _may_lock_any(root) else _limit(resource.RLIMIT_MEMLOCK),
        open_files=_limit(resource.RLIMIT_NOFILE),
    )


def _library(
    report: tuple[str, list[tuple[str, str, bool, bool]] | None] | str,
) -> Library | Missing:
    if isinstance(report, str):
        return Missing(report)
    version, offers = report
    return Library(version, None if offers is None else [Offer(*offer) for offer in offers])


def _closed_devices(root: Path, nics: list[Nic]) -> list[str]:
    """A container sees all of its host's NICs in sysfs, whichever devices it was given."""
    # The numbers of uverbs3 and mlx5_3 need not go together.
    owners = (root / "sys/class/infiniband_verbs").glob("uverbs*/ibdev")
    names = {nic.name for nic in nics}
    devices = sorted(file.parent.name for file in owners if _read(file).strip() in names)
    if any(nic.uses_verbs for nic in nics):
        devices.append("rdma_cm")  # libfabric's verbs provider connects through it.
    paths = (f"dev/infiniband/{device}" for device in devices)
    return [f"/{path}" for path in paths if not os.access(root / path, os.R_OK | os.W_OK)]


def _may_lock_any(root: Path) -> bool:
    """The kernel does not apply the limit to a process with CAP_IPC_LOCK."""
    for line in _read(root / "proc/self/status").splitlines():
        if line.startswith("CapEff:"):
            return bool(int(line.split()[1], 16) >> _CAP_IPC_LOCK & 1)
    return False


def _limit(which: int) -> int | None:
    soft, _ = resource.getrlimit(which)
    return None if soft == resource.RLIM_INFINITY else soft


def _read(file: Path) -> str:
    """What a container hides reads as empty."""
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
