"""Parses the command line and starts the ranks."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from os.path import expanduser
from typing import NoReturn

import torch

import shuttle_ep
from shuttle_ep import _native
from shuttle_ep._error import BadArgumentError
from shuttle_ep._startup import uses_cuda
from shuttle_ep.cli.bench import command as bench
from shuttle_ep.cli.bench.expert_load.reader import read_expert_load
from shuttle_ep.cli.bench.layer.command import LayerBench
from shuttle_ep.cli.bench.layer.models import GROUP_SIZE, MODELS
from shuttle_ep.cli.bench.plot.command import plotted
from shuttle_ep.cli.check import command as check
from shuttle_ep.cli.common import ranks
from shuttle_ep.cli.common.errors import UsageError, WrongResultError
from shuttle_ep.cli.common.workload import DECODE_TOKENS, SCALE_GROUP, Workload
from shuttle_ep.cli.doctor.command import doctor
from shuttle_ep.cli.inspect.command import inspect
from shuttle_ep.cli.report.command import report
from shuttle_ep.cli.report.steps import Plan
from shuttle_ep.cli.soak.kills import Kills
from shuttle_ep.cli.soak.rounds import Rounds

# Where a flag is not given: ranks, tokens, hidden size, experts and top-k.
_DEFAULTS = {
    ("check", "cpu"): (4, 256, 1024, 32, 4),
    ("check", "cuda"): (4, 1024, 7168, 256, 8),
    ("bench", "cpu"): (2, 1024, 7168, 256, 8),
    ("bench", "cuda"): (8, 4096, 7168, 256, 8),
}
_CPU_LAYER_TOKENS = 64
_REPORT_TOKENS_OF_ALL = 1 << 18  # Each rank holds every rank's batch, for its reference.
_SOAK_RANKS = 4
_SOAK_COUNTS = (10_000, 1000, 10)  # Low-latency rounds, throughput rounds and kills.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse repeats some arguments as they are, and the terminal must not act on them."""
        super().error("".join(one if one.isprintable() else ascii(one)[1:-1] for one in message))


def _within(least: int, most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return int(text)

    return integer


def _parser() -> argparse.ArgumentParser:
    shared = _Parser(add_help=False)
    add = shared.add_argument
    add("--ranks", type=_within(1, _native.MAX_RANKS), help="ranks to start; omit under torchrun")
    add("--tokens", type=_within(1, _native.MAX_TOKENS), nargs="+", help="per rank; a run for each")
    add("--hidden", type=_within(16, 1 << 24), help="hidden size, a multiple of 16 (--model: 8)")
    add("--experts", type=_within(1, _native.MAX_EXPERTS), help="experts over all ranks")
    add("--topk", type=_within(1, _native.MAX_TOPK), help="experts per token")
    add("--seed", type=_within(0, 2**31 - 1), default=0, help="for values and routing")
    # The shell leaves a ~ alone in quotes and after --flag=.
    add("--expert-load", type=expanduser, metavar="CSV", help="route in proportion to these loads")
    add("--layer", help="the layer to use, as that file labels it (default: its first)")

    parser = _Parser(
        prog="shuttle-ep",
        description="Checks and times Shuttle's dispatch and combine. It uses the GPU if there is"
        " one; SHUTTLE_BACKEND=cpu|cuda overrides that. Nodes are the hosts, or blocks of"
        " SHUTTLE_RANKS_PER_NODE ranks; SHUTTLE_TOPOLOGY, SHUTTLE_NETWORK and SHUTTLE_EAGER choose"
        " how they talk.",
    )
    parser.add_argument("--version", action="version", version=shuttle_ep.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", parents=[shared], help="verify round trips element by element")
    add = commands.add_parser("bench", parents=[shared], help="time against the floor").add_argument
    add("--sms", type=_within(1, 1024), nargs="+", help="SMs per rank (on the CPU, threads)")
    add("--repeats", type=_within(1, 10**6), default=15, help="timings to take the median of")
    add("--expert-major", action="store_true", help="time expert-major output, aligned to 128")
    add("--folded", action="store_true", help="time the kernels of all ranks in one process")
    add("--in-step", action="store_true", help="time the kernels of a process per rank")
    add(
        "--low-latency",
        action="store_true",
        help=f"time the low-latency mode, by default with {DECODE_TOKENS} tokens",
    )
    add(
        "--in-turn",
        action="store_true",
        help="time the low-latency kernels of all ranks, one after another in one process",
    )
    add(
        "--max-tokens",
        type=_within(1, _native.MAX_LOW_LATENCY_TOKENS),
        help=f"the low-latency capacity per rank (default: --tokens, and at least {DECODE_TOKENS})",
    )
    add("--masks", action="store_true", help="time low-latency calls that can mask lost ranks")
    add(
        "--model",
        choices=MODELS,
        nargs="+",
        help="time a whole layer of these models' sizes against its experts alone",
    )
    add("--intermediate", type=_within(8, 1 << 24), help="with --model, an expert's inner size")
    add(
        "--replicas",
        type=_within(0, _native.MAX_EXPERTS - 1),
        metavar="N",
        help="with --model, balance the layer with this many spare expert slots on each rank",
    )
    add("--json", action="store_true", help="print a line of JSON instead of each table")
    add("--plot", type=expanduser, metavar="PATH", help="also draw the runs: .png, .svg or .pdf")

    add = commands.add_parser(
        "doctor",
        help="show the hardware, the paths between ranks, and what is wrong with them",
        description="Looks at each rank's host, and starts up as a communicator would. By default"
        " it starts a rank for each GPU, or two on the CPU. The exit status is 1 if something keeps"
        " Shuttle from working.",
    ).add_argument
    add("--ranks", type=_within(1, _native.MAX_RANKS), help="ranks to start; omit under torchrun")

    add = commands.add_parser(
        "report",
        parents=[shared],
        help="run doctor, check and the main benchmarks, and write a page about this machine",
        description="Writes one HTML page, and JSON beside it. By default it starts a rank for each"
        " GPU, or two on the CPU. The exit status is 1 if a step fails or runs out of time.",
    ).add_argument
    add(
        "--output",
        type=expanduser,
        default="shuttle-report.html",
        metavar="PATH",
        help="the page (default: %(default)s); the JSON's name ends in .json instead",
    )
    add("--sms", type=_within(1, 1024), nargs="+", help="SMs per rank to try (on the CPU, threads)")
    add("--repeats", type=_within(1, 10**6), default=5, help="timings to take the median of")
    add(
        "--time-limit",
        type=_within(1, 10**6),
        default=270,
        metavar="SECONDS",
        help="for all steps together (default: %(default)s)",
    )
    add(
        "--keep-names",
        action="store_true",
        help="keep host names, user names, paths, addresses and UUIDs in the report",
    )

    add = commands.add_parser(
        "soak",
        help="verify many rounds of changing shapes, and kill ranks at random",
        description="Runs the parts whose counts are given. With none, it runs {:,} low-latency"
        " rounds, {:,} throughput rounds and {} kills.".format(*_SOAK_COUNTS),
    ).add_argument
    add("--ranks", type=_within(1, _native.MAX_RANKS), help="ranks to start; omit under torchrun")
    count = _within(1, 10**12)
    add("--low-latency-rounds", type=count, metavar="N", help="on a GPU, in CUDA graphs")
    add("--throughput-rounds", type=count, metavar="N", help="in both orders, heap and window")
    add("--kills", type=count, metavar="N", help="of one rank each; always on the CPU")
    add("--seed", type=_within(0, 2**31 - 1), default=0, help="for shapes, values and routing")

    add = commands.add_parser(
        "inspect",
        help="say from the ranks' dumps who diverged, is missing, is blamed or straggled",
        description="Ranks that fail write dumps to SHUTTLE_DUMP_DIR, and comm.dump() gives one at"
        " any time. A folder stands for its shuttle-*.json or, if it has none, all its *.json.",
    ).add_argument
    add("paths", type=expanduser, nargs="+", metavar="PATH", help="a dump, or a folder of them")
    return parser


def _workloads(options: argparse.Namespace, defaults: Sequence[int]) -> list[Workload]:
    count, tokens, hidden, experts, topk = defaults
    sizes = options.tokens or [tokens]
    load = None
    if options.expert_load is not None:
        load = read_expert_load(options.expert_load, options.layer, options.experts)
        experts = len(load.loads)
        if options.experts not in (None, experts):
            raise UsageError(
                f"--experts is {options.experts} but the file has {experts}; leave the flag out"
            )
    elif options.layer is not None:
        raise UsageError("--layer picks a layer of a file; pass --expert-load with it")

    experts = options.experts or experts
    choices = experts if load is None else sum(value > 0 for value in load.loads)
    topk = options.topk or min(topk, choices)
    if topk > choices:
        raise UsageError(f"--topk is {topk} but only {choices} experts can be chosen; lower it")
    hidden = options.hidden or hidden
    # A row is a multiple of 16 bytes, and only a layer's are never FP8.
    narrowest, multiple = ("BF16", 8) if getattr(options, "model", None) else ("FP8", 16)
    if hidden % multiple != 0:
        raise UsageError(f"--hidden is {hidden}; {narrowest} rows need a multiple of {multiple}")
    count = ranks.count(options.ranks, count)
    return [Workload(count, size, hidden, experts, topk, options.seed, load) for size in sizes]


def _max_tokens(options: argparse.Namespace, work: Workload) -> int:
    """The low-latency capacity, if the flags suit that mode."""
    if options.folded:
        raise UsageError("--folded is for the throughput mode; pass only --in-turn for low latency")
    if options.expert_major:
        raise UsageError("low-latency rows are always packed by expert; leave --expert-major out")
    if work.hidden % SCALE_GROUP != 0:
        raise UsageError(f"--hidden is {work.hidden}; FP8 scales need a multiple of {SCALE_GROUP}")
    for flag, value, most in (
        ("--tokens", work.tokens, _native.MAX_LOW_LATENCY_TOKENS),
        ("--hidden", work.hidden, _native.MAX_LOW_LATENCY_HIDDEN),
    ):
        if value > most:
            raise UsageError(f"{flag} is {value} but the low-latency mode takes {most}; lower it")
    max_tokens: int = options.max_tokens or max(DECODE_TOKENS, work.tokens)
    if max_tokens < work.tokens:
        raise UsageError(
            f"--max-tokens is {max_tokens} but each rank has {work.tokens}; lower --tokens"
        )
    return max_tokens


def _bench(options: argparse.Namespace, work: Workload, low_latency: bool) -> bench.Bench:
    return bench.Bench(
        work,
        options.sms,
        options.repeats,
        options.expert_major,
        _max_tokens(options, work) if low_latency else None,
        options.json,
        options.in_step,
        options.masks,
    )


def _layer_benches(options: argparse.Namespace, backend: str) -> list[LayerBench]:
    methods = ("folded", "in_step", "low_latency", "in_turn")
    for name in (*methods, "expert_major", "max_tokens", "masks", "plot"):
        if getattr(options, name) not in (None, False):
            raise UsageError(f"--model times a whole layer; leave --{name.replace('_', '-')} out")
    if (options.intermediate or 0) % 8 != 0:
        raise UsageError(f"--intermediate is {options.intermediate}; pass a multiple of 8")
    on_gpu = backend == "cuda"
    count = ranks.count(options.ranks, torch.cuda.device_count() if on_gpu else 1)
    replicas, benches = options.replicas or 0, []
    for name in options.model:
        model = MODELS[name]
        tokens = model.tokens if on_gpu else _CPU_LAYER_TOKENS
        experts = model.experts // GROUP_SIZE * count
        inner = options.intermediate or model.intermediate
        for work in _workloads(options, (count, tokens, model.hidden, experts, model.topk)):
            if work.experts < count:
                raise UsageError(f"{count} ranks cannot share {work.experts} experts; start fewer")
            most = max(_native.MAX_EXPERTS // count - -(-work.experts // count), 0)
            if replicas > most:
                raise UsageError(
                    f"--replicas is {replicas}, but the experts and slots of all ranks may be at"
                    f" most {_native.MAX_EXPERTS}; lower it to {most}"
                )
            benches.append(
                LayerBench(name, work, inner, options.sms, options.repeats, options.json, replicas)
            )
    return benches


def _report(options: argparse.Namespace, backend: str) -> int:
    if len(options.tokens or ()) > 1:
        raise UsageError("a report has one batch size; pass one number to --tokens")
    count = ranks.count(options.ranks, torch.cuda.device_count() if backend == "cuda" else 2)

    def workload(command: str) -> Workload:
        _, tokens, hidden, experts, topk = _DEFAULTS[command, backend]
        tokens = min(tokens, _REPORT_TOKENS_OF_ALL // count)
        return _workloads(options, (count, tokens, hidden, max(experts, count), topk))[0]

    timed, most = workload("bench"), _native.MAX_LOW_LATENCY_HIDDEN
    if timed.hidden % SCALE_GROUP != 0 or timed.hidden > most:
        raise UsageError(
            f"--hidden is {timed.hidden}; pass a multiple of {SCALE_GROUP} up to {most}"
        )
    plan = Plan(workload("check"), timed, sorted(set(options.sms or ())), options.repeats)
    return report(plan, options.output, options.time_limit, options.keep_names)


def _soak(options: argparse.Namespace) -> int:
    count = ranks.count(options.ranks, _SOAK_RANKS)
    can_kill = count > 1 and not ranks.under_torchrun()
    if options.kills and not can_kill:
        raise UsageError("--kills starts its own ranks; pass --ranks 2 or more, without torchrun")
    given = (options.low_latency_rounds, options.throughput_rounds, options.kills)
    low_latency, throughput, kills = (n or 0 for n in given) if any(given) else _SOAK_COUNTS
    if low_latency or throughput:
        status = ranks.run(Rounds(low_latency, throughput, count, options.seed), count)
        if status != 0:
            return status
    if kills and can_kill:
        Kills(count, options.seed).run(kills)
        print("Nothing was wrong, hung or leaked.")
    return 0


def _run(options: argparse.Namespace) -> int:
    if options.command == "inspect":
        return inspect(options.paths)
    if options.command == "doctor":
        return doctor(options.ranks)
    backend = "cuda" if uses_cuda() else "cpu"
    if options.command == "soak":
        return _soak(options)
    if options.command == "report":
        return _report(options, backend)
    if options.command == "check":
        works = _workloads(options, _DEFAULTS["check", backend])
        return ranks.run(ranks.Series([check.Check(work) for work in works]), works[0].ranks)

    if options.model:
        layers = _layer_benches(options, backend)
        return ranks.run(ranks.Series([*layers]), layers[0].workload.ranks)
    if options.intermediate is not None:
        raise UsageError("--intermediate is a size of a layer's experts; pass --model with it")
    if options.replicas is not None:
        raise UsageError("--replicas balances a layer's experts; pass --model with it")
    low_latency = options.low_latency or options.in_turn
    if options.max_tokens is not None and not low_latency:
        raise UsageError("--max-tokens is the low-latency capacity; pass --low-latency with it")
    if options.masks and not low_latency:
        raise UsageError("only low-latency calls have masks; pass --low-latency with --masks")
    if options.in_step and (low_latency or options.folded):
        raise UsageError("--in-step is for the throughput mode with a process per rank; drop it")
    if options.in_step and backend == "cpu":
        raise UsageError("--in-step times kernels and needs a GPU; leave it out")
    count, tokens, *shape = _DEFAULTS["bench", backend]
    works = _workloads(options, (count, DECODE_TOKENS if low_latency else tokens, *shape))
    benches = [_bench(options, work, low_latency) for work in works]
    job = ranks.Series([*benches]) if options.plot is None else plotted(benches, options.plot)
    if options.folded or options.in_turn:
        return ranks.run_folded(job, works[0].ranks, options.in_turn)
    return ranks.run(job, works[0].ranks)


@contextlib.contextmanager
def _environment(options: argparse.Namespace) -> Iterator[None]:
    """Sets the variables of one run. They would be wrong for a later one in this process."""
    # Nothing compiles. In a report, the error that names a rank should come before a step's limit.
    timeout = "45" if options.command == "report" else "120"
    variables = {"SHUTTLE_TIMEOUT": os.environ.get("SHUTTLE_TIMEOUT", timeout)}
    if options.command == "bench" and (options.folded or options.in_turn):
        # Each rank's stream needs a hardware queue to itself, or a kernel that waits can hold up
        # the one that it waits for. CUDA reads this only when it starts, so a run in turn must
        # also set it, for a folded one that may follow.
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = str(ranks.MAX_QUEUES)
        # Ranks that never run at the same time may each take every SM.
        variables["SHUTTLE_IN_TURN"] = "1" if options.in_turn else "0"
    if options.command == "bench" and options.model:
        variables |= ranks.mps_shares(options.ranks)
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with _environment(options):
            return _run(options)
    except (UsageError, BadArgumentError, shuttle_ep.Error) as error:
        print(f"shuttle-ep: {str(error).removeprefix('shuttle: ')}", file=sys.stderr)
        return 2
    except WrongResultError as error:
        print(f"shuttle-ep: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
