"""The quantised formats, in plain PyTorch and with no code of the library's. Values are finite."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from shuttle_ep.cli.common.reference import bits

Format = Literal["fp8", "fp8_power_of_two", "fp8_ue8m0", "mxfp8", "nvfp4"]
CombineFormat = Literal["fp8"]
ScaleLayout = Literal["column_major", "row_major", "tiled"]

_MAX_E4M3 = 448.0
_MAX_E2M1 = 6.0
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_MANTISSA_BITS = 23
# With it, some groups of `Workload.inexact_batches` saturate their scale and some get 0.
_GLOBAL_SCALE = 21.7


@dataclass(frozen=True)
class FormatTraits:
    label: str
    value_bits: int
    group: int  # Channels that share a scale.
    scale_bytes: int
    hidden_multiple: int

    def row_bytes(self, hidden: int) -> int:
        return hidden * self.value_bits // 8 + hidden // self.group * self.scale_bytes


FORMATS: dict[Format, FormatTraits] = {
    "fp8": FormatTraits("FP8", 8, 128, 4, 128),
    "fp8_power_of_two": FormatTraits("FP8, power-of-two scales", 8, 128, 4, 128),
    "fp8_ue8m0": FormatTraits("FP8, UE8M0 scales", 8, 128, 1, 128),
    "mxfp8": FormatTraits("MXFP8", 8, 32, 1, 32),
    "nvfp4": FormatTraits("NVFP4", 4, 16, 1, 32),
}


def fits(format: Format | None, hidden: int) -> bool:
    return format is None or hidden % FORMATS[format].hidden_multiple == 0


def global_scale(format: Format | None, device: torch.device) -> Tensor | None:
    """What a call must be given to quantise as `quantize` does."""
    return torch.full((1,), _GLOBAL_SCALE, device=device) if format == "nvfp4" else None


def quantize(rows: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """The values and their row-major scales: FP32 ones, or bytes four to an int32."""
    traits = FORMATS[format]
    groups = rows.float().unflatten(1, (rows.shape[1] // traits.group, traits.group))
    if format == "nvfp4":
        return _to_nvfp4(groups)
    values, scales = _to_e4m3(groups, power_of_two=format != "fp8")
    if traits.scale_bytes == 1:
        scales = _in_words((bits(scales) >> _MANTISSA_BITS).to(torch.uint8))
    return values, scales


def as_summed(rows: Tensor, format: CombineFormat | None) -> Tensor:
    """The FP32 values that a combine weighs, for the experts' `rows` of any leading shape."""
    if format is None:
        return rows.float()
    values, scales = quantize(rows.flatten(0, -2), format)
    return (values.float() * scales.repeat_interleave(FORMATS[format].group, 1)).view(rows.shape)


def by_row(scales: Tensor, format: Format, layout: ScaleLayout | None) -> Tensor:
    """A low-latency dispatch's scales, indexed as [..., row, word] even if they are tiled."""
    if layout != "tiled" and (layout, format) != (None, "nvfp4"):
        return scales
    # Row 128 t + 32 j + i has word w at [t, w, i, j].
    return scales.view(-1, scales.shape[-1], 32, 4).permute(0, 3, 2, 1).reshape(scales.shape)


def _to_e4m3(groups: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    largest = groups.abs().amax(2).clamp(min=1e-4)
    scales = largest * (1 / _MAX_E4M3)
    # A number over a tensor would be rounded twice: PyTorch multiplies by the reciprocal.
    multipliers = torch.full_like(largest, _MAX_E4M3) / largest
    if power_of_two:
        mantissa = (1 << _MANTISSA_BITS) - 1
        scales = ((bits(scales) + mantissa) & ~mantissa).view(torch.float32)
        multipliers = torch.ones_like(scales) / scales
    values = (groups * multipliers[:, :, None]).clamp(-_MAX_E4M3, _MAX_E4M3)
    return values.flatten(1).to(torch.float8_e4m3fn), scales


def _to_nvfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    largest = groups.abs().amax(2)
    # As tensors, since on a GPU PyTorch also divides by a number through its reciprocal.
    factor, limit = (torch.full_like(largest, number) for number in (_GLOBAL_SCALE, _MAX_E2M1))
    scales = (factor * largest / limit).clamp(max=_MAX_E4M3).to(torch.float8_e4m3fn)
    multipliers = (factor / scales.float()).where(scales.float() != 0, 0)
    values = (groups * multipliers[:, :, None]).flatten(1)
    codes, magnitudes = values.signbit().to(torch.uint8) << 3, values.abs()
    for below, midpoint in enumerate(_E2M1_MIDPOINTS):  # A tie goes to the even code.
        codes += magnitudes >= midpoint if below % 2 else magnitudes > midpoint
    return codes[:, ::2] | codes[:, 1::2] << 4, _in_words(scales.view(torch.uint8))


def _in_words(scales: Tensor) -> Tensor:
    """The last word of a row is filled with zeros."""
    rows, count = scales.shape
    words = scales.new_zeros(rows, -(-count // 4), dtype=torch.int32)
    words.view(torch.uint8)[:, :count] = scales
    return words
