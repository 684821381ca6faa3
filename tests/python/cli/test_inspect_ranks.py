"""`shuttle-ep inspect` on what ranks really write: now, and in the first release."""

import contextlib
import io
import json
import os
import re
import socket
import threading
import time
from pathlib import Path

import pytest
import torch

import shuttle_ep
from shuttle_ep.cli.main import main
from tests.python.harness.rank import environment

STORED = Path(__file__).parents[1] / "data" / "dumps_version_1"  # Never to be written again.
LATE_SECONDS = 0.3


def inspect(folder):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["inspect", str(folder)]) == 0
    return [" ".join(line.split()) for line in printed.getvalue().splitlines()]


def connect(rank):
    return rank.communicator(staging_bytes=shuttle_ep.staging_bytes(rank.size, 4, 128, 1))


def round_trip(comm, hidden=64):
    """Each rank has its own number of tokens."""
    x = torch.ones(comm.rank + 1, hidden, dtype=torch.bfloat16, device=comm.device)
    ids = torch.zeros(len(x), 1, dtype=torch.int64, device=comm.device)
    got = comm.low_latency_dispatch(x, ids, num_experts=4, max_tokens=4)
    comm.low_latency_combine(got.x, got.handle, ids + 1.0)
    comm.synchronize()
    got = comm.dispatch(x, ids, num_experts=4)
    comm.combine(got.x, got.handle)
    comm.synchronize()


def save(comm, folder, waiting):
    """The watchdog takes a moment to notice that a wait has begun or ended."""
    deadline = time.monotonic() + 5
    while bool(json.loads(comm.dump())["waiting"]) != waiting and time.monotonic() < deadline:
        time.sleep(0.02)
    (folder / f"{comm.rank}.json").write_text(comm.dump())


def location():
    return f"(on {socket.gethostname()}, pid {os.getpid()})"


def straggle(rank, folder):
    with connect(rank) as comm:
        for step in range(10):  # The flight recorder forgets the first, which load kernels.
            rank.lag(2, LATE_SECONDS * (step >= 8))
            round_trip(comm)
        save(comm, folder, waiting=False)
        rank.gather()
    return location()


def test_a_straggler(pool, tmp_path):
    locations = pool.run(3, straggle, tmp_path)
    heading, finding, advice = inspect(tmp_path)
    assert re.fullmatch("Group [0-9a-f]{16}: dumps from 3 of 3 ranks", heading)
    waited = re.match(r"Straggler: rank 2 kept peers waiting for ([\d.]+) (m?s)", finding)
    assert float(waited[1]) / (1000 if waited[2] == "ms" else 1) > LATE_SECONDS
    assert advice.startswith(f"Start with rank 2 {locations[2]}")


def diverge(rank, folder):
    with environment(SHUTTLE_DUMP_DIR=folder), connect(rank) as comm:
        round_trip(comm)
        with pytest.raises(shuttle_ep.Error):
            round_trip(comm, hidden=128 if rank.index == 1 else 64)
        rank.gather()
    return location()


def test_a_mismatch(pool, tmp_path):
    locations = pool.run(3, diverge, tmp_path)
    _, diverged, blamed, *_, advice = inspect(tmp_path)
    assert diverged == (
        "Diverged: at call 6, rank 1 made a low-latency dispatch with hidden 128;"
        " ranks 0, 2 made a low-latency dispatch with hidden 64"
    )
    assert blamed.startswith("Blamed: rank 1, by ranks 0-2 (mismatch)")
    assert advice.startswith(f"Start with rank 1 {locations[1]}")


def hang(rank, folder):
    """All are dumped while the others wait for rank 0, which then comes after all."""
    with connect(rank) as comm:
        round_trip(comm)

        def watch():
            save(comm, folder, waiting=rank.index != 0)
            rank.gather()

        watcher = threading.Thread(target=watch)
        watcher.start()
        if rank.index == 0:
            watcher.join()
        round_trip(comm)
        watcher.join()


def test_a_hang_that_has_not_failed_yet(pool, tmp_path):
    pool.run(3, hang, tmp_path)
    _, awaited, behind, *_, advice = inspect(tmp_path)
    assert re.match("Awaited: rank 0, to .* a low-latency dispatch, by ranks 1-2", awaited)
    assert behind.startswith("Behind: rank 0 at call 5 (combine); furthest: ranks 1-2 at call 6")
    assert advice.startswith("Start with rank 0 ")


def test_stored_dumps_of_version_1():
    lines = inspect(STORED)
    starts = [
        "Group 0a13021ba216f382: dumps from 3 of 3 ranks",
        "Diverged: at call 6, rank 1 made a low-latency dispatch with hidden 128; ranks 0, 2 made",
        'Blamed: rank 1, by ranks 0-2 (mismatch): "rank 0: low-latency dispatch: the hidden size',
        "Start with rank 1 (on node0, pid 13485)",
        "Group 3b14cc2c045cd91d: dumps from 3 of 3 ranks",
        "Awaited: rank 0, to enter a low-latency dispatch, by ranks 1-2 for up to 65.0 ms",
        "Behind: rank 0 at call 5 (combine); furthest: ranks 1-2 at call 6",
        "Straggler: rank 0 kept peers waiting for 88.2 ms, most at call 6",
        "Start with rank 0 (on node0, pid 13484)",
    ]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts
