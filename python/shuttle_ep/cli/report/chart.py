"""The page's charts, as SVG. The page's style gives them their colours."""

import math
from collections.abc import Iterator

from shuttle_ep.cli.report.document import FULL
from shuttle_ep.cli.report.links import Json
from shuttle_ep.cli.report.markup import Markup, tag
from shuttle_ep.cli.report.summary import counted, figure, workers

_WIDTH = 880
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 640, 28, 270
_BARS_LEFT, _BARS_RIGHT, _BAR_PITCH = 200, 780, 28
# So that lines differ without their colours too. Each starts at the point that it marks.
_MARKERS = (
    "m-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "m-4-4h8v8h-8z",
    "m0-6l5.5 6l-5.5 6l-5.5-6z",
    "m0-5.5l5.5 10h-11z",
)


def rates(link: Json) -> Markup:
    """GB/s against SMs, below the copy rate."""
    operations, unit = link["operations"], workers(link["bench"])
    copy = link["copy"]["gb_per_second"] if link["copy"] else 0
    ticks = _ticks(max(copy, *(one["best"]["gb_per_second"] for one in operations)))
    counts = [point["sms"] for point in operations[0]["points"]]

    def x_of(count: int) -> float:
        span = math.log(counts[-1] / counts[0])
        part = math.log(count / counts[0]) / span if span else 0.5
        return _LEFT + 24 + part * (_RIGHT - _LEFT - 48)

    def y_of(rate: float) -> float:
        return _BOTTOM - rate / ticks[-1] * (_BOTTOM - _TOP)

    def level(kind: str, rate: float) -> Markup:
        return tag(f"line.{kind}", x1=_LEFT, x2=_RIGHT, y1=y_of(rate), y2=y_of(rate))

    parts = [_text("GB/s", _LEFT - 8, _TOP - 14, "end")]
    parts.append(_text(f"{unit} per rank", (_LEFT + _RIGHT) / 2, _BOTTOM + 42, "middle"))
    parts += [_text(str(count), x_of(count), _BOTTOM + 20, "middle") for count in counts]
    for tick in ticks:
        parts += [level("grid", tick), _text(f"{tick:,.6g}", _LEFT - 8, y_of(tick) + 4, "end")]
    legend = []
    if copy:
        whose = "memory's copy rate" if link["kind"] == "memory" else "copy rate"
        legend.append(("copy", f"{whose}, {figure(copy)}"))
        parts.append(level("copy", copy))
    if copy and not link["no_link"]:
        legend.append(("full", f"{FULL:.0%} of it: the link is filled"))
        parts.append(level("full", FULL * copy))
    for index, operation in enumerate(operations):
        places = [(x_of(one["sms"]), y_of(one["gb_per_second"])) for one in operation["points"]]
        line = tag("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in places))
        markers = (
            _marker(index, *place, f"{counted(one['sms'], unit)}: {one['gb_per_second']} GB/s")
            for place, one in zip(places, operation["points"], strict=True)
        )
        parts.append(tag(f"g.series{index}", line, *markers))
    parts += _legend(legend, [one["operation"] for one in operations])
    return _svg(f"GB/s against {unit} per rank", _BOTTOM + 52, parts)


def _legend(levels: list[tuple[str, str]], series: list[str]) -> Iterator[Markup]:
    left = _RIGHT + 20
    for row, label in enumerate([*(label for _, label in levels), *series]):
        y, index = _TOP + 8 + 24 * row, row - len(levels)
        if index < 0:
            yield tag(f"line.{levels[row][0]}", x1=left, x2=left + 22, y1=y, y2=y)
        else:
            yield tag(f"g.series{index}", _marker(index, left + 11, y, label))
        yield _text(label, left + 30, y + 4)


def times(rounds: list[Json]) -> Markup:
    """A bar for each low-latency call, with a mark at the time that copying its rows takes."""
    calls = [(one["tokens"], *call) for one in rounds for call in enumerate(one["operations"])]
    most = max(max(call["microseconds"], call["copy_microseconds"] or 0) for *_, call in calls)
    scale = (_BARS_RIGHT - _BARS_LEFT) / most
    parts = []
    for row, (tokens, index, call) in enumerate(calls):
        y, width = 4 + row * _BAR_PITCH, call["microseconds"] * scale
        label = f"{call['operation']}, {counted(tokens, 'tokens')}"
        parts.append(_text(label, _BARS_LEFT - 10, y + 14, "end"))
        bar = tag("rect", x=_BARS_LEFT, y=y, width=max(width, 1), height=18, rx=2)
        parts.append(tag(f"g.series{index}", bar))
        if call["copy_microseconds"] is not None:
            mark = call["copy_microseconds"] * scale
            x, width = _BARS_LEFT + mark, max(width, mark)
            parts.append(tag("line.mark", x1=x, x2=x, y1=y - 3, y2=y + 21))
        parts.append(_text(f"{figure(call['microseconds'])} µs", _BARS_LEFT + width + 8, y + 14))
    return _svg("The time of each low-latency call", len(calls) * _BAR_PITCH + 4, parts)


def _ticks(most: float) -> list[float]:
    """Round numbers, from 0 to above `most`."""
    most = most or 1
    power = 10.0 ** math.floor(math.log10(most / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 > most)
    return [step * index for index in range(int(most / step) + 2)]


def _marker(index: int, x: float, y: float, hint: str) -> Markup:
    return tag("path", tag("title", hint), d=f"M{x:.1f} {y:.1f}{_MARKERS[index]}")


def _text(text: str, x: float, y: float, anchor: str = "start") -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor)


def _svg(label: str, height: int, parts: list[Markup]) -> Markup:
    picture = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=label)
    return tag("figure", picture)
