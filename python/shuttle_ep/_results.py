"""What the calls return. The classes may gain fields, so read them by name.

The native module fills in each field itself, without `__init__`; see binding/results.cpp.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shuttle_ep._error import Error
from shuttle_ep._fp8 import expect_one_reading, fp8_rows, not_dequantizable


@dataclass(slots=True, eq=False, repr=False)
class Routes:
    """The part of a `Handle` that later calls read."""

    _memory: Tensor
    tokens: int
    rows: int
    _experts: int = 0
    _topk: int = 0
    _alignment: int = 0  # 0 stands for rank-major order.
    _token_rows: Tensor | None = None
    _has_spare_rows: bool = False
    _padding: int = 0  # At least the rows of padding that follow the last token's.


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Handle(Routes):
    """A dispatch's routing, for `combine` and for dispatching again. Only `dispatch` makes one.

    It can be used any number of times and in any order, also with a later communicator of the same
    ranks and nodes.

    Attributes:
        tokens: The tokens that this rank sent.
        rows: The rows of dispatch's output and of combine's input.
        source_tokens: int32 [rows], each row's index on the rank that sent it; -1 in unused rows.
        counts: int32 [local experts]: each one's rows (expert-major) or ids (rank-major), unpadded.
        host_counts: `counts` as a list, or None if `max_rows` spared the host the wait.
        overflowed: With `overflow="drop"`, a bool on the device: whether any rank dropped a row.
    """

    source_tokens: Tensor
    counts: Tensor
    host_counts: list[int] | None
    overflowed: Tensor | None = None
    _overflowed_here: Tensor | None = None  # int32: whether this rank dropped a row.
    _padded_counts: Tensor | None = None  # int64: `counts`, rounded up to the alignment.
    _source_ends: Tensor | None = None  # [s][d]: the tokens that d receives from ranks 0 to s.


class _Result:
    __slots__ = ()
    done: torch.cuda.Event | None

    def wait(self) -> None:
        """Makes the current stream wait for a call made with `wait=False`. The host goes on."""
        if self.done is not None:
            self.done.wait()


@dataclass(slots=True, eq=False)
class Layout(_Result):
    """Where this rank's tokens go."""

    tokens_per_rank: Tensor  # int32 [ranks]
    tokens_per_expert: Tensor  # int32 [experts]
    token_in_rank: Tensor  # bool [tokens, ranks]
    done: torch.cuda.Event | None
    tokens_per_node: Tensor | None = None  # int32 [nodes]; None on one node.


@dataclass(eq=False)  # Without slots, so that fields that C++ leaves out have their defaults.
class Dispatched(_Result):
    """The rows that this rank's experts must process."""

    x: Tensor  # [rows, hidden]
    scales: Tensor | None  # [rows, scales per token]
    expert_ids: Tensor | None  # Rank-major: [rows, topk], the local expert or -1.
    weights: Tensor | None  # Rank-major: [rows, topk], 0 beside -1. Expert-major: [rows].
    handle: Handle
    done: torch.cuda.Event | None
    placeholder: Tensor | None = None  # With a format and autograd: takes x's gradient.
    format: str | None = None  # That to which the call quantised.

    def dequantize(self) -> Tensor:
        """The rows of an E4M3 format as bfloat16, whose gradient goes back to the tokens."""
        if self.format == "nvfp4":
            message = (
                "shuttle: dequantize: NVFP4 rows need the global scale of the rank that sent them;"
                " multiply each value by its scale and divide by that yourself"
            )
            raise Error(message, "invalid_argument")
        if self.scales is None:
            raise not_dequantizable()
        if self.format is None:
            expect_one_reading(self.x, self.scales)
        return fp8_rows(self.format, self.x, self.scales, self.placeholder).dequantize()


@dataclass(slots=True, eq=False)
class Combined(_Result):
    """This rank's tokens, summed over their experts' ranks."""

    x: Tensor  # [tokens, hidden]
    weights: Tensor | None  # [tokens, topk]
    done: torch.cuda.Event | None


@dataclass(slots=True, eq=False, repr=False)
class LowLatencyHandle:
    """A low-latency dispatch's routing. It can be combined any number of times."""

    _memory: Tensor
    _tokens: int
    _max_tokens: int
    _experts: int
    _topk: int
    _local_experts: int


class Gate(NamedTuple):
    """Lets a low-latency combine start while another stream's kernel still writes its input.

    That kernel adds to a counter, with release order, after it has written rows. A row is read only
    once its counter equals `target`. The caller zeroes the counters; the combine never writes them.

    Attributes:
        counters: int32 or uint32, with one dimension.
        target: The value that a counter ends with.
        block_rows: By default local expert e has counter e, and all are awaited. With this, its
            rows from b * block_rows have counter e * ceil(ranks * max_tokens / block_rows) + b,
            which is awaited if there are any.
        sms: The most SMs that the send takes until all counters have come.
    """

    counters: Tensor
    target: int
    block_rows: int | None = None
    sms: int = 3


class _LowLatencyResult(_Result):
    __slots__ = ()
    _hook: Callable[[], None] | None

    def receive(self) -> None:
        """Completes a call made with `hook=True`, on the stream of that call. Call it once."""
        if self._hook is not None:
            self._hook()


@dataclass(slots=True, eq=False)
class LowLatencyDispatched(_LowLatencyResult):
    """Each local expert's rows, packed from 0 by source rank and token. The rest is undefined."""

    x: Tensor  # [local experts, ranks * max_tokens, hidden]
    scales: Tensor | None  # [local experts, rows, words of scales], in the call's `scale_layout`.
    counts: Tensor  # int32 [local experts]
    source_tokens: Tensor  # int32 [local experts, ranks * max_tokens]: a row's index on its source.
    runs: Tensor  # int64 [local experts, ranks]: a source's first row << 32 | its rows.
    handle: LowLatencyHandle
    done: torch.cuda.Event | None
    _hook: Callable[[], None] | None
    token_scales: Tensor | None = None  # float32 [local experts, ranks * max_tokens], if sent.


@dataclass(slots=True, eq=False)
class LowLatencyCombined(_LowLatencyResult):
    """This rank's tokens, each the weighted sum of its experts' rows."""

    x: Tensor  # [tokens, hidden]
    done: torch.cuda.Event | None
    _hook: Callable[[], None] | None
    incomplete: Tensor | None = None  # With masks, bool [tokens]: a masked rank's row is missing.
