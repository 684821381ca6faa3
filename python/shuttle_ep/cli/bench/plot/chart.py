"""Draws `bench --json` reports, whether just made or saved long ago."""

import io
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator

import shuttle_ep
from shuttle_ep.cli.bench.plot.runs import Json, Point, Runs

_CHART_VERSION = 1
# Names from the system are text, never formulas. An SVG keeps them searchable.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 10}
_MARKERS = "osD^vP"  # So that lines differ without their colours too.
_DASH = 3
_LEGEND_COLUMNS = 5
_CAPTION_LETTERS = 140
_MAX_NUMBERED_RANKS = 8


def save(reports: Sequence[Json], path: str) -> None:
    save_figure(lambda: draw(reports), path)


def save_figure(make: Callable[[], Figure], path: str) -> None:
    """Makes the figure in the charts' style. The format is that of the suffix."""
    creator = f"shuttle-ep {shuttle_ep.__version__}, chart version {_CHART_VERSION}"
    picture = io.BytesIO()  # A failure while drawing must not spoil an earlier file.
    with matplotlib.style.context(["default", _STYLE]):
        kind = Path(path).suffix[1:].lower()
        make().savefig(picture, format=kind, dpi=120, metadata={"Creator": creator})
    Path(path).write_bytes(picture.getvalue())


def draw(reports: Sequence[Json]) -> Figure:
    runs = Runs(reports)
    figure = Figure(figsize=(14, 5.6), layout="constrained")
    # matplotlib's own wrapping would read the text as a formula, whatever the style says.
    figure.suptitle(f"{runs.title()}\n{textwrap.fill(runs.caption(), _CAPTION_LETTERS)}")
    left, middle, right = (figure.add_subplot(1, 3, index) for index in (1, 2, 3))
    workers = "Threads" if runs.on_cpu else "SMs"

    points = runs.by_tokens()
    _draw_times(left, runs, points, lambda point: point.tokens)
    left.set_title(f"Time against tokens\n{workers} per rank: {points[0].sms or 'default'}")
    left.set_xlabel("Tokens per rank")

    points = runs.by_sms()
    _draw_times(middle, runs, points, lambda point: point.sms)
    against = "threads" if runs.on_cpu else "SMs"
    middle.set_title(f"Time against {against}\nTokens per rank: {points[0].tokens:,}")
    middle.set_xlabel(f"{workers} per rank, at most")  # Ranks on one GPU get only their share.

    _draw_traffic(figure, right, runs.largest)
    floor = Line2D([], [], color="grey", linestyle="--", label="floor: the time to copy its bytes")
    lines = [*left.get_legend_handles_labels()[0], floor]
    columns = len(lines) if len(lines) <= _LEGEND_COLUMNS else -(-len(lines) // 2)
    figure.legend(handles=lines, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _draw_times(
    axes: Axes, runs: Runs, points: list[Point], value_of: Callable[[Point], int | None]
) -> None:
    values = {value_of(point) for point in points}
    positions = {value: value or 2 * max(filter(None, values), default=1) for value in values}
    least, most = min(positions.values()), max(positions.values())
    for index, operation in enumerate(runs.operations):
        own = sorted(
            (positions[value_of(one)], one) for one in points if one.operation == operation
        )
        xs, colour = [float(position) for position, _ in own], f"C{index}"
        times = [point.microseconds for _, point in own]
        axes.plot(xs, times, color=colour, marker=_MARKERS[index % len(_MARKERS)], label=operation)
        floors = [point.floor_microseconds for _, point in own]
        if len(own) == 1:  # A line needs two ends.
            xs, floors = [xs[0] / 1.2, xs[0] * 1.2], floors * 2
        # Operations can have the same floor, so each has its dashes in the gaps of the others'.
        axes.plot(xs, floors, color=colour, linestyle=(_DASH * index, (_DASH, 2 * _DASH)))

    axes.set(xscale="log", yscale="log", xlim=(least / 1.3, most * 1.3), ylabel="Microseconds")
    labels = ["default" if value is None else f"{value:,}" for value in positions]
    axes.set_xticks(list(positions.values()), labels)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def _draw_traffic(figure: Figure, axes: Axes, report: Json) -> None:
    routed = report.get("routed_tokens")
    if routed is None:
        axes.set_title("No traffic map\nThe report does not hold its routing")
        axes.set_axis_off()
        return
    ranks, most = len(routed), max(map(max, routed))
    image = axes.imshow(routed, cmap="Blues", vmin=0, vmax=max(most, 1))
    label = f"Tokens with an expert there, of {report['tokens']:,}"
    figure.colorbar(image, ax=axes, label=label, ticks=MaxNLocator(integer=True), shrink=0.85)
    axes.set_title("Traffic from rank to rank\nDerived from the routing, not counted")
    axes.set(xlabel="To rank", ylabel="From rank")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=(1, 2, 4, 8, 10)))
    size = report["ranks_per_node"]
    for first in range(size, ranks, size) if size > 1 else ():
        for line in (axes.axhline, axes.axvline):
            line(first - 0.5, color="black", linewidth=min(1, 8 / report["nodes"]))
    for source, row in enumerate(routed if ranks <= _MAX_NUMBERED_RANKS else ()):
        for target, tokens in enumerate(row):
            colour = "white" if tokens > 0.6 * most else "black"
            axes.text(target, source, str(tokens), ha="center", va="center", color=colour, size=8)
