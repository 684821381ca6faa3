"""The calls that vLLM makes, in its order, on its threads and with its tensors' lifetimes."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch

from deep_ep import Buffer, ElasticBuffer
from tests.python.harness.apis import as_packed
from tests.python.harness.clients import (
    SideStream,
    check_expanded,
    first_expert,
    late,
    routed_layer,
    run_expanded_experts,
    scribble,
    watched,
)
from tests.python.harness.graphs import load, replayable
from tests.python.harness.layer import Layer, scaled
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import MIB
from tests.python.harness.reference import assert_same
from tests.python.harness.sources import checks_of

TOKENS, HIDDEN, TOPK, EXPERTS = (33, 0, 64, 7), 256, 3, 8


def make_buffer(rank, **changes):
    arguments = {
        "group": rank.group,
        "num_nvl_bytes": 16 * MIB,
        "num_rdma_bytes": 0,
        "low_latency_mode": False,
        "num_qps_per_rank": 1,
        "explicitly_destroy": True,
    }
    return Buffer(**arguments | changes)


def make_elastic_buffer(rank):
    return ElasticBuffer(
        group=rank.group,
        num_max_tokens_per_rank=max(TOKENS),
        hidden=HIDDEN,
        num_topk=TOPK,
        use_fp8_dispatch=False,
        allow_hybrid_mode=False,
        num_allocated_qps=9,
        prefer_overlap_with_compute=False,
        allow_multiple_reduction=False,
        explicitly_destroy=True,
    )


def take_turns(*micro_batches):
    """Runs each generator on a thread of its own, one at a time, changing at every `yield`."""
    ended = object()
    with ExitStack() as stack:
        turns = [(stack.enter_context(ThreadPoolExecutor(1)), steps) for steps in micro_batches]
        while turns:
            thread, steps = turns.pop(0)
            if thread.submit(next, steps, ended).result() is not ended:
                turns.append((thread, steps))


def dispatch(buffer, layer, x, ids, after=None, async_finish=False):
    streams = {"previous_event": after, "allocate_on_comm_stream": False}
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(
        topk_idx=ids, num_experts=layer.experts, async_finish=False, **streams
    )
    return buffer.dispatch(
        x=x,
        handle=None,
        num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_node,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        topk_idx=ids,
        topk_weights=layer.weights,
        expert_alignment=1,
        config=Buffer.get_dispatch_config(buffer.group_size),
        async_finish=async_finish,
        **streams,
    )


def combine(buffer, output, handle, after=None, async_finish=False):
    return buffer.combine(
        x=output,
        handle=handle,
        topk_weights=None,
        config=Buffer.get_combine_config(buffer.group_size),
        previous_event=after,
        async_finish=async_finish,
        allocate_on_comm_stream=False,
    )


@on_ranks(4)
def test_a_weakly_held_buffer_goes_with_its_last_user_and_follows_a_lowered_sm_count(rank):
    held = weakref.WeakValueDictionary()
    with mock.patch.object(Buffer, "num_sms", 20):
        for seed, destroyed in enumerate((False, True)):
            layer = Layer(rank, TOKENS, HIDDEN, TOPK, EXPERTS, seed)
            with watched(make_buffer(rank)) as buffer:
                held["normal"] = buffer
                inputs = late(rank, layer.x), late(rank, layer.ids)
                *got, _, handle, event = dispatch(buffer, layer, *inputs, async_finish=True)
                event.current_stream_wait()
                Buffer.set_num_sms(Buffer.num_sms // 4 * 2)
                output = late(rank, layer.run_experts(*got))
                combined, _, event = combine(buffer, output, handle, async_finish=True)
                event.current_stream_wait()
                if destroyed:
                    held["normal"].destroy()
            del buffer
            assert not held, "a result, a handle or a cycle keeps the buffer alive"
            layer.check_rows(*got)
            assert_same(combined, layer.result, "the layer's result")


@on_ranks(4)
def test_two_threads_interleave_normal_calls_on_a_stream_of_their_own(rank):
    def micro_batch(layers):
        for layer in layers:
            x, ids = late(rank, layer.x), late(rank, layer.ids)
            ready = buffer.capture()
            yield
            with side.using(x, ids):
                *got, counts, handle, event = dispatch(buffer, layer, x, ids, ready)
            assert event.event is None
            del x, ids
            scribble(layer.x, layer.ids)
            side.join(*got)
            output = late(rank, layer.run_experts(*got))
            ready = buffer.capture()
            yield
            with side.using(output):
                out = combine(buffer, output, handle, ready)[0].clone()
            del output, handle
            scribble(got[0], layer.x)
            yield
            side.join(out)
            results.append((layer, got, counts, out))

    # In turn all ranks receive, only the first does, and only the last.
    targets = (range(EXPERTS), range(2), range(6, 8), range(EXPERTS))
    layers = [
        Layer(rank, TOKENS[::step], HIDDEN, TOPK, EXPERTS, seed, among)
        for seed, (among, step) in enumerate(zip(targets, (1, 1, -1, -1), strict=True))
    ]
    side, results = SideStream(rank), []
    with watched(make_buffer(rank)) as buffer:
        take_turns(micro_batch(layers[:2]), micro_batch(layers[2:]))
        buffer.destroy()
    assert len(results) == len(layers)
    for layer, got, counts, out in results:
        assert counts == layer.routes.deliveries[rank.index].counts.tolist()
        assert len(got[0]) == layer.routes.rows(rank.index)
        layer.check_rows(*got)
        assert_same(out, layer.result, "the layer's result")


@pytest.mark.parametrize("fault_tolerant", [False, True])
@on_ranks(2)
def test_each_low_latency_thread_runs_the_others_hooks_and_works_in_place(rank, fault_tolerant):
    def receive():
        while hooks:
            hooks.pop()()

    def micro_batch(layer, hook_for_combine):
        x, packed = layer.x.clone(), layer.fp8 == "ue8m0"
        receive()
        *dispatched, _, hook = buffer.low_latency_dispatch(
            x,
            layer.ids,
            8,
            4,
            use_fp8=layer.fp8 is not None,
            round_scale=packed,
            use_ue8m0=packed,
            async_finish=False,
            return_recv_hook=True,
        )
        hooks.append(hook)
        yield
        got = as_packed(*dispatched)
        rows = got.x.view(-1, 2048).clone().view_as(got.x)
        output = layer.run_experts(got)
        if layer.fp8 is None:
            output = got.x.copy_(output)
        receive()
        hook = buffer.low_latency_combine(
            output,
            layer.ids,
            layer.weights,
            got.handle,
            async_finish=False,
            zero_copy=False,
            return_recv_hook=hook_for_combine,
            out=x,
        )[2]
        hooks.extend([hook] * hook_for_combine)
        results.append((layer, got._replace(x=rows), x))
        yield

    size = Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=8, hidden=2048, num_ranks=2, num_experts=4
    )
    mode = {
        "num_rdma_bytes": size,
        "low_latency_mode": True,
        "num_qps_per_rank": 2,
        "allow_nvlink_for_low_latency_mode": True,
        "allow_mnnvl": False,
        "enable_shrink": fault_tolerant,
    }
    layers = [
        LowLatencyLayer(rank, tokens, fp8=fp8, seed=seed).prepared()
        for seed, (tokens, fp8) in enumerate(
            [((8, 3), None), ((0, 8), "ue8m0"), ((5, 5), "plain"), ((1, 0), None)]
        )
    ]
    hooks, results = [], []
    with watched(make_buffer(rank, **mode)) as buffer:
        for pair, hook_for_combine in ((layers[:2], True), (layers[2:], False)):
            take_turns(*(micro_batch(layer, hook_for_combine) for layer in pair))
            receive()
            if fault_tolerant:
                masks = torch.ones(2, dtype=torch.int32, device=rank.device)
                buffer.low_latency_query_mask_buffer(masks)
                assert masks.tolist() == [0, 0]
        buffer.destroy()
    assert len(results) == len(layers)
    for layer, got, out in results:
        layer.check(got, out)


@on_ranks(4)
def test_v2_prefills_between_decoding_graphs_of_several_sizes(rank):
    def send(layer, max_tokens, prefill):
        return buffer.dispatch(
            x=layer.x,
            topk_idx=layer.ids,
            topk_weights=layer.weights,
            num_experts=EXPERTS,
            num_max_tokens_per_rank=max_tokens,
            do_expand=prefill,
            do_cpu_sync=prefill,
            async_with_compute_stream=False,
        )[:4]

    def bring_back(output, handle, overlapped):
        combined, _, event = buffer.combine(
            x=late(rank, output),
            handle=handle,
            topk_weights=None,
            async_with_compute_stream=overlapped,
            allocate_on_comm_stream=overlapped,
        )
        scribble(output)
        if event.event is not None:
            event.current_stream_wait()
        return combined.clone()

    def decode(layer, max_tokens):
        x, ids, weights, handle = send(layer, max_tokens, prefill=False)
        local_ids, rows = ids.clone(), torch.arange(len(ids), device=rank.device)
        arrived = rows < handle.psum_num_recv_tokens_per_scaleup_rank[-1]
        ids.copy_(torch.where(arrived[:, None] & (ids >= 0), ids + first_expert(rank, layer), -1))
        return (x, local_ids, weights), bring_back(
            scaled(x, ids, weights, 0), handle, max_tokens > 1
        )

    def prefill(layer):
        x, _, weights, handle = send(layer, max(TOKENS), prefill=True)
        counts = handle.num_recv_tokens_per_expert_list
        ends = torch.tensor(counts, device=rank.device).cumsum(0)
        output = run_expanded_experts(x, weights, ends, first_expert(rank, layer))
        combined = bring_back(output, handle, overlapped=True)
        assert counts == layer.routes.deliveries[rank.index].counts.tolist()
        check_expanded(layer, x, weights, alignment=1)
        assert_same(combined, layer.result, "the result of a prefill")

    batches = {16: (16, 9, 0, 13), 4: (3, 4, 4, 1), 1: (1, 1, 1, 1)}
    statics = {max_tokens: routed_layer(rank, tokens) for max_tokens, tokens in batches.items()}
    with watched(make_elastic_buffer(rank)) as buffer:
        assert buffer.get_theoretical_num_sms(num_experts=EXPERTS, num_topk=TOPK) >= 4
        graphs = {
            max_tokens: replayable(rank, partial(decode, statics[max_tokens], max_tokens))
            for max_tokens in batches
        }
        for seed, max_tokens in enumerate((1, 16, 4, 16, 1), 1):
            if seed % 2 == 0:
                prefill(routed_layer(rank, TOKENS, seed=100 + seed))
            layer = routed_layer(rank, batches[max_tokens], seed=seed)
            load(statics[max_tokens], layer)
            got, combined = graphs[max_tokens]()
            assert len(got[0]) == rank.size * max_tokens
            layer.check_rows(*got)
            assert_same(combined, layer.result, "the result of a decoding step")
        buffer.destroy()


@pytest.fixture(scope="module")
def own_classes(pytestconfig):
    with checks_of(pytestconfig, "vllm", "0.36") as run:
        yield run


@pytest.mark.parametrize("kind", [None, "plain"])
def test_vllms_own_high_throughput_classes_are_exact(own_classes, kind):
    own_classes("check_normal", kind=kind)


@pytest.mark.parametrize(
    ("kind", "by_block"),
    [(None, False), ("plain", False), ("plain", True), ("ue8m0", True), ("nvfp4", True)],
)
def test_vllms_own_low_latency_classes_are_exact(own_classes, kind, by_block):
    own_classes("check_low_latency", kind=kind, by_block=by_block)


def test_vllms_own_manager_masks_a_rank_and_retries(own_classes):
    own_classes("check_masks")


@pytest.mark.parametrize(
    ("kind", "expand", "cpu_sync"),
    [(None, False, False), ("plain", False, True), (None, True, True), ("plain", True, False)],
)
def test_vllms_own_v2_classes_are_exact(own_classes, kind, expand, cpu_sync):
    own_classes("check_v2", kind=kind, expand=expand, cpu_sync=cpu_sync)


def test_vllms_own_dual_batch_overlap_is_exact(own_classes):
    own_classes("check_two_batches")
