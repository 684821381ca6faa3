"""Puts the experts' global ids into the `state_dict` of any optimiser that has their parameters.

PyTorch announces no new optimiser, only its steps. `get_state_dict` and `set_state_dict` make one
that has no state take a step first, so the hooks are there before there is anything to save.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shuttle_ep._training.local_experts import LocalExperts, is_split
from shuttle_ep._training.module_state import ExpertList
from shuttle_ep._training.registry import owners
from shuttle_ep._training.wrapper_checks import check_full_state_dict, check_optimizer

_hooked: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class _ParameterGroup(dict[str, Any]):
    """Keeps this rank's parameter names when a checkpoint is loaded into it.

    The checkpoint has some one rank's. `set_state_dict` finds a group's settings by those names,
    and would find none for a group of other experts.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        named = key == "params" and all(isinstance(name, str) for name in self.get(key, [0]))
        if not named:
            super().__setitem__(key, value)

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())  # What `weights_only` can load.


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(torch._disable_dynamo(_before_step))


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _hooked:
        return
    check_optimizer(optimizer)
    # It may have been loaded already, with no hook to join its state.
    for parameter, (local, _stacked) in _experts_of(optimizer.state).items():
        optimizer.state[parameter] = _joined(local, optimizer.state[parameter], {})
    optimizer.register_state_dict_post_hook(_split_state)
    optimizer.register_load_state_dict_pre_hook(_join_state, prepend=True)
    _hooked.add(optimizer)


def _split_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    keys = _keys(optimizer, saved)
    for layer in set(owners(keys).values()):
        check_full_state_dict(layer)
    experts = _experts_of(keys)
    for parameter, (local, stacked) in experts.items():
        if (key := keys[parameter]) in saved["state"]:
            saved["state"][key] = _split(local, saved["state"][key], stacked)
    expert_keys = {keys[parameter] for parameter in experts}
    for index, group in enumerate(saved["param_groups"]):
        if not group["params"] or expert_keys.intersection(group["params"]):
            saved["param_groups"][index] = _ParameterGroup(group)


def _join_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    keys = _keys(optimizer, saved)
    state = saved["state"] = dict(saved["state"])
    for parameter, (local, _) in _experts_of(keys).items():
        if (key := keys[parameter]) in state:
            state[key] = _joined(local, state[key], optimizer.state.get(parameter, {}))


def _experts_of(parameters: Iterable[Tensor]) -> dict[Tensor, tuple[LocalExperts, bool]]:
    """The experts that each belongs to, if any, and whether they are stacked in it.

    A list's parameters have the id in their names, but an optimiser's own keys are positions.
    """
    layers = owners(parameters)
    found: dict[Tensor, tuple[LocalExperts, bool]] = {}
    for layer in dict.fromkeys(layers.values()):
        local = layer._local
        if isinstance(layer.experts, ExpertList):
            for expert, module in zip(local.ids, layer.experts, strict=True):
                found |= dict.fromkeys(module.parameters(), (local.in_list(expert), False))
        else:
            found |= dict.fromkeys(layer.parameters(), (local, local.are_stacked_in(layer)))
    return {parameter: found[parameter] for parameter in layers if parameter in found}


def _keys(optimizer: Optimizer, saved: dict[str, Any]) -> dict[Tensor, Any]:
    """If the groups differ in size, PyTorch says so next."""
    return {
        parameter: key
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False)
        for parameter, key in zip(group["params"], saved_group["params"], strict=False)
    }


def _split(local: LocalExperts, state: dict[str, Any], stacked: bool) -> dict[str, Any]:
    if not local.ids:
        return {}  # Its counters could be behind, and be the ones that a checkpoint keeps.

    def is_common(name: str, value: Any) -> bool:
        """Counters are the same for all experts."""
        scalar = isinstance(value, int | float | None) or getattr(value, "ndim", None) == 0
        return name == "step" or (stacked and scalar)

    return {
        name: value if is_common(name, value) else local.split(value, stacked)
        for name, value in state.items()
    }


def _joined(local: LocalExperts, state: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    if not local.ids and all(map(is_split, state.values())):
        return present
    return {
        name: local.join(name, value, present.get(name)) if is_split(value) else value
        for name, value in state.items()
    }
