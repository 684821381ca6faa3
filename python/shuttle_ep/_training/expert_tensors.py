"""What replicas need of the parameters and buffers of a rank's experts' module."""

import math
import zlib
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from shuttle_ep._error import BadArgumentError
from shuttle_ep._native import DEFAULT_MIN_ROWS
from shuttle_ep._torch import SUM_TYPES, constant_when_compiled
from shuttle_ep._training.expert_matrix import ExpertMatrix
from shuttle_ep._training.functions import is_recording
from shuttle_ep._training.shadowing import shadowed


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Each parameter and buffer once, under the first of its names."""
    names: dict[Tensor, str] = {}
    for name, tensor in _all_named(module):
        if tensor not in names:
            names[tensor] = name
    return {name: tensor for tensor, name in names.items()}


def under_all_names(module: nn.Module, others: dict[str, Tensor]) -> dict[str, Tensor]:
    """From a tensor for each of `named_tensors`, one for every name, since tensors can be tied."""
    by_own = {tensor: others[name] for name, tensor in named_tensors(module).items()}
    return {name: by_own[tensor] for name, tensor in _all_named(module)}


def _all_named(module: nn.Module) -> list[tuple[str, Tensor]]:
    """By their real paths. A checkpoint's wrapper leaves itself out of `named_parameters`."""
    return [
        (f"{path}.{name}" if path else name, tensor)
        for path, inner in module.named_modules()
        for name, tensor in (*inner._parameters.items(), *inner._buffers.items())
        if tensor is not None
    ]


def call_on_copies(
    module: nn.Module, tensors: dict[str, Tensor], arguments: tuple[Any, ...]
) -> Any:
    """`tensors` are from `under_all_names`. A write to one would be lost, and so is refused."""
    given = {name: (tensor, tensor._version) for name, tensor in tensors.items()}
    # Compiled code under a checkpoint must find the module as it will in the backward pass, since
    # another graph would save its tensors in another order.
    with shadowed(module, tensors):
        output = functional_call(module, tensors, arguments, tie_weights=False)
    for name, (tensor, version) in given.items():
        if tensors[name] is not tensor or tensor._version != version:
            raise lost_write(name)
    return output


def lost_write(name: str) -> BadArgumentError:
    return BadArgumentError(
        f"the experts wrote to their {name}, which with replicas is a copy; keep what changes in a"
        " forward pass outside the module, or leave replicas out"
    )


def check_borrowable(module: nn.Module, local: int) -> None:
    if isinstance(module, nn.ModuleList):
        raise BadArgumentError(
            "a list of modules cannot run another rank's expert; pass one module whose tensors lead"
            " with the experts, or leave replicas out"
        )
    tensors = named_tensors(module)
    if not tensors:
        raise BadArgumentError(
            "the experts have no parameter or buffer for a replica to copy; register their weights"
        )
    for name, tensor in tensors.items():
        if is_traceable_wrapper_subclass(tensor):
            raise BadArgumentError(
                f"the experts' {name} is a {type(tensor).__name__}, whose experts cannot be copied"
                " as bytes; pass ordinary tensors, or leave replicas out"
            )
        if tensor.shape[:1] != (local,):
            raise BadArgumentError(
                f"the experts' {name} has shape {list(tensor.shape)}, and a replica needs its"
                f" expert's part of every tensor; make it [{local}, ...], or leave replicas out"
            )
        if tensor.requires_grad and tensor.dtype not in SUM_TYPES:
            raise BadArgumentError(
                f"the experts' {name} is {tensor.dtype}, and replicas' gradients of that type"
                " cannot be summed; use bfloat16, float16 or float32, or freeze it"
            )


def break_even_rows(named: dict[str, Tensor], row_bytes: int) -> int:
    """So many rows take as long to multiply and to carry both ways as an expert takes to fetch."""
    size = sum(math.prod(one.shape[1:]) * one.element_size() for one in named.values())
    return DEFAULT_MIN_ROWS * size // max(size + 2 * DEFAULT_MIN_ROWS * row_bytes, 1)


def checksum_of(named: dict[str, Tensor]) -> int:
    """Weights travel as bytes, one tensor after another, so ranks must agree on all of this."""
    text = ""
    for name, tensor in named.items():
        form = ExpertMatrix.as_stored(tensor)
        dims = [
            (dim, size) for dim, size in zip(form.order[1:], form.shape, strict=True) if size > 1
        ]
        text += f"{name.split('.')[-1]} {tensor.dtype} {dims} {is_recording(tensor)};"
    return _crc(text)


@constant_when_compiled
def _crc(text: str) -> int:
    return zlib.crc32(text.encode()) >> 2
