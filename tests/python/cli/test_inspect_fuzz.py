"""Any file gives findings or the command's own error, and both are short lines of plain text.

The examples are the same in every run. SHUTTLE_FUZZ_EXAMPLES=N tries N new ones in each test.
"""

import contextlib
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shuttle_ep.cli.inspect.command import inspect
from shuttle_ep.cli.inspect.reader import read_dump
from tests.python.cli.test_expert_load_fuzz import fuzz, mutations, save
from tests.python.cli.test_inspect import call, dump, fault, wait

FULL = dump(0, calls=[call(1, waited={"2": 5000})], waiting=[wait(1)], masked=[2], fault=fault(3))
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
TEXT = st.text("a1 \\\x00\x1b\n\x85\xb2\u202e\U0001f600", max_size=4)
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 2**64, 10**400]) | st.integers(0, 5) | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)

RANKS = st.integers(0, 3)
CALLS = st.builds(
    call,
    st.integers(0, 3),
    st.sampled_from(["plan", "combine", "\x1b"]),
    st.dictionaries(RANKS, st.sampled_from([0, 900, 5000, 10**9]), max_size=2),
    hidden=st.sampled_from([0, 8]),
)
DUMPS = st.builds(
    dump,
    RANKS,
    host=TEXT,
    calls=st.lists(CALLS, max_size=2),
    waiting=st.lists(st.builds(wait, RANKS, TEXT), max_size=1),
    masked=st.lists(RANKS, max_size=2),
    fault=st.none() | st.builds(fault, st.integers(-1, 3), st.just("timeout") | TEXT, TEXT),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def status_of(folder, *files):
    paths = [folder / f"{index}.json" for index in range(len(files))]
    for path, contents in zip(paths, files, strict=True):
        save(path, contents)
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = inspect(list(map(str, paths)))
    for line in (out.getvalue() + err.getvalue()).split("\n"):
        assert line.isascii()
        assert line.isprintable()
        assert len(line) < 1000
    assert status == (2 if err.getvalue() else 0)
    assert "; " in err.getvalue() if status else out.getvalue().startswith("Group ")
    return status


def locations(value):
    """Each container in `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from locations(value[key])


@fuzz
@given(start=st.sampled_from([b"", b"\xff\xfe", b'{"version":']), rest=st.binary(max_size=100))
def test_any_bytes_give_a_clear_error(folder, start, rest):
    assert status_of(folder, start + rest) == 2


@fuzz
@given(encoding=ENCODINGS, data=st.data())
def test_a_damaged_file_gives_findings_or_a_clear_error(folder, encoding, data):
    contents = data.draw(mutations(json.dumps(FULL).encode(encoding), st.binary(max_size=3)))
    assert status_of(folder, contents) in (0, 2)


@fuzz
@given(value=VALUES, remove=st.booleans(), data=st.data())
def test_any_value_in_any_field_gives_findings_or_a_clear_error(folder, value, remove, data):
    document = json.loads(json.dumps(FULL))
    container, key = data.draw(st.sampled_from(list(locations(document))))
    container[key] = value
    if remove:
        del container[key]
    assert status_of(folder, json.dumps(document).encode(), json.dumps(dump(1)).encode()) in (0, 2)


@fuzz
@given(dumps=st.lists(DUMPS, min_size=1, max_size=4), encoding=ENCODINGS)
def test_valid_dumps_give_findings_and_are_read_as_written(folder, dumps, encoding):
    files = [json.dumps(one, ensure_ascii=False).encode(encoding) for one in dumps]
    assert status_of(folder, *files) == 0
    written, read = dumps[0], read_dump(str(folder / "0.json"))
    assert (read.rank, read.masked) == (written["rank"], written["masked"])
    assert read.host.encode().decode("unicode_escape") == written["host"]
    waits = {one["sequence"]: one["waited_us"] for one in written["calls"]}
    assert {sequence: one.waited_us for sequence, one in read.calls.items()} == waits
