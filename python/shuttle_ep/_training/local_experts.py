"""Which experts a rank has, and the names that their state is saved under.

A distributed checkpoint takes equal keys on two ranks for copies of one value, and keeps one. So
whatever belongs to experts is saved under a key with their global ids. The values stay ordinary
tensors, because each step that copies or stages a state dict would have to keep a subclass.
"""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from shuttle_ep._error import Error, invalid_argument

_NAME = re.compile(r"expert_\d+|experts_[\d,-]+")


def expert_name(expert: int) -> str:
    return f"expert_{expert}"


def is_split(value: Any) -> bool:
    """Whether it has the form that `LocalExperts.split` gives."""
    return isinstance(value, Mapping) and all(_NAME.fullmatch(str(key)) for key in value)


@dataclass(frozen=True)
class LocalExperts:
    rank: int
    device: torch.device
    ids: tuple[int, ...]
    total: int
    listed: bool = False  # Of one module in a list, whose tensors have no dimension for experts.

    def in_list(self, *ids: int) -> "LocalExperts":
        return replace(self, ids=ids, listed=True)

    def error(self, activity: str, text: str) -> Error:
        return invalid_argument(self.rank, activity, text)

    def are_stacked_in(self, module: nn.Module) -> bool:
        """One parameter could have as many rows as there are experts by chance, so all must."""
        return not self.listed and all(map(self._is_stacked, module.parameters()))

    def is_global(self, value: Any) -> bool:
        """Whether it is a DTensor of all ranks' experts, which PyTorch tells apart by itself."""
        return (
            not self.listed and hasattr(value, "device_mesh") and value.shape[:1] == (self.total,)
        )

    def split(self, value: Any, stacked: bool) -> Any:
        """Views by expert, or else the whole under a name that fits only these same experts."""
        if self.is_global(value):
            return value
        if not self.ids:
            return {}
        if stacked and self._is_stacked(value):
            return dict(zip(map(expert_name, self.ids), value.unbind(), strict=True))
        return {self._joint_name(): value}

    def join(self, key: str, parts: Mapping[str, Any], present: Any) -> Any:
        """Undoes `split`, and ignores other ranks' parts. `present` is the value to be replaced."""
        if not self.ids:
            return present
        if self._joint_name() in parts:
            return parts[self._joint_name()]
        if any(expert_name(expert) not in parts for expert in self.ids):
            raise self.error(
                "load_state_dict",
                f"{key} holds {', '.join(parts) or 'no experts'}, but this rank has"
                f" {self._joint_name()}; load its own state, or use torch.distributed.checkpoint",
            )
        rows = [parts[expert_name(expert)] for expert in self.ids]
        # A checkpoint loads in place, and a copy of all of an optimiser's state may not fit.
        return present if self._are_rows_of(rows, present) else torch.stack(rows)

    def _is_stacked(self, value: Any) -> bool:
        return (
            isinstance(value, Tensor)
            and not is_traceable_wrapper_subclass(value)  # Its rows need not be views.
            and value.shape[:1] == (len(self.ids),)
        )

    def _are_rows_of(self, rows: list[Tensor], whole: Any) -> bool:
        return (
            self._is_stacked(whole)
            and not whole.is_meta
            and all(
                row.device == whole.device and row.is_set_to(own)
                for row, own in zip(rows, whole.detach(), strict=True)
            )
        )

    def _joint_name(self) -> str:
        """Such as `experts_0-3,8`."""
        runs = []
        for _, run in itertools.groupby(enumerate(self.ids), lambda pair: pair[1] - pair[0]):
            first, *others = (expert for _, expert in run)
            runs.append(f"{first}-{others[-1]}" if others else str(first))
        return "experts_" + ",".join(runs)
