"""A call's options as numbers, since an operator takes only those and tensors."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from shuttle_ep._native import Launch
from shuttle_ep._results import Routes

Fp8 = Literal["plain", "power_of_two", "ue8m0"]
Overflow = Literal["error", "drop"]

NONE = -1  # For a number that was not given.
FP8_CHOICES: tuple[Fp8 | None, ...] = (None, *get_args(Fp8))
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
    fp8: int = 0  # An index into FP8_CHOICES.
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
        return self._replace(wait=1, fp8=0, column_major_scales=0)
