"""Runs the examples as a user would, on the CPU and without a download."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.lengthy

EXAMPLES = Path(__file__).parents[3] / "examples"

# Seeded Granite only repeats its last token, whatever its experts do, and OLMoE is large.
GENERATE_WITH_A_TINY_MODEL = """
import huggingface_generate, moe_inputs, shuttle_ep

sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_experts": 12}
moe_inputs.CONFIGS["tiny"] = moe_inputs.CONFIGS[moe_inputs.OLMOE] | sizes
"""
SWAP_THE_WEIGHTS = """
combine = shuttle_ep.Communicator.low_latency_combine
shuttle_ep.Communicator.low_latency_combine = lambda comm, x, handle, weights, **options: combine(
    comm, x, handle, weights.flip(1), **options
)
"""


def run_script(cache, *arguments, status=0):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {
        "SHUTTLE_BACKEND": "cpu",
        "SHUTTLE_TIMEOUT": "120",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(cache),
        "PYTHONPATH": str(EXAMPLES),
    }
    result = subprocess.run(
        [*torchrun, *loopback, *arguments],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def run_example(cache, *arguments):
    script = EXAMPLES / "huggingface_moe.py"
    return run_script(cache, script, "--layers=2", "--tokens=64", *arguments)


def generate(folder, dtype, fault="", status=0):
    script = folder / "generate.py"
    script.write_text(f"{GENERATE_WITH_A_TINY_MODEL}{fault}huggingface_generate.main()")
    flags = ["--model=tiny", "--seeded", "--layers=2", "--new-tokens=12", f"--dtype={dtype}"]
    return run_script(folder, script, *flags, status=status)


def figures(output, label):
    """The numbers after `label` on its line."""
    (line,) = re.findall(rf"^ *{label}(.*)$", output, re.MULTILINE)
    return [float(number) for number in re.findall(r"\d+\.\d+(?:e[-+]\d+)?", line)]


def test_without_weights_it_says_so_and_matches_within_bf16_rounding(tmp_path):
    output = run_example(tmp_path)

    assert "cannot be had" in output
    assert "seeded weights" in output
    assert "2 layers of 32 experts, hidden 1024, intermediate 512, bfloat16, 2 ranks" in output
    _, relative, median, _ = figures(output, "expert-parallel")
    assert relative < 0.02
    assert median <= 2 * figures(output, "one process in FP32")[2]
    assert figures(output, "Layers on equal inputs")[0] < 0.01
    # The check is blind unless the experts move the logits by far more than it tolerates.
    _, tolerance = figures(output, "Logits, median token")
    assert figures(output, "experts switched off")[2] > 5 * tolerance


@pytest.mark.slow
def test_float32_matches_tightly(tmp_path):
    output = run_example(tmp_path, "--seeded", "--dtype=float32")

    assert "cannot be had" not in output
    _, _, median, _ = figures(output, "expert-parallel")
    assert median < 1e-5
    assert figures(output, "Layers on equal inputs")[0] < 1e-5


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_generation_gives_the_tokens_of_one_process(tmp_path, dtype):
    output = generate(tmp_path, dtype)

    first, second = re.findall(r"rank \d: '(.*)'", output)
    assert first != second
    assert len(set(first.split())) > 2
    if dtype == "float32":
        assert "Tokens: 24 of 24 are the one-process model's: ok" in output


def test_generation_fails_if_combine_is_wrong(tmp_path):
    output = generate(tmp_path, "bfloat16", SWAP_THE_WEIGHTS, status=1)

    assert re.search("Tokens: .*: FAILED", output), output


def test_the_decode_loop_matches_one_process_and_says_that_it_has_no_graph(tmp_path):
    output = run_script(tmp_path, EXAMPLES / "decode_loop.py")

    assert "on 2 ranks, with eager calls" in output
    assert figures(output, "Worst token against one process")[0] < 0.01


def test_the_training_layer_equals_the_one_on_all_to_all_and_is_timed_beside_it(tmp_path):
    printed = run_script(tmp_path, EXAMPLES / "training_layer.py", "--tokens=32", "--repeats=1")
    timed = re.findall(r"^(\w+).*: [\d.]+ ms, -?\d+% of it communicating", printed, re.MULTILINE)
    assert timed == ["ExpertParallel", "all_to_all_single"], printed
    assert 0 < float(re.search(r"differs by (\S+)", printed)[1]) < 2**-5


def test_deep_eps_calls_are_checked_and_timed_in_each_form(tmp_path):
    printed = run_script(tmp_path, EXAMPLES / "deep_ep_timing.py")
    line = r"^(\S+): FP8 dispatch \d+ µs, BF16 dispatch \d+ µs, combine \d+ µs; exact$"
    forms = re.findall(line, printed, re.MULTILINE)
    assert forms == ["buffer", "elastic", "expanded", "expanded-single-reduction"], printed


def test_hybrid_eps_calls_are_checked_and_timed_against_shuttles_own(tmp_path):
    flags = "--tokens", "16", "1", "--loops=1", "--calls=1"
    printed = run_script(tmp_path, EXAMPLES / "hybrid_ep_timing.py", *flags)
    line = r"^  (.+): shuttle_ep \d+ µs .* by map .* = [\d.]+ x, .* by ids .* = [\d.]+ x; exact$"
    dispatches = [f"{kind} dispatch" for kind in ("blocking", "non-blocking", "cached")]
    calls = [*dispatches, "combine", "combine with weights"]
    assert re.findall(line, printed, re.MULTILINE) == 2 * calls, printed
