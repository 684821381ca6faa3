"""PyTorch tensors in a communicator's heap."""

import contextlib
import functools
import gc
import math
import os
import warnings
from typing import Protocol

import torch
from torch import Tensor

from shuttle_ep import _native, _streams, _torch
from shuttle_ep._error import Error

_MIB = 1 << 20
SMALL_BYTES = _MIB  # PyTorch serves requests up to this size from segments of their own.


class Heap(Protocol):
    def empty(
        self, shape: tuple[int, ...], dtype: torch.dtype, user: torch.cuda.Stream | None
    ) -> Tensor | None:
        """A tensor for use on the stream `user`, or None if it does not fit.

        The heap's device must be the current one.
        """

    def close(self) -> None:
        """Lets the heap's memory go as soon as no tensor is left in it."""


class HostHeap:
    """The CPU back end's calls end before they return, so a released block is free at once.

    PyTorch cannot resize a CPU storage in memory that it did not allocate. Where results must be
    `resizable`, this heap therefore gives out nothing.
    """

    def __init__(self, native: _native.Communicator, resizable: bool) -> None:
        self._native = native
        self._resizable = resizable

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, user: object) -> Tensor | None:
        size = math.prod(shape) * dtype.itemsize
        block = None if self._resizable or size <= 0 else self._native.allocate_on_host(size)
        if block is None:
            return None
        return (
            torch.empty(0, dtype=dtype, device="cpu")
            .set_(torch.from_dlpack(block).untyped_storage())
            .resize_(shape)
        )

    def close(self) -> None:
        pass


@functools.cache
def _allocator() -> torch.cuda.memory.CUDAPluggableAllocator:
    """One for the life of the process: a pool's segment can outlive the pool, and calls it."""
    # Freeing a tensor that is recorded on a stream calls CUDA, which ends a forked child. So the
    # child's collector must leave its parent's garbage alone.
    os.register_at_fork(after_in_child=gc.freeze)
    return torch.cuda.memory.CUDAPluggableAllocator(
        _native.__file__, "shuttle_pool_allocate", "shuttle_pool_release"
    )


class CudaHeap:
    """A memory pool of one segment, which spans the heap and which PyTorch splits.

    The segment belongs to a stream that never runs anything, and every tensor is recorded on the
    streams that use it. PyTorch therefore hands a block out again only when all work on it has
    finished. Peers and any local stream may write to a new tensor at once, with no wait.
    """

    _LEAST_SEGMENT = 10 * _MIB  # For less, PyTorch asks for a segment larger than the request.

    @staticmethod
    def usable(size: int) -> int:
        """How much of a heap of that size PyTorch's allocator can split into tensors."""
        most = 0
        if torch.cuda.get_allocator_backend() == "native":
            unsplit = torch.cuda.memory_stats().get("max_split_size", -1)
            most = size if unsplit < 0 else (unsplit - 1) // (2 * _MIB) * (2 * _MIB)
        if size > most:
            _warn(
                f"can use only {most // _MIB} MiB of a heap of {size // _MIB}, so no more is taken"
            )
        return min(size, most)

    def __init__(self, native: _native.Communicator, device: torch.device) -> None:
        self._pool: torch.cuda.MemPool | None = None
        self._bytes = 0
        self._process = os.getpid()
        self._owner = _torch.stream_key(_streams.idle(device))
        whole = native.heap_bytes()
        if whole < self._LEAST_SEGMENT:
            return
        # The allocator's settings can round a request up, but never a power of two.
        for size in (whole, 1 << (whole.bit_length() - 1)):
            if self._adopt(native, size):
                return
        _warn("cannot use the heap")

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # The interpreter may be shutting down.
            self._release()

    def close(self) -> None:
        self._release()
        self.reclaim()

    @staticmethod
    def reclaim() -> None:
        """Gives released heaps back to the GPU now, and not only when PyTorch runs short."""
        if _native.pool_holds_closed_heaps() and not _torch.is_capturing():
            with contextlib.suppress(RuntimeError):  # It refuses inside another pool's context.
                torch.cuda.empty_cache()

    def _release(self) -> None:
        pool, self._pool, self._bytes = self._pool, None, 0
        if pool is not None:
            _torch.release_pool(pool, self._owner[1], self._process == os.getpid())

    def empty(
        self, shape: tuple[int, ...], dtype: torch.dtype, user: torch.cuda.Stream | None
    ) -> Tensor | None:
        size = math.prod(shape) * dtype.itemsize
        # A graph would keep writing to its blocks after eager calls had been given them.
        if not 0 < size <= self._bytes or _torch.is_making_a_graph(self._owner[1]):
            return None
        exact = size > SMALL_BYTES and len(shape) == 2
        block = (
            shape
            if exact
            else (1, (size if size > SMALL_BYTES else SMALL_BYTES + 512) // dtype.itemsize)
        )
        tensor = self._allocate(dtype, *block)
        if tensor is None:
            # PyTorch takes back the blocks whose work has finished only outside a pool.
            _torch.cuda_vector(torch.uint8, 1)
            tensor = self._allocate(dtype, *block)
        if tensor is None:
            return None
        if user is not None:
            tensor.record_stream(user)
        if size <= SMALL_BYTES:  # The rest of its storage would be saved with it.
            tensor.view(torch.uint8)[0, size:].zero_()
        return tensor if exact else tensor.resize_(shape)

    def _allocate(self, dtype: torch.dtype, rows: int, columns: int) -> Tensor | None:
        assert self._pool is not None
        try:
            return _torch.pooled_matrix(self._pool, self._owner, dtype, rows, columns)
        except Error:  # That of an earlier call, which can surface at any line.
            raise
        except (RuntimeError, MemoryError):
            return None

    def _adopt(self, native: _native.Communicator, size: int) -> bool:
        """Makes PyTorch take `size` bytes of the heap as a segment, and leave it free."""
        try:
            self._pool = self._pool or torch.cuda.MemPool(_allocator().allocator())
        except RuntimeError:  # Such as under the cudaMallocAsync allocator, which has no pools.
            return False
        native.offer_heap(True)
        try:
            segment = self._allocate(torch.uint8, 1, size)
        finally:
            native.offer_heap(False)
        if segment is not None and native.in_heap(segment.data_ptr(), size):
            self._bytes = size
        return self._bytes > 0


def _warn(problem: str) -> None:
    warnings.warn(
        f"shuttle: PyTorch's allocator {problem}, and results that do not fit take the slower way"
        " through the window; check PYTORCH_CUDA_ALLOC_CONF",
        RuntimeWarning,
        stacklevel=3,
    )
