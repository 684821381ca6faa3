"""A communicator's start and end. Its calls are the native class's."""

import atexit
import functools
import itertools
import math
import operator
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shuttle_ep import _native, _streams
from shuttle_ep._error import BadArgumentError, Error
from shuttle_ep._group import Group
from shuttle_ep._heap import HeapPool

# PyTorch's operators can take a number, but no object.
_by_key: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()
_keys = itertools.count()


def find_engine(key: int) -> "Engine":
    if (engine := _by_key.get(key)) is None:
        message = "shuttle: the communicator is gone; keep it until the backward pass has run"
        raise Error(message, "invalid_argument")
    return engine


@atexit.register
def _abort_after_an_uncaught_exception() -> None:
    """The process would otherwise stay for as long as a call on the GPU waits for its peers."""
    if hasattr(sys, "last_value"):
        for engine in list(_by_key.values()):
            engine.abort(known=True)


def uses_cuda(backend: str | None = None) -> bool:
    """Whether `backend`, or else the default one, is CUDA."""
    if backend not in (None, "cpu", "cuda"):
        raise BadArgumentError(f"the backend is {backend!r}; pass 'cpu' or 'cuda'")
    if backend is None and not _native.cuda_is_default():
        return False
    if backend == "cpu":
        return False
    if torch.cuda.is_available():
        return True
    if backend is None and not os.environ.get("SHUTTLE_BACKEND", "").strip():
        return False
    raise BadArgumentError(
        "the CUDA back end was asked for but PyTorch finds no GPU; set SHUTTLE_BACKEND=cpu"
    )


class Engine(_native.Engine):
    """What both `Communicator` and `deep_ep` make their calls on.

    Args:
        resizable_results: On the CPU, keep results out of the heap, where they cannot be resized.
        options: `Communicator`'s other keywords.
    """

    def __init__(
        self,
        group: Group,
        *,
        backend: str | None = None,
        resizable_results: bool = False,
        **options: Any,
    ) -> None:
        self.rank = group.rank
        self.ranks = group.size
        self.device = torch.device("cpu")
        self.stream: torch.cuda.Stream | None = None

        # What goes wrong on one rank must end the start-up on all.
        problem = None
        try:
            checked = _native.Options(**options)
            if uses_cuda(backend):
                self.device = torch.device("cuda", torch.cuda.current_device())
                self.stream = _streams.take(self.device)
                self._give_back_stream = weakref.finalize(self, _streams.give_back, self.stream)
                HeapPool.reclaim()
                checked.heap_bytes = HeapPool.usable(checked.heap_bytes)
        except (BadArgumentError, RuntimeError, TypeError, ValueError) as error:
            problem = str(error).removeprefix("shuttle: ")
        for rank, text in enumerate(group.all_gather(problem)):
            if text is not None:
                message = f"shuttle: rank {self.rank}: start-up: on rank {rank}: {text}"
                raise Error(message, "system", rank)

        super().__init__(
            self.rank, self.ranks, group.gather_bytes, checked, self.device, self.stream
        )
        self.masks = checked.masks
        self.ranks_per_node = self.node_size()
        self.nodes = self.ranks // self.ranks_per_node
        self._pool = None if self.stream is None else HeapPool(self, self.device)
        if self.stream is not None and checked.defer_heap and self.heap_bytes() == 0:
            # By a weak reference, since the collector could not see a cycle through C++.
            self.defer_pool(functools.partial(Engine._make_pool, weakref.proxy(self)))
        if self.stream is None and not resizable_results:
            self.use_host_heap()
        self._is_open = True
        self.key = next(_keys)
        _by_key[self.key] = self

    def _make_pool(self) -> None:
        self._pool = HeapPool(self, self.device)

    def close(self) -> None:
        """Releases everything, and raises a failure that no thread has been told of."""
        if not self._is_open or self.inherited():
            return
        known = self.failure_known()
        try:
            self.wait_for_calls()
        except Error as error:
            if not known and (error.code, error.culprit) != ("aborted", self.rank):
                raise
        finally:
            # Explicitly, since a traceback that the caller keeps may still refer to this.
            self._is_open = False
            self.release()
            if self._pool is not None:
                self._pool.close()
                self._give_back_stream()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """In the heap if it fits."""
        shape = tuple(map(operator.index, shape))
        elements = math.prod(shape) if min(shape, default=0) > 0 else 0
        held = elements
        if self._pool is not None and elements > 0:  # The pool serves no small tensor.
            held = max(elements, _native.SMALL_BYTES // dtype.itemsize + 1)
        tensor = self.allocate_in_heap(held, dtype) if held * dtype.itemsize < 2**63 else None
        if tensor is None:
            return torch.empty(shape, dtype=dtype, device=self.device)
        if held > elements:  # The rest of its storage would be saved with it.
            tensor[elements:].view(torch.uint8).zero_()
        return tensor.resize_(shape)
