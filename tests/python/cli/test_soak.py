"""`shuttle-ep soak` passes on the library as it is, and fails on each fault that is planted."""

import contextlib
import io
import itertools
import mmap
import os
import re
import threading
import time
from random import Random
from unittest import mock

import pytest
import torch

from shuttle_ep import Communicator, Error
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.formats import FORMATS
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.main import main
from shuttle_ep.cli.soak import kills, resources
from shuttle_ep.cli.soak.rounds import Rounds
from shuttle_ep.cli.soak.sequence import RoundSequence, staging_bytes
from shuttle_ep.cli.soak.series import Shape
from shuttle_ep.cli.soak.verifier import Verifier
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment
from tests.python.harness.reference import bits

pytestmark = pytest.mark.lengthy

cpu_only = pytest.mark.skipif("config.getoption('backend') == 'cuda'", reason="kills CPU ranks")


def after(method, action):
    """Calls `action(comm, result)` whenever that method of a communicator has returned."""
    real = getattr(Communicator, method)

    def call(comm, *arguments, **keywords):
        result = real(comm, *arguments, **keywords)
        action(comm, result)
        return result

    return mock.patch.object(Communicator, method, call)


def spoil_rank_1(comm, result):
    if comm.rank == 1:
        result.x[-1:, -1:] += 1


@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_rounds_of_both_modes_are_exact_and_all_are_made(rank, ranks_per_node):
    calls = []
    with (
        environment(SHUTTLE_RANKS_PER_NODE=ranks_per_node, SHUTTLE_NETWORK="wire"),
        after("combine", lambda comm, _: calls.append(comm)),
        after("low_latency_combine", lambda *_: calls.append(None)),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        assert Rounds(210, 60, 4, seed=ranks_per_node)(LocalRanks([rank.group], False))
    if not rank.on_gpu:  # There a graph repeats them.
        assert (calls.count(None), len(calls)) == (210, 270)
    assert len(set(calls) - {None}) == 2
    for rounds in ("210 of 210 low-latency", "60 of 60 throughput"):
        line = rf"{rounds} rounds in .* a second\); [1-9][\d,]+ elements compared, none wrong"
        assert bool(re.search(line, printed.getvalue())) == (rank.index == 0)


@pytest.mark.parametrize("method", ["low_latency_combine", "combine"])
@on_ranks(2)
def test_a_wrong_element_on_one_rank_stops_all(rank, method):
    job, local_ranks = Rounds(20, 20, 2, seed=0), LocalRanks([rank.group], False)
    with after(method, spoil_rank_1), contextlib.redirect_stdout(io.StringIO()):
        if rank.index == 0:
            with pytest.raises(WrongResultError, match=r"rank 1: \S+ rounds 1 to 20 .*: combine"):
                job(local_ranks)
        else:
            assert not job(local_ranks)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(True, 8, 256, 5, 3, "fp8"),
        Shape(True, 8, 24, 5, 3, None),
        Shape(False, 8, 256, 5, 3, "fp8"),
        Shape(False, 8, 24, 5, 3, None, alignment=4),
    ],
    ids=["low-latency FP8", "low-latency BF16", "rank-major FP8", "expert-major BF16"],
)
@on_ranks(2)
def test_one_flipped_bit_in_any_result_is_counted_once(rank, shape):
    with rank.communicator(staging_bytes=staging_bytes(2, 2)) as comm:
        sequence = RoundSequence(Random(0), [comm], [shape], 12)
        sequence.draw()
        (results,) = sequence.run()
        comm.synchronize()

    def faults():
        verifier = Verifier(rank.device)
        sequence.compare([results], verifier, "")
        return [fault.rpartition("): ")[2] for fault in verifier.collect()[1]]

    assert {"x", "source_tokens", "counts", "combine"} <= set(results)
    assert ("scales" in results) == (shape.format is not None)
    for name, tensor in results.items():
        index = [size - 1 for size in tensor.shape]
        if shape.low_latency and name in ("x", "scales", "source_tokens"):
            index[:2] = results["counts"].nonzero()[-1].tolist()
            index[2] = int(results["counts"][index[0], index[1]]) - 1
        integers = bits(tensor) if tensor.is_floating_point() else tensor
        assert faults() == []
        integers[tuple(index)] ^= 1
        assert faults() == [f"{name} is wrong in 1 of its elements"]
        integers[tuple(index)] ^= 1


@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_every_kind_of_combine_is_exact_and_no_other_kind_passes_for_it(rank, ranks_per_node):
    kinds = itertools.product((None, 4), (False, True), (False, True))
    with (
        environment(SHUTTLE_RANKS_PER_NODE=ranks_per_node, SHUTTLE_NETWORK="wire"),
        rank.communicator() as comm,
    ):
        for alignment, factors, partial_sums in kinds:
            shape = Shape(False, 16, 64, 13, 6, None, alignment, factors, partial_sums)
            assert faults_of(comm, shape) == [], shape
            if factors:
                with overriding("combine", partial_sums=not partial_sums):
                    assert faults_of(comm, shape) == ["combine"], shape


@pytest.mark.parametrize("format", FORMATS)
@on_ranks(2)
def test_each_format_is_exact_on_the_way_with_either_order_of_scales(rank, format):
    with rank.communicator() as comm:
        for alignment, by_column in itertools.product((None, 4), (False, True)):
            options = {"quantizes": True, "column_major_scales": by_column}
            shape = Shape(False, 8, 1024, 5, 3, format, alignment, **options)
            assert faults_of(comm, shape) == [], shape
        other = {"format": "fp8_power_of_two" if format == "fp8" else "fp8"}
        if format == "nvfp4":
            other = {"global_scale": torch.ones(1, device=rank.device)}
        with overriding("dispatch", **other):
            assert {"x", "scales"} <= set(faults_of(comm, shape))


@on_ranks(2)
def test_low_latency_formats_layouts_and_gates_are_exact_and_a_bf16_combine_is_not_fp8(rank):
    kinds = zip(("column_major", "row_major", "tiled"), (None, "expert", "block"), strict=True)
    with rank.communicator(staging_bytes=staging_bytes(2, 2)) as comm:
        for (layout, gate), format in itertools.product(kinds, ("mxfp8", "nvfp4")):
            shape = Shape(True, 16, 96, 5, 3, format, scale_layout=layout, gate=gate)
            assert faults_of(comm, shape) == [], shape
        shape = Shape(True, 8, 256, 5, 3, None, combine_format="fp8", gate="block")
        assert faults_of(comm, shape) == []
        with overriding("low_latency_combine", format=None):
            assert faults_of(comm, shape) == ["combine"]


@pytest.mark.parametrize("alignment", [None, 4], ids=["rank-major", "expert-major"])
@on_ranks(2)
def test_dropped_rows_are_exact_and_a_wrong_flag_or_row_is_noticed(rank, alignment):
    shape, flags = Shape(False, 8, 24, 5, 3, None, alignment, max_rows=9), []
    with rank.communicator() as comm:
        with after("dispatch", lambda _, got: flags.append(bool(got.handle.overflowed))):
            assert faults_of(comm, shape) == []
        assert any(flags)
        with after("dispatch", lambda _, got: got.handle.overflowed.zero_()):
            assert faults_of(comm, shape) == ["overflowed"]
        with after("dispatch", lambda _, got: got.x[0].add_(1)):
            assert "x" in faults_of(comm, shape)


def overriding(method, **keywords):
    real = getattr(Communicator, method)

    def call(*arguments, **given):
        return real(*arguments, **given | keywords)

    return mock.patch.object(Communicator, method, call)


def faults_of(comm, shape):
    """The names of the results that are wrong in a few rounds."""
    sequence, verifier = RoundSequence(Random(0), [comm], [shape], 8), Verifier(comm.device)
    sequence.draw()
    sequence.compare(sequence.run(), verifier, "")
    return [re.search(r"\): (.*) (is wrong|has shape)", one)[1] for one in verifier.collect()[1]]


@on_ranks(2)
def test_each_draw_changes_the_values_and_the_routing(rank):
    with rank.communicator(staging_bytes=staging_bytes(2, 2)) as comm:
        sequence = RoundSequence(Random(0), [comm], [Shape(True, 8, 24, 5, 3, None)], 12)
        sequence.draw()
        (stale,) = sequence.run()
        sequence.draw()
        verifier = Verifier(rank.device)
        sequence.compare([stale], verifier, "")
        faults = " ".join(verifier.collect()[1])
    assert all(f"{name} is wrong" in faults for name in stale)


@cpu_only
def test_the_command_runs_all_three_parts(capfd):
    flags = "--ranks 2 --low-latency-rounds 30 --throughput-rounds 20 --kills 2"
    status = main(["soak", *flags.split()])
    printed = capfd.readouterr()
    assert (status, printed.err) == (0, "")
    for text in ("30 of 30 low-latency", "20 of 20 throughput", "2 of 2 kills", "Nothing was"):
        assert text in printed.out


@cpu_only
def test_survivors_go_on_with_a_replacement_after_each_kill(capsys):
    with mock.patch.object(kills, "_Worker", wraps=kills._Worker) as started:
        assert main(["soak", "--kills", "4"]) == 0
    assert started.call_count == 4 + 3
    printed = capsys.readouterr().out
    assert "4 of 4 kills among 4 CPU ranks" in printed
    assert "rounds" not in printed


def leak(make):
    kept = []
    return after("close", lambda *_: kept.append(make()))


def on_error(action):
    real = RoundSequence.run

    def run(sequence):
        try:
            return real(sequence)
        except Error as error:
            action(error)
            raise

    return mock.patch.object(RoundSequence, "run", run)


def sleeping_thread():
    threading.Thread(target=time.sleep, args=(60,), daemon=True).start()


@contextlib.contextmanager
def shortened(limit, seconds, plant):
    with mock.patch.object(kills, limit, seconds), plant:
        yield


PLANTED = {
    "its descriptors grew": lambda _: leak(lambda: os.dup(0)),
    "its threads grew": lambda _: leak(sleeping_thread),
    "its bytes of shared memory grew": lambda _: leak(lambda: mmap.mmap(-1, 4096)),
    "shuttle-0' behind": lambda folder: leak((folder / "shuttle-0").touch),
    "blaming rank -1": lambda _: on_error(lambda error: setattr(error, "culprit", -1)),
    "had 0 s to name": lambda _: shortened("_PROMISED_SECONDS", 0, contextlib.nullcontext()),
    "hung for 1 s": lambda _: shortened("_HUNG_SECONDS", 1, on_error(lambda _: time.sleep(60))),
    "ended by itself": lambda _: on_error(lambda _: os._exit(0)),
    "combine is wrong": lambda _: after("combine", lambda _, result: result.x.add_(1)),
}


@cpu_only
@pytest.mark.parametrize("message", PLANTED)
def test_kills_notice_a_planted_fault(message, capsys, monkeypatch, tmp_path):
    """Forked ranks inherit the plant."""
    monkeypatch.setattr(resources, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(resources, "_SETTLING_SECONDS", 0.05)
    count = "50" if "wrong" in message else "2"  # A kill may come before any call has returned.
    with PLANTED[message](tmp_path):
        assert main(["soak", "--ranks", "2", "--kills", count]) == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert "Nothing was" not in printed.out


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [("--ranks 1", {}), ("", {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"})],
    ids=["one rank", "torchrun"],
)
def test_kills_need_ranks_of_their_own(arguments, variables, capsys):
    with environment(**variables):
        assert main(["soak", "--kills", "1", *arguments.split()]) == 2
    assert "pass --ranks 2 or more, without torchrun" in capsys.readouterr().err
