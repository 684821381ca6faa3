"""Checks of tensors and numbers. They run on every call, so the passing case is kept short."""

import operator
from typing import Any

import torch
from torch import Tensor

from shuttle_ep._error import BadArgumentError
from shuttle_ep._results import Handle, LowLatencyHandle

ID_TYPES = (torch.int64, torch.int32)
SUM_TYPES = (torch.bfloat16, torch.float16, torch.float32)
WEIGHT_TYPES = (torch.float32,)
MOST_INT = 2**31 - 2
ANY = -1  # A dimension of any size.


def check_tensor(
    name: str,
    value: Any,
    device: torch.device,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...] | None = None,
) -> Tensor:
    """`shape` has from one to three dimensions."""
    if not isinstance(value, Tensor):
        raise BadArgumentError(f"{name} is a {type(value).__name__}; pass a tensor")
    if value.device != device:
        raise BadArgumentError(
            f"{name} is on {value.device} but the communicator is on {device}; move it there"
            + ("" if value.device.type == device.type else ", or set SHUTTLE_BACKEND")
        )
    actual = value.shape
    if (
        len(actual) != len(shape)
        or shape[0] not in (ANY, actual[0])
        or shape[-1] not in (ANY, actual[-1])
        or (len(shape) == 3 and shape[1] not in (ANY, actual[1]))
    ):
        wanted = ", ".join("any" if size == ANY else str(size) for size in shape)
        raise BadArgumentError(f"{name} has shape {list(actual)}; it must be [{wanted}]")
    if dtypes is not None and value.dtype not in dtypes:
        choices = " or ".join(str(dtype) for dtype in dtypes)
        raise BadArgumentError(f"{name} has dtype {value.dtype}; pass {choices}")
    return value


def check_memory(name: str, tensor: Tensor) -> None:
    """Checks that all of a tensor's elements lie in its storage."""
    try:
        storage = tensor.untyped_storage()
        held = storage.nbytes() if storage.data_ptr() else 0
        steps = zip(tensor.shape, tensor.stride(), strict=True)
    except RuntimeError:
        raise BadArgumentError(
            f"{name} has no memory of its own, as when it is sparse or under vmap; pass a plain,"
            " dense tensor"
        ) from None
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    if tensor.numel() > 0 and (last + 1) * tensor.itemsize > held:
        raise BadArgumentError(
            f"{name} needs {(last + 1) * tensor.itemsize} bytes of its storage, which has {held};"
            " do not free or shrink that before the call"
        )


def check_number(name: str, value: Any, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise BadArgumentError(f"{name} is {value!r}; pass an integer") from None
    if not least <= number <= most:
        raise BadArgumentError(f"{name} is {number}; it must be from {least} to {most}")
    return number


def check_handle(handle: Any, kind: type[Handle | LowLatencyHandle], device: torch.device) -> None:
    if not isinstance(handle, kind):
        mode = "" if kind is Handle else "low-latency "
        raise BadArgumentError(
            f"the handle is a {type(handle).__name__}; pass {mode}dispatch's own"
        )
    if handle._memory.device != device:
        raise BadArgumentError(
            f"the handle is on {handle._memory.device} but the communicator is on {device};"
            " dispatch again for a new one"
        )
