"""With masks, a rank is killed or stopped at each point in a round, and the others go on."""

import contextlib
import functools
import time

import pytest

from tests.python.harness import rounds
from tests.python.harness.halts import ANYWHERE, FailureMode, lose_last_rank
from tests.python.harness.lag import Lag
from tests.python.harness.masks import MaskedLayer, Step, connect_with_masks, masked_ranks
from tests.python.harness.network import split_into_nodes

# On one node: how many calls the survivors finish with the victim, which has sent its part of them.
WHOLE_CALLS = {
    rounds.BEFORE_DISPATCH: 0,
    rounds.IN_DISPATCH: 0,
    rounds.AFTER_DISPATCH_SEND: 1,
    rounds.IN_DISPATCH_RECEIVE: 1,
    rounds.BEFORE_COMBINE: 1,
    rounds.IN_COMBINE: 1,
    rounds.AFTER_COMBINE_SEND: 2,
    rounds.IN_COMBINE_RECEIVE: 2,
    ANYWHERE: None,
}
STEPS = 4  # With these the survivors use each staging buffer twice.
RANDOM_STEPS = 40  # The random moment is likely to fall in these, and cannot come later.
DECODERS, OPEN = [], contextlib.ExitStack()


@pytest.mark.parametrize("failure", [FailureMode.KILLED, FailureMode.STOPPED], ids=str)
@pytest.mark.parametrize(
    ("ranks", "ranks_per_node"), [(3, 3), (4, 2), (3, 1)], ids=["one-node", "mesh", "nodes-of-one"]
)
def test_a_lost_rank_is_masked_in_the_same_call(killable, ranks, ranks_per_node, failure):
    timeout = 30 if failure is FailureMode.KILLED else 2
    *survivors, victim = workers = killable.take(ranks)
    *reports, lost_at = killable.run(
        workers, lose_one, ranks_per_node, failure, timeout, seconds=120
    )
    for report in reports:
        for (point, whole), calls in zip(WHOLE_CALLS.items(), report, strict=True):
            masks = [masked for masked, _, _ in calls]
            found = masks.count([])
            assert masks[found:] == [[ranks - 1]] * (len(masks) - found), (point, masks)
            if whole is not None:  # Across nodes, what the victim sent may not have left it.
                assert found == whole or (found < whole and ranks_per_node < ranks), (point, masks)
            waits = [ended - max(started, lost_at) for _, started, ended in calls[found:]]
            assert waits[0] < failure.limit(timeout) and max(waits[1:]) < 1.5, (point, waits)

    if failure is FailureMode.KILLED:
        killable.run(survivors, go_on)
    else:  # It wakes and writes while the others are in their calls.
        killable.resume(victim)
        killable.run(survivors, go_on)
        for point, calls in zip(WHOLE_CALLS, killable.collect([victim])[0], strict=True):
            assert calls[-1][0] == list(range(ranks - 1)), (point, calls)
        killable.run(workers, rejoin)


class Decoder:
    """The steps on one communicator, each of which is checked against the masks that it leaves."""

    def __init__(self, rank, end, turn):
        fp8 = (None, "plain", None, "ue8m0")[turn % 4]
        self.layers = [MaskedLayer(rank, 16, max_tokens=16, fp8=fp8, seed=n) for n in range(3)]
        self.end, self.hook, self.steps = end, turn % 3 == 0, 0

    def expect(self, masked):
        self._next_layer().expect(self.end, masked, hook=self.hook)

    def run(self, lag, halt):
        """Gives each call's masks, start and end."""
        calls = []
        for steps_left in range(STEPS + RANDOM_STEPS * (halt.point == ANYWHERE), 0, -1):
            if steps_left == STEPS:
                halt.at(ANYWHERE)
            layer, started = self._next_layer(), time.monotonic()
            got = rounds.low_latency_dispatch(self.end, layer, halt, self.hook)
            masks, dispatched, between = self.end.masks(), lag.fair_now(started), time.monotonic()
            combined = rounds.low_latency_combine(self.end, layer, got, halt, self.hook)
            step, ended = Step(got, masks, combined, self.end.masks()), lag.fair_now(between)
            first, second = layer.check_step(step)
            calls += [(first, started, dispatched), (second, between, ended)]
        return calls

    def _next_layer(self):
        self.steps += 1
        return self.layers[self.steps % len(self.layers)]


def lose_one(rank, ranks_per_node, failure, timeout):
    with split_into_nodes(ranks_per_node):
        for turn in range(len(WHOLE_CALLS)):
            api = ("shuttle_ep", "deep_ep")[turn % 2]
            end = OPEN.enter_context(connect_with_masks(rank, api, 16, timeout=timeout))
            DECODERS.append(Decoder(rank, end, turn))
            rank.gather()
            DECODERS[-1].expect([])
    with Lag() as lag:
        runs = [functools.partial(decoder.run, lag) for decoder in DECODERS]
        return lose_last_rank(rank, failure, list(zip(WHOLE_CALLS, runs, strict=True)))


def go_on(rank):
    for _ in range(3):
        for decoder in DECODERS:
            decoder.expect([rank.size])


def rejoin(rank):
    """Ranks that are behind make up their calls alone."""
    for decoder in DECODERS:
        masked, steps = masked_ranks(decoder.end.masks()), max(rank.gather(decoder.steps))
        while decoder.steps < steps:
            decoder.expect(masked)
        decoder.end.clear_masks()
        rank.gather()
        for _ in range(3):
            decoder.expect([])
    OPEN.close()
