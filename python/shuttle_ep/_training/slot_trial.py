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
from torch.utils._python_dispatch import _disable_current_modes

from shuttle_ep._error import BadArgumentError
from shuttle_ep._fp8 import empty_scales, fp8_rows
from shuttle_ep._numbers import round_up
from shuttle_ep._torch import is_capturing, is_fake
from shuttle_ep._training.expert_matrix import ExpertMatrix
from shuttle_ep._training.expert_tensors import call_on_copies, named_tensors, under_all_names
from shuttle_ep._training.functions import is_recording

_ROWS = 128
_TOLERANCE = 0.01  # Of the result's norm. A GEMM may add in another order for another group.
_REPEATS = 32
_LASTING_SHARE = 0.4  # Noise leaves about 1 / _REPEATS, and skipped rows 1 less the dropout rate.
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
        runner = _Runner(module, trial, device)
        try:
            agrees = _slot_agrees(runner)
        except (BadArgumentError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if not runner.runs_without_slots():  # The batch itself will show any fault.
                return True
            raise BadArgumentError(
                f"the experts raised {error!r} when tried with their slots, as {trial.experts}"
                " experts; take their number from a tensor's shape in each call"
            ) from error
    if agrees:
        return True
    raise BadArgumentError(
        "the experts give another result when an expert's weights and rows move to a slot; take"
        " their number from a tensor's shape in each call, and have each use nothing but its own"
        " part of the parameters and buffers"
    )


def _slot_agrees(runner: "_Runner") -> bool:
    difference, size = runner.compare(0)
    if not size.isfinite() or difference.norm() < _TOLERANCE * size:
        return True
    # Differences that come from random numbers cancel in their mean, and those of a fault do not.
    total, squares = difference, difference.square().sum()
    for shift in range(1, _REPEATS):
        difference, _ = runner.compare(shift)
        total, squares = total + difference, squares + difference.square().sum()
    lasting = (total / _REPEATS).square().sum()
    return bool(lasting.isfinite() and lasting <= _LASTING_SHARE * squares / _REPEATS)


@contextlib.contextmanager
def _unobserved(device: torch.device) -> Iterator[None]:
    """A checkpoint runs the layer again without the trial, and must find everything the same."""
    with (
        _disable_current_modes(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        _keeping_random_state(device),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def _keeping_random_state(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


class _Runner:
    """Gives the rank's first expert some random rows, and the others none."""

    def __init__(self, module: nn.Module, trial: Trial, device: torch.device) -> None:
        self._module, self._trial, self._device = module, trial, device
        self._named = named_tensors(module)
        self._expert = {name: _first_expert(one) for name, one in self._named.items()}
        wanted = round_up(_ROWS, trial.alignment)
        total = wanted if trial.max_rows is None else trial.max_rows
        self._count = min(wanted, total - total % trial.alignment)
        generator = torch.Generator(device)
        generator.seed()
        self._values = torch.randn(self._count, trial.hidden, generator=generator, device=device)
        self._x = torch.zeros(total, trial.hidden, dtype=trial.dtype, device=device)

    def compare(self, shift: int) -> tuple[Tensor, Tensor]:
        """The result in the last slot less that in the first place, and the latter's norm.

        Beside the slot are zeros, as in empty ones. Beside the first place are weights, which must
        make no difference. Rows that the module leaves unwritten must not hold an earlier, right
        result: so the rows are new in each trial, they move by `shift`, and the slot comes first.
        """
        experts = self._trial.experts
        self._x[: self._count] = self._values.roll(shift, 0)
        with _keeping_random_state(self._device):
            in_slot = self._run(experts, experts - 1, filled=slice(-1, None))
        in_place = self._run(experts, 0)
        return (in_slot - in_place).roll(-shift, 0), in_place.norm()

    def runs_without_slots(self) -> bool:
        try:
            self._run(len(next(iter(self._named.values()))), 0)
        except Exception:
            return False
        return True

    def _run(self, experts: int, place: int, filled: slice = slice(None)) -> Tensor:
        tensors = {}
        for name, tensor in self._named.items():
            row, trained = self._expert[name], is_recording(tensor)
            with torch.inference_mode(False):  # Inference tensors count no writes.
                stack = torch.zeros(experts, row.shape[1], dtype=row.dtype, device=row.device)
                stack[filled] = row
                tensors[name] = ExpertMatrix.as_stored(tensor).restore(
                    stack.requires_grad_(trained)
                )
        counts = torch.zeros(experts, dtype=torch.int32, device=self._device)
        counts[place] = self._count
        tensors = under_all_names(self._module, tensors)
        output: Tensor = call_on_copies(self._module, tensors, (self._rows(), counts))
        return output[: self._count].detach().to(torch.float64, copy=True)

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
