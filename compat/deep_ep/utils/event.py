"""The event that DeepEP's calls take and return."""

from collections.abc import Callable
from typing import Any

from deep_ep._C import EventHandle

__all__ = ["EventHandle", "EventOverlap"]


class EventOverlap:
    """An optional event. As a context, it makes the current stream wait on leaving.

    Attributes:
        event: None if the call was not asynchronous.
        extra_tensors: Whatever must stay alive as long as this object.
    """

    event: EventHandle | None = None
    extra_tensors: Any = None
    _hook: Callable[[], object] | None = None
    _release_on_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is None:
            raise AssertionError("shuttle: there is no event to wait for; pass async_finish=True")
        self.event.current_stream_wait()
        hook, self._hook = self._hook, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        if self._hook is not None:
            raise AssertionError("shuttle: a hook is already pending; wait for the event first")
        self._hook = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        if self.event is not None:
            self.current_stream_wait(release)
