"""The exact layer through vLLM's own buffer managers and prepare-and-finalize classes."""

# ruff: noqa: E402

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

ON_GPU = os.environ["SHUTTLE_BACKEND"] == "cuda"
# V2 rewrites ids in a Triton kernel.
os.environ.update(TRITON_INTERPRET=str(int(not ON_GPU)), VLLM_DEEPEP_BUFFER_SIZE_MB="16")

import torch
import triton

import deep_ep
from tests.python.harness.clients import (
    check_expanded,
    check_nvfp4,
    first_expert,
    late,
    routed_layer,
)
from tests.python.harness.formats import dequantize, quantize
from tests.python.harness.graphs import load, replayable
from tests.python.harness.layer import scaled
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.rank import environment
from tests.python.harness.reference import assert_same
from tests.python.harness.sources import load_only

MOE = "model_executor.layers.fused_moe"
CONFIG = SimpleNamespace(enable_fault_tolerance=False, all2all_timeout_seconds=30)
GLOBAL_SCALE = 11.0


def quantize_input(x, scale, quant_dtype, *_, **__):
    return quantize(x, quant_dtype and "plain")


load_only(
    "vllm",
    [
        "distributed.device_communicators.all2all",
        "distributed.device_communicators.base_device_communicator",
        "envs",
        f"{MOE}.config",
        f"{MOE}.modular_kernel",
        f"{MOE}.prepare_finalize.deepep_ht",
        f"{MOE}.prepare_finalize.deepep_ll",
        f"{MOE}.prepare_finalize.deepep_v2",
        f"{MOE}.topk_weight_and_reduce",
        "model_executor.layers.quantization.utils.quant_utils",
        "scalar_type",
        "utils.math_utils",
        "v1.worker.ubatching",
    ],
    {
        **dict.fromkeys(("get_dp_group", "get_tp_group", "init_logger"), mock.Mock()),
        # The second would ask for a newer NCCL, which Shuttle does not use.
        **dict.fromkeys(("has_deep_ep", "has_deep_ep_v2"), lambda: True),
        "PIN_MEMORY": ON_GPU,
        "current_platform": SimpleNamespace(
            fp8_dtype=lambda: torch.float8_e4m3fn, is_rocm=lambda: False
        ),
        "current_stream": lambda: torch.cuda.current_stream(),
        "get_current_vllm_config": lambda: SimpleNamespace(parallel_config=CONFIG),
        "get_triton_kernels_version": lambda: None,
        "in_the_same_node_as": lambda group, source_rank: [True],
        "is_forward_context_available": lambda: False,
        "moe_kernel_quantize_input": quantize_input,
        "tl": triton.language,
        "triton": triton,
    },
)

from vllm.distributed.device_communicators import all2all
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reducers
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.prepare_finalize import (
    deepep_ht,
    deepep_ll,
    deepep_v2,
)
from vllm.v1.worker.ubatching import make_ubatch_contexts


def quant_config(rank, kind):
    if kind == "nvfp4":
        scales = torch.full((2,), GLOBAL_SCALE, device=rank.device)
        return FusedMoEQuantConfig.make("nvfp4", a1_gscale=scales)
    if kind is None:
        return FusedMoEQuantConfig.make()
    return FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])


@contextlib.contextmanager
def managing(rank, manager):
    yield manager
    rank.synchronize()
    manager.destroy()


def run_by_token(rank, stages, layer, kind, asynchronous=True):
    x, scales, _, ids, weights = stages.prepare(
        late(rank, layer.x), layer.weights, layer.ids, 8, None, False, quant_config(rank, kind)
    )
    assert (scales is None) == (kind is None)
    x = x if scales is None else dequantize(x, scales).bfloat16()
    out, output = torch.empty_like(layer.x), late(rank, scaled(x, ids, weights, 0))
    arguments = out, output, weights, ids, False, reducers.TopKWeightAndReduceNoOP()
    stages.finalize_async(*arguments)() if asynchronous else stages.finalize(*arguments)
    return x, weights, out


def check_by_token(layer, x, _, out):
    assert_same(x[: len(layer.received)], layer.received, "received rows")
    assert_same(out, layer.result, "the layer's result")


def check_normal(rank, kind):
    with (
        mock.patch.object(deep_ep.Buffer, "num_sms", 20),
        managing(rank, all2all.DeepEPHTAll2AllManager(rank.group)) as manager,
    ):
        layer = routed_layer(rank, (33, 0))
        first = first_expert(rank, layer)
        stages = deepep_ht.DeepEPHTPrepareAndFinalize(manager.get_handle({}), 2, 2, first)
        for asynchronous in (True, False):
            check_by_token(layer, *run_by_token(rank, stages, layer, kind, asynchronous))
            manager.set_num_sms(8)


def check_two_batches(rank):
    """Dual batch overlap: two threads take turns, and communicate on a second stream."""

    def micro_batch(context, layer):
        with context:
            return run_by_token(rank, stages, layer, None)

    layers = [
        routed_layer(rank, tokens, seed=seed) for seed, tokens in enumerate([(33, 5), (1, 9)])
    ]
    first, ready = first_expert(rank, layers[0]), threading.Barrier(3)
    streams = torch.cuda.current_stream(), torch.cuda.Stream()
    contexts = make_ubatch_contexts(2, *streams, ["first", "second"], ready)
    with managing(rank, all2all.DeepEPHTAll2AllManager(rank.group)) as manager:
        stages = deepep_ht.DeepEPHTPrepareAndFinalize(manager.get_handle({}), 2, 2, first)
        with ThreadPoolExecutor(2) as threads:
            results = threads.map(micro_batch, contexts, layers)
            ready.wait()
            contexts[0].cpu_wait_event.set()
        for layer, result in zip(layers, results, strict=True):
            check_by_token(layer, *result)


def check_v2(rank, kind, expand, cpu_sync):
    shape = {"num_max_tokens_per_rank": 64, "hidden": 256, "num_topk": 3, "num_experts": 8}
    options = {
        "do_expand": expand,
        "do_cpu_sync": cpu_sync,
        "expert_alignment": 16 if expand else 1,
    }
    with (
        environment(EP_DISABLE_GIN=1),
        managing(rank, all2all.DeepEPV2All2AllManager(rank.group)) as manager,
    ):
        buffer = manager.get_handle(shape | {"use_fp8_dispatch": kind is not None})
        assert manager.max_sms_used() > 0
        for tokens in ((33, 64), (3, 4)):
            static, layer = (routed_layer(rank, tokens, seed=seed) for seed in (0, 1))
            first = first_expert(rank, layer)
            stages = deepep_v2.DeepEPV2PrepareAndFinalize(buffer, 2, 2, first, 8, 3, **options)
            step = partial(run_by_token, rank, stages, static, kind, asynchronous=not cpu_sync)
            step = step if cpu_sync else replayable(rank, step)
            load(static, layer)
            x, weights, out = step()
            if expand:
                check_expanded(layer, x, weights[:, 0], alignment=16)
                assert_same(out, layer.result, "the layer's result")
            else:
                check_by_token(layer, x, weights, out)


def low_latency_stages(manager, fp8=None):
    shape = {"max_num_tokens_per_dp_rank": 8, "token_hidden_size": 2048, "num_ep_ranks": 2}
    buffer = manager.get_handle(shape | {"num_global_experts": 4, "num_local_experts": 2})
    stages = deepep_ll.DeepEPLLPrepareAndFinalize(buffer, 8, 2, fp8 is not None)
    stages.post_init_setup(SimpleNamespace(supports_packed_ue8m0_act_scales=lambda: fp8 == "ue8m0"))
    return stages


def prepare(stages, layer, config):
    return stages.prepare(layer.x, layer.weights, layer.ids, 4, None, False, config)[:3]


def finalize(stages, layer, output, hook=True):
    out, reducer = torch.empty_like(layer.x), reducers.TopKWeightAndReduceDelegate()
    arguments = out, output, layer.weights, layer.ids, False, reducer
    stages.finalize_async(*arguments)[0]() if hook else stages.finalize(*arguments)
    return out


def check_low_latency(rank, kind, by_block=True):
    """Unless its experts take scales `by_block`, vLLM turns FP8 back into BF16."""
    fp8 = None if kind == "nvfp4" else kind
    config = quant_config(rank, kind if by_block else None)
    with (
        environment(VLLM_DEEPEPLL_NVFP4_DISPATCH=1),
        managing(rank, all2all.DeepEPLLAll2AllManager(rank.group)) as manager,
    ):
        stages = low_latency_stages(manager, fp8)
        for hook, tokens in ((True, (8, 3)), (False, (0, 8))):
            layer = LowLatencyLayer(rank, tokens, fp8=fp8 or (kind and "plain"))  # Scales differ.
            x, scales, meta = prepare(stages, layer, config)
            assert_same(meta.expert_num_tokens, layer.arrival.counts, "counts")
            if kind == "nvfp4":
                check_nvfp4(layer, x, scales, GLOBAL_SCALE)
            elif kind is not None and by_block:
                assert_same(layer.arrival.rows_of(x), layer.arrival.x, "received rows")
                assert_same(layer.arrival.rows_of(scales), layer.arrival.scales, "scales")
            else:
                assert_same(layer.arrival.rows_of(x), layer.received, "received rows")
            assert_same(finalize(stages, layer, layer.output, hook), layer.result, "the result")


def check_masks(rank):
    """Each rank masks the other and goes on with its own experts. Then both retry together."""

    def step(seed, masked):
        layer = LowLatencyLayer(rank, (8, 3), seed=seed)
        x, _, _ = prepare(stages, layer, quant_config(rank, None))
        out = finalize(stages, layer, layer.run_experts(SimpleNamespace(x=x, scales=None)))
        ids = layer.ids.where((layer.ids // 2 == rank.index) | (not masked), -1)
        assert_same(out, scaled(layer.x, ids, layer.weights, 0), "the layer's result")
        expected = [masked and peer != rank.index for peer in range(2)]
        assert manager.query_active_mask().tolist() == expected
        assert not manager.query_fault()
        rank.gather()

    with (
        mock.patch.object(CONFIG, "enable_fault_tolerance", True),
        managing(rank, all2all.DeepEPLLAll2AllManager(rank.group)) as manager,
    ):
        stages = low_latency_stages(manager)
        step(0, masked=False)
        manager.update_mask(1 - rank.index)
        step(1, masked=True)
        manager.clean_buffers()
        step(2, masked=False)
