"""What `ElasticBuffer` and both modes of `Buffer` share."""

import os

import torch
from torch import Tensor

from deep_ep._C import EventHandle
from deep_ep.buffers._runtime import Runtime
from deep_ep.utils.event import EventOverlap
from shuttle_ep import Error
from shuttle_ep._interop import Activity, Engine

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
        return self._engine.shared_stream()

    def _drop_scratch(self) -> None:
        """Frees what the buffer has allocated beside its engine."""

    def _assertion(self, activity: Activity, problem: str) -> Exception:
        """Refuses a call where DeepEP's check is in Python, and so raises AssertionError."""
        error = self._engine.refusal(activity, problem)
        return AssertionError(str(error)) if isinstance(error, Error) else error


def unless_set(variable: str, asked: int) -> int | None:
    """None leaves it to the variable, by which users override a framework's choice."""
    return None if os.environ.get(variable, "").strip() else asked


def event_of(done: torch.cuda.Event | None, asynchronous: bool, *operands: object) -> EventOverlap:
    """What a call returns. Neither class's constructor is needed, and a call is quicker without."""
    overlap = EventOverlap.__new__(EventOverlap)
    if asynchronous:
        overlap.event = EventHandle.__new__(EventHandle)
        overlap.event._event, overlap.extra_tensors = done, operands or None
    elif done is not None:  # It ran on the communication stream all the same.
        done.wait()
    return overlap
