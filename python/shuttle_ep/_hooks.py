"""Low-latency calls between their send and their receive."""

import contextlib
from collections.abc import Callable

from torch import Tensor

from shuttle_ep import _torch
from shuttle_ep._call import Call, Touched
from shuttle_ep._error import Error

# `Engine.receive`, which a call gets as its `hook` if it is only to send.
Receive = Callable[[int, Call], None]


class Hook:
    """The receive of a call that has only sent. Until then it keeps what the receive touches."""

    __slots__ = ("_call", "_receive", "_ticket", "_touched")

    def __init__(self, receive: Receive, ticket: int, call: Call, *tensors: Tensor | None) -> None:
        self._receive = receive
        self._ticket = ticket
        self._call = call
        self._touched = [(tensor, tensor.data_ptr()) for tensor in tensors if tensor is not None]

    def __call__(self) -> None:
        _expect_in_place(self._call, self._touched)
        self._receive(self._ticket, self._call)
        self._touched = []

    def __del__(self) -> None:
        if self._touched:  # The collector does not choose its moment, so the next call launches.
            self._call.dropped.append((self._ticket, self._call.launch, self._touched))


def discard_dropped(call: Call) -> None:
    """Completes the calls whose results were dropped unreceived, which would block the next."""
    if call.caller is not None and _torch.is_capturing():
        return
    while call.dropped:
        ticket, launch, touched = call.dropped.pop(0)
        _expect_in_place(call, touched)
        with contextlib.suppress(Error):  # If it matters, this call's own error says what helps.
            call.native.receive(ticket, False, launch)


def _expect_in_place(call: Call, touched: Touched) -> None:
    """The send has fixed the addresses, so a receive that has lost one can never run."""
    for tensor, address in touched:
        if tensor.data_ptr() != address:
            call.native.abort(True)
            raise Error(
                f"shuttle: rank {call.rank}: receive: the storage of a {list(tensor.shape)} tensor"
                " was freed or replaced after the send; keep it until the hook has run. This"
                " communicator cannot be used again.",
                "invalid_argument",
                call.rank,
            )
