"""What the caller has set around Shuttle: variables, and PyTorch's modes and allocator."""

import copy
import os
import warnings
from unittest import mock

import pytest
import torch

import shuttle_ep
from shuttle_ep import _heap
from tests.python.harness.apis import ShuttleEnd, connect_low_latency
from tests.python.harness.failures import fails, raises
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.pool import Pool, on_ranks
from tests.python.harness.rank import MIB, environment


@pytest.mark.parametrize("text", ["16M", "16m", "16 MB", "16MiB", "16Mi", "0.015625G", "16384k"])
@on_ranks(1)
def test_a_heaps_size_may_have_a_unit(rank, text):
    with environment(SHUTTLE_HEAP_BYTES=text), rank.communicator(None) as comm:
        fits = [comm.in_heap(comm.empty((size,), torch.uint8)) for size in (16 * MIB + 1, 16 * MIB)]
    assert fits == [False, True]


@pytest.mark.parametrize("text", ["1.5", "-1G", "G", "1 parsec", "1,024", "1e30"])
@on_ranks(1)
def test_any_other_size_is_refused(rank, text):
    problem = f"SHUTTLE_HEAP_BYTES is '{text}'"
    with environment(SHUTTLE_HEAP_BYTES=text), raises("system", 0, problem, "such as 512M"):
        rank.communicator(None)


@on_ranks(2)
def test_choices_flags_times_and_paths_are_read_as_people_write_them(rank, tmp_path):
    variables = {
        "HOME": tmp_path,
        "SHUTTLE_BACKEND": rank.device.type.upper(),
        "SHUTTLE_DUMP_DIR": "~/dumps",
        "SHUTTLE_EXIT_ON_GRAPH_FAULT": "False",
        "SHUTTLE_HOST_STAGING": "true",
        "SHUTTLE_IN_TURN": "off",
        "SHUTTLE_TIMEOUT": "300ms",
        "SHUTTLE_TOPOLOGY": "Mesh",
    }
    with environment(**variables), rank.communicator() as comm:
        assert comm.device == rank.device
        if rank.index == 0:
            with fails(rank, ShuttleEnd(comm), "timeout", 1, "waited 0.3 s"):
                Layer(rank).run(ShuttleEnd(comm))
            assert len(list(tmp_path.glob("dumps/shuttle-*-rank0.json"))) == 1
            assert not os.path.exists("~")
        rank.gather()


@pytest.mark.parametrize("mode", ["meta", "inference"])
@on_ranks(2)
def test_a_communicator_neither_keeps_nor_follows_pytorchs_modes(rank, mode):
    layer, decode = Layer(rank, 512), LowLatencyLayer(rank)
    rows, output = layer.run_experts, decode.output
    with torch.device("meta") if mode == "meta" else torch.inference_mode():
        opened = connect_low_latency(rank, "shuttle_ep", heap_bytes=64 * MIB)
        end = opened.__enter__()
        got = end.dispatch(*layer.arguments)
        results = decode.run(end, output)
    try:
        layer.check(got, end.combine(rows(*got[:3]), got.handle))
        decode.check(*results)
        layer.round(end)
    finally:
        opened.__exit__(None, None, None)


@on_ranks(1)
def test_a_copy_of_a_model_shares_its_communicator(rank):
    with rank.communicator() as comm:
        model = torch.nn.Module()
        model.comm = comm
        model.layer = shuttle_ep.ExpertParallel(comm, [torch.nn.Linear(8, 8)], 1)
        assert copy.deepcopy(model).comm is comm


def test_expandable_segments_are_off_while_an_allocator_that_needs_it_adopts_the_heap():
    given = ["expandable_segments:True,garbage_collection_threshold:0.5"]

    def snapshot():
        expands = "expandable_segments:True" in given[-1]
        settings = {"PYTORCH_CUDA_ALLOC_CONF": given[-1], "expandable_segments": expands}
        return {"allocator_settings": settings}

    engine = mock.Mock(heap_bytes=lambda: 48 * MIB)
    engine.adopt_pool.side_effect = lambda *_: "expandable_segments:False" in given[-1]
    allocator = {"_snapshot": snapshot, "_set_allocator_settings": given.append}
    with (
        mock.patch.multiple(torch.cuda.memory, **allocator),
        mock.patch("shuttle_ep._streams.idle"),
    ):
        assert _heap._adopt(engine, mock.Mock(), torch.device("cuda", 0))
    assert engine.adopt_pool.call_args.args[-1] == 48 * MIB
    assert given[-1] == "garbage_collection_threshold:0.5,expandable_segments:True"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("setting", "used"), [("max_split_size_mb:128", True), ("backend:cudaMallocAsync", False)]
)
def test_a_heap_takes_only_what_the_allocator_can_use(setting, used):
    with environment(PYTORCH_CUDA_ALLOC_CONF=setting), Pool(1, "cuda") as pool:
        pool.run(1, open_a_large_heap, used)


def open_a_large_heap(rank, used):
    layer = Layer(rank, 512)
    with rank.communicator(0) as comm:
        layer.round(ShuttleEnd(comm))
    free = torch.cuda.mem_get_info()[0]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        opened = rank.communicator(1024 * MIB)
    with opened as comm:
        assert free - torch.cuda.mem_get_info()[0] < 256 * MIB
        assert comm.in_heap(layer.round(ShuttleEnd(comm))[0].x) == used
    assert any("PYTORCH_CUDA_ALLOC_CONF" in str(one.message) for one in warned)
