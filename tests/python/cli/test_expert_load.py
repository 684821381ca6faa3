"""Tables of expert loads as people save them, and the routing that is drawn from one."""

import gzip
import time
from unittest import mock

import pytest
import torch

from shuttle_ep import _native
from shuttle_ep.cli.bench.expert_load.reader import read_expert_load
from shuttle_ep.cli.check import command as check
from shuttle_ep.cli.common import display, ranks
from shuttle_ep.cli.common.errors import UsageError
from shuttle_ep.cli.common.workload import ExpertLoad, Workload
from shuttle_ep.cli.main import main

HEADER = "layer,expert_0,expert_1,expert_2\n"
BODY = "0,10,20,30\n7,1500,0,42\n"
TABLE = HEADER + BODY
LOADS = {"0": (10, 20, 30), "7": (1500, 0, 42)}

SPELLINGS = {
    "plain": TABLE,
    "crlf": TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "no final newline": TABLE.rstrip(),
    "utf-8 with a mark": TABLE.encode("utf-8-sig"),
    "utf-16": TABLE.encode("utf-16"),
    "utf-16 without a mark": TABLE.encode("utf-16-le"),
    "utf-32": TABLE.encode("utf-32"),
    "cp1252 grouping": TABLE.replace("1500", "1\u00a0500").encode("cp1252"),
    "cp1252 title": f"Données\n\n{TABLE}".encode("cp1252"),
    "semicolons": "sep=;\n" + TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "spaces": TABLE.replace(",", " , "),
    "code fence": f"```csv\n{TABLE}```\n",
    "empty rows": TABLE.replace("\n", "\n  \n,,,\n"),
    "trailing delimiter": TABLE.replace("\n", ",\n"),
    "comment": HEADER + "# one, two, three, four, five\n" + BODY,
    "units": HEADER + "index,tokens,tokens,tokens\n" + BODY,
    "repeated": TABLE + TABLE,
    "words": "Layer,Expert 0,Expert 1,Expert 2\n" + BODY,
    "layer_idx": TABLE.replace("layer", "layer_idx"),
    "block": TABLE.replace("layer", "block"),
    "unnamed labels": TABLE.replace("layer", ""),
    "block and total": "block,expert_0,expert_1,expert_2,Total\n0,10,20,30,60\n7,1500,0,42,1542\n",
    "index and block": f",{HEADER}7,0,10,20,30\n0,7,1500,0,42\n".replace("layer", "block"),
    "index and layer": f",{HEADER}7,0,10,20,30\n0,7,1500,0,42\n",
    "numpy's header": f"# {TABLE}",
    "experts from 1": "layer,expert_1,expert_2,expert_3\n" + BODY,
    "other columns": "expert_2,note,expert_1,expert_0,layer\n30,a,20,10,0\n42,b,0,1500,7\n",
    "floats": HEADER + "0,10.0,20.0,30.0\n7.0,1.5e3,0.0,42.0\n",
    "grouped by commas": TABLE.replace("1500", '"1,500"'),
    "grouped by points": TABLE.replace(",", ";").replace("1500", "1.500"),
    "grouped by spaces": TABLE.replace("1500", "1\u00a0500"),
}


@pytest.fixture
def read(tmp_path):
    def read(contents, layer=None):
        path = tmp_path / "loads.csv"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return read_expert_load(str(path), layer)

    return read


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_table_gives_the_same_loads(read, name):
    first = read(SPELLINGS[name])
    assert (first.layer, first.loads) == ("0", LOADS["0"])
    assert read(SPELLINGS[name], "7").loads == LOADS["7"]


@pytest.mark.parametrize(
    "table",
    [HEADER + "0,0.125,1.500,2\n", HEADER.replace(",", ";") + "0;0,125;1,500;2\n"],
    ids=["points", "commas"],
)
def test_fractions_are_not_taken_for_thousands(read, table):
    assert read(table).loads == (0.125, 1.5, 2)


def test_a_doubtful_mark_is_accepted_if_the_proportions_are_the_same_either_way(read):
    first, second, third = read(HEADER + "0,1.500,3.000,0\n").loads
    assert (second / first, third) == (2, 0)


def test_rows_count_from_zero_without_a_layer_column(read):
    assert read("expert_0,expert_1\n1,2\n\n3,4\n", "1").loads == (3, 4)


@pytest.mark.parametrize("name", ["block", "MoE layer", "Schicht", "Unnamed: 0", ""])
def test_a_layer_is_chosen_by_its_label_and_not_by_its_place(read, name):
    table = f"{name},expert_0,expert_1\n1,10,20\n2,30,40\n"
    for found in (read(table, "1"), read(table)):
        assert (found.layer, found.loads) == ("1", (10, 20))
    with pytest.raises(UsageError, match="no layer '0'; pass --layer as one of '1', '2'"):
        read(table, "0")


def test_a_column_of_totals_holds_no_labels(read):
    assert read("total,expert_0,expert_1\n1,1,0\n7,3,4\n", "1").loads == (3, 4)


def test_the_first_row_is_named_by_its_line_if_the_labels_are_in_doubt(read):
    found = read(",stage,expert_0,expert_1\n0,5,10,20\n")
    assert (found.layer, found.loads) == ("line 2", (10, 20))


def test_numpys_header_does_not_hide_the_first_expert(read):
    assert read("# expert_0,expert_1,expert_2\n1,2,3\n").loads == (1, 2, 3)


@pytest.mark.parametrize("row", ["#N/A,5", "#DIV/0!,5", "5,"])
def test_a_spoilt_row_keeps_its_place(read, row):
    assert read(f"expert_0,expert_1\n{row}\n1,2\n3,4\n", "1").loads == (1, 2)


LONG_HEADER = "layer_id,expert_id,count\n"
LONG_BODY = "3,2,1500\n3,0,10\n10,3,7\n10,1,8\n"
LONG = LONG_HEADER + LONG_BODY

LONG_SPELLINGS = {
    "as SGLang records it": LONG,
    "utf-16": LONG.encode("utf-16"),
    "words": "Layer ID,Expert ID,Count\n" + LONG_BODY,
    "other names": "layer,expert,tokens\n" + LONG_BODY,
    "other order": "count,layer_id,expert_id\n1500,3,2\n10,3,0\n7,10,3\n8,10,1\n",
    "unordered": LONG_HEADER + "10,1,8\n3,0,10\n10,3,7\n3,2,1500\n",
    "repeated pairs": LONG.replace("1500", "1000") + "3,2,500\n",
    "two ranks' files joined": LONG.replace("1500", "1000") + "\ufeff" + LONG_HEADER + "3,2,500\n",
    "an index": f",{LONG_HEADER}0,3,2,1500\n1,3,0,10\n2,10,3,7\n3,10,1,8\n",
    "totals": LONG + "3,All,1510\n10 Total,,15\nTotal,6,1525\n",
    "an unknown layer": LONG_HEADER + "UNKNOWN,1,99\n" + LONG_BODY,
    "floats": LONG.replace("3,2,1500", "3.0,2.0,1.5e3"),
    "grouped": LONG.replace(",", ";").replace("1500", "1.500"),
    "title and units": f"Expert counts\n\n{LONG_HEADER},,tokens\n{LONG_BODY}Saved in 2025\n",
}


@pytest.mark.parametrize("name", LONG_SPELLINGS)
def test_every_spelling_of_a_long_table_gives_the_same_loads(read, name):
    lowest = read(LONG_SPELLINGS[name])
    assert (lowest.layer.removesuffix(".0"), lowest.loads) == ("3", (10, 0, 1500, 0))
    assert read(LONG_SPELLINGS[name], "10").loads == (0, 8, 0, 7)


def test_a_long_table_of_one_layer_needs_no_labels(read):
    assert read("expert,count\n1,5\n0,6\n").loads == (6, 5)


@pytest.fixture
def started():
    """The workload that the command would start its ranks with."""

    def started(*arguments):
        with (
            mock.patch.object(ranks, "run", return_value=0),
            mock.patch.object(check, "Check") as job,
        ):
            assert main(["check", *arguments]) == 0
        return job.call_args.args[0]

    return started


def test_experts_adds_those_that_no_token_chose(started, tmp_path):
    (tmp_path / "loads.csv").write_text(LONG)
    work = started("--expert-load", str(tmp_path / "loads.csv"), "--experts", "6")
    assert (work.experts, work.load.loads) == (6, (10, 0, 1500, 0, 0, 0))


def test_a_tilde_is_the_home_folder(started, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "loads.csv").write_text(TABLE)
    assert started("--expert-load=~/loads.csv").load.loads == LOADS["0"]


def test_labels_and_paths_stay_text(started, tmp_path, capsys):
    path = tmp_path / "[b]\x1b.csv"
    path.write_text("layer,expert_0\n[/red]:smile:\x1b[2J,1\n")
    display.print_table([started("--expert-load", str(path)).describe()], ["a"], [], "")
    shown = rf"layer '[/red]:smile:\x1b[2J' of '{tmp_path}/[b]\x1b.csv'"
    assert shown in capsys.readouterr().out


def test_a_stray_argument_stays_text(capsys):
    with pytest.raises(SystemExit):
        main(["check", "\x1b[2J.csv"])
    assert r"unrecognized arguments: \x1b[2J.csv" in capsys.readouterr().err


def test_input_past_a_limit_is_refused_quickly(read):
    many = ",".join(f"expert_{expert}" for expert in range(1_000_000))
    began = time.monotonic()
    with pytest.raises(UsageError, match="over 16 MiB"):
        read_expert_load("/dev/zero", None)
    with pytest.raises(UsageError, match="keep at most"):
        read(f"{many}\n1\n")
    with pytest.raises(UsageError, match="keep at most"):
        read(TOO_WIDE + ("\n" + "1," * _native.MAX_EXPERTS + "1") * 2000)
    assert time.monotonic() - began < 5


TOO_WIDE = ",".join(f"expert_{expert}" for expert in range(_native.MAX_EXPERTS + 1))

REJECTED = {
    "empty": ("", None, "no expert columns"),
    "header only": (HEADER, None, "no loads under line 1"),
    "workbook": (b"PK\x03\x04", None, "save the table as CSV"),
    "unknown layer": (TABLE, "1", "no layer '1'; pass --layer as one of '0', '7'"),
    "layer twice": (TABLE + "7,1,2,3\n", "7", "lines 3 and 4 are layer '7'"),
    "expert missing": (TABLE.replace("expert_1", "expert_3"), None, "lacks expert 1"),
    "expert twice": (TABLE.replace("expert_2", "expert_1"), None, "has expert 1 twice"),
    "too many experts": (TOO_WIDE, None, f"keep at most {_native.MAX_EXPERTS}"),
    "unquoted grouping": (TABLE.replace("1500", "1,500"), "7", "line 3 has more cells"),
    "all zero": (HEADER + "0,0,0,0\n", None, "line 2 add up to 0"),
    "doubtful point": (HEADER + "0,2,1.500,3\n", None, "line 2 has '1.500', which may be"),
    "doubtful comma": ("expert_0;expert_1\n2;1,500\n", None, "line 2 has '1,500', which may be"),
    "units and no layers": ("expert_0,expert_1\nn,n\n1,2\n3,4\n", "1", "line 2 has no numbers"),
    "a gap and no layers": ("expert_0,expert_1\n1,2\nn/a,\n3,4\n", "1", "line 3 has no numbers"),
    "first row empty": (HEADER + "3,,,\n" + BODY, None, "line 2 gives expert 0 the load ''"),
    "two kinds of label": (",stage,expert_0\n0,1,5\n1,2,6\n", "1", "one of '', 'stage'"),
    "labels last": ("expert_0,stage\n5,1\n6,2\n", "1", "which column holds the layers"),
    "two layer columns": ("layer_no,layer_idx,expert_0\n1,0,5\n", "1", "has both 'layer_no' and"),
    "labels with no heading": ("expert_0,expert_1,\n7,10,20\n", None, "line 2 has more cells"),
    "misspelt expert 0": ("expert_O,expert_1,expert_2\n1,2,3\n", None, "lacks expert 0"),
    "two tables": (TABLE + "layer,expert_2,expert_1,expert_0\n8,1,2,3\n", "8", "line 4 starts a"),
    "cp1252 label": ("layer,expert_0\né,1\n".encode("cp1252"), "é", "save it as UTF-8"),
    "gzip": (gzip.compress(TABLE.encode()), None, "save the table as CSV"),
    "old workbook": (b"\xd0\xcf\x11\xe0\xa1\xb1", None, "save the table as CSV"),
    "long, unknown layer": (LONG, "0", "no layer '0'; pass --layer as one of '3', '10'"),
    "long, merged cells": (LONG + ",2,5\n", "10", "line 6 has no layer"),
    "long, no layer column": (",expert_id,count\n0,0,5\n1,1,6\n", None, "which column holds"),
    "long, negative expert": (LONG + "3,-1,5\n", None, "line 6 has the expert '-1'"),
    "long, expert too high": (LONG + "3,1e9,5\n", None, "line 6 has the expert '1e9'"),
    "long, other delimiter": (LONG + "3;1;5\n", None, "line 6 has the expert ''"),
    "long, bad count": (LONG + "3,1,n/a\n", None, "line 6 gives expert 1 the load 'n/a'"),
    "long, two counts": ("layer,expert,tokens,load\n0,0,1,2\n", None, "both 'tokens' and 'load'"),
    "long, open quote": (LONG + '# a,"b\n3,1,5\n', None, "line 6 opens a quote"),
    "long, cp1252 labels": (f"{LONG}é,0,1\nè,0,1\n".encode("cp1252"), None, "line 6 is not Uni"),
}


@pytest.mark.parametrize("name", REJECTED)
def test_an_unusable_table_is_rejected_with_its_path_and_the_cause(read, name):
    contents, layer, cause = REJECTED[name]
    with pytest.raises(UsageError, match=r"loads\.csv") as caught:
        read(contents, layer)
    assert cause in str(caught.value)


@pytest.mark.parametrize("cell", ["", "-1", "nan", "inf", "1e999", "n/a", "#DIV/0!", "about 5"])
def test_a_bad_load_is_named_and_spoils_only_its_own_row(read, cell):
    table = TABLE.replace("42", cell)
    with pytest.raises(UsageError) as caught:
        read(table, "7")
    assert f"line 3 gives expert 2 the load {cell!r}" in str(caught.value)
    assert read(table, "0").loads == LOADS["0"]


@pytest.mark.parametrize(
    ("loads", "topk", "chances"),
    [
        ((6, 3, 1, 0), 1, (0.6, 0.3, 0.1, 0)),
        ((9, 0, 6, 6, 4, 3, 1, 1), 3, (0.9, 0, 0.6, 0.6, 0.4, 0.3, 0.1, 0.1)),
        # A token picks an expert at most once, so the others share what the busiest cannot take.
        ((100, 2, 1, 1), 2, (1, 0.5, 0.25, 0.25)),
        ((5, 0, 1, 0), 2, (1, 0, 1, 0)),
    ],
)
def test_routing_follows_the_loads_in_proportion(loads, topk, chances):
    work = Workload(2, 10_000, 16, len(loads), topk, 0, ExpertLoad("loads.csv", "0", loads))
    ids = torch.cat([batch.ids for batch in work.batches(torch.bfloat16, torch.device("cpu"))])
    assert (ids.sort().values.diff() > 0).all(), "a token has an expert twice"
    shares = (ids.flatten().bincount(minlength=len(loads)) / len(ids)).tolist()
    assert shares == pytest.approx(chances, abs=0.015)  # Over four standard deviations.
    assert [share == 0 for share in shares] == [load == 0 for load in loads]
