"""Times `deep_ep`'s throughput calls as a framework makes them, host work included.

    scripts/with-mps torchrun --nproc-per-node 8 examples/deep_ep_timing.py

A figure is the time per call in a loop: the slowest rank's median. Every result is checked first.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchrun_ranks import finish, parse_sizes, say, start

import deep_ep

HEAP_BYTES_PER_ELEMENT = 36  # Of a rank's tokens. It holds two results of up to 9 rows a token.
SCALED_COLUMNS = 128

# `ElasticBuffer`'s `do_expand` and `allow_multiple_reduction`.
FORMS = {
    "buffer": None,
    "elastic": (False, True),
    "expanded": (True, True),
    "expanded-single-reduction": (True, False),
}

Payload = Tensor | tuple[Tensor, Tensor]
Dispatch = Callable[[Payload], tuple[Payload, Any]]  # Gives the rows and a handle.
Combine = Callable[[Tensor, Any], Tensor]


class Batch:
    """Every rank's tokens, of small integers so that sums are exact in any order."""

    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self.rank, ranks = dist.get_rank(), dist.get_world_size()
        self.experts, self.local = options.experts, options.experts // ranks
        torch.manual_seed(0)
        shape = ranks, options.tokens
        self.all_ids = torch.rand(*shape, self.experts, device=device).topk(options.topk).indices
        self.all_x = torch.randint(-4, 5, (*shape, options.hidden), dtype=torch.int8, device=device)
        self.ids, self.x = self.all_ids[self.rank], self.all_x[self.rank].bfloat16()
        self.weights = torch.rand(self.ids.shape, device=device)

    @staticmethod
    def in_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.to(torch.float8_e4m3fn), x[:, ::SCALED_COLUMNS].float().contiguous()

    def rows(self, expanded: bool) -> Tensor:
        ids = self.all_ids - self.rank * self.local
        if not expanded:
            return self.all_x[((ids >= 0) & (ids < self.local)).any(2)].bfloat16()
        return torch.cat([self.all_x[(ids == one).any(2)] for one in range(self.local)]).bfloat16()

    def sums(self, expanded: bool) -> Tensor:
        """If the experts return their rows as they are."""
        owner_ranks = (self.ids if expanded else self.ids // self.local).sort().values
        return self.x * (1 + (owner_ranks.diff() != 0).sum(1, keepdim=True))


def through_buffer(buffer: deep_ep.Buffer, batch: Batch) -> tuple[Dispatch, Combine]:
    def dispatch(x: Payload) -> tuple[Payload, Any]:
        per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(
            batch.ids, batch.experts
        )
        got = buffer.dispatch(
            x, None, per_rank, per_node, in_rank, per_expert, batch.ids, batch.weights
        )
        return got[0], got[4]

    return dispatch, lambda x, handle: buffer.combine(x, handle)[0]


def through_elastic(buffer: Any, batch: Batch, expand: bool, sms: int) -> tuple[Dispatch, Combine]:
    def dispatch(x: Payload) -> tuple[Payload, Any]:
        got = buffer.dispatch(
            x, batch.ids, batch.weights, num_experts=batch.experts, num_sms=sms, do_expand=expand
        )
        return got[0], got[3]

    return dispatch, lambda x, handle: buffer.combine(x, handle)[0]


def microseconds(call: Callable[[], object], device: torch.device, loops: int, calls: int) -> float:
    times = []
    for _ in range(loops + 1):
        dist.barrier()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    slowest = torch.tensor(statistics.median(times[1:]))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return 1e6 * float(slowest) / calls


def same(found: Any, expected: Payload) -> bool:
    if isinstance(expected, tuple):
        return all(map(same, found, expected))
    return torch.equal(found.float(), expected.float())


def measure(form: str, batch: Batch, options: argparse.Namespace) -> bool:
    flags, heap_bytes = FORMS[form], HEAP_BYTES_PER_ELEMENT * batch.x.numel()
    expanded = flags is not None and flags[0]
    buffer: Any
    if flags is None:
        deep_ep.Buffer.set_num_sms(options.sms)
        buffer = deep_ep.Buffer(dist.group.WORLD, heap_bytes, explicitly_destroy=True)
        dispatch, combine = through_buffer(buffer, batch)
    else:
        buffer = deep_ep.ElasticBuffer(
            dist.group.WORLD,
            heap_bytes,
            num_max_tokens_per_rank=options.tokens,
            allow_multiple_reduction=flags[1],
            explicitly_destroy=True,
        )
        dispatch, combine = through_elastic(buffer, batch, expanded, options.sms)

    rows, fp8 = batch.rows(expanded), batch.in_fp8(batch.x)
    handle = dispatch(batch.x)[1]
    checks = [
        same(dispatch(fp8)[0], batch.in_fp8(rows)),
        same(dispatch(batch.x)[0], rows),
        same(combine(rows, handle), batch.sums(expanded)),
    ]
    calls: dict[str, Callable[[], object]] = {
        "FP8 dispatch": functools.partial(dispatch, fp8),
        "BF16 dispatch": functools.partial(dispatch, batch.x),
        "combine": functools.partial(combine, rows, handle),
    }
    figures = [
        f"{name} {microseconds(call, rows.device, options.loops, options.calls):.0f} µs"
        for name, call in calls.items()
    ]
    buffer.destroy()
    exact = torch.tensor(int(all(checks)))
    dist.all_reduce(exact, dist.ReduceOp.MIN)
    say(f"{form}: {', '.join(figures)}; {'exact' if exact else 'WRONG'}")
    return bool(exact)


def parse(device: torch.device) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = "tokens", "hidden", "experts", "topk", "sms", "loops", "calls"
    sizes = (4096, 7168, 256, 8, 16, 5, 20) if device.type == "cuda" else (64, 512, 16, 4, 2, 3, 3)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    return parse_sizes(parser, names, sizes)


def main() -> None:
    device = start()
    options = parse(device)
    batch = Batch(options, device)
    say(f"deep_ep {deep_ep.__version__}, {dist.get_world_size()} ranks on {device.type}")
    verdicts = [measure(form, batch, options) for form in options.forms]
    finish(all(verdicts))


if __name__ == "__main__":
    main()
