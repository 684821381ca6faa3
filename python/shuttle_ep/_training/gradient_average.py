"""Turns an expert's gradient from a sum over one communicator into a mean over all ranks."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn


class GradientAverage:
    """A parameter's hook. It sees each backward pass's own gradient, so passes can accumulate."""

    __torch_unserializable__ = True  # Or saving a parameter warns that the hook is left out.

    def __init__(self, ranks: int, replicas: Any) -> None:
        self._ranks, self._replicas = ranks, replicas

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        gradient = gradient / self._ranks
        if self._replicas is not None:
            gradient = gradient.contiguous()
            dist.all_reduce(gradient, group=self._replicas)
        return gradient

    def attach(self, parameters: Iterable[nn.Parameter]) -> None:
        """Replaces any earlier one, also where layers share their experts."""
        for parameter in parameters:
            if not (parameter.is_floating_point() or parameter.is_complex()):
                continue
            hooks = parameter._backward_hooks or {}
            for key in [key for key, hook in hooks.items() if isinstance(hook, GradientAverage)]:
                del hooks[key]
            trainable = parameter.requires_grad  # One that is frozen now may be trained later.
            parameter.requires_grad_().register_hook(self)
            # After `swap_tensors`, hooks run only once they are assigned again.
            parameter._backward_hooks = parameter._backward_hooks
            parameter.requires_grad_(trainable)
