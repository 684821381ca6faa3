"""Making a `deep_ep.Buffer`, and what it offers beside its data calls."""

from types import SimpleNamespace

import pytest
import torch

import deep_ep
from tests.python.harness.apis import DeepEnd, connect
from tests.python.harness.failures import raises
from tests.python.harness.layer import Layer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import MIB, environment
from tests.python.harness.reference import assert_same


@on_ranks(2)
def test_attributes_repeat_the_arguments(rank):
    buffer = deep_ep.Buffer(rank.group, 16 * MIB, 4096)
    assert (buffer.rank, buffer.group, buffer.group_size) == (rank.index, rank.group, 2)
    assert (buffer.num_nvl_bytes, buffer.num_rdma_bytes) == (16 * MIB, 4096)
    assert not (buffer.low_latency_mode or buffer.explicitly_destroy or buffer.enable_shrink)
    assert buffer.runtime is not None
    stream = buffer.get_comm_stream()
    assert stream.priority < 0 if rank.on_gpu else stream is None
    with pytest.raises(AssertionError, match="explicitly_destroy"):
        buffer.destroy()
    Layer(rank).round(DeepEnd(buffer, rank))


@on_ranks(3)
def test_one_node_is_one_domain(rank):
    assert deep_ep.get_physical_domain_size(rank.group) == (1, 3)
    assert deep_ep.get_logical_domain_size(rank.group) == (1, 3)
    assert deep_ep.get_logical_domain_size(rank.group, allow_hybrid_mode=False) == (1, 3)


@on_ranks(3)
def test_an_mpi4py_communicator_can_stand_for_the_group(rank):
    comm = SimpleNamespace(
        Get_rank=lambda: rank.index, Get_size=lambda: rank.size, allgather=rank.gather
    )
    buffer = deep_ep.Buffer(None, 16 * MIB, comm=comm)
    assert (buffer.rank, buffer.group_size) == (rank.index, 3)
    Layer(rank, experts=6).round(DeepEnd(buffer, rank))


@on_ranks(2)
def test_zeroing_the_local_buffer_harms_no_result_and_no_later_call(rank):
    layer = Layer(rank, 64)
    with rank.buffer(16 * MIB, num_rdma_bytes=4096) as buffer:
        end = DeepEnd(buffer, rank)
        results = layer.run(end)
        for rdma, size in ((False, 16 * MIB), (True, 4096)):
            whole = buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=rdma).zero_()
            assert (whole.shape, whole.device) == ((size,), rank.device)
            part = buffer.get_local_buffer_tensor(torch.int32, torch.Size([2, 3]), 8, rdma)
            assert part.fill_(-1).shape == (2, 3)
            assert whole[:40].tolist() == [0] * 8 + [255] * 24 + [0] * 8
        layer.check(*results)
        Layer(rank, seed=1).round(end)


@on_ranks(2)
def test_the_environment_overrides_num_nvl_bytes(rank):
    impossible = 1 << 44
    with environment(SHUTTLE_HEAP_BYTES=16 * MIB), rank.buffer(impossible) as buffer:
        assert buffer.num_nvl_bytes == impossible
        Layer(rank).round(DeepEnd(buffer, rank))
    with environment(SHUTTLE_HEAP_BYTES="much"), raises("system", 0, "SHUTTLE_HEAP_BYTES"):
        rank.buffer()


@on_ranks(2)
def test_a_handle_survives_a_buffer_that_is_replaced_without_being_destroyed(rank):
    layer = Layer(rank, 40)
    end = DeepEnd(deep_ep.Buffer(rank.group, 16 * MIB, 0), rank)
    got = end.dispatch(*layer.arguments)
    end = DeepEnd(deep_ep.Buffer(rank.group, 32 * MIB, 0), rank)
    assert_same(end.dispatch_again(-layer.x, got.handle), -layer.received, "cached rows")
    layer.check(got, end.combine(layer.run_experts(*got[:3]), got.handle))


@on_ranks(2)
def test_use_fabric_of_sglangs_fork_falls_back_where_there_is_none(rank):
    with connect(rank, "deep_ep", use_fabric=True) as end:
        Layer(rank).round(end)


@on_ranks(1)
def test_views_of_the_local_buffer_share_their_values_in_any_mode(rank):
    with rank.buffer(64) as buffer:
        with torch.inference_mode(), torch.device("meta"):
            early, other = (buffer.get_local_buffer_tensor(torch.int32, None, n) for n in (0, 8))
            early.zero_()[3] = 7
        assert other.tolist() == [0, 7] + [0] * 12
        assert (other.is_contiguous(), other.data_ptr()) == (True, early.data_ptr() + 8)
        late = buffer.get_local_buffer_tensor(torch.int32)
        torch.add(late, 1, out=early)
        other.zero_()
        late[15] = 5
        assert torch.cat([early]).tolist() == [1, 1] + [0] * 13 + [5]


@pytest.mark.parametrize("per_node", [4, 2])
@on_ranks(4)
def test_the_runtime_describes_the_nodes(rank, per_node):
    with split_into_nodes(per_node, network="wire"), rank.buffer(0) as buffer:
        runtime = buffer.runtime
        assert runtime.get_num_rdma_ranks() == 4 // per_node
        assert runtime.get_rdma_rank() == rank.index // per_node
        assert runtime.get_root_rdma_rank(True) == rank.index % per_node
        assert runtime.get_root_rdma_rank(False) == 0
        assert runtime.get_local_device_id() == (0 if rank.on_gpu else -1)
        assert runtime.is_available() is True
    assert runtime.is_available() is False
