"""Puts the experts' global ids into their modules' `state_dict`.

This changes the modules that the caller gave, so that it also holds where the model has registered
them under a second name.
"""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from shuttle_ep._local_experts import LocalExperts, expert_name, is_split


class ExpertList(nn.ModuleList):
    """Indexed from 0 like any list, but a module's name is `expert_` and its global id.

    The names are real ones, as `get_state_dict` takes an optimiser's keys from `named_parameters`.
    """

    _local_experts: LocalExperts

    def __getitem__(self, index: Any) -> Any:
        chosen = list(self)[index]
        return nn.ModuleList(chosen) if isinstance(index, slice) else chosen

    def _get_abs_string_index(self, index: int) -> str:
        return list(self._modules)[operator.index(index)]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        local = self._local_experts
        names = {key: key[len(prefix) :].split(".")[0] for key in state if key.startswith(prefix)}
        elsewhere = set(map(expert_name, range(local.total))) - set(self._modules)
        by_index = {str(index): name for index, name in enumerate(self._modules)}
        is_version_1 = set(names.values()) <= set(by_index)
        for key, name in names.items():
            if is_version_1:
                state[prefix + by_index[name] + key[len(prefix + name) :]] = state.pop(key)
            elif name in elsewhere:
                del state[key]
        super()._load_from_state_dict(state, prefix, *others)


def name_experts(experts: nn.Module, local: LocalExperts) -> nn.Module:
    """Gives the module for the layer to hold."""
    if isinstance(experts, nn.ModuleList):
        return _name_list(experts, local)
    # A wrapper, as for activation checkpointing, can be around a module that has the hooks.
    named = next((one for one in experts.modules() if "_local_experts" in vars(one)), None)
    if named is None or isinstance(named, ExpertList):
        named = experts
        named.register_state_dict_post_hook(_split_state)
        handle = named.register_load_state_dict_pre_hook(_join_state)
        # The module's own hooks expect tensors.
        named._load_state_dict_pre_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    vars(named)["_local_experts"] = local
    return experts


def _name_list(experts: nn.ModuleList, local: LocalExperts) -> ExpertList:
    if type(experts) not in (nn.ModuleList, ExpertList):
        experts = nn.ModuleList(experts)
    experts._modules = dict(zip(map(expert_name, local.ids), experts, strict=True))
    experts.__class__ = ExpertList
    assert isinstance(experts, ExpertList)
    experts._local_experts = local
    return experts


def _split_state(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    local: LocalExperts = vars(module)["_local_experts"]
    keys = [key for key in state if key.startswith(prefix)]
    own = set(map(id, itertools.chain(module.parameters(), module.buffers())))
    if any(id(state[key]) in own for key in keys):
        return  # `keep_vars`, with which tracers ask for the parameters themselves.
    stacked = local.are_stacked_in(module)
    for key in keys:
        state[key] = local.split(state[key], stacked)


def _join_state(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Version 1 has the local tensors themselves, which need nothing."""
    local: LocalExperts = vars(module)["_local_experts"]
    for key, present in module.state_dict(prefix=prefix, keep_vars=True).items():
        if is_split(state.get(key)):
            if isinstance(present, Tensor) and present.is_meta and not local.ids:
                present = torch.zeros_like(present, device=local.device)  # For `assign=True`.
            state[key] = local.join(key, state[key], present)
