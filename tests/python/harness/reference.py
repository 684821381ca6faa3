"""Dispatch and combine in one process and plain PyTorch. Nothing here comes from the library."""

import itertools
from typing import NamedTuple

import torch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    return tensor.view(_INTEGERS[tensor.dtype.itemsize])


def assert_same(actual, expected, what):
    """Compares type, shape and every bit."""
    assert actual.dtype == expected.dtype, f"{what}: {actual.dtype}, not {expected.dtype}"
    assert actual.shape == expected.shape, f"{what}: {actual.shape}, not {expected.shape}"
    if torch.equal(bits(actual), bits(expected)):
        return
    wrong = (bits(actual) != bits(expected)).nonzero()
    first = tuple(wrong[0].tolist())
    raise AssertionError(
        f"{what}: {len(wrong)} elements of {list(actual.shape)} differ, from {list(first)} to"
        f" {wrong[-1].tolist()}; the first has bits {bits(actual)[first].item():#x},"
        f" not {bits(expected)[first].item():#x}"
    )


class DeferredChecks:
    """`assert_same` for many rounds. It never makes the host wait, which could hide a race."""

    def __init__(self):
        self._wrong = {}

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is None:
            for what, flags in self._wrong.items():
                turns = torch.stack(flags).nonzero()[:, 0].tolist()
                assert not turns, f"{what}: {len(turns)} of {len(flags)} differ, from {turns[0]}"

    def __call__(self, actual, expected, what):
        if actual.is_cpu or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            assert_same(actual, expected, what)
        else:
            self._wrong.setdefault(what, []).append((bits(actual) != bits(expected)).any())


def local_experts(rank, ranks, experts):
    return [expert for expert in range(experts) if expert * ranks // experts == rank]


def owners(ids, ranks, experts):
    return torch.where(ids >= 0, ids * ranks // experts, -1)


def token_in_rank(ids, ranks, experts):
    return (owners(ids, ranks, experts)[:, :, None] == torch.arange(ranks, device=ids.device)).any(
        1
    )


def tokens_per_node(in_rank, ranks_per_node):
    """None on one node."""
    nodes = in_rank.split(ranks_per_node, 1)
    return None if len(nodes) == 1 else torch.stack([node.any(1).sum() for node in nodes]).int()


def count(ids, experts):
    """How often each id from 0 occurs."""
    ids = ids.flatten().long() + 1
    return ids.new_zeros(experts + 1).scatter_add_(0, ids, torch.ones_like(ids))[1:].int()


class Delivery(NamedTuple):
    """One rank's output. Tokens are numbered through all ranks."""

    tokens: torch.Tensor  # [rows]: each row's token, or -1 for padding.
    slots: torch.Tensor  # [all tokens, topk]: the local expert, or in expert-major order the row.
    counts: torch.Tensor  # [local experts]


class Routes:
    """Where the tokens of all ranks go. An `alignment` asks for expert-major order."""

    def __init__(self, ids, experts, alignment=None, in_rank=None, ranks_per_node=None):
        self.ranks = len(ids)
        self.ranks_per_node = ranks_per_node or self.ranks
        self.experts = experts
        self.alignment = alignment
        self.id_dtype = ids[0].dtype
        self.ids = torch.cat(ids).long()
        self.starts = [0, *itertools.accumulate(len(part) for part in ids)]
        self._owners = owners(self.ids, self.ranks, experts)
        self.in_rank = (
            token_in_rank(self.ids, self.ranks, experts) if in_rank is None else torch.cat(in_rank)
        )
        self._sources = torch.cat([torch.arange(len(part), device=part.device) for part in ids])
        self.deliveries = [self._delivery(rank) for rank in range(self.ranks)]

    def rows(self, rank):
        return len(self.deliveries[rank].tokens)

    def received(self, rank, payloads):
        """The rows of every rank's payload that reach `rank`, with zeros for padding."""
        everything = torch.cat([bits(payload) for payload in payloads])
        return take(everything, self.deliveries[rank].tokens, 0).view(payloads[0].dtype)

    def received_sources(self, rank):
        return take(self._sources, self.deliveries[rank].tokens, -1).int()

    def received_ids(self, rank):
        delivery = self.deliveries[rank]
        return delivery.slots[delivery.tokens].to(self.id_dtype)

    def received_weights(self, rank, weights):
        delivery, weights = self.deliveries[rank], torch.cat(weights)
        if self.alignment is None:
            return torch.where(delivery.slots >= 0, weights, 0)[delivery.tokens]
        total = weights.new_zeros(self.rows(rank) + 1)  # The last one takes the slots of -1.
        for rows, values in zip(delivery.slots.T, weights.T, strict=True):
            total[rows] += values
        return total[:-1]

    def combined(self, rank, outputs, biases=(), factors=None, partial_sums=True):
        """The sum on `rank`, given the rows that every rank's experts put out."""
        mine = slice(self.starts[rank], self.starts[rank + 1])
        dtype = outputs[0].dtype
        if factors is not None:
            outputs = [
                rows.float() * by[:, None] for rows, by in zip(outputs, factors, strict=True)
            ]
        if not partial_sums and self.alignment is not None:
            return rounded_sum([*biases, *self._rows_by_slot(outputs, mine)], dtype)
        parts = [self._part(peer, output, mine) for peer, output in enumerate(outputs)]
        if not partial_sums:
            return rounded_sum([*biases, *parts], dtype)
        parts = [part.to(dtype) for part in parts]
        size = self.ranks_per_node
        if size < self.ranks:
            parts = [
                rounded_sum(parts[first : first + size]) for first in range(0, self.ranks, size)
            ]
        return rounded_sum([*biases, *parts])

    def combined_weights(self, rank, weights, partial_sums=True):
        if self.alignment is None:
            return self.combined(rank, weights, partial_sums=partial_sums)
        mine = slice(self.starts[rank], self.starts[rank + 1])
        pairs = zip(weights, self.deliveries, strict=True)
        return sum(take(values, delivery.slots[mine], 0) for values, delivery in pairs)

    def _rows_by_slot(self, outputs, tokens):
        """For each slot its expert's row, or zeros if a later slot names that expert too."""
        ids = self.ids[tokens]
        repeated = (ids[:, :, None] == ids[:, None, :]).triu(1).any(2)
        slots = [delivery.slots[tokens].masked_fill(repeated, -1) for delivery in self.deliveries]
        return [
            sum(take(output, rows[:, k], 0) for output, rows in zip(outputs, slots, strict=True))
            for k in range(ids.shape[1])
        ]

    def _part(self, peer, output, tokens):
        """What one rank returns for each of `tokens`."""
        if self.alignment is not None:
            return _sum_of_distinct_rows(output, self.deliveries[peer].slots[tokens])
        chosen = self.in_rank[:, peer]
        return take(output, torch.where(chosen, chosen.cumsum(0) - 1, -1)[tokens], 0)

    def _delivery(self, rank):
        held = local_experts(rank, self.ranks, self.experts)
        here = (self._owners == rank) & self.in_rank[:, rank, None]
        local = torch.where(here, self.ids - (held[0] if held else 0), -1)
        if self.alignment is None:
            return Delivery(self.in_rank[:, rank].nonzero()[:, 0], local, count(local, len(held)))

        # One row for each distinct pair of expert and token, in that order.
        stride = max(len(local), 1)
        keys = local * stride + torch.arange(len(local), device=local.device)[:, None]
        pairs, pair_of_slot = keys[here].unique(return_inverse=True)
        counts = count(pairs // stride, len(held))
        gaps = -counts.long() % self.alignment
        rows = torch.arange(len(pairs), device=local.device)
        rows += (gaps.cumsum(0) - gaps)[pairs // stride]
        tokens = local.new_full((len(pairs) + int(gaps.sum()),), -1)
        tokens[rows] = pairs % stride
        slots = torch.full_like(local, -1)
        slots[here] = rows[pair_of_slot]
        return Delivery(tokens, slots, counts)


def take(values, index, filler):
    """`values[index]`, with `filler` where the index is -1."""
    if len(values) == 0:
        return values.new_full((*index.shape, *values.shape[1:]), filler)
    absent = (index < 0).view(*index.shape, *[1] * (values.dim() - 1))
    return values[index].masked_fill_(absent, filler)


def _sum_of_distinct_rows(output, slots):
    repeated = (slots[:, :, None] == slots[:, None, :]).tril(-1).any(2)
    return rounded_sum([take(output, rows, 0) for rows in slots.masked_fill(repeated, -1).T])


def rounded_sum(parts, dtype=None):
    """From zero, in FP32 and in order."""
    total = torch.zeros_like(parts[0], dtype=torch.float32)
    for part in parts:
        total += part
    return total.to(dtype or parts[0].dtype)
