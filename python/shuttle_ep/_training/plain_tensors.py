"""Real, ordinary tensors, whatever modes the caller builds its model in."""

import contextlib
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Suspends the default device, which is a function mode, fake tensors and inference mode."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode(False):
        yield
