"""Calls that `torch.compile` cannot trace are graph breaks, and give their usual results."""

import pytest
import torch

import deep_ep
import shuttle_ep
from tests.python.harness.draw import Draw
from tests.python.harness.failures import raises
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import closing
from tests.python.harness.reference import assert_same

TOKENS, HIDDEN, EXPERTS = 8, 256, 4


def inputs(rank):
    """Each token has one expert, so a round trip gives it back."""
    x = Draw(rank.device, rank.index).reals(torch.bfloat16, TOKENS, HIDDEN)
    ids = torch.arange(TOKENS, device=rank.device)[:, None] % EXPERTS
    return x, ids, torch.ones(TOKENS, 1, device=rank.device)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager")


@pytest.mark.lengthy
@on_ranks(2, seconds=120)
def test_both_modes_and_deep_ep_work_inside_a_compiled_function(rank):
    x, ids, weights = inputs(rank)

    def throughput(x):
        got = comm.dispatch(x * 2, ids, num_experts=EXPERTS)
        return comm.combine(-got.x, got.handle).x

    def low_latency(x):
        got = comm.low_latency_dispatch(x * 2, ids, num_experts=EXPERTS, max_tokens=TOKENS)
        return comm.low_latency_combine(-got.x, got.handle, weights).x

    def hybrid(x):
        got = buffer.dispatch_with_permute(hidden=x * 2, topk_idx=ids, num_of_experts=EXPERTS)
        return buffer.combine_with_unpermute(hidden=-got[0], handle=got[4])[0]

    staging = shuttle_ep.staging_bytes(ranks=2, max_tokens=TOKENS, hidden=HIDDEN, topk=1)
    with rank.communicator(timeout=100, staging_bytes=staging) as comm:
        for function in (throughput, low_latency):
            assert_same(compiled(function)(x), -2 * x, function.__name__)
    buffer = deep_ep.HybridEPBuffer(rank.group, HIDDEN, TOKENS, 2)
    with closing(buffer, lambda: buffer.dispatch_with_permute(hidden=None), buffer._engine.close):
        assert_same(compiled(hybrid)(x), -2 * x, "hybrid")
    torch.compiler.reset()


@pytest.mark.lengthy
@on_ranks(2, seconds=120)
def test_a_bad_argument_inside_a_compiled_function_has_its_usual_error(rank):
    x, ids, _ = inputs(rank)
    with rank.communicator(timeout=100) as comm:
        for call, text in (
            (lambda: shuttle_ep.combine(comm, x * 2, None), "the handle is a NoneType"),
            (
                lambda: shuttle_ep.dispatch(comm, x.double().requires_grad_(), ids, num_experts=2),
                "has no backward pass",
            ),
        ):
            with raises("invalid_argument", rank.index, text):
                compiled(call)()
    torch.compiler.reset()
