"""The same input gives the same bits, whatever the timing and whatever new memory holds."""

import random
import time

import pytest
import torch

from tests.python.harness.apis import both_apis, connect
from tests.python.harness.draw import Draw
from tests.python.harness.layer import Layer
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same

pytestmark = pytest.mark.lengthy


@both_apis
@on_ranks(4)
def test_random_delays_change_neither_row_order_nor_sums(rank, api):
    layer = Layer(rank, topk=4, experts=8)
    routes, draw = layer.routes, Draw(rank.device, 1)
    outputs = [draw.reals(torch.bfloat16, routes.rows(peer), 2048) for peer in range(rank.size)]
    expected = routes.combined(rank.index, outputs)
    chance = random.Random(rank.index)
    with connect(rank, api) as end:
        for _ in range(50):
            time.sleep(chance.random() * 0.002)
            got = end.dispatch(*layer.arguments)
            time.sleep(chance.random() * 0.002)
            assert_same(end.combine(outputs[rank.index], got.handle), expected, "combined rows")
            layer.check_dispatch(got)


@both_apis
@on_ranks(2)
def test_rounds_are_exact_when_pytorch_fills_new_tensors_with_nan(rank, api):
    layers = [Layer(rank, 4096, seed=seed) for seed in range(3)]
    expected = [(layer.received, layer.result) for layer in layers]
    # The public switch would import the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True)
    try:
        assert torch.empty(4, device=rank.device).isnan().all()
        wrong = torch.zeros(2, dtype=torch.bool, device=rank.device)
        with connect(rank, api) as end:
            for step in range(200 if rank.on_gpu else 6):
                got, combined = layers[step % 3].run(end, wait=step % 2 == 0)
                received, result = expected[step % 3]
                # On the device: a wait on the host could hide a missing one between streams.
                wrong |= torch.stack([(got.x != received).any(), (combined != result).any()])
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert wrong.tolist() == [False, False], f"wrong dispatch, wrong combine: {wrong.tolist()}"


@both_apis
@on_ranks(3)
def test_handles_work_in_any_order_and_any_number_of_times(rank, api):
    layers = [Layer(rank, (seed, 5, 40 - seed), 64, experts=6, seed=seed) for seed in range(3)]
    with connect(rank, api) as end:
        dispatched = [end.dispatch(*layer.arguments) for layer in layers]
        for which in (2, 0, 0, 1, 2, 1):
            layer, got = layers[which], dispatched[which]
            assert_same(end.dispatch_again(-layer.x, got.handle), -layer.received, "cached rows")
            layer.check(got, end.combine(layer.run_experts(*got[:3]), got.handle))
