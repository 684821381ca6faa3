"""The exact layer through SGLang's own dispatchers, which also make their buffers."""

# ruff: noqa: E402

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import torch

from tests.python.harness.case import laid_out
from tests.python.harness.clients import (
    check_expanded,
    check_nvfp4,
    first_expert,
    routed_layer,
    run_expanded_experts,
)
from tests.python.harness.encoding import encode, scale_bytes
from tests.python.harness.formats import dequantize, quantize
from tests.python.harness.graphs import load, replayable
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.rank import environment
from tests.python.harness.reference import assert_same, bits
from tests.python.harness.sources import load_only

HIDDEN, TOPK, EXPERTS, MAX_TOKENS = 1024, 3, 8, 192
SHAPE = {
    "router_topk": TOPK,
    "num_experts": EXPERTS,
    "num_local_experts": EXPERTS // 2,
    "hidden_size": HIDDEN,
    "params_dtype": torch.bfloat16,
}
TUNED = json.dumps({name: {"num_sms": 4} for name in ("normal_dispatch", "normal_combine")})
GLOBAL_SCALE, BLOCK_ROWS, TILES = 11.0, 64, 4

# What SGLang would know from its arguments, its GPU and its current batch. `serving` fills it.
server = SimpleNamespace()


def quantize_by_group(x, group, column_major_scales, scale_tma_aligned, scale_ue8m0):
    data, scales = quantize(x, "ue8m0" if scale_ue8m0 else "plain")
    return data, laid_out(scales, "column-major" if column_major_scales else "row-major")


def quantize_by_token(x):
    """The token's scale is any number by which its row can be told."""
    data, scales = encode(x, "nvfp4", GLOBAL_SCALE)
    return data.to(x.device), scale_bytes(scales).to(x.device), x.float().sum(1)


load_only(
    "sglang",
    [
        "srt.batch_overlap.single_batch_overlap",
        "srt.environ",
        "srt.layers.moe.token_dispatcher.base",
        "srt.layers.moe.token_dispatcher.deepep",
        "srt.layers.moe.token_dispatcher.deepep_v2",
        "srt.layers.moe.utils",
    ],
    {
        **dict.fromkeys(("is_hip", "is_npu", "is_sail", "use_aiter"), lambda: False),
        **dict.fromkeys(("get_exec", "get_flags", "get_parallel", "get_resources"), lambda: server),
        "deep_gemm_wrapper": server,
        "get_cuda_version": lambda: (13, 0),
        "get_global_expert_distribution_recorder": mock.Mock,
        "get_is_extend_in_batch": lambda: server.prefill,
        "get_server_args": lambda: None,
        "is_blackwell": lambda: server.DEEPGEMM_BLACKWELL,
        "is_flashinfer_available": lambda: False,
        "load_json_config": json.loads,
        "sglang_per_token_group_quant_fp8": quantize_by_group,
    },
    absent=["msgspec"],
)

from sglang.srt.batch_overlap.single_batch_overlap import compute_overlap_args
from sglang.srt.layers.moe.token_dispatcher import deepep, deepep_v2
from sglang.srt.layers.moe.utils import MoeRunnerBackend


@contextlib.contextmanager
def serving(rank, blackwell=False, tuned=False, v2_mode="hybrid"):
    """A new server, and so new buffers. A `tuned` one has its own configs, and asks for fabric."""
    moe = {"deepep_config": TUNED * tuned, "deepep_v2_mode": v2_mode}
    vars(server).update(
        ENABLE_JIT_DEEPGEMM=True,
        DEEPGEMM_BLACKWELL=blackwell,
        DEEPGEMM_SCALE_UE8M0=blackwell,
        DEEPGEMM_NEED_TMA_ALIGNED_SCALES=not blackwell,
        attn_dp_size=rank.size,
        buffers={},
        moe=SimpleNamespace(**moe, sbo_enabled=True, tbo_enabled=True),
        tp_group=None,
    )
    with (
        environment(SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=MAX_TOKENS),
        mock.patch.object(deepep.DeepEPConfig, "_instance", None),
        mock.patch.multiple(
            deepep,
            logger=mock.Mock(),
            _is_mnnvl_fabric_supported=lambda: tuned,
            _quantize_per_token_nvfp4=quantize_by_token,
        ),
    ):
        yield
    rank.synchronize()
    rank.gather()
    server.buffers.clear()


def make_dispatcher(rank, kind, **options):
    quant_config = {"dispatcher_output_dtype": "bf16" if kind is None else "fp8"}
    if kind == "nvfp4":
        scales = torch.full((EXPERTS // 2,), GLOBAL_SCALE, device=rank.device)
        quant_config = {"input_global_scale": scales}
    elif kind == "nvfp4_by_token":
        quant_config = {"dispatcher_output_dtype": "nvfp4", "nvfp4_per_token_activation": True}
    dispatcher = deepep.DeepEPDispatcher(rank.group, **SHAPE, **options)
    dispatcher.set_quant_config(quant_config)
    dispatcher.prebuild()
    return dispatcher


def dispatch(dispatcher, layer, prefill):
    server.prefill = prefill
    return dispatcher.dispatch(
        layer.x, SimpleNamespace(topk_ids=layer.ids, topk_weights=layer.weights)
    )


def decoding_layer(rank, tokens, kind, seed=0):
    """NVFP4 takes the rows that are drawn for FP8, since their scales differ."""
    fp8 = kind if kind in (None, "ue8m0") else "plain"
    shape = {"hidden": HIDDEN, "topk": TOPK, "experts": EXPERTS}
    return LowLatencyLayer(rank, tokens, MAX_TOKENS, fp8, seed, **shape).prepared()


def check_arrival(layer, kind, got):
    arrival, data, scales = layer.arrival, got.hidden_states, got.hidden_states_scale
    assert_same(got.masked_m, arrival.counts, "counts")
    if kind == "nvfp4":
        check_nvfp4(layer, data.permute(2, 0, 1), scales, GLOBAL_SCALE)
    elif kind == "nvfp4_by_token":
        check_nvfp4(layer, data, scales, GLOBAL_SCALE)
        expected = layer.received.float().sum(1)
        assert_same(arrival.rows_of(got.per_token_scale), expected, "the tokens' scales")
    else:
        assert_same(arrival.rows_of(data), arrival.x, "received rows")
        if kind is not None:
            assert_same(arrival.rows_of(scales), arrival.scales, "received scales")


def check_v1(rank, kind, hooks):
    """A prefill, then decoding. With NVFP4, the normal mode sends BF16."""
    with serving(rank, blackwell=kind not in (None, "plain"), tuned=not hooks):
        dispatcher = make_dispatcher(rank, kind, async_finish=hooks, return_recv_hook=hooks)
        layer = routed_layer(rank, (33, 0), HIDDEN)
        x, scales, ids, weights, _ = dispatch(dispatcher, layer, prefill=True)
        assert (scales is not None) == (kind in ("plain", "ue8m0"))
        x = x if scales is None else dequantize(x, scales).bfloat16()
        layer.check_rows(x, ids, weights)
        combined = dispatcher.combine((layer.run_experts(x, ids, weights), ids, weights))
        assert_same(combined, layer.result, "the result of a prefill")

        for seed, tokens in enumerate(((MAX_TOKENS, MAX_TOKENS), (0, 3))):
            layer = decoding_layer(rank, tokens, kind, seed)
            got = dispatch(dispatcher, layer, prefill=False)
            check_arrival(layer, kind, got)
            combined = dispatcher.combine((layer.output, got.topk_ids, got.topk_weights))
            assert_same(combined, layer.result, "the result of a decoding step")


def check_v1_in_a_graph(rank):
    def step():
        got = dispatch(dispatcher, static, prefill=False)
        output = static.run_experts(SimpleNamespace(x=got[0], scales=got[1]))
        return got, dispatcher.combine((output, got.topk_ids, got.topk_weights))

    with serving(rank):
        dispatcher = make_dispatcher(rank, "plain", return_recv_hook=True)
        static = decoding_layer(rank, (8, 3), "plain")
        replay = replayable(rank, step)
        for seed in (1, 2):
            layer = decoding_layer(rank, (8, 3), "plain", seed)
            load(static, layer)
            got, combined = replay()
            check_arrival(layer, "plain", got)
            assert_same(combined, layer.result, "the result of a replay")


def run_down_gemm(rank, pieces, output, expected, counters, target):
    """Writes rows slowly. Their counter is one short of its target until they are written."""
    for index, rows in pieces:
        counters[index].add_(target - 1)
        rank.stall(0.002) if rank.on_gpu else time.sleep(0.002)
        output[rows].copy_(expected[rows])
        counters[index].add_(1)


def check_overlap(rank, runner, kind, hooks):
    """DeepGEMM signals by block on Hopper, and not on Blackwell. There CuTe DSL does, by expert."""
    by_block, runner = kind == "plain", MoeRunnerBackend(runner)
    with serving(rank, blackwell=not by_block), ThreadPoolExecutor(1) as thread:
        dispatcher = make_dispatcher(rank, kind, return_recv_hook=hooks)
        side = torch.cuda.Stream()
        # On a GPU the first step loads the kernels, which can keep the streams from overlapping.
        for seed, tokens in enumerate(((MAX_TOKENS, 90), (MAX_TOKENS, MAX_TOKENS), (0, 1))):
            layer = decoding_layer(rank, tokens, kind, seed)
            got = dispatch(dispatcher, layer, prefill=False)
            check_arrival(layer, kind, got)
            expected, counts = layer.output, got.masked_m.tolist()
            output = torch.full_like(expected, torch.nan)

            combine_args, gemm_args, meta = compute_overlap_args(got, side, runner)
            assert combine_args.overlap == (by_block or runner.is_flashinfer_cutedsl())
            dispatcher.set_overlap_args(combine_args, meta)
            if gemm_args is None:
                rank.stall(0.002)
                output.copy_(expected)
                meta["record_event_after_down"].record()
            else:
                pieces, target = list(enumerate(range(len(counts)))), gemm_args.num_sms
                if by_block:
                    pieces, target = blocks_with_rows(counts, output.shape[1]), TILES
                    meta.update(block_m=BLOCK_ROWS, threshold=target)
                gemm = rank, pieces[::-1], output, expected, bits(gemm_args.signal), target
                gemm_args.start_event.record()
                run_down_gemm(*gemm) if rank.on_gpu else thread.submit(run_down_gemm, *gemm)
            combined = dispatcher.combine((output, got.topk_ids, got.topk_weights))
            dispatcher.clear_overlap_args()
            assert_same(combined, layer.result, "the result of an overlapped combine")


def blocks_with_rows(counts, capacity):
    """Each one's counter, and its rows."""
    blocks = -(-capacity // BLOCK_ROWS)
    return [
        (expert * blocks + first // BLOCK_ROWS, (expert, slice(first, first + BLOCK_ROWS)))
        for expert, count in enumerate(counts)
        for first in range(0, count, BLOCK_ROWS)
    ]


def check_v2(rank, kind):
    with serving(rank, blackwell=kind == "ue8m0", v2_mode="direct" if kind else "hybrid"):
        for prefill, expand in ((True, False), (True, True), (False, True)):
            with environment(SGLANG_DEEPEP_V2_ENABLE_PREFILL_EXPAND=int(expand)):
                dispatcher = deepep_v2.DeepEPv2Dispatcher(
                    rank.group, **SHAPE, use_fp8_dispatch=kind is not None
                )
            dispatcher.prebuild()
            for tokens in ((33, 7), (5, 0)):
                run_v2(rank, dispatcher, tokens, prefill, expand)


def run_v2(rank, dispatcher, tokens, prefill, expand):
    layer = routed_layer(rank, tokens, HIDDEN)
    x, scales, ids, weights, ends, *_ = dispatch(dispatcher, layer, prefill)
    assert (scales is not None) == dispatcher.use_fp8_dispatch
    x = x if scales is None else dequantize(x, scales).bfloat16()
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
