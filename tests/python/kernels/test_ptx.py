"""Every word that crosses ranks has system scope in the compiled kernels.

Device scope would do for ranks that share a GPU, so no run on one GPU can show that. These tests
read the PTX instead, and trace each instruction through its line information to the source.
"""

import functools
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
KERNELS = ROOT / "src/backend/cuda/kernels"
ATOMICS = Path("protocol/base/atomics.hpp")
NVCC = shutil.which("nvcc")

pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.skipif(NVCC is None, reason="needs nvcc on the PATH"),
    pytest.mark.skipif("config.getoption('backend') == 'cuda'", reason="runs with --backend cpu"),
]

POST, READ, COUNTER = "Signal::post", "Signal::read", "load_callers_counter"
INSTRUCTIONS = {
    POST: "st.release.sys",
    READ: "ld.acquire.sys",
    "RelaxedWord::write": "st.relaxed.sys",
    "RelaxedWord::read": "ld.relaxed.sys",
    "full_fence": "fence.sc.sys",
    COUNTER: "ld.acquire.sys",
}

# The signals that a kernel must post, and those it must read, as the calling statements name them.
# Only its own body counts: the functions for faults, which it calls, touch most signals too.
THROUGHPUT = {
    "assign": ("", ""),
    "balance": ("signals source", "signals"),
    "combine": ("signals filled done source", "signals filled freed done signal"),
    "combine_terms": ("signals filled done source", "signals filled freed done signal"),
    "deliver": ("done", "done"),
    "dispatch": ("signals filled source", "signals filled freed signal"),
    "layout": ("", ""),
    "list_experts": ("", ""),
    "plan": ("signals source planned", "signals"),
    "spread_weights": ("", ""),
}
LOW_LATENCY = {
    "combine_receive": ("", "sent sent_signal skipped_signal flag"),
    "combine_send": ("sent source", "delivered"),
    "connect_check": ("source", ""),
    "dispatch_receive": ("", "sent sent_signal skipped_signal flag"),
    "dispatch_send": ("sent source", "taken"),
    "gated_send": ("source awaited", "delivered"),
    "masks": ("sent_and_rejoins source", "delivered"),
    "membership": ("sent source", "sent sent_signal skipped_signal sent_and_rejoins"),
    "refuse": ("refused source", "delivered"),
}
MASKING = ("membership", "dispatch_send", "dispatch_receive", "combine_send", "combine_receive")
# By source file and stage. Compiling is slow, and the two for one node have all that is not in the
# kernels for several.
SIGNALS = {
    "across_nodes/throughput": THROUGHPUT,
    "across_nodes/low_latency": LOW_LATENCY,
    "one_node/balance": {"assign": ("", ""), "balance": ("posted", "posted")},
    "one_node/plan": {"plan": ("posted planned", "posted")},
    "one_node/masking": dict.fromkeys(MASKING, ("", "")),
}
# The smallest kernel that has all of INSTRUCTIONS but COUNTER, in a build with a planted fault.
PLANTED = "planted"
PLANTED_SOURCE = """
#include "backend/cuda/kernels/kernel.cuh"
namespace shuttle::cuda_backend {
SHUTTLE_KERNEL(shuttle_refuse, stage::Refuse, AcrossNodes)
}
"""

each_stage = pytest.mark.parametrize(
    ("source", "stage"), [(source, stage) for source in SIGNALS for stage in SIGNALS[source]]
)


@dataclass(frozen=True)
class Frame:
    path: Path
    line: int


@dataclass(frozen=True)
class Access:
    function: str  # One of INSTRUCTIONS.
    instruction: str  # Without its width and state space.
    caller: Frame
    routine: str  # The kernel, or a function that is not inlined.

    @property
    def sound(self):
        return self.instruction == INSTRUCTIONS[self.function]


@functools.cache
def code_of(path):
    """A source file without its comments."""
    return re.sub(r"//.*", "", path.read_text())


def definition(code, head, start=0, end=None):
    """The offsets of what begins with the pattern `head` and ends with its closing brace."""
    found = re.compile(head + r"[^;{]*\{").search(code, start, end or len(code))
    assert found, f"{ATOMICS} has nothing like {head}; update INSTRUCTIONS"
    depth, at = 1, found.end()
    while depth > 0:
        depth += {"{": 1, "}": -1}.get(code[at], 0)
        at += 1
    return found.start(), at


def functions_by_frame(atomics):
    """The function of INSTRUCTIONS that each line of that header belongs to, if any."""
    code = code_of(atomics)
    functions = {}
    for function in INSTRUCTIONS:
        owner, _, name = function.rpartition("::")
        within = definition(code, rf"\bstruct {owner}\b") if owner else ()
        offsets = definition(code, rf"\b(?:void|\w+_t) {name}\(", *within)
        first, last = (code.count("\n", 0, offset) + 1 for offset in offsets)
        functions |= {Frame(atomics, line): function for line in range(first, last + 1)}
    return functions


def words_of_statement(frame):
    lines = code_of(frame.path).split("\n")
    first = frame.line - 1
    while first > 0 and not lines[first - 1].endswith((";", "{", "}")):
        first -= 1
    return set(re.findall(r"\w+", " ".join(lines[first : frame.line])))


FILE = re.compile(r'^\s*\.file\s+(\d+) "(.*)"', re.MULTILINE)
ROUTINE = re.compile(r"^[.\w ]*\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)", re.MULTILINE)
LOCATION = re.compile(r"\s*\.loc\s+(\d+ \d+ \d+)(?:.*inlined_at (\d+ \d+ \d+))?")
MEMORY = re.compile(r"(?:^|[{;])\s*(?:@\S+\s+)?((?:ld|st|atom|red|fence|membar)\.[\w.:]+)")
PRIVATE = re.compile(r"\.(?:param|local|const)\b")
DETAIL = re.compile(r"\.(?:global|[bsu]\d+)\b")
KERNEL = re.compile(r"\bSHUTTLE_KERNEL\((\w+),\s*stage::(\w+)")
CALL = re.compile(r"\bcall(?:\.uni)?\s+(?:\([^)]*\),\s*)?([\w$]+)")


def memory_instructions(body, files):
    """Each one that other threads could see, with its inlined frames from the innermost out."""
    # `inlined_at` refers to the latest `.loc` of that place. But where a loop's test is repeated at
    # its end, only the innermost `.loc` is repeated, and means what it did the last time.
    stacks, stack, outers, previous = {}, (), {}, None
    for text in body.split("\n"):
        if location := LOCATION.match(text):
            place, outer = location.groups()
            file, line, _ = place.split()
            if outer in (None, previous) or outers.get(place) != outer:
                stacks[place] = (Frame(files[file], int(line)), *stacks.get(outer, ()))
            stack, outers[place], previous = stacks[place], outer, place
        else:
            for instruction in MEMORY.findall(text):
                if not PRIVATE.search(instruction):
                    yield DETAIL.sub("", instruction), stack


def accesses_by_kernel(ptx, atomics):
    """What each kernel, with the functions that it calls, does on behalf of INSTRUCTIONS."""
    files = {number: Path(path).resolve() for number, path in FILE.findall(ptx)}
    functions = functions_by_frame(atomics)
    # A routine runs to the next one's heading. Its definition follows its declaration, if any.
    _, *parts = ROUTINE.split(ptx)
    kinds, names = parts[0::3], parts[1::3]
    bodies = dict(zip(names, parts[2::3], strict=True))

    @functools.cache
    def own_accesses(name):
        found = set()
        for instruction, stack in memory_instructions(bodies[name], files):
            function = next((functions[frame] for frame in stack if frame in functions), None)
            if function is not None:
                outermost = max(at for at, frame in enumerate(stack) if frame.path == atomics)
                caller = stack[min(outermost + 1, len(stack) - 1)]
                found.add(Access(function, instruction, caller, name))
        return found

    def accesses(kernel):
        reached = [kernel]
        for name in reached:
            reached += set(CALL.findall(bodies[name])).intersection(bodies).difference(reached)
        return set().union(*map(own_accesses, reached))

    return {
        name: accesses(name) for kind, name in zip(kinds, names, strict=True) if kind == "entry"
    }


def stages_in(path):
    """The stage of each kernel that a source file defines, by the kernel's name."""
    return {
        kernel: re.sub(r"\B(?=[A-Z])", "_", stage).lower()
        for kernel, stage in KERNEL.findall(code_of(path))
    }


def compile_kernels(source, folder):
    """The accesses by stage and kernel, and the PTX."""
    unit, output = KERNELS / f"{source}.cu", folder / "kernels.ptx"
    command = [NVCC, "-ptx", "-lineinfo", "-arch=sm_90", "-std=c++20", "--expt-relaxed-constexpr"]
    command += [f"-I{ROOT / path}" for path in ("src", "include")]
    if source == PLANTED:
        unit = folder / "planted.cu"
        unit.write_text(PLANTED_SOURCE)
        command += [f"-I{ROOT / 'tests/cpp'}", '-DSHUTTLE_TEST_FAULTS="support/one_fault.hpp"']
        command += ['-DSHUTTLE_PLANTED_FAULT="device_scope_across_ranks"']
    command += [unit, "-o", output]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = accesses_by_kernel(output.read_text(), ROOT / "src" / ATOMICS)
    stages = stages_in(unit)
    assert set(stages) == set(kernels)
    by_stage = {}
    for kernel, stage in stages.items():
        by_stage.setdefault(stage, {})[kernel] = kernels[kernel]
    return by_stage, output.read_text()


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """All builds start at once, and a test waits only for its own."""
    executor = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    futures = {
        source: executor.submit(compile_kernels, source, tmp_path_factory.mktemp("ptx"))
        for source in (*SIGNALS, PLANTED)
    }
    yield lambda source: futures[source].result()
    executor.shutdown(cancel_futures=True)


@pytest.fixture
def kernels_of(compiled):
    return lambda source, stage: compiled(source)[0][stage]


@each_stage
def test_every_access_across_ranks_has_system_scope_and_its_order(kernels_of, source, stage):
    faults = [
        f"{kernel}: {access.function} at {access.caller.path}:{access.caller.line}"
        f" is {access.instruction}, not {INSTRUCTIONS[access.function]}"
        for kernel, accesses in kernels_of(source, stage).items()
        for access in accesses
        if not access.sound
    ]
    assert not faults, "\n".join(sorted(faults))


@each_stage
def test_each_kernel_posts_and_reads_its_signals(kernels_of, source, stage):
    for kernel, accesses in kernels_of(source, stage).items():
        own = [access for access in accesses if access.routine == kernel]
        for function, signals in zip((POST, READ), SIGNALS[source][stage], strict=True):
            callers = [access.caller for access in own if access.function == function]
            missing = set(signals.split()).difference(*map(words_of_statement, callers))
            assert not missing, f"{kernel} has no {function} of {sorted(missing)}"


@pytest.mark.parametrize("stage", ["dispatch", "combine", "combine_terms"])
def test_a_slots_credit_is_a_relaxed_store(kernels_of, stage):
    for accesses in kernels_of("across_nodes/throughput", stage).values():
        ways = {one.function for one in accesses if "freed" in words_of_statement(one.caller)}
        assert ways == {"RelaxedWord::write", READ}


def test_the_gated_send_acquires_its_counters_and_takes_no_memory_for_constant(compiled):
    stages, ptx = compiled("across_nodes/low_latency")
    ((kernel, accesses),) = stages["gated_send"].items()
    loads = {one.instruction for one in accesses if one.function == COUNTER}
    assert loads == {"ld.acquire.sys"}
    # Such a load may return what a row held before its counter came, whatever was acquired.
    _, *parts = ROUTINE.split(ptx)
    assert "ld.global.nc" not in dict(zip(parts[1::3], parts[2::3], strict=True))[kernel]


def test_device_scope_is_caught_in_every_kind_of_access(kernels_of):
    (accesses,) = kernels_of(PLANTED, "refuse").values()
    assert not any(access.sound for access in accesses)
    assert {(access.function, access.instruction) for access in accesses} == {
        (function, instruction.replace(".sys", ".gpu"))
        for function, instruction in INSTRUCTIONS.items()
        if function != COUNTER
    }


BRANCH = re.compile(r"\s*(@\S+\s+)?(?:bra(?:\.uni)?\s+([\w$]+)|ret;|exit;)")


def loads_of_the_bulk_buffer(ptx):
    """For each, whether a path with no fence leads from it to a bulk copy into shared memory."""
    (mover,) = [number for number, path in FILE.findall(ptx) if path.endswith("tma_mover.cuh")]
    lines = ptx.split("\n")
    labels = {text[:-1]: at for at, text in enumerate(lines) if text.endswith(":")}

    def reaches_a_copy(start):
        ahead, seen = [start], set()
        while ahead:
            at = ahead.pop()
            if at in seen or "fence.proxy.async.shared" in lines[at]:
                continue
            seen.add(at)
            if "cp.async.bulk.shared" in lines[at]:
                return True
            branch = BRANCH.match(lines[at])
            ahead += [at + 1] if branch is None or branch[1] else []
            ahead += [labels[branch[2]]] if branch and branch[2] else []
        return False

    file = None
    for at, text in enumerate(lines):
        if location := LOCATION.match(text):
            file = location[1].split()[0]
        elif file == mover and re.search(r"\bld\.(shared\.)?v4", text):
            yield reaches_a_copy(at)


def test_a_proxy_fence_lies_between_loads_from_shared_memory_and_its_next_bulk_copy(compiled):
    _, ptx = compiled("across_nodes/throughput")
    assert set(loads_of_the_bulk_buffer(ptx)) == {False}
    assert set(loads_of_the_bulk_buffer(ptx.replace("fence.proxy.async.shared", ""))) == {True}


def test_no_kernel_is_left_out():
    stages = {
        str(path.relative_to(KERNELS).with_suffix("")): set(stages_in(path).values())
        for path in KERNELS.rglob("*.cu")
    }
    assert all(stages[source] == set(SIGNALS[source]) for source in SIGNALS)
    assert set().union(*stages.values()) == {*THROUGHPUT, *LOW_LATENCY}
    by_hand = [path.stem for path in KERNELS.rglob("*.cu") if "__global__" in code_of(path)]
    assert not by_hand
