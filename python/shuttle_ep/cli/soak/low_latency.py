"""Low-latency rounds. Nothing here waits for the device, and a round adds few kernels."""

import torch
from torch import Tensor

from shuttle_ep import Communicator, Gate, LowLatencyDispatched
from shuttle_ep.cli.common.formats import as_summed, by_row
from shuttle_ep.cli.common.reference import bits
from shuttle_ep.cli.soak.series import Results, Series, Shape
from shuttle_ep.cli.soak.verifier import Verifier

_GATE_BLOCK_ROWS = 4
_GATE_TARGET = 7


class LowLatencySeries(Series):
    """An expert multiplies a row by a factor of its own."""

    weight_steps = 1 << 20

    def __init__(self, comm: Communicator, shape: Shape, tokens: list[list[int]]) -> None:
        super().__init__(comm, shape, tokens)
        self._factors = _factor(self.mine)[:, None, None]
        self._dispatched: list[LowLatencyDispatched] = []
        self._sums = torch.zeros_like(self.x[:, 0], memory_format=torch.contiguous_format)
        self._combines = 0
        self._gate = None if shape.gate is None else self._open_gate()

    def run(self, index: int) -> None:
        comm, shape = self.comm, self.shape
        got = comm.low_latency_dispatch(
            self.own(self.x, index),
            self.own(self.ids, index),
            num_experts=shape.experts,
            max_tokens=shape.max_tokens,
            format=shape.format,
            global_scale=self.global_scale,
            scale_layout=shape.scale_layout,
        )
        self._dispatched.append(got)
        output = self._as_numbers(got.x) * self._factors
        out = self._sums[index, : self.tokens[index]]
        comm.low_latency_combine(
            output,
            got.handle,
            self.own(self.weights, index),
            out=out,
            format=shape.combine_format,
            gate=self._gate,
        )
        self._combines += 1

    def collect(self) -> Results:
        dispatched, combines = self._dispatched, self._combines
        self._dispatched, self._combines = [], 0
        if not dispatched:
            return {}
        results = {
            "x": torch.stack([bits(got.x) for got in dispatched]),
            "counts": torch.stack([got.counts for got in dispatched]),
            "runs": torch.stack([got.runs for got in dispatched]),
            "source_tokens": torch.stack([got.source_tokens for got in dispatched]),
            "combine": self._sums[:combines],
        }
        if self.shape.format is not None:
            scales = [got.scales for got in dispatched if got.scales is not None]
            # Only contiguous tensors are stacked by a single kernel.
            if scales[0].is_contiguous():
                stacked = torch.stack(scales)
            else:
                stacked = torch.stack([one.mT for one in scales]).mT
            stacked = by_row(stacked, self.shape.format, self.shape.scale_layout)
            results["scales"] = stacked[:, :, : results["x"].shape[2]]
        return results

    def compare(self, results: Results, verifier: Verifier) -> None:
        rows, scales = self.payload()
        self._compare_dispatch(results, rows, scales, verifier)
        rounds, rank = len(results["combine"]), self.comm.rank
        rows, ids, weights = (one[:rounds, rank] for one in (rows, self.ids, self.weights))
        outputs = self._as_numbers(rows)[:, :, None].bfloat16() * _factor(ids)[..., None]
        wanted = _weighted_sum(as_summed(outputs, self.shape.combine_format), ids, weights)
        verifier.compare("combine", results["combine"], wanted)

    def _open_gate(self) -> Gate:
        """Its counters are at their target, since the experts end before the combine starts."""
        block_rows = _GATE_BLOCK_ROWS if self.shape.gate == "block" else None
        blocks = -(-self.comm.ranks * self.shape.max_tokens // block_rows) if block_rows else 1
        counters = self.ids.new_full((len(self.mine) * blocks,), _GATE_TARGET, dtype=torch.int32)
        return Gate(counters, _GATE_TARGET, block_rows)

    def _as_numbers(self, rows: Tensor) -> Tensor:
        """What the experts take: quantised rows as integers, one for each channel."""
        if self.shape.format is None:
            return rows
        return bits(rows) if rows.shape[-1] == self.shape.hidden else bits(rows).tile(2)

    def _compare_dispatch(
        self, results: Results, rows: Tensor, scales: Tensor | None, verifier: Verifier
    ) -> None:
        rounds, ranks, max_tokens = len(results["x"]), self.comm.ranks, self.shape.max_tokens
        # [rounds, local experts, ranks, max_tokens]: whether the token chose the expert.
        chosen = (self.ids[:rounds, None] == self.mine[:, None, None, None]).any(4)
        lengths = chosen.sum(3)
        verifier.compare("counts", results["counts"], lengths.sum(2))
        verifier.compare("runs", results["runs"], (lengths.cumsum(2) - lengths) << 32 | lengths)

        # Each token is compared with the row where it belongs, if it chose that row's expert.
        used = chosen.flatten(2)
        starts = self.arange(rounds * len(self.mine)).view(rounds, -1, 1) * (ranks * max_tokens)
        indices = (starts + (used.cumsum(2) - 1).clamp(min=0)).flatten()

        def compare(name: str, got: Tensor, wanted: Tensor) -> None:
            found = got.flatten(0, 2).index_select(0, indices).view(got.shape)
            verifier.compare(name, found, wanted, used)

        compare("x", results["x"], bits(rows)[:rounds, None].flatten(2, 3))
        if scales is not None:
            compare("scales", results["scales"], scales[:rounds, None].flatten(2, 3))
        sources = self.arange(ranks * max_tokens) % max_tokens
        compare("source_tokens", results["source_tokens"][..., None], sources[:, None])


def _factor(experts: Tensor) -> Tensor:
    return (1 + experts / 64).bfloat16()


def _weighted_sum(outputs: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    terms = outputs * (weights * (ids >= 0))[..., None]
    total, *others = terms.unbind(2)
    for term in others:
        total = total + term
    return total.bfloat16()
