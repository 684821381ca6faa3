"""The calls that SGLang makes, in its order and with its tensors' lifetimes."""

import json

import pytest
import torch

from deep_ep import Buffer, Config, ElasticBuffer
from tests.python.harness.apis import as_packed
from tests.python.harness.case import laid_out
from tests.python.harness.clients import (
    check_expanded,
    distinct_ids,
    first_expert,
    late,
    routed_layer,
    run_expanded_experts,
    scribble,
    watched,
)
from tests.python.harness.elastic import aligned
from tests.python.harness.formats import dequantize, quantize
from tests.python.harness.graphs import load, replayable
from tests.python.harness.layer import Layer, scaled
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import Routes, assert_same, bits
from tests.python.harness.sources import checks_of

HIDDEN, TOPK, EXPERTS, MAX_TOKENS, ALIGNMENT = 1024, 3, 6, 8, 128
CONFIGS = """[
    {"num_sms": 4, "num_max_nvl_chunked_send_tokens": 16, "num_max_nvl_chunked_recv_tokens": 512,
     "num_max_rdma_chunked_send_tokens": 8, "num_max_rdma_chunked_recv_tokens": 128},
    {"num_sms": 4}
]"""


def make_buffer(rank, configs):
    row_bytes = 2 * HIDDEN
    rdma_bytes = max(
        Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, rank.size, EXPERTS),
        *(config.get_rdma_buffer_size_hint(row_bytes, rank.size) for config in configs),
    )
    return Buffer(
        rank.group,
        max(config.get_nvl_buffer_size_hint(row_bytes, rank.size) for config in configs),
        rdma_bytes,
        low_latency_mode=True,
        num_qps_per_rank=max(Buffer.num_sms, EXPERTS // rank.size),
        allow_mnnvl=True,
    )


def fp8_layer(rank, tokens, fp8, seed):
    """Its values pass through FP8 unharmed, and have scales that differ."""
    shape = {"hidden": HIDDEN, "topk": TOPK, "experts": EXPERTS}
    ids = distinct_ids(rank, tokens, TOPK, EXPERTS, seed)
    return LowLatencyLayer(rank, tokens, MAX_TOKENS, fp8, seed, ids=ids, **shape)


def use_up(tensor):
    """Gives a copy, and empties the tensor so that its memory is free for the next kernel."""
    copy = bits(tensor).clone().view(tensor.dtype)
    tensor.set_(tensor.new_empty(0))
    scribble(bits(copy))
    return copy


def after(event):
    return {"previous_event": event, "async_finish": True, "allocate_on_comm_stream": True}


def prefill(rank, buffer, configs, layer):
    """Stops wherever the other micro-batch gets its turn."""
    data, scales = quantize(late(rank, layer.x), layer.fp8)
    payload = data, laid_out(scales, "column-major" if layer.fp8 == "ue8m0" else "row-major")
    ids = late(rank, layer.ids)
    event = Buffer.capture()
    yield
    per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
        ids, EXPERTS, **after(event)
    )
    payload, ids, weights, counts, handle, event = buffer.dispatch(
        payload,
        topk_idx=ids,
        topk_weights=layer.weights,
        num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_node,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        expert_alignment=ALIGNMENT,
        config=configs[0],
        **after(event),
    )
    del data, scales, per_rank, per_expert, in_rank
    scribble(layer.x, layer.ids)
    event.current_stream_wait()
    data, scales = map(use_up, payload)
    x = dequantize(data, scales).bfloat16()
    output = late(rank, scaled(x, ids, weights, first_expert(rank, layer)))
    event = Buffer.capture()
    yield
    combined, _, event = buffer.combine(output, handle, config=configs[1], **after(event))
    del output, handle
    scribble(x)
    event.current_stream_wait()
    yield

    routes = Routes(layer.all_ids, EXPERTS)
    sent = quantize(torch.cat(layer.all_x), layer.fp8)
    assert counts == [aligned(n, ALIGNMENT) for n in routes.deliveries[rank.index].counts.tolist()]
    assert_same(data, routes.received(rank.index, sent[:1]), "received rows")
    assert_same(scales, routes.received(rank.index, sent[1:]), "received scales")
    assert_same(ids, routes.received_ids(rank.index), "received ids")
    assert_same(weights, routes.received_weights(rank.index, layer.all_weights), "weights")
    assert_same(combined, layer.result, "the result of a prefill")
    yield


def decode(buffer, layer, hooks):
    finish = {"async_finish": not hooks, "return_recv_hook": hooks}
    packed = layer.fp8 == "ue8m0"
    *results, event, hook = buffer.low_latency_dispatch(
        layer.x,
        layer.ids,
        MAX_TOKENS,
        EXPERTS,
        use_fp8=True,
        round_scale=packed,
        use_ue8m0=packed,
        **finish,
    )
    (hook or event.current_stream_wait)()
    got = as_packed(*results)
    got = got._replace(x=use_up(got.x), scales=use_up(got.scales))
    # A masked GEMM writes no row past an expert's count.
    unwritten = torch.arange(got.x.shape[1], device=got.x.device) >= got.counts[:, None]
    combined, event, hook = buffer.low_latency_combine(
        x=layer.run_experts(got).masked_fill_(unwritten[:, :, None], torch.nan),
        topk_idx=layer.ids,
        topk_weights=layer.weights,
        handle=got.handle,
        **finish,
    )
    (hook or event.current_stream_wait)()
    return got, combined


@pytest.mark.parametrize(("fp8", "hooks"), [("plain", True), ("ue8m0", False)])
@on_ranks(3)
def test_one_buffer_serves_overlapped_prefills_between_replays_of_decoding(rank, fp8, hooks):
    configs = [Config(**keywords) for keywords in json.loads(CONFIGS)]
    decoding = (MAX_TOKENS, 0, 5)
    static = fp8_layer(rank, decoding, fp8, seed=0)
    with watched(make_buffer(rank, configs)) as buffer:
        assert (buffer.group_size, buffer.low_latency_mode) == (3, True)
        replay = replayable(rank, lambda: decode(buffer, static, hooks))
        for seed in (1, 4):
            halves = (
                prefill(rank, buffer, configs, fp8_layer(rank, (200, 0, 90), fp8, seed)),
                prefill(rank, buffer, configs, fp8_layer(rank, (1, 40, 0), fp8, seed + 1)),
            )
            assert len(list(zip(*halves, strict=True))) == 4
            buffer.clean_low_latency_buffer(MAX_TOKENS, HIDDEN, EXPERTS)
            layer = fp8_layer(rank, decoding, fp8, seed + 2)
            load(static, layer)
            layer.check(*replay())


@on_ranks(3)
def test_v2_decodes_expanded_in_a_graph_and_pads_an_empty_prefill(rank):
    def send(layer, decoding):
        *got, event = buffer.dispatch(
            layer.x,
            topk_idx=layer.ids,
            topk_weights=layer.weights,
            num_experts=EXPERTS,
            num_max_tokens_per_rank=64,
            expert_alignment=ALIGNMENT,
            num_sms=sms,
            num_qps=qps,
            use_tma_aligned_col_major_sf=False,
            do_cpu_sync=not decoding,
            do_expand=decoding,
        )
        assert event.event is None
        return got

    def decode_expanded():
        x, _, weights, handle = send(static, decoding=True)
        x, ends = use_up(x), handle.psum_num_recv_tokens_per_expert
        output = run_expanded_experts(x, weights, ends, first_expert(rank, static))
        return x, weights, buffer.combine(output, handle=handle, topk_weights=None)[0]

    def prefill_plain(seed):
        # The second rank has no token, and sends one of zeros to the first experts.
        tokens = (64, 1, 20)
        all_ids = distinct_ids(rank, tokens, TOPK, EXPERTS, seed)
        all_ids[1].copy_(torch.arange(TOPK))
        layer = Layer(rank, tokens, 256, TOPK, EXPERTS, seed, ids=all_ids)
        for tensor in (layer.all_x[1], layer.all_weights[1]):
            tensor.zero_()
        layer.x, layer.weights = layer.all_x[rank.index], layer.all_weights[rank.index]

        *got, handle = send(layer, decoding=False)
        rows = handle.psum_num_recv_tokens_per_scaleup_rank[-1].item()
        got = [use_up(tensor)[:rows] for tensor in got]
        combined = buffer.combine(layer.run_experts(*got), handle=handle, topk_weights=None)[0]
        counts = layer.routes.deliveries[rank.index].counts.tolist()
        assert rows == layer.routes.rows(rank.index)
        assert handle.num_recv_tokens_per_expert_list == [aligned(n, ALIGNMENT) for n in counts]
        layer.check_rows(*got)
        assert_same(combined, layer.result, "the result of a prefill")

    decoding = {"tokens": (5, 0, 64), "experts": EXPERTS}
    static = routed_layer(rank, **decoding)
    buffer = ElasticBuffer(
        rank.group,
        num_max_tokens_per_rank=64,
        hidden=256,
        num_topk=TOPK,
        use_fp8_dispatch=False,
        allow_hybrid_mode=False,
        sl_idx=0,
        prefer_overlap_with_compute=False,
    )
    with watched(buffer):
        assert buffer.num_bytes == ElasticBuffer.get_buffer_size_hint(rank.group, 64, 256, TOPK)
        sms = buffer.get_theoretical_num_sms(EXPERTS, TOPK)
        qps = buffer.get_theoretical_num_qps(sms)
        replay = replayable(rank, decode_expanded)
        for seed in (1, 3):
            prefill_plain(seed)
            layer = routed_layer(rank, **decoding, seed=seed + 1)
            load(static, layer)
            x, weights, combined = replay()
            check_expanded(layer, x, weights, ALIGNMENT)
            assert_same(combined, layer.result, "the result of a decoding step")


@pytest.fixture(scope="module")
def own_classes(pytestconfig):
    with checks_of(pytestconfig, "sglang", "1.0") as run:
        yield run


@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize("kind", [None, "plain", "ue8m0", "nvfp4", "nvfp4_by_token"])
def test_sglangs_own_dispatcher_prefills_and_decodes(own_classes, kind, hooks):
    own_classes("check_v1", kind=kind, hooks=hooks)


def test_sglangs_own_dispatcher_decodes_in_a_graph(own_classes):
    own_classes("check_v1_in_a_graph")


@pytest.mark.parametrize("kind", [None, "plain", "ue8m0"])
def test_sglangs_own_v2_dispatcher_prefills_and_decodes(own_classes, kind):
    own_classes("check_v2", kind=kind)


@pytest.mark.parametrize(
    ("runner", "kind", "hooks"),
    [
        pytest.param("deep_gemm", "ue8m0", True, id="no-gate"),
        pytest.param("deep_gemm", "plain", True, id="by-block"),
        pytest.param("flashinfer_cutedsl", "nvfp4", True, id="by-expert"),
        pytest.param("flashinfer_cutedsl", None, False, id="by-expert-without-hooks"),
    ],
)
def test_sglangs_own_single_batch_overlap_sends_only_finished_rows(
    own_classes, runner, kind, hooks
):
    own_classes("check_overlap", runner=runner, kind=kind, hooks=hooks)
