"""Times the gated combine beside the GEMM that writes its rows, against one after the other.

    python benchmarks/gated_combine.py

It needs a GPU and Triton. All ranks are in this process and run in turn, so each has the whole GPU:
first every rank's GEMM and send, and then every rank's receive. A figure is that time over the
ranks. The gated pair also pays for zeroing its counters, and only its GEMM signals.
"""

import argparse
import contextlib
import functools
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from grouped_gemm import BLOCK_ROWS, STEP_BYTES, GroupedGemm
from torch import Tensor

import shuttle_ep
from shuttle_ep import Communicator, Gate, LowLatencyCombined, LowLatencyDispatched
from shuttle_ep.cli.common import display, ranks
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.replay import replayable
from shuttle_ep.cli.common.workload import Batch, Workload

OPERAND_TYPES = {"fp8": torch.float8_e4m3fn, "bf16": torch.bfloat16}
SERIAL = "GEMM, then combine"
WARM_UPS = 2
HEAD_START_CYCLES = 20_000_000
TOLERANCE = 2**-6  # Of the result's norm. The rows and their sum are each rounded to BF16.

Run = Callable[[], list[Tensor]]  # Queues all ranks' work, and gives their combined tokens, if any.


@dataclass(frozen=True)
class Split:
    """What a counter stands for, and the SMs of the pair."""

    signals: str
    send_sms: int
    gemm_sms: int


class Rank:
    def __init__(
        self, comm: Communicator, batch: Batch, got: LowLatencyDispatched, gemm: GroupedGemm
    ) -> None:
        self.comm, self.batch, self.gemm = comm, batch, gemm
        self._handle = got.handle
        self._counters = {signals: gemm.counters(signals) for signals in ("block", "expert")}
        self._side = torch.cuda.Stream() if comm.device.type == "cuda" else None

    def send(self, gate: Gate | None = None) -> LowLatencyCombined:
        return self.comm.low_latency_combine(
            self.gemm.out, self._handle, self.batch.weights, gate=gate, hook=True
        )

    def serial(self, sms: int) -> LowLatencyCombined:
        self.gemm.launch(sms)
        return self.send()

    def gated(self, split: Split) -> LowLatencyCombined:
        counters = self._counters[split.signals].zero_()
        with self._on_side_stream():
            self.signalling_gemm(split)
        target = self.gemm.target(split.signals, split.gemm_sms)
        block_rows = BLOCK_ROWS if split.signals == "block" else None
        sent = self.send(Gate(counters, target, block_rows, split.send_sms))
        if self._side is not None:
            torch.cuda.current_stream().wait_stream(self._side)
        return sent

    def signalling_gemm(self, split: Split) -> None:
        self.gemm.launch(split.gemm_sms, split.signals, self._counters[split.signals])

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        if self._side is None:
            yield
            return
        self._side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side):
            yield


def in_turn(
    everyone: list[Rank], work: Callable[[Rank], LowLatencyCombined | None]
) -> list[Tensor]:
    sent = [result for rank in everyone if (result := work(rank)) is not None]
    for result in sent:
        result.receive()
    return [result.x for result in sent]


def variants(everyone: list[Rank], options: argparse.Namespace, sms: int) -> dict[str, Run]:
    works: dict[str, Callable[[Rank], LowLatencyCombined | None]] = {
        f"GEMM alone, {sms} SMs": lambda rank: rank.gemm.launch(sms),
        SERIAL: lambda rank: rank.serial(sms),
    }
    for signals, choices in (("block", options.block_sms), ("expert", options.expert_sms)):
        for send_sms in choices:
            split = Split(signals, send_sms, sms - send_sms)
            alone = f"GEMM alone, signalling by {signals}, {split.gemm_sms} SMs"
            works[alone] = functools.partial(Rank.signalling_gemm, split=split)
            pair = f"gated by {signals}, {split.gemm_sms} + {send_sms} SMs"
            works[pair] = functools.partial(Rank.gated, split=split)
    return {name: functools.partial(in_turn, everyone, work) for name, work in works.items()}


def activations(rows: Tensor, weights: Tensor) -> Tensor:
    """The stand-in for the experts' first half: a token's channels, cut or repeated."""
    channels = torch.arange(weights.shape[2], device=rows.device) % rows.shape[-1]
    return rows[..., channels].to(weights.dtype)


def make_ranks(
    comms: list[Communicator], work: Workload, options: argparse.Namespace
) -> list[Rank]:
    """They share their weights, which at a model's size are many times the L2 cache."""
    device = comms[0].device
    torch.manual_seed(work.seed)
    shape = (work.experts // work.ranks, work.hidden, options.intermediate)
    weights = torch.randn(shape, device=device).to(OPERAND_TYPES[options.operands])
    batches = work.batches(torch.bfloat16, device)
    dispatched = [
        comm.low_latency_dispatch(
            batch.x.normal_(),
            batch.ids,
            num_experts=work.experts,
            max_tokens=work.tokens,
            hook=True,
        )
        for comm, batch in zip(comms, batches, strict=True)
    ]
    everyone = []
    for comm, batch, got in zip(comms, batches, dispatched, strict=True):
        got.receive()
        x = activations(got.x, weights)
        gemm = GroupedGemm(x, weights, got.x, got.counts, options.tile_columns)
        everyone.append(Rank(comm, batch, got, gemm))
    return everyone


def check_against_pytorch(everyone: list[Rank], results: list[Tensor]) -> None:
    weights = everyone[0].gemm.weights
    x = activations(torch.cat([rank.batch.x for rank in everyone]), weights).float()
    ids = torch.cat([rank.batch.ids for rank in everyone]) % len(weights)
    factors = torch.cat([rank.batch.weights for rank in everyone])
    wanted = x.new_zeros(len(x), weights.shape[1])
    for expert, matrix in enumerate(weights):
        wanted += (factors * (ids == expert)).sum(1, keepdim=True) * (x @ matrix.float().T)
    error = float(((torch.cat(results) - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
    if not error < TOLERANCE:
        raise WrongResultError(
            f"{SERIAL}: a token differs from PyTorch's by {error:.2g} of its norm"
        )


def sample(everyone: list[Rank], run: Run) -> tuple[float, list[Tensor]]:
    """Microseconds per rank on the device, which starts only when the host has queued all."""
    for doublings in range(8):
        for rank in everyone:  # A row that is sent too early then shows. This also flushes L2.
            rank.gemm.out.fill_(torch.nan)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(HEAD_START_CYCLES << doublings)
        start.record()
        results = run()
        end.record()
        held = not start.query()
        end.synchronize()
        for rank in everyone:
            rank.comm.synchronize()
        if held:
            return 1e3 * start.elapsed_time(end) / len(everyone), results
    raise RuntimeError("the host waits for the GPU in every call; unset CUDA_LAUNCH_BLOCKING")


def measure(everyone: list[Rank], runs: dict[str, Run], repeats: int) -> dict[str, list[float]]:
    """The variants alternate, so that a drift of the GPU's clock favours none."""
    wanted = [x.clone() for x in sample(everyone, runs[SERIAL])[1]]
    check_against_pytorch(everyone, wanted)
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(WARM_UPS + repeats):
        for name, run in runs.items():
            microseconds, results = sample(everyone, run)
            times[name].append(microseconds)
            if not all(map(torch.equal, results, wanted)):
                raise WrongResultError(f"{name}: the result is not the first serial one")
            for x in results:  # A replay writes to the same tensors.
                x.fill_(torch.nan)
    return {name: samples[WARM_UPS:] for name, samples in times.items()}


def report(above: list[str], times: dict[str, list[float]]) -> None:
    serial = statistics.median(times[SERIAL])
    rows = []
    for name, samples in times.items():
        median = statistics.median(samples)
        figures = (f"{figure:.1f}" for figure in (median, min(samples), max(samples)))
        rows.append((name, *figures, f"{median / serial:.3f}"))
    columns = ("Per rank", "Median, us", "Least", "Most", "x serial")
    display.print_table(above, columns, rows, "Every gated result equals the serial one.")


def parse(arguments: Sequence[str] | None, sms: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--ranks", type=int, default=8, help="all in this process")
    add("--tokens", type=int, default=128, help="per rank")
    add("--hidden", type=int, default=7168, help="the GEMM's N")
    add("--intermediate", type=int, default=2048, help="the GEMM's K")
    add("--experts", type=int, default=256, help="over all ranks")
    add("--topk", type=int, default=8, help="experts per token")
    add("--repeats", type=int, default=25, help="timings of each variant")
    add("--operands", choices=OPERAND_TYPES, default="fp8", help="of the GEMM")
    add("--tile-columns", type=int, choices=(128, 256), default=128, help="of the GEMM")
    add("--block-sms", type=int, nargs="*", default=[3], help="of a send gated by block")
    add("--expert-sms", type=int, nargs="*", default=[32], help="of a send gated by expert")
    add("--eager", action="store_true", help="queue the calls, instead of replaying CUDA graphs")
    options = parser.parse_args(arguments)
    if any(type(value) is int and value < 1 for value in vars(options).values()):
        parser.error("give sizes of at least 1")
    if options.experts % options.ranks or options.topk > options.experts:
        parser.error("the ranks must divide the experts, and top-k must not exceed them")
    if options.hidden % options.tile_columns or options.intermediate % STEP_BYTES:
        parser.error(f"--tile-columns must divide --hidden, and {STEP_BYTES} --intermediate")
    if not all(0 < send_sms < sms for send_sms in options.block_sms + options.expert_sms):
        parser.error(f"give a send from 1 to {sms - 1} SMs")
    return options


def run(arguments: Sequence[str] | None, sms: int) -> None:
    """`sms` are all of the device's."""
    options = parse(arguments, sms)
    sizes = options.ranks, options.tokens, options.hidden
    work = Workload(*sizes, options.experts, options.topk, seed=0, load=None)
    local_ranks = ranks.in_one_process(work.ranks)
    staging_bytes = shuttle_ep.staging_bytes(*sizes, work.topk, num_experts=work.experts)
    with local_ranks.connect([0] * work.ranks, staging_bytes) as comms:
        everyone = make_ranks(comms, work, options)
        runs = variants(everyone, options, sms)
        # Compiling or loading a kernel can wait for the device, so no gate may be waiting then.
        for name in sorted(runs, key=lambda name: name.startswith("gated")):
            runs[name]()
            local_ranks.synchronize()
        if not options.eager:
            runs = {name: replayable(local_ranks.device, one) for name, one in runs.items()}
        times = measure(everyone, runs, options.repeats)
    gemm = (
        f"GEMM: {options.operands.upper()} operands, K = {options.intermediate}, tiles of"
        f" {BLOCK_ROWS} x {options.tile_columns}; {'eager' if options.eager else 'CUDA graphs'}"
    )
    report([display.describe_hardware(local_ranks, work.ranks), work.describe(), gemm], times)


def main() -> None:
    os.environ["SHUTTLE_IN_TURN"] = "1"  # Else a rank would get only its share of the SMs.
    os.environ.setdefault("SHUTTLE_TIMEOUT", "10")
    # The GEMM must not queue behind the send that waits for it.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = str(ranks.MAX_QUEUES)
    if not torch.cuda.is_available():
        sys.exit("This times kernels and needs a GPU.")
    try:
        run(None, torch.cuda.get_device_properties().multi_processor_count)
    except (shuttle_ep.Error, WrongResultError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
