"""Reads a table of expert loads: a column `expert_N` for each expert, and a row for each layer."""

import codecs
import csv
import io
import math
import re
from dataclasses import dataclass

from shuttle_ep import _native
from shuttle_ep.cli.errors import UsageError
from shuttle_ep.cli.files import read_at_most

_MOST_BYTES = 16 << 20
_EXPERT_COLUMN = re.compile(r"expert[\s_.-]*([0-9]{1,9})", re.IGNORECASE)
_LAYER_COLUMN = re.compile(r"layer[\s_.-]*(id|idx|index|no\.?|num|number|#)?", re.IGNORECASE)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x00\x1a"))


@dataclass(frozen=True)
class ExpertLoad:
    path: str
    layer: str
    loads: tuple[float, ...]


@dataclass(frozen=True)
class _Row:
    line: int
    layer: str
    cells: list[str]  # By expert.
    decimal: str  # The mark that is usual with the file's delimiter.


def read_expert_load(path: str, layer: str | None) -> ExpertLoad:
    """The row whose `layer` column is `layer`, or the first. Without one, rows count from 0."""
    try:
        rows = _rows(_text(path))
        row = _choose(rows, layer)
        return ExpertLoad(path, row.layer, _numbers(row))
    except UsageError as error:
        raise UsageError(f"{path!r}: {error}") from None


def _text(path: str) -> str:
    data = read_at_most(path, _MOST_BYTES, "a CSV file", "; keep only the rows to use")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UsageError("it is a workbook or an archive; save the table as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").translate(_INVISIBLE)
    try:
        return data.decode().translate(_INVISIBLE)
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace").translate(_INVISIBLE)


def _rows(text: str) -> list[_Row]:
    """The rows under the first line that names experts, by the delimiter that finds the most."""
    best: tuple[list[tuple[int, list[str]]], list[tuple[int, int]]] = ([], [])
    decimal = "."
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        try:
            table = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error:
            continue
        for start, (_, cells) in enumerate(table):
            matches = [(_EXPERT_COLUMN.fullmatch(cell), at) for at, cell in enumerate(cells)]
            columns = sorted((int(match[1]), at) for match, at in matches if match)
            if len(columns) > len(best[1]):
                best = (table[start:], columns)
                decimal = "," if delimiter == ";" else "."
    table, columns = best
    if not columns:
        raise UsageError(
            "it has no expert columns; give it a header of layer,expert_0,expert_1,..."
        )
    (header_line, header), *body = table
    _check_experts(header_line, [expert for expert, _ in columns])

    layer_at = next((at for at, name in enumerate(header) if _LAYER_COLUMN.fullmatch(name)), None)
    rows: list[_Row] = []
    for line, cells in body:
        padded = cells + [""] * len(header)
        loads = [padded[at] for _, at in columns]
        is_note = not any(cells[1:]) and not cells[:1] == loads == [cell for cell in loads if cell]
        if is_note or not any(loads) or cells == header or cells[0].startswith("#"):
            continue
        if any(cells[len(header) :]):
            raise UsageError(
                f"line {line} has more cells than the header; quote those that hold a delimiter"
            )
        if not rows and not re.search(r"\d", "".join(cells)):
            # Units, or a layer whose loads are missing. That matters if rows are counted.
            if layer_at is None:
                raise UsageError(f"line {line} has no numbers; remove it or add a layer column")
            continue
        layer = str(len(rows)) if layer_at is None else padded[layer_at]
        rows.append(_Row(line, layer, loads, decimal))
    if not rows:
        raise UsageError(f"there are no loads under line {header_line}; add a row of them")
    return rows


def _check_experts(line: int, experts: list[int]) -> None:
    if len(experts) > _native.MAX_EXPERTS:
        raise UsageError(f"it has {len(experts)} experts; keep at most {_native.MAX_EXPERTS}")
    for wanted, expert in enumerate(experts, start=min(experts[0], 1)):
        if expert != wanted:
            fault = f"has expert {expert} twice" if expert < wanted else f"lacks expert {wanted}"
            raise UsageError(f"line {line} {fault}; give each expert one column")


def _choose(rows: list[_Row], layer: str | None) -> _Row:
    if layer is None:
        return rows[0]

    def key(label: str) -> str | float:
        number = _parse(label, ".")
        number = _parse(label, ",") if number is None else number
        return label.strip().lower() if number is None else number

    found = [row for row in rows if key(row.layer) == key(layer)]
    if not found:
        known = ", ".join(_quoted(row.layer) for row in rows[:20])
        raise UsageError(f"it has no layer {_quoted(layer)}; pass --layer as one of {known}")
    for other in found[1:]:
        if other.cells != found[0].cells:
            raise UsageError(
                f"lines {found[0].line} and {other.line} are layer {_quoted(layer)}; keep one"
            )
    return found[0]


def _parse(cell: str, decimal: str) -> float | None:
    """A number with this decimal mark, whose thousands may be grouped; None if it is not one."""
    group = r"[\s'\u2019" + ("," if decimal == "." else ".") + "]"
    # Groups have three digits or, as in India, two before the last.
    whole = rf"[0-9]*|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}}"
    pattern = rf"'?\+?({whole})(?:{re.escape(decimal)}([0-9]*))?([eE][+-]?[0-9]+)?"
    match = re.fullmatch(pattern, cell.strip())
    if match is None or not (match[1] or match[2]):
        return None
    value = float(f"{re.sub('[^0-9]', '', match[1])}.{match[2] or 0}{match[3] or ''}")
    return value if math.isfinite(value) else None


def _numbers(row: _Row) -> tuple[float, ...]:
    """The whole row is read with one decimal mark. If both fit, loads are counts: 1,234 is 1234.

    That is not assumed where it goes against the file's usual mark and changes the proportions.
    """
    readings = [[_parse(cell, decimal) for cell in row.cells] for decimal in ".,"]
    complete = [
        tuple(value for value in reading if value is not None)
        for reading in readings
        if None not in reading
    ]
    if not complete:
        expert = min(readings, key=lambda reading: reading.count(None)).index(None)
        raise UsageError(
            f"line {row.line} gives expert {expert} the load {_quoted(row.cells[expert])};"
            " write a number of 0 or more"
        )
    counts = [reading for reading in complete if all(value.is_integer() for value in reading)]
    if len(set(complete)) > 1 and not counts:
        raise UsageError(f"line {row.line} mixes decimal marks; write numbers without grouping")
    # Of 1.000 and 1000, the larger reading is the count.
    loads = max(counts or complete, key=sum)
    if len(set(complete)) > 1 and loads != complete[".,".index(row.decimal)]:
        alike = [a == b for a, b in zip(*complete, strict=True)]
        if any(same and load for same, load in zip(alike, loads, strict=True)):
            raise UsageError(
                f"line {row.line} has {_quoted(row.cells[alike.index(False)])}, which may be a"
                " fraction or thousands; remove the grouping, or add a fourth decimal"
            )
    if not 0 < sum(loads) < math.inf:
        raise UsageError(f"the loads on line {row.line} add up to {sum(loads)}; use another row")
    return loads


def _quoted(text: str) -> str:
    """For a message, which a user's text of any length must not swamp."""
    quoted = repr(text[:60])
    return quoted if len(quoted) <= 60 else f"{quoted[:56]}...{quoted[-1]}"
