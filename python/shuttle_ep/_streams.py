"""Streams that no other code in the process is on.

PyTorch's own come from a pool of 32, and two communicators on one would wait for each other. These
live for ever, as a stream that tensors have been recorded on must.
"""

import collections
import functools

import torch

from shuttle_ep import _native

_unused: dict[torch.device, list[torch.cuda.Stream]] = collections.defaultdict(list)


def take(device: torch.device) -> torch.cuda.Stream:
    """A communication stream on `device`, which must be the current one."""
    try:
        return _unused[device].pop()
    except IndexError:
        return torch.cuda.ExternalStream(_native.create_stream(-1), device)


def give_back(stream: torch.cuda.Stream) -> None:
    _unused[stream.device].append(stream)


@functools.cache
def idle(device: torch.device) -> torch.cuda.Stream:
    """One that never runs anything."""
    return torch.cuda.ExternalStream(_native.create_stream(0), device)
