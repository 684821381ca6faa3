"""The links between two hosts go down, and come back."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shuttle_ep
from tests.python.harness.apis import connect_low_latency
from tests.python.harness.hosts import (
    CONTROL,
    RAILS,
    RANKS,
    RANKS_PER_HOST,
    NoNamespacesError,
    links_down,
    move_to,
    two_hosts,
)
from tests.python.harness.lag import Lag
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.masks import MaskedLayer, connect_with_masks
from tests.python.harness.rank import MIB, environment
from tests.python.harness.recovery import work_on

pytestmark = pytest.mark.lengthy

TIMEOUT = 2
NETWORKS = {"mesh": RAILS[0], "rails": ",".join(RAILS)}
CALLS, OPEN = {}, contextlib.ExitStack()


@pytest.fixture
def hosts(killable):
    try:
        with two_hosts() as names:
            yield names
            killable.kill()
    except NoNamespacesError as error:
        pytest.skip(f"network namespaces cannot be made here: {error}")


@pytest.mark.parametrize("links", [[CONTROL, *RAILS], RAILS], ids=["all-links", "data-links"])
def test_each_side_of_a_partition_names_or_masks_the_other(killable, hosts, links):
    workers = killable.take(RANKS)
    killable.run(workers, prepare, hosts)
    with links_down(hosts, links):
        reports = killable.run(workers, call_across_the_partition)
    problems = []
    for index, report in enumerate(reports):
        for name, (error, seconds) in report.items():
            flaws = [f"took {seconds:.2f} s"] * (seconds > TIMEOUT + 1)
            if error is not None:
                if error.code != "timeout" or error.culprit not in far_side(index):
                    flaws.append(f"{error.code} of rank {error.culprit}")
                if CONTROL in links and f"rank {error.culprit} is unresponsive" not in str(error):
                    flaws.append("another cause")
            problems += [f"{name}: {flaw}: {error}" for flaw in flaws]
    assert not problems, "\n".join(problems)
    killable.run(workers, start_again)


def far_side(index):
    return [peer for peer in range(RANKS) if peer // RANKS_PER_HOST != index // RANKS_PER_HOST]


def network(topology):
    return environment(
        SHUTTLE_TOPOLOGY=topology, SHUTTLE_NETWORK="libfabric", SHUTTLE_NIC=NETWORKS[topology]
    )


def prepare(rank, hosts):
    move_to(hosts[rank.index // RANKS_PER_HOST])
    for call in ("dispatch", "combine"):
        for topology, kind in (
            ("rails", Layer),
            ("rails", LowLatencyLayer),
            ("mesh", LowLatencyLayer),
        ):
            with network(topology):
                CALLS[topology, kind.__name__, call] = prepare_failure(rank, kind, call)
    for api in ("shuttle_ep", "deep_ep"):
        with network("mesh"):
            CALLS["masks", api] = prepare_masks(rank, api)


def prepare_failure(rank, kind, call):
    end = OPEN.enter_context(
        connect_low_latency(rank, "shuttle_ep", heap_bytes=MIB, timeout=TIMEOUT)
    )
    layer = kind(rank, 8, experts=8)
    layer.round(end)
    got = None
    if call == "combine":
        got = end.dispatch(*layer.arguments) if kind is Layer else layer.dispatch(end)

    def fail():
        with pytest.raises(shuttle_ep.Error, match=f"{call}: ") as caught:
            if got is None:
                layer.run(end)
            elif kind is Layer:
                end.combine(got.x, got.handle)
            else:
                layer.combine(end, got)
        return caught.value

    return end, fail


def prepare_masks(rank, api):
    end = OPEN.enter_context(connect_with_masks(rank, api, timeout=TIMEOUT))
    layers = [MaskedLayer(rank, seed=seed) for seed in range(2)]
    layers[0].expect(end, [])

    def go_on():
        layers[1].expect(end, far_side(rank.index), hook=api == "deep_ep")

    return end, go_on


def call_across_the_partition(rank):
    def timed(name):
        start = time.monotonic()
        return CALLS[name][1](), lag.fair_now(start) - start

    with Lag() as lag, ThreadPoolExecutor(len(CALLS)) as threads:
        report = dict(zip(CALLS, threads.map(timed, CALLS), strict=True))
        rank.gather()
        list(threads.map(lambda name: CALLS[name][0].close(), CALLS))
    return report


def start_again(rank):
    OPEN.close()
    with network("rails"):
        work_on(rank)
