"""How a group's ranks are spread over nodes."""

from typing import Any

from shuttle_ep._interop import as_group, find_ranks_per_node


def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """The number of nodes, and of ranks in each, as a `Buffer` finds them. Collective."""
    members = as_group(group)
    per_node = find_ranks_per_node(members.rank, members.size, members.gather_bytes)
    return members.size // per_node, per_node


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """The same, or one domain of all ranks if the hybrid mode is not allowed. Collective."""
    return get_physical_domain_size(group) if allow_hybrid_mode else (1, as_group(group).size)
