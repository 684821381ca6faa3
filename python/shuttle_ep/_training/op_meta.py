"""A call's options as numbers, since an operator takes only those and tensors."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from shuttle_ep._formats import E4M3_FORMATS
from shuttle_ep._native import Launch
from shuttle_ep._results import Routes

Overflow = Literal["error", "drop"]

NONE = -1  # For a number that was not given.
FORMAT_CHOICES: tuple[str | None, ...] = (None, *E4M3_FORMATS)
OVERFLOW_CHOICES: tuple[Overflow, ...] = get_args(Overflow)


class OpMeta(NamedTuple):
    communicator: int
    ranks: int  # With the next, it keeps a compiler's cache from mixing up handles' sizes.
    ranks_per_node: int
    tokens: int
    experts: int
    local_experts: int
    topk: int
    alignment: int  # 0 stands for rank-major order.
    max_rows: int
    sms: int
    backward: int  # Whether autograd is recording the forward call.
    partial_sums: int = 1
    wait: int = 1
    format: int = 0  # An index into FORMAT_CHOICES.
    column_major_scales: int = 0
    overflow: int = 0  # An index into OVERFLOW_CHOICES.

    def launch(self) -> Launch:
        return Launch(wait=bool(self.wait), sms=None if self.sms == NONE else self.sms)

    def routes(self, tensors: Sequence[Tensor]) -> Routes:
        memory, targets, sources = tensors
        token_rows = targets if self.alignment else None
        shape = (self.tokens, len(sources), self.experts, self.topk, self.alignment)
        return Routes(memory, *shape, token_rows, self.max_rows != NONE, max(self.alignment - 1, 0))

    def for_gradients(self) -> "OpMeta":
        """Autograd uses a gradient at once, and in the type of its tensor."""
        return self._replace(wait=1, format=0, column_major_scales=0)
