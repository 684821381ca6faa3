"""`ExpertParallel` against the layer in one process."""

import contextlib
import copy
import functools
import io
import itertools
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from shuttle_ep import ExpertParallel
from tests.python.harness.apis import ShuttleEnd
from tests.python.harness.draw import Draw
from tests.python.harness.failures import fails, raises
from tests.python.harness.pool import on_ranks
from tests.python.harness.training import HIDDEN, Expert, Grouped, dense_layer, equal_blocks, own

pytestmark = pytest.mark.lengthy

EXPERTS, TOPK = 7, 3
SCATTERED = [3, 0, 0, 3, 1, 0, 3]  # Rank 2 has none.
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def watched(comm, call):
    return mock.patch.object(comm._engine, call, wraps=getattr(comm._engine, call))


def make_layer(rank, comm, grouped=False, placement=None, **options):
    mine = own(rank, placement or equal_blocks(EXPERTS, rank.size))
    experts = [Expert(rank.device, number) for number in mine]
    given = Grouped(experts) if grouped else experts
    return ExpertParallel(comm, given, EXPERTS, placement=placement, **options), dict(
        zip(mine, experts, strict=True)
    )


def check_layer(rank, layer, mine, tokens=(9, 0, 17, 4), seed=0):
    """The result, and the gradients of the tokens, the weights and the rank's parameters."""
    draw, total = Draw(rank.device, seed), sum(tokens)
    x, weights, gradient = (draw.reals(torch.float32, total, n) for n in (HIDDEN, TOPK, HIDDEN))
    ids = draw.ids(total, TOPK, EXPERTS, unused=0.2)
    part = slice(sum(tokens[: rank.index]), sum(tokens[: rank.index + 1]))
    own_x, own_weights = (whole[part].clone().requires_grad_() for whole in (x, weights))
    experts = [Expert(rank.device, number) for number in range(EXPERTS)]
    wanted = dense_layer(experts, x.requires_grad_(), ids, weights.requires_grad_())
    wanted.backward(gradient)

    result = layer(own_x, ids[part].clone(), own_weights)
    result.backward(gradient[part])
    close(result, wanted[part])
    close(own_x.grad, x.grad[part])
    close(own_weights.grad, weights.grad[part])
    for number, expert in mine.items():
        for found, expected in zip(expert.parameters(), experts[number].parameters(), strict=True):
            close(found.grad, expected.grad)
        expert.zero_grad()


@pytest.mark.parametrize("placement", [None, SCATTERED], ids=["blocks", "scattered"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alignment": 4},
        {"grouped": True},
        {"grouped": True, "alignment": 8, "max_rows": 96},
        {"partial_sums": False},
    ],
    ids=lambda options: "-".join(options) or "list",
)
@on_ranks(4)
def test_results_and_gradients_are_those_of_one_process(rank, options, placement):
    with rank.communicator() as comm:
        layer, mine = make_layer(rank, comm, placement=placement, **options)
        check_layer(rank, layer, mine)
        check_layer(rank, layer, mine, tokens=(0, 1, 0, 0), seed=1)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(4)
def test_it_works_under_activation_checkpointing(rank, reentrant):
    with rank.communicator() as comm:
        layer, mine = make_layer(rank, comm, placement=SCATTERED)
        with watched(comm, "dispatch") as new, watched(comm, "combine_backward") as backward:
            check_layer(rank, functools.partial(checkpoint, layer, use_reentrant=reentrant), mine)
        assert (new.call_count, backward.call_count) == (2, 1)


@pytest.mark.parametrize(
    ("backend", "checkpointed"),
    [
        ("aot_eager_decomp_partition", False),
        ("aot_eager_decomp_partition", True),
        pytest.param("inductor", False, marks=pytest.mark.slow),
        pytest.param("inductor", True, marks=pytest.mark.slow),
    ],
)
@on_ranks(2, seconds=280)
def test_it_compiles_to_one_graph_with_no_host_wait(rank, backend, checkpointed):
    torch.compiler.reset()
    with rank.communicator(timeout=240) as comm:
        options = {"placement": [1, 0, 0, 1, 1, 0, 1], "alignment": 4, "max_rows": 96}
        layer, mine = make_layer(rank, comm, grouped=True, **options)

        def run(*inputs):
            return (
                checkpoint(layer, *inputs, use_reentrant=False) if checkpointed else layer(*inputs)
            )

        compiled = torch.compile(run, fullgraph=True, backend=backend)
        for seed, tokens in enumerate([(9, 17), (12, 17), (5, 17)]):  # Rank 0 goes dynamic.
            check_layer(rank, compiled, mine, tokens, seed)


@pytest.mark.gpu
@pytest.mark.slow
@on_ranks(2, seconds=280)
def test_inductor_can_put_it_in_cuda_graphs(rank):
    torch.compiler.reset()
    with rank.communicator(timeout=60) as comm:
        # So many rows would go to the heap.
        layer, mine = make_layer(rank, comm, grouped=True, max_rows=20_000)
        compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
        for seed in range(4):  # A first run, the capture, and replays.
            torch.compiler.cudagraph_mark_step_begin()
            check_layer(rank, compiled, mine, (9, 17), seed)
        assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
    torch.compiler.reset()


@pytest.mark.parametrize(
    "backend", ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.slow)]
)
@on_ranks(2, seconds=280)
def test_the_compiler_keeps_the_calls_of_a_rank_that_has_no_use_for_their_results(rank, backend):
    """Rank 0 has no tokens, and nobody uses the first call's result."""
    torch.compiler.reset()
    with rank.communicator(timeout=240) as comm:
        layer, mine = make_layer(rank, comm, grouped=True, max_rows=96)

        def run(x, ids, weights):
            layer(x, ids, weights)
            return 0 * x + layer(x, ids, weights)

        compiled = torch.compile(run, fullgraph=True, backend=backend)
        check_layer(rank, compiled if rank.index == 0 else run, mine, tokens=(0, 17))


@on_ranks(1, seconds=280)
def test_inductor_may_not_move_a_call_above_an_earlier_one(rank):
    """Whether it would depends on sizes, so this reads its schedule and stops it there."""
    calls = []

    def read(nodes):
        calls.extend(n for n in nodes if "shuttle" in str(getattr(n.node, "op_overload", "")))
        raise RuntimeError("read the schedule")

    torch.compiler.reset()
    draw = Draw(rank.device, 0)
    x, weights = (draw.reals(torch.float32, 8, n) for n in (HIDDEN, TOPK))
    settings = {"_pre_fusion_custom_pass": read, "cpp.vec_isa_ok": False, "fx_graph_cache": False}
    with rank.communicator() as comm, torch.no_grad():
        layer, _ = make_layer(rank, comm, grouped=True, max_rows=96)
        twice = torch.compile(
            lambda ids: layer(x, ids, weights) + layer(-x, ids, weights),
            fullgraph=True,
            options=settings,
        )
        with pytest.raises(RuntimeError, match="read the schedule"):
            twice(draw.ids(8, TOPK, EXPERTS))
    assert len(calls) == 4
    for earlier, later in itertools.pairwise(calls):
        assert earlier.get_name() in later.ancestors


@on_ranks(2, seconds=280)
def test_without_max_rows_the_compiler_goes_around_the_dispatch(rank):
    torch.compiler.reset()
    with rank.communicator(timeout=240) as comm:
        layer, mine = make_layer(rank, comm, grouped=True)
        check_layer(rank, torch.compile(layer, backend="aot_eager"), mine, tokens=(9, 17))


@pytest.mark.gpu
@on_ranks(2)
def test_with_max_rows_neither_pass_makes_the_host_wait(rank):
    draw = Draw(rank.device, 0)
    x, weights = (draw.reals(torch.float32, 8, n).requires_grad_() for n in (HIDDEN, TOPK))
    ids = draw.ids(8, TOPK, EXPERTS)
    with rank.communicator() as comm:
        layer, _ = make_layer(rank, comm, grouped=True, max_rows=64)
        layer(x, ids, weights).sum().backward()  # Loads the kernels.
        rank.synchronize()
        rank.stall(1)
        stalled = torch.cuda.current_stream().record_event()
        layer(x, ids, weights).sum().backward()
        assert not stalled.query()


@on_ranks(2)
def test_the_experts_output_is_weighed_by_the_combine_itself(rank):
    with rank.communicator() as comm:
        layer, mine = make_layer(rank, comm)
        with watched(comm, "combine") as combine:
            check_layer(rank, layer, mine, tokens=(9, 17))
        forward = combine.call_args_list[0]
        assert not comm.in_heap(forward.args[0])
        assert forward.kwargs["factors"] is not None


@on_ranks(2)
def test_batches_keep_their_shape_and_autocast_its_type(rank):
    draw = Draw(rank.device, rank.index)
    x, weights = (draw.reals(torch.float32, 2, 5, n) for n in (HIDDEN, TOPK))
    ids = draw.ids(10, TOPK, EXPERTS).view(2, 5, TOPK).int()
    wanted = dense_layer([Expert(rank.device, n) for n in range(EXPERTS)], x, ids, weights.half())
    with rank.communicator() as comm, torch.autocast(rank.device.type, torch.bfloat16):
        experts = [
            torch.nn.Sequential(Expert(rank.device, n), Narrow())
            for n in comm.local_experts(EXPERTS)
        ]
        layer = ExpertParallel(comm, experts, EXPERTS)
        with watched(comm, "dispatch") as dispatch:
            result = layer(x.requires_grad_(), ids, weights.half())
        result.sum().backward()
    assert dispatch.call_args.args[0].dtype == torch.bfloat16
    assert (result.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)
    close(result.float(), wanted[..., :8], rtol=0.03, atol=0.1)


@on_ranks(2)
def test_a_rank_without_experts_gives_their_type_and_width_by_one_module(rank):
    draw = Draw(rank.device, rank.index)
    x, weights = (draw.reals(torch.float32, 5, n) for n in (HIDDEN, 1))
    ids = draw.ids(5, 1, 1)
    with rank.communicator() as comm:
        layer = ExpertParallel(comm, Narrow() if rank.index else [Narrow()], 1)
        result = layer(x.requires_grad_(), ids, weights)
        result.sum().backward()
    close(result, (x[:, :8].bfloat16() * weights).bfloat16())
    close(x.grad, weights.bfloat16().float() * (torch.arange(HIDDEN, device=x.device) < 8))


class Narrow(torch.nn.Module):
    def forward(self, x, *_):
        return x[:, :8].bfloat16()


@on_ranks(4, seconds=120)
def test_fifty_steps_follow_the_loss_of_one_process(rank):
    """Two residual layers with learned routers, which all ranks share as in data parallelism."""
    draw, tokens = Draw("cpu", 3), 24  # The same numbers on either back end.
    teacher = draw.reals(torch.float32, HIDDEN, HIDDEN).to(rank.device) / 4
    batches = draw.reals(torch.float32, 50, rank.size * tokens, HIDDEN).to(rank.device)
    first_routers = draw.reals(torch.float32, 2, HIDDEN, EXPERTS).to(rank.device)

    def train(layers, parameters, part, add_up):
        routers = first_routers.clone().requires_grad_()
        optimizer, losses = torch.optim.SGD([routers, *parameters], lr=0.1, momentum=0.5), []
        for batch in batches:
            x = batch[part]
            for router, layer in zip(routers, layers, strict=True):
                weights, ids = (x @ router).softmax(1).topk(2)
                x = x + layer(x, ids, weights)
            loss = (x - torch.tanh(batch[part] @ teacher)).square().sum() / batch.numel()
            optimizer.zero_grad()
            loss.backward()
            routers.grad, loss = add_up(routers.grad), add_up(loss.detach())
            optimizer.step()
            losses.append(loss.item())
        return losses

    def parameters_of(modules):
        return [parameter for module in modules for parameter in module.parameters()]

    def over_ranks(tensor):
        return torch.tensor(rank.gather(tensor.tolist()), device=rank.device).sum(0)

    whole = [[Expert(rank.device, number) for number in range(EXPERTS)] for _ in range(2)]
    dense = [functools.partial(dense_layer, experts) for experts in whole]
    wanted = train(dense, parameters_of(whole[0] + whole[1]), slice(None), lambda alone: alone)
    with rank.communicator() as comm:
        layers = [make_layer(rank, comm, placement=one)[0] for one in (None, SCATTERED)]
        part = slice(rank.index * tokens, (rank.index + 1) * tokens)
        found = train(layers, parameters_of(layers), part, over_ranks)
    assert wanted[-1] < wanted[0] / 2, wanted
    assert found == pytest.approx(wanted, rel=1e-4), (found, wanted)


@pytest.mark.parametrize("bad", [-2, EXPERTS, 11, 12, 1 << 40])
@on_ranks(4)
def test_with_a_placement_an_id_that_is_no_expert_is_still_an_error(rank, bad):
    ids = torch.tensor([[0, bad if rank.index == 1 else 1]], device=rank.device)
    with rank.communicator() as comm:
        layer, _ = make_layer(rank, comm, placement=SCATTERED)
        with fails(rank, ShuttleEnd(comm), "bad_expert_id", 1, "token 0 of rank 1", "in slot 1"):
            layer(torch.ones(1, HIDDEN, device=rank.device), ids, ids.float())


@on_ranks(4)
def test_placements_that_differ_are_an_error_on_every_rank(rank):
    placement = [*SCATTERED[:4], 2 if rank.index == 3 else 1, *SCATTERED[5:]]
    with rank.communicator() as comm:
        with raises("mismatch", 3, "expert 4 is on rank 2 for rank 3, but on rank 1 for rank 0"):
            make_layer(rank, comm, placement=placement)
        check_layer(rank, *make_layer(rank, comm))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"placement": [0, 1]}, "a list of 4 ranks"),
        ({"placement": 3}, "a list of 4 ranks"),
        ({"placement": [0, 1, 2, 0]}, "the rank of expert 2 is 2; it must be from 0 to 1"),
        ({"num_experts": 4096, "placement": [0] * 4096}, "give none more than 2048"),
        ({"num_experts": 6}, "there are 2 modules but this rank has 3 experts"),
        ({"max_rows": 8}, "pass one module for all"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@on_ranks(2)
def test_a_layer_that_cannot_work_is_refused(rank, options, text):
    experts = [Expert(rank.device, number) for number in range(2)]
    with rank.communicator() as comm, raises("invalid_argument", rank.index, text):
        ExpertParallel(comm, experts, **{"num_experts": 4} | options)


@contextlib.contextmanager
def default(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


SURROUNDINGS = {
    "meta": lambda: torch.device("meta"),
    "default device": lambda: default(torch.set_default_device, "meta", None),
    "default dtype": lambda: default(torch.set_default_dtype, torch.float64, torch.float32),
    "inference": torch.inference_mode,
    "fake": FakeTensorMode,
}


@pytest.mark.parametrize("surroundings", SURROUNDINGS)
@on_ranks(2)
def test_the_layer_keeps_nothing_of_the_modes_that_it_was_made_in(rank, surroundings):
    placement = [1, 0, 0, 1, 1, 0, 1]
    mine = {number: Expert(rank.device, number) for number in own(rank, placement)}
    with rank.communicator() as comm:
        with SURROUNDINGS[surroundings]():
            layer = ExpertParallel(comm, list(mine.values()), EXPERTS, placement=placement)
        check_layer(rank, layer, mine, tokens=(9, 17))


@on_ranks(2)
def test_a_layer_from_the_meta_device_works_once_it_is_filled(rank):
    placement = [1, 0, 0, 1, 1, 0, 1]
    with rank.communicator() as comm:
        state = make_layer(rank, comm, placement=placement)[0].state_dict()
        mine = {number: Expert("meta", number) for number in own(rank, placement)}
        with torch.device("meta"):
            layer = ExpertParallel(comm, list(mine.values()), EXPERTS, placement=placement)
        layer.to_empty(device=rank.device).load_state_dict(state)
        check_layer(rank, layer, mine, tokens=(9, 17))
        with torch.device("meta"), raises("invalid_argument", rank.index, "has no values"):
            ExpertParallel(comm, [], EXPERTS, placement=torch.tensor(placement))


@pytest.mark.parametrize("grouped", [False, True])
@on_ranks(2)
def test_a_deep_copy_has_its_own_weights_and_the_same_communicator(rank, grouped):
    with rank.communicator() as comm:
        layer, mine = make_layer(rank, comm, grouped, placement=[1, 0, 0, 1, 1, 0, 1])
        twin, its_experts = copy.deepcopy((torch.nn.Sequential(layer), mine))
        for parameter in layer.parameters():
            parameter.detach().zero_()
        check_layer(rank, twin[0], its_experts, tokens=(9, 17))
        twin[0].load_state_dict(layer.state_dict())
        assert not any(parameter.any() for parameter in twin.parameters())
        with raises("invalid_argument", rank.index, "pickling", "save the model's state_dict()"):
            torch.save(twin, io.BytesIO())
