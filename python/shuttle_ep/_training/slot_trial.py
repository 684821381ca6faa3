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
from torch.func import functional_call
from torch.utils._python_dispatch import _disable_current_modes

from shuttle_ep._error import BadArgumentError
from shuttle_ep._fp8 import empty_scales, fp8_rows
from shuttle_ep._numbers import round_up
from shuttle_ep._torch import is_capturing, is_fake
from shuttle_ep._training.expert_matrix import ExpertMatrix
from shuttle_ep._training.expert_tensors import (
    call_on_copies,
    lost_write,
    named_tensors,
    under_all_names,
)
from shuttle_ep._training.functions import is_recording

_ROWS = 128
_TOLERANCE = 0.01  # Of the result's norm. A GEMM may add in another order for another group.
_REPEATS = 32
_LASTING_SHARE = 0.4  # Noise leaves about 1 / _REPEATS, and skipped rows 1 less the dropout rate.
_EXPONENTS_OF_ONE = 0x7F7F7F7F
_REMEDY = (
    "take their number from a tensor's shape in each call, and have each use nothing but its own"
    " part of the registered parameters and buffers, and no attribute that was set on one"
)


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
                f" experts; {_REMEDY}"
            ) from error
    if agrees:
        return True
    raise BadArgumentError(
        "the experts give another result when an expert's weights and rows move to a slot;"
        f" {_REMEDY}"
    )


def _slot_agrees(runner: "_Runner") -> bool:
    in_slot, first = runner.results(0)
    if not first.isfinite().all() or _is_close(in_slot, first):
        return True
    total = in_slot - first
    squares, repeatable, agreeing = total.square().sum(), True, 0
    for shift in range(1, _REPEATS):
        in_slot, in_place = runner.results(shift)
        difference = in_slot - in_place
        total, squares = total + difference, squares + difference.square().sum()
        repeatable &= _is_close(in_place, first)
        agreeing += _is_close(in_slot, first)
    if repeatable and agreeing < _REPEATS / 2:  # Unwritten rows hold anything, and look like noise.
        return False
    # Differences that come from random numbers cancel in their mean, and those of a fault do not.
    lasting = (total / _REPEATS).square().sum()
    return bool(lasting.isfinite() and lasting <= _LASTING_SHARE * squares / _REPEATS)


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    return bool((found - wanted).norm() < _TOLERANCE * wanted.norm())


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

    def results(self, shift: int) -> tuple[Tensor, Tensor]:
        """The expert's output in the last slot, and in the first place.

        Rows that the module leaves unwritten must not hold an earlier, right result: so the rows
        are new in each trial, they move by `shift`, and the slot comes first.
        """
        self._x[: self._count] = self._values.roll(shift, 0)
        with _keeping_random_state(self._device):
            in_slot = self._run(in_slot=True)
        in_place = self._run(in_slot=False)
        return in_slot.roll(-shift, 0), in_place.roll(-shift, 0)

    def runs_without_slots(self) -> bool:
        """As it would without replicas, but on clones, since it may write to its tensors."""
        clones = {name: _clone(own) for name, own in self._named.items()}
        tensors = under_all_names(self._module, clones)
        arguments = self._arguments(len(next(iter(clones.values()))), 0)
        try:
            functional_call(self._module, tensors, arguments, tie_weights=False)
        except Exception:
            return False
        return True

    def _run(self, in_slot: bool) -> Tensor:
        place = self._trial.experts - 1 if in_slot else 0
        tensors = {name: self._copy(name, place) for name in self._named}
        arguments = self._arguments(self._trial.experts, place)
        output: Tensor = call_on_copies(
            self._module, under_all_names(self._module, tensors), arguments
        )
        # A write through `data`, or by a kernel of the module's own, changes no version.
        for name, tensor in tensors.items():
            if not torch.equal(_bytes(tensor[place]), _bytes(self._expert[name])):
                raise lost_write(name)
        return output[: self._count].detach().to(torch.float64, copy=True)

    def _copy(self, name: str, place: int) -> Tensor:
        """Beside the slot are zeros, as in empty ones.

        Beside the first place are weights, and the tensor has the attributes of the module's own.
        Neither may make a difference.
        """
        own = self._named[name]
        form, trained = ExpertMatrix.as_stored(own), is_recording(own)
        row = form.flatten(self._expert[name])
        with torch.inference_mode(False):  # Inference tensors count no writes.
            stack = row.new_zeros(self._trial.experts, row.shape[1])
            stack[place:] = row
            copy = form.restore(stack.requires_grad_(trained))
        if place == 0:
            vars(copy).update(vars(own))
        return copy

    def _arguments(self, experts: int, place: int) -> tuple[Any, Tensor]:
        counts = torch.zeros(experts, dtype=torch.int32, device=self._device)
        counts[place] = self._count
        return self._rows(), counts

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
    """What trains is replaced by random values, since small ones would hide rows that skip them.

    At this size a product of two matrices keeps the size of its input, whatever lies between them.
    A value keeps its sign, as a scale may have to.
    """
    first = tensor.detach()[:1]
    if not tensor.requires_grad:
        return first
    random: Tensor = torch.randn_like(first) * max(first.numel(), 1) ** -0.25
    return random.where(first == 0, random.copysign(first))


def _clone(own: Tensor) -> Tensor:
    """With its attributes, and a parameter if `own` is one."""
    clone = own.detach().clone()
    if isinstance(own, nn.Parameter):
        clone = nn.Parameter(clone, own.requires_grad)
    vars(clone).update(vars(own))
    return clone


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
