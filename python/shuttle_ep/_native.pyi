from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

_Launch: TypeAlias = tuple[int, int, bool, int]
_Handle: TypeAlias = tuple[Tensor, Tensor | None, int, int, int, int, int]
_LowLatencyHandle: TypeAlias = tuple[Tensor, tuple[int, int, int, int]]
_Network: TypeAlias = tuple[
    int | None, int | None, int | None, bool | None, str | None, int | None, bool | None
]

MAX_TOKENS: int
MAX_LOW_LATENCY_TOKENS: int
MAX_LOW_LATENCY_HIDDEN: int
MAX_EXPERTS: int
MAX_TOPK: int
MAX_RANKS: int
MAX_ALIGNMENT: int
ROWS_WORD: int  # Of a handle's memory, as int32: how many rows are not spare.

def is_ready(tensor: Tensor, device: int, shape: tuple[int, ...], /) -> bool: ...
def add_parts(
    rows: Tensor, bias0: Tensor | None, bias1: Tensor | None, sums: Tensor, stream: int | None, /
) -> None: ...
def describe_tensors_by(
    describe: Callable[[Tensor], tuple[int, int, int, tuple[int, ...], tuple[int, ...]]], /
) -> None: ...
def find_ranks_per_node(rank: int, ranks: int, all_gather: Callable[[bytes], bytes], /) -> int: ...
def cuda_is_default() -> bool: ...
def default_timeout() -> float: ...
def default_heap_bytes() -> int: ...
def create_stream(priority: int, /) -> int: ...
def raise_again_if_ignored(otherwise: Callable[[Any], object], ignored: Any, /) -> None: ...
def pool_holds_closed_heaps() -> bool: ...
def staging_bytes(
    ranks: int,
    max_tokens: int,
    hidden: int,
    topk: int,
    wide: bool,
    network: _Network,
    masks: bool,
    experts: int,
    /,
) -> int: ...

# For `shuttle-ep doctor`, whose classes name the members of these tuples.
def gpus() -> list[tuple[str, str, int, int, int, bool, bool, list[int]]]: ...
def nics(sysfs: str, /) -> list[tuple[str, str, bool]]: ...
def nearest_nic(sysfs: str, gpu_pci_address: str, place: int, /) -> str | None: ...
def libfabric(for_gpus: bool, /) -> tuple[tuple[int, int], list[tuple[str, str, bool, bool]]]: ...
def nvshmem() -> str: ...
def rehearse(
    rank: int, ranks: int, all_gather: Callable[[bytes], bytes], cuda: bool, /
) -> tuple[int, bool, str, str, list[tuple[int, int] | None]]: ...

class Communicator:
    def __init__(
        self,
        rank: int,
        ranks: int,
        all_gather: Callable[[bytes], bytes],
        cuda: bool,
        stream: int,
        heap_bytes: int | None,
        staging_bytes: int,
        timeout: float | None,
        allow_mnnvl: bool,
        network: _Network,
        masks: bool,
        exit_on_graph_fault: bool | None,
        async_errors: bool | None,
        /,
    ) -> None: ...
    def close(self) -> None: ...
    def ranks_per_node(self) -> int: ...
    def heap_bytes(self) -> int: ...
    def segment_bytes(self) -> int: ...
    def in_heap(self, address: int, size: int, /) -> bool: ...
    def offer_heap(self, offered: bool, /) -> None: ...
    def allocate_on_host(self, size: int, /) -> Any: ...
    def handle_bytes(self, tokens: int, experts: int, topk: int, alignment: int, /) -> int: ...
    def inherited(self) -> bool: ...
    def check(self) -> None: ...
    def failure_known(self) -> bool: ...
    def layout(
        self,
        ids: Tensor,
        experts: int,
        per_rank: Tensor,
        per_expert: Tensor,
        in_rank: Tensor,
        per_node: Tensor | None,
        launch: _Launch,
        /,
    ) -> None: ...
    def plan(
        self,
        memory: Tensor,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor | None,
        weights: Tensor | None,
        experts: int,
        alignment: int,
        max_rows: int | None,
        in_rank: Tensor | None,
        per_expert: Tensor | None,
        backward: bool,
        launch: _Launch,
        /,
    ) -> int: ...
    def await_counts(self, memory: Tensor, local_experts: int, /) -> tuple[int, list[int]]: ...
    def dispatch(
        self,
        handle: _Handle,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor | None,
        weights: Tensor | None,
        x_out: Tensor,
        scales_out: Tensor | None,
        ids_out: Tensor | None,
        weights_out: Tensor | None,
        sources_out: Tensor | None,
        counts_out: Tensor | None,
        source_ends_out: Tensor | None,
        backward: bool,
        launch: _Launch,
        /,
    ) -> None: ...
    def combine(
        self,
        handle: _Handle,
        x: Tensor,
        weights: Tensor | None,
        bias0: Tensor | None,
        bias1: Tensor | None,
        order_by: Tensor | None,
        x_out: Tensor,
        weights_out: Tensor | None,
        backward: bool,
        launch: _Launch,
        /,
    ) -> None: ...
    def low_latency_handle_bytes(
        self, tokens: int, max_tokens: int, experts: int, topk: int, /
    ) -> int: ...
    def low_latency_dispatch(
        self,
        handle: _LowLatencyHandle,
        x: Tensor,
        ids: Tensor,
        quantization: int,
        x_out: Tensor,
        scales_out: Tensor | None,
        counts: Tensor,
        sources: Tensor,
        runs: Tensor,
        total_counts: Tensor | None,
        waits: Tensor | None,
        launch: _Launch,
        send_only: bool,
        /,
    ) -> int: ...
    def low_latency_combine(
        self,
        handle: _LowLatencyHandle,
        x: Tensor,
        logfmt: bool,
        weights: Tensor,
        ids: Tensor | None,
        x_out: Tensor,
        waits: Tensor | None,
        incomplete: Tensor | None,
        launch: _Launch,
        send_only: bool,
        /,
    ) -> int: ...
    def receive(self, ticket: int, wanted: bool, launch: _Launch, /) -> None: ...
    def refuse(self, reason: str, call: int, launch: _Launch, /) -> None: ...
    def set_mask(self, rank: int, masked: bool, launch: _Launch, /) -> None: ...
    def clear_masks(self, launch: _Launch, /) -> None: ...
    def rejoin(self, launch: _Launch, /) -> None: ...
    def read_masks(self, out: Tensor, launch: _Launch, /) -> None: ...
    def dump(self) -> bytes: ...
    def abort(self, known: bool, /) -> None: ...
    def wait_for_calls(self) -> None: ...
    def synchronize(self) -> None: ...
    def bytes_between_ranks(self) -> int: ...
    def bytes_between_nodes(self) -> int: ...
