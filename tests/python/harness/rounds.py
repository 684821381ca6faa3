"""Rounds that name the points at which a rank can be lost."""

import sys
import time

import torch

from shuttle_ep import _torch
from tests.python.harness.reference import assert_same

BEFORE_DISPATCH = "before dispatch"
AFTER_PLAN = "between the plan and the rows"
IN_DISPATCH = "in the middle of dispatch's rows"
IN_FLOOD = "while more rows come than its rings hold"
AFTER_DISPATCH_SEND = "between dispatch's send and its receive"
IN_DISPATCH_RECEIVE = "in the middle of dispatch's receive"
BEFORE_COMBINE = "before combine"
IN_COMBINE = "in the middle of combine's rows"
AFTER_COMBINE_SEND = "between combine's send and its receive"
IN_COMBINE_RECEIVE = "in the middle of combine's receive"

_NEED_HOOKS = (AFTER_DISPATCH_SEND, IN_DISPATCH_RECEIVE, AFTER_COMBINE_SEND)


class Stopwatch:
    """An end that notes when its last call began."""

    def __init__(self, end):
        self._end = end
        self.started = None

    def __getattr__(self, name):
        self.started = time.monotonic()
        return getattr(self._end, name)


def throughput_round(end, layer, halt):
    """Inside a call, only `shuttle_ep` can halt: `deep_ep` leaves the work to other threads."""
    halt.at(BEFORE_DISPATCH)
    halt.inside(IN_DISPATCH, layer.x)
    if halt.point == AFTER_PLAN:
        _halt_at_allocation(halt)
    if halt.point == IN_FLOOD:
        _flood_last_rank(end.comm, layer, halt)
    got = end.dispatch(*layer.arguments)
    layer.check_dispatch(got)
    output = layer.run_experts(*got[:3])
    halt.at(BEFORE_COMBINE)
    if halt.point == IN_COMBINE:
        bias = torch.zeros_like(layer.x)
        halt.inside(IN_COMBINE, bias)
        output = end.comm.empty(output.shape, output.dtype).copy_(output)
        combined = end.comm.combine(output, got.handle, bias=bias).x
    else:
        combined = end.combine(output, got.handle)
    assert_same(combined, layer.result, "the layer's result")


def _halt_at_allocation(halt):
    """A dispatch asks the heap for its output once it has planned. This watches one thread."""

    def watch(frame, event, _):
        if event == "call" and frame.f_code is _torch.tensor_over.__code__:
            sys.setprofile(None)
            halt.at(AFTER_PLAN)

    sys.setprofile(watch)


def _flood_last_rank(comm, layer, halt):
    """Across nodes, rank 0 then waits for a healthy rank that cannot pass its rows on."""
    x = torch.empty(16384, 2048, dtype=torch.bfloat16) if comm.rank == 0 else layer.x
    halt.inside(IN_FLOOD, x)
    ids = torch.full((len(x), 1), comm.ranks - 1)
    comm.dispatch(x, ids, num_experts=comm.ranks)


def low_latency_dispatch(end, layer, halt, hook=False):
    halt.at(BEFORE_DISPATCH)
    halt.inside(IN_DISPATCH, layer.x)
    got = layer.dispatch(end, hook=hook or halt.point in _NEED_HOOKS)
    halt.at(AFTER_DISPATCH_SEND)
    halt.inside(IN_DISPATCH_RECEIVE, _first_rows(got.x))
    got.receive()
    return got


def low_latency_combine(end, layer, got, halt, hook=False):
    output, out = layer.run_experts(got), torch.empty_like(layer.x)
    halt.at(BEFORE_COMBINE)
    halt.inside(IN_COMBINE, _first_rows(output))
    halt.inside(IN_COMBINE_RECEIVE, out)
    combined = layer.combine(end, got, output, out=out, hook=hook or halt.point in _NEED_HOOKS)
    halt.at(AFTER_COMBINE_SEND)
    combined.receive()
    return combined


def _first_rows(packed):
    """Of the first expert, which in these tests gets at least so many."""
    return packed[0, :6]
