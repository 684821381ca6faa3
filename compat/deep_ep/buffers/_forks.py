"""What DeepEP's forks add to the low-latency calls, in Shuttle's terms: NVFP4 and `overlap`.

The native calls check these arguments too, but know them by other names.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shuttle_ep import Gate, LowLatencyDispatched, LowLatencyHandle
from shuttle_ep._interop import (
    ANY,
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_DISPATCH,
    Activity,
    BadArgumentError,
    Engine,
    checked_number,
    group_of,
)

_KEYWORDS = {
    LOW_LATENCY_DISPATCH: {"use_nvfp4", "x_global_scale", "use_ue8m0_for_sf", "topk_weights"},
    LOW_LATENCY_COMBINE: {
        "overlap",
        "src_signals",
        "src_signal_expect_value",
        "packed_recv_count",
        "comp_signal",
        "block_m",
        "threshold",
        "num_sms",
    },
}

_GROUP_BYTES = group_of("nvfp4") // 2  # Of the values that share a scale.
_SCALES_PER_WORD = 4
_SCALE_TYPES = (torch.uint8, torch.float8_e4m3fn)
_COUNTER_TYPES = (torch.int32, torch.uint32)
_MAX_INT, _MAX_TARGET = 2**31 - 2, 2**32 - 1
_SMS_BY_EXPERT = 32  # What SGLang's GEMM leaves free. That form has no keyword for it.
_BLOCK_ROWS, _SMS_BY_BLOCK = 64, 3


def check_keywords(engine: Engine, activity: Activity, given: dict[str, Any]) -> None:
    for name in given:
        if name not in _KEYWORDS[activity]:
            error = TypeError(f"{activity.name} got an unexpected keyword argument {name!r}")
            raise engine.refusal(activity, error)
    if given.get("topk_weights") is not None:
        raise engine.refusal(activity, "only forks of DeepEP take topk_weights; leave it out")


def global_scale(engine: Engine, use_fp8: bool, given: dict[str, Any]) -> Tensor:
    """That of a dispatch with `use_nvfp4`."""
    try:
        if use_fp8:
            raise BadArgumentError("use_nvfp4 excludes use_fp8; pass use_fp8=False")
        if given.get("use_ue8m0_for_sf"):
            raise BadArgumentError("NVFP4's scales are always E4M3; leave use_ue8m0_for_sf out")
        scale = _tensor(engine, "x_global_scale", given.get("x_global_scale"), (torch.float32,))
        if scale.numel() == 0:
            raise BadArgumentError("x_global_scale is empty; pass at least one element")
    except BadArgumentError as error:
        raise engine.refusal(LOW_LATENCY_DISPATCH, error) from None
    return scale


def fp4_scales(engine: Engine, x: Tensor, scales: Tensor, token_scales: Tensor | None) -> Tensor:
    """Checks `low_latency_dispatch_fp4`'s tensors, and gives `scales` in whole words."""
    try:
        tokens, row_bytes = _tensor(engine, "x", x, (torch.uint8,), (ANY, ANY)).shape
        if row_bytes % 16 != 0:
            raise BadArgumentError(f"x has {row_bytes} bytes in a row; pass a multiple of 16")
        groups = row_bytes // _GROUP_BYTES
        _tensor(engine, "x_scales", scales, _SCALE_TYPES, (tokens, groups))
        if token_scales is not None:
            _tensor(engine, "per_token_scale", token_scales, (torch.float32,), (tokens,))
    except BadArgumentError as error:
        raise engine.refusal(LOW_LATENCY_DISPATCH, error) from None
    missing = -groups % _SCALES_PER_WORD
    return pad(scales.view(torch.uint8), (0, missing)) if missing else scales


def row_major_scales(got: LowLatencyDispatched, dtype: torch.dtype) -> Tensor:
    """[experts, rows, groups]"""
    assert got.scales is not None
    return got.scales.view(dtype)[:, :, : got.x.shape[2] // _GROUP_BYTES]


def tiled_scales(got: LowLatencyDispatched, dtype: torch.dtype) -> Tensor:
    """Expert e, row r and group j are at [r % 32, r % 128 // 32, r // 128, j % 4, j // 4, e]."""
    assert got.scales is not None
    experts, rows, words = got.scales.shape
    tiles = got.scales.view(dtype).view(experts, rows // 128, words, 32, 4, _SCALES_PER_WORD)
    return tiles.permute(3, 4, 1, 5, 2, 0)


def gate(
    engine: Engine, routes: LowLatencyHandle, hook: bool, given: dict[str, Any]
) -> Gate | None:
    """That of a combine with `overlap`. The keywords of two forks say which form it has."""
    try:
        if given.get("comp_signal") is not None or given.get("packed_recv_count") is not None:
            return _gate_by_block(engine, routes, hook, given)
        threshold = given.get("threshold")
        if threshold is not None and checked_number("threshold", threshold, 0, _MAX_INT):
            raise BadArgumentError("there is a threshold but no comp_signal; pass both")
        return None if given.get("src_signals") is None else _gate_by_expert(engine, routes, given)
    except BadArgumentError as error:
        raise engine.refusal(LOW_LATENCY_COMBINE, error) from None


def _gate_by_expert(engine: Engine, routes: LowLatencyHandle, given: dict[str, Any]) -> Gate:
    counters = _counters(engine, "src_signals", given["src_signals"], routes._local_experts)
    name = "src_signal_expect_value"
    target = checked_number(name, given.get(name, 0), 1, _MAX_TARGET)  # Zeroed counters equal 0.
    return Gate(counters, target, None, _SMS_BY_EXPERT)


def _gate_by_block(
    engine: Engine, routes: LowLatencyHandle, hook: bool, given: dict[str, Any]
) -> Gate:
    if given.get("src_signals") is not None:
        raise BadArgumentError(
            "src_signals excludes comp_signal and packed_recv_count; pass one form of overlap"
        )
    if not hook:
        raise BadArgumentError("overlap with comp_signal needs a hook; pass return_recv_hook=True")
    target = checked_number("threshold", given.get("threshold", 0), 1, _MAX_INT)
    block_rows = checked_number("block_m", given.get("block_m", _BLOCK_ROWS), 1, _MAX_INT)
    sms = checked_number("num_sms", given.get("num_sms", _SMS_BY_BLOCK), 1, _MAX_INT)
    experts = routes._local_experts
    if (counts := given.get("packed_recv_count")) is not None:  # The handle has the same counts.
        _tensor(engine, "packed_recv_count", counts, (torch.int32,), (experts,))
    blocks = -(-engine.ranks * routes._max_tokens // block_rows)
    counters = _counters(engine, "comp_signal", given.get("comp_signal"), experts * blocks)
    return Gate(counters, target, block_rows, sms)


def _counters(engine: Engine, name: str, value: Any, needed: int) -> Tensor:
    counters = _tensor(engine, name, value, _COUNTER_TYPES)
    if counters.dim() != 1:
        raise BadArgumentError(f"{name} has shape {list(counters.shape)}; pass {name}.view(-1)")
    if counters.shape[0] < needed:
        raise BadArgumentError(f"{name} has {counters.shape[0]} counters; pass at least {needed}")
    if not counters.is_contiguous():
        raise BadArgumentError(f"{name} has stride {counters.stride(0)}; make it contiguous")
    return counters


def _tensor(
    engine: Engine,
    name: str,
    value: Any,
    dtypes: tuple[torch.dtype, ...],
    shape: tuple[int, ...] | None = None,
) -> Tensor:
    if not isinstance(value, Tensor):
        raise BadArgumentError(f"{name} is a {type(value).__name__}; pass a tensor")
    if value.device != engine.device:
        raise BadArgumentError(f"{name} is on {value.device}; move it to {engine.device}")
    if value.dtype not in dtypes:
        choices = " or ".join(map(str, dtypes))
        raise BadArgumentError(f"{name} has dtype {value.dtype}; pass {choices}")
    if shape is not None and (
        value.dim() != len(shape) or (ANY not in shape and value.shape != shape)
    ):
        wanted = ", ".join("any" if size == ANY else str(size) for size in shape)
        raise BadArgumentError(f"{name} has shape {list(value.shape)}; it must be [{wanted}]")
    return value
