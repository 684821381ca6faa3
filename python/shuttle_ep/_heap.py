"""Makes a GPU's heap a memory pool of PyTorch's, from which the native module allocates."""

import contextlib
import functools
import gc
import os
import warnings

import torch

from shuttle_ep import _native, _streams, _torch

_MIB = 1 << 20
_MIN_SEGMENT = 10 * _MIB  # For less, PyTorch asks for a segment larger than the request.


@functools.cache
def _allocator() -> torch.cuda.memory.CUDAPluggableAllocator:
    """One for the life of the process: a pool's segment can outlive the pool, and calls it."""
    # Freeing a tensor that is recorded on a stream calls CUDA, which ends a forked child. So the
    # child's collector must leave its parent's garbage alone.
    os.register_at_fork(after_in_child=gc.freeze)
    return torch.cuda.memory.CUDAPluggableAllocator(
        _native.__file__, "shuttle_pool_allocate", "shuttle_pool_release"
    )


class HeapPool:
    """A memory pool of one segment, which spans the heap and which PyTorch splits.

    The segment belongs to a stream that never runs anything; see binding/block_reuse.hpp.
    """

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

    def __init__(self, engine: _native.Engine, device: torch.device) -> None:
        self._pool: torch.cuda.MemPool | None = None
        self._device = device
        self._process = os.getpid()  # The engine may be gone by the time that this is released.
        whole = engine.heap_bytes()
        if whole < _MIN_SEGMENT:
            return
        # It fails under the cudaMallocAsync allocator, which has no pools.
        with contextlib.suppress(RuntimeError):
            self._pool = torch.cuda.MemPool(_allocator().allocator())
        if self._pool is None or not _adopt(engine, self._pool, device):
            _warn("cannot use the heap")

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # The interpreter may be shutting down.
            self._release()

    def close(self) -> None:
        """Lets the heap's memory go as soon as no tensor is left in it."""
        self._release()
        self.reclaim()

    @staticmethod
    def reclaim() -> None:
        """Gives released heaps back to the GPU now, and not only when PyTorch runs short."""
        if _native.pool_holds_closed_heaps() and not _torch.is_capturing():
            with contextlib.suppress(RuntimeError):  # It refuses inside another pool's context.
                torch.cuda.empty_cache()

    def _release(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            _torch.abandon_pool(pool, self._device.index, self._process == os.getpid())


def _adopt(engine: _native.Engine, pool: torch.cuda.MemPool, device: torch.device) -> bool:
    owner = _streams.idle(device)
    key = owner.stream_id, owner.device_index, owner.device_type
    whole = engine.heap_bytes()
    if engine.adopt_pool(pool.id, key, whole):
        return True
    # The allocator's settings can also round a request up, but never a power of two.
    sizes = whole, 1 << (whole.bit_length() - 1)
    with _torch.without_expandable_segments():
        return any(engine.adopt_pool(pool.id, key, size) for size in sizes)


def _warn(problem: str) -> None:
    warnings.warn(
        f"shuttle: PyTorch's allocator {problem}, and results that do not fit take the slower way"
        " through the window; check PYTORCH_CUDA_ALLOC_CONF",
        RuntimeWarning,
        stacklevel=3,
    )
