"""`benchmarks/gated_combine.py` as far as it runs on the CPU, with Triton's interpreter."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.lengthy

ROOT = Path(__file__).parents[3]

# Triton chooses its interpreter when it is imported, so this needs a process of its own. Every
# expert has 80 rows, which are two blocks. In the second run only the gated pair leaves a row out.
SCRIPT = """
import sys
sys.path.insert(0, "benchmarks")
from gated_combine import Rank, run
from tests.python.cli.test_nodes import pretend_gpu

def leave_a_row_unwritten(rank, split, gemm=Rank.signalling_gemm):
    gemm(rank, split)
    rank.gemm.out[0, 70] = float("nan")

flags = "--ranks 2 --tokens 40 --hidden 128 --intermediate 128 --experts 2 --topk 2 --repeats 1"
flags += " --block-sms 1 --expert-sms 1"
with pretend_gpu():
    run(flags.split(), sms=4)
    Rank.signalling_gemm = leave_a_row_unwritten
    run(flags.split(), sms=4)
"""


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_both_gates_open_with_the_serial_result_and_a_stale_row_is_noticed():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1", "SHUTTLE_TIMEOUT": "10", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    pairs = re.findall(r"gated by (\w+), 3 \+ 1 SMs +[\d.]+", done.stdout)
    assert pairs == ["block", "expert"], done.stdout + done.stderr
    assert "gated by block, 3 + 1 SMs: the result is not the first serial one" in done.stderr
