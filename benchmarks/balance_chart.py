"""Draws each rank's rows before and after balancing, for `balance_plan.py --plot`."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from shuttle_ep.cli.bench.layer.balancing import Balancing, over_mean

BAR_WIDTH = 0.4


def draw(balancing: Balancing, replicas: int, caption: str) -> Figure:
    figure = Figure(figsize=(7.2, 3.6), layout="constrained")
    axes = figure.add_subplot()
    before, after = balancing.rows_before, balancing.rows_after
    sides = (("no replicas", before, "0.72", -1), (f"replicas={replicas}", after, "C0", 1))
    handles = [
        axes.bar(
            [rank + side * BAR_WIDTH / 2 for rank in range(len(rows))],
            rows,
            BAR_WIDTH,
            color=colour,
            label=f"{name}: up to {over_mean(rows):.2f} x mean",
        )
        for name, rows, colour, side in sides
    ]
    mean = sum(before) / len(before)
    line = axes.axhline(mean, color="black", linestyle="--", linewidth=1, label="mean")
    axes.set(xlabel="Rank", ylabel="Rows", xlim=(-0.6, len(before) - 0.4))
    axes.set_title(f"Each rank's rows before and after balancing\n{caption}", size="medium")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=16, integer=True, steps=(1, 2, 4, 8, 10)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_axisbelow(True)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(handles=[*handles, line], loc="outside lower center", ncols=3, frameon=False)
    return figure
