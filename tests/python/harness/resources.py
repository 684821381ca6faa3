"""What a process holds, for finding leaks."""

import contextlib
import gc
import os
from pathlib import Path

import torch

from tests.python.harness.rank import MIB

# Allocators keep a little. A leak in each of many cycles would be far more.
_SLACK = {"mappings": 24, "device bytes": 64 * MIB}


def resources(rank):
    """Device memory is that of the whole card, so ranks measure it while all stand still."""
    gc.collect()
    rank.synchronize()
    rank.gather()
    maps = Path("/proc/self/maps").read_text()
    used = {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "mappings": maps.count("\n"),
        "shared mappings": maps.count("memfd:shuttle"),
        "device bytes": -torch.cuda.mem_get_info()[0] if rank.on_gpu else 0,
    }
    rank.gather()
    return used


@contextlib.contextmanager
def leaks_nothing(rank):
    before = resources(rank)
    yield
    assert_no_growth(before, resources(rank))


def assert_no_growth(before, after):
    growth = {name: used - before[name] for name, used in after.items()}
    assert all(grown <= _SLACK.get(name, 0) for name, grown in growth.items()), growth
