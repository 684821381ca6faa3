"""Expecting an error, whenever the back end reports it."""

import contextlib

import pytest

from shuttle_ep import Error
from tests.python.harness.rank import environment


def default_async_errors():
    """Workers turn them off. This gives the setting that users have."""
    return environment(SHUTTLE_ASYNC_ERRORS="")


@contextlib.contextmanager
def raises(code, culprit, *texts):
    with pytest.raises(Error) as caught:
        yield caught
    error = caught.value
    assert (error.code, error.culprit) == (code, culprit), (error.code, error.culprit, error)
    for text in texts:
        assert text in str(error), f"{text!r} is not in {str(error)!r}"


@contextlib.contextmanager
def fails(rank, end, code, culprit, *texts):
    """The CPU raises in the call. A GPU may leave that to whatever next looks at the failure."""
    with raises(code, culprit, f"shuttle: rank {rank.index}: ", *texts) as caught:
        yield caught
        if rank.on_gpu:
            end.settle()
