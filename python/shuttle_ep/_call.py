"""One call's tensors and streams: where results are allocated, and what keeps memory from reuse."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shuttle_ep import _dlpack, _native, _torch
from shuttle_ep._checks import check_memory, check_tensor
from shuttle_ep._error import BadArgumentError
from shuttle_ep._heap import SMALL_BYTES, Heap

ALIGNMENT = 16

# What a receive will touch, each with its address at the send.
Touched = list[tuple[Tensor, int]]
# A call whose hook was dropped before it ran: its ticket, its launch, and that.
Dropped = tuple[int, tuple[int, int, bool, int], Touched]

_native.describe_tensors_by(_dlpack.describe)


class Call:
    """Calls in the order of one stream of the caller's, or on the CPU.

    They need no care, since whatever the caller does next, freeing included, comes after them. So
    one object serves for all of them.
    """

    __slots__ = (
        "_index",
        "caller",
        "device",
        "dropped",
        "heap",
        "launch",
        "matrix",
        "native",
        "plans",
        "rank",
        "ranks",
        "strided",
        "vector",
    )

    def __init__(
        self,
        native: _native.Communicator,
        heap: Heap,
        dropped: list[Dropped],
        rank: int,
        ranks: int,
        device: torch.device,
        caller: torch.cuda.Stream | None,
        sms: int,
    ) -> None:
        self.native = native
        self.heap = heap
        self.dropped = dropped  # All of a communicator's calls share the list.
        self.rank = rank
        self.ranks = ranks
        self.device = device
        self._index = -1 if caller is None else device.index
        self.caller = caller
        self.launch = (0 if caller is None else caller.cuda_stream, 0, True, sms)
        self.plans: dict[tuple[Any, ...], tuple[Any, ...]] = {}  # Of low-latency dispatches.
        # They allocate results.
        self.vector: Callable[..., Tensor] = (
            _torch.cpu_vector if caller is None else _torch.cuda_vector
        )
        self.matrix: Callable[..., Tensor] = (
            _torch.cpu_matrix if caller is None else _torch.cuda_matrix
        )
        self.strided: Callable[..., Tensor] = (
            _torch.cpu_strided if caller is None else _torch.cuda_strided
        )

    def ready(self, tensor: Any, shape: tuple[int, ...], dtypes: Any = None) -> bool:
        """The quick test that nearly every input passes. If it does not, look closer."""
        return (
            type(tensor) is Tensor
            and _native.is_ready(tensor, self._index, shape)
            and (dtypes is None or tensor.dtype in dtypes)
        )

    def take(self, name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: Any = None) -> Tensor:
        """Checks an input, and gives it as contiguous, aligned rows. It copies only if it must."""
        if self.ready(tensor, shape, dtypes):
            return tensor
        checked = self.readable(name, tensor, shape, dtypes)
        if checked.is_contiguous() and checked.data_ptr() % ALIGNMENT == 0:
            return checked
        return self.copy(checked)

    def readable(self, name: str, tensor: Any, shape: tuple[int, ...], dtypes: Any) -> Tensor:
        """Checks an input, and gives a tensor of any strides that has its values in its memory."""
        checked = check_tensor(name, tensor, self.device, shape, dtypes)
        if _torch.is_wrapper(checked):
            # This waits for a functional collective's result, and gives a plain tensor.
            checked = checked.detach().clone()
            _expect_plain(name, checked)
            self.keep(tensor)
        check_memory(name, checked)
        return self.copy(checked) if checked.is_neg() or checked.is_conj() else checked

    def in_place(self, name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: Any) -> Tensor:
        """Checks a tensor for which no copy would do."""
        if not self.ready(tensor, shape, dtypes):
            _expect_plain(name, check_tensor(name, tensor, self.device, shape, dtypes))
            check_memory(name, tensor)
            if tensor.is_neg():
                raise BadArgumentError(f"{name} is a negated view; pass its resolve_neg()")
            if not tensor.is_contiguous():
                raise BadArgumentError(f"{name} has strides {tensor.stride()}; make it contiguous")
        return tensor

    def copy(self, tensor: Tensor) -> Tensor:
        """A contiguous copy of an input."""
        self.keep(tensor)
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def receiving(self, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
        """A tensor for peers to write: in the heap if it fits there."""
        # On a GPU a small one would hold a larger block, and after `close` the whole heap.
        small = self.caller is not None and rows * columns * dtype.itemsize <= SMALL_BYTES
        tensor = None if small else self.heap.empty((rows, columns), dtype, self.caller)
        return self.matrix(dtype, rows, columns) if tensor is None else tensor

    def keep(self, *tensors: Tensor | None) -> None:
        """Keeps the memory of tensors that the call uses from reuse until it has ended."""

    def done(self, *tensors: Tensor | None) -> torch.cuda.Event | None:
        """After the last launch: keeps `tensors`, and gives the event to wait for, if any."""
        return None


class OverlappedCall(Call):
    """A call that starts after an event, is not waited for, or allocates on the other stream.

    PyTorch reuses a freed block in the order of the stream that allocated it. A call that starts
    after an event may overtake the caller's stream, where a kernel can still be using a block that
    was just freed. So such a call always allocates on the communication stream, asked to or not.
    """

    __slots__ = ("_stream", "_switched", "_wait")
    caller: torch.cuda.Stream

    def __init__(
        self,
        like: Call,
        stream: torch.cuda.Stream,
        after: torch.cuda.Event | None,
        wait: bool,
        allocate_on_stream: bool,
    ) -> None:
        if after is not None and not isinstance(after, torch.cuda.Event):
            raise BadArgumentError(f"after is a {type(after).__name__}; pass a torch.cuda.Event")
        address, _, _, sms = like.launch
        super().__init__(
            like.native,
            like.heap,
            like.dropped,
            like.rank,
            like.ranks,
            like.device,
            like.caller,
            sms,
        )
        event = 0 if after is None else after.cuda_event  # Also 0 if it was never recorded.
        self.launch = (address, event, wait, sms)
        self.plans = like.plans
        self._stream = stream
        self._wait = wait
        self._switched = allocate_on_stream or event != 0
        if not self._switched:
            return
        self.vector = _for_stream(self.caller, self.vector)
        self.matrix = _for_stream(self.caller, self.matrix)
        self.strided = _for_stream(self.caller, self.strided)
        # Before anything is allocated or copied there. It also joins a graph's capture.
        if after is not None and event != 0:
            stream.wait_event(after)
        else:
            stream.wait_stream(self.caller)

    def open(self) -> None:
        if self._switched:
            torch.cuda.set_stream(self._stream)

    def keep(self, *tensors: Tensor | None) -> None:
        # A call that is waited for may run on the caller's stream, which in any case follows it.
        user = self.caller if self._wait else self._stream
        for tensor in tensors:
            if tensor is not None:
                tensor.record_stream(user)

    def done(self, *tensors: Tensor | None) -> torch.cuda.Event | None:
        self.keep(*tensors)
        return None if self._wait else self._stream.record_event()

    def join(self) -> None:
        """For a call that raised after a launch: its tensors are freed with nothing to await."""
        self.caller.wait_stream(self._stream)

    def close(self) -> None:
        """Gives the caller its stream back."""
        if self._switched:
            torch.cuda.set_stream(self.caller)


def _expect_plain(name: str, tensor: Tensor) -> None:
    if _torch.is_wrapper(tensor):
        raise BadArgumentError(
            f"{name} is a {type(tensor).__name__}, which holds its values elsewhere; pass a plain"
            " tensor, as from its to_local() or wait()"
        )


def _for_stream(user: torch.cuda.Stream, allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def allocate_and_record(*shape: Any) -> Tensor:
        tensor = allocate(*shape)
        tensor.record_stream(user)
        return tensor

    return allocate_and_record
