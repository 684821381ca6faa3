"""What a rank can say of its last calls, in a dump and in its errors."""

import json
import os
import re
import socket
import threading
import time

import pytest

from tests.python.harness.apis import connect_low_latency
from tests.python.harness.failures import fails
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.masks import MaskedLayer, connect_with_masks
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment

pytestmark = pytest.mark.lengthy

ROUND = ["plan", "dispatch", "combine"]
LOW_LATENCY_ROUND = ["low-latency dispatch", "low-latency combine"]


def dump_of(end):
    return json.loads(end.comm.dump())


def dump_at_rest(end):
    """The watchdog takes a moment to see that a wait has ended."""
    deadline = time.monotonic() + 5
    while (dump := dump_of(end))["waiting"] and time.monotonic() < deadline:
        time.sleep(0.05)
    return dump


@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_a_dump_lists_the_calls_and_who_was_late_for_them(rank, ranks_per_node):
    tokens = (4, 0, 7, 1)
    normal = Layer(rank, tokens, 1024, topk=3, experts=12)
    decoding = LowLatencyLayer(rank, tokens, hidden=512, experts=8)
    with split_into_nodes(ranks_per_node), connect_low_latency(rank, "shuttle_ep") as end:
        assert dump_of(end)["calls"] == []
        for layer, late in ((normal, 1), (decoding, 3)):
            rank.gather()
            rank.lag(late, 0.6)
            layer.round(end)
        before, dump = time.time(), dump_at_rest(end)

    calls = dump.pop("calls")
    assert before - 0.01 <= dump.pop("time") <= time.time() + 0.01
    (group,) = set(rank.gather(dump.pop("group")))
    assert re.fullmatch("[0-9a-f]{16}", group)
    assert dump == {
        "version": 1,
        "rank": rank.index,
        "ranks": 4,
        "ranks_per_node": ranks_per_node,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "waiting": [],
        "masked": [],
        "fault": None,
    }, dump
    assert [call["call"] for call in calls] == ROUND + LOW_LATENCY_ROUND
    first = calls[0]["sequence"]
    assert [call["sequence"] for call in calls] == list(range(first, first + 5))
    assert len(set(rank.gather(first))) == 1
    assert [call["started_us"] for call in calls] == sorted(call["started_us"] for call in calls)
    assert all(call["tokens"] == tokens[rank.index] for call in calls), calls
    shapes = [(call["hidden"], call["dtype"], call["experts"], call["topk"]) for call in calls]
    assert shapes[1:] == [(1024, "bfloat16", 12, 3)] * 2 + [(512, "bfloat16", 8, 2)] * 2, shapes
    for call, late in ((calls[0], 1), (calls[3], 3)):
        if rank.index != late:
            assert 200_000 < call["waited_us"][str(late)] < 5_000_000, call


@on_ranks(2)
def test_a_dump_keeps_the_last_16_calls_of_each_mode(rank):
    normal, decoding = Layer(rank), LowLatencyLayer(rank)
    with connect_low_latency(rank, "shuttle_ep") as end:
        for layer in [normal] * 7 + [decoding] * 20:
            layer.run(end)
        end.settle()
        calls = dump_of(end)["calls"]
    assert [call["call"] for call in calls] == (ROUND * 7)[-16:] + LOW_LATENCY_ROUND * 8
    numbers = [call["sequence"] - calls[0]["sequence"] for call in calls]
    assert numbers == [*range(16), *range(40, 56)], numbers


@pytest.mark.parametrize("kind", [Layer, LowLatencyLayer])
@on_ranks(3)
def test_another_thread_sees_whom_a_call_is_waiting_for(rank, kind):
    def watch():
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline and not any(wait["seconds"] > 0.3 for wait in waits):
            waits[:] = [wait for wait in dump_of(end)["waiting"] if wait["rank"] == 2]
            time.sleep(0.02)
        rank.gather()

    layer, waits = kind(rank, experts=6), []
    with connect_low_latency(rank, "shuttle_ep") as end:
        watcher = threading.Thread(target=watch if rank.index < 2 else rank.gather)
        watcher.start()
        if rank.index == 2:
            watcher.join()
        layer.round(end)
        watcher.join()
        assert dump_at_rest(end)["waiting"] == []
    calls = ("plan", "dispatch") if kind is Layer else ("low-latency dispatch",)
    found = [(wait["call"] in calls, wait["phase"]) for wait in waits]
    assert found == [(True, "header")] * (rank.index < 2), waits


def files_of(folder, group):
    return {file.name: json.loads(file.read_text()) for file in folder.glob(f"*{group}*")}


@on_ranks(3)
def test_a_failure_writes_the_dump_and_quotes_the_last_calls(rank, tmp_path):
    normal, decoding = Layer(rank, experts=6), LowLatencyLayer(rank, experts=6)
    with environment(SHUTTLE_DUMP_DIR=tmp_path), connect_low_latency(rank, "shuttle_ep") as end:
        normal.round(end)
        group = dump_of(end)["group"]
        rank.gather()
        if rank.index == 2:
            end.close()
        else:
            with fails(rank, end, "timeout", 2) as caught:
                decoding.run(end)
            fault = dump_of(end)["fault"]
    rank.gather()
    files = files_of(tmp_path, group)
    assert sorted(files) == [f"shuttle-{group}-rank{index}.json" for index in (0, 1)], files
    if rank.index < 2:
        message, last_calls = str(caught.value).split("Last calls: ")
        assert all(text in last_calls for text in ("combine", "low-latency dispatch")), last_calls
        assert (fault["code"], fault["culprit"]) == ("timeout", 2)
        assert fault["message"].startswith(message.strip()), fault
        written = files[f"shuttle-{group}-rank{rank.index}.json"]
        assert written["fault"] == fault
        assert [call["call"] for call in written["calls"]][:4] == [*ROUND, "low-latency dispatch"]


@on_ranks(3)
def test_masking_a_lost_rank_writes_the_dump(rank, tmp_path):
    layer = MaskedLayer(rank)
    with (
        environment(SHUTTLE_DUMP_DIR=tmp_path),
        connect_with_masks(rank, "shuttle_ep", timeout=1) as end,
    ):
        layer.expect(end, [])
        group = dump_of(end)["group"]
        rank.gather()
        if rank.index < 2:
            layer.expect(end, [2])
            assert dump_of(end)["masked"] == [2]
        rank.gather()
    rank.gather()
    files = files_of(tmp_path, group)
    assert [(dump["masked"], dump["fault"]) for dump in files.values()] == [([2], None)] * 2, files
    for dump in files.values():
        waited = max(call["waited_us"].get("2", 0) for call in dump["calls"])
        assert waited > 500_000, dump


@on_ranks(2)
def test_a_folder_that_cannot_be_made_does_not_hide_the_error(rank, tmp_path):
    layer = Layer(rank)
    (tmp_path / "file").touch()
    layer.ids[0, 0] += 4 * rank.index
    with (
        environment(SHUTTLE_DUMP_DIR=tmp_path / "file" / "folder"),
        connect_low_latency(rank, "shuttle_ep") as end,
        fails(rank, end, "bad_expert_id", 1, "token 0 of rank 1"),
    ):
        layer.run(end)
