"""All that `deep_ep` uses of Shuttle besides its public names."""

from shuttle_ep._error import BadArgumentError
from shuttle_ep._formats import group_of
from shuttle_ep._group import Group, as_group
from shuttle_ep._native import (
    COMBINE,
    DISPATCH,
    LAYOUT,
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_DISPATCH,
    MAX_ALIGNMENT,
    MAX_EXPERTS,
    MAX_ROWS,
    MAX_TOKENS,
    MAX_TOPK,
    Activity,
    Launch,
    OpenCall,
    checked_number,
    find_ranks_per_node,
    worst_case_rows,
)
from shuttle_ep._numbers import round_up
from shuttle_ep._results import Routes
from shuttle_ep._startup import Engine, uses_cuda
from shuttle_ep._torch import ANY, ID_TYPES, SUM_TYPES, WEIGHT_TYPES, is_capturing, reinterpret

__all__ = [
    "ANY",
    "COMBINE",
    "DISPATCH",
    "ID_TYPES",
    "LAYOUT",
    "LOW_LATENCY_COMBINE",
    "LOW_LATENCY_DISPATCH",
    "MAX_ALIGNMENT",
    "MAX_EXPERTS",
    "MAX_ROWS",
    "MAX_TOKENS",
    "MAX_TOPK",
    "SUM_TYPES",
    "WEIGHT_TYPES",
    "Activity",
    "BadArgumentError",
    "Engine",
    "Group",
    "Launch",
    "OpenCall",
    "Routes",
    "as_group",
    "checked_number",
    "find_ranks_per_node",
    "group_of",
    "is_capturing",
    "reinterpret",
    "round_up",
    "uses_cuda",
    "worst_case_rows",
]
