"""A failure in one node reaches the ranks of all, with its cause and its culprit."""

import time

import pytest

import shuttle_ep
from tests.python.harness.apis import connect, connect_low_latency
from tests.python.harness.failures import fails, raises
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment

pytestmark = pytest.mark.lengthy

# Rank 3 is the culprit. On rails rank 0 can hear of it only through another rank.
each_way = pytest.mark.parametrize(
    ("api", "topology", "network"),
    [("shuttle_ep", "rails", "libfabric"), ("deep_ep", "mesh", "wire")],
)
both_modes = pytest.mark.parametrize("kind", [Layer, LowLatencyLayer])


@each_way
@both_modes
@pytest.mark.parametrize("flaw", ["bad_expert_id", "mismatch", "invalid_argument"])
@on_ranks(4)
def test_a_flaw_on_one_rank_ends_the_communicator_on_all(rank, api, topology, network, kind, flaw):
    good, layer = kind(rank), kind(rank)
    if rank.index == 3 and flaw == "bad_expert_id":
        layer.ids[2, 1] = 4
    elif rank.index == 3:
        layer.x = layer.x[:, :1024] if flaw == "mismatch" else layer.x[:3]
    text = {
        "bad_expert_id": "token 2 of rank 3 has expert id 4 in slot 1",
        "mismatch": "the hidden size is 1024 on rank 3 but 2048 on rank",
        "invalid_argument": "has shape [4, 2]; it must be [3, any]",
    }[flaw]
    with split_into_nodes(2, topology, network), connect_low_latency(rank, api) as end:
        good.round(end)
        rank.gather()
        with fails(rank, end, flaw, 3, text):
            layer.run(end)
        with fails(rank, end, flaw, 3, "cannot be used again"):
            good.run(end)


@each_way
@on_ranks(4)
def test_an_overflow_of_max_rows_is_an_error_on_all(rank, api, topology, network):
    layer = Layer(rank, among=range(3, 4))
    with split_into_nodes(2, topology, network), connect(rank, api) as end:
        layer.round(end, max_rows=16)
        rank.gather()
        with fails(rank, end, "capacity", 3, "rank 3 has 16 rows to receive but room for 15"):
            layer.run(end, max_rows=15)


@each_way
@on_ranks(4)
def test_calls_of_different_modes_are_an_error_at_once(rank, api, topology, network):
    layer = (Layer if rank.index == 3 else LowLatencyLayer)(rank)
    with (
        split_into_nodes(2, topology, network),
        connect_low_latency(rank, api) as end,
        fails(rank, end, "mismatch", 3, "the call is"),
    ):
        layer.run(end)


@each_way
@on_ranks(4)
def test_calls_that_all_ranks_refuse_leave_the_communicator_usable(rank, api, topology, network):
    with split_into_nodes(2, topology, network), connect_low_latency(rank, api) as end:
        for kind in (Layer, LowLatencyLayer):
            layer = kind(rank)
            layer.x = layer.x[:3]
            with raises("invalid_argument", rank.index, "has shape"):
                layer.run(end)
            Layer(rank).round(end)
            LowLatencyLayer(rank).round(end)


@both_modes
@on_ranks(4)
def test_a_rank_that_misses_the_timeout_is_named_and_hears_of_it(rank, kind):
    layer, timeout = kind(rank), 1.5
    with (
        split_into_nodes(2, "rails", "wire"),
        connect_low_latency(rank, "shuttle_ep", timeout=timeout) as end,
    ):
        if rank.index == 3:
            rank.gather()
        start = time.monotonic()
        with fails(rank, end, "timeout", 3, "for rank 3"):
            layer.run(end)
        assert time.monotonic() - start < 2 * timeout + 3
        if rank.index != 3:
            rank.gather()


@on_ranks(4)
def test_a_handle_of_other_nodes_is_an_error(rank):
    layer = Layer(rank)
    with split_into_nodes(1, network="wire"), connect(rank, "shuttle_ep", heap_bytes=0) as end:
        got = end.dispatch(*layer.arguments)
    with (
        split_into_nodes(2, network="wire"),
        connect(rank, "shuttle_ep", heap_bytes=0) as end,
        pytest.raises(shuttle_ep.Error, match="handle"),
    ):
        end.combine(got.x, got.handle)
        end.settle()


BAD_KEYWORDS = [
    ({"ranks_per_node": 0}, "ranks_per_node is 0"),
    ({"ranks_per_node": "2"}, "pass an integer"),
    ({"topology": "ring"}, "pass 'mesh' or 'rails'"),
    ({"network": "wire"}, "pass 'libfabric' or 'nvshmem'"),
    ({"eager": "0"}, "eager is '0'"),
    ({"nic": 0}, "nic is 0"),
    ({"nic": "lo\0"}, "pass a name"),
    ({"nic": "absent0"}, "absent0"),
    ({"service_level": 16}, "from 0 to 15"),
    ({"service_level": 3}, "has no service levels"),
    ({"host_staging": False}, "host_staging"),
    ({"host_staging": "no"}, "host_staging is 'no'"),
    ({"ranks_per_node": 1}, "is 1 but that of rank 0 is 2"),
    ({"topology": "rails"}, "is rails but that of rank 0 is mesh"),
]
BAD_VARIABLES = {
    "SHUTTLE_RANKS_PER_NODE": "0",
    "SHUTTLE_TOPOLOGY": "ring",
    "SHUTTLE_NETWORK": "ethernet",
    "SHUTTLE_EAGER": "perhaps",
    "SHUTTLE_SERVICE_LEVEL": "16",
    "SHUTTLE_HOST_STAGING": "2",
}


@on_ranks(4)
def test_a_bad_or_odd_option_on_one_rank_is_a_start_up_error_on_all(rank):
    culprit = rank.index == 3
    with split_into_nodes(2):
        for options, text in BAD_KEYWORDS:
            with raises("system", 3, "start-up: on rank 3", text):
                rank.communicator(0, **(options if culprit else {}))
        for name, value in BAD_VARIABLES.items():
            with (
                environment(**({name: value} if culprit else {})),
                raises("system", 3, "start-up: on rank 3", name, value),
            ):
                rank.buffer(0)


@on_ranks(4)
def test_what_the_nodes_or_the_network_cannot_do_is_refused_with_the_reason(rank):
    with split_into_nodes(3), raises("system", 0, "start-up", "equal nodes of 3"):
        rank.communicator(0)
    for network in ("libfabric", "wire"):  # This wire splits its packets.
        with split_into_nodes(2, network=network), raises("system", 0, "start-up", "eager"):
            rank.communicator(0, staging_bytes=1 << 20, eager=True)
    if not rank.on_gpu:
        with split_into_nodes(2, network="nvshmem"), raises("system", 0, "start-up", "NVSHMEM"):
            rank.communicator(0)


@on_ranks(4)
def test_staging_for_a_mesh_is_refused_on_rails(rank):
    staging = shuttle_ep.staging_bytes(4, 64, 2048, 8, topology="mesh")
    with (
        split_into_nodes(2, "rails", "wire"),
        connect_low_latency(rank, "shuttle_ep", staging=staging) as end,
    ):
        with raises("invalid_argument", rank.index, "staging"):
            LowLatencyLayer(rank, max_tokens=64, topk=8).run(end)
        LowLatencyLayer(rank).round(end)


@pytest.mark.parametrize("options", [{"ranks_per_node": 0}, {"topology": "ring"}, {"eager": 2}])
def test_the_staging_size_refuses_a_bad_option(options):
    with raises("invalid_argument", -1, "staging size", *options):
        shuttle_ep.staging_bytes(4, 8, 128, **options)
