"""Ranks that share a GPU are killed and stopped. Run this without MPS, where that harms nobody.

Processes then take turns on the GPU, and an exchange lasts milliseconds. Survivors go on from test
to test, and so from one communicator to the next with no reset.
"""

import contextlib
import ctypes
import functools
import json
import mmap
import os
import signal
import threading
import time

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import connect, connect_low_latency
from tests.python.harness.failures import default_async_errors, fails, raises
from tests.python.harness.graphs import replayable
from tests.python.harness.halts import FailureMode
from tests.python.harness.killable_pool import KillablePool
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.masks import MaskedLayer, connect_with_masks, masked_ranks
from tests.python.harness.network import split_into_nodes
from tests.python.harness.recovery import work_on
from tests.python.harness.reference import assert_same

pytestmark = pytest.mark.gpu

RANKS, VICTIM = 3, 2
WORKERS = 13  # Each test but the last uses one up.
LAYERS = 58
TIMEOUTS = {FailureMode.KILLED: 15, FailureMode.STOPPED: 2}
JOB_SECONDS = 25


@pytest.fixture(scope="module")
def shared_killable(pytestconfig):
    with KillablePool(pytestconfig.getoption("backend")) as killable:
        # All at once, they start CUDA and load its kernels.
        killable.run(killable.take(WORKERS), work_on)
        yield killable


@pytest.fixture
def killable(shared_killable, request):
    failures = request.session.testsfailed
    workers = shared_killable.take(RANKS)
    yield shared_killable
    if request.session.testsfailed > failures:
        for worker in workers:
            shared_killable.remove(worker)


def test_survivors_of_a_kill_between_dispatch_and_combine_go_on(killable):
    workers = killable.take(RANKS)
    *noticed, lost_at = killable.run(workers, combine_without_the_victim, seconds=JOB_SECONDS)
    replace_victim(killable, workers)
    assert max(noticed) - lost_at < 2


def combine_without_the_victim(rank):
    layer = Layer(rank, 256, experts=6)
    with connect(rank, "shuttle_ep", timeout=TIMEOUTS[FailureMode.KILLED]) as end:
        got = end.dispatch(*layer.arguments)
        end.settle()
        rank.gather()
        if rank.index == VICTIM:
            rank.report(time.time())
            FailureMode.KILLED.inject()
        with fails(rank, end, "timeout", VICTIM, "combine: ", FailureMode.KILLED.text(VICTIM)):
            end.combine(got.x, got.handle)
        noticed = time.time()
        layer.check_dispatch(got)
        assert_same(layer.x, layer.all_x[rank.index], "the input")
    return noticed


def test_a_decode_step_raises_before_its_tokens_reach_the_host(killable):
    workers = killable.take(RANKS)
    killable.run(workers, decode_without_the_victim, seconds=JOB_SECONDS)
    replace_victim(killable, workers)


def lose_the_victim(rank):
    rank.synchronize()
    rank.gather()
    if rank.index == VICTIM:
        rank.report()
        FailureMode.KILLED.inject()


def decode_without_the_victim(rank):
    layer, answers = LowLatencyLayer(rank, experts=6), []
    with (
        default_async_errors(),
        connect_low_latency(rank, "shuttle_ep", timeout=TIMEOUTS[FailureMode.KILLED]) as end,
    ):
        layer.run(end)[1].argmax(1).tolist()
        lose_the_victim(rank)
        with raises("timeout", VICTIM, FailureMode.KILLED.text(VICTIM)):
            answers.append(layer.run(end)[1].argmax(1).tolist())
    assert answers == []


def test_a_training_step_raises_before_anything_is_saved(killable, tmp_path):
    workers = killable.take(RANKS)
    killable.run(workers, train_without_the_victim, tmp_path, seconds=JOB_SECONDS)
    replace_victim(killable, workers)
    assert list(tmp_path.iterdir()) == []


def train_without_the_victim(rank, folder):
    def step(between):
        loss = model(layer.x.float(), layer.ids, layer.weights).sum()
        between()
        loss.backward()
        optimizer.step()
        return {name: value.cpu() for name, value in model.state_dict().items()}

    layer = Layer(rank, hidden=16, experts=RANKS)
    with (
        default_async_errors(),
        rank.communicator(timeout=TIMEOUTS[FailureMode.KILLED]) as comm,
    ):
        model = shuttle_ep.ExpertParallel(comm, [torch.nn.LayerNorm(16)], RANKS).to(rank.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step(lambda: None)
        with raises("timeout", VICTIM, FailureMode.KILLED.text(VICTIM)):
            torch.save(step(lambda: lose_the_victim(rank)), folder / f"rank{rank.index}.pt")


def test_a_process_that_cannot_be_told_is_ended(killable):
    workers = killable.take(RANKS)[-1:]
    killable.run(workers, wait_with_the_gil, seconds=JOB_SECONDS)
    assert killable.exit_status(workers[0], 15) == 70


def wait_with_the_gil(rank):
    layer = LowLatencyLayer(rank)
    layer.ids[0, 0] = layer.experts
    wait = ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize
    with default_async_errors(), connect_low_latency(rank, "shuttle_ep") as end:
        rank.report()
        rank.stall(0.1)
        layer.dispatch(end)
        wait()


def test_kernels_do_not_time_out_while_their_process_is_stopped(killable):
    """Rank 0 is stopped with a kernel that waits, and the others before they launch theirs."""
    workers = killable.take(RANKS)
    processes = killable.run(workers, wait_across_a_stop, seconds=JOB_SECONDS)
    time.sleep(0.2)
    for process in processes:
        os.kill(process, signal.SIGSTOP)
    time.sleep(3)
    for worker in workers:
        killable.resume(worker)
    killable.collect(workers, JOB_SECONDS)


def wait_across_a_stop(rank):
    layer = LowLatencyLayer(rank, experts=6).prepared()
    with connect_low_latency(rank, "shuttle_ep", timeout=1.5) as end:
        layer.run(end)
        rank.synchronize()
        rank.gather()
        results = layer.run(end) if rank.index == 0 else None
        rank.report(os.getpid())
        rank.await_resumption()
        results = results or layer.run(end)
        end.settle()
        layer.check(*results)


def test_a_rank_that_is_stopped_while_it_waits_is_named(killable):
    """Its kernel runs on and has waited the longest, but must not blame who was late."""
    workers = killable.take(4)
    killable.run(workers, come_after_the_last_rank_has_stopped, seconds=JOB_SECONDS)
    killable.remove(workers[3])


def come_after_the_last_rank_has_stopped(rank):
    layer = Layer(rank, 8, experts=8)
    with split_into_nodes(2), connect(rank, "shuttle_ep", timeout=3) as end:
        layer.round(end)
        rank.gather()
        if rank.index == 3:
            threading.Timer(1, lambda: (rank.report(None), FailureMode.STOPPED.inject())).start()
        else:
            time.sleep(1.5)
        with fails(rank, end, "timeout", 3, FailureMode.STOPPED.text(3)):
            end.dispatch(*layer.arguments)


def replace_victim(killable, workers):
    killable.remove(workers[VICTIM])
    killable.run(killable.take(RANKS), work_on, seconds=JOB_SECONDS)


@contextlib.contextmanager
def progress_file():
    """The path of a file in memory, with a page for each rank."""
    with open(os.memfd_create("progress_file"), "wb") as file:
        file.truncate(RANKS * mmap.PAGESIZE)
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


def progress_of(path, index):
    """int64 [2]: how many layers that rank has run, and how many of those were not exact."""
    words = mmap.PAGESIZE // 8
    pages = torch.from_file(path, shared=True, size=RANKS * words, dtype=torch.int64)
    return pages[index * words : index * words + 2], pages


@contextlib.contextmanager
def pinned_progress(rank, path):
    progress, pages = progress_of(path, rank.index)
    if rank.on_gpu:
        cudart = torch.cuda.cudart()
        torch.cuda.check_error(cudart.cudaHostRegister(pages.data_ptr(), pages.nbytes, 0))
    yield progress
    if rank.on_gpu:
        rank.synchronize()
        torch.cuda.check_error(cudart.cudaHostUnregister(pages.data_ptr()))


class Model:
    """A graph of 58 layers. After each it copies its counts to `progress`, in stream order."""

    def __init__(self, rank, end, progress, masks):
        # With three in turn, no staging buffer holds the same rows twice running.
        layers = [MaskedLayer(rank, seed=seed).prepared() for seed in range(3)]
        self.layers = [layers[depth % 3] for depth in range(LAYERS)]
        self._rank, self._end, self._progress, self._masks = rank, end, progress, masks
        self._counts = torch.zeros(2, dtype=torch.int64, device=rank.device)
        depths = iter([1] if rank.on_gpu else [])  # One layer is enough to load the kernels.
        rank.gather()
        self._replay = replayable(rank, lambda: self._run(next(depths, LAYERS)))
        self._counts.zero_()
        rank.synchronize()
        progress.zero_()
        rank.gather()

    def replay(self):
        results = [tensor.clone() for tensor in self._replay()]
        self._rank.synchronize()
        return results

    def begin(self, failure):
        """One healthy replay. Then all report, the victim from the middle of its second.

        Survivors report how long a replay takes, and the victim the moment of its loss.
        """
        start = time.monotonic()
        self.replay()
        seconds = time.monotonic() - start
        assert self._progress.tolist() == [LAYERS, 0], self._progress.tolist()
        if self._rank.index != VICTIM:
            self._rank.report(seconds)
            return
        injector = threading.Thread(target=self._inject_halfway, args=(failure,), daemon=True)
        injector.start()
        self.replay()
        injector.join()

    def _inject_halfway(self, failure):
        while self._progress[0].item() < LAYERS * 3 // 2:
            time.sleep(0.001)
        self._rank.report(time.time())
        failure.inject()

    def _run(self, depth):
        sums, flags, masks = [], [], []
        for layer in self.layers[:depth]:
            combined = layer.combine(self._end, layer.dispatch(self._end))
            self._counts[0].add_(1)
            self._counts[1].add_((combined.x != layer.result).any())
            self._progress.copy_(self._counts, non_blocking=True)
            if self._masks:
                sums.append(combined.x)
                flags.append(combined.incomplete)
                masks.append(self._end.masks())
        return [torch.stack(parts) for parts in (sums, flags, masks) if parts]


def assert_in_time(failure, reports, noticed):
    """A stopped rank's GPU finishes its replay, and the survivors have theirs to finish."""
    *replay_seconds, lost_at = reports
    seconds, replay = max(noticed) - lost_at, max(replay_seconds)
    print(f"A replay takes {replay:.2f} s. Survivors knew after {seconds:.2f} s.")
    assert seconds < failure.limit(TIMEOUTS[failure]) + replay * (
        1 if failure is FailureMode.KILLED else 2
    )


@pytest.mark.parametrize("failure", [FailureMode.KILLED, FailureMode.STOPPED], ids=str)
def test_a_graph_loop_that_polls_gets_the_error_and_goes_on(killable, failure):
    workers = killable.take(RANKS)
    with progress_file() as path:
        reports = killable.run(workers, replay_and_poll, path, failure, seconds=JOB_SECONDS)
        noticed = killable.collect(workers[:VICTIM], JOB_SECONDS)
    replace_victim(killable, workers)
    assert_in_time(failure, reports, noticed)


def replay_and_poll(rank, path, failure):
    os.environ.pop("SHUTTLE_EXIT_ON_GRAPH_FAULT", None)
    options = {"timeout": TIMEOUTS[failure], "exit_on_graph_fault": False}
    with (
        pinned_progress(rank, path) as progress,
        connect_low_latency(rank, "shuttle_ep", **options) as end,
    ):
        model = Model(rank, end, progress, masks=False)
        model.begin(failure)
        with fails(rank, end, "timeout", VICTIM, "low-latency", failure.text(VICTIM)):
            for _ in range(2):
                model.replay()
                end.settle()
        noticed = time.time()
        if rank.on_gpu:  # Here the later layers do run, and their count shows it.
            layers, wrong = progress.tolist()
            assert layers % LAYERS == 0 and wrong > 0, (layers, wrong)
    return noticed


@pytest.mark.parametrize(
    ("failure", "ranks_per_node"),
    [(FailureMode.KILLED, RANKS), (FailureMode.STOPPED, RANKS), (FailureMode.KILLED, 1)],
    ids=["killed", "stopped", "killed-across-nodes"],
)
def test_a_graph_loop_with_masks_stays_exact_over_the_live_experts(
    killable, failure, ranks_per_node
):
    workers = killable.take(RANKS)
    with progress_file() as path:
        job = (replay_with_masks, path, failure, ranks_per_node)
        reports = killable.run(workers, *job, seconds=JOB_SECONDS)
        noticed = killable.collect(workers[:VICTIM], JOB_SECONDS)
    replace_victim(killable, workers)
    assert_in_time(failure, reports, noticed)


def replay_with_masks(rank, path, failure, ranks_per_node):
    os.environ.pop("SHUTTLE_EXIT_ON_GRAPH_FAULT", None)  # A masked rank is no fault.
    with (
        split_into_nodes(ranks_per_node),
        pinned_progress(rank, path) as progress,
        connect_with_masks(rank, "shuttle_ep", timeout=TIMEOUTS[failure]) as end,
    ):
        model = Model(rank, end, progress, masks=True)
        model.begin(failure)
        replays = [(model.replay(), time.time()) for _ in range(2)]
        end.settle()

    @functools.cache
    def expected(layer, masked):
        return [tensor.cpu() for tensor in layer.without(masked)]

    history = []
    for results, ended in replays:
        on_host = [tensor.cpu() for tensor in results]
        for layer, combined, flags, masks in zip(model.layers, *on_host, strict=True):
            masked = tuple(masked_ranks(masks))
            result, incomplete = expected(layer, masked)
            assert_same(combined, result, f"the sum of layer {len(history)} without {masked}")
            assert_same(flags, incomplete, f"incomplete of layer {len(history)} without {masked}")
            history.append((masked, ended))
    lost = [masked for masked, _ in history]
    whole = lost.count(())
    assert lost == [()] * whole + [(VICTIM,)] * (len(lost) - whole), lost
    assert LAYERS // 3 < whole <= LAYERS, whole
    return history[whole][1]


def test_a_loop_that_only_replays_ends_with_status_70_before_any_later_work(killable, tmp_path):
    workers = killable.take(RANKS)
    with progress_file() as path:
        reports = killable.run(workers, only_replay, path, tmp_path, seconds=JOB_SECONDS)
        statuses = [killable.exit_status(worker, 10) for worker in workers[:VICTIM]]
        counts = [progress_of(path, index)[0].tolist() for index in range(VICTIM)]
    logs = [(tmp_path / f"stderr{index}").read_text() for index in range(VICTIM)]
    assert statuses == [70, 70], logs
    noticed = []
    for index, (layers, wrong) in enumerate(counts):
        assert LAYERS < layers <= 2 * LAYERS and wrong == 0, counts
        assert FailureMode.KILLED.text(VICTIM) in logs[index]
        assert (tmp_path / f"answers{index}").read_text() == "answer\n" * 20
        (file,) = tmp_path.glob(f"shuttle-*-rank{index}.json")
        dump = json.loads(file.read_text())
        assert (dump["fault"]["code"], dump["fault"]["culprit"]) == ("timeout", VICTIM), dump
        noticed.append(dump["time"])
    assert_in_time(FailureMode.KILLED, reports, noticed)


def only_replay(rank, path, folder):
    os.environ.pop("SHUTTLE_EXIT_ON_GRAPH_FAULT", None)
    os.environ["TMPDIR" if rank.index else "SHUTTLE_DUMP_DIR"] = str(folder)
    os.dup2(os.open(folder / f"stderr{rank.index}", os.O_WRONLY | os.O_CREAT), 2)
    with (
        open(folder / f"answers{rank.index}", "w") as answers,
        pinned_progress(rank, path) as progress,
        connect_low_latency(rank, "shuttle_ep", timeout=TIMEOUTS[FailureMode.KILLED]) as end,
    ):
        answers.write("answer\n" * 20)
        model = Model(rank, end, progress, masks=False)
        model.begin(FailureMode.KILLED)
        while True:
            model.replay()
