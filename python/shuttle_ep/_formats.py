"""The names of the formats in which rows travel. Their sizes come from C++."""

from typing import Any, Literal

import torch

from shuttle_ep._error import BadArgumentError
from shuttle_ep._native import FORMATS

Format = Literal["fp8", "fp8_power_of_two", "fp8_ue8m0", "mxfp8", "nvfp4", "logfmt"]
Fp8 = Literal["plain", "power_of_two", "ue8m0"]
ScaleLayout = Literal["column_major", "row_major", "tiled"]

E4M3_FORMATS = tuple(name for name, (element_bits, _, _) in FORMATS.items() if element_bits == 8)

_BY_FP8: dict[Fp8, Format] = {
    "plain": "fp8",
    "power_of_two": "fp8_power_of_two",
    "ue8m0": "fp8_ue8m0",
}
_WORD_BYTES = 4


def named_format(format: Format | None, fp8: Any = None, logfmt: bool = False) -> Format | None:
    """The format that a call names, by `format` or by one of its two short forms."""
    if fp8 is None and not logfmt:
        return format
    if format is not None:
        short = "logfmt" if logfmt else "fp8"
        raise BadArgumentError(f"format and {short} both name a format; pass one of them")
    if logfmt:
        return "logfmt"
    for short, name in _BY_FP8.items():
        if isinstance(fp8, str) and fp8 == short:
            return name
    raise bad_choice("fp8", fp8, (None, *_BY_FP8))


def bad_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> BadArgumentError:
    return BadArgumentError(f"{name} is {value!r}; pass one of {', '.join(map(repr, choices))}")


def group_of(format: str) -> int:
    """The channels that share a scale."""
    return FORMATS[format][1]


def scale_words(format: str, hidden: int) -> tuple[int, torch.dtype]:
    """The number and type of the words that hold a row's scales. One-byte scales share an int32."""
    _, group, scale_bytes = FORMATS[format]
    words = (hidden // group * scale_bytes + _WORD_BYTES - 1) // _WORD_BYTES
    return words, torch.float32 if scale_bytes == _WORD_BYTES else torch.int32
