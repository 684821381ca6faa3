"""`ElasticBuffer` and `EPHandle`, against the reference."""

import itertools
import time

import pytest
import torch

from deep_ep import ElasticBuffer, EventHandle
from tests.python.harness.elastic import Batch, open_buffer
from tests.python.harness.failures import raises
from tests.python.harness.graphs import replayable
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import MIB, environment
from tests.python.harness.reference import assert_same

both_orders = pytest.mark.parametrize("expand", [False, True])


@pytest.mark.parametrize("per_node", [4, 2])
@both_orders
@on_ranks(4)
def test_every_form_of_dispatch_and_its_combine(rank, expand, per_node):
    forms = itertools.product((True, False), (1, 8), ("bf16", "row-major", "column-major"))
    with split_into_nodes(per_node), open_buffer(rank) as buffer:
        for seed, (synced, alignment, scales) in enumerate(forms):
            batch = Batch(rank, alignment=alignment, per_node=per_node, seed=seed)
            batch.redraw(fp8=scales != "bf16")
            statistics = torch.full((2,), 5, dtype=torch.int32, device=rank.device)
            got = batch.dispatch(
                buffer,
                cumulative_local_expert_recv_stats=statistics,
                do_cpu_sync=synced,
                do_expand=expand,
                do_zero_padding=expand,
                use_tma_aligned_col_major_sf=scales == "column-major",
            )
            assert got[4].event is None
            batch.check_rows(got, expand, synced, scales == "column-major")
            batch.check_handle(got[3], expand, synced)
            assert statistics.tolist() == [5 + count for count in batch.counts]
            batch.check_combine(buffer, got[3], expand, synced, biases=seed % 3)


@pytest.mark.parametrize("per_node", [6, 3, 2])
@on_ranks(6)
def test_sums_are_staged_and_ordered_as_the_flags_say(rank, per_node):
    for hybrid, multiple in itertools.product((True, False), repeat=2):
        flags = {"allow_hybrid_mode": hybrid, "allow_multiple_reduction": multiple}
        with split_into_nodes(per_node), open_buffer(rank, **flags) as buffer:
            for seed, (expand, synced) in enumerate(itertools.product((True, False), repeat=2)):
                batch = Batch(rank, [9, 0, 12, 1, 5, 7], 8, 3, per_node=per_node, seed=seed)
                handle = batch.dispatch(buffer, do_expand=expand, do_cpu_sync=synced)[3]
                overlap = {"async_with_compute_stream": synced == expand}
                batch.check_combine(buffer, handle, expand, synced, seed % 3, **overlap)


@pytest.mark.parametrize("flag", ["allow_hybrid_mode", "allow_multiple_reduction"])
@on_ranks(3)
def test_ranks_that_differ_in_how_they_sum_are_told_so_at_start_up(rank, flag):
    with raises("mismatch", 0, f"rank {rank.index}: ", f"{flag} is False on rank 0 but True on"):
        open_buffer(rank, **{flag: rank.index != 0})
    with open_buffer(rank, **{flag: rank.index + 1}) as buffer:
        batch = Batch(rank)
        batch.check_combine(buffer, batch.dispatch(buffer)[3], False, True)


@both_orders
@on_ranks(2)
def test_handles_of_different_dispatches_are_a_mismatch_without_partial_sums_too(rank, expand):
    with open_buffer(rank, allow_multiple_reduction=False) as buffer:
        results = [Batch(rank).dispatch(buffer, do_expand=order) for order in (True, expand)]
        x, _, _, handle, _ = results[rank.index]
        with raises("mismatch", 1, "another dispatch"):
            buffer.combine(x, handle)
            buffer._engine.synchronize()


@pytest.mark.parametrize("synced", [True, False])
@both_orders
@on_ranks(3)
def test_a_handle_serves_later_dispatches_in_either_order(rank, expand, synced):
    with open_buffer(rank) as buffer:
        batch = Batch(rank)
        _, ids, _, handle, _ = batch.dispatch(buffer, do_expand=expand, do_cpu_sync=synced)
        batch.ids.fill_(0)  # The handle has a copy,
        if ids is not None:
            ids.fill_(0)  # and vLLM rewrites these.
        Batch(rank, seed=1).dispatch(buffer)
        for again, fp8 in itertools.product((expand, not expand), (False, True)):
            batch.redraw(fp8)
            got = buffer.dispatch(batch.x, None, batch.weights, handle=handle, do_expand=again)
            assert got[3] is handle
            batch.check_rows(got, again, synced)
        assert buffer.dispatch(batch.x, handle=handle, do_expand=expand)[2] is None
        batch.check_handle(handle, expand, synced)
        batch.check_combine(buffer, handle, expand, synced)


@both_orders
@on_ranks(2)
def test_a_rank_may_receive_nothing(rank, expand):
    with open_buffer(rank) as buffer:
        batch = Batch(rank, tokens=[0, 0])
        got = batch.dispatch(buffer, do_expand=expand)
        batch.check_rows(got, expand)
        batch.check_handle(got[3], expand)
        batch.check_combine(buffer, got[3], expand)


@on_ranks(1)
def test_the_handle_keeps_the_ids_themselves_only_if_asked(rank):
    with open_buffer(rank) as buffer:
        batch = Batch(rank, topk=2)
        assert batch.dispatch(buffer, do_handle_copy=False)[3].topk_idx is batch.ids
        assert batch.dispatch(buffer)[3].topk_idx.data_ptr() != batch.ids.data_ptr()


@both_orders
@on_ranks(2)
def test_every_way_of_ordering_a_call_waits_for_its_inputs_and_results(rank, expand):
    ways = itertools.product((False, True), repeat=3)
    with open_buffer(rank) as buffer:
        for seed, (after_event, asynchronous, on_stream) in enumerate(ways):
            batch = Batch(rank, tokens=[33, 40], seed=seed)
            batch.redraw(fp8=True)
            options = {
                "async_with_compute_stream": asynchronous,
                "allocate_on_comm_stream": on_stream,
            }
            ids, batch.ids = batch.ids, torch.zeros_like(batch.ids)
            early = ElasticBuffer.capture()
            rank.stall(0.02 * (1 + rank.index))
            batch.ids.copy_(ids)
            events = {"previous_event": early, "previous_event_before_epilogue": EventHandle()}
            got = batch.dispatch(
                buffer,
                do_expand=expand,
                do_cpu_sync=False,
                use_tma_aligned_col_major_sf=True,
                **options,
                **(events if after_event else {}),
            )
            assert (got[4].event is not None) == asynchronous
            ends = got[3].psum_num_recv_tokens_per_expert  # Even before the wait.
            with got[4]:
                pass
            batch.check_rows(got, expand, synced=False, column_major=True)
            assert_same(ends, got[3].psum_num_recv_tokens_per_expert, "sums that were read early")
            if after_event:
                options["previous_event"] = ElasticBuffer.capture
            batch.check_combine(buffer, got[3], expand, synced=False, **options)


@both_orders
@on_ranks(2)
def test_a_dispatch_without_cpu_sync_replays_in_a_graph(rank, expand):
    static = Batch(rank, tokens=[33, 40])
    static.x, static.weights = static.x.clone(), static.weights.clone()

    def step():
        got = static.dispatch(
            buffer, do_expand=expand, do_cpu_sync=False, async_with_compute_stream=True
        )
        got[4].current_stream_wait()
        return got, got[3].psum_num_recv_tokens_per_scaleup_rank

    with open_buffer(rank) as buffer:
        replay = replayable(rank, step)
        for seed in (1, 2, 3):
            batch = Batch(rank, tokens=[33, 40], seed=seed)
            for name in ("x", "ids", "weights"):
                getattr(static, name).copy_(getattr(batch, name))
            got, ends = replay()
            batch.check_rows(got, expand, synced=False)
            batch.check_handle(got[3], expand, synced=False)
            assert ends[-1] == batch.held(False, synced=True)


@pytest.mark.parametrize("per_node", [4, 2])
@on_ranks(4)
def test_no_rank_passes_a_barrier_before_the_last_has_reached_it(rank, per_node):
    with split_into_nodes(per_node), open_buffer(rank) as buffer:
        rank.lag(3, 0.1)
        reached = time.monotonic()
        buffer.barrier(with_cpu_sync=True)
        passed = time.monotonic()
        assert passed >= max(rank.gather(reached))


@pytest.mark.parametrize(("hybrid", "logical", "qps"), [(True, (2, 2), 65), (False, (1, 4), 9)])
@on_ranks(4)
def test_the_queries_describe_the_nodes(rank, hybrid, logical, qps):
    with split_into_nodes(2), open_buffer(rank, allow_hybrid_mode=hybrid) as buffer:
        assert (buffer.rank_idx, buffer.num_ranks) == (rank.index, 4)
        assert buffer.get_physical_domain_size() == (2, 2)
        assert buffer.get_logical_domain_size() == logical
        indices = buffer.scaleout_rank_idx, buffer.scaleup_rank_idx
        assert indices == divmod(rank.index, logical[1])
        assert buffer.get_theoretical_num_qps(16) == qps
        handle = Batch(rank).dispatch(buffer)[3]
        assert len(handle.psum_num_recv_tokens_per_scaleup_rank) == logical[1]
        assert handle.num_sms == buffer.get_theoretical_num_sms(8, 3) == 16


@on_ranks(2)
def test_the_hint_sizes_a_buffer_that_is_given_none(rank):
    hint = ElasticBuffer.get_buffer_size_hint(rank.group, 4096, 1024, 8)
    assert hint == 20 * MIB  # Two copies of 8 MiB, and a quarter more.
    shape = {"num_max_tokens_per_rank": 4096, "hidden": 1024, "num_topk": 8}
    with rank.elastic_buffer(num_bytes=None, **shape) as buffer:
        assert buffer.num_bytes == hint
    buffer.destroy()  # A second time.


@on_ranks(2)
def test_bad_calls_are_refused_and_leave_the_buffer_usable(rank):
    with open_buffer(rank) as buffer:
        batch = Batch(rank, tokens=[5, 5])
        handle = batch.dispatch(buffer)[3]
        with raises("invalid_argument", rank.index, "5 tokens", "num_max_tokens_per_rank is 4"):
            batch.dispatch(buffer, num_max_tokens_per_rank=4)
        with raises("invalid_argument", rank.index, "the statistics"):
            batch.dispatch(buffer, cumulative_local_expert_recv_stats=batch.weights)
        with raises("invalid_argument", rank.index, "topk_weights has shape"):
            buffer.combine(batch.x, handle, batch.weights[0])
        for bad, text in (
            ({}, "there is no routing"),
            ({"handle": ()}, "the handle is a tuple"),
            ({"handle": handle, "topk_idx": batch.ids}, "a handle fixes the routing"),
            ({"handle": handle, "num_experts": 9}, "num_experts is 9 but the handle's is 4"),
        ):
            with pytest.raises(AssertionError, match=f"rank {rank.index}: dispatch: {text}"):
                buffer.dispatch(batch.x, **bad)
        batch.check_combine(buffer, handle, expand=False)


@pytest.mark.parametrize(("asked", "variable"), [(1, ""), (100, 1)])
@on_ranks(2)
def test_the_timeout_is_the_gpus_unless_the_variable_is_set(rank, asked, variable):
    with (
        environment(SHUTTLE_TIMEOUT=variable),
        open_buffer(rank, num_gpu_timeout_secs=asked) as buffer,
    ):
        if rank.index == 0:
            start = time.monotonic()
            with raises("timeout", 1):
                Batch(rank).dispatch(buffer)
            assert time.monotonic() - start < 5
        rank.gather()
        buffer._engine.abort()
