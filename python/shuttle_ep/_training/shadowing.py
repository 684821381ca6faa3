"""Has a module's code find other tensors under its parameters' names, mainly in a backward pass.

They become ordinary attributes, which Python finds first, and the module's `parameters()` and
`buffers()` give them too. Its own tensors stay registered, so the whole model's `parameters()`,
`zero_grad()` and `state_dict()` never see the others, even if the pass fails.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

from shuttle_ep._torch import after_this_backward_pass

# By the module's id. Only the pass holds one, so a pass that fails ends it too.
_open: weakref.WeakValueDictionary[int, contextlib.ExitStack] = weakref.WeakValueDictionary()


def shadow(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Until `unshadow`, or the end of the pass. The keys are as `functional_call` takes them."""
    unshadow(module)
    undo = _open[id(module)] = contextlib.ExitStack()
    undo.enter_context(shadowed(module, tensors))
    after_this_backward_pass(undo.close)


def unshadow(module: nn.Module) -> None:
    if (undo := _open.pop(id(module), None)) is not None:
        undo.close()


@contextlib.contextmanager
def shadowed(module: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    places: list[tuple[dict[str, Any], str, Any]] = []
    by_own = {}
    for key, other in tensors.items():
        path, _, name = key.rpartition(".")
        owner = module.get_submodule(path)
        places.append((vars(owner), name, other))
        by_own[getattr(owner, name)] = other
    for inner in module.modules():
        for name in ("named_parameters", "named_buffers"):
            listing = partial(_replaced, getattr(inner, name), by_own)
            places.append((vars(inner), name, MethodType(listing, inner)))  # Dynamo expects one.
    for attributes, name, other in places:
        attributes[name] = other
    try:
        yield
    finally:
        for attributes, name, _ in places:
            attributes.pop(name, None)  # Assigning a parameter removes its attribute.


def _replaced(
    listing: Callable[..., Iterator[tuple[str, Tensor]]],
    by_own: dict[Tensor, Tensor],
    _module: nn.Module,
    *arguments: Any,
    **options: Any,
) -> Iterator[tuple[str, Tensor]]:
    return ((name, by_own.get(own, own)) for name, own in listing(*arguments, **options))
