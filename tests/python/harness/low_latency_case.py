"""Any use of the low-latency calls as plain data, and the check of one against the reference."""

from dataclasses import dataclass

import torch

import shuttle_ep
from tests.python.harness.case import Payload, draw_ids
from tests.python.harness.draw import Draw
from tests.python.harness.formats import GROUP
from tests.python.harness.low_latency_reference import Arrival, LowLatencyRoutes

_SMALL = Payload()


@dataclass(frozen=True)
class LowLatencyCase:
    """A dispatch of real values, and combines by its handle."""

    tokens: tuple
    max_tokens: int = 8
    payload: Payload = _SMALL
    fp8: str | None = None
    topk: int = 2
    experts: int = 8
    id_dtype: torch.dtype = torch.int64
    among: range | None = None  # The experts that get tokens; by default all.
    unused: float = 0.1  # The share of ids that are -1.
    output: Payload = _SMALL  # What the experts give to combine.
    logfmt: bool = False
    # The ids of each combine: "same", "omitted", some "dropped" to -1, or "shuffled" in each token.
    combines: tuple = ("same",)
    seed: int = 0

    @property
    def staging_bytes(self):
        ranks = len(self.tokens)
        return max(
            shuttle_ep.staging_bytes(ranks, self.max_tokens, part.hidden, self.topk, part.dtype)
            for part in (self.payload, self.output)
        )


class Exchange:
    """A case on one rank. Inputs are drawn first and results checked last, so calls never wait."""

    def __init__(self, rank, case):
        self.index, self.case = rank.index, case
        self._draw = Draw(rank.device, case.seed)
        all_ids = draw_ids(self._draw, case)
        self._routes = LowLatencyRoutes(all_ids, case.experts)
        xs = self._reals(case.payload, case.tokens)
        self._x, self._ids = xs[rank.index], all_ids[rank.index]
        self._arrival = Arrival(self._routes, rank.index, case.max_tokens, xs, case.fp8)
        self._combines = [self._draw_combine(kind) for kind in case.combines]
        self._results = []

    @property
    def calls_left(self):
        return 1 + len(self._combines) - len(self._results)

    def call(self, end, **options):
        """Makes the next call, and gives its `receive`."""
        case = self.case
        if not self._results:
            result = end.low_latency_dispatch(
                self._x, self._ids, case.experts, case.max_tokens, fp8=case.fp8, **options
            )
        else:
            turn = len(self._results) - 1
            x, _, ids, weights = self._combines[turn]
            ids = None if case.combines[turn] == "omitted" else ids
            result = end.low_latency_combine(
                x, ids, weights, self._results[0].handle, logfmt=case.logfmt, **options
            )
        self._results.append(result)
        return result.receive

    def run(self, end, **options):
        while self.calls_left:
            self.call(end, **options)()
        end.settle()
        self.check()

    def check(self):
        """Afterwards the same calls can be made again."""
        (got, *sums), self._results = self._results, []
        try:
            self._arrival.check(got)
            for combined, (_, *inputs) in zip(sums, self._combines, strict=True):
                self._routes.check_sum(self.index, combined.x, *inputs, self.case.logfmt)
        except AssertionError as error:
            raise AssertionError(f"seed {self.case.seed}: {self.case}") from error

    def _draw_combine(self, kind):
        """The outputs owe nothing to the dispatch, so that no two mistakes can cancel."""
        case, ids = self.case, self._ids
        rows = [self._routes.rows(peer) for peer in range(len(case.tokens))]
        outputs = self._reals(case.output, rows)
        noise = self._draw.reals(torch.float32, 2, sum(case.tokens), case.topk)
        weights, keys = noise.split(case.tokens, 1)[self.index]
        if kind == "dropped":
            ids = ids.masked_fill(keys > 0.5, -1)
        elif kind == "shuffled":
            ids = ids.gather(1, keys.argsort(1))
        weights = weights.masked_fill(ids < 0, torch.nan)  # Skipping is not multiplying by zero.
        return self._arrival.spread(outputs[self.index]), outputs, ids, weights

    def _reals(self, payload, rows):
        """Groups differ in size, so each has its own scale, and most but not all suit LogFMT."""
        hidden = payload.hidden
        sizes = 1 << self._draw.integers(0, 11, sum(rows), -(-hidden // GROUP))
        values = self._draw.reals(torch.float32, sum(rows), hidden) / 4096
        values *= sizes.repeat_interleave(GROUP, 1)[:, :hidden]
        return values.to(payload.dtype).split(rows)
