"""Rows that a dispatch has quantised, and the way back for their gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shuttle_ep._error import Error
from shuttle_ep._formats import group_of, scale_words
from shuttle_ep._numbers import round_up

_SCALES_IN_16_BYTES = 4


class Fp8Rows(NamedTuple):
    """What the experts of an `ExpertParallel` with a `format` get in place of a tensor.

    Autograd would round the gradient of `x` to E4M3, so one that reaches `x` is an error. An FP8
    GEMM's `autograd.Function` takes `placeholder` as one more input, and returns the rows' gradient
    for that and None for `x`.
    """

    x: Tensor  # float8_e4m3fn [rows, hidden]
    scales: Tensor  # float32 [rows, groups], or int32 [rows, groups / 4] with exponents as bytes.
    placeholder: Tensor | None  # bfloat16 [rows, hidden], all one NaN; None without autograd.

    @property
    def group(self) -> int:
        """The channels that share a scale."""
        return group_of(self._format())

    def dequantize(self) -> Tensor:
        """bfloat16 [rows, hidden], whose gradient goes to `placeholder`."""
        _expect_dequantizable(self.x, self.scales, self._format())
        if self.placeholder is None:
            return _dequantize(self.x, self.scales, self.group)
        inputs = self.x.detach(), self.scales, self.group, self.placeholder
        rows: Tensor = _Dequantize.apply(*inputs)  # type: ignore[no-untyped-call]
        return rows

    def split(self, sizes: list[int]) -> "list[Fp8Rows]":
        """As `Tensor.split`, along the rows."""
        x, scales = self.x.split(sizes), self.scales.split(sizes)
        held = [None] * len(sizes) if self.placeholder is None else self.placeholder.split(sizes)
        return [type(self)(*part) for part in zip(x, scales, held, strict=True)]

    def _format(self) -> str:
        """One whose scales have the form of these."""
        return "fp8_ue8m0" if self.scales.dtype == torch.int32 else "fp8"


class MxFp8Rows(Fp8Rows):
    """`Fp8Rows` with a scale for each 32 channels.

    The type says so, since callers unpack the three members, and shapes cannot at hidden size 128.
    """

    __slots__ = ()

    def _format(self) -> str:
        return "mxfp8"


def fp8_rows(format: str | None, x: Tensor, scales: Tensor, placeholder: Tensor | None) -> Fp8Rows:
    return (MxFp8Rows if format == "mxfp8" else Fp8Rows)(x, scales, placeholder)


def empty_scales(format: str, x: Tensor, rows: int, column_major: bool) -> Tensor:
    """As a dispatch of the tokens `x` lays them out."""
    columns, dtype = scale_words(format, x.shape[1])
    strides = (1, round_up(rows, _SCALES_IN_16_BYTES)) if column_major else (columns, 1)
    return x.new_empty_strided((rows, columns), strides, dtype=dtype)


def not_dequantizable() -> Error:
    return Error(
        "shuttle: dequantize: the rows are not E4M3 with scales of a kind that fp8 gives;"
        " dispatch with fp8 or an E4M3 format, or apply your own scales yourself",
        "invalid_argument",
    )


def expect_one_reading(x: Tensor, scales: Tensor) -> None:
    """A caller's own word of exponents could be one of UE8M0 or four of MXFP8."""
    one_word = scales.dtype == torch.int32 and scales.shape[1] == 1
    if one_word and x.dtype == torch.float8_e4m3fn and x.shape[1] == group_of("fp8_ue8m0"):
        raise Error(
            f"shuttle: dequantize: at hidden size {x.shape[1]} your own int32 scales could be UE8M0"
            " or MXFP8; call dequantize() of Fp8Rows(x, scales, None) for the one, or of"
            " MxFp8Rows(x, scales, None) for the other",
            "invalid_argument",
        )


def _expect_dequantizable(x: Tensor, scales: Tensor, format: str) -> None:
    """A caller's own scales may have any type and width, which could broadcast to wrong values."""
    words, dtype = scale_words(format, x.shape[1])
    fits = x.shape[1] % group_of(format) == 0 and scales.shape[1] == words
    if not (fits and scales.dtype == dtype and x.dtype == torch.float8_e4m3fn):
        raise not_dequantizable()


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, x: Tensor, scales: Tensor, group: int, _placeholder: Tensor) -> Tensor:
        return _dequantize(x, scales, group)

    @staticmethod
    def backward(_ctx: Any, gradient: Tensor) -> tuple[None, None, None, Tensor]:
        return None, None, None, gradient


def _dequantize(x: Tensor, scales: Tensor, group: int) -> Tensor:
    groups = x.shape[1] // group
    if scales.dtype == torch.int32:  # Each byte is a float's exponent, from the lowest byte up.
        shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=x.device)
        exponents = ((scales[:, :, None] >> shifts) & 0xFF).flatten(1)[:, :groups]
        scales = (exponents << 23).view(torch.float32)
    products: Tensor = x.float().unflatten(1, (groups, group)) * scales[:, :, None]
    return products.flatten(1).bfloat16()
