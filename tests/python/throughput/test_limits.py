"""Corners that random cases reach too seldom to be relied on."""

from dataclasses import replace

import pytest
import torch

from tests.python.harness.case import Case, Payload, check_case
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import HEAP_BYTES

pytestmark = pytest.mark.lengthy

both_ways = pytest.mark.parametrize("heap", [0, HEAP_BYTES], ids=["window", "heap"])


def check_in_both_orders(rank, comm, case):
    for alignment in (None, 8):
        check_case(rank, comm, replace(case, alignment=alignment, output_in_heap=(True,)))


@both_ways
@on_ranks(2)
def test_rings_go_round_several_times(rank, heap):
    # A ring has at most 1024 slots, and fewer for wide rows.
    with rank.communicator(heap) as comm:
        for tokens, hidden in (((5000, 3500), 8), ((700, 450), 7168), ((300, 330), 7176)):
            rows = Payload(hidden=hidden)
            case = Case(tokens, rows, topk=3, experts=4, output=rows, sms=(1, 4), biases=(1, 0))
            check_in_both_orders(rank, comm, case)


@both_ways
@on_ranks(3)
def test_scales_of_every_type_and_stride_arrive_row_major(rank, heap):
    payloads = [
        Payload(torch.float8_e4m3fn, 7168, torch.float32, 56),
        Payload(torch.float8_e4m3fn, 7168, torch.float32, 56, "column-major"),
        Payload(torch.float8_e4m3fn, 7168, torch.int32, 14, "column-major"),
        Payload(torch.float8_e4m3fn, 384, torch.float32, 3, "odd"),
        Payload(torch.float8_e4m3fn, 16400, torch.float32, 129),
        Payload(torch.float4_e2m1fn_x2, 1440, torch.float8_e8m0fnu, 90),
        Payload(torch.float4_e2m1fn_x2, 48, torch.uint8, 3, "odd"),
    ]
    with rank.communicator(heap) as comm:
        for payload in payloads:
            check_in_both_orders(rank, comm, Case((33, 1, 70), payload))


@both_ways
@on_ranks(8)
def test_eight_ranks_that_each_ask_for_24_sms_finish(rank, heap):
    tokens, hidden = (1024, 1024) if rank.on_gpu else (64, 64)
    rows = Payload(hidden=hidden)
    with rank.communicator(heap) as comm:
        case = Case((tokens,) * 8, rows, topk=8, experts=256, output=rows, sms=(24,))
        check_in_both_orders(rank, comm, case)


@on_ranks(7)
def test_the_largest_top_k_and_number_of_experts(rank):
    with rank.communicator() as comm:
        check_in_both_orders(rank, comm, Case((65, 0, 1, 32, 31, 33, 200), topk=32, experts=4096))


@on_ranks(4)
def test_one_expert_gets_every_slot_while_some_ranks_hold_none(rank):
    with rank.communicator() as comm:
        case = Case((90, 0, 7, 300), topk=5, experts=2, among=range(1, 2), unused=0)
        check_in_both_orders(rank, comm, case)


@on_ranks(2)
def test_tokens_that_go_nowhere_get_their_bias_or_zero(rank):
    with rank.communicator() as comm:
        check_in_both_orders(rank, comm, Case((9, 40), unused=1, biases=(0, 2)))
