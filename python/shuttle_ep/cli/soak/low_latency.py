"""Low-latency rounds. Nothing here waits for the device, and a round adds only one kernel."""

import torch
from torch import Tensor

from shuttle_ep import Communicator, LowLatencyDispatched
from shuttle_ep.cli.common.reference import bits
from shuttle_ep.cli.soak.series import Results, Series, Shape
from shuttle_ep.cli.soak.verifier import Verifier


class LowLatencySeries(Series):
    """An expert multiplies a row by a factor of its own."""

    weight_steps = 1 << 20

    def __init__(self, comm: Communicator, shape: Shape, tokens: list[list[int]]) -> None:
        super().__init__(comm, shape, tokens)
        self._factors = _factor(self.mine)[:, None, None]
        self._dispatched: list[LowLatencyDispatched] = []
        self._sums = torch.zeros_like(self.x[:, 0], memory_format=torch.contiguous_format)
        self._combines = 0

    def run(self, index: int) -> None:
        comm, shape = self.comm, self.shape
        got = comm.low_latency_dispatch(
            self.own(self.x, index),
            self.own(self.ids, index),
            num_experts=shape.experts,
            max_tokens=shape.max_tokens,
            fp8=shape.fp8,
        )
        self._dispatched.append(got)
        output = (bits(got.x) if shape.fp8 else got.x) * self._factors
        out = self._sums[index, : self.tokens[index]]
        comm.low_latency_combine(output, got.handle, self.own(self.weights, index), out=out)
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
        # They are column-major, and only contiguous tensors are stacked by a single kernel.
        if scales := [got.scales.mT for got in dispatched if got.scales is not None]:
            results["scales"] = torch.stack(scales).mT
        return results

    def compare(self, results: Results, verifier: Verifier) -> None:
        rows, scales = self.payload()
        self._compare_dispatch(results, rows, scales, verifier)
        rounds, rank = len(results["combine"]), self.comm.rank
        wanted = _weighted_sum(*(one[:rounds, rank] for one in (rows, self.ids, self.weights)))
        verifier.compare("combine", results["combine"], wanted)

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


def _weighted_sum(rows: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    outputs = rows[:, :, None].bfloat16() * _factor(ids)[..., None]
    terms = outputs.float() * (weights * (ids >= 0))[..., None]
    total, *others = terms.unbind(2)
    for term in others:
        total = total + term
    return total.bfloat16()
