"""Finds out whether an experts' module gives the same result in a slot as in its own first place.

One that loops over a stored number of experts, or keeps a copy of its weights, raises no error on
borrowed ones. Only running it shows that their rows come out wrong.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shuttle_ep._error import BadArgumentError
from shuttle_ep._fp8 import empty_scales, fp8_rows
from shuttle_ep._numbers import round_up
from shuttle_ep._torch import is_capturing, is_fake
from shuttle_ep._training.expert_matrix import ExpertMatrix
from shuttle_ep._training.expert_tensors import call_on_copies, named_tensors, under_all_names
from shuttle_ep._training.functions import is_recording
from shuttle_ep._training.plain_tensors import plain_tensors

_ROWS = 128
_TOLERANCE = 0.01  # Of the result's norm. A GEMM may add in another order for another group.
_EXPONENTS_OF_ONE = 0x7F7F7F7F


@dataclass(frozen=True)
class Trial:
    """The form of the arguments that the layer gives its module."""

    experts: int  # With the slots.
    hidden: int
    dtype: torch.dtype
    alignment: int
    max_rows: int | None
    format: str | None
    column_major_scales: bool


def try_slots(module: nn.Module, trial: Trial, device: torch.device) -> bool:
    """Raises a `BadArgumentError`, or returns whether the module could be tried just now."""
    tensors = named_tensors(module).values()
    if any(map(is_fake, tensors)) or (device.type == "cuda" and is_capturing()):
        return False
    if not all(map(len, tensors)):  # This rank has no expert, and its peers have the same module.
        return True
    with _unobserved(device):
        run = _Runner(module, trial, device)
        # The slot comes first: rows that it leaves unwritten could hold an earlier, right result.
        with _keeping_random_state(device):
            in_slot = run.at(trial.experts - 1)
        in_place = run.at(0)
        allowed = _TOLERANCE * in_place.norm()
        if not allowed.isfinite() or (error := in_slot.dist(in_place)) <= allowed:
            return True
        # A module with a generator of its own differs from itself too.
        if error <= allowed + 1.5 * run.at(0).dist(in_place):
            return True
    raise BadArgumentError(
        "the experts give another result when an expert's weights and rows move to a slot; take"
        " their number from a tensor's shape in each call, and keep nothing for an expert outside"
        " the parameters and buffers"
    )


@contextlib.contextmanager
def _unobserved(device: torch.device) -> Iterator[None]:
    """A checkpoint runs the layer again without the trial, and must find everything the same."""
    recording = torch.is_grad_enabled()
    with (
        plain_tensors(),
        torch.set_grad_enabled(recording),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        _keeping_random_state(device),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def _keeping_random_state(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


class _Runner:
    """Gives the rank's first expert some random rows, while all others are empty."""

    def __init__(self, module: nn.Module, trial: Trial, device: torch.device) -> None:
        self._module, self._trial, self._device = module, trial, device
        wanted = round_up(_ROWS, trial.alignment)
        total = wanted if trial.max_rows is None else trial.max_rows
        self._count = min(wanted, total - total % trial.alignment)
        self._x = torch.zeros(total, trial.hidden, dtype=trial.dtype, device=device)
        generator = torch.Generator(device)
        generator.seed()  # Or unwritten rows could hold the right result of an earlier trial.
        shape = self._count, trial.hidden
        self._x[: self._count] = torch.randn(shape, generator=generator, device=device)
        self._expert = {name: _first_expert(one) for name, one in named_tensors(module).items()}

    def at(self, place: int) -> Tensor:
        tensors = {}
        for name, tensor in named_tensors(self._module).items():
            form, row = ExpertMatrix.as_stored(tensor), self._expert[name]
            stack = row.new_zeros(self._trial.experts, row.shape[1])
            stack[place] = row[0]
            tensors[name] = form.restore(stack.requires_grad_(is_recording(tensor)))
        counts = torch.zeros(self._trial.experts, dtype=torch.int32, device=self._device)
        counts[place] = self._count
        arguments = self._rows(), counts
        try:
            output = call_on_copies(self._module, under_all_names(self._module, tensors), arguments)
            result: Tensor = output[: self._count].detach().float().clone()
        except (BadArgumentError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise BadArgumentError(
                f"a trial of the experts' module with its slots, {self._trial.experts} experts in"
                f" all, raised {error!r}; it must take that number from a tensor's shape in each"
                " call, and return one tensor"
            ) from error
        return result

    def _rows(self) -> Any:
        """New ones for each call, since a module may write to them."""
        trial = self._trial
        x = self._x.detach().requires_grad_(torch.is_grad_enabled() and self._x.is_floating_point())
        if trial.format is None:
            return x.clone()
        scales = empty_scales(trial.format, x, len(x), trial.column_major_scales)
        scales.fill_(_EXPONENTS_OF_ONE if scales.dtype == torch.int32 else 1)
        placeholder = x.clone() if x.requires_grad else None
        return fp8_rows(trial.format, self._x.to(torch.float8_e4m3fn), scales, placeholder)


def _first_expert(tensor: Tensor) -> Tensor:
    """As a row of its matrix. Weights that start out as zeros would hide rows that are skipped."""
    row = ExpertMatrix.as_stored(tensor).flatten(tensor.detach()[:1])
    return row.where(row != 0, torch.rand_like(row) / 64) if tensor.requires_grad else row
