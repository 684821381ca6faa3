"""The caller's changes to the masks, and its queries."""

from typing import Any

import torch
from torch import Tensor

from shuttle_ep._call import Call
from shuttle_ep._checks import check_number
from shuttle_ep._hooks import discard_dropped


def set_mask(call: Call, rank: Any, masked: Any) -> None:
    call.native.set_mask(
        check_number("the rank", rank, 0, call.ranks - 1), bool(masked), call.launch
    )


def clear(call: Call) -> None:
    discard_dropped(call)  # Or they would mask their absent ranks again, later.
    call.native.clear_masks(call.launch)


def rejoin(call: Call) -> None:
    discard_dropped(call)
    call.native.rejoin(call.launch)


def read(call: Call, out: Tensor | None) -> Tensor:
    if out is None:
        out = call.vector(torch.int32, call.ranks)
    call.native.read_masks(
        call.in_place("the output", out, (call.ranks,), (torch.int32,)), call.launch
    )
    return out
