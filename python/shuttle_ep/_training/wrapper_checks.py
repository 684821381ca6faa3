"""Refuses the parts of PyTorch that would take different ranks' experts for copies of one."""

import functools
import inspect
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shuttle_ep._training.plain_tensors import plain_tensors
from shuttle_ep._training.registry import all_layers, layers_in, owners

if TYPE_CHECKING:
    from shuttle_ep._training.layer import ExpertParallel

_PREPARE = "shuttle_ep.prepare_data_parallel(model)"
_REMEDIES = {
    "DistributedDataParallel": f"call {_PREPARE} on the module that you wrap, and give `replicate`"
    " the layers as ignored_modules too",
    "FullyShardedDataParallel": f"build the model again, pass ignored_states=list({_PREPARE}), and"
    " leave out sync_module_states if the experts have buffers",
    "fully_shard": f"build the model again, and pass ignored_params={_PREPARE} to each call",
    "ZeroRedundancyOptimizer": "give the experts an ordinary optimiser of their own",
}


@functools.cache
def watch_wrappers() -> None:
    """DDP registers its module once it knows what to ignore, and before it broadcasts."""
    register_module_module_registration_hook(_on_registration)


def check_sharding(layer: "ExpertParallel") -> None:
    """A DTensor is one tensor over its mesh, so all of those ranks must have the same experts."""
    for parameter in layer.parameters():
        mesh = getattr(parameter, "device_mesh", None)
        if mesh is None or mesh in layer._checked_meshes:
            continue
        if layer._average is not None or not layer._local.is_global(parameter):
            for group in mesh.get_all_groups():
                _check_copies("fully_shard", [layer], group)
            layer._checked_meshes |= {mesh}


def check_optimizer(optimizer: Optimizer) -> None:
    if _is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        parameters = (one for group in optimizer.param_groups for one in group["params"])
        group = vars(optimizer)["process_group"]
        _check_copies("ZeroRedundancyOptimizer", _layers_of(parameters), group, averages=False)


def check_full_state_dict(layer: "ExpertParallel") -> None:
    """PyTorch gathers only DTensors, and would pass off one rank's experts as all of them.

    It tells a module nothing of its options, so they are read from the caller's frame.
    """
    frame = inspect.currentframe() if layer._comm.ranks > 1 else None
    while frame is not None:
        if frame.f_code.co_name in ("_get_model_state_dict", "_get_optim_state_dict") and getattr(
            frame.f_locals.get("info"), "full_state_dict", False
        ):
            raise layer._local.error(
                "get_state_dict",
                "full_state_dict would leave out the experts of other ranks; save with"
                " torch.distributed.checkpoint, and make one file with its dcp_to_torch_save",
            )
        frame = frame.f_back


def gather(value: Any, group: Any) -> list[Any]:
    everyone: list[Any] = [None] * dist.get_world_size(group)
    with plain_tensors():
        dist.all_gather_object(everyone, value, group)
    return everyone


def _on_registration(parent: Any, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if name == "module" and isinstance(parent, DistributedDataParallel):
        named = (*child.named_parameters(), *child.named_buffers())
        tensors = [tensor for key, tensor in named if key not in parent.parameters_to_ignore]
        _check_wrapper("DistributedDataParallel", child, _layers_of(tensors), parent.process_group)
    elif name == "_fsdp_wrapped_module" and hasattr(parent, "_handle"):
        # Its parameters may be gone from their modules by now.
        infos = parent._handle.flat_param._param_infos if parent._handle else ()
        flattened, inside = {info.module for info in infos}, layers_in(child)
        layers = [
            layer
            for layer in all_layers()
            if flattened.intersection(layer.modules())
            or (layer in inside and any(map(_was_broadcast, layer.buffers())))
        ]
        _check_wrapper("FullyShardedDataParallel", child, layers, parent.process_group)


def _was_broadcast(buffer: Tensor) -> bool:
    """`sync_module_states` does that even to the buffers of modules that it should ignore."""
    return hasattr(buffer, "_fsdp_synced")


def _check_wrapper(
    wrapper: str, module: nn.Module, layers: "list[ExpertParallel]", group: Any
) -> None:
    inside = layers_in(module)
    # A rank with no experts cannot see the mistake, and would wait for those that raised.
    if inside and any(gather(bool(layers), group)):
        layers = layers or inside
    _check_copies(wrapper, layers, group)


def _check_copies(
    wrapper: str, layers: "list[ExpertParallel]", group: Any, averages: bool = True
) -> None:
    """Passes if `group` is one of replicas, whose gradients nothing else averages."""
    if not layers:
        return
    size = dist.get_world_size(group)
    mine = [layer._local.ids for layer in layers]
    # There cannot be that many replicas. This needs no answer from a rank that has no experts.
    too_many = any(size * layer._comm.ranks > dist.get_world_size() for layer in layers)
    if size > 1 and (too_many or any(theirs != mine for theirs in gather(mine, group))):
        problem = "it would take the different experts of its ranks for copies of one"
    elif averages and any(layer._average is not None for layer in layers):
        problem = "it would average the experts' gradients, as prepare_data_parallel does already"
    else:
        return
    raise layers[0]._local.error(wrapper, f"{problem}; {_REMEDIES[wrapper]}")


def _layers_of(tensors: Iterable[Tensor]) -> "list[ExpertParallel]":
    return list(dict.fromkeys(owners(tensors).values()))


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Does without importing the module, which is slow."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
