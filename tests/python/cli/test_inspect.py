"""`shuttle-ep inspect`, on dumps that the tests write."""

import codecs
import json
import time

import pytest

from shuttle_ep.cli.main import main
from tests.python.harness.rank import environment

HEALTHY = "No rank diverged, failed, fell behind or straggled."


def call(sequence, name="combine", waited=None, **changes):
    shape = {"tokens": 4, "hidden": 2048, "dtype": "bfloat16", "experts": 4, "topk": 2}
    times = {"started_us": 1000 * sequence, "waited_us": waited or {}}
    return {"sequence": sequence, "call": name} | shape | times | changes


def dump(rank, **changes):
    return {
        "version": 1,
        "group": "00000000000000ab",
        "rank": rank,
        "ranks": 4,
        "ranks_per_node": 4,
        "host": f"host{rank}",
        "pid": 100 + rank,
        "time": 1798219000.5,
        "calls": [call(1, tokens=rank), call(2)],
        "waiting": [],
        "masked": [],
        "fault": None,
    } | changes


def group(ranks=range(4), **changes):
    return [dump(rank, **changes) for rank in ranks]


def fault(culprit, code="timeout", message="shuttle: it is late. Last calls: many"):
    return {"code": code, "culprit": culprit, "message": message}


def wait(rank, phase="header", seconds=1.5):
    return {"rank": rank, "call": "combine", "phase": phase, "seconds": seconds}


@pytest.fixture
def run(capsys):
    def run(*paths):
        with environment(SHUTTLE_BACKEND="cuda"):  # It must not look for the GPU.
            status = main(["inspect", *map(str, paths)])
        printed = capsys.readouterr()
        return status, [" ".join(line.split()) for line in printed.out.splitlines()], printed.err

    return run


@pytest.fixture
def inspect(run, tmp_path):
    def inspect(dumps):
        for index, one in enumerate(dumps):
            (tmp_path / f"shuttle-{index}.json").write_text(json.dumps(one))
        status, lines, errors = run(tmp_path)
        assert (status, errors) == (0, "")
        return lines

    return inspect


SAME_CALLS = "make every rank's calls the same, in order and in shape."
LIVED = "it lived to write a dump, so find what held it up."
FINDINGS = {
    "healthy, with unequal tokens": (group(), [HEALTHY]),
    "a plan without rows, and a forgotten call": (
        [
            *group(range(3), calls=[call(1), call(2, "plan")]),
            dump(3, calls=[call(2, "plan", hidden=0, dtype="float32")]),
        ],
        [HEALTHY],
    ),
    "another shape, reported at its first call": (
        [*group((0, 1, 3)), dump(2, calls=[call(1, hidden=8, topk=1), call(2, "plan")])],
        [
            "Diverged: at call 1, rank 2 made a combine with hidden 8, topk 1;"
            " ranks 0-1, 3 made a combine with hidden 2048, topk 2",
            f"Start with rank 2 (on host2, pid 102): {SAME_CALLS}",
        ],
    ),
    "another call, with no majority": (
        group((0, 1), host="a") + group((2, 3), host="b", calls=[call(2, "plan")]),
        [
            "Diverged: at call 2, ranks 0-1 made a combine; ranks 2-3 made a plan",
            f"Start with ranks 0-3 (on a, b): {SAME_CALLS}",
        ],
    ),
    "dead": (
        group((0, 1, 3), fault=fault(2)),
        [
            'Blamed: rank 2, by ranks 0-1, 3 (timeout): "it is late."',
            "Missing: no dump from rank 2",
            "Start with rank 2: see whether its process and host are alive, and read its log.",
        ],
    ),
    "late, and blaming another": (
        [*group(range(3), fault=fault(3)), dump(3, calls=[call(1)], fault=fault(0))],
        [
            'Blamed: rank 3, by ranks 0-2 (timeout): "it is late."',
            'Blamed: rank 0, by rank 3 (timeout): "it is late."',
            "Behind: rank 3 at call 1 (combine); furthest: ranks 0-2 at call 2 (combine)",
            f"Start with rank 3 (on host3, pid 103): {LIVED}",
        ],
    ),
    "a fault with no culprit": (
        [*group(range(3)), dump(3, fault=fault(-1, "system", "no memory"))],
        [
            'Failed: rank 3 (system): "no memory"',
            "Start with rank 3 (on host3, pid 103): follow the message.",
        ],
    ),
    "a chain of waits": (
        [*group((0, 1), waiting=[wait(2)]), dump(2, waiting=[wait(3, "rows")]), dump(3)],
        [
            "Awaited: rank 3, to send its rows in a combine, by rank 2 for up to 1.5 s",
            f"Start with rank 3 (on host3, pid 103): {LIVED}",
        ],
    ),
    "a wait that is over": (group(calls=[call(1), call(2, "plan")], waiting=[wait(2)]), [HEALTHY]),
    "masked, and masking the others when it wakes": (
        [dump(0, masked=[1, 2, 3]), *group((1, 2, 3), masked=[0])],
        [
            "Masked: rank 0, by ranks 1-3",
            "Masked: ranks 1-3, by rank 0",
            f"Start with rank 0 (on host0, pid 100): {LIVED}",
        ],
    ),
    "before its first call": (
        [dump(0, calls=[]), *group((1, 2, 3))],
        [
            "Behind: rank 0 before any call; furthest: ranks 1-3 at call 2 (combine)",
            "Start with rank 0 (on host0, pid 100): unless its dump is merely older, find what"
            " keeps it from its next call.",
        ],
    ),
    "a straggler, whose peers wait side by side": (
        [
            *group((0, 2, 3), calls=[call(1, waited={1: 2000}), call(2, waited={1: 5000})]),
            dump(1, calls=[call(1), call(2, waited={0: 30})]),
        ],
        [
            "Straggler: rank 1 kept peers waiting for 7.0 ms, most at call 2 (5.0 ms);"
            " no other rank for over 30 us",
            "Start with rank 1 (on host1, pid 101): profile the work between calls there.",
        ],
    ),
    "short waits": (group(calls=[call(1, waited={1: 900})]), [HEALTHY]),
    "even waits": (
        [dump(rank, calls=[call(1, waited={(rank + 1) % 4: 5000 + rank})]) for rank in range(4)],
        [HEALTHY],
    ),
}


@pytest.mark.parametrize("case", FINDINGS)
def test_findings(inspect, case):
    dumps, wanted = FINDINGS[case]
    assert inspect(dumps) == [
        f"Group 00000000000000ab: dumps from {len(dumps)} of 4 ranks",
        *wanted,
    ]


def test_a_thousand_ranks_take_a_few_short_lines(inspect):
    lines = inspect(
        dump(rank, ranks=1024, calls=[call(1, hidden=rank), call(rank + 2)], fault=fault(rank + 1))
        for rank in range(0, 1024, 2)
    )
    assert len(lines) <= 10
    assert max(map(len, lines)) < 250


def test_groups_are_kept_apart_and_the_latest_comes_last(inspect):
    lines = inspect(group(group="b", time=2) + group(group="a", time=1, calls=[call(1, "plan")]))
    assert lines == [
        *("Group a: dumps from 4 of 4 ranks", HEALTHY),
        *("Group b: dumps from 4 of 4 ranks", HEALTHY),
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_of_a_ranks_dumps_the_latest_counts(inspect, order):
    older = [dump(1, calls=[call(1)], time=2e9), dump(2, waiting=[wait(0)], time=1)]
    assert inspect((older + group() + group())[::order])[1:] == [HEALTHY]


def test_unknown_fields_are_ignored(inspect):
    assert inspect(group(gpu={"a": [1]}, calls=[call(1, stream=None)]))[1:] == [HEALTHY]


def test_text_stays_text(inspect):
    text = "[red]:smile:\x1b[2J\r\n\x9b\u202e\ud800"
    lines = inspect([dump(0, group=text, host=text, fault=fault(0, text, text + "x" * 9999))])
    shown = r"[red]:smile:\x1b[2J\r\n\x9b\u202e\ud800"
    assert sum(line.count(shown) for line in lines) == 4
    assert all(line.isascii() and line.isprintable() and len(line) < 600 for line in lines)


def test_a_folder_gives_shuttles_files_or_else_all_json(run, tmp_path):
    (tmp_path / "notes.txt").write_text("not a dump")
    assert "has no .json files; set SHUTTLE_DUMP_DIR" in run(tmp_path)[2]
    (tmp_path / "MINE.JSON").write_text(json.dumps(dump(0)))
    assert run(tmp_path)[1][1] == "Missing: no dump from ranks 1-3"
    (tmp_path / "shuttle-ab-rank1.json").write_text(json.dumps(dump(1)))
    assert run(tmp_path)[1][1] == "Missing: no dump from ranks 0, 2-3"
    assert run(tmp_path, tmp_path / "MINE.JSON")[1][1] == "Missing: no dump from ranks 2-3"


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
    ],
)
def test_files_as_windows_saves_them(run, tmp_path, mark, encoding):
    text = json.dumps(dump(0, ranks=1, group="é"), indent=2, ensure_ascii=False) + "\n"
    (tmp_path / "a.json").write_bytes(mark + text.replace("\n", "\r\n").encode(encoding))
    assert run(tmp_path) == (0, [r"Group \xe9: dumps from 1 of 1 ranks", HEALTHY], "")


def test_a_byte_that_is_not_unicode_does_not_spoil_a_dump(run, tmp_path):
    text = json.dumps(dump(0, ranks=1, group="é"), ensure_ascii=False)
    (tmp_path / "a.json").write_bytes(text.encode("cp1252"))
    assert run(tmp_path) == (0, [r"Group \ufffd: dumps from 1 of 1 ranks", HEALTHY], "")


@pytest.mark.parametrize("path", ["~", "~/a.json"])
def test_a_tilde_is_the_home_folder(run, tmp_path, monkeypatch, path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.json").write_text(json.dumps(dump(0, ranks=1)))
    assert run(path)[1][1:] == [HEALTHY]


BAD = {
    "has version 2 and this release reads up to 1; inspect it with": '{"version": 2}',
    "is cut short or is not JSON at line 1, column 1; pass the file as": "",
    "is cut short or is not JSON at line 1, column 15": json.dumps(dump(0))[:14],
    "give each dump a file to itself": json.dumps(dump(0)) * 2,
    "is not a dump of Shuttle's; pass": '{"name": "a package"}',
    "is not a dump of Shuttle's": "[" * 100_000,
    "is not a dump": "9" * 100_000,
    "lacks the field calls[0].sequence; pass": json.dumps(dump(0, calls=[{}])),
    "field rank is not a whole number from 0 to 3; pass": json.dumps(dump(4)),
    "field ranks is not a whole number from 1 to 1024": json.dumps(dump(0, ranks=10**12)),
    "field time is not a number of 0 or more": json.dumps(dump(0, time=float("nan"))),
    "calls[0].waited_us is not keyed by ranks": json.dumps(dump(0, calls=[call(1, waited={4: 1})])),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_named_and_the_others_are_still_read(run, tmp_path, message):
    (tmp_path / "bad\x1b.json").write_text(BAD[message])
    (tmp_path / "good.json").write_text(json.dumps(dump(1)))
    status, lines, errors = run(tmp_path)
    assert (status, lines[1]) == (2, "Missing: no dump from ranks 0, 2-3")
    assert errors.startswith(rf"shuttle-ep: '{tmp_path}/bad\x1b.json': ")
    assert message in errors


def test_absent_oversized_and_countless_files_are_refused_quickly(run, tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(1 << 36)
    started = time.monotonic()
    for paths, message in (
        ([tmp_path], "it is over 8 MiB, which no dump is"),
        ([tmp_path / "absent"], "No such file or directory; give the path of a dump"),
        ([tmp_path / str(number) for number in range(99)], "20 files cannot be read"),
        (range(20_000), "there are 20,000 files; pass at most 16,384"),
    ):
        status, lines, errors = run(*paths)
        assert (status, lines) == (2, [])
        assert message in errors
    assert time.monotonic() - started < 5
