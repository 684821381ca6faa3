"""`deep_ep` only renames: a call's work is one call into C++."""

import ast
import sys
from pathlib import Path

import pytest
import torch

import deep_ep
import shuttle_ep
from shuttle_ep._torch import is_warming_up_a_graph
from tests.python.harness.layer import Layer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks

MAX_FRAMES = 6
# A dataclass's methods come from no file.
OWN_CODE = (*deep_ep.__path__, *shuttle_ep.__path__, "<string>")
# C++ asks this of PyTorch once its compiler is loaded, which any earlier test may have done.
CALLBACK = is_warming_up_a_graph.__code__

both_ways = pytest.mark.parametrize("asynchronous", [False, True])


def warm(function, *arguments, **options):
    """Makes the call twice, and counts Shuttle's frames in the second."""
    frames = []

    def count(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(OWN_CODE) and code is not CALLBACK:
            frames.append(code.co_name)

    function(*arguments, **options)
    sys.setprofile(count)
    try:
        result = function(*arguments, **options)
    finally:
        sys.setprofile(None)
    assert 1 <= len(frames) <= MAX_FRAMES, frames
    return result


def with_scales(x):
    return x.to(torch.float8_e4m3fn), torch.ones(len(x), x.shape[1] // 128, device=x.device)


@both_ways
@on_ranks(2)
def test_the_normal_mode(rank, asynchronous):
    layer, stream = Layer(rank, 512), {"async_finish": asynchronous}
    with rank.buffer() as buffer:
        per_rank, _, per_expert, in_rank, _ = warm(
            buffer.get_dispatch_layout, layer.ids, 4, **stream
        )
        routing = per_rank, None, in_rank, per_expert, layer.ids, layer.weights, 8
        for x in (with_scales(layer.x), layer.x):
            rows, _, weights, _, handle, _ = warm(buffer.dispatch, x, None, *routing, **stream)
            warm(buffer.dispatch, x, handle, **stream)
        warm(buffer.combine, rows, handle, weights, layer.x, **stream)


@pytest.mark.parametrize("option", ["none", "async_finish", "return_recv_hook"])
@on_ranks(2)
def test_the_low_latency_mode(rank, option):
    def received(function, *arguments):
        result = function(*arguments, **({} if option == "none" else {option: True}))
        if option == "return_recv_hook":
            result[-1]()
        return result

    layer = Layer(rank)
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(4, 2048, 2, 4)
    with rank.buffer(0, num_rdma_bytes=size, low_latency_mode=True) as buffer:
        (rows, _), _, handle, *_ = warm(
            received, buffer.low_latency_dispatch, layer.x, layer.ids, 4, 4
        )
        output = torch.zeros_like(rows, dtype=torch.bfloat16)
        warm(received, buffer.low_latency_combine, output, layer.ids, layer.weights, handle)


@both_ways
@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.parametrize("host_waits", [False, True])
@on_ranks(2)
def test_the_elastic_buffer(rank, asynchronous, expand, host_waits):
    layer, stream = Layer(rank, 512), {"async_with_compute_stream": asynchronous}
    statistics = torch.zeros(2, dtype=torch.int32, device=rank.device)
    form = {"do_expand": expand, "use_tma_aligned_col_major_sf": True, **stream}
    routing = layer.ids, layer.weights, statistics, 4
    with rank.elastic_buffer(num_max_tokens_per_rank=512) as buffer:
        for x in (with_scales(layer.x), layer.x):
            rows, _, weights, handle, _ = warm(
                buffer.dispatch, x, *routing, do_cpu_sync=host_waits, **form
            )
            warm(buffer.dispatch, x, handle=handle, **form)
        warm(buffer.combine, rows, handle, weights, layer.x, **stream)


@both_ways
@pytest.mark.parametrize("flag", ["allow_hybrid_mode", "allow_multiple_reduction"])
@pytest.mark.parametrize("per_node", [2, 1])
@on_ranks(2)
def test_an_elastic_combine_without_partial_sums(rank, asynchronous, flag, per_node):
    layer, stream = Layer(rank, 512), {"async_with_compute_stream": asynchronous}
    with (
        split_into_nodes(per_node, network="wire"),
        rank.elastic_buffer(num_max_tokens_per_rank=512, **{flag: False}) as buffer,
    ):
        for expand in (False, True):
            rows, _, weights, handle, _ = buffer.dispatch(
                layer.x, layer.ids, layer.weights, num_experts=4, do_expand=expand
            )
            warm(buffer.combine, rows, handle, weights, layer.x, **stream)


def test_it_imports_one_private_module_of_shuttles():
    imported = set()
    for path in Path(deep_ep.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module == "shuttle_ep":
                imported.update(f"shuttle_ep.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    assert {name for name in imported if name.startswith("shuttle_ep._")} == {"shuttle_ep._interop"}
