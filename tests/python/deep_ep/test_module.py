"""What `deep_ep` offers without a group: names, signatures, hints and events."""

import importlib.metadata
import inspect
from unittest import mock

import pytest
import torch

import deep_ep
from deep_ep import Buffer, Config, EventOverlap

STREAMS = "previous_event=None, async_finish=False, allocate_on_comm_stream=False"
ELASTIC_STREAMS = (
    "num_sms=0, num_qps=0, previous_event=None, previous_event_before_epilogue=None,"
    " async_with_compute_stream=False, allocate_on_comm_stream=False"
)
SIGNATURES = {
    "Buffer": "group, num_nvl_bytes=0, num_rdma_bytes=0, low_latency_mode=False,"
    " num_qps_per_rank=24, allow_nvlink_for_low_latency_mode=True, allow_mnnvl=False,"
    " explicitly_destroy=False, enable_shrink=False, comm=None",
    "Buffer.get_dispatch_layout": f"self, topk_idx, num_experts, {STREAMS}",
    "Buffer.dispatch": "self, x, handle=None, num_tokens_per_rank=None,"
    " num_tokens_per_rdma_rank=None, is_token_in_rank=None, num_tokens_per_expert=None,"
    " topk_idx=None, topk_weights=None, expert_alignment=1, num_worst_tokens=0, config=None,"
    f" {STREAMS}",
    "Buffer.combine": f"self, x, handle, topk_weights=None, bias=None, config=None, {STREAMS}",
    "Buffer.internode_dispatch": "self, x, handle=None, num_tokens_per_rank=None,"
    " num_tokens_per_rdma_rank=None, is_token_in_rank=None, num_tokens_per_expert=None,"
    f" topk_idx=None, topk_weights=None, expert_alignment=1, config=None, {STREAMS}",
    "Buffer.internode_combine": "self, x, handle, topk_weights=None, bias=None, config=None,"
    f" {STREAMS}",
    "Buffer.get_local_buffer_tensor": "self, dtype, size=None, offset=0, use_rdma_buffer=False",
    "Buffer.set_num_sms": "new_num_sms",
    "Buffer.get_dispatch_config": "num_ranks",
    "Buffer.get_combine_config": "num_ranks",
    "ElasticBuffer": "group, num_bytes=None, num_cpu_bytes=0, num_max_tokens_per_rank=0, hidden=0,"
    " num_topk=0, use_fp8_dispatch=False, deterministic=False, allow_hybrid_mode=True,"
    " allow_multiple_reduction=True, prefer_overlap_with_compute=True, sl_idx=3,"
    " num_allocated_qps=0, num_cpu_timeout_secs=300, num_gpu_timeout_secs=100,"
    " explicitly_destroy=False",
    "ElasticBuffer.get_buffer_size_hint": "group, num_max_tokens_per_rank, hidden, num_topk=0,"
    " use_fp8_dispatch=False, allow_hybrid_mode=True, allow_multiple_reduction=True",
    "ElasticBuffer.barrier": "self, use_comm_stream=True, with_cpu_sync=False, sequential=True",
    "ElasticBuffer.get_theoretical_num_sms": "self, num_experts, num_topk, num_scaleout_topk=0,"
    " rdma_gbs=0, nvlink_gbs=0, sm_read_gbs=200, sm_write_gbs=50",
    "ElasticBuffer.get_theoretical_num_qps": "self, num_sms",
    "ElasticBuffer.dispatch": "self, x, topk_idx=None, topk_weights=None,"
    " cumulative_local_expert_recv_stats=None, num_experts=None, num_max_tokens_per_rank=None,"
    f" expert_alignment=None, {ELASTIC_STREAMS}, handle=None, do_handle_copy=True,"
    " do_cpu_sync=None, do_expand=False, do_zero_padding=False, use_tma_aligned_col_major_sf=False",
    "ElasticBuffer.combine": f"self, x, handle, topk_weights=None, bias=None, {ELASTIC_STREAMS}",
    "Config": "num_sms=20, num_max_nvl_chunked_send_tokens=6, num_max_nvl_chunked_recv_tokens=256,"
    " num_max_rdma_chunked_send_tokens=6, num_max_rdma_chunked_recv_tokens=256",
    "EventOverlap": "event=None, extra_tensors=None",
    "EventOverlap.current_stream_wait": "self, release_handle=False",
    "EventOverlap.register_hook_after_wait": "self, hook_after_wait",
    "get_physical_domain_size": "group",
    "get_logical_domain_size": "group, allow_hybrid_mode=True",
}


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("deep_ep._C", ["Config", "EventHandle"]),
        ("deep_ep_cpp", ["Config", "EventHandle"]),
        ("deep_ep.buffer", ["Buffer"]),
        ("deep_ep.buffers.elastic", ["ElasticBuffer", "EPHandle"]),
        ("deep_ep.buffers.legacy", ["Buffer"]),
        ("deep_ep.utils", ["EventHandle", "EventOverlap"]),
        ("deep_ep.utils.event", ["EventHandle", "EventOverlap"]),
    ],
)
def test_the_import_paths_of_both_releases_give_the_same_classes(module, names):
    for name in names:
        assert getattr(importlib.import_module(module), name) is getattr(deep_ep, name)


def test_the_distributions_version_is_the_modules():
    assert importlib.metadata.version("deep_ep") == deep_ep.__version__ == "2.1.0+shuttle"


def test_constants():
    assert deep_ep.topk_idx_t is torch.int64
    assert deep_ep.__version__.startswith("2.1.0")
    assert Buffer.num_sms == 20
    assert Buffer.is_sm90_compiled() is True
    assert isinstance(Config(), Config | None)  # vLLM's annotations evaluate this union.


@pytest.mark.parametrize("path", SIGNATURES)
def test_arguments_have_the_names_order_and_defaults_of_deep_ep(path):
    target = deep_ep
    for name in path.split("."):
        target = getattr(target, name)
    parameters = [
        p for p in inspect.signature(target).parameters.values() if p.name != "use_fabric"
    ]
    assert {p.kind for p in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[path]


def test_a_buffer_needs_a_group_or_a_comm():
    with pytest.raises(ValueError, match="group"):
        Buffer(None)


@pytest.mark.parametrize(
    ("config", "ranks", "nvl", "rdma"),
    [
        (Config(), 2, 83_927_552, 0),
        (Config(24, 8, 512), 8, 805_701_504, 0),
        (Config(20, 6, 288, 6, 128), 16, 377_673_984, 86_637_184),  # 128 is rounded up to 132.
    ],
)
def test_size_hints_follow_the_formulas_of_deep_ep(config, ranks, nvl, rdma):
    assert config.get_nvl_buffer_size_hint(14336, ranks) == nvl
    assert config.get_rdma_buffer_size_hint(14336, ranks) == rdma


@pytest.mark.parametrize("sizes", [(0, 256, 6, 256), (256, 256, 6, 256), (6, 256, 100, 100)])
def test_a_config_refuses_chunks_that_deep_ep_refuses(sizes):
    with pytest.raises(RuntimeError, match="Config"):
        Config(20, *sizes)


def test_default_configs_follow_set_num_sms(monkeypatch):
    monkeypatch.setattr(Buffer, "num_sms", Buffer.num_sms)
    Buffer.set_num_sms(8)
    with pytest.raises(AssertionError):
        Buffer.set_num_sms(7)
    assert Buffer.num_sms == 8
    for ranks, chunk in ((8, 256), (16, 288), (64, 288)):
        expected = Config(8, 6, chunk).get_nvl_buffer_size_hint(4096, ranks)
        for config in (Buffer.get_dispatch_config(ranks), Buffer.get_combine_config(ranks)):
            assert config.get_nvl_buffer_size_hint(4096, ranks) == expected


def test_an_empty_event_is_a_context_but_cannot_be_waited_for():
    overlap = EventOverlap(extra_tensors=("kept",))
    with overlap as entered:
        assert entered is overlap
    assert (overlap.event, overlap.extra_tensors) == (None, ("kept",))
    with pytest.raises(AssertionError):
        overlap.current_stream_wait()


def test_one_hook_runs_once_after_the_wait():
    spy = mock.Mock()
    overlap = EventOverlap(spy)
    overlap.register_hook_after_wait(spy.hook)
    with pytest.raises(AssertionError):
        overlap.register_hook_after_wait(spy.second_hook)
    overlap.current_stream_wait()
    overlap.current_stream_wait(release_handle=True)
    wait = mock.call.current_stream_wait()
    assert spy.mock_calls == [wait, mock.call.hook(), wait]
    assert overlap.event is None


def test_a_context_waits_on_leaving_and_releases_only_when_asked():
    spy = mock.Mock()
    overlap = EventOverlap(spy)
    with overlap:
        spy.current_stream_wait.assert_not_called()
    assert overlap.event is spy
    with overlap(release_handle=True) as entered:
        assert entered is overlap
    assert overlap.event is None
    assert spy.current_stream_wait.call_count == 2
