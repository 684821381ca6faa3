"""The exact layer through vLLM's own buffer managers and prepare-and-finalize classes."""

import os
from types import SimpleNamespace
from unittest import mock

# V2 rewrites ids in a Triton kernel. With no GPU, vLLM keeps Triton only if devices are hidden.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import torch
from vllm.distributed.device_communicators import all2all
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reducers
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll, deepep_v2

from tests.python.harness.clients import first_expert, routed_layer
from tests.python.harness.layer import scaled
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.rank import environment
from tests.python.harness.reference import assert_same

PLAIN = FusedMoEQuantConfig.make()


def check(rank):
    config = SimpleNamespace(parallel_config=SimpleNamespace(enable_fault_tolerance=True))
    with (
        environment(VLLM_DEEPEP_BUFFER_SIZE_MB=16),
        mock.patch("vllm.distributed.parallel_state.get_dp_group"),
        mock.patch("vllm.distributed.parallel_state.get_tp_group"),
        mock.patch.object(all2all, "get_current_vllm_config", lambda: config),
        mock.patch("vllm.model_executor.layers.fused_moe.modular_kernel.PIN_MEMORY", False),
        # vLLM's own demands on NCCL, which Shuttle does not use.
        mock.patch.object(all2all, "has_deep_ep_v2", lambda: True),
        mock.patch.object(all2all.DeepEPV2All2AllManager, "_check_gin_support"),
    ):
        check_normal(rank)
        check_low_latency(rank)
        check_v2(rank)


def check_normal(rank):
    manager = all2all.DeepEPHTAll2AllManager(rank.group)
    layer = routed_layer(rank, (33, 0))
    first = first_expert(rank, layer)
    stages = deepep_ht.DeepEPHTPrepareAndFinalize(manager.get_handle({}), 2, 2, first)
    check_by_token(stages, layer)
    manager.destroy()


def check_v2(rank):
    manager = all2all.DeepEPV2All2AllManager(rank.group)
    shape = {"num_max_tokens_per_rank": 64, "hidden": 256, "num_topk": 3}
    buffer = manager.get_handle(shape | {"use_fp8_dispatch": False, "num_experts": 8})
    for tokens in ((33, 64), (3, 4)):
        layer = routed_layer(rank, tokens)
        first = first_expert(rank, layer)
        check_by_token(deepep_v2.DeepEPV2PrepareAndFinalize(buffer, 2, 2, first, 8, 3), layer)
    manager.destroy()


def check_by_token(stages, layer):
    x, _, _, ids, weights = stages.prepare(layer.x, layer.weights, layer.ids, 8, None, False, PLAIN)
    assert_same(x[: len(layer.received)], layer.received, "received rows")
    out, reducer = torch.empty_like(layer.x), reducers.TopKWeightAndReduceNoOP()
    stages.finalize_async(out, scaled(x, ids, weights, 0), weights, ids, False, reducer)()
    assert_same(out, layer.result, "the layer's result")


def check_low_latency(rank):
    manager = all2all.DeepEPLLAll2AllManager(rank.group)
    shape = {"max_num_tokens_per_dp_rank": 8, "token_hidden_size": 2048, "num_ep_ranks": 2}
    buffer = manager.get_handle(shape | {"num_global_experts": 4, "num_local_experts": 2})
    for fp8 in (None, "plain"):
        layer = LowLatencyLayer(rank, (8, 3), fp8=fp8)
        stages = deepep_ll.DeepEPLLPrepareAndFinalize(buffer, 8, 2, fp8 is not None)
        x, _, meta, _, _ = stages.prepare(layer.x, layer.weights, layer.ids, 4, None, False, PLAIN)
        assert_same(meta.expert_num_tokens, layer.arrival.counts, "counts")
        assert_same(layer.arrival.rows_of(x), layer.received, "received rows")
        out, reducer = torch.empty_like(layer.x), reducers.TopKWeightAndReduceDelegate()
        stages.finalize_async(out, layer.output, layer.weights, layer.ids, False, reducer)[0]()
        assert_same(out, layer.result, "the layer's result")
    manager.destroy()
