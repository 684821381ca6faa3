"""Python's part in telling a thread that a call has failed on the GPU after it returned."""

import concurrent.futures.thread
import contextlib
import functools
import gc
import io
import sys
import threading

from shuttle_ep import _native
from shuttle_ep._error import Error


def raiser_of(error: Error) -> type[Error]:
    """A class that makes copies of `error`. Python can make only a class pending in a thread."""

    def copy(raiser: type[Error], *_: object) -> Error:
        made = Error(str(error), error.code, error.culprit)
        made._raiser = raiser
        return made

    # Python ignores an exception that strikes in a finalizer, and the results would flow on. The
    # hook has no Python frame, or the second attempt would strike in it.
    if getattr(sys.unraisablehook, "func", None) is not _native.raise_again_if_ignored:
        sys.unraisablehook = functools.partial(_native.raise_again_if_ignored, sys.unraisablehook)
    return type("Error", (Error,), {"__new__": copy})


def main_and_idle_threads() -> tuple[int | None, list[int]]:
    """The idle ones are an executor's. An exception there would reach nobody, and lose a task."""
    waits_for_work = concurrent.futures.thread._worker.__code__
    frames = sys._current_frames()
    idle = [thread for thread, frame in frames.items() if frame.f_code is waits_for_work]
    return threading.main_thread().ident, idle


def flush_files() -> None:
    """For a process that is about to end without its exit handlers."""
    gc.unfreeze()  # Servers freeze what they have made at start-up, which hides it.
    for file in gc.get_objects():
        if issubclass(type(file), io.IOBase):
            with contextlib.suppress(Exception):  # It may be closed, or be anybody's subclass.
                file.flush()
