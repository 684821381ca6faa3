"""Importing this lets transformers take `DistributedConfig(ep_implementation="shuttle")`."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from shuttle_ep import Communicator, Dispatched, Error, combine, dispatch

try:
    from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface
except ImportError as error:
    raise ImportError(
        "shuttle: shuttle_ep.transformers needs the expert-parallel interface of transformers 5.23"
        f" or later ({error}); run pip install 'transformers>=5.23'"
    ) from error

__all__ = ["ShuttleEP", "register"]

# Room for the worst routing costs the experts' gathers and masks a pass over each spare row. Above
# a decoding batch, a wait for the counts is taken to cost less.
_MAX_TOKENS_WITHOUT_WAIT = 256

# The experts implementations that take an id past the last local one for a row to skip.
_SKIP_SPARE_ROWS = ("auto", "batched_mm", "grouped_mm")

# A model's layers are given one mesh object, which each keeps alive, so its id names the model.
# A key that outlived a model would let ranks disagree on whether to start a new communicator.
_first_layers: "weakref.WeakValueDictionary[tuple[type, int], ShuttleEP]" = (
    weakref.WeakValueDictionary()
)


class ShuttleEP(EPImplementation):
    """Runs one experts module over the ranks. transformers makes these as it loads a model.

    Attributes:
        comm: The communicator of all layers of the model. It goes when the model does.
    """

    _sms: ClassVar[int | None] = None
    _options: ClassVar[Mapping[str, Any]] = {}
    comm: Communicator

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._config = getattr(experts, "config", None)
        self._num_experts: int = experts.num_experts * ep_mesh.size()  # Already cut to a rank's.
        self._tp_group = tp_mesh.get_group() if tp_mesh.size() > 1 else None
        # Not at the first call, which may be compiled, and which ranks reach far apart.
        first = _first_layers.setdefault((type(self), id(ep_mesh)), self)
        if first is self:
            options = {"heap_bytes": 0, "backend": ep_mesh.device_type, **self._options}
            self.comm = Communicator(ep_mesh.get_group(), **options)
        else:
            self.comm = first.comm

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Each token's weighted sum of its experts' outputs. The ids are global ones."""
        x, ids, weights = hidden_states, top_k_index, top_k_weights.float()
        tokens, max_rows = x.shape[0], self._max_rows(ids)
        if self._tp_group is not None:  # Its ranks hold the same tokens, and each is sent once.
            x, ids, weights = (_scatter(one, self._tp_group) for one in (x, ids, weights))
        got = dispatch(
            self.comm,
            x,
            ids,
            weights,
            num_experts=self._num_experts,
            expert_major=True,
            max_rows=max_rows,
            sms=self._sms,
        )
        rows = self._run_experts(got)
        sums = combine(self.comm, rows, got.handle, factors=got.weights, sms=self._sms).x
        return sums if self._tp_group is None else _gather(sums, self._tp_group, tokens)

    def _max_rows(self, ids: Tensor) -> int | None:
        """A bound that spares the host its wait. Only a shared batch tells a rank of all tokens."""
        if (
            self.shares_batch
            and not torch.is_grad_enabled()
            and ids.shape[0] <= _MAX_TOKENS_WITHOUT_WAIT
            and getattr(self._config, "_experts_implementation", None) in _SKIP_SPARE_ROWS
        ):
            return ids.numel()
        return None

    def _run_experts(self, got: Dispatched) -> Tensor:
        """Each row is a token with one expert and a weight of 1, since combine weighs them."""
        rows, idle = got.x, got.x.shape[0] == 0
        if idle:
            # The experts refuse an empty batch, and FSDP needs their gradients from every rank.
            rows = pad(rows, (0, 0, 0, 1))
            ids = torch.zeros(1, dtype=torch.int64, device=rows.device)
        else:
            places = torch.arange(rows.shape[0], device=rows.device)
            ids = torch.searchsorted(got.handle.counts.cumsum(0), places, right=True)
        output: Tensor = self.experts_forward(rows, ids[:, None], rows.new_ones(rows.shape[0], 1))
        return output[:0] if idle else output


def _slice_rows(tokens: int, group: dist.ProcessGroup) -> int:
    """Of each rank's slice of a batch. The last ranks' are shorter, or empty."""
    return -(-tokens // group.size())


def _take_slice(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    rows = _slice_rows(whole.shape[0], group)
    return whole[group.rank() * rows : (group.rank() + 1) * rows]


def _join_slices(mine: Tensor, group: dist.ProcessGroup, tokens: int) -> Tensor:
    rows = _slice_rows(tokens, group)
    if mine.shape[0] < rows:
        mine = pad(mine, (0, 0, 0, rows - mine.shape[0]))
    whole = mine.new_empty(rows * group.size(), mine.shape[1])
    dist.all_gather_into_tensor(whole, mine.contiguous(), group=group)
    return whole[:tokens]


class _Scatter(torch.autograd.Function):
    """This rank's slice of a tensor that the group's ranks all hold, as they do its gradient."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, ctx.tokens = group, whole.shape[0]
        return _take_slice(whole, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _join_slices(gradient, ctx.group, ctx.tokens), None


class _Gather(torch.autograd.Function):
    """The reverse of `_Scatter`."""

    @staticmethod
    def forward(ctx: Any, mine: Tensor, group: dist.ProcessGroup, tokens: int) -> Tensor:
        ctx.group = group
        return _join_slices(mine, group, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _take_slice(gradient, ctx.group), None, None


_scatter: Callable[..., Tensor] = _Scatter.apply
_gather: Callable[..., Tensor] = _Gather.apply


def register(name: str = "shuttle", *, sms: int | None = None, **options: Any) -> None:
    """Gives `ep_implementation=name` these settings, for the models that are loaded from now on.

    Args:
        name: Importing this module registers "shuttle", which this may replace.
        sms: The most SMs for a dispatch or a combine.
        options: The keywords of `Communicator`. By default it has no heap, and the model's device.
    """
    known = [key for key in inspect.signature(Communicator).parameters if key != "group"]
    for key in options:
        if key not in known:
            problem = f"{key} is no option; pass any of sms, {', '.join(known)}"
            raise Error(f"shuttle: register: {problem}", "invalid_argument")
    implementation = type(ShuttleEP.__name__, (ShuttleEP,), {"_sms": sms, "_options": options})
    EPImplementationInterface.register(name, implementation)


register()
