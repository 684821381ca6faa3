"""Puts the experts' global ids into their modules' `state_dict`.

This changes the modules that the caller gave, so that it also holds where the model has registered
them under a second name.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shuttle_ep._training.local_experts import LocalExperts, expert_name, is_split
from shuttle_ep._training.registry import all_layers

# An object by which a list knows a module. A deep copy of both shares a new one, whereas a copy of
# the module alone has one that no list knows, and is no expert.
_TAG = "_expert_tag"


class ExpertList(nn.ModuleList):
    """Indexed from 0 like any list, but a module's name is `expert_` and its global id.

    The names are real ones, as `get_state_dict` takes an optimiser's keys from `named_parameters`.
    """

    _local_experts: LocalExperts
    _ids_by_tag: dict[object, list[int]]

    def __getitem__(self, index: Any) -> Any:
        chosen = list(self)[index]
        return nn.ModuleList(chosen) if isinstance(index, slice) else chosen

    def __setitem__(self, index: int, module: nn.Module) -> None:
        super().__setitem__(index, module)
        self._tag_modules()

    def _tag_modules(self) -> None:
        self._ids_by_tag = {}
        for expert, module in zip(self._local_experts.ids, self, strict=True):
            if _TAG not in vars(module):
                vars(module)[_TAG] = object()
                _add_hooks(module, _split_alias, _join_alias)
            for inner in module.modules():  # A second name may be for what is now in a wrapper.
                if _TAG in vars(inner):
                    self._ids_by_tag.setdefault(vars(inner)[_TAG], []).append(expert)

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
    if named is None or isinstance(named, ExpertList) or _tensors(named) != _tensors(experts):
        named = experts
        _add_hooks(named, _split_state, _join_state)
    vars(named)["_local_experts"] = local
    return experts


def saves_ids(module: nn.Module) -> bool:
    """Whether its state has the experts' ids under any name."""
    return "_local_experts" in vars(module) or _TAG in vars(module)


def _add_hooks(module: nn.Module, split: Callable[..., None], join: Callable[..., None]) -> None:
    module.register_state_dict_post_hook(split)
    handle = module.register_load_state_dict_pre_hook(join)
    # The module's own hooks expect tensors.
    module._load_state_dict_pre_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]


def _name_list(experts: nn.ModuleList, local: LocalExperts) -> ExpertList:
    if type(experts) not in (nn.ModuleList, ExpertList):
        experts = nn.ModuleList(experts)
    experts._modules = dict(zip(map(expert_name, local.ids), experts, strict=True))
    experts.__class__ = ExpertList
    assert isinstance(experts, ExpertList)
    experts._local_experts = local
    experts._tag_modules()
    return experts


def _split_state(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    _split(vars(module)["_local_experts"], module, state, prefix)


def _split(local: LocalExperts, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    keys = [key for key in state if key.startswith(prefix)]
    own = _tensors(module)
    if any(id(state[key]) in own for key in keys):
        return  # `keep_vars`, with which tracers ask for the parameters themselves.
    stacked = local.are_stacked_in(module)
    # What a wrapper is around may have split its own state.
    wraps = local.listed or sum("_local_experts" in vars(one) for one in module.modules()) > 1
    for key in keys:
        if not (wraps and _has_ids(state[key])):
            state[key] = local.split(state[key], stacked)


def _join_state(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Version 1 has the local tensors themselves, which need nothing."""
    local: LocalExperts = vars(module)["_local_experts"]
    for key, present in module.state_dict(prefix=prefix, keep_vars=True).items():
        if is_split(state.get(key)):
            if isinstance(present, Tensor) and present.is_meta and not local.ids:
                present = torch.zeros_like(present, device=local.device)  # For `assign=True`.
            state[key] = local.join(key, state[key], present)


def _split_alias(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    if local := _aliased_expert(module, prefix):
        _split(local, module, state, prefix)


def _join_alias(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if local := _aliased_expert(module, prefix):
        for key, value in state.items():
            if key.startswith(prefix) and _has_ids(value):
                state[key] = local.join(key, value, None)


def _aliased_expert(module: nn.Module, prefix: str) -> LocalExperts | None:
    """The expert that a list's module is, if `prefix` is a name for it that lacks its id."""
    found, names = None, prefix.split(".")
    for layer in all_layers() if prefix else ():
        experts = layer.experts
        if isinstance(experts, ExpertList) and (ids := experts._ids_by_tag.get(vars(module)[_TAG])):
            if any(expert_name(expert) in names for expert in ids):
                return None
            found = found or layer._local.in_list(*ids)
    return found


def _tensors(module: nn.Module) -> set[int]:
    return set(map(id, itertools.chain(module.parameters(), module.buffers())))


def _has_ids(value: Any) -> bool:
    """A module's extra state can be an empty dictionary."""
    return is_split(value) and bool(value)
