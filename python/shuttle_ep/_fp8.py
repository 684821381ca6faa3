"""Rows that a dispatch has quantised, and the way back for their gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

GROUP = 128  # The channels that share a scale.
EXPONENTS_PER_WORD = 4  # Of ue8m0 scales.


class Fp8Rows(NamedTuple):
    """What the experts of an `ExpertParallel` with `fp8` get in place of a tensor.

    Autograd would round the gradient of `x` to E4M3, so one that reaches `x` is an error. An FP8
    GEMM's `autograd.Function` takes `placeholder` as one more input, and returns the rows' gradient
    for that and None for `x`.
    """

    x: Tensor  # float8_e4m3fn [rows, hidden]
    scales: Tensor  # float32 [rows, hidden / 128]; with ue8m0, int32 [rows, hidden / 512].
    placeholder: Tensor | None  # bfloat16 [rows, hidden], all one NaN; None without autograd.

    def dequantize(self) -> Tensor:
        """bfloat16 [rows, hidden], whose gradient goes to `placeholder`."""
        if self.placeholder is None:
            return _dequantize(self.x, self.scales)
        inputs = self.x.detach(), self.scales, self.placeholder
        rows: Tensor = _Dequantize.apply(*inputs)  # type: ignore[no-untyped-call]
        return rows

    def split(self, sizes: list[int]) -> "list[Fp8Rows]":
        """As `Tensor.split`, along the rows."""
        x, scales = self.x.split(sizes), self.scales.split(sizes)
        held = [None] * len(sizes) if self.placeholder is None else self.placeholder.split(sizes)
        return [Fp8Rows(*part) for part in zip(x, scales, held, strict=True)]


def can_dequantize(x: Tensor, scales: Tensor) -> bool:
    """A caller's own scales may have any type and width, which could broadcast to wrong values."""
    groups, rest = divmod(x.shape[1], GROUP)
    columns = {torch.float32: groups, torch.int32: -(-groups // EXPONENTS_PER_WORD)}
    fits = rest == 0 and scales.shape[1] == columns.get(scales.dtype)
    return fits and x.dtype == torch.float8_e4m3fn


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, x: Tensor, scales: Tensor, _placeholder: Tensor) -> Tensor:
        return _dequantize(x, scales)

    @staticmethod
    def backward(_ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, gradient


def _dequantize(x: Tensor, scales: Tensor) -> Tensor:
    groups = x.shape[1] // GROUP
    if scales.dtype == torch.int32:  # Each byte is a float's exponent, from the lowest byte up.
        shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=x.device)
        exponents = ((scales[:, :, None] >> shifts) & 0xFF).flatten(1)[:, :groups]
        scales = (exponents << 23).view(torch.float32)
    products: Tensor = x.float().unflatten(1, (groups, GROUP)) * scales[:, :, None]
    return products.flatten(1).bfloat16()
