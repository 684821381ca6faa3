"""Any file gives usable loads or the command's own error, and a valid one gives what was written.

The examples are the same in every run. SHUTTLE_FUZZ_EXAMPLES=N tries N new ones in each test.
"""

import csv
import io
import math
import os
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shuttle_ep import _native
from shuttle_ep.cli.bench.expert_load.reader import read_expert_load
from shuttle_ep.cli.common.errors import UsageError

EXAMPLES = os.environ.get("SHUTTLE_FUZZ_EXAMPLES")
fuzz = settings(
    max_examples=int(EXAMPLES or 150),
    derandomize=EXAMPLES is None,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)

# What the parser gives a meaning to, or might stumble over.
PIECES = st.sampled_from(
    [
        *",;\t|\"'\n\r #.+-eE019\x00\x1a\x1c\x85\xa0\xb2\u0130\u0663\u2019\u2028\ufeff",
        *["layer", "expert_0", "expert_1", "expert_999999999", "000", "1,500", "1.500"],
        *["nan", "inf", "1e308", "1e-320", "1e999", "9" * 5000],
    ]
)
NOISE = st.lists(PIECES, max_size=4).map("".join)
HEADERS = [
    *(["expert_0"], ["expert_0", "expert_1"], ["layer", "expert_0"], ["stage", "expert_0", "note"]),
    *(["expert", "count"], ["layer_id", "expert_id", "count"]),
]
LAYERS = st.none() | st.sampled_from("012") | NOISE


@dataclass(frozen=True)
class Table:
    text: str
    encoding: str
    loads: dict[str, tuple[float, ...]]  # By layer, in the file's order.


@st.composite
def numbers(draw, delimiter):
    """A strategy for loads, and how one program would write them."""
    decimal, group = ",." if delimiter == ";" else ".,"
    form = draw(st.sampled_from(["d", ",d", ".1f", ",.2f", ".4f", ".12e"]))
    marks = str.maketrans({".": decimal, ",": draw(st.sampled_from([group, *" '\xa0"]))})
    loads = st.integers(0, 9) | st.integers(0, 10**9)
    if form.endswith("d"):
        if form == ",d" and marks[ord(",")] == group:
            loads |= st.integers(1000, 999_999)  # These also read as fractions.
    else:
        loads = loads.map(lambda halves: halves / 2)
    return loads, lambda load: format(load, form).translate(marks)


@st.composite
def tables(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    delimiter = one_of(*",;\t|")
    load, spell = draw(numbers(delimiter))
    experts = draw(st.integers(2, 6))  # One column would not show its delimiter.
    rows = draw(st.lists(st.tuples(*[load] * experts).filter(any), min_size=1, max_size=3))

    name, first = one_of("expert_{}", "Expert {}", "EXPERT-{:03}", "expert{}"), one_of(0, 1)
    columns = [
        [name.format(first + expert), *(spell(row[expert]) for row in rows)]
        for expert in range(experts)
    ]
    layers = [str(row) for row in range(len(rows))]
    if heading := one_of(None, "layer", "Layer ID", "layer_idx"):
        layers = draw(st.permutations(["0", "1", "2", "60", "mtp"]))[: len(rows)]
        columns.append([heading, *layers])
    if note := one_of(None, "é", 'a, b; "c"', "two\nlines"):
        columns.append(["note", *[note] * len(rows)])

    newline = one_of("\n", "\r\n", "\r")
    file = io.StringIO()
    file.write(one_of("", f"sep={delimiter}{newline}", f"Loads by layer{newline * 2}"))
    quoting = csv.QUOTE_ALL if note == "two\nlines" else one_of(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    writer = csv.writer(file, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    trailing, gap = one_of([], [""]), one_of("", newline, f"# a comment{newline}")
    for cells in zip(*draw(st.permutations(columns)), strict=True):
        writer.writerow([*cells, *trailing])
        file.write(gap)
    text = file.getvalue().removesuffix(one_of("", newline))
    encoding = one_of("utf-8", "utf-8-sig", "utf-16", "cp1252")
    return Table(text, encoding, dict(zip(layers, rows, strict=True)))


@st.composite
def mutations(draw, sequence, insertions):
    """`sequence` with a few short stretches replaced, by an insertion or by another stretch."""
    for _ in range(draw(st.integers(1, 4))):
        at, other = (draw(st.integers(0, len(sequence))) for _ in range(2))
        insertion = draw(insertions | st.just(sequence[other : other + 20]))
        sequence = sequence[:at] + insertion + sequence[at + draw(st.integers(0, 8)) :]
    return sequence


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "loads.csv"


def save(path, contents):
    path.unlink(missing_ok=True)  # Overwriting makes ext4 wait for the disk.
    path.write_bytes(contents)


def check_loads_or_error(path, contents, layer):
    save(path, contents)
    try:
        loads = read_expert_load(str(path), layer).loads
    except UsageError as error:
        prefix, message = f"{str(path)!r}: ", str(error)
        assert message.startswith(prefix)
        assert "; " in message, "it gives no remedy"
        assert message.isprintable()
        assert len(message) < len(prefix) + 2000
    else:
        assert 0 < len(loads) <= _native.MAX_EXPERTS
        assert all(isinstance(load, float) and load >= 0 for load in loads)
        assert 0 < sum(loads) < math.inf


@fuzz
@given(
    start=st.sampled_from([b"", b"\xff\xfe", b"\xfe\xff", b"expert_0\n", b"layer,expert_0\n0,"]),
    rest=st.binary(max_size=200),
    layer=LAYERS,
)
def test_any_bytes_give_loads_or_a_clear_error(path, start, rest, layer):
    check_loads_or_error(path, start + rest, layer)


@fuzz
@given(
    header=st.sampled_from(HEADERS),
    rows=st.lists(st.lists(NOISE | st.sampled_from("012"), min_size=1, max_size=3), max_size=3),
    delimiter=st.sampled_from(",;"),
    layer=LAYERS,
)
def test_any_cells_give_loads_or_a_clear_error(path, header, rows, delimiter, layer):
    text = "\n".join(delimiter.join(cells) for cells in (header, *rows))
    check_loads_or_error(path, text.encode(), layer)


@fuzz
@given(table=tables(), layer=LAYERS, data=st.data())
def test_a_damaged_table_gives_loads_or_a_clear_error(path, table, layer, data):
    contents = data.draw(
        mutations(table.text, NOISE).map(lambda text: text.encode(table.encoding, "replace"))
        | mutations(table.text.encode(table.encoding), st.binary(max_size=3))
    )
    check_loads_or_error(path, contents, layer)


def test_long_names_of_layers_do_not_swamp_the_error(path):
    rows = "".join(f"{chr(0xE0100 - 99 + number) * 99},1\n" for number in range(30))
    check_loads_or_error(path, f"layer,expert_0\n{rows}".encode(), "9" * 5000)


@fuzz
@given(table=tables())
def test_a_valid_table_gives_the_loads_that_were_written(path, table):
    save(path, table.text.encode(table.encoding))
    first = read_expert_load(str(path), None)
    assert (first.layer, first.loads) == next(iter(table.loads.items()))
    for layer, loads in table.loads.items():
        assert read_expert_load(str(path), layer).loads == loads


@fuzz
@given(
    lines=st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 5), st.integers(1, 10**9)), min_size=1
    ),
    order=st.permutations(range(3)),
    delimiter=st.sampled_from(",;\t|"),
)
def test_a_long_table_gives_the_sums_of_its_counts(path, lines, order, delimiter):
    rows = [("layer_id", "expert_id", "count"), *lines]
    save(path, "\n".join(delimiter.join(str(row[at]) for at in order) for row in rows).encode())
    experts = max(expert for _, expert, _ in lines) + 1
    sums = {layer: [0] * experts for layer, _, _ in lines}
    for layer, expert, count in lines:
        sums[layer][expert] += count
    for layer, loads in sums.items():
        assert list(read_expert_load(str(path), str(layer)).loads) == loads
