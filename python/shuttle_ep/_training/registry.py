"""The layers of this process, for hooks that PyTorch gives only parameters."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from shuttle_ep._training.layer import ExpertParallel

# A dictionary keeps the order, which ranks must share where they compare their layers.
_layers: "weakref.WeakKeyDictionary[ExpertParallel, None]" = weakref.WeakKeyDictionary()


def add_layer(layer: "ExpertParallel") -> None:
    _layers[layer] = None


def all_layers() -> "list[ExpertParallel]":
    return list(_layers)


def layers_in(model: nn.Module) -> "list[ExpertParallel]":
    return [module for module in model.modules() if module in _layers]  # type: ignore[misc]


def owners(tensors: Iterable[Tensor]) -> "dict[Tensor, ExpertParallel]":
    """The layer of each of these that is a parameter or a buffer of an expert."""
    wanted = set(tensors)
    return {
        tensor: layer
        for layer in all_layers()
        for tensor in (*layer.parameters(), *layer.buffers())
        if tensor in wanted
    }
