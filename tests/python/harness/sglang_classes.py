"""The exact layer through SGLang's own dispatchers, which also make their buffers."""

from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.layers.moe.token_dispatcher import deepep, deepep_v2
from sglang.srt.runtime_context import get_context

from tests.python.harness.clients import (
    check_expanded,
    first_expert,
    routed_layer,
    run_expanded_experts,
)
from tests.python.harness.formats import dequantize, quantize
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.rank import environment
from tests.python.harness.reference import assert_same

SHAPE = {
    "router_topk": 3,
    "num_experts": 8,
    "num_local_experts": 4,
    "hidden_size": 256,
    "params_dtype": torch.bfloat16,
}


def check(rank):
    gpu = SimpleNamespace(multi_processor_count=132)
    with (
        environment(SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=8),
        get_context().override_server_args(deepep_v2_mode="hybrid"),
        mock.patch("torch.cuda.get_device_properties", lambda device: gpu),
        # The normal mode refuses to combine without DeepGEMM, and quantizes with a GPU kernel.
        mock.patch.object(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),
        mock.patch.object(deepep, "sglang_per_token_group_quant_fp8", quantize_plainly),
    ):
        for hooks in (False, True):
            check_v1(rank, hooks)
        for prefill, expand in ((True, False), (True, True), (False, True)):
            check_v2(rank, prefill, expand)


def quantize_plainly(x, *_, **__):
    return quantize(x, "plain")


def dispatch(dispatcher, layer, prefill):
    set_is_extend_in_batch(prefill)
    return dispatcher.dispatch(
        layer.x, SimpleNamespace(topk_ids=layer.ids, topk_weights=layer.weights)
    )


def check_v1(rank, hooks):
    dispatcher = deepep.DeepEPDispatcher(
        rank.group, **SHAPE, async_finish=True, return_recv_hook=hooks
    )
    layer = routed_layer(rank, (33, 0))
    data, scales, ids, weights, _ = dispatch(dispatcher, layer, prefill=True)
    x = dequantize(data, scales).bfloat16()
    layer.check_rows(x, ids, weights)
    combined = dispatcher.combine((layer.run_experts(x, ids, weights), ids, weights))
    assert_same(combined, layer.result, "the result of a prefill")

    layer = LowLatencyLayer(rank, (8, 3), fp8="plain", hidden=256, topk=3, experts=8)
    data, scales, ids, weights, counts, *_ = dispatch(dispatcher, layer, prefill=False)
    assert_same(counts, layer.arrival.counts, "counts")
    assert_same(layer.arrival.rows_of(data), layer.arrival.x, "received rows")
    assert_same(layer.arrival.rows_of(scales), layer.arrival.scales, "received scales")
    combined = dispatcher.combine((layer.output, ids, weights))
    assert_same(combined, layer.result, "the result of a decoding step")


def check_v2(rank, prefill, expand):
    with environment(SGLANG_DEEPEP_V2_ENABLE_PREFILL_EXPAND=int(expand)):
        dispatcher = deepep_v2.DeepEPv2Dispatcher(rank.group, **SHAPE, use_fp8_dispatch=False)
    for tokens in ((33, 7), (5, 0)):
        layer = routed_layer(rank, tokens)
        x, _, ids, weights, ends, *_ = dispatch(dispatcher, layer, prefill)
        # A prefill pads an empty rank with a token that the reference knows nothing of.
        padded = prefill and 0 in tokens
        if expand:
            output = run_expanded_experts(x, weights, ends, first_expert(rank, layer))
            if not padded:
                check_expanded(layer, x, weights, alignment=128)
        else:
            output = layer.run_experts(x, ids, weights)
            layer.check_rows(x, ids, weights)
        combined = dispatcher.combine(deepep_v2.DeepEPv2CombineInput(output, weights))
        assert_same(combined, layer.result, "the result of V2")
