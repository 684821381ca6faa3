"""One gradient norm for a model whose experts differ from rank to rank."""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shuttle_ep._error import Error, invalid_argument
from shuttle_ep._training.registry import layers_in


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, *, group: Any = None
) -> Tensor:
    """As PyTorch's function, but by the norm of the whole model, with every rank's experts.

    It is collective, and the host does not wait for the device.

    Args:
        model: With or without `DistributedDataParallel` or `fully_shard`.
        max_norm: `math.inf` only measures.
        norm_type: A positive number, or `math.inf`.
        group: All data-parallel ranks; by default, the world.

    Returns:
        The norm before clipping, as float32. It is the same on every rank.
    """
    order, ranks = float(norm_type), dist.get_world_size(group)
    if not isinstance(model, nn.Module):
        raise _refusal(f"the model is a {type(model).__name__}; pass it, not its parameters")
    if not order > 0:
        raise _refusal(f"norm_type is {norm_type}; pass a positive number or math.inf")
    layers = layers_in(model)
    device = layers[0]._comm.device if layers else next(model.parameters()).device
    owners = {parameter: layer for layer in layers for parameter in layer.parameters()}

    # By the number of different parts that the ranks hold, and by what one kernel can take.
    gradients: dict[tuple[int, torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for parameter in model.parameters():
        if getattr(parameter, "_fsdp_flattened", False):
            raise _refusal("FSDP1 passes its shards off as whole tensors; use fully_shard")
        if parameter.grad is None:
            continue
        local, parts = _local_part(parameter)
        if (layer := owners.get(parameter)) and not layer._local.is_global(parameter):
            parts *= layer._comm.ranks
        if ranks % parts:
            raise _refusal(
                f"a gradient is spread over {parts} ranks, but the group has {ranks}; pass all"
                " data-parallel ranks as `group`"
            )
        if local.numel() > 0:
            gradients[parts, local.device, local.dtype].append(local)

    # Several ranks hold each part, and each adds only its share of it.
    norms = [torch.zeros((), dtype=torch.float64, device=device)]
    for (parts, _, dtype), alike in gradients.items():
        each = torch._foreach_norm(alike, order, torch.promote_types(dtype, torch.float32))
        norm = torch.linalg.vector_norm(torch.stack(each).to(device, torch.float64), order)
        norms.append(norm * (parts / ranks) ** (1 / order))
    mine = torch.linalg.vector_norm(torch.stack(norms), order).view(1)
    everyone = [torch.empty_like(mine) for _ in range(ranks)]
    dist.all_gather(everyone, mine, group)  # A reduction to the maximum could drop a NaN.
    total: Tensor = torch.linalg.vector_norm(torch.cat(everyone), order).float()

    if max_norm != math.inf:
        factor = (max_norm / (total + 1e-6)).clamp(max=1)
        for (_, its_device, _), alike in gradients.items():
            torch._foreach_mul_(alike, factor.to(its_device))
    return total


def _local_part(parameter: Any) -> tuple[Tensor, int]:
    """This rank's shard of the gradient, and the number of shards."""
    gradient = parameter.grad
    if not hasattr(gradient, "device_mesh"):
        return gradient, 1
    if any(placement.is_partial() for placement in gradient.placements):
        gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)
    sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
    return gradient.to_local(), math.prod(n for n, how in sizes if not how.is_replicate())


def _refusal(text: str) -> Error:
    return invalid_argument(dist.get_rank(), "clip_grad_norm_", text)
