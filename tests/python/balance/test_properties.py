"""Random shapes and routings: the plan against a planner in Python, and the layer against one
process.
"""

import contextlib
import random

import torch

import shuttle_ep
from tests.python.harness.balance import check_layer, make_layer, reference_plan, skewed_ids
from tests.python.harness.draw import Draw
from tests.python.harness.network import split_into_nodes
from tests.python.harness.reference import assert_same
from tests.python.harness.training import equal_blocks, own

SHAPES = [(1, 1), (2, 2), (3, 3), (4, 4), (8, 8), (8, 8), (4, 2), (6, 3)]  # Ranks, and in a node.
SKEWS = (0, 1, 4, 20, 10**6)


def nodes_of(rank, node_size):
    if node_size == rank.size:
        return contextlib.nullcontext()
    return split_into_nodes(node_size, network="wire")


def test_the_three_steps_are_those_of_the_reference(pool, seed):
    ranks, node_size = SHAPES[seed % len(SHAPES)]
    pool.run(ranks, check_steps, node_size, seed)


def check_steps(rank, node_size, seed):
    choose = random.Random(seed).choice
    with nodes_of(rank, node_size), rank.communicator() as comm:
        for skew in SKEWS:
            experts = choose([1, rank.size, 2 * rank.size + 1, 8 * rank.size, 300])
            tokens = [choose([0, 1, 33, 200, 700]) for _ in range(rank.size)]
            topk, draw = choose([1, 2, 8]), Draw("cpu", seed * 100 + len(tokens) + experts)
            all_ids = skewed_ids(draw, sum(tokens), topk, experts, skew).split(tokens)
            shape = {"replicas": choose([1, 2, 8]), "alignment": choose([1, 1, 4, 128])}
            bound = shuttle_ep.balanced_rows(
                comm, max_tokens=max(tokens), topk=topk, num_experts=experts, **shape
            )
            limits = {"min_rows": choose([0, 8, 1024]), "max_rows": choose([None, bound, 0])}
            lists = [ids.tolist() for ids in all_ids]
            wanted = reference_plan(lists, experts, node_size, **shape, **limits)

            ids = all_ids[rank.index].to(rank.device, choose([torch.int32, torch.int64]))
            plan = shuttle_ep.plan_balance(
                comm, ids, num_experts=experts, sms=choose([None, 1, 3]), **shape, **limits
            )
            assert plan.expert_ids.dtype == ids.dtype and plan.expert_ids.shape == ids.shape
            assert plan.expert_ids.tolist() == wanted.ids[rank.index]
            assert plan.slot_experts.tolist() == wanted.slots
            assert plan.rows_before.tolist() == wanted.before
            assert plan.rows_after.tolist() == wanted.after
            assert limits["max_rows"] is None or max(wanted.after) <= bound
            check_rows(rank, comm, plan, lists, experts, shape["alignment"])
            check_weights(rank, comm, plan, experts, draw, choose([(4,), (3, 5), (9, 1000)]))


def check_rows(rank, comm, plan, all_ids, experts, alignment):
    """Each token reaches each of its experts once, on some rank that has that expert."""
    tokens = len(all_ids[rank.index])
    names = [[rank.index, token, 0, 0] for token in range(tokens)]
    x = torch.tensor(names, dtype=torch.int32, device=rank.device).view(tokens, 4)
    got = comm.dispatch(
        x, plan.expert_ids, num_experts=plan.num_experts, expert_major=True, alignment=alignment
    )
    assert len(got.x) == plan.rows_after[rank.index]
    mine = own(rank, equal_blocks(experts, rank.size))
    held = mine + [-1] * (plan.first_slot - len(mine)) + plan.slot_experts[rank.index].tolist()
    rows, found = got.x.tolist(), []
    for expert, count in zip(held, got.handle.host_counts, strict=True):
        found += [(source, token, expert) for source, token, *_ in rows[:count]]
        rows = rows[-(-count // alignment) * alignment :]
    chosen = [
        (source, token, expert)
        for source, ids in enumerate(all_ids)
        for token, of_token in enumerate(ids)
        for expert in set(of_token) - {-1}
    ]
    assert sorted(row for of_rank in rank.gather(found) for row in of_rank) == sorted(chosen)


def check_weights(rank, comm, plan, experts, draw, shape):
    mine, slots = own(rank, equal_blocks(experts, rank.size)), plan.slot_experts.cpu().long()
    weights, kept = (draw.integers(-9, 9, experts, *shape).float() for _ in range(2))
    fetched = shuttle_ep.fetch_weights(comm, weights[mine].to(rank.device), plan)
    with_zeros = torch.cat([weights, torch.zeros(1, *shape)])
    assert_same(fetched.cpu(), with_zeros[slots[rank.index]], "the slots")

    gradients = draw.integers(-9, 9, *slots.shape, *shape).float()
    gradients[slots < 0] = torch.nan
    sums = shuttle_ep.return_gradients(
        comm, gradients[rank.index].to(rank.device), plan, own=kept[mine].to(rank.device)
    )
    wanted = kept.index_add(0, slots[slots >= 0], gradients[slots >= 0])
    assert_same(sums.cpu(), wanted[mine], "the gradients")


def test_the_layer_is_that_of_one_process(pool, seed):
    ranks, node_size = SHAPES[seed % len(SHAPES)]
    pool.run(ranks, check_layers, node_size, seed)


def check_layers(rank, node_size, seed):
    choose = random.Random(seed).choice
    with nodes_of(rank, node_size), rank.communicator(heap_bytes=0) as comm:
        for skew in SKEWS:
            experts, topk = choose([2, rank.size + 1, 3 * rank.size]), choose([1, 3])
            tokens = [choose([0, 5, 40]) for _ in range(rank.size)]
            shape = {"replicas": choose([1, 3]), "alignment": choose([1, 4])}
            placement = choose([None, [choose(range(rank.size)) for _ in range(experts)]])
            counted = (
                experts if placement is None else rank.size * max(map(placement.count, placement))
            )
            bound = shuttle_ep.balanced_rows(
                comm, max_tokens=max(tokens), topk=topk, num_experts=counted, **shape
            )
            options = {"max_rows": choose([None, bound]), "min_rows": choose([None, 0])}
            options["partial_sums"] = choose([True, False])
            layer, mine = make_layer(rank, comm, experts, placement, **shape, **options)
            ids = skewed_ids(Draw(rank.device, seed), sum(tokens), topk, experts, skew)
            check_layer(rank, layer, layer.experts, mine, ids, tokens, experts, seed)
