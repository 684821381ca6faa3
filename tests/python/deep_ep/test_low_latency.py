"""What `deep_ep.Buffer`'s low-latency calls promise beyond the values of their results."""

import contextlib
import copy
import inspect
import mmap
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from deep_ep import Buffer, EventHandle, EventOverlap
from tests.python.harness.apis import DeepEnd, as_packed, connect_low_latency
from tests.python.harness.case import Payload
from tests.python.harness.failures import fails, raises
from tests.python.harness.low_latency_case import Exchange, LowLatencyCase
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import MIB
from tests.python.harness.reference import assert_same

SIGNATURES = {
    "low_latency_dispatch": "self, x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts,"
    " cumulative_local_expert_recv_stats=None, dispatch_wait_recv_cost_stats=None, use_fp8=True,"
    " round_scale=False, use_ue8m0=False, async_finish=False, return_recv_hook=False, **unknown",
    "low_latency_combine": "self, x, topk_idx, topk_weights, handle, use_logfmt=False,"
    " zero_copy=False, async_finish=False, return_recv_hook=False, out=None,"
    " combine_wait_recv_cost_stats=None, **unknown",
    "get_low_latency_rdma_size_hint": "num_max_dispatch_tokens_per_rank, hidden, num_ranks,"
    " num_experts",
    "clean_low_latency_buffer": "self, num_max_dispatch_tokens_per_rank, hidden, num_experts",
    "get_next_low_latency_combine_buffer": "self, handle",
}


@contextlib.contextmanager
def hinted(rank):
    """A buffer as the frameworks size it, and its other face."""
    staging = Buffer.get_low_latency_rdma_size_hint(8, 2048, rank.size, 4)
    with connect_low_latency(rank, "deep_ep", staging=staging) as end:
        yield end.buffer, end


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_have_the_names_order_and_defaults_of_deep_ep(name):
    parameters = inspect.signature(getattr(Buffer, name)).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]


@on_ranks(2)
def test_results_have_the_shapes_strides_and_types_of_deep_ep(rank):
    def form(tensor):
        assert tensor.device == rank.device
        return tensor.dtype, tuple(tensor.shape), tensor.stride()

    rows = (3, 16, 2048), (16 * 2048, 2048, 1)
    fp8, scales = (torch.float8_e4m3fn, *rows), (torch.float32, (3, 16, 16), (256, 1, 16))
    packed_scales = (torch.int32, (3, 16, 4), (64, 1, 16))
    layer = LowLatencyLayer(rank, 5, experts=6)
    with hinted(rank) as (buffer, _):
        assert buffer.low_latency_mode
        for options, forms in (
            ({"use_fp8": False}, None),
            ({}, (fp8, scales)),
            ({"round_scale": True}, (fp8, scales)),
            ({"round_scale": True, "use_ue8m0": True}, (fp8, packed_scales)),
        ):
            x, counts, handle, event, hook = buffer.low_latency_dispatch(
                layer.x, layer.ids, 8, 6, **options
            )
            assert tuple(map(form, x)) == forms if forms else form(x) == (torch.bfloat16, *rows)
            assert form(counts) == (torch.int32, (3,), (1,))
            assert isinstance(handle, tuple) and handle[2:] == (8, 2048, 6)
            assert form(handle[0]) == (torch.int32, (3, 16), (16, 1))
            assert form(handle[1]) == (torch.int64, (3, 2), (2, 1))
            assert isinstance(event, EventOverlap) and (event.event, hook) == (None, None)

        x, event, hook = buffer.low_latency_combine(layer.output, layer.ids, layer.weights, handle)
        assert form(x) == (torch.bfloat16, (5, 2048), (2048, 1))
        assert isinstance(event, EventOverlap) and (event.event, hook) == (None, None)


@on_ranks(2)
def test_the_size_hint_holds_any_top_k_and_format(rank):
    rows = Payload(hidden=2048)
    with hinted(rank) as (_, end):
        for fp8 in (None, "plain"):
            case = LowLatencyCase((8, 8), 8, rows, fp8, 32, 64, output=rows, logfmt=fp8 is None)
            Exchange(rank, case).run(end)


@on_ranks(3)
def test_a_handle_is_combined_again_and_again_with_ids_repeated_or_dropped(rank):
    combines = ("same", "dropped", "same", "dropped", "shuffled", "same")
    case = LowLatencyCase((8, 3, 6), topk=6, experts=3, combines=combines)
    with hinted(rank) as (_, end):
        Exchange(rank, case).run(end)


@on_ranks(2)
def test_out_is_filled_and_returned_and_nothing_beside_it_is_touched(rank):
    layer = LowLatencyLayer(rank)
    layer.ids[2] = -1
    memory = torch.full((6, 2048), torch.nan, dtype=torch.bfloat16, device=rank.device)
    out = memory[1:5]
    with hinted(rank) as (_, end):
        assert layer.combine(end, layer.dispatch(end), out=out).x is out
    assert_same(out, layer.result, "the layer's result")
    assert memory[::5].isnan().all()


@on_ranks(2)
def test_receive_statistics_add_up_the_counts_at_hook_time(rank):
    layers = [LowLatencyLayer(rank, 8, seed=seed) for seed in range(4)]
    total = torch.tensor([100, 200], dtype=torch.int32, device=rank.device)
    expected = total.clone()
    with hinted(rank) as (buffer, _):
        for step, layer in enumerate(layers):
            *_, hook = buffer.low_latency_dispatch(
                layer.x, layer.ids, 8, 4, total, return_recv_hook=step % 2 == 1
            )
            if hook is not None:
                assert_same(total, expected, "the statistics before the hook")
                hook()
            expected += layer.arrival.counts
            assert_same(total, expected, "the statistics")


@on_ranks(3)
def test_wait_statistics_add_up_and_point_at_the_late_rank(rank):
    def dispatch(waits):
        return buffer.low_latency_dispatch(layer.x, layer.ids, 8, 4, None, waits)[2]

    def combine(waits):
        arguments = (layer.output, layer.ids, layer.weights, handle)
        buffer.low_latency_combine(*arguments, combine_wait_recv_cost_stats=waits)

    layer, start, late = LowLatencyLayer(rank), 1 << 40, 0.1 if rank.on_gpu else 0.5
    with hinted(rank) as (buffer, _):
        handle = dispatch(None)
        combine(None)
        for call in (dispatch, combine):
            waits = torch.full((3,), start, device=rank.device)
            rank.synchronize()
            rank.gather()
            rank.lag(1, late)
            call(waits)
            seconds = [(wait - start) / 1e9 for wait in waits.tolist()]  # A cycle is about 1 ns.
            assert min(seconds) >= 0, seconds
            if rank.index != 1:
                assert late / 4 < seconds[1] < 20 * late, seconds
                assert max(seconds[0], seconds[2]) < seconds[1] / 2, seconds


@on_ranks(2)
def test_zero_copy_takes_the_buffer_and_ignores_x(rank):
    ways = ({}, {"return_recv_hook": True}, {"async_finish": True}, {"async_finish": True}, {})
    with hinted(rank) as (buffer, end):
        for seed, options in enumerate(ways):
            hidden = 1024 if seed in (0, 3) else 2048  # The buffer has to grow.
            layer = LowLatencyLayer(rank, hidden=hidden, seed=seed)
            got = layer.dispatch(end)
            view = buffer.get_next_low_latency_combine_buffer(got.handle)
            step = hidden + hidden // 64
            assert (view.dtype, view.shape) == (torch.bfloat16, (2, 16, hidden))
            assert view.stride() == (16 * step, step, 1)
            view.copy_(layer.output)
            ignored = torch.full_like(got.x, torch.nan)
            combined, event, hook = buffer.low_latency_combine(
                ignored, layer.ids, layer.weights, got.handle, zero_copy=True, **options
            )
            with event:
                # The next experts may start while this call is still in flight.
                buffer.get_next_low_latency_combine_buffer(got.handle).fill_(torch.nan)
            if hook is not None:
                hook()
            layer.check(got, combined)


@on_ranks(2)
def test_a_zero_copy_buffer_that_was_outgrown_stays_allocated_for_graphs(rank):
    storages = []
    with hinted(rank) as (buffer, end):
        for hidden in (1024, 2048):
            handle = LowLatencyLayer(rank, hidden=hidden).dispatch(end).handle
            storage = buffer.get_next_low_latency_combine_buffer(handle).untyped_storage()
            storages.append(StorageWeakRef(storage))
        del storage
        assert [one.expired() for one in storages] == [False, False]
    assert [one.expired() for one in storages] == [True, True]


@on_ranks(2)
def test_async_finish_gives_an_event_that_keeps_the_operands(rank):
    layer = LowLatencyLayer(rank, fp8="plain")
    with hinted(rank) as (buffer, _):
        *results, event, hook = buffer.low_latency_dispatch(
            layer.x, layer.ids, 8, 4, async_finish=True
        )
        assert isinstance(event.event, EventHandle) and hook is None
        assert any(kept is layer.x for kept in event.extra_tensors)
        event.current_stream_wait()
        got = as_packed(*results)
        output = layer.run_experts(got)
        combined, event, hook = buffer.low_latency_combine(
            output, layer.ids, layer.weights, got.handle, async_finish=True
        )
        assert isinstance(event.event, EventHandle) and hook is None
        assert any(kept is output for kept in event.extra_tensors)
        event.current_stream_wait()
        layer.check(got, combined)


@on_ranks(2)
def test_results_may_be_emptied_before_combine(rank):
    layer = LowLatencyLayer(rank, fp8="plain")
    with hinted(rank) as (_, end):
        got = layer.dispatch(end)
        output = layer.run_experts(got)
        got.x.untyped_storage().resize_(0)
        for tensor in (got.x, got.scales):  # As SGLang does.
            tensor.set_(tensor.new_empty(0))
        got.counts.zero_()
        assert_same(layer.combine(end, got, output).x, layer.result, "the layer's result")


@on_ranks(2)
def test_cleaning_and_zeroing_the_buffer_harm_not_even_a_call_in_flight(rank):
    with hinted(rank) as (buffer, end):
        for seed in range(3):
            layer = LowLatencyLayer(rank, seed=seed)
            got = layer.dispatch(end, hook=True)
            whole = buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
            assert whole.shape == (buffer.num_rdma_bytes,)
            assert buffer.clean_low_latency_buffer(8, 2048, 4) is None
            got.receive()
            layer.check(got, layer.combine(end, got).x)


@on_ranks(2)
def test_what_deep_ep_excludes_is_refused_and_leaves_the_buffer_usable(rank):
    def dispatch(**options):
        buffer.low_latency_dispatch(layer.x, layer.ids, 8, 4, **options)

    def combine(**options):
        buffer.low_latency_combine(layer.output, layer.ids, layer.weights, handle, **options)

    layer = LowLatencyLayer(rank)
    both = {"async_finish": True, "return_recv_hook": True}
    square = torch.zeros(2, 2, dtype=torch.int64, device=rank.device)
    refusals = [
        (dispatch, both, "async_finish"),
        (combine, both, "async_finish"),
        (dispatch, {"use_ue8m0": True}, "round_scale"),
        (combine, {"zero_copy": True, "use_logfmt": True}, "use_logfmt"),
        (combine, {"zero_copy": True}, "get_next_low_latency_combine_buffer"),
        (dispatch, {"cumulative_local_expert_recv_stats": square[0]}, "torch.int32"),
        (dispatch, {"dispatch_wait_recv_cost_stats": square}, "it must be [2]"),
        (combine, {"combine_wait_recv_cost_stats": square}, "it must be [2]"),
        (dispatch, {"topk_weights": layer.weights}, "topk_weights"),
    ]

    with hinted(rank) as (buffer, end):
        handle = layer.dispatch(end).handle
        for call, options, *texts in refusals:
            with raises("invalid_argument", rank.index, *texts):
                call(**options)
            layer.round(end)
        with pytest.raises(TypeError, match="use_fp9"):
            dispatch(use_fp9=True)
        with pytest.raises(AssertionError, match="handle"):
            buffer.low_latency_combine(layer.output, layer.ids, layer.weights, handle[:4])
        layer.round(end)


@on_ranks(2)
def test_a_keyword_of_a_fork_on_one_rank_reaches_the_other(rank):
    layer = LowLatencyLayer(rank)
    options = {"use_nvfp4": True} if rank.index == 1 else {}
    with hinted(rank) as (buffer, end), fails(rank, end, "invalid_argument", 1, "use_nvfp4"):
        buffer.low_latency_dispatch(layer.x, layer.ids, 8, 4, **options)


@on_ranks(2)
def test_a_forks_keyword_asks_for_nothing_while_its_switch_is_off(rank):
    layer = LowLatencyLayer(rank)
    unread = torch.zeros(2, dtype=torch.int32, device=rank.device)
    by_block = {"packed_recv_count": None, "comp_signal": None, "block_m": 64, "threshold": 0}
    dispatches = (
        {"use_nvfp4": False, "x_global_scale": None},
        {"use_nvfp4": False, "use_ue8m0_for_sf": False, "topk_weights": None},
        {"x_global_scale": unread.float()},
    )
    combines = (
        {"overlap": False, "src_signals": None, "src_signal_expect_value": 0},
        {"overlap": False, "num_sms": 3, **by_block},
        {"src_signals": unread, "src_signal_expect_value": 5},
    )
    with hinted(rank) as (buffer, _):
        for first, second in zip(dispatches, combines, strict=True):
            results = buffer.low_latency_dispatch(layer.x, layer.ids, 8, 4, use_fp8=False, **first)
            got = as_packed(*results[:3])
            arguments = (layer.run_experts(got), layer.ids, layer.weights, got.handle)
            layer.check(got, buffer.low_latency_combine(*arguments, **second)[0])


@on_ranks(2)
def test_a_handle_may_be_copied_whole_or_by_members_and_edited(rank):
    layer = LowLatencyLayer(rank)
    with hinted(rank) as (buffer, end):
        handle = layer.dispatch(end).handle
        LowLatencyLayer(rank, seed=1).dispatch(end)
        copies = (
            (handle[0].clone(), handle[1].clone(), *handle[2:]),
            [handle[0].detach(), handle[1].detach(), *handle[2:]],
            (*handle[:2], 8, 2048, 4),
            copy.deepcopy(handle),
        )
        for member in handle[:2]:
            member.fill_(-1)
        for one in copies:
            combined = buffer.low_latency_combine(layer.output, layer.ids, layer.weights, one)[0]
            assert_same(combined, layer.result, "the layer's result")


@on_ranks(2)
def test_the_zero_copy_buffer_keeps_nothing_of_the_modes_it_was_used_in(rank):
    layer = LowLatencyLayer(rank)
    with hinted(rank) as (buffer, end):
        handle = layer.dispatch(end).handle
        with torch.inference_mode(), torch.device("meta"):
            buffer.get_next_low_latency_combine_buffer(handle)
        for _ in range(2):
            view = buffer.get_next_low_latency_combine_buffer(handle)
            assert not view.requires_grad
            view.copy_(layer.output.clone().requires_grad_())
            arguments = (layer.output, layer.ids, layer.weights, handle)
            combined = buffer.low_latency_combine(*arguments, zero_copy=True)[0]
            assert_same(combined, layer.result, "the layer's result")


@on_ranks(2)
def test_zeroing_the_whole_buffer_allocates_nothing_large(rank):
    def used():
        if rank.on_gpu:
            return torch.cuda.memory_allocated()
        return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE

    size = Buffer.get_low_latency_rdma_size_hint(64, 7168, 2, 4)
    assert size > 48 * MIB
    with rank.buffer(0, num_rdma_bytes=size, low_latency_mode=True, enable_shrink=True) as buffer:
        before = used()
        whole = buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True)
        assert (whole.shape, whole.dtype, whole.device) == ((size,), torch.int8, rank.device)
        whole.zero_()
        assert used() - before < 8 * MIB
        LowLatencyLayer(rank).round(DeepEnd(buffer, rank))
