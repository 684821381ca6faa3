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
ATOMICS = Path("protocol/base/atomics.hpp")
NVCC = shutil.which("nvcc")

pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.skipif(NVCC is None, reason="needs nvcc on the PATH"),
    pytest.mark.skipif("config.getoption('backend') == 'cuda'", reason="runs with --backend cpu"),
]

POST, READ = "Signal::post", "Signal::read"
INSTRUCTIONS = {
    POST: "st.release.sys",
    READ: "ld.acquire.sys",
    "RelaxedWord::write": "st.relaxed.sys",
    "RelaxedWord::read": "ld.relaxed.sys",
    "full_fence": "fence.sc.sys",
}

# The signals that a kernel must post, and those it must read, as the calling statements name them.
# Only its own body counts: the functions for faults, which it calls, touch most signals too.
ACROSS_NODES = {
    "combine": ("signals filled freed done source", "signals filled freed done signal"),
    "deliver": ("done", "done"),
    "dispatch": ("signals filled freed source", "signals filled freed signal"),
    "connect_check": ("source", ""),
    "layout": ("", ""),
    "masks": ("sent_and_rejoins source", "delivered"),
    "plan": ("signals source planned", "signals"),
    "refuse": ("refused source", "delivered"),
    "spread": ("", ""),
    "low_latency/combine_receive": ("", "sent sent_signal skipped_signal flag"),
    "low_latency/combine_send": ("sent source", "delivered"),
    "low_latency/dispatch_receive": ("", "sent sent_signal skipped_signal flag"),
    "low_latency/dispatch_send": ("sent source", "taken"),
    "low_latency/membership": ("sent source", "sent sent_signal skipped_signal sent_and_rejoins"),
}
# Compiling is slow, and these have all that is not in the set above.
ONE_NODE = {"plan": ("posted planned", "posted"), "low_latency/masking": ("", "")}


@dataclass(frozen=True)
class Build:
    sources: tuple[str, ...]
    across_nodes: bool
    planted: bool = False


SIGNALS = {
    Build(tuple(ACROSS_NODES), True): ACROSS_NODES,
    Build(tuple(ONE_NODE), False): ONE_NODE,
}
PLANTED = Build(("refuse",), True, planted=True)  # The smallest that has all of INSTRUCTIONS.

each_source = pytest.mark.parametrize(
    ("build", "source"),
    [
        pytest.param(build, source, id=source + ("" if build.across_nodes else " on one node"))
        for build in SIGNALS
        for source in build.sources
    ],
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
KERNEL = re.compile(r"__global__[^;{]*?\b(shuttle_\w+)\(")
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


def path_of(source):
    return ROOT / "src/backend/cuda/kernels" / f"{source}.cu"


def compile_kernels(build, folder):
    """The accesses by source and kernel, and the PTX."""
    unit, output = folder / "kernels.cu", folder / "kernels.ptx"
    unit.write_text("".join(f'#include "{path_of(source)}"\n' for source in build.sources))
    command = [NVCC, "-ptx", "-lineinfo", "-arch=sm_90", "-std=c++20", "--expt-relaxed-constexpr"]
    command += ["-DSHUTTLE_ACROSS_NODES"] if build.across_nodes else []
    command += [f"-I{ROOT / path}" for path in ("src", "include")]
    if build.planted:
        command += [f"-I{ROOT / 'tests/cpp'}", '-DSHUTTLE_TEST_FAULTS="support/one_fault.hpp"']
        command += ['-DSHUTTLE_PLANTED_FAULT="device_scope_across_ranks"']
    command += [unit, "-o", output]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = accesses_by_kernel(output.read_text(), ROOT / "src" / ATOMICS)
    by_source = {
        source: {name: kernels[name] for name in KERNEL.findall(code_of(path_of(source)))}
        for source in build.sources
    }
    assert all(by_source.values())
    assert set().union(*by_source.values()) == set(kernels)
    return by_source, output.read_text()


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """All builds start at once, and a test waits only for its own."""
    executor = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    futures = {
        build: executor.submit(compile_kernels, build, tmp_path_factory.mktemp("ptx"))
        for build in (*SIGNALS, PLANTED)
    }
    yield lambda build: futures[build].result()
    executor.shutdown(cancel_futures=True)


@pytest.fixture
def kernels_of(compiled):
    return lambda build, source: compiled(build)[0][source]


@each_source
def test_every_access_across_ranks_has_system_scope_and_its_order(kernels_of, build, source):
    faults = [
        f"{kernel}: {access.function} at {access.caller.path}:{access.caller.line}"
        f" is {access.instruction}, not {INSTRUCTIONS[access.function]}"
        for kernel, accesses in kernels_of(build, source).items()
        for access in accesses
        if not access.sound
    ]
    assert not faults, "\n".join(sorted(faults))


@each_source
def test_each_kernel_posts_and_reads_its_signals(kernels_of, build, source):
    for kernel, accesses in kernels_of(build, source).items():
        own = [access for access in accesses if access.routine == kernel]
        for function, signals in zip((POST, READ), SIGNALS[build][source], strict=True):
            callers = [access.caller for access in own if access.function == function]
            missing = set(signals.split()).difference(*map(words_of_statement, callers))
            assert not missing, f"{kernel} has no {function} of {sorted(missing)}"


def test_device_scope_is_caught_in_every_kind_of_access(kernels_of):
    (accesses,) = kernels_of(PLANTED, "refuse").values()
    assert not any(access.sound for access in accesses)
    assert {(access.function, access.instruction) for access in accesses} == {
        (function, instruction.replace(".sys", ".gpu"))
        for function, instruction in INSTRUCTIONS.items()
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
    _, ptx = compiled(Build(tuple(ACROSS_NODES), True))
    assert set(loads_of_the_bulk_buffer(ptx)) == {False}
    assert set(loads_of_the_bulk_buffer(ptx.replace("fence.proxy.async.shared", ""))) == {True}


def test_no_kernel_is_left_out():
    folder = ROOT / "src/backend/cuda/kernels"
    sources = [path for path in folder.rglob("*.cu") if "__global__" in code_of(path)]
    names = {str(path.relative_to(folder).with_suffix("")) for path in sources}
    assert names == {*ACROSS_NODES, *ONE_NODE, "add_parts"}  # That one never leaves its rank.
