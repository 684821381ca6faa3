"""The experts' down projection as one persistent Triton kernel, which can signal as it writes."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

BLOCK_ROWS = 64
STEP_BYTES = 128  # Of a row of either operand, in one step along the inner dimension.
_SHARED_BYTES = 200 << 10  # A program takes most of an SM's shared memory, and so has its own SM.


@triton.jit
def _multiply_tile(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
    hidden: tl.constexpr,
    inner: tl.constexpr,
    step: tl.constexpr,
) -> None:
    used, along = rows[:, None] < count, tl.arange(0, step)
    left = x + rows[:, None] * inner + along[None, :]
    right = weights + columns[None, :] * inner + along[:, None]
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for _ in range(inner // step):
        total = tl.dot(tl.load(left, mask=used, other=0.0), tl.load(right), total)
        left += step
        right += step
    tl.store(out + rows[:, None] * hidden + columns[None, :], total.to(tl.bfloat16), mask=used)


@triton.jit
def _kernel(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    counters: tl.tensor,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    capacity: tl.constexpr,
    hidden: tl.constexpr,
    inner: tl.constexpr,
    block_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    step: tl.constexpr,
    signals: tl.constexpr,
) -> None:
    """The programs take the tiles in turn: by expert, then block of rows, then columns."""
    tiles_per_block: tl.constexpr = hidden // tile_columns
    blocks_per_expert: tl.constexpr = (capacity + block_rows - 1) // block_rows
    indices = tl.arange(0, padded_experts)
    all_counts = tl.load(counts + indices, mask=indices < experts, other=0)
    tile = tl.program_id(0)  # This program's next, counted from the current expert's first.
    for expert in range(experts):
        count = tl.sum(tl.where(indices == expert, all_counts, 0))
        tiles = tl.cdiv(count, block_rows) * tiles_per_block
        writes = tile < tiles
        wide = tl.cast(expert, tl.int64)
        while tile < tiles:
            block = tile // tiles_per_block
            _multiply_tile(
                x + wide * capacity * inner,
                weights + wide * hidden * inner,
                out + wide * capacity * hidden,
                block * block_rows + tl.arange(0, block_rows),
                tile % tiles_per_block * tile_columns + tl.arange(0, tile_columns),
                count,
                hidden,
                inner,
                step,
            )
            if signals == "block":
                tl.debug_barrier()  # One thread's release must cover every thread's stores.
                tl.atomic_add(counters + expert * blocks_per_expert + block, 1, sem="release")
            tile += tl.num_programs(0)
        tile -= tiles
        if signals == "expert":
            if writes:
                tl.debug_barrier()
                tl.atomic_add(counters + expert, 1, sem="release")
            else:  # It has nothing to publish, and an addition keeps the others' releases in force.
                tl.atomic_add(counters + expert, 1, sem="relaxed")


@dataclass(frozen=True)
class GroupedGemm:
    """`out[e, :counts[e]] = x[e, :counts[e]] @ weights[e].T`, in BF16."""

    x: Tensor  # [experts, capacity, inner]
    weights: Tensor  # [experts, hidden, inner]
    out: Tensor  # [experts, capacity, hidden]
    counts: Tensor
    tile_columns: int

    def counters(self, signals: str) -> Tensor:
        experts, capacity, _ = self.x.shape
        blocks = triton.cdiv(capacity, BLOCK_ROWS) if signals == "block" else 1
        return self.counts.new_zeros(experts * blocks)

    def target(self, signals: str, sms: int) -> int:
        """What a counter holds once its rows are written."""
        return self.out.shape[2] // self.tile_columns if signals == "block" else sms

    def launch(self, sms: int, signals: str | None = None, counters: Tensor | None = None) -> None:
        """`signals` says what a counter stands for: a "block" of rows, or an "expert"."""
        _kernel[(sms,)](
            self.x, self.weights, self.out, self.counts, counters, **self.constants(signals)
        )

    def constants(self, signals: str | None) -> dict[str, Any]:
        experts, capacity, inner = self.x.shape
        return {
            "experts": experts,
            "padded_experts": triton.next_power_of_2(experts),
            "capacity": capacity,
            "hidden": self.out.shape[2],
            "inner": inner,
            "block_rows": BLOCK_ROWS,
            "tile_columns": self.tile_columns,
            "step": STEP_BYTES // self.x.itemsize,
            "signals": signals or "",
            "num_warps": self.tile_columns // 32,
            "num_stages": _SHARED_BYTES // ((BLOCK_ROWS + self.tile_columns) * STEP_BYTES),
        }
