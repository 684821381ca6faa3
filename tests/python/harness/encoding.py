"""Every format of a dispatch from its definition, by table search. Nothing here is the library's.

It all runs on the CPU, where PyTorch's division is IEEE's.
"""

import torch
from torch.nn.functional import pad

GROUPS = {"fp8": 128, "fp8_power_of_two": 128, "fp8_ue8m0": 128, "mxfp8": 32, "nvfp4": 16}
FORMATS = tuple(GROUPS)
BYTE_SCALED = ("fp8_ue8m0", "mxfp8", "nvfp4")

# The magnitude of each code.
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.tensor([(c % 8 + 8 * (c >= 8)) * 2.0 ** (max(c // 8, 1) - 10) for c in range(127)])
E4M3_NAN = 0x7F
_POWERS_OF_TWO = torch.tensor([2.0**exponent for exponent in range(-127, 128)] + [torch.inf])


def encode(x, format, global_scale=None):
    """The rows and their scales, with the types and shapes of a row-major result."""
    groups = x.cpu().float().unflatten(1, (x.shape[1] // GROUPS[format], GROUPS[format]))
    if format == "nvfp4":
        return _encode_nvfp4(groups, torch.tensor(global_scale, dtype=torch.float32))
    largest = groups.abs().masked_fill(groups.isnan(), 0).amax(2).clamp(min=1e-4)
    scales = largest * (1 / 448)
    if format == "fp8":
        values = groups * (torch.full_like(largest, 448) / largest)[:, :, None]
    else:
        exponents = torch.bucketize(scales, _POWERS_OF_TWO)
        values = groups / _POWERS_OF_TWO[exponents][:, :, None]
        scales = _words(exponents) if format in BYTE_SCALED else _POWERS_OF_TWO[exponents]
    return _e4m3_codes(values).flatten(1).byte().view(torch.float8_e4m3fn), scales


def decode(x, scales, format):
    """E4M3 rows as float32."""
    group = GROUPS[format]
    groups, scales = x.shape[1] // group, scales.cpu()
    if format in BYTE_SCALED:
        scales = _POWERS_OF_TWO[scale_bytes(scales)[:, :groups].long()]
    return _e4m3_values(x.cpu().view(torch.uint8).long()) * scales.repeat_interleave(group, 1)


def scale_bytes(words):
    """[..., words] as [..., 4 * words], from each word's lowest byte up."""
    shifts = torch.arange(0, 32, 8, device=words.device)
    return (words.long()[..., None] >> shifts & 255).flatten(-2).byte()


def untiled(scales, rows):
    """The first `rows` rows of tiled [experts, padded rows, words], each word in its place."""
    experts, padded, words = scales.shape
    row = torch.arange(rows, device=scales.device)[:, None]
    word = torch.arange(words, device=scales.device)
    place = ((row // 128 * words + word) * 32 + row % 32) * 4 + row % 128 // 32
    return scales.view(experts, padded * words)[:, place]


def _encode_nvfp4(groups, global_scale):
    largest = groups.abs().amax(2)
    wanted = global_scale * largest / torch.full_like(largest, 6)
    codes = _e4m3_codes(wanted).masked_fill(~groups.isfinite().all(2), E4M3_NAN)
    scales = _e4m3_values(codes)
    multipliers = torch.where(scales == 0, 0, global_scale.expand_as(scales) / scales)
    values = groups * multipliers[:, :, None]
    nibbles = _signed_codes(values, E2M1, sign=8, nan=7).flatten(1)
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).byte(), _words(codes)


def _e4m3_codes(values):
    return _signed_codes(values, E4M3, sign=128, nan=E4M3_NAN)


def _e4m3_values(codes):
    magnitudes = pad(E4M3, (0, 1), value=torch.nan)[codes & 127]
    return torch.where(codes >= 128, -magnitudes, magnitudes)


def _signed_codes(values, magnitudes, sign, nan):
    """The nearest code, or of two the even one. Past the last midpoint it is the largest."""
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    sizes = values.abs().contiguous()
    down, up = (torch.bucketize(sizes, midpoints, right=right) for right in (False, True))
    codes = torch.where(down % 2 == 0, down, up) + sign * values.signbit()
    return codes.masked_fill(values.isnan(), nan)


def _words(codes):
    """Four bytes to an int32, the first in the lowest, with zeros after the last."""
    words = -(-codes.shape[1] // 4)
    fours = pad(codes, (0, 4 * words - codes.shape[1])).unflatten(1, (words, 4))
    return (fours << torch.arange(0, 32, 8)).sum(2).int()
