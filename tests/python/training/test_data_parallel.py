"""`ExpertParallel` under DDP and FSDP, against the model in one process."""

import copy
import functools
import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import shuttle_ep
from tests.python.harness.draw import Draw
from tests.python.harness.failures import raises
from tests.python.harness.models import (
    EXPERTS,
    NAMES,
    SCATTERED,
    Block,
    Model,
    Stacked,
    assert_holds,
    local_ids,
    make_experts,
    tensor_of,
    two_communicators,
)
from tests.python.harness.pool import on_ranks
from tests.python.harness.training import HIDDEN

MANUAL = Path(__file__).parents[3] / "docs" / "training.md"
STEPS, SAVED_AFTER, TOKENS = 12, 6, 48
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def follow_manual(marker, names):
    """Runs the one block of code that has `marker` in it."""
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (block,) = (block for block in blocks if marker in block)
    exec(block, names)


def batch(device, step, index=0, ranks=1):
    x = Draw("cpu", step).reals(torch.float32, TOKENS, HIDDEN).to(device).chunk(ranks)[index]
    return x, torch.tanh(x.flip(1))


def why_gloo_cannot_shard(rank):
    part, whole = torch.ones(1, device=rank.device), torch.ones(rank.size, device=rank.device)
    try:
        dist.all_gather_into_tensor(whole, part, rank.group)
        dist.reduce_scatter_tensor(part, whole, dist.ReduceOp.AVG, rank.group)
    except RuntimeError as error:
        return str(error)
    return None


def skip_if_gloo_cannot_shard(pool):
    if pool.backend == "cuda" and (reason := pool.run(2, why_gloo_cannot_shard)[0]):
        pytest.skip(f"Gloo lacks FSDP's collectives for CUDA tensors: {reason}")


def train_alone(rank):
    model, curve = Model(rank.device), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(STEPS):
        x, target = batch(rank.device, step)
        loss = mse_loss(model(x), target)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        curve.append((loss.item(), norm.item()))
    return curve


def train_by_the_manual(rank, wrapper, folder, resume, placement=None):
    with rank.communicator() as comm:
        names = {"torch": torch, "shuttle_ep": shuttle_ep, "loss_function": mse_loss}
        names |= {"comm": comm, "group": rank.group, "folder": folder}
        names["model"] = Model(rank.device, comm, placement, seed=50 if resume else 0)
        follow_manual(wrapper, names)
        follow_manual("AdamW", names)
        for group in names["optimizer"].param_groups:
            group["foreach"] = True  # As on a GPU.
        if resume:
            follow_manual("dcp.load", names)
        curve = []
        for step in range(SAVED_AFTER if resume else 0, STEPS):
            names["x"], names["target"] = batch(rank.device, step, rank.index, rank.size)
            follow_manual("loss.backward", names)
            curve.append((names["loss"].item(), names["norm"].item()))
            if step + 1 == SAVED_AFTER:
                follow_manual("dcp.save", names)
        return curve


@pytest.mark.parametrize("wrapper", ["DistributedDataParallel", "fully_shard"])
def test_the_manuals_recipe_follows_one_process_and_resumes_on_other_ranks(pool, tmp_path, wrapper):
    if wrapper == "fully_shard":
        skip_if_gloo_cannot_shard(pool)
    wanted = torch.tensor(pool.run(1, train_alone)[0])
    assert wanted[-1, 0] < wanted[0, 0] / 1.5, wanted
    assert (wanted[:, 1] > 1).all(), "a step was not clipped"
    for ranks, resume, placement in [(2, False, None), (4, True, SCATTERED), (1, True, None)]:
        curves = pool.run(ranks, train_by_the_manual, wrapper, tmp_path, resume, placement)
        losses, norms = torch.tensor(curves).unbind(2)
        assert (norms == norms[0]).all(), norms
        close(torch.stack([losses.mean(0), norms[0]], 1), wanted[SAVED_AFTER if resume else 0 :])


def mesh_of(rank, group=None):
    return DeviceMesh.from_group(group or rank.group, rank.device.type)


def wrap(rank, wrapper, model, experts=None, **options):
    """With `experts`, as the manual says."""
    if wrapper == "DistributedDataParallel":
        return DistributedDataParallel(model, process_group=rank.group)
    if wrapper == "replicate":
        layers = [block.layer for block in model.blocks] if experts else None
        return replicate(model, layers, process_group=rank.group)
    if wrapper == "fully_shard":
        return fully_shard(model, mesh=mesh_of(rank), ignored_params=experts)
    ignored = list(experts) if experts else None
    options |= {"device_id": rank.device, "ignored_states": ignored}
    return FullyShardedDataParallel(model, rank.group, **options)


def backward(rank, model, step=0):
    x, target = batch(rank.device, step, rank.index, rank.size)
    mse_loss(model(x), target).backward()


def reference(rank, steps=1):
    model = Model(rank.device)
    for step in range(steps):
        x, target = batch(rank.device, step)
        mse_loss(model(x), target).backward()
    return model


def assert_expert_gradients(model, wanted, ids, factor=1):
    for block, whole in zip(model.blocks, wanted.blocks, strict=True):
        for index, expert in enumerate(ids):
            for name in NAMES:
                found = tensor_of(block.layer, index, name, lambda parameter: parameter.grad)
                close(found, factor * getattr(whole.layer.experts[expert], name).grad)


def assert_untouched(model, ids):
    for number, block in enumerate(model.blocks):
        assert_holds(block.layer, ids, number * EXPERTS)


@pytest.mark.parametrize(
    "wrapper", ["DistributedDataParallel", "replicate", "fully_shard", "FullyShardedDataParallel"]
)
@on_ranks(2)
def test_a_wrapper_that_would_mix_experts_is_refused(rank, wrapper):
    with rank.communicator() as comm:
        model = Model(rank.device, comm)
        with raises("invalid_argument", rank.index, "copies of one", "prepare_data_parallel"):
            wrapped = wrap(rank, wrapper, model)
            assert wrapper == "replicate"  # It starts in its first forward pass.
            backward(rank, wrapped)
        if wrapper in ("DistributedDataParallel", "replicate"):
            assert_untouched(model, local_ids(comm))


@on_ranks(2)
def test_fsdp1_may_not_broadcast_the_experts_buffers(rank):
    with rank.communicator() as comm:
        layer = shuttle_ep.ExpertParallel(comm, Stacked(rank.device, [rank.index]), 2)
        model = Block(rank.device, layer, 0)
        experts = shuttle_ep.prepare_data_parallel(model, group=rank.group)
        check = "torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states"
        with (
            mock.patch(check),  # It insists on a GPU.
            raises("invalid_argument", rank.index, "leave out sync_module_states"),
        ):
            wrap(rank, "FullyShardedDataParallel", model, experts, sync_module_states=True)


@pytest.mark.parametrize("wrapper", ["DistributedDataParallel", "fully_shard"])
@on_ranks(2)
def test_equal_shapes_do_not_hide_different_experts(rank, wrapper):
    with rank.communicator() as comm:
        experts = make_experts("list", rank.device, comm.local_experts(4))
        layer = shuttle_ep.ExpertParallel(comm, experts, 4)
        with raises("invalid_argument", rank.index, f"rank {rank.index}: {wrapper}: "):
            wrap(rank, wrapper, layer)


@on_ranks(4)
def test_ddp_is_refused_on_a_rank_without_experts_too(rank):
    with rank.communicator() as comm:
        block = Model(rank.device, comm, SCATTERED).blocks[0]
        with raises("invalid_argument", rank.index, "copies of one"):
            wrap(rank, "DistributedDataParallel", block)


@on_ranks(2)
def test_experts_that_are_sharded_alone_are_refused_in_the_forward_pass(rank):
    with rank.communicator() as comm:
        model = Model(rank.device, comm)
        fully_shard(model.blocks[1].layer.experts, mesh=mesh_of(rank))
        with raises("invalid_argument", rank.index, "sharded already"):
            shuttle_ep.prepare_data_parallel(model, group=rank.group)
        with raises("invalid_argument", rank.index, "fully_shard", "copies of one"):
            backward(rank, model)


@on_ranks(2)
def test_an_optimiser_that_would_broadcast_experts_is_refused(rank):
    with rank.communicator() as comm:
        model = Model(rank.device, comm)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, rank.group, lr=1)
        with raises("invalid_argument", rank.index, "an ordinary optimiser"):
            optimizer.step()
        assert_untouched(model, local_ids(comm))


@pytest.mark.parametrize("wrapper", ["replicate", "FullyShardedDataParallel"])
def test_the_other_wrappers_work_as_the_manual_says(pool, wrapper):
    if wrapper != "replicate":
        skip_if_gloo_cannot_shard(pool)
    pool.run(2, use_another_wrapper, wrapper)


def use_another_wrapper(rank, wrapper):
    with rank.communicator() as comm:
        model = Model(rank.device, comm)
        experts = shuttle_ep.prepare_data_parallel(model, group=rank.group)
        backward(rank, wrapped := wrap(rank, wrapper, model, experts))
        assert_untouched(model, local_ids(comm))
        assert_expert_gradients(model, wanted := reference(rank), local_ids(comm))
        measure = functools.partial(shuttle_ep.clip_grad_norm_, wrapped, math.inf, group=rank.group)
        if wrapper == "replicate":
            close(measure(), nn.utils.clip_grad_norm_(wanted.parameters(), math.inf))
        else:
            with raises("invalid_argument", rank.index, "use fully_shard"):
                measure()


@on_ranks(2)
def test_experts_that_the_caller_had_ddp_ignore_keep_their_sum(rank):
    with rank.communicator() as comm:
        model = Model(rank.device, comm)
        named = (*model.named_parameters(), *model.named_buffers())
        model._ddp_params_and_buffers_to_ignore = [key for key, _ in named if ".experts." in key]
        backward(rank, wrap(rank, "DistributedDataParallel", model))
        assert_expert_gradients(model, reference(rank), local_ids(comm), factor=2)


@pytest.mark.parametrize("order", [1, 2, math.inf])
@on_ranks(4)
def test_replicas_start_equal_accumulate_and_count_once_in_the_norm(rank, order):
    comm, replicas = two_communicators(rank)
    with comm:
        model = Model(rank.device, comm, seed=50 * (rank.index % 2))
        with raises("invalid_argument", comm.rank, "as `replicas`"):
            shuttle_ep.prepare_data_parallel(model, group=rank.group)
        shuttle_ep.prepare_data_parallel(model, group=rank.group, replicas=replicas)
        wrapped = wrap(rank, "DistributedDataParallel", model)
        assert_untouched(model, local_ids(comm))
        with wrapped.no_sync():
            backward(rank, wrapped, 0)
        backward(rank, wrapped, 1)
        wanted = reference(rank, steps=2)
        norm = shuttle_ep.clip_grad_norm_(wrapped, 0.5, order, group=rank.group)
        close(norm, nn.utils.clip_grad_norm_(wanted.parameters(), 0.5, order))
        assert_expert_gradients(model, wanted, local_ids(comm))
        close(model.gain.grad, wanted.gain.grad)

        if rank.index == 3:
            model.blocks[1].layer.experts.bias.grad[0, 0] = math.nan
        assert shuttle_ep.clip_grad_norm_(wrapped, 0.5, order, group=rank.group).isnan()


@pytest.mark.parametrize("wrapper", ["DistributedDataParallel", "fully_shard"])
@on_ranks(4)
def test_a_wrapper_may_have_experts_over_their_replicas_alone(rank, wrapper):
    comm, replicas = two_communicators(rank)
    pair = rank.within((0, 1) if rank.index < 2 else (2, 3))
    with comm:
        wrap(pair, wrapper, Model(rank.device, comm).blocks[1])
        model = Model(rank.device, comm)
        shuttle_ep.prepare_data_parallel(model, group=rank.group, replicas=replicas)
        with raises("invalid_argument", comm.rank, "does already"):
            wrap(pair, wrapper, model.blocks[1])
    with pair.communicator() as comm:
        model = Model(rank.device, comm)
        with raises("invalid_argument", comm.rank, "have different experts"):
            shuttle_ep.prepare_data_parallel(model, group=rank.group, replicas=replicas)


def shard_experts_over_replicas(rank, folder):
    def sharded(seed):
        model = Model(rank.device, comm, seed=seed)
        for module in [*model.blocks[0].layer.experts, model.blocks[1].layer.experts]:
            fully_shard(module, mesh=mesh_of(rank, replicas))
        return fully_shard(model, mesh=mesh_of(rank))

    comm, replicas = two_communicators(rank)
    with comm:
        dcp.save({"model": sharded(0)}, checkpoint_id=folder, process_group=rank.group)
        dcp.load({"model": (model := sharded(50))}, checkpoint_id=folder, process_group=rank.group)
        backward(rank, model)
        for block in model.blocks:
            for parameter in block.layer.parameters():
                parameter.grad /= comm.ranks
        norm = shuttle_ep.clip_grad_norm_(model, 1, group=rank.group)
        close(norm, nn.utils.clip_grad_norm_(reference(rank).parameters(), 1))


def test_experts_that_are_sharded_over_replicas_are_saved_and_measured(pool, tmp_path):
    skip_if_gloo_cannot_shard(pool)
    pool.run(4, shard_experts_over_replicas, tmp_path)


@pytest.mark.parametrize("change", ["again", "copy", "to_empty", "assign", "swap", "unfreeze"])
@on_ranks(2)
def test_gradients_stay_a_mean_when_parameters_are_replaced(rank, change):
    with rank.communicator() as comm:
        model, state = Model(rank.device, comm), Model(rank.device, comm).state_dict()
        model.to("meta" if change in ("to_empty", "assign") else rank.device)
        model.requires_grad_(change != "unfreeze")
        shuttle_ep.prepare_data_parallel(model, group=rank.group)
        if change == "again":
            shuttle_ep.prepare_data_parallel(model, group=rank.group)
        elif change == "copy":
            model = copy.deepcopy(model)
        elif change == "to_empty":
            model.to_empty(device=rank.device).load_state_dict(state)
        elif change == "assign":
            model.load_state_dict(state, assign=True)
        elif change == "swap":
            torch.__future__.set_swap_module_params_on_conversion(True)
            try:
                model.double().float()
            finally:
                torch.__future__.set_swap_module_params_on_conversion(False)
        backward(rank, model.requires_grad_())
        assert_expert_gradients(model, reference(rank), local_ids(comm))


@on_ranks(2)
def test_bad_arguments_are_refused(rank):
    with rank.communicator() as comm:
        model = Model(rank.device, comm)
        with raises("invalid_argument", rank.index, "not its parameters"):
            shuttle_ep.clip_grad_norm_(model.parameters(), 1, group=rank.group)
        with raises("invalid_argument", rank.index, "norm_type is 0"):
            shuttle_ep.clip_grad_norm_(model, 1, 0, group=rank.group)


@on_ranks(2)
def test_ddp_leaves_experts_alone_under_a_second_name(rank, tmp_path):
    with rank.communicator() as comm:
        model = Model(rank.device, comm)
        model.listed = nn.ModuleList(model.blocks[0].layer.experts)
        model.stacked = model.blocks[1].layer.experts
        shuttle_ep.prepare_data_parallel(model, group=rank.group)
        backward(rank, wrapped := wrap(rank, "DistributedDataParallel", model))
        dcp.save({"model": wrapped}, checkpoint_id=tmp_path, process_group=rank.group)
        dcp.load({"model": wrapped}, checkpoint_id=tmp_path, process_group=rank.group)
        assert_untouched(model, local_ids(comm))
        assert_expert_gradients(model, reference(rank), local_ids(comm))


@pytest.mark.parametrize("block", [0, 1], ids=["list", "stacked"])
@on_ranks(2)
def test_a_second_name_for_part_of_an_expert_is_refused(rank, block):
    with rank.communicator() as comm:
        model = Model(rank.device, comm)
        model.part = next(model.blocks[block].layer.parameters())
        with raises("invalid_argument", rank.index, "also registered as part", "the whole module"):
            shuttle_ep.prepare_data_parallel(model, group=rank.group)


@on_ranks(2)
def test_a_model_without_a_layer_is_warned_of(rank):
    with pytest.warns(UserWarning, match=f"rank {dist.get_rank()}: .* no ExpertParallel") as caught:
        assert shuttle_ep.prepare_data_parallel(nn.Linear(1, 1), group=rank.group) == set()
    assert caught[0].filename == __file__
