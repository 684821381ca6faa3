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
from tests.python.harness.crew import Crew
from tests.python.harness.failures import fails, raises
from tests.python.harness.graphs import replayable
from tests.python.harness.halts import Fate
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.masks import MaskedLayer, connect_with_masks, masked_ranks
from tests.python.harness.network import split_into_nodes
from tests.python.harness.rank import environment
from tests.python.harness.recovery import work_on
from tests.python.harness.reference import assert_same

pytestmark = pytest.mark.gpu

RANKS, VICTIM = 3, 2
WORKERS = 13  # Each test but the last uses one up.
LAYERS = 58
TIMEOUTS = {Fate.KILLED: 15, Fate.STOPPED: 2}
JOB_SECONDS = 25


@pytest.fixture(scope="module")
def shared_crew(pytestconfig):
    with Crew(pytestconfig.getoption("backend")) as crew:
        crew.run(crew.take(WORKERS), work_on)  # All at once, they start CUDA and load its kernels.
        yield crew


@pytest.fixture
def crew(shared_crew, request):
    failures = request.session.testsfailed
    workers = shared_crew.take(RANKS)
    yield shared_crew
    if request.session.testsfailed > failures:
        for worker in workers:
            shared_crew.dismiss(worker)


def test_f24_survivors_of_a_kill_between_dispatch_and_combine_go_on(crew):
    workers = crew.take(RANKS)
    *noticed, lost_at = crew.run(workers, combine_without_the_victim, seconds=JOB_SECONDS)
    replace_victim(crew, workers)
    assert max(noticed) - lost_at < 2


def combine_without_the_victim(rank):
    layer = Layer(rank, 256, experts=6)
    with connect(rank, "shuttle_ep", timeout=TIMEOUTS[Fate.KILLED]) as end:
        got = end.dispatch(*layer.arguments)
        end.settle()
        rank.gather()
        if rank.index == VICTIM:
            rank.report(time.time())
            Fate.KILLED.strike()
        with fails(rank, end, "timeout", VICTIM, "combine: ", Fate.KILLED.text(VICTIM)):
            end.combine(got.x, got.handle)
        noticed = time.time()
        layer.check_dispatch(got)
        assert_same(layer.x, layer.all_x[rank.index], "the input")
    return noticed


def test_a_decode_step_raises_before_its_tokens_reach_the_host(crew):
    workers = crew.take(RANKS)
    crew.run(workers, decode_without_the_victim, seconds=JOB_SECONDS)
    replace_victim(crew, workers)


def lose_the_victim(rank):
    rank.synchronize()
    rank.gather()
    if rank.index == VICTIM:
        rank.report()
        Fate.KILLED.strike()


def decode_without_the_victim(rank):
    layer, answers = LowLatencyLayer(rank, experts=6), []
    with (
        environment(SHUTTLE_ASYNC_ERRORS=""),
        connect_low_latency(rank, "shuttle_ep", timeout=TIMEOUTS[Fate.KILLED]) as end,
    ):
        layer.run(end)[1].argmax(1).tolist()
        lose_the_victim(rank)
        with raises("timeout", VICTIM, Fate.KILLED.text(VICTIM)):
            answers.append(layer.run(end)[1].argmax(1).tolist())
    assert answers == []


def test_a_training_step_raises_before_anything_is_saved(crew, tmp_path):
    workers = crew.take(RANKS)
    crew.run(workers, train_without_the_victim, tmp_path, seconds=JOB_SECONDS)
    replace_victim(crew, workers)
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
        environment(SHUTTLE_ASYNC_ERRORS=""),
        rank.communicator(timeout=TIMEOUTS[Fate.KILLED]) as comm,
    ):
        model = shuttle_ep.ExpertParallel(comm, [torch.nn.LayerNorm(16)], RANKS).to(rank.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step(lambda: None)
        with raises("timeout", VICTIM, Fate.KILLED.text(VICTIM)):
            torch.save(step(lambda: lose_the_victim(rank)), folder / f"rank{rank.index}.pt")


def test_a_process_that_cannot_be_told_is_ended(crew):
    workers = crew.take(RANKS)[-1:]
    crew.run(workers, wait_with_the_gil, seconds=JOB_SECONDS)
    assert crew.exit_status(workers[0], 15) == 70


def wait_with_the_gil(rank):
    layer = LowLatencyLayer(rank)
    layer.ids[0, 0] = layer.experts
    wait = ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize
    with environment(SHUTTLE_ASYNC_ERRORS=""), connect_low_latency(rank, "shuttle_ep") as end:
        rank.report()
        rank.stall(0.1)
        layer.dispatch(end)
        wait()


def test_kernels_do_not_time_out_while_their_process_is_stopped(crew):
    """Rank 0 is stopped with a kernel that waits, and the others before they launch theirs."""
    workers = crew.take(RANKS)
    processes = crew.run(workers, wait_across_a_stop, seconds=JOB_SECONDS)
    time.sleep(0.2)
    for process in processes:
        os.kill(process, signal.SIGSTOP)
    time.sleep(3)
    for worker in workers:
        crew.resume(worker)
    crew.collect(workers, JOB_SECONDS)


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


def test_a_rank_that_is_stopped_while_it_waits_is_named(crew):
    """Its kernel runs on and has waited the longest, but must not blame who was late."""
    workers = crew.take(4)
    crew.run(workers, come_after_the_last_rank_has_stopped, seconds=JOB_SECONDS)
    crew.dismiss(workers[3])


def come_after_the_last_rank_has_stopped(rank):
    layer = Layer(rank, 8, experts=8)
    with split_into_nodes(2), connect(rank, "shuttle_ep", timeout=3) as end:
        layer.round(end)
        rank.gather()
        if rank.index == 3:
            threading.Timer(1, lambda: (rank.report(None), Fate.STOPPED.strike())).start()
        else:
            time.sleep(1.5)
        with fails(rank, end, "timeout", 3, Fate.STOPPED.text(3)):
            end.dispatch(*layer.arguments)


def replace_victim(crew, workers):
    crew.dismiss(workers[VICTIM])
    crew.run(crew.take(RANKS), work_on, seconds=JOB_SECONDS)


@contextlib.contextmanager
def gauges():
    """The path of a file in memory, with a page for each rank."""
    with open(os.memfd_create("gauges"), "wb") as file:
        file.truncate(RANKS * mmap.PAGESIZE)
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


def gauge_of(path, index):
    """int64 [2]: how many layers that rank has run, and how many of those were not exact."""
    words = mmap.PAGESIZE // 8
    pages = torch.from_file(path, shared=True, size=RANKS * words, dtype=torch.int64)
    return pages[index * words : index * words + 2], pages


@contextlib.contextmanager
def pinned_gauge(rank, path):
    gauge, pages = gauge_of(path, rank.index)
    if rank.on_gpu:
        cudart = torch.cuda.cudart()
        torch.cuda.check_error(cudart.cudaHostRegister(pages.data_ptr(), pages.nbytes, 0))
    yield gauge
    if rank.on_gpu:
        rank.synchronize()
        torch.cuda.check_error(cudart.cudaHostUnregister(pages.data_ptr()))


class Model:
    """A graph of 58 layers. After each it copies its counts to the gauge, in stream order."""

    def __init__(self, rank, end, gauge, masks):
        # With three in turn, no staging area holds the same rows twice running.
        layers = [MaskedLayer(rank, seed=seed).prepared() for seed in range(3)]
        self.layers = [layers[depth % 3] for depth in range(LAYERS)]
        self._rank, self._end, self._gauge, self._masks = rank, end, gauge, masks
        self._counts = torch.zeros(2, dtype=torch.int64, device=rank.device)
        depths = iter([1] if rank.on_gpu else [])  # One layer is enough to load the kernels.
        rank.gather()
        self._replay = replayable(rank, lambda: self._run(next(depths, LAYERS)))
        self._counts.zero_()
        rank.synchronize()
        gauge.zero_()
        rank.gather()

    def replay(self):
        results = [tensor.clone() for tensor in self._replay()]
        self._rank.synchronize()
        return results

    def begin(self, fate):
        """One healthy replay. Then all report, the victim from the middle of its second.

        Survivors report how long a replay takes, and the victim the moment of its loss.
        """
        start = time.monotonic()
        self.replay()
        seconds = time.monotonic() - start
        assert self._gauge.tolist() == [LAYERS, 0], self._gauge.tolist()
        if self._rank.index != VICTIM:
            self._rank.report(seconds)
            return
        striker = threading.Thread(target=self._strike_halfway, args=(fate,), daemon=True)
        striker.start()
        self.replay()
        striker.join()

    def _strike_halfway(self, fate):
        while self._gauge[0].item() < LAYERS * 3 // 2:
            time.sleep(0.001)
        self._rank.report(time.time())
        fate.strike()

    def _run(self, depth):
        sums, flags, masks = [], [], []
        for layer in self.layers[:depth]:
            combined = layer.combine(self._end, layer.dispatch(self._end))
            self._counts[0].add_(1)
            self._counts[1].add_((combined.x != layer.result).any())
            self._gauge.copy_(self._counts, non_blocking=True)
            if self._masks:
                sums.append(combined.x)
                flags.append(combined.incomplete)
                masks.append(self._end.masks())
        return [torch.stack(parts) for parts in (sums, flags, masks) if parts]


def assert_in_time(fate, reports, noticed):
    """A stopped rank's GPU finishes its replay, and the survivors have theirs to finish."""
    *replay_seconds, lost_at = reports
    seconds, replay = max(noticed) - lost_at, max(replay_seconds)
    print(f"A replay takes {replay:.2f} s. Survivors knew after {seconds:.2f} s.")
    assert seconds < fate.limit(TIMEOUTS[fate]) + replay * (1 if fate is Fate.KILLED else 2)


@pytest.mark.parametrize("fate", [Fate.KILLED, Fate.STOPPED], ids=str)
def test_a_graph_loop_that_polls_gets_the_error_and_goes_on(crew, fate):
    workers = crew.take(RANKS)
    with gauges() as path:
        reports = crew.run(workers, replay_and_poll, path, fate, seconds=JOB_SECONDS)
        noticed = crew.collect(workers[:VICTIM], JOB_SECONDS)
    replace_victim(crew, workers)
    assert_in_time(fate, reports, noticed)


def replay_and_poll(rank, path, fate):
    os.environ.pop("SHUTTLE_EXIT_ON_GRAPH_FAULT", None)
    options = {"timeout": TIMEOUTS[fate], "exit_on_graph_fault": False}
    with (
        pinned_gauge(rank, path) as gauge,
        connect_low_latency(rank, "shuttle_ep", **options) as end,
    ):
        model = Model(rank, end, gauge, masks=False)
        model.begin(fate)
        with fails(rank, end, "timeout", VICTIM, "low-latency", fate.text(VICTIM)):
            for _ in range(2):
                model.replay()
                end.settle()
        noticed = time.time()
        if rank.on_gpu:  # Here the later layers do run, and the gauge shows it.
            layers, wrong = gauge.tolist()
            assert layers % LAYERS == 0 and wrong > 0, (layers, wrong)
    return noticed


@pytest.mark.parametrize(
    ("fate", "ranks_per_node"),
    [(Fate.KILLED, RANKS), (Fate.STOPPED, RANKS), (Fate.KILLED, 1)],
    ids=["killed", "stopped", "killed-across-nodes"],
)
def test_f25_a_graph_loop_with_masks_stays_exact_over_the_live_experts(crew, fate, ranks_per_node):
    workers = crew.take(RANKS)
    with gauges() as path:
        job = (replay_with_masks, path, fate, ranks_per_node)
        reports = crew.run(workers, *job, seconds=JOB_SECONDS)
        noticed = crew.collect(workers[:VICTIM], JOB_SECONDS)
    replace_victim(crew, workers)
    assert_in_time(fate, reports, noticed)


def replay_with_masks(rank, path, fate, ranks_per_node):
    os.environ.pop("SHUTTLE_EXIT_ON_GRAPH_FAULT", None)  # A masked rank is no fault.
    with (
        split_into_nodes(ranks_per_node),
        pinned_gauge(rank, path) as gauge,
        connect_with_masks(rank, "shuttle_ep", timeout=TIMEOUTS[fate]) as end,
    ):
        model = Model(rank, end, gauge, masks=True)
        model.begin(fate)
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


def test_a_loop_that_only_replays_ends_with_status_70_before_any_later_work(crew, tmp_path):
    workers = crew.take(RANKS)
    with gauges() as path:
        reports = crew.run(workers, only_replay, path, tmp_path, seconds=JOB_SECONDS)
        statuses = [crew.exit_status(worker, 10) for worker in workers[:VICTIM]]
        counts = [gauge_of(path, index)[0].tolist() for index in range(VICTIM)]
    logs = [(tmp_path / f"stderr{index}").read_text() for index in range(VICTIM)]
    assert statuses == [70, 70], logs
    noticed = []
    for index, (layers, wrong) in enumerate(counts):
        assert LAYERS < layers <= 2 * LAYERS and wrong == 0, counts
        assert Fate.KILLED.text(VICTIM) in logs[index]
        assert (tmp_path / f"answers{index}").read_text() == "answer\n" * 20
        (file,) = tmp_path.glob(f"shuttle-*-rank{index}.json")
        dump = json.loads(file.read_text())
        assert (dump["fault"]["code"], dump["fault"]["culprit"]) == ("timeout", VICTIM), dump
        noticed.append(dump["time"])
    assert_in_time(Fate.KILLED, reports, noticed)


def only_replay(rank, path, folder):
    os.environ.pop("SHUTTLE_EXIT_ON_GRAPH_FAULT", None)
    os.environ["TMPDIR" if rank.index else "SHUTTLE_DUMP_DIR"] = str(folder)
    os.dup2(os.open(folder / f"stderr{rank.index}", os.O_WRONLY | os.O_CREAT), 2)
    with (
        open(folder / f"answers{rank.index}", "w") as answers,
        pinned_gauge(rank, path) as gauge,
        connect_low_latency(rank, "shuttle_ep", timeout=TIMEOUTS[Fate.KILLED]) as end,
    ):
        answers.write("answer\n" * 20)
        model = Model(rank, end, gauge, masks=False)
        model.begin(Fate.KILLED)
        while True:
            model.replay()
