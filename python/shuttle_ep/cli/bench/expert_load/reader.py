"""Reads one layer's expert loads from a table.

A wide table has a column `expert_N` for each expert, and a row for each layer. A long one has a
line `layer_id,expert_id,count` for each pair that occurred.
"""

import functools
import math
import re

from shuttle_ep import _native
from shuttle_ep.cli.bench.expert_load.numbers import Load, number, values
from shuttle_ep.cli.bench.expert_load.table import (
    COUNT,
    EXPERT,
    LAYER,
    Row,
    column,
    columns_named,
    numbered_experts,
    read_table,
)
from shuttle_ep.cli.common.errors import UsageError, quoted
from shuttle_ep.cli.common.files import UNREADABLE
from shuttle_ep.cli.common.workload import ExpertLoad

_TOTAL = re.compile(r"(.*[ _]|sub)?totals?|sum|all|mean|average", re.IGNORECASE)
_NOT_LABELS = re.compile(f"{_TOTAL.pattern}|notes?|comments?", re.IGNORECASE)


def read_expert_load(path: str, layer: str | None, experts: int | None = None) -> ExpertLoad:
    """`experts` adds those that a long table does not show, since no token chose them."""
    try:
        header, rows, notes, decimal = read_table(path)
        if numbered_experts(header.cells):
            label, found = _wide(header, rows, notes, layer)
            loads = [0.0] * len(found)
        else:
            label, found, shown = _long(header, rows, layer)
            loads = [0.0] * max(shown, experts or 0)
        for load, value in zip(found, values(found, decimal), strict=True):
            loads[load.expert] += value
        if not 0 < sum(loads) < math.inf:
            raise UsageError(
                f"the loads from line {found[0].line} add up to {sum(loads)}; use another layer"
            )
        return ExpertLoad(path, label, tuple(loads))
    except UsageError as error:
        raise UsageError(f"{path!r}: {error}") from None


def _wide(
    header: Row, rows: list[Row], notes: list[int], layer: str | None
) -> tuple[str, list[Load]]:
    """The layer's label and loads."""
    columns = numbered_experts(header.cells)
    # Experts may count from 1, but a misspelt expert 0 must not pass for a column of labels.
    has_zero = columns_named(header.cells, (r"expert[0o](?![a-z0-9]).*",))
    for wanted, (expert, _) in enumerate(columns, start=0 if has_zero else min(columns[0][0], 1)):
        if expert != wanted:
            fault = f"has expert {expert} twice" if expert < wanted else f"lacks expert {wanted}"
            raise UsageError(f"line {header.line} {fault}; give each expert one column")

    filled = {at for row in rows for at, cell in enumerate(row.cells) if cell}
    others = sorted(filled - {at for _, at in columns})
    others = [at for at in others if not _NOT_LABELS.fullmatch(header.cells[at])]
    label_at = column(header, LAYER)
    if label_at is not None or others == [0]:
        labels = [row.cell(label_at or 0) for row in rows]
    elif not others:
        # A line without numbers may be units or a layer whose loads are missing.
        if notes and notes[0] < rows[-1].line:
            raise UsageError(f"line {notes[0]} has no numbers; remove it or add a layer column")
        labels = [str(index) for index in range(len(rows))]
    elif layer is None:  # The first row is certain, even if its label is not.
        labels = [f"line {row.line}" for row in rows]
    else:
        raise _unlabelled(header, others)

    chosen = [0] if layer is None else _labelled(labels, layer)
    first, *repeats = (rows[index] for index in chosen)
    for other in repeats:
        if any(other.cell(at) != first.cell(at) for _, at in columns):
            label = quoted(labels[chosen[0]])
            raise UsageError(f"lines {first.line} and {other.line} are layer {label}; keep one")
    loads = [Load(first.line, expert, first.cell(at)) for expert, (_, at) in enumerate(columns)]
    return labels[chosen[0]], loads


def _long(header: Row, rows: list[Row], layer: str | None) -> tuple[str, list[Load], int]:
    """The layer's label and loads, and the number of experts that any layer shows."""
    label_at, expert_at, count_at = (column(header, one) for one in (LAYER, EXPERT, COUNT))
    assert expert_at is not None and count_at is not None
    others = [at for at in range(len(header.cells)) if at not in (expert_at, count_at)]
    if label_at is None and others:
        raise _unlabelled(header, others)

    # A line of totals would count tokens twice, and may hold the sum of the experts' numbers.
    label_columns = {0, expert_at, label_at or 0}
    rows = [
        row for row in rows if not any(_TOTAL.fullmatch(row.cell(at)) for at in label_columns)
    ] or rows
    labels, loads = [], []
    for row in rows:
        label, expert = "0" if label_at is None else row.cell(label_at), _key(row.cell(expert_at))
        if not label:
            raise UsageError(f"line {row.line} has no layer; write the layer on every line")
        if UNREADABLE in label:  # Different labels may have become the same.
            raise UsageError(f"the layer on line {row.line} is not Unicode; save the file as UTF-8")
        if isinstance(expert, str) or expert >= _native.MAX_EXPERTS:
            raise UsageError(
                f"line {row.line} has the expert {quoted(row.cell(expert_at))};"
                f" write a whole number from 0 to {_native.MAX_EXPERTS - 1}"
            )
        labels.append(label)
        loads.append(Load(row.line, expert, row.cell(count_at)))
    if layer is None:  # The lowest, so that the order of the lines does not matter.
        layer = min(set(labels), key=lambda label: (isinstance(_key(label), str), _key(label)))
    chosen = _labelled(labels, layer)
    experts = max(load.expert for load in loads) + 1
    return labels[chosen[0]], [loads[index] for index in chosen], experts


def _unlabelled(header: Row, others: list[int]) -> UsageError:
    names = ", ".join(quoted(header.cells[at]) for at in others[:5])
    return UsageError(
        f"line {header.line} does not say which column holds the layers; add one named layer,"
        f" or give that name to one of {names}"
    )


def _labelled(labels: list[str], layer: str) -> list[int]:
    """Where this layer is among the labels."""
    found = [index for index, label in enumerate(labels) if _key(label) == _key(layer)]
    if found:
        return found
    known = list(dict.fromkeys(labels))
    if any(UNREADABLE in label for label in known):
        remedy = "its labels are not Unicode, so save it as UTF-8"
    else:
        remedy = f"pass --layer as one of {', '.join(map(quoted, known[:20]))}"
        remedy += f" and {len(known) - 20} more" if len(known) > 20 else ""
    raise UsageError(f"it has no layer {quoted(layer)}; {remedy}")


@functools.lru_cache(2 * _native.MAX_EXPERTS)
def _key(label: str) -> int | str:
    """7, 07 and 7.0 are the same label, and so are MTP and mtp. 1.1 and 1.10 are not."""
    value = number(label)
    return int(value) if value is not None and value.is_integer() else label.strip().lower()
