"""A tensor that leads with experts, as the matrix in which it travels: a row for each expert."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from shuttle_ep._numbers import round_up

_ROW_ALIGNMENT = 16


class ExpertMatrix(NamedTuple):
    order: tuple[int, ...]  # The tensor's dimensions, as a row holds them.
    shape: tuple[int, ...]  # Of one expert, in that order.
    padding: int  # The zeros at the end of a row.

    @staticmethod
    def contiguous(tensor: Tensor) -> "ExpertMatrix":
        return _in_order(tensor, list(range(1, tensor.dim())))

    @staticmethod
    def as_stored(tensor: Tensor) -> "ExpertMatrix":
        """A GEMM may need a transposed weight to stay so, and it then travels without a copy."""
        strides = tensor.stride()
        return _in_order(tensor, sorted(range(1, tensor.dim()), key=lambda dim: -strides[dim]))

    def is_view_of(self, tensor: Tensor) -> bool:
        """Whether `flatten` gives its own memory, and aligned."""
        dense = tensor.permute(self.order).is_contiguous()
        return dense and not self.padding and tensor.data_ptr() % _ROW_ALIGNMENT == 0

    def flatten(self, tensor: Tensor) -> Tensor:
        matrix = tensor.permute(self.order).reshape(tensor.shape[0], math.prod(self.shape))
        if not self.padding:
            return matrix
        if matrix.element_size() == 1:  # Some such types have no kernel for it.
            return pad(matrix.view(torch.uint8), (0, self.padding)).view(matrix.dtype)
        return pad(matrix, (0, self.padding))

    def restore(self, matrix: Tensor) -> Tensor:
        """The matrix may have any number of experts."""
        if self.padding:
            matrix = matrix[:, : math.prod(self.shape)].contiguous()
        places = [self.order.index(dim) for dim in range(len(self.order))]
        return matrix.view(matrix.shape[0], *self.shape).permute(places)


def with_experts(matrix: Tensor, experts: int) -> Tensor:
    """Adds experts of zeros, for a rank that has fewer than others."""
    missing = experts - matrix.shape[0]
    return torch.cat([matrix, matrix.new_zeros(missing, matrix.shape[1])]) if missing else matrix


def _in_order(tensor: Tensor, dims: list[int]) -> ExpertMatrix:
    shape = tuple(tensor.shape[dim] for dim in dims)
    elements = math.prod(shape)
    padded = round_up(max(elements, 1), _ROW_ALIGNMENT // tensor.element_size())
    return ExpertMatrix((0, *dims), shape, padded - elements)
