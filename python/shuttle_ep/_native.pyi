from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from shuttle_ep._results import (
    Combined,
    Dispatched,
    Gate,
    Layout,
    LowLatencyCombined,
    LowLatencyDispatched,
    LowLatencyHandle,
    Routes,
)

_Launch: TypeAlias = Launch | OpenCall | None
_Bias: TypeAlias = Tensor | Sequence[Tensor | None] | None

MAX_TOKENS: int
MAX_LOW_LATENCY_TOKENS: int
MAX_LOW_LATENCY_HIDDEN: int
MAX_EXPERTS: int
MAX_TOPK: int
MAX_RANKS: int
MAX_ROWS: int
MAX_ALIGNMENT: int
SMALL_BYTES: int  # A GPU's heap holds no tensor of this size or less.
FORMATS: dict[str, tuple[int, int, int]]  # A value's bits, a group's channels, a scale's bytes.
ROUTE_STEP: int  # A handle's memory has room for a multiple of this many tokens.

def find_ranks_per_node(rank: int, ranks: int, all_gather: Callable[[bytes], bytes], /) -> int: ...
def cuda_is_default() -> bool: ...
def default_timeout() -> float: ...
def create_stream(priority: int, /) -> int: ...
def raise_again_if_ignored(otherwise: Callable[[Any], object], ignored: Any, /) -> None: ...
def pool_holds_closed_heaps() -> bool: ...
def checked_number(name: str, value: Any, min: int, max: int) -> int: ...
def output_specs() -> dict[str, tuple[list[str], torch.dtype | None]]: ...
def worst_case_rows(
    ranks: int, max_tokens: int, experts: int, topk: int, expert_major: bool, alignment: int, /
) -> int: ...
def staging_bytes(
    ranks: int,
    max_tokens: int,
    hidden: int,
    topk: int,
    dtype: torch.dtype,
    masks: bool,
    experts: int | None,
    **network: Any,
) -> int: ...
def missing_network() -> str | None: ...

# For `shuttle-ep doctor`, whose classes name the members of these tuples.
def nics(sysfs: str, /) -> list[tuple[str, str, bool]]: ...
def nearest_nic(sysfs: str, gpu_pci_address: str, local_rank: int, /) -> str | None: ...
def probe_host() -> tuple[
    list[tuple[str, str, int, int, int, bool, bool, list[int]]] | str,
    dict[str, tuple[str, list[tuple[str, str, bool, bool]] | None] | str],
]: ...
def probe_startup(
    rank: int, ranks: int, all_gather: Callable[[bytes], bytes], cuda: bool, /
) -> tuple[int, bool, str, str, list[tuple[int, int] | None], bool]: ...
def balanced_rows(
    ranks: int,
    ranks_per_node: int,
    max_tokens: int,
    topk: int,
    experts: int,
    replicas: int,
    alignment: int,
    /,
) -> int: ...

DEFAULT_MIN_ROWS: int

class Activity:
    def __init__(self, name: str, like: Activity | None = None) -> None: ...
    @property
    def name(self) -> str: ...

LAYOUT: Activity
DISPATCH: Activity
COMBINE: Activity
FETCH_WEIGHTS: Activity
RETURN_GRADIENTS: Activity
LOW_LATENCY_DISPATCH: Activity
LOW_LATENCY_COMBINE: Activity

class Options:
    def __init__(self, **options: Any) -> None: ...
    heap_bytes: int
    @property
    def defer_heap(self) -> bool: ...
    @property
    def masks(self) -> bool: ...

class Launch:
    def __init__(
        self,
        *,
        after: torch.cuda.Event | None = None,
        wait: bool = True,
        allocate_on_comm_stream: bool = False,
        sms: int | None = None,
    ) -> None: ...

class Hook:
    def __call__(self) -> None: ...

class OpenCall:
    def __enter__(self) -> OpenCall: ...
    def __exit__(self, *error: object) -> None: ...
    def take(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> Tensor: ...
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...
    def keep(self, *tensors: Tensor | None) -> None: ...
    def done(self) -> torch.cuda.Event | None: ...

class Engine:
    def __init__(
        self,
        rank: int,
        ranks: int,
        all_gather: Callable[[bytes], bytes],
        options: Options,
        device: torch.device,
        stream: torch.cuda.Stream | None,
    ) -> None: ...
    guesses_rows: bool
    def release(self) -> None: ...
    def abort(self, known: bool = False) -> None: ...
    def failure_known(self) -> bool: ...
    def refusal(self, activity: Activity, problem: str | Exception, /) -> Exception: ...
    def dump(self) -> bytes: ...
    def wait_for_calls(self) -> None: ...
    def synchronize(self) -> None: ...
    def bytes_between_ranks(self) -> int: ...
    def bytes_between_nodes(self) -> int: ...
    def shared_stream(self) -> torch.cuda.Stream | None: ...
    def inherited(self) -> bool: ...
    def node_size(self) -> int: ...
    def link(self) -> str: ...
    def heap_bytes(self) -> int: ...
    def reserved_bytes(self) -> int: ...
    def route_words(self, tokens: int, experts: int, topk: int, expert_major: bool, /) -> int: ...
    def adopt_pool(self, pool: tuple[int, int], owner: tuple[int, ...], size: int, /) -> bool: ...
    def defer_pool(self, make_pool: Callable[[], None], /) -> None: ...
    def use_host_heap(self) -> None: ...
    def allocate_in_heap(self, elements: int, dtype: torch.dtype, /) -> Tensor | None: ...
    def in_heap(self, address: int, size: int, /) -> bool: ...
    def open(self, activity: Activity, launch: Launch | None = None) -> OpenCall: ...
    def layout(self, ids: Tensor, experts: int, launch: _Launch = None) -> Layout: ...
    def list_experts(
        self, routing_map: Tensor, probs: Tensor | None, launch: _Launch = None
    ) -> tuple[Tensor, Tensor | None]: ...
    def spread_weights(self, weights: Tensor, routes: Routes, launch: _Launch = None) -> Tensor: ...
    def dispatch(
        self,
        x: Any,
        scales: Tensor | None,
        ids: Tensor | None,
        weights: Tensor | None,
        experts: int | None,
        launch: _Launch = None,
        *,
        expert_major: bool = False,
        alignment: int = 1,
        max_rows: int | None = None,
        token_in_rank: Tensor | None = None,
        tokens_per_expert: Tensor | None = None,
        total_counts: Tensor | None = None,
        counts: bool = True,
        padded_counts: bool = False,
        source_ends: bool = False,
        backward: bool = False,
        clear_spare_rows: bool = False,
        format: str | None = None,
        global_scale: Tensor | None = None,
        column_major_scales: bool = False,
        overflow: str = "error",
        overflowed_here: bool = False,
    ) -> Dispatched: ...
    def dispatch_again(
        self,
        x: Any,
        scales: Tensor | None,
        routes: Routes,
        launch: _Launch = None,
        *,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        backward: bool = False,
        clear_spare_rows: bool = False,
        format: str | None = None,
        global_scale: Tensor | None = None,
        column_major_scales: bool = False,
    ) -> Dispatched: ...
    def balance_words(self, experts: int, replicas: int, /) -> int: ...
    def plan_balance(
        self,
        ids: Any,
        experts: int,
        replicas: int,
        alignment: int,
        min_rows: int,
        checksum: int,
        max_rows: int | None,
        launch: Launch,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]: ...
    def fetch_weights(
        self,
        own: Any,
        memory: Tensor,
        experts: int,
        replicas: int,
        out: Tensor | None,
        backward: bool,
        launch: Launch,
    ) -> Tensor: ...
    def return_gradients(
        self,
        slots: Any,
        own: Tensor | None,
        memory: Tensor,
        experts: int,
        replicas: int,
        launch: Launch,
    ) -> Tensor: ...
    def combine_backward(
        self,
        sums: Tensor,
        scales: Tensor | None,
        weights: Tensor | None,
        routes: Routes,
        launch: Launch,
        factors: Tensor,
        x: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]: ...
    def combine(
        self,
        x: Tensor,
        routes: Routes,
        weights: Tensor | None,
        bias: _Bias,
        launch: _Launch = None,
        *,
        order_by: Tensor | None = None,
        factors: Tensor | None = None,
        partial_sums: bool = True,
        node_sums: bool = True,
        backward: bool = False,
    ) -> Combined: ...
    def low_latency_dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        experts: int,
        max_tokens: int,
        format: str | None = None,
        hook: bool = False,
        launch: _Launch = None,
        total_counts: Tensor | None = None,
        waits: Tensor | None = None,
        global_scale: Tensor | None = None,
        scale_layout: str | None = None,
        scales: Tensor | None = None,
        token_scales: Tensor | None = None,
    ) -> LowLatencyDispatched: ...
    def low_latency_combine(
        self,
        x: Tensor,
        routes: LowLatencyHandle,
        weights: Tensor,
        ids: Tensor | None,
        out: Tensor | None,
        format: str | None,
        hook: bool,
        launch: _Launch = None,
        waits: Tensor | None = None,
        marks_incomplete: bool = False,
        gate: Gate | None = None,
    ) -> LowLatencyCombined: ...
    def set_mask(self, rank: int, masked: bool) -> None: ...
    def clear_masks(self) -> None: ...
    def rejoin(self) -> None: ...
    def read_masks(self, out: Tensor | None = None) -> Tensor: ...
