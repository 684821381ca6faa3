"""The three steps on their own: their options, their errors, and a rank that is lost in one."""

import contextlib
import itertools

import pytest
import torch

import shuttle_ep
from shuttle_ep import balanced_rows, fetch_weights, plan_balance, return_gradients
from tests.python.harness.apis import ShuttleEnd
from tests.python.harness.draw import Draw
from tests.python.harness.failures import fails, raises
from tests.python.harness.halts import FailureMode, lose_last_rank
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same

LOCAL = 3


def hot_plan(rank, comm, expert=1, **options):
    """All rows are for one expert, which every other rank so borrows."""
    ids = torch.full((8, 1), expert, device=rank.device)
    options = {"num_experts": LOCAL * rank.size, "replicas": 2, "min_rows": 0} | options
    return plan_balance(comm, ids, **options)


def own_part(rank, whole):
    return whole[LOCAL * rank.index :][:LOCAL].clone()


@pytest.mark.parametrize("in_heap", [False, True])
@on_ranks(4)
def test_large_experts_go_round_the_rings_and_only_lent_ones_cross_a_link(rank, in_heap):
    elements = 7_000_008  # More than a send ring holds, and the last piece is short.
    whole = torch.arange(LOCAL * elements, device=rank.device, dtype=torch.int32).view(LOCAL, -1)
    weights = (whole + rank.index).to(torch.int16)
    with rank.communicator() as comm:
        plan = hot_plan(rank, comm)
        make = comm.empty if in_heap else lambda *spec: weights.new_empty(spec[0])
        out = make((2, elements), torch.int16).fill_(5)
        before = comm._engine.bytes_between_ranks()
        assert fetch_weights(comm, weights, plan, out=out) is out
        moved = sum(rank.gather(comm._engine.bytes_between_ranks() - before))
        assert_same(out[0], whole[1].to(torch.int16) * (rank.index > 0), "the first slot")
        assert not out[1].any()
        assert 1 <= moved / (3 * 2 * elements) < 1.01

        gradients = (whole[:2] % 7 + rank.index).bfloat16()
        wanted = torch.zeros_like(whole, dtype=torch.bfloat16)
        wanted[1] = (3 * (whole[0] % 7) + 6) * (rank.index == 0)
        assert_same(return_gradients(comm, gradients, plan), wanted, "the gradients")


@on_ranks(3)
def test_weights_of_any_dtype_shape_and_strides_arrive_as_they_are(rank):
    dtypes = (torch.float8_e4m3fn, torch.bfloat16, torch.float64, torch.uint8)
    with rank.communicator() as comm:
        plan = hot_plan(rank, comm)
        for dtype, shape in itertools.product(dtypes, [(), (0,), (7,), (4, 8), (2, 3, 4, 4)]):
            whole = Draw(rank.device, 0).integers(1, 8, 3 * LOCAL, *shape).float()
            wanted = torch.stack([whole[1] * (rank.index > 0), 0 * whole[1]]).to(dtype)
            weights = own_part(rank, whole).to(dtype)
            assert_same(fetch_weights(comm, weights, plan), wanted, f"{dtype} {shape}")
            strided = torch.empty(*wanted.shape, 2, dtype=dtype, device=rank.device)[..., 0]
            fetch_weights(
                comm, weights.movedim(0, -1).contiguous().movedim(-1, 0), plan, out=strided
            )
            assert_same(strided.contiguous(), wanted, f"{dtype} {shape}, strided")


@on_ranks(3)
def test_a_fetch_has_a_gradient_and_its_plan_serves_another_communicator(rank):
    whole = Draw(rank.device, 0).integers(-4, 4, 3 * LOCAL, 5).float()
    weights = own_part(rank, whole).requires_grad_()
    with rank.communicator() as comm:
        plan = hot_plan(rank, comm, expert=4)
    with rank.communicator() as comm:
        (fetch_weights(comm, weights, plan).square().sum() * (rank.index + 1)).backward()
    wanted = torch.zeros_like(whole)
    wanted[4] = 2 * whole[4] * (1 + 3)
    assert torch.equal(weights.grad, own_part(rank, wanted))


@on_ranks(3)
def test_mx_scales_of_a_few_bytes_travel(rank):
    scales = torch.arange(3 * LOCAL * 5, device=rank.device, dtype=torch.uint8).view(-1, 5)
    with rank.communicator() as comm:
        mine = own_part(rank, scales).view(torch.float8_e8m0fnu)
        slots = fetch_weights(comm, mine, hot_plan(rank, comm))
    assert_same(slots.view(torch.uint8)[0], scales[1] * (rank.index > 0), "the scales")


@on_ranks(3)
def test_two_layers_share_slots_that_autograd_has_saved(rank):
    whole = Draw(rank.device, 0).integers(1, 4, 2, 3 * LOCAL, 4).float()
    slots = torch.empty(2, 4, device=rank.device, requires_grad=True)
    with rank.communicator() as comm:
        layers = [(own_part(rank, whole[i]), hot_plan(rank, comm, i)) for i in range(2)]
        losses = []
        for layer in layers:
            fetch_weights(comm, *layer, out=slots.data)
            losses.append(slots.square().sum())
        for i, (weights, plan) in enumerate(layers):
            fetch_weights(comm, weights, plan, out=slots.data)
            sums = return_gradients(comm, torch.autograd.grad(losses[i], slots)[0], plan)
            assert torch.equal(sums[i], 4 * whole[i, i] * (rank.index == 0))


@on_ranks(4)
def test_the_bound_holds_when_every_slot_can_take_only_a_little(rank):
    """All tokens choose all of one rank's eight experts."""
    ids = torch.arange(8, device=rank.device).expand(100, 8)
    with rank.communicator() as comm:
        for replicas, bound in ((1, 2327), (2, 1828), (4, 1280), (8, 800), (9, 800)):
            shape = {"num_experts": 32, "replicas": replicas}
            assert balanced_rows(comm, max_tokens=100, topk=8, **shape) == bound
            plan = plan_balance(comm, ids, min_rows=10**9, max_rows=bound, **shape)
            assert plan.rows_after.max() == max(3200 - 3 * 400 * replicas, 800) <= bound


@on_ranks(4)
def test_many_small_replicas_are_not_made_for_a_large_excess(rank):
    """The first rank has 1200 rows above the mean, but no expert has more than 100."""
    ids = torch.arange(400, device=rank.device)[:, None] % 16
    with rank.communicator() as comm:
        for min_rows, used in ((101, 0), (100, 12)):
            plan = plan_balance(comm, ids, num_experts=64, replicas=4, min_rows=min_rows)
            assert (plan.slot_experts >= 0).sum() == used


@on_ranks(2)
def test_bad_arguments_are_refused_and_the_communicator_goes_on(rank):
    ids, weights = (
        torch.zeros(LOCAL, 4, device=rank.device, dtype=t) for t in (int, torch.float32)
    )
    with rank.communicator() as comm:
        plan = hot_plan(rank, comm)
        cases = {
            "number of replicas is 0": lambda: hot_plan(rank, comm, replicas=0),
            "ask for fewer replicas": lambda: hot_plan(rank, comm, replicas=2046),
            "min_rows is -1": lambda: hot_plan(rank, comm, min_rows=-1),
            "min_rows is None": lambda: hot_plan(rank, comm, min_rows=None),
            "max_rows is -5": lambda: hot_plan(rank, comm, max_rows=-5),
            "alignment is 0": lambda: hot_plan(rank, comm, alignment=0),
            "expert ids has shape [4]": lambda: plan_balance(
                comm, ids[0], num_experts=6, replicas=1
            ),
            "pass torch.int32 or": lambda: plan_balance(comm, weights, num_experts=6, replicas=1),
            "the plan is a NoneType": lambda: fetch_weights(comm, weights, None),
            "weights is a list": lambda: fetch_weights(comm, [weights], plan),
            "it must be [3, ...]": lambda: fetch_weights(comm, weights[:2], plan),
            "weights is on meta": lambda: fetch_weights(comm, weights.to("meta"), plan),
            "must be torch.float32 [2, 4]": lambda: fetch_weights(comm, weights, plan, out=ids[:2]),
            "has no backward pass": lambda: fetch_weights(
                comm, weights.clone().requires_grad_(), plan, out=weights[:2]
            ),
            "cannot be summed": lambda: fetch_weights(
                comm, weights.double().requires_grad_(), plan
            ),
            "it must be [2, ...]": lambda: return_gradients(comm, weights, plan),
            "pass torch.bfloat16 or": lambda: return_gradients(comm, ids[:2], plan),
            "own is torch.int64": lambda: return_gradients(comm, weights[:2], plan, own=ids),
            "top-k is 0": lambda: balanced_rows(
                comm, max_tokens=1, topk=0, num_experts=2, replicas=1
            ),
        }
        for text, call in cases.items():
            with raises("invalid_argument", rank.index, f"rank {rank.index}", text):
                call()
        assert fetch_weights(comm, weights + 1, plan).sum() == 4 * rank.index


@pytest.mark.parametrize(
    ("odd", "text"),
    [
        ({"replicas": 1}, "the number of replicas is 1 on rank 2 but 2 on rank 0"),
        ({"min_rows": 9}, "the min_rows argument is 9 on rank 2 but 0 on rank 0"),
        ({"max_rows": 64}, "the max_rows argument is 64 on rank 2 but absent on rank 0"),
        ({"alignment": 8}, "the alignment is 8 on rank 2 but 1 on rank 0"),
    ],
)
@on_ranks(3)
def test_ranks_that_would_plan_differently_all_fail(rank, odd, text):
    with rank.communicator() as comm, fails(rank, ShuttleEnd(comm), "mismatch", 2, "balance", text):
        hot_plan(rank, comm, **(odd if rank.index == 2 else {}))


@on_ranks(3)
def test_a_bad_id_is_named_as_the_caller_gave_it(rank):
    texts = "has expert id 9", "from 0 to 8"
    with rank.communicator() as comm, fails(rank, ShuttleEnd(comm), "bad_expert_id", 1, *texts):
        hot_plan(rank, comm, expert=9 if rank.index == 1 else 0)


@on_ranks(2)
def test_a_fetch_by_another_batchs_plan_fails(rank):
    with rank.communicator() as comm:
        plans = [hot_plan(rank, comm, expert) for expert in (0, 4)]
        with fails(rank, ShuttleEnd(comm), "mismatch", 1, "handle"):
            fetch_weights(comm, torch.zeros(LOCAL, 4, device=rank.device), plans[rank.index])


POINTS = ("before the plan", "as it lends weights", "as it returns gradients")


@pytest.mark.parametrize("failure", [FailureMode.KILLED, FailureMode.STOPPED], ids=str)
def test_a_rank_that_is_lost_while_weights_travel_is_named(killable, failure):
    workers = killable.take(3)
    *reports, _ = killable.run(workers, lose_one, failure)
    killable.remove(workers[-1])
    for error in itertools.chain(*reports):
        assert (error.code, error.culprit) == ("timeout", 2) and failure.text(2) in str(error)


def lose_one(rank, failure):
    """The last rank lends its middle expert in one plan, and borrows in the other."""

    def until_it_fails(comm, halt):
        weights, gradients = torch.ones(LOCAL, 1 << 16), torch.ones(1, 1 << 16)
        try:
            while True:
                halt.at(POINTS[0])
                lending, borrowing = (hot_plan(rank, comm, e, replicas=1) for e in (7, 0))
                halt.inside(POINTS[1], weights)
                assert fetch_weights(comm, weights, lending).eq(rank.index < 2).all()
                halt.inside(POINTS[2], gradients)
                sums = return_gradients(comm, gradients, borrowing)
                assert sums[0].eq(2 * (rank.index == 0)).all()
        except shuttle_ep.Error as error:
            return error

    timeout = 30 if failure is FailureMode.KILLED else 2
    with contextlib.suppress(shuttle_ep.Error), contextlib.ExitStack() as stack:
        comms = [stack.enter_context(rank.communicator(0, timeout=timeout)) for _ in POINTS]
        tasks = [
            (point, lambda halt, comm=comm: until_it_fails(comm, halt))
            for point, comm in zip(POINTS, comms, strict=True)
        ]
        errors = lose_last_rank(rank, failure, tasks)
    return errors
