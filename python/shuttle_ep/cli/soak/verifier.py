"""Counts of compared and wrong elements. They stay on the device until they are asked for."""

import torch
from torch import Tensor


class Verifier:
    def __init__(self, device: torch.device) -> None:
        self.subject = ""  # What the next comparisons belong to.
        self._compared = torch.zeros((), dtype=torch.int64, device=device)
        self._wrong: list[tuple[str, Tensor]] = []
        self._faults: list[str] = []

    def compare(self, name: str, got: Tensor, wanted: Tensor, used: Tensor | None = None) -> None:
        """`used` picks the rows that count. With it, `wanted` may be broadcast."""
        label = f"{self.subject}: {name}"
        if used is None and got.shape != wanted.shape:
            self._faults.append(f"{label} has shape {list(got.shape)}, not {list(wanted.shape)}")
            return
        differs = got != wanted
        if used is None:
            self._compared += got.numel()
        else:
            differs &= used[..., None]
            self._compared += used.sum() * got.shape[-1]
        self._wrong.append((label, differs.sum(dtype=torch.int32)))

    def collect(self) -> tuple[int, list[str]]:
        """Waits for the device. Gives the elements compared, and the faults since the last time."""
        faults, wrong = self._faults, self._wrong
        self._faults, self._wrong = [], []
        counts = torch.stack([count for _, count in wrong]).tolist() if wrong else []
        for (label, _), count in zip(wrong, counts, strict=True):
            if count:
                faults.append(f"{label} is wrong in {count:,} of its elements")
        return int(self._compared), faults
