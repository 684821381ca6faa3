"""A communicator's life and its failures. `Communicator` and `deep_ep` both wrap this."""

import atexit
import itertools
import operator
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from shuttle_ep import _native, _streams, _torch
from shuttle_ep._call import Call, Dropped, OverlappedCall
from shuttle_ep._checks import MOST_INT, check_number
from shuttle_ep._error import BadArgumentError, Error
from shuttle_ep._group import Group
from shuttle_ep._heap import CudaHeap, Heap, HostHeap
from shuttle_ep._network import NetworkOptions

_Result = TypeVar("_Result")


# How a call is ordered and what it may take: the event to start after, whether the caller's stream
# waits, whether to allocate on the communication stream, and the SMs.
Schedule = tuple[torch.cuda.Event | None, bool, bool, int | None]


# The activities that peers count on, by the numbers of the C++ API's `Collective`.
_COLLECTIVES = {"dispatch": 0, "combine": 1, "low-latency dispatch": 2, "low-latency combine": 3}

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


def _checked_sms(sms: Any) -> int:
    return check_number("the number of SMs", sms, 1, MOST_INT)


class Engine:
    def __init__(
        self,
        group: Group,
        heap_bytes: int | None,
        staging_bytes: int,
        timeout: float | None,
        backend: str | None,
        allow_mnnvl: bool,
        network: NetworkOptions,
        resizable_results: bool = False,
        masks: bool = False,
        exit_on_graph_fault: bool | None = None,
        async_errors: bool | None = None,
    ) -> None:
        self.rank = group.rank
        self.ranks = group.size
        self.masks = bool(masks)
        self.device = torch.device("cpu")
        self.stream: torch.cuda.Stream | None = None
        self._calls: dict[tuple[int, int | None], Call] = {}  # By stream and SMs.
        self._dropped: list[Dropped] = []

        # What goes wrong on one rank must end the start-up on all.
        problem = None
        try:
            if heap_bytes is None:
                heap_bytes = _native.default_heap_bytes()
            heap_bytes = check_number("the heap's size", heap_bytes, 0, 2**63)
            if uses_cuda(backend):
                self.device = torch.device("cuda", torch.cuda.current_device())
                self.stream = _streams.take(self.device)
                self._give_back_stream = weakref.finalize(self, _streams.give_back, self.stream)
                CudaHeap.reclaim()
                heap_bytes = CudaHeap.usable(heap_bytes)
            staging_bytes = check_number("the staging size", staging_bytes, 0, 2**63)
            timeout = None if timeout is None else float(timeout)
            network_options = network.checked()
        except (BadArgumentError, RuntimeError, TypeError, ValueError) as error:
            problem = str(error).removeprefix("shuttle: ")
        for rank, text in enumerate(group.all_gather(problem)):
            if text is not None:
                message = f"shuttle: rank {self.rank}: start-up: on rank {rank}: {text}"
                raise Error(message, "system", rank)

        self._index = -1 if self.stream is None else self.device.index
        self._native = native = _native.Communicator(
            self.rank,
            self.ranks,
            group.gather_bytes,
            self.stream is not None,
            0 if self.stream is None else self.stream.cuda_stream,
            heap_bytes,
            staging_bytes,
            timeout,
            bool(allow_mnnvl),
            network_options,
            self.masks,
            None if exit_on_graph_fault is None else bool(exit_on_graph_fault),
            None if async_errors is None else bool(async_errors),
        )
        self.ranks_per_node = native.ranks_per_node()
        self.nodes = self.ranks // self.ranks_per_node
        heap = (
            HostHeap(native, resizable_results)
            if self.stream is None
            else CudaHeap(native, self.device)
        )
        self._parts: tuple[_native.Communicator, Heap] | None = (native, heap)
        self.key = next(_keys)
        _by_key[self.key] = self

    @property
    def native(self) -> _native.Communicator:
        if self._parts is None:
            raise self._closed()
        return self._parts[0]

    def close(self) -> None:
        """Releases everything, and raises a failure that no thread has been told of."""
        if self._parts is None or self._native.inherited():
            return
        heap, known = self._parts[1], self._native.failure_known()
        try:
            self._native.wait_for_calls()
        except Error as error:
            if not known and (error.code, error.culprit) != ("aborted", self.rank):
                raise
        finally:
            # Explicitly, since a traceback that the caller keeps may still refer to both.
            self._parts = None
            self._calls.clear()
            self._native.close()
            self._dropped.clear()
            heap.close()
            if self.stream is not None:
                self._give_back_stream()

    def abort(self, known: bool = False) -> None:
        """`known` says that an exception already keeps this thread from the results."""
        self._native.abort(known)

    def synchronize(self) -> None:
        self.native.synchronize()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = None
        shape = tuple(map(operator.index, shape))
        if self._parts is None:
            raise self._closed()
        native, heap = self._parts
        native.check()  # A failure retires the heap.
        if len(shape) > 0 and min(shape) > 0:
            with torch.cuda.device(self._index):
                tensor = heap.empty(shape, dtype, self._caller())
        return torch.empty(shape, dtype=dtype, device=self.device) if tensor is None else tensor

    def run(
        self, activity: str, schedule: Schedule, operation: Callable[..., _Result], *arguments: Any
    ) -> _Result:
        """Runs one of `_operations`, which takes a Call before its `arguments`."""
        index = self._index
        if index >= 0 and _torch.current_device() != index:
            with torch.cuda.device(index):
                return self.run(activity, schedule, operation, *arguments)
        after, wait, allocate_on_stream, sms = schedule
        try:
            if sms is not None and type(sms) is not int:  # Such as 2.0, which would find the key 2.
                sms = _checked_sms(sms)
            key = (0 if index < 0 else _torch.current_stream_address(index), sms)
            call = self._calls.get(key) or self._new_call(key)
            if self.stream is None or (after is None and wait and not allocate_on_stream):
                return operation(call, *arguments)
            overlapped = OverlappedCall(call, self.stream, after, bool(wait), allocate_on_stream)
            try:
                overlapped.open()
                return operation(overlapped, *arguments)
            except BaseException:
                overlapped.join()
                raise
            finally:
                overlapped.close()
        except Exception as error:
            raise self.failure(activity, error) from None

    def run_alone(
        self, activity: str, operation: Callable[..., _Result], *arguments: Any
    ) -> _Result:
        """The same in the order of the current stream."""
        return self.run(activity, (None, True, False, None), operation, *arguments)

    def receive(self, ticket: int, call: Call) -> None:
        """Completes a low-latency call that only sent."""
        self.native.receive(ticket, True, call.launch)

    def failure(self, activity: str, error: Exception, call: str | None = None) -> Exception:
        """What to raise for `error`, which keeps this rank from `call`: by default, `activity`.

        If that is collective, peers are told.
        """
        if self._parts is None:
            return self._closed()
        if isinstance(error, Error):  # The library has already told them of its own errors.
            return error
        bad = isinstance(error, BadArgumentError)
        reason = str(error) if bad else f"{type(error).__name__}: {error}"
        if (collective := _COLLECTIVES.get(call or activity)) is not None:
            caller = self._caller()
            launch = (0 if caller is None else caller.cuda_stream, 0, True, 0)
            try:
                self._native.refuse(reason, collective, launch)
            except Error as failure:  # Of the communicator, so they will not wait.
                return failure
        return self._invalid(activity, reason) if bad else error

    def _invalid(self, activity: str, reason: str) -> Error:
        return Error(
            f"shuttle: rank {self.rank}: {activity}: {reason}", "invalid_argument", self.rank
        )

    def _closed(self) -> Error:
        message = f"shuttle: rank {self.rank}: the communicator is closed; make a new one"
        return Error(message, "invalid_argument", self.rank)

    def _caller(self) -> torch.cuda.Stream | None:
        return None if self.stream is None else torch.cuda.current_stream(self.device)

    def _new_call(self, key: tuple[int, int | None]) -> Call:
        if self._parts is None:
            raise self._closed()
        sms = 0 if key[1] is None else _checked_sms(key[1])
        self._calls[key] = Call(
            *self._parts, self._dropped, self.rank, self.ranks, self.device, self._caller(), sms
        )
        return self._calls[key]
