"""Data parallelism for a model whose experts differ from rank to rank."""

import warnings
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shuttle_ep._training.gradient_average import GradientAverage
from shuttle_ep._training.layer import ExpertParallel
from shuttle_ep._training.module_state import saves_ids
from shuttle_ep._training.registry import layers_in
from shuttle_ep._training.wrapper_checks import gather

_ACTIVITY = "prepare_data_parallel"


def prepare_data_parallel(
    model: nn.Module, *, group: Any = None, replicas: Any = None
) -> set[nn.Parameter]:
    """Takes the experts of each `ExpertParallel` in `model` out of PyTorch's data parallelism.

    Call it on every rank, before `DistributedDataParallel` or `fully_shard`. From then on an
    expert's gradient is that of the mean of the ranks' losses, as they make it for other
    parameters. It knows no other experts, and warns if `model` has no such layer.

    Args:
        model: The module that will be wrapped.
        group: All data-parallel ranks; by default, the world.
        replicas: If there are several communicators in `group`, the ranks that have the same
            experts as this one. They start from the first one's weights, and average gradients.

    Returns:
        The experts' parameters, for `fully_shard`'s `ignored_params`.
    """
    layers, ranks = layers_in(model), dist.get_world_size(group)
    if not layers:  # No error, as a pipeline's stage may be dense.
        warnings.warn(
            f"shuttle: rank {dist.get_rank()}: {_ACTIVITY}: the model has no ExpertParallel layer,"
            " so DDP and FSDP will take any experts in it for copies of one; put them in an"
            " ExpertParallel, or leave this call out for a model with no experts",
            stacklevel=2,
        )
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    for layer in layers:
        if any(hasattr(parameter, "device_mesh") for parameter in layer.parameters()):
            raise layer._local.error(_ACTIVITY, "the experts are sharded already; call this first")
    _check_names(model, dict(named))
    copies = [_replicas_of(layer, ranks, replicas) for layer in layers]

    tensors: set[Tensor] = set()
    for layer, its_replicas in zip(layers, copies, strict=True):
        layer._average = GradientAverage(ranks, its_replicas)
        layer._hook_parameters()
        for tensor in (*layer.parameters(), *layer.buffers()):
            tensors.add(tensor)
            if its_replicas is not None and not tensor.is_meta:
                first = tensor.detach().contiguous()
                dist.broadcast(first, group=its_replicas, group_src=0)
                tensor.detach().copy_(first)

    ignored = {name for name, tensor in named if tensor in tensors}
    ignored.update(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return {parameter for layer in layers for parameter in layer.parameters()}


def _check_names(model: nn.Module, named: dict[str, Tensor]) -> None:
    """Only a whole expert's module can put the id into what is saved under a second name."""
    modules = model.named_modules(remove_duplicate=False)
    safe = tuple(path and f"{path}." for path, module in modules if saves_ids(module))
    layers = {
        tensor: layer
        for layer in layers_in(model)
        for tensor in (*layer.experts.parameters(), *layer.experts.buffers())
    }
    for name, tensor in named.items():
        if (layer := layers.get(tensor)) and not name.startswith(safe):
            raise layer._local.error(
                _ACTIVITY,
                f"part of an expert is also registered as {name}, under which a checkpoint would"
                " mix it up with other ranks' experts; register the whole module, or keep it only"
                " in the layer",
            )


def _replicas_of(layer: ExpertParallel, ranks: int, replicas: Any) -> Any:
    local, per_copy = layer._local, layer._comm.ranks
    if isinstance(replicas, int):
        raise local.error(
            _ACTIVITY, "replicas is a process group here; pass a number to ExpertParallel instead"
        )
    if per_copy == ranks:
        return None
    given = 1 if replicas is None else dist.get_world_size(replicas)
    if given * per_copy != ranks:
        raise local.error(
            _ACTIVITY,
            f"there are {ranks} data-parallel ranks, but a communicator of {per_copy} and {given}"
            " of each expert; pass the ranks that have this one's experts as `replicas`, and all"
            " data-parallel ranks as `group`",
        )
    if any(ids != local.ids for ids in gather(local.ids, replicas)):
        raise local.error(
            _ACTIVITY,
            "the ranks in `replicas` have different experts; pass those with the same rank in"
            " their communicators, and give all the same placement",
        )
    return replicas
