"""Reads loads as spreadsheets write them, with either decimal mark and with grouped thousands."""

import itertools
import math
import re
from typing import NamedTuple

from shuttle_ep.cli.common.errors import UsageError, quoted
from shuttle_ep.cli.common.files import UNREADABLE


class Load(NamedTuple):
    line: int
    expert: int
    text: str


def number(cell: str) -> float | None:
    value = _parse(cell, ".")
    return _parse(cell, ",") if value is None else value


def _parse(cell: str, decimal: str) -> float | None:
    """A number with this decimal mark, whose thousands may be grouped; None if it is not one."""
    if cell.isdecimal() and len(cell) < 20:  # A long table has a million of these.
        return float(cell)
    # Excel groups by a no-break space or a curly quote, which is unreadable in a code page.
    group = rf"[\s'\u2019{UNREADABLE}{',' if decimal == '.' else '.'}]"
    # Groups have three digits or, as in India, two before the last.
    whole = rf"[0-9]*|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}}"
    pattern = rf"'?\+?({whole})(?:{re.escape(decimal)}([0-9]*))?([eE][+-]?[0-9]+)?"
    match = re.fullmatch(pattern, cell.strip())
    if match is None or not (match[1] or match[2]):
        return None
    value = float(f"{re.sub('[^0-9]', '', match[1])}.{match[2] or 0}{match[3] or ''}")
    return value if math.isfinite(value) else None


def values(loads: list[Load], usual_decimal: str) -> tuple[float, ...]:
    """A layer is read with one decimal mark. If both fit, loads are counts: 1,234 is 1234.

    That is not assumed where it goes against the file's usual mark and changes the proportions.
    """
    readings = [[_parse(load.text, decimal) for load in loads] for decimal in ".,"]
    complete = [
        tuple(value for value in reading if value is not None)
        for reading in readings
        if None not in reading
    ]
    if not complete:
        bad = loads[min(readings, key=lambda reading: reading.count(None)).index(None)]
        raise UsageError(
            f"line {bad.line} gives expert {bad.expert} the load {quoted(bad.text)};"
            " write a number of 0 or more"
        )
    if len(set(complete)) == 1:
        return complete[0]
    alike = [a == b for a, b in zip(*complete, strict=True)]
    counts = [reading for reading in complete if all(value.is_integer() for value in reading)]
    chosen = max(counts, key=sum, default=())  # Of 1.000 and 1000, the larger is the count.
    if not chosen or (
        chosen != complete[".,".index(usual_decimal)] and any(itertools.compress(chosen, alike))
    ):
        bad = loads[alike.index(False)]
        raise UsageError(
            f"line {bad.line} has {quoted(bad.text)}, which may be a fraction or thousands;"
            " remove the grouping, or add a fourth decimal"
        )
    return chosen
