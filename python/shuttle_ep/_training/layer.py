"""A whole layer of experts, as a module."""

import copy
from collections.abc import Callable, Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor, nn

from shuttle_ep import _native
from shuttle_ep._communicator import Communicator
from shuttle_ep._error import BadArgumentError
from shuttle_ep._formats import Format, Fp8, bad_choice, named_format
from shuttle_ep._fp8 import fp8_rows
from shuttle_ep._native import COMBINE, DISPATCH, Activity, checked_number
from shuttle_ep._numbers import round_up
from shuttle_ep._results import Dispatched
from shuttle_ep._torch import ID_TYPES, SUM_TYPES, constant_when_compiled, mark_static
from shuttle_ep._training.balance import Balance, plan_balance
from shuttle_ep._training.borrowing import run_borrowing
from shuttle_ep._training.compiled_borrowing import run_borrowing_compiled
from shuttle_ep._training.expert_tensors import (
    break_even_rows,
    check_borrowable,
    checksum_of,
    named_tensors,
)
from shuttle_ep._training.functions import combine, dispatch, is_recording
from shuttle_ep._training.gradient_average import GradientAverage
from shuttle_ep._training.local_experts import LocalExperts
from shuttle_ep._training.module_state import name_experts
from shuttle_ep._training.op_meta import FORMAT_CHOICES, OVERFLOW_CHOICES, Overflow
from shuttle_ep._training.optimizer_state import watch_optimizers
from shuttle_ep._training.placement import Placement
from shuttle_ep._training.plain_tensors import plain_tensors
from shuttle_ep._training.registry import add_layer
from shuttle_ep._training.shadowing import unshadow
from shuttle_ep._training.slot_trial import Trial, try_slots
from shuttle_ep._training.wrapper_checks import (
    check_full_state_dict,
    check_sharding,
    watch_wrappers,
)


class ExpertParallel(nn.Module):
    """Gives each token the weighted sum of its experts' outputs, wherever those experts are.

    Forward and backward are collective. The gradient of an expert's parameters is the sum over
    the tokens of all ranks, until `prepare_data_parallel` makes it a mean. The `state_dict` names
    experts by their global ids.

    Args:
        comm: Any number of layers can share one.
        experts: This rank's, by ascending id. Either a list with a module for each, which is
            called with its rows; or one module for all, which is called with the rows in the order
            of their experts, and with int32 [local experts]: how many each has, padding included.
        num_experts: Over all ranks.
        placement: The rank of each expert; by default, equal blocks. With it the constructor is
            collective. A list of ranks gives each a fixed copy, and the experts then cannot train.
        replicas: The slots of each rank, into which it borrows the experts of fuller ranks for one
            batch. It needs one module, whose tensors all lead with the experts, and which takes
            their number from those.
        min_rows: On average, a replica must relieve a rank of this many rows above the mean. By
            default, about as many as take the time of fetching an expert.
        alignment: Pad each expert's rows with zeros to a multiple of this.
        max_rows: Always give the experts this many rows, of which the last are zeros, so that the
            host never waits. It needs one module for all. With replicas it is the same on every
            rank, and `balanced_rows` gives one that cannot overflow.
        overflow: More rows than `max_rows` are an error, or are dropped and set `overflowed`.
        format: An E4M3 format of `Communicator.dispatch`. The experts then get `Fp8Rows` in place
            of a tensor.
        fp8: As in `Communicator.dispatch`.
        column_major_scales: As in `Communicator.dispatch`.
        partial_sums: As in `Communicator.combine`. Without them the output has the same bits for
            any ranks and placement, if the experts' outputs have.
        sms: As in `Communicator`.

    Attributes:
        overflowed: With `overflow="drop"`, a bool on the device, and otherwise None. A forward pass
            in which any rank drops a row sets it in place on all ranks. Clear it with `zero_()`.
    """

    _version = 2  # Version 1 of the `state_dict` has local indices and whole local tensors.
    experts: nn.Module
    overflowed: Tensor | None

    def __init__(
        self,
        comm: Communicator,
        experts: nn.Module | Sequence[nn.Module],
        num_experts: int,
        *,
        placement: Sequence[int | Sequence[int]] | None = None,
        replicas: int = 0,
        min_rows: int | None = None,
        alignment: int = 1,
        max_rows: int | None = None,
        overflow: Overflow = "error",
        format: Format | None = None,
        fp8: Fp8 | None = None,
        column_major_scales: bool = False,
        partial_sums: bool = True,
        sms: int | None = None,
    ) -> None:
        super().__init__()
        experts = experts if isinstance(experts, nn.Module) else nn.ModuleList(experts)
        self._comm, self._max_rows, self._sms = comm, max_rows, sms
        self._overflow = overflow
        self._column_major_scales = bool(column_major_scales)
        self._partial_sums = bool(partial_sums)
        self._average: GradientAverage | None = None
        self._checked_meshes: frozenset[Any] = frozenset()
        try:
            total = checked_number("the number of experts", num_experts, 1, _native.MAX_EXPERTS)
            self._alignment = checked_number("the alignment", alignment, 1, _native.MAX_ALIGNMENT)
            self._format = named_format(format, fp8)
            _check_choices(overflow, max_rows, self._format)
            self._replicas = checked_number("replicas", replicas, 0, _native.MAX_EXPERTS - 1)
            if min_rows is not None:
                min_rows = checked_number("min_rows", min_rows, 0, _native.MAX_ROWS)
            self._min_rows = min_rows
            self._placement = None if placement is None else Placement(comm, total, placement)
        except BadArgumentError as error:
            collective = None if placement is None else DISPATCH  # In which ranks compare theirs.
            raise comm._engine.refusal(Activity("ExpertParallel", collective), error) from None
        self._physical_experts, ids = total, tuple(comm.local_experts(total))
        if self._placement is not None:
            self._physical_experts = self._placement.physical_experts
            ids = tuple(self._placement.local)
        self._local = LocalExperts(comm.rank, comm.device, ids, total)
        self.experts = experts
        self.overflowed = _new_flag(comm.device) if overflow == "drop" else None
        self.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]
        add_layer(self)
        watch_optimizers()
        watch_wrappers()

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        *,
        shared: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """`x` is [..., hidden], and the others are [..., topk]. Id -1 means no expert.

        `shared(x)` runs while the tokens travel, and is added to the result. It must not write to
        any of the inputs.
        """
        try:
            _check_inputs(x, expert_ids, weights, shared)
            dtype = self._rows_dtype(x)
            self._check_copies()
        except BadArgumentError as error:
            raise self._comm._engine.refusal(DISPATCH, error) from None
        if not torch.compiler.is_compiling():
            check_sharding(self)  # `fully_shard` of the experts alone does not touch the layer.
        tokens, ids = x.flatten(0, -2), expert_ids.flatten(0, -2)
        if self._placement is not None and ids.device == self._comm.device:
            ids = self._placement.physical_ids(ids)
        if dtype != x.dtype:
            tokens = tokens.to(dtype)
        balance, slots_on_host = self._plan(tokens, ids) if self._replicas else (None, None)
        got = dispatch(
            self._comm,
            tokens,
            ids if balance is None else balance.expert_ids,
            weights.flatten(0, -2).float(),
            num_experts=self._physical_experts if balance is None else balance.num_experts,
            expert_major=True,
            alignment=self._alignment,
            max_rows=self._max_rows,
            overflow=self._overflow,
            format=self._format,
            column_major_scales=self._column_major_scales,
            wait=shared is None,
            sms=self._sms,
        )
        of_shared = None if shared is None else self._run_shared(shared, x, got)
        if balance is not None:
            self._check_slots(balance.first_slot + self._replicas, tokens.shape[1], dtype)
        if slots_on_host is not None and slots_on_host.max() < 0:
            balance = None  # No rank borrows, and all know it.
        rows = self._run_experts(got, balance)
        sums = combine(
            self._comm,
            rows,
            got.handle,
            factors=got.weights,
            partial_sums=self._partial_sums,
            sms=self._sms,
        ).x
        if self.overflowed is not None and got.handle.overflowed is not None:
            self.overflowed.logical_or_(got.handle.overflowed)
        sums = sums.view(*x.shape[:-1], sums.shape[1])
        return sums if of_shared is None else sums + of_shared

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "experts":
            try:
                self._check_experts(value)
            except BadArgumentError as error:
                raise self._comm._engine.refusal(Activity("ExpertParallel"), error) from None
            value = name_experts(value, self._local)
        super().__setattr__(name, value)
        if name == "experts":
            self._tried_modes: frozenset[bool] = frozenset()
            self._hook_parameters()
        elif name == "_is_fsdp_managed_module":  # All that `fully_shard` tells an inner module.
            check_sharding(self)

    def __copy__(self) -> "ExpertParallel":
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        add_layer(twin)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExpertParallel":
        """The copy has its own experts, and the same communicator and process groups."""
        twin = memo[id(self)] = copy.copy(self)
        for shared in (self._placement, self._average, self._checked_meshes):
            memo[id(shared)] = shared
        vars(twin).update(copy.deepcopy(vars(self), memo))
        twin._hook_parameters()
        return twin

    def __getstate__(self) -> Any:
        raise self._local.error(
            "pickling",
            "an ExpertParallel holds a communicator, which cannot leave its process; save the"
            " model's state_dict()",
        )

    def _apply(self, *arguments: Any, **options: Any) -> "ExpertParallel":
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        self._hook_parameters()
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        check_full_state_dict(self)
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        """Known versions differ in form, which outlasts the metadata in a checkpoint."""
        if (version := metadata.get("version", 1)) > self._version:
            raise self._local.error(
                "load_state_dict",
                f"the state has version {version}, and this Shuttle reads up to {self._version};"
                " upgrade it",
            )
        super()._load_from_state_dict(state, prefix, metadata, *others)

    def _hook_parameters(self) -> None:
        """`to_empty`, `assign=True` and copies make new parameters, which have no hooks."""
        if self._average is not None:
            self._average.attach(self.parameters())

    def _rows_dtype(self, x: Tensor) -> torch.dtype:
        """Under autocast the experts would cast their rows on arrival."""
        kind = self._comm.device.type
        if x.dtype not in SUM_TYPES or not torch.is_autocast_enabled(kind):
            return x.dtype
        dtype = torch.get_autocast_dtype(kind)
        if self._format is not None and dtype != torch.bfloat16:
            raise BadArgumentError(
                f"autocast makes the rows {dtype}, and FP8 needs bfloat16; autocast to that, or"
                " leave the format out"
            )
        return dtype

    def _check_copies(self) -> None:
        """The experts may have been frozen, thawed or sharded since the layer got them."""
        if self._replicas and not torch.compiler.is_compiling():
            unshadow(self.experts)  # Autograd's thread may not have dropped a failed pass yet.
            check_borrowable(self.experts, len(self._local.ids))
        fixed = self._placement is not None and self._placement.has_copies
        if fixed and is_recording(*self.experts.parameters()):
            raise BadArgumentError(
                "the placement has an expert on several ranks, and training would move those copies"
                " apart; use torch.no_grad(), freeze the experts, or balance with replicas"
            )

    def _plan(self, tokens: Tensor, ids: Tensor) -> tuple[Balance, Tensor | None]:
        """Also gives the slots' experts on the host, if that is to wait for the dispatch's counts.

        They have arrived by then, since the dispatch follows the copy on the stream.
        """
        named, min_rows = named_tensors(self.experts), self._min_rows
        if min_rows is None:
            min_rows = break_even_rows(named, tokens.shape[1] * tokens.element_size())
        balance = plan_balance(
            self._comm,
            ids,
            num_experts=self._physical_experts,
            replicas=self._replicas,
            alignment=self._alignment,
            min_rows=min_rows,
            max_rows=self._max_rows,
            checksum=checksum_of(named),
            sms=self._sms,
        )
        if self._max_rows is not None:
            return balance, None
        return balance, balance.slot_experts.to("cpu", non_blocking=True)

    def _check_slots(self, places: int, hidden: int, dtype: torch.dtype) -> None:
        """It runs no operator, since the compiler cannot resume a graph in order to raise."""
        if problem := self._problem_with_slots(index(places), index(hidden), dtype):
            raise self._comm._engine.refusal(COMBINE, problem)

    @constant_when_compiled
    def _problem_with_slots(self, places: int, hidden: int, dtype: torch.dtype) -> str:
        """The module is tried once for each of train() and eval(), and under the compiler too."""
        if self.experts.training in self._tried_modes:
            return ""
        form = self._alignment, self._max_rows, self._format, self._column_major_scales
        trial = Trial(places, hidden, dtype, *form)
        try:
            if torch.compiler.disable(try_slots)(self.experts, trial, self._comm.device):
                self._tried_modes |= {self.experts.training}
        except BadArgumentError as error:
            return str(error)
        return ""

    def _run_shared(self, shared: Callable[[Tensor], Tensor], x: Tensor, got: Dispatched) -> Tensor:
        """Runs it beside the dispatch, and then waits for that. The peers' next call is combine."""
        version = _version_of(x)
        try:
            output = shared(x)
        finally:
            got.wait()  # Also after an error, as the caller cannot, and may then overwrite x.
        if not isinstance(output, Tensor):
            problem = f"shared returned a {type(output).__name__}; return one tensor"
            raise self._comm._engine.refusal(COMBINE, problem)
        if version is not None and x._version != version:
            problem = "shared wrote to x while the dispatch was reading it; make it work on a copy"
            raise self._comm._engine.refusal(COMBINE, problem)
        return output

    def _run_experts(self, got: Dispatched, balance: Balance | None) -> Tensor:
        experts, local = self.experts, len(self._local.ids)
        x, scales = got.x, got.scales
        rows = x if scales is None else fp8_rows(self._format, x, scales, got.placeholder)
        if not isinstance(experts, nn.ModuleList):
            counts = got.handle.counts
            if self._alignment > 1:
                counts = round_up(counts, self._alignment)
            if balance is not None:
                source = x if scales is None else got.placeholder
                if torch.compiler.is_compiling():
                    return run_borrowing_compiled(experts, balance, source, (rows, counts))
                return run_borrowing(self._comm, experts, balance, source, (rows, counts))
            output: Tensor = experts(rows, counts if counts.shape[0] == local else counts[:local])
            return output
        if local == 0:
            return got.x if got.scales is None else got.dequantize()
        assert got.handle.host_counts is not None
        sizes = [round_up(n, self._alignment) for n in got.handle.host_counts[:local]]
        # An expert with no rows runs too, so that its parameters get a gradient.
        parts = zip(experts, rows.split(sizes), strict=True)
        return torch.cat([expert(part) for expert, part in parts])

    def _check_experts(self, experts: nn.Module) -> None:
        if self._replicas:
            check_borrowable(experts, len(self._local.ids))
            # It refuses too many replicas, which only the first batch would otherwise do.
            _native.balanced_rows(
                self._comm.ranks, 1, 0, 1, self._physical_experts, self._replicas, 1
            )
        if not isinstance(experts, nn.ModuleList):
            return
        if len(experts) != (local := len(self._local.ids)):
            raise BadArgumentError(
                f"there are {len(experts)} modules but this rank has {local} experts;"
                " pass only its own"
            )
        if self._max_rows is not None:
            raise BadArgumentError(
                "a module for each expert needs their counts on the host; leave max_rows out, or"
                " pass one module for all"
            )


def _after_loading(layer: ExpertParallel, _: Any) -> None:
    layer._hook_parameters()


def _version_of(x: Tensor) -> int | None:
    """A compiled dispatch ends before the next step, and an inference tensor counts no writes."""
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


def _new_flag(device: torch.device) -> Tensor:
    """It is no buffer, which DDP would broadcast and `to_empty` would replace."""
    with plain_tensors():
        flag = torch.zeros((), dtype=torch.bool, device=device)
    mark_static(flag)
    return flag


def _check_choices(overflow: Any, max_rows: int | None, format: Any) -> None:
    if overflow not in OVERFLOW_CHOICES:
        raise bad_choice("overflow", overflow, OVERFLOW_CHOICES)
    if format not in FORMAT_CHOICES:
        raise bad_choice("format", format, FORMAT_CHOICES)
    if overflow == "drop" and max_rows is None:
        raise BadArgumentError("overflow is 'drop', but every row fits; pass max_rows too")


def _check_inputs(x: Tensor, ids: Tensor, weights: Tensor, shared: Any) -> None:
    if shared is not None and not callable(shared):
        raise BadArgumentError(f"shared is a {type(shared).__name__}; pass a module or a function")
    for name, tensor in (("x", x), ("expert_ids", ids), ("weights", weights)):
        if not isinstance(tensor, Tensor) or tensor.dim() < 2:
            raise BadArgumentError(f"{name} must be a tensor of at least two dimensions")
    if ids.shape != weights.shape or ids.shape[:-1] != x.shape[:-1]:
        raise BadArgumentError(
            f"x, expert_ids and weights have shapes {list(x.shape)}, {list(ids.shape)} and"
            f" {list(weights.shape)}; they must be [..., hidden], and twice [..., topk]"
        )
    if ids.dtype not in ID_TYPES:
        raise BadArgumentError(f"expert_ids has dtype {ids.dtype}; pass int32 or int64")
