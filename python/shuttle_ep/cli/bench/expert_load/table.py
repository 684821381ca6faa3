"""Finds the header and the rows in a CSV file of expert loads, among titles, units and notes."""

import csv
import io
import itertools
import re
from typing import NamedTuple

from shuttle_ep import _native
from shuttle_ep.cli.bench.expert_load.numbers import number
from shuttle_ep.cli.common.errors import UsageError, quoted
from shuttle_ep.cli.common.files import read_text

_MAX_BYTES = 16 << 20
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x00\x1a"))
_PACKED = re.compile("PK\x03\x04|\x1f\ufffd|\ufffd\ufffd\x11")  # .xlsx, .gz and .xls.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")  # But not a spreadsheet's #N/A or #DIV/0!.

# Patterns for the results of _names. An earlier one takes precedence.
_ID = "(id|idx|index|no|num|number)"
_NUMBERED_EXPERT = re.compile("expert([0-9]{1,9})")
LAYER = ("layer", f"layer{_ID}", f"(moelayer|block){_ID}?")
EXPERT = (f"expert{_ID}", "expert")
COUNT = ("counts?", "(num)?tokens|tokencount|load")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, at: int) -> str:
        return self.cells[at] if at < len(self.cells) else ""


class Table(NamedTuple):
    header: Row
    rows: list[Row]
    notes: list[int]  # The lines under the header that hold only words.
    decimal: str  # The mark that is usual with the file's delimiter.


def read_table(path: str) -> Table:
    text = read_text(path, _MAX_BYTES, "a CSV file", "; keep only the layers to use")
    if _PACKED.match(text):
        raise UsageError("it is a workbook or an archive; save the table as CSV")
    lines = io.StringIO(text.translate(_INVISIBLE), newline=None).readlines()
    header, delimiter = _header(lines)
    rows, notes = _body(lines, header, delimiter)
    return Table(header, rows, notes, "," if delimiter == ";" else ".")


def _names(cells: list[str]) -> list[str]:
    """`Expert 1`, `expert_1` and NumPy's `# expert_1` are all `expert1`."""
    return [re.sub(r"(?<![0-9])[\s_.#-]", "", cell.lower()) for cell in cells]


def numbered_experts(cells: list[str]) -> list[tuple[int, int]]:
    """Each expert that has a column, and that column."""
    matches = enumerate(map(_NUMBERED_EXPERT.fullmatch, _names(cells)))
    return sorted((int(match[1]), at) for at, match in matches if match)


def columns_named(cells: list[str], patterns: tuple[str, ...]) -> list[int]:
    names = _names(cells)
    found = ([at for at, name in enumerate(names) if re.fullmatch(one, name)] for one in patterns)
    return next(filter(None, found), [])


def _known_columns(cells: list[str]) -> int:
    """How many columns of either form these cells name."""
    is_long = columns_named(cells, EXPERT) and columns_named(cells, COUNT)
    return len(numbered_experts(cells)) or (2 if is_long else 0)


def _header(lines: list[str]) -> tuple[Row, str]:
    """The first line that names columns, and its delimiter. One name alone may be a title."""
    best: tuple[int, Row, str] = (0, Row(0, []), "")
    # The limits keep a large file of something else from being searched for long.
    mentions = ((line, text) for line, text in enumerate(lines, 1) if "expert" in text.lower())
    for line, text in itertools.islice(mentions, 1000):
        for delimiter in ",;\t|":
            (row,) = _split([text[: csv.field_size_limit()]], line, delimiter)
            if (known := _known_columns(row.cells)) > best[0]:
                best = (known, row, delimiter)
        if best[0] > 1:
            break
    if not best[0]:
        raise UsageError(
            "it has no expert columns, or no column of counts; give it a header of"
            " layer,expert_0,expert_1,... or of layer_id,expert_id,count"
        )
    if best[0] > _native.MAX_EXPERTS:
        raise UsageError(f"it has too many experts; keep at most {_native.MAX_EXPERTS}")
    return best[1:]


def _split(lines: list[str], first_line: int, delimiter: str) -> list[Row]:
    """Empty cells at the end of a row are dropped."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, line = [], first_line
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            rows.append(Row(line, [cell.strip() for cell in cells]))
            line = first_line + reader.line_num
    except csv.Error:
        raise UsageError(f"line {line} has a cell that is too long; close its quote") from None
    return rows


def _body(lines: list[str], header: Row, delimiter: str) -> tuple[list[Row], list[int]]:
    """The rows of data, and the lines of units and notes."""
    *below, end = _split([*lines[header.line :], "\n", "\n"], header.line + 1, delimiter)
    if end.cells:
        raise UsageError(f"line {end.line} opens a quote that never ends; close it")
    rows, notes, width = [], [], len(header.cells)
    for line, cells in below:
        if not cells or _COMMENT.match(cells[0]):
            continue
        if all(number(cell) is None for cell in cells):
            if _names(cells) == _names(header.cells):  # Files were joined.
                continue
            if _known_columns(cells) > 1:
                raise UsageError(f"line {line} starts a table with other columns; keep one table")
            if not re.search(r"^\d" if len(cells) == 1 else r"\d", "".join(cells)):
                notes.append(line)
                continue
        if len(cells) > width:
            raise UsageError(
                f"line {line} has more cells than the header; name every column, and quote cells"
                " that hold a delimiter"
            )
        rows.append(Row(line, cells))
    if not rows:
        raise UsageError(f"there are no loads under line {header.line}; add a row of them")
    return rows, notes


def column(header: Row, patterns: tuple[str, ...]) -> int | None:
    found = columns_named(header.cells, patterns)
    if len(found) > 1:
        one, other = (quoted(header.cells[at]) for at in found[:2])
        raise UsageError(f"line {header.line} has both {one} and {other}; rename one")
    return found[0] if found else None
