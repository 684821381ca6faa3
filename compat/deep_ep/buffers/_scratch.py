"""The memory that `get_local_buffer_tensor` shows in place of DeepEP's communication buffers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_NEED_NO_MEMORY = {
    Tensor.__len__,
    Tensor.dim,
    Tensor.element_size,
    Tensor.numel,
    Tensor.size,
    *(getattr(Tensor, name).__get__ for name in ("device", "dtype", "is_cuda", "nbytes", "shape")),
}


class Scratch:
    """Zeros, which are allocated when something first needs them."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size = size
        self._device = device
        self.memory: Tensor | None = None
        self.zeroed = False  # Set by `zero_` on a lazy view, and cleared by the buffer.

    def view(self, dtype: torch.dtype, offset: int, count: int) -> Tensor:
        with torch.inference_mode(False):  # Or it could never be written outside that mode.
            if self.memory is None:
                self.memory = torch.zeros(self._size, dtype=torch.uint8, device=self._device)
            return self.memory[offset : offset + count * dtype.itemsize].view(dtype)

    def lazy_view(self, dtype: torch.dtype, offset: int, count: int) -> Tensor:
        """The same, but zeroing it allocates nothing. vLLM does that while it recovers."""
        zeros = torch.zeros(1, dtype=dtype, device=self._device).expand(count)
        view = zeros.as_subclass(_LazyView)
        view._scratch, view._part = self, (dtype, offset, count)
        return view


class _LazyView(Tensor):
    """Passes every operation that needs memory on to the real view."""

    _scratch: Scratch
    _part: tuple[torch.dtype, int, int]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.zero_:
            args[0]._scratch.zeroed = True
            if args[0]._scratch.memory is None:
                return args[0]
        if func in _NEED_NO_MEMORY:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        args, kwargs = tree_map_only(
            cls, lambda view: view._scratch.view(*view._part), (args, kwargs or {})
        )
        return func(*args, **kwargs)
