"""Masks that callers set, and those of ranks that are absent but alive."""

import os
import threading
import time

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import both_apis, connect_low_latency
from tests.python.harness.failures import fails, raises
from tests.python.harness.graphs import load, replayable
from tests.python.harness.lag import Lag
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.masks import MaskedLayer, Step, connect_with_masks, masked_ranks
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment

pytestmark = pytest.mark.lengthy

TIMEOUT = 1.5
ABSENT = 2


def far_side(rank):
    """Who is missing for this rank when rank 2 is cut off."""
    return [peer for peer in range(rank.size) if (peer == ABSENT) != (rank.index == ABSENT)]


def cut_off(rank, end, masked=True):
    for peer in far_side(rank):
        end.set_mask(peer, masked)


@both_apis
@pytest.mark.parametrize(
    ("ranks_per_node", "fp8", "options"),
    [(4, None, {}), (4, "plain", {"hook": True}), (2, "ue8m0", {"wait": False})],
    ids=["sync", "hook", "async-across-nodes"],
)
@on_ranks(4)
def test_masked_ranks_drop_out_and_come_back(rank, api, ranks_per_node, fp8, options):
    layers = [MaskedLayer(rank, (8, 0, 5, 3), fp8=fp8, seed=seed) for seed in range(3)]
    with split_into_nodes(ranks_per_node), connect_with_masks(rank, api) as end:
        layers[0].expect(end, [], **options)
        for unmask in (end.clear_masks, lambda: cut_off(rank, end, False)):
            cut_off(rank, end)
            for layer in layers:  # Every staging buffer is left with rows that are out of date.
                layer.expect(end, far_side(rank), **options)
            unmask()
            for layer in layers[:2]:
                layer.expect(end, [], **options)


@both_apis
@on_ranks(3)
def test_masks_may_change_between_dispatch_and_combine(rank, api):
    """A rank that missed a dispatch has no rows to return, and so its combine masks it again."""
    layers = [MaskedLayer(rank, seed=seed) for seed in range(5)]
    with connect_with_masks(rank, api) as end:
        for layer in layers[:2]:
            layer.expect(end, [])
        layers[2].expect(end, far_side(rank), [], between=lambda: cut_off(rank, end))
        layers[3].expect(end, far_side(rank), between=end.clear_masks)
        end.clear_masks()
        layers[4].expect(end, [])


@on_ranks(3)
def test_a_token_is_incomplete_only_if_it_wanted_a_row_of_a_masked_rank(rank):
    ids = torch.tensor([[0, 3], [4, 1], [5, 4], [-1, -1], [-1, 5], [2, -1]], device=rank.device)
    layer = MaskedLayer(rank, 6, ids=[ids] * 3)
    with connect_with_masks(rank, "shuttle_ep") as end:
        cut_off(rank, end)
        step = layer.step(end)
        layer.ids[1, 0] = -1  # A slot that combine leaves out is not missed.
        again = layer.combine(end, step.got)
        end.settle()
    if rank.index != ABSENT:
        assert step.combined.incomplete.tolist() == [False, True, True, False, True, False]
        assert again.incomplete.tolist() == [False, False, True, False, True, False]


@on_ranks(1)
def test_without_masks_there_are_none_to_set_or_read(rank):
    layer = LowLatencyLayer(rank)
    for use in (lambda end: end.set_mask(0), lambda end: end.masks()):
        with connect_low_latency(rank, "shuttle_ep") as end:
            assert layer.combine(end, layer.dispatch(end)).incomplete is None
            with raises("invalid_argument", 0, "masks"):
                use(end)


@both_apis
@pytest.mark.parametrize("hook", [False, True], ids=["sync", "hook"])
@on_ranks(3)
def test_a_captured_round_follows_masks_that_change_between_replays(rank, api, hook):
    static = MaskedLayer(rank, fp8="plain")
    layers = [MaskedLayer(rank, fp8="plain", seed=seed) for seed in range(1, 7)]
    with connect_with_masks(rank, api) as end:
        replay = replayable(rank, lambda: static.step(end, hook=hook))
        mask = replayable(rank, lambda: cut_off(rank, end))
        clear = replayable(rank, end.clear_masks)
        for turn, layer in enumerate(layers):
            (mask if turn % 3 else clear)()
            load(static, layer)
            masked = far_side(rank) if turn % 3 else []
            assert layer.check_step(replay()) == (masked, masked)
        end.settle()


def absent_from(rank, call):
    """Rank 2 makes the call only when the others have given up on it."""
    if rank.index == ABSENT:
        rank.gather()
        call()
        return
    with Lag() as lag:
        start = time.monotonic()
        call()
        rank.synchronize()
        waited, fairly = time.monotonic() - start, lag.fair_now(start) - start
    rank.gather()
    assert waited > 0.9 * TIMEOUT and fairly < TIMEOUT + 1, (waited, fairly)


@pytest.mark.parametrize("call", ["dispatch", "combine", "clean"])
@on_ranks(3)
def test_an_absentee_is_masked_in_that_call_and_rejoins_by_vllms_recovery(rank, call):
    first, second, third = (MaskedLayer(rank, fp8="plain", seed=seed) for seed in range(3))
    with connect_with_masks(rank, "deep_ep", timeout=TIMEOUT) as end:
        buffer, shape = end.buffer, (8, 2048, 6)
        first.expect(end, [])
        buffer.clean_low_latency_buffer(*shape)
        got = second.dispatch(end) if call == "combine" else None
        calls = {
            "dispatch": lambda: second.dispatch(end),
            "combine": lambda: second.combine(end, got),
            "clean": lambda: buffer.clean_low_latency_buffer(*shape),
        }
        absent_from(rank, calls[call])
        if rank.index == ABSENT:
            cut_off(rank, end)  # It would get there by itself, after a timeout.
        assert masked_ranks(end.masks()) == far_side(rank)
        third.expect(end, far_side(rank))

        rank.gather()
        buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True).zero_()
        end.clear_masks()
        rank.synchronize()
        rank.gather()
        for layer in (first, second, third):
            layer.expect(end, [])


@pytest.mark.slow
@on_ranks(2, seconds=130)
def test_with_masks_the_default_timeout_is_100_seconds(rank):
    with environment():
        del os.environ["SHUTTLE_TIMEOUT"]
        with connect_with_masks(rank, "deep_ep") as end:
            if rank.index == 0:
                start = time.monotonic()
                MaskedLayer(rank).expect(end, [1])
                assert 99 < time.monotonic() - start < 105
            rank.gather()


@pytest.mark.parametrize("ranks_per_node", [3, 1])
@on_ranks(3)
def test_a_rank_that_only_waits_for_the_absentee_is_not_masked(rank, ranks_per_node):
    """Rank 0 knows to do without rank 2. Rank 1 finds out, and so misses rank 0's deadline."""
    layer = MaskedLayer(rank)
    with (
        split_into_nodes(ranks_per_node),
        connect_with_masks(rank, "shuttle_ep", timeout=TIMEOUT) as end,
    ):
        layer.expect(end, [])
        if rank.index == 0:
            end.set_mask(ABSENT)
        rank.gather()
        if rank.index != ABSENT:
            got = layer.dispatch(end, hook=True)
            rank.lag(1, TIMEOUT / 2)
            got.receive()
            masks = end.masks()
            step = Step(got, masks, layer.combine(end, got), end.masks())
            assert layer.check_step(step) == ([ABSENT], [ABSENT])
            layer.expect(end, [ABSENT])
        rank.gather()


@pytest.mark.parametrize("ending", ["close", "abort"])
@pytest.mark.parametrize("ranks_per_node", [3, 1])
@on_ranks(3)
def test_a_rank_that_closes_or_aborts_is_masked_long_before_the_timeout(
    rank, ending, ranks_per_node
):
    layer = MaskedLayer(rank)
    with split_into_nodes(ranks_per_node), connect_with_masks(rank, "shuttle_ep") as end:
        layer.expect(end, [])
        rank.gather()
        if rank.index == ABSENT:
            if ending == "abort":
                abort_in_a_call(rank, end, layer)
            else:
                end.close()
        rank.gather()
        if rank.index != ABSENT:
            with Lag() as lag:
                start = time.monotonic()
                step = layer.step(end)
                rank.synchronize()
                waited = lag.fair_now(start) - start
            assert layer.check_step(step)[1] == [ABSENT]
            assert waited < 2, waited
        rank.gather()


@pytest.mark.gpu
@on_ranks(2)
def test_a_rank_that_has_aborted_does_not_mask_itself_in_a_replay(rank):
    layer = MaskedLayer(rank)
    with connect_with_masks(rank, "shuttle_ep") as end:
        replay = replayable(rank, lambda: layer.step(end))
        end.settle()
        rank.gather()
        if rank.index == 0:
            end.comm.abort()
            masks = replay().masks_of_combine
            assert masks.tolist() == [0, 0], masks
        rank.gather()


def abort_in_a_call(rank, end, layer):
    aborter = threading.Timer(0.2, end.comm.abort)
    aborter.start()
    with fails(rank, end, "aborted", rank.index):
        layer.dispatch(end)
    aborter.join()


@both_apis
@pytest.mark.parametrize("flaw", ["bad_expert_id", "mismatch"])
@on_ranks(4)
def test_bad_input_is_still_an_error_among_the_unmasked(rank, api, flaw):
    good, layer = MaskedLayer(rank), MaskedLayer(rank)
    if rank.index == 3 and flaw == "bad_expert_id":
        layer.ids[2, 1] = 8
    elif rank.index == 3:
        layer.x = layer.x[:, :1024]
    with connect_with_masks(rank, api) as end:
        cut_off(rank, end)
        good.expect(end, far_side(rank))
        rank.gather()
        if rank.index != ABSENT:
            with fails(rank, end, flaw, 3):
                layer.run(end)
        rank.gather()


def refuse(rank, end, layer):
    with raises("invalid_argument", rank.index):
        end.comm.low_latency_combine(layer.x, None, layer.weights)


@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_an_absentee_masks_the_ranks_that_have_refused_a_later_call(rank, ranks_per_node):
    layer = MaskedLayer(rank)
    with split_into_nodes(ranks_per_node), connect_with_masks(rank, "shuttle_ep") as end:
        if rank.index != ABSENT:
            cut_off(rank, end)
            layer.expect(end, [ABSENT])
            refuse(rank, end, layer)
            layer.expect(end, [ABSENT])
        rank.gather()
        if rank.index == ABSENT:
            layer.expect(end, far_side(rank))
        rank.gather()


@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_an_absentee_masks_the_ranks_that_have_unmasked_it_and_then_refused(rank, ranks_per_node):
    layer = MaskedLayer(rank)
    with split_into_nodes(ranks_per_node), connect_with_masks(rank, "shuttle_ep") as end:
        if rank.index != ABSENT:
            cut_off(rank, end)
            layer.expect(end, [ABSENT])
            end.clear_masks()
            refuse(rank, end, layer)
            rank.synchronize()
        rank.gather()
        if rank.index == ABSENT:
            layer.expect(end, far_side(rank))
        rank.gather()


@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_a_rank_that_refuses_twice_is_an_error_and_is_not_masked(rank, ranks_per_node):
    layer = MaskedLayer(rank)
    with split_into_nodes(ranks_per_node), connect_with_masks(rank, "shuttle_ep") as end:
        if rank.index == 1:
            for _ in range(2):
                refuse(rank, end, layer)
            rank.synchronize()
        rank.gather()
        if rank.index != 1:
            with fails(rank, end, "invalid_argument", 1, "refused its call"):
                layer.dispatch(end)
        rank.gather()


@on_ranks(4)
def test_masked_ranks_have_no_vote_on_who_made_the_wrong_call(rank):
    """Ranks 0 and 1 are masked, so the last rank loses the tie with rank 2."""
    odd, layer = rank.size - 1, MaskedLayer(rank)
    with connect_with_masks(rank, "shuttle_ep") as end:
        if rank.index == odd:
            end.set_mask(0)
            end.set_mask(1)
            with fails(rank, end, "mismatch", odd, "low-latency dispatch on rank"):
                layer.dispatch(end)
        elif rank.index > 1:
            with fails(rank, end, "mismatch", odd):
                end.comm.dispatch(layer.x, layer.ids, num_experts=layer.experts)
        rank.gather()


@both_apis
@on_ranks(2)
def test_a_mask_for_a_rank_that_does_not_exist_is_refused_and_harms_no_peer(rank, api):
    with connect_with_masks(rank, api) as end:
        for peer in (-1, 2) * rank.index:
            with raises("invalid_argument", 1, str(peer)):
                end.set_mask(peer)
        MaskedLayer(rank).expect(end, [])


@both_apis
@on_ranks(4)
def test_masks_are_refused_on_rails_and_with_eager_delivery(rank, api):
    option = {"masks" if api == "shuttle_ep" else "enable_shrink": True}
    for topology, eager, reason in (("rails", False, "rails"), ("mesh", True, "eager")):
        with (
            split_into_nodes(2, topology, "wire", eager),
            pytest.raises(shuttle_ep.Error, match=f"start-up.*(mask.*{reason}|{reason}.*mask)"),
            connect_low_latency(rank, api, staging=1 << 22, **option),
        ):
            pass


@on_ranks(2)
def test_masks_on_only_one_rank_are_a_start_up_error_on_all(rank):
    with raises("system", 1, "start-up", "masks"):
        rank.communicator(0, staging_bytes=1 << 22, masks=rank.index == 1)
