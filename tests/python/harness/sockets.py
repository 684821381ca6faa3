"""The descriptors and sockets of this process."""

import contextlib
import os
from pathlib import Path

LOOPBACK = "0100007F"  # As the kernel lists it.


def descriptors():
    """What each of this process's descriptors is."""
    found = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # That of the listing itself.
            found[int(path.name)] = os.readlink(path)
    return found


def own_sockets(table):
    """The rows of the kernel's table that are this process's."""
    inode, held = 6 if table == "unix" else 9, set(descriptors().values())
    rows = [line.split() for line in Path("/proc/self/net", table).read_text().splitlines()[1:]]
    return [row for row in rows if f"socket:[{row[inode]}]" in held]


def loopback_address(row):
    host, port = row[1].split(":")
    assert host == LOOPBACK, host
    return "127.0.0.1", int(port, 16)
