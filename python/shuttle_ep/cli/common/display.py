"""Tables and progress bars. All text is shown as it is, never read as markup."""

import contextlib
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from shuttle_ep.cli.common.ranks import LocalRanks


def describe_hardware(local_ranks: LocalRanks, ranks: int) -> str:
    """Collective."""
    if local_ranks.device.type == "cpu":
        return f"CPU ({platform.machine()}, {len(os.sched_getaffinity(0))} cores)"
    cards = len(set(local_ranks.cards()))
    shared = f", shared by {ranks} ranks" if cards < ranks else ""
    return f"{cards} x {torch.cuda.get_device_name(local_ranks.device)}{shared}"


def print_table(
    above: Sequence[str], columns: Sequence[str], rows: Iterable[Sequence[str]], below: str
) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # A file has no width to fit.
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    for line in above:
        console.print(line, soft_wrap=True)
    console.print(table)
    console.print(below, soft_wrap=True)


@contextlib.contextmanager
def progress(steps: int, shown: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function to call after each step. It draws only then, never during a timing."""
    console = Console(stderr=True)
    hidden = not (shown and console.is_terminal)
    with Progress(console=console, transient=True, auto_refresh=False, disable=hidden) as bar:
        task = bar.add_task("preparing", total=steps)
        yield lambda label: bar.update(task, description=label, advance=1, refresh=True)
