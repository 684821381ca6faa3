"""What `ElasticBuffer` and both modes of `Buffer` share."""

import os

import torch
from torch import Tensor

from deep_ep._C import EventHandle
from deep_ep.buffers._runtime import Runtime
from deep_ep.utils.event import EventOverlap
from shuttle_ep import Dispatched, Error, LowLatencyDispatched
from shuttle_ep._engine import Engine
from shuttle_ep._error import BadArgumentError

Payload = Tensor | tuple[Tensor, Tensor]


class BufferBase:
    _engine: Engine
    explicitly_destroy: bool
    runtime: Runtime | None

    def destroy(self) -> None:
        if not self.explicitly_destroy:
            raise AssertionError(
                f"shuttle: rank {self._engine.rank}: destroy: this buffer destroys itself;"
                " create it with explicitly_destroy=True"
            )
        if self.runtime is not None:
            self.runtime._available = False
        self.runtime = None
        self._drop_scratch()
        self._engine.close()

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """None on the CPU."""
        return self._engine.stream

    def _drop_scratch(self) -> None:
        """Frees what the buffer has allocated beside its engine."""

    def _refusal(self, activity: str, problem: str) -> Exception:
        """The error for a call that cannot be made. Peers are told."""
        return self._engine.failure(activity, BadArgumentError(problem))

    def _assertion(self, activity: str, problem: str) -> Exception:
        """The same, where DeepEP's check is in Python and so raises AssertionError."""
        error = self._refusal(activity, problem)
        return AssertionError(str(error)) if isinstance(error, Error) else error


def unless_set(variable: str, asked: int) -> int | None:
    """None leaves it to the variable, by which users override a framework's choice."""
    return None if os.environ.get(variable, "").strip() else asked


def split_payload(x: Payload) -> tuple[Tensor, Tensor | None]:
    """The data and the scales. Anything but a pair goes on as data, to be checked as such."""
    if isinstance(x, (tuple, list)) and len(x) == 2:
        return x[0], x[1]
    return x, None


def payload_of(got: Dispatched | LowLatencyDispatched) -> Payload:
    return got.x if got.scales is None else (got.x, got.scales)


def event_of(done: torch.cuda.Event | None, async_finish: bool, *operands: object) -> EventOverlap:
    if not async_finish:
        return EventOverlap()
    return EventOverlap(EventHandle._of(done), operands or None)
