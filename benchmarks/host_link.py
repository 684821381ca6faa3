"""Sets both modes through pinned host memory against what `cudaMemcpyAsync` gets from that link.

    python benchmarks/host_link.py

It needs one GPU, and no MPS. The ranks are in this process and share the GPU's one link, so the
bytes are those of all ranks: every row leaves the GPU once and enters it once, and neither a rank's
rows for itself nor headers count. Low-latency calls run in turn, so their figures are one rank's.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace

import torch

import shuttle_ep
from shuttle_ep.cli.bench.command import Bench
from shuttle_ep.cli.bench.timing import copy_rate
from shuttle_ep.cli.common import display, ranks
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.workload import DECODE_TOKENS, Workload
from shuttle_ep.cli.report.copy_rates import through_host
from shuttle_ep.cli.report.document import describe_link, describe_round
from shuttle_ep.cli.report.links import Json, Link


def print_throughput(link: Json, above: list[str]) -> None:
    columns = ("Operation", "SMs", "Time, us", "MB each way", "GB/s each way", "Of the copy rate")
    rows = [
        (
            operation["operation"],
            str(point["sms"]),
            f"{point['microseconds']:,.0f}",
            f"{operation['bytes'] / 1e6:.1f}",
            f"{point['gb_per_second']:.1f}",
            f"{point['share']:.0%}",
        )
        for operation in link["operations"]
        for point in operation["points"]
    ]
    display.print_table(above, columns, rows, "Every result was verified.")


def print_round(found: Json) -> None:
    columns = ("Operation", "Send, us", "Receive, us", "kB each way", "Copying out, then in, us")
    rows = [
        (
            operation["operation"],
            f"{result['send_microseconds']:.1f}",
            f"{result['receive_microseconds']:.1f}",
            f"{operation['bytes'] / 1e3:,.1f}",
            f"{operation['copy_microseconds']:.1f}",
        )
        for operation, result in zip(found["operations"], found["bench"]["results"], strict=True)
    ]
    below = f"A round of FP8 dispatch and combine: {found['round_microseconds']:.1f} us"
    display.print_table(["", f"Low latency, tokens: {found['tokens']}"], columns, rows, below)


def run(arguments: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    sizes = {"ranks": 2, "tokens": 4096, "hidden": 7168, "experts": 256, "topk": 8, "repeats": 7}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--sms", type=int, nargs="+", default=[1, 2, 4, 8, 16], help="per rank")
    parser.add_argument("--only", choices=("throughput", "low-latency"))
    options = parser.parse_args(arguments)
    shape = options.tokens, options.hidden, options.experts, options.topk
    work = Workload(options.ranks, *shape, seed=0, load=None)
    local_ranks = ranks.in_one_process(work.ranks)
    link, copy = Link("node", "host", work.ranks), asdict(through_host(local_ranks))
    print(
        "cudaMemcpyAsync: {gb_per_second:.1f} GB/s each way with both busy; alone,"
        " {to_host_gb_per_second:.1f} to the host and {from_host_gb_per_second:.1f} from it;"
        " 8 bytes out and back in {round_trip_microseconds:.1f} us".format(**copy),
        flush=True,
    )
    memory_rate = copy_rate(local_ranks)
    bench = Bench(work, options.sms, options.repeats, False, None, as_json=True, headline=True)

    if options.only != "low-latency":
        os.environ["SHUTTLE_IN_TURN"] = "0"
        measured = bench.measure(local_ranks, memory_rate).as_json()
        above = [measured["hardware"], work.describe()]
        print_throughput(describe_link(link, copy, measured), above)
    if options.only != "throughput":
        os.environ["SHUTTLE_IN_TURN"] = "1"
        for tokens in (1, DECODE_TOKENS):
            small = replace(work, tokens=tokens)
            decode = replace(bench, workload=small, sms=None, max_tokens=DECODE_TOKENS)
            measured = decode.measure(local_ranks, memory_rate).as_json()
            print_round(describe_round(measured, [describe_link(link, copy, None)]))


def main() -> None:
    os.environ["SHUTTLE_PEER_ACCESS"] = "0"
    os.environ.setdefault("SHUTTLE_TIMEOUT", "10")
    # A kernel that waits must not hold up the one that it waits for.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = str(ranks.MAX_QUEUES)
    if not torch.cuda.is_available():
        sys.exit("This times a GPU's link and needs a GPU.")
    try:
        with torch.no_grad():
            run(None)
    except (shuttle_ep.Error, WrongResultError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
