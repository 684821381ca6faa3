"""A failure reaches every rank with its cause and its culprit."""

import pytest
import torch

from tests.python.harness.apis import ShuttleEnd, both_apis, connect
from tests.python.harness.failures import fails, raises
from tests.python.harness.layer import Layer
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment

# These tests need no heap, and a communicator starts faster without one.
NO_HEAP = {"heap_bytes": 0}


@both_apis
@pytest.mark.parametrize("bad", [4, -2, 2**32 + 1])
@on_ranks(2)
def test_a_bad_id_is_named_with_its_token(rank, api, bad):
    layer = Layer(rank)
    if rank.index == 1:
        layer.ids[2, 1] = bad
    text = f"token 2 of rank 1 has expert id {bad} in slot 1"
    with connect(rank, api, **NO_HEAP) as end, fails(rank, end, "bad_expert_id", 1, text):
        layer.run(end)


@both_apis
@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"hidden": 1024}, "the hidden size is 1024 on rank 1 but 2048 on rank 0"),
        ({"experts": 8}, "the number of experts is 8 on rank 1 but 4 on rank 0"),
        ({"topk": 3}, "the top-k is 3 on rank 1 but 2 on rank 0"),
        ({}, "the dtype is float16 on rank 1 but bfloat16 on rank 0"),
    ],
    ids=["hidden", "experts", "topk", "dtype"],
)
@on_ranks(2)
def test_a_mismatch_gives_the_field_and_both_values(rank, api, change, text):
    layer = Layer(rank, (3, 7), **(change if rank.index == 1 else {}))
    if rank.index == 1 and not change:
        layer.x = layer.x.half()
    with connect(rank, api, **NO_HEAP) as end, fails(rank, end, "mismatch", 1, text):
        end.dispatch(*layer.arguments)


@on_ranks(3)
def test_the_rank_that_differs_from_most_is_the_culprit(rank):
    layer = Layer(rank)
    text = "the row order is expert-major on rank 0 but rank-major on rank 1"
    with rank.communicator(0) as comm, fails(rank, ShuttleEnd(comm), "mismatch", 0, text):
        comm.dispatch(layer.x, layer.ids, num_experts=4, expert_major=rank.index == 0)


BAD_ARGUMENTS = {
    "shape": (lambda x, ids, w: (x[:3], ids, w), "has shape [4, 2]; it must be [3, any]"),
    "type": (lambda x, ids, w: (x, ids, w.double()), "has dtype torch.float64"),
    "device": (lambda x, ids, w: (x.to("meta"), ids, w), "x is on meta"),
    "row": (lambda x, ids, w: (x[:, :7], ids, w), "the hidden size is 7"),
}


@both_apis
@pytest.mark.parametrize("flaw", BAD_ARGUMENTS)
@on_ranks(3)
def test_a_bad_argument_on_one_rank_ends_the_communicator_on_all(rank, api, flaw):
    spoil, text = BAD_ARGUMENTS[flaw]
    layer = Layer(rank)
    arguments = layer.arguments[:3]
    with connect(rank, api, **NO_HEAP) as end:
        with fails(rank, end, "invalid_argument", 1, text):
            end.dispatch(*(spoil(*arguments) if rank.index == 1 else arguments), layer.experts)
        with fails(rank, end, "invalid_argument", 1, "rank 1 refused", "cannot be used again"):
            layer.run(end)


@both_apis
@on_ranks(2)
def test_a_bad_combine_input_on_one_rank_reaches_the_other(rank, api):
    with connect(rank, api, **NO_HEAP) as end:
        got = end.dispatch(*Layer(rank).arguments)
        with fails(rank, end, "invalid_argument", 0, "combine", "x has dtype torch.int16"):
            end.combine(got.x.view(torch.int16) if rank.index == 0 else got.x, got.handle)


@on_ranks(2)
def test_calls_that_all_ranks_refuse_leave_the_communicator_usable(rank):
    layer = Layer(rank)
    x, ids = layer.x, layer.ids
    with rank.communicator() as comm:
        got = comm.dispatch(x, ids, num_experts=4)
        calls = {
            "there is no routing": lambda: comm.dispatch(x),
            "x is a list": lambda: comm.dispatch([1], ids, num_experts=4),
            "torch.float32": lambda: comm.dispatch(x, ids.float(), num_experts=4),
            "experts is 4097": lambda: comm.dispatch(x, ids, num_experts=4097),
            "top-k is 34": lambda: comm.dispatch(x, ids.repeat(1, 17), num_experts=4),
            "max_rows is -1": lambda: comm.dispatch(x, ids, num_experts=4, max_rows=-1),
            "no alignment": lambda: comm.dispatch(x, ids, num_experts=4, alignment=8),
            "SMs is 0": lambda: comm.dispatch(x, ids, num_experts=4, sms=0),
            "the scales": lambda: comm.dispatch(x, ids, num_experts=4, scales=x.double()),
            "a handle fixes the routing": lambda: comm.dispatch(x, ids, handle=got.handle),
            "the handle is a NoneType": lambda: comm.combine(got.x, None),
            "3 biases": lambda: comm.combine(got.x, got.handle, bias=[x, x, x]),
            "a bias has shape": lambda: comm.combine(got.x, got.handle, bias=x[:1]),
        }
        for text, call in calls.items():
            with raises("invalid_argument", rank.index, text):
                call()
            layer.round(ShuttleEnd(comm))


@both_apis
@on_ranks(2)
def test_an_overflow_of_max_rows_is_an_error_that_every_later_call_repeats(rank, api):
    layer = Layer(rank, among=range(2, 4))
    text = "rank 1 has 8 rows to receive but room for 7"
    with connect(rank, api) as end:
        got, _ = layer.round(end, max_rows=8)
        with fails(rank, end, "capacity", 1, text):
            end.dispatch(*layer.arguments, max_rows=7)
        for call in (lambda: layer.run(end), lambda: end.combine(got.x, got.handle), end.settle):
            with raises("capacity", 1, text):
                call()
        layer.check_dispatch(got)


@both_apis
@pytest.mark.parametrize("change", [{}, {"hidden": 1024}, {"topk": 3}], ids=str)
@on_ranks(2)
def test_handles_of_different_dispatches_are_named_whatever_else_differs(rank, api, change):
    layers = Layer(rank), Layer(rank, **change)
    with connect(rank, api, **NO_HEAP) as end:
        got = [end.dispatch(*layer.arguments) for layer in layers][rank.index]
        with fails(rank, end, "mismatch", 1, "the handle of rank 1 is from another dispatch"):
            end.combine(got.x, got.handle)


@both_apis
@on_ranks(2)
def test_different_calls_are_an_error(rank, api):
    layer = Layer(rank)
    text = "the call is combine on rank 1 but a new dispatch on rank 0"
    with connect(rank, api, **NO_HEAP) as end:
        got = end.dispatch(*layer.arguments)
        with fails(rank, end, "mismatch", 1, text):
            if rank.index == 0:
                end.dispatch(*layer.arguments)
            else:
                end.combine(got.x, got.handle)


@both_apis
@pytest.mark.parametrize(
    ("heap", "variables", "text"),
    [(1 << 44, {}, "smaller heap"), (0, {"SHUTTLE_TIMEOUT": "soon"}, "SHUTTLE_TIMEOUT is 'soon'")],
    ids=["heap", "timeout"],
)
@on_ranks(3)
def test_a_failed_start_on_one_rank_is_an_error_on_all(rank, api, heap, variables, text):
    culprit = rank.index == 2
    with (
        environment(**(variables if culprit else {})),
        raises("system", 2, "start-up: on rank 2", text),
        connect(rank, api, heap_bytes=heap if culprit else 0),
    ):
        pass


@on_ranks(2)
def test_the_number_of_sms_is_checked_however_often_it_has_been_used(rank):
    ids = torch.zeros(4, 2, dtype=torch.int64, device=rank.device)
    with rank.communicator() as comm:
        assert comm.layout(ids, 4, sms=2).tokens_per_rank.tolist() == [4, 0]
        with raises("invalid_argument", rank.index, "2.0; pass an integer"):
            comm.layout(ids, 4, sms=2.0)
