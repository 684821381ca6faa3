"""bfloat16 rows that meet every special case of every format."""

import functools

import torch
from torch.nn.functional import pad

HIDDEN = 2048

# Between them the scales underflow to zero, are subnormal, saturate and are NaN, and the
# multipliers overflow, underflow and are negative.
ODD_GLOBAL_SCALES = (0.37, 2688 / 3.3, 2.0**-20, 1e30, 3e-41, 0.0, -1.5, torch.inf, torch.nan)


@functools.cache
def hard_rows():
    """[any, HIDDEN] on the CPU. Each part is whole groups of 128, and has like groups of 16."""
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16)
    shuffled = every[torch.randperm(len(every), generator=torch.Generator().manual_seed(0))]

    def between(least, most):
        return every[(every.abs() >= least) & (every.abs() <= most)]

    # Each becomes the largest of 16, so that NVFP4's scales meet every tie between two codes.
    largest = every[(every >= 2.0**-9) & (every <= 4096)]
    parts = [
        every,  # Neighbours share a scale. Zeros, subnormals, infinities and NaNs are among them.
        shuffled[: 1 << 14],  # Most are far below their group's largest.
        # With these as the largest, the multiplier is 1, and so the values meet every tie.
        _beside(448, between(2.0**-12, 448)),
        _beside(-6, between(2.0**-4, 6)),
        (largest[:, None] * torch.linspace(-1, 0.9, 16)).bfloat16().flatten(),
        *(_beside(odd, between(1, 1.5)) for odd in (torch.nan, torch.inf, -torch.inf, -0.0)),
        *(_alone(odd) for odd in (torch.nan, torch.inf, -torch.inf, 1e-40, 3.38e38)),
        *(torch.full((128,), one) for one in (0.0, -0.0, 1e-4, torch.nan, -torch.inf)),
    ]
    values = torch.cat([_padded(part.bfloat16(), 128) for part in parts])
    return _padded(values, HIDDEN).view(-1, HIDDEN)


def _beside(first, values):
    """`first` in each 16, and 15 of the values."""
    return pad(_padded(values, 15).view(-1, 15), (1, 0), value=first).flatten()


def _alone(value):
    """Groups of 128 ordinary values, in each of which it takes another place."""
    groups = torch.linspace(-3, 3, 128).repeat(8, 1)
    groups[torch.arange(8), torch.arange(8) * 17] = value
    return groups.flatten()


def _padded(values, multiple):
    return pad(values, (0, -len(values) % multiple))
