"""The state of experts and of their optimiser, saved on some ranks and loaded on others."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from shuttle_ep import ExpertParallel
from tests.python.harness.failures import raises
from tests.python.harness.models import (
    EXPERTS,
    NAMES,
    SCATTERED,
    Scaled,
    assert_holds,
    local_ids,
    make_experts,
    make_layer,
    tensor_of,
    two_communicators,
)
from tests.python.harness.pool import on_ranks

pytestmark = pytest.mark.lengthy

VERSION_1 = Path(__file__).parents[1] / "data" / "state_dicts_version_1"
OTHER = 50  # A seed for weights that a load must replace.
both_forms = pytest.mark.parametrize("form", ["list", "stacked"])
all_forms = pytest.mark.parametrize("form", ["list", "stacked", "nested"])


def save(rank, state, folder):
    dcp.save(state, checkpoint_id=folder, process_group=rank.group)


def load(rank, state, folder):
    dcp.load(state, checkpoint_id=folder, process_group=rank.group)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


def stepped_adam(module):
    """After three steps that change no weight, with each gradient equal to its parameter."""
    optimizer = torch.optim.Adam(module.parameters(), lr=0.0)
    for parameter in module.parameters():
        parameter.grad = parameter.detach().clone()
    for _ in range(3):
        optimizer.step()
    optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] = 0.25
    return optimizer


def assert_moments(layer, optimizer, ids):
    assert optimizer.param_groups[0]["lr"] == 0.25
    for index, expert in enumerate(ids):
        alone = Scaled("cpu", expert)
        wanted = stepped_adam(alone).state
        for name in NAMES:
            for moment in ("exp_avg", "exp_avg_sq"):
                found = tensor_of(layer, index, name, lambda p, m=moment: optimizer.state[p][m])
                torch.testing.assert_close(found.cpu(), wanted[getattr(alone, name)][moment])
    if ids:
        assert all(state["step"] == 3 for state in optimizer.state.values())


def save_weights(rank, folder, form, placement=None):
    with rank.communicator() as comm:
        save(rank, make_layer(comm, form, placement).state_dict(), folder)


def load_weights(rank, folder, form, placement=None):
    with rank.communicator() as comm:
        layer = make_layer(comm, form, placement, OTHER)
        load(rank, state := layer.state_dict(), folder)
        layer.load_state_dict(state)
        assert_holds(layer, local_ids(comm, placement))


@both_forms
@pytest.mark.parametrize("saved_on", [(2, None), (4, SCATTERED)], ids=["blocks", "scattered"])
def test_each_expert_comes_back_on_any_ranks(pool, tmp_path, form, saved_on):
    pool.run(saved_on[0], save_weights, tmp_path, form, saved_on[1])
    for ranks, placement in [(2, None), (1, None), (3, None), (4, SCATTERED)]:
        pool.run(ranks, load_weights, tmp_path, form, placement)


def save_with_adam(rank, folder, form, placement, options):
    with rank.communicator() as comm:
        layer = make_layer(comm, form, placement)
        state = get_state_dict(layer, stepped_adam(layer), options=StateDictOptions(**options))
        save(rank, dict(zip("mo", state, strict=True)), folder)


def load_with_adam(rank, folder, form, placement, options):
    options = StateDictOptions(**options)
    with rank.communicator() as comm:
        layer = make_layer(comm, form, placement, OTHER)
        optimizer = torch.optim.Adam(layer.parameters())
        for _ in range(2):  # As when a run goes back to its last checkpoint.
            weights, moments = get_state_dict(layer, optimizer, options=options)
            load(rank, {"m": weights, "o": moments}, folder)
            set_state_dict(
                layer,
                optimizer,
                model_state_dict=weights,
                optim_state_dict=moments,
                options=options,
            )
            assert_holds(layer, local_ids(comm, placement))
            assert_moments(layer, optimizer, local_ids(comm, placement))


@both_forms
@pytest.mark.parametrize(
    "options",
    [{}, {"flatten_optimizer_state_dict": True, "cpu_offload": True}],
    ids=["default", "flat"],
)
def test_the_optimisers_state_comes_back_with_its_expert(pool, tmp_path, form, options):
    # A rank with an empty list has nothing to make an optimiser of.
    scattered = (4, SCATTERED) if form == "stacked" else (3, [2, 0, 0, 2, 1, 0, 2])
    for turn, (first, *others) in enumerate([[(2, None), scattered], [scattered, (1, None)]]):
        pool.run(first[0], save_with_adam, tmp_path / str(turn), form, first[1], options)
        for ranks, placement in [first, *others]:
            pool.run(ranks, load_with_adam, tmp_path / str(turn), form, placement, options)


@both_forms
@on_ranks(2)
def test_an_optimisers_own_state_dict_tells_experts_apart(rank, tmp_path, form):
    with rank.communicator() as comm:
        ids = comm.local_experts(4)
        first, second = (
            ExpertParallel(comm, make_experts(form, rank.device, numbers), 4)
            for numbers in (ids, [OTHER, OTHER])
        )
        save(rank, {"optimizer": stepped_adam(first)}, tmp_path)
        load(rank, {"optimizer": (optimizer := stepped_adam(second))}, tmp_path)
        assert_moments(second, optimizer, ids)


def miss_the_key(rank, folder, placement):
    with rank.communicator() as comm, pytest.raises(dcp.CheckpointException, match="Missing key"):
        load(rank, make_layer(comm, "nested", placement).state_dict(), folder)


def test_a_module_that_is_not_stacked_comes_back_only_for_the_same_experts(pool, tmp_path):
    pool.run(2, save_with_adam, tmp_path / "both", "nested", None, {})
    pool.run(2, load_with_adam, tmp_path / "both", "nested", None, {})
    pool.run(2, save_weights, tmp_path / "weights", "nested")
    pool.run(2, load_weights, tmp_path / "weights", "nested", [1, 1, 1, 1, 0, 0, 0])
    pool.run(2, miss_the_key, tmp_path / "weights", [0, 1, 0, 1, 0, 1, 0])
    pool.run(1, miss_the_key, tmp_path / "weights", None)


@on_ranks(2)
def test_flattened_weights_are_not_cut_up_with_a_bias_that_looks_stacked(rank, tmp_path):
    def flattened(value):
        module = nn.Module()
        module.weight = nn.Parameter(torch.full((2 * 8, 4), value))
        module.bias = nn.Parameter(torch.full((2,), value))
        return ExpertParallel(comm, module, 4)

    with rank.communicator() as comm:
        save(rank, flattened(1.0 + rank.index).state_dict(), tmp_path)
        layer = flattened(0.0)
        load(rank, layer.state_dict(), tmp_path)
        assert all((parameter == 1 + rank.index).all() for parameter in layer.parameters())
        name = ["experts_0-1", "experts_2-3"][rank.index]
        assert [list(parts) for parts in layer.state_dict().values()] == [[name], [name]]


def save_replicas(rank, folder, form):
    with two_communicators(rank)[0] as comm:
        save(rank, make_layer(comm, form).state_dict(), folder)
        load(rank, (layer := make_layer(comm, form, seed=OTHER)).state_dict(), folder)
        assert_holds(layer, local_ids(comm))


@both_forms
def test_replicas_share_a_checkpoint(pool, tmp_path, form):
    pool.run(4, save_replicas, tmp_path, form)
    pool.run(3, load_weights, tmp_path, form)


@both_forms
@on_ranks(2)
def test_an_asynchronous_save_keeps_the_ids(rank, tmp_path, form):
    with rank.communicator() as comm:
        state = make_layer(comm, form).state_dict()
    for name in ("default", "writer"):  # They copy the state in different ways.
        folder = tmp_path / name
        where = {"storage_writer": dcp.FileSystemWriter(folder)} if name == "writer" else {}
        dcp.async_save(state, checkpoint_id=folder, process_group=rank.group, **where).result()
        load_weights(rank, folder, form)


@both_forms
@on_ranks(2)
def test_experts_that_the_model_registers_too_keep_their_ids(rank, tmp_path, form):
    def model(seed):
        experts = make_experts(form, rank.device, [seed + e for e in local_ids(comm)])
        experts = nn.ModuleList(experts) if form == "list" else experts
        return nn.ModuleDict({"mine": experts, "layer": ExpertParallel(comm, experts, EXPERTS)})

    with rank.communicator() as comm:
        save(rank, {"model": model(0)}, tmp_path)
        load(rank, {"model": (loaded := model(OTHER))}, tmp_path)
        assert_holds(loaded["layer"], local_ids(comm))


def aliased(comm, seed=0, alias="after", placement=None):
    """A model that has a list's modules under names of its own too."""
    experts = make_experts("list", comm.device, [seed + e for e in local_ids(comm, placement)])
    model = nn.Module()
    if alias == "before":
        model.mine = nn.ModuleList(experts)
    model.layer = ExpertParallel(comm, experts, EXPERTS, placement=placement)
    if alias == "replaced":
        experts[0] = model.layer.experts[0] = copy.deepcopy(experts[0])
    if alias == "wrapped":
        model.layer.experts = nn.ModuleList(map(checkpoint_wrapper, experts))
    if alias == "lookalike":
        model.expert_0 = experts[0]
    elif alias != "before":
        model.mine = nn.ModuleList(experts)
    return copy.deepcopy(model) if alias == "copied" else model


@pytest.mark.parametrize("alias", ["before", "after", "replaced", "wrapped", "lookalike", "copied"])
@on_ranks(2)
def test_experts_come_back_under_a_second_name(rank, tmp_path, alias):
    with rank.communicator() as comm:
        wanted, model = (aliased(comm, seed, alias) for seed in (0, OTHER))
        save(rank, {"model": wanted}, tmp_path)
        load(rank, {"model": model}, tmp_path)
        for tensors in (nn.Module.parameters, nn.Module.buffers):
            torch.testing.assert_close([*tensors(model)], [*tensors(wanted)], rtol=0, atol=0)


@pytest.mark.parametrize("alias", ["before", "after"])
@on_ranks(2)
def test_a_second_name_keeps_the_optimisers_state_and_the_placement(rank, tmp_path, alias):
    with rank.communicator() as comm:
        model = aliased(comm, 0, alias)
        weights, moments = get_state_dict(model, stepped_adam(model))
        save(rank, {"m": weights, "o": moments}, tmp_path)
        optimizer = torch.optim.Adam((model := aliased(comm, OTHER, alias)).parameters())
        weights, moments = get_state_dict(model, optimizer)
        load(rank, {"m": weights, "o": moments}, tmp_path)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        assert_holds(model.layer, local_ids(comm))
        assert_moments(model.layer, optimizer, local_ids(comm))

        moved = aliased(comm, OTHER, alias, [0, 1, 0, 1, 0, 1, 0])
        with pytest.raises(dcp.CheckpointException, match=r"Missing key.*m\.mine\."):
            load(rank, {"m": moved.state_dict()}, tmp_path)


@on_ranks(2)
def test_a_ranks_own_file_with_a_second_name_loads_in_both_versions(rank):
    old = torch.load(VERSION_1 / f"rank_{rank.index}.pt")["list"][0]
    version_1 = {f"layer.{key}": value for key, value in old.items()}
    version_1 |= {key.replace("experts", "mine"): value for key, value in old.items()}
    with rank.communicator() as comm:
        for state in (version_1, through_a_file(aliased(comm).state_dict())):
            (model := aliased(comm, OTHER)).load_state_dict(state)
            assert_holds(model.layer, local_ids(comm))


@on_ranks(2)
def test_an_expert_alone_and_a_copy_of_it_have_ordinary_state(rank):
    with rank.communicator() as comm:
        model = aliased(comm)
        dense = nn.Sequential(copy.deepcopy(model.mine[0]))
        states = model.mine[0].state_dict(), dense.state_dict(), model.state_dict(keep_vars=True)
        assert all(torch.is_tensor(value) for state in states for value in state.values())


@all_forms
@on_ranks(2)
def test_a_ranks_own_file_loads_there_and_nowhere_else(rank, form):
    with rank.communicator() as comm:
        layer, fresh = make_layer(comm, form), make_layer(comm, form, seed=OTHER)
        weights, moments = through_a_file([layer.state_dict(), stepped_adam(layer).state_dict()])
        assert weights._metadata[""]["version"] == 2
        fresh.load_state_dict(weights)
        assert_holds(fresh, local_ids(comm))
        optimizer = torch.optim.Adam(fresh.parameters())
        for _ in range(2):  # Before its first step, and after.
            optimizer.load_state_dict(moments)
            optimizer.step()
            assert_moments(fresh, optimizer, local_ids(comm))

        with pytest.raises(RuntimeError, match=r"Missing key|load its own state"):
            make_layer(comm, form, [0, 1, 0, 1, 0, 1, 1]).load_state_dict(weights)
        weights._metadata[""]["version"] = 3
        with raises("invalid_argument", rank.index, "has version 3", "upgrade"):
            fresh.load_state_dict(weights)


@on_ranks(2)
def test_a_rank_without_experts_loads_its_own_file(rank):
    with rank.communicator() as comm:
        layer, fresh = (make_layer(comm, "stacked", [0] * EXPERTS, seed) for seed in (0, OTHER))
        weights, moments = through_a_file([layer.state_dict(), stepped_adam(layer).state_dict()])
        fresh.to("meta").load_state_dict(weights, assign=True)
        assert all(one.device == rank.device for one in (*fresh.parameters(), *fresh.buffers()))
        (optimizer := torch.optim.Adam(fresh.parameters())).load_state_dict(moments)
        optimizer.step()
        assert_holds(fresh, ids := [] if rank.index else range(EXPERTS))
        assert_moments(fresh, optimizer, ids)


@on_ranks(2)
def test_experts_that_are_wrapped_or_replaced_later_keep_their_ids(rank, tmp_path):
    with rank.communicator() as comm:
        layer = make_layer(comm, "stacked", seed=OTHER)
        layer.experts = make_experts("stacked", rank.device, local_ids(comm))
        layer.experts = checkpoint_wrapper(layer.experts)
        save(rank, layer.state_dict(), tmp_path)
    load_weights(rank, tmp_path, "stacked", [1, 0, 0, 1, 1, 0, 1])


@on_ranks(2)
def test_a_later_wrappers_own_parameters_get_ids_too(rank, tmp_path):
    def adapted(seed):
        layer = make_layer(comm, "stacked", seed=seed)
        wrapper = nn.Sequential(layer.experts)
        wrapper.adapter = nn.Parameter(torch.tensor(local_ids(comm)).float() + seed)
        layer.experts = wrapper
        return layer

    with rank.communicator() as comm:
        save(rank, {"model": (wanted := adapted(0))}, tmp_path)
        load(rank, {"model": (layer := adapted(OTHER))}, tmp_path)
        torch.testing.assert_close([*layer.parameters()], [*wanted.parameters()], rtol=0, atol=0)


@all_forms
@on_ranks(2)
def test_version_1_still_loads(rank, form):
    """The files are what Shuttle 0.1.0 saved of `make_layer` and `stepped_adam`."""
    weights, moments = torch.load(VERSION_1 / f"rank_{rank.index}.pt")[form]
    with rank.communicator() as comm:
        layer = make_layer(comm, form, seed=OTHER)
        optimizer = torch.optim.Adam(layer.parameters())
        layer.load_state_dict(weights)
        set_optimizer_state_dict(layer, optimizer, moments)
        assert_holds(layer, local_ids(comm))
        assert_moments(layer, optimizer, local_ids(comm))
        for key, value in layer.state_dict().items():
            assert key not in weights or not isinstance(value, torch.Tensor), key


@both_forms
@on_ranks(2)
def test_a_full_state_dict_is_refused_and_a_converted_one_loads(rank, tmp_path, form):
    full = StateDictOptions(full_state_dict=True)
    with rank.communicator() as comm:
        layer = make_layer(comm, form)
        with raises("invalid_argument", rank.index, "full_state_dict", "dcp_to_torch_save"):
            get_model_state_dict(layer, options=full)
        with raises("invalid_argument", rank.index, "full_state_dict"):
            get_optimizer_state_dict(layer, stepped_adam(layer), options=full)

        save(rank, layer.state_dict(), tmp_path)
        dcp_to_torch_save(tmp_path, file := tmp_path / f"{rank.index}.pt")
        for options in (None, full):
            layer = make_layer(comm, form, seed=OTHER)
            set_model_state_dict(layer, torch.load(file), options=options)
            assert_holds(layer, local_ids(comm))


def load_by_broadcast(rank, file, form):
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    with rank.communicator() as comm:  # Of 8 ranks, the last has no experts.
        layer = make_layer(comm, form, seed=OTHER)
        set_model_state_dict(layer, {} if rank.index else torch.load(file), options=options)
        assert_holds(layer, local_ids(comm))

        own = {} if rank.index else copy.deepcopy(layer.state_dict())
        if 0 < rank.index < EXPERTS:
            with pytest.raises(RuntimeError, match=r"Missing key|load its own state"):
                set_model_state_dict(layer, own, options=options)
        else:
            set_model_state_dict(layer, own, options=options)
        assert_holds(layer, local_ids(comm))


@both_forms
def test_a_broadcast_gives_each_rank_its_own_experts_or_an_error(pool, tmp_path, form):
    pool.run(2, save_weights, tmp_path, form)
    dcp_to_torch_save(tmp_path, tmp_path / "all.pt")
    pool.run(pool.size, load_by_broadcast, tmp_path / "all.pt", form)  # It uses the whole world.


@on_ranks(2)
def test_a_list_is_still_indexed_by_local_position(rank):
    with rank.communicator() as comm:
        given = make_experts("list", rank.device, local_ids(comm))
        layer = ExpertParallel(comm, given, EXPERTS)
    assert [layer.experts[index] for index in range(len(given))] == list(layer.experts) == given
    assert list(layer.experts[1:]) == given[1:]
    layer.experts[-1] = last = nn.Linear(1, 1)
    assert layer.get_submodule(f"experts.expert_{[3, 6][rank.index]}") is last
