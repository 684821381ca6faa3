"""Rounds of several shapes in a random order. Ranks with the same seed make the same sequence."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

import torch

import shuttle_ep
from shuttle_ep import Communicator
from shuttle_ep.cli.common.formats import FORMATS, ScaleLayout, fits
from shuttle_ep.cli.soak.low_latency import LowLatencySeries
from shuttle_ep.cli.soak.series import Results, Series, Shape
from shuttle_ep.cli.soak.throughput import ThroughputSeries
from shuttle_ep.cli.soak.verifier import Verifier

# A sequence has a shape from each of these ranges of hidden sizes.
_HIDDEN = ((8, 120), (128, 128), (128, 256), (256, 512), (512, 2048), (2048, 7168))
_MAX_TOPK = 8
_MAX_LOCAL_EXPERTS = 4
_LOW_LATENCY_TOKENS = 16
_THROUGHPUT_TOKENS = {"cpu": 64, "cuda": 1024}
# A shape with more elements per rank than this gets fewer rounds, in proportion.
_LOW_LATENCY_ELEMENTS = 2048
_THROUGHPUT_ELEMENTS = {"cpu": 4096, "cuda": 1 << 16}


def staging_bytes(ranks: int, ranks_per_node: int | None) -> int:
    shape = (ranks, _LOW_LATENCY_TOKENS, _HIDDEN[-1][1], _MAX_TOPK)
    return shuttle_ep.staging_bytes(*shape, ranks_per_node=ranks_per_node)


def draw_shapes(random: Random, comm: Communicator, low_latency: bool) -> list[Shape]:
    token_limit = _LOW_LATENCY_TOKENS if low_latency else _THROUGHPUT_TOKENS[comm.device.type]

    def draw(min_hidden: int, max_hidden: int) -> Shape:
        formats = [name for name in FORMATS if FORMATS[name].hidden_multiple <= max_hidden]
        format = random.choice(formats) if random.random() < 0.5 else None
        multiple = FORMATS[format].hidden_multiple if format else 8
        shape = Shape(
            low_latency,
            max_tokens=4 * round((token_limit / 4) ** random.random()),
            hidden=multiple * random.randint(-(-min_hidden // multiple), max_hidden // multiple),
            experts=random.randint(comm.ranks, _MAX_LOCAL_EXPERTS * comm.ranks),
            topk=random.randint(1, _MAX_TOPK),
            format=format,
        )
        if low_latency:
            return _with_low_latency_options(random, shape)
        return _with_throughput_options(random, shape, comm.ranks)

    return [draw(*hidden) for hidden in _HIDDEN]


def _with_low_latency_options(random: Random, shape: Shape) -> Shape:
    layouts: list[ScaleLayout] = ["column_major", "row_major"]
    if shape.format and FORMATS[shape.format].scale_bytes == 1:
        layouts.append("tiled")
    return replace(
        shape,
        scale_layout=random.choice(layouts) if shape.format else None,
        combine_format="fp8" if fits("fp8", shape.hidden) and random.random() < 0.5 else None,
        gate=random.choice((None, None, "expert", "block")),
    )


def _with_throughput_options(random: Random, shape: Shape, ranks: int) -> Shape:
    return replace(
        shape,
        alignment=random.choice((1, 4, 16)) if random.random() < 0.5 else None,
        factors=random.random() < 0.5,
        partial_sums=random.random() < 2 / 3,
        quantizes=shape.format is not None and random.random() < 2 / 3,
        column_major_scales=shape.format is not None and random.random() < 0.5,
        max_rows=random.randint(1, ranks * shape.max_tokens) if random.random() < 0.25 else None,
    )


class RoundSequence:
    def __init__(
        self, random: Random, comms: Sequence[Communicator], shapes: list[Shape], rounds: int
    ) -> None:
        """The shapes take the communicators in turn."""
        device, ranks = comms[0].device, comms[0].ranks
        self._random = torch.Generator(device).manual_seed(random.getrandbits(63))
        order = random.choices(shapes, [_share(shape, device) for shape in shapes], k=rounds)
        self._series: list[Series] = []
        steps: dict[int, tuple[Series, int]] = {}
        for shape in dict.fromkeys(order):
            positions = [position for position, other in enumerate(order) if other == shape]
            tokens = [[_tokens(random, shape) for _ in range(ranks)] for _ in positions]
            kind = LowLatencySeries if shape.low_latency else ThroughputSeries
            series = kind(comms[len(self._series) % len(comms)], shape, tokens)
            self._series.append(series)
            steps |= {position: (series, index) for index, position in enumerate(positions)}
        self._steps = [steps[position] for position in range(rounds)]

    def draw(self) -> None:
        for series in self._series:
            series.draw(self._random)

    def run(self) -> list[Results]:
        """Can be captured, if all shapes are low-latency ones."""
        for series, index in self._steps:
            series.run(index)
        return self.collect()

    def collect(self) -> list[Results]:
        """After a `run` that raised, it gives what the calls before had returned."""
        return [series.collect() for series in self._series]

    def compare(self, results: list[Results], verifier: Verifier, subject: str) -> None:
        for series, found in zip(self._series, results, strict=True):
            if found:
                verifier.subject = f"rank {series.comm.rank}: {subject} ({series.shape.describe()})"
                series.compare(found, verifier)


def _share(shape: Shape, device: torch.device) -> float:
    usual = _LOW_LATENCY_ELEMENTS if shape.low_latency else _THROUGHPUT_ELEMENTS[device.type]
    return min(1, usual / (shape.max_tokens * shape.hidden))


def _tokens(random: Random, shape: Shape) -> int:
    """None and the most are each drawn at least once in ten times."""
    return min(max(round(random.uniform(-0.125, 1.125) * shape.max_tokens), 0), shape.max_tokens)
