"""Times `HybridEPBuffer`'s calls against `shuttle_ep`'s own for the same rows, host work included.

    scripts/with-mps torchrun --nproc-per-node 8 examples/hybrid_ep_timing.py --tokens 4096 128

Both have the same SMs and no heap. A figure is the slowest rank's time per call in a loop: the
median of loops that alternate between the two, and their range. Every result is checked first.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from deep_ep_timing import Batch, microseconds
from torch import Tensor
from torchrun_ranks import finish, parse_sizes, say, start

import deep_ep
import shuttle_ep

OWN = "shuttle_ep"


@dataclass(frozen=True)
class Call:
    run: Callable[[], tuple[Any, ...]]
    wanted: tuple[Tensor, ...]  # Its first results.

    def is_exact(self) -> bool:
        return all(map(torch.equal, self.run(), self.wanted))


class Rows:
    """What a rank's experts get, and what comes back if they return it as it is."""

    def __init__(self, batch: Batch) -> None:
        self.x, self.sums = batch.rows(expanded=True), batch.sums(expanded=True)
        # Every rank knows every weight, since it follows from the expert and the token.
        tokens = torch.arange(len(batch.x), device=batch.x.device)[:, None]
        all_weights = (1 + batch.all_ids + tokens * batch.experts).float()
        mine = range(batch.rank * batch.local, (batch.rank + 1) * batch.local)
        self.weights = torch.cat([all_weights[batch.all_ids == expert] for expert in mine])
        self.token_weights = all_weights[batch.rank]


def through_shuttle_ep(
    comm: shuttle_ep.Communicator, batch: Batch, rows: Rows, sms: int | None
) -> dict[str, Call]:
    def dispatch(**options: Any) -> tuple[Any, ...]:
        got = comm.dispatch(
            batch.x,
            batch.ids,
            rows.token_weights,
            num_experts=batch.experts,
            expert_major=True,
            sms=sms,
            **options,
        )
        return got.x, got.weights, got.handle

    def combine(weights: Tensor | None) -> tuple[Any, ...]:
        got = comm.combine(rows.x, handle, weights, sms=sms)
        return got.x, got.weights

    handle = dispatch()[-1]
    return {
        "blocking dispatch": Call(dispatch, (rows.x, rows.weights)),
        "non-blocking dispatch": Call(
            functools.partial(dispatch, max_rows=len(rows.x), overflow="drop"),
            (rows.x, rows.weights),
        ),
        "cached dispatch": Call(
            lambda: (comm.dispatch(batch.x, handle=handle, sms=sms).x,), (rows.x,)
        ),
        "combine": Call(lambda: combine(None), (rows.sums,)),
        "combine with weights": Call(
            lambda: combine(rows.weights), (rows.sums, rows.token_weights)
        ),
    }


def through_hybrid_ep(
    buffer: deep_ep.HybridEPBuffer, batch: Batch, rows: Rows, by_map: bool
) -> dict[str, Call]:
    """Megatron-Core sends a routing map and dense weights."""
    probs = rows.weights.new_zeros(len(batch.x), batch.experts)
    probs.scatter_(1, batch.ids, rows.token_weights)
    routing: dict[str, Any] = {"routing_map": probs != 0, "probs": probs}
    if not by_map:
        routing = {
            "topk_idx": batch.ids,
            "topk_weights": rows.token_weights,
            "num_of_experts": batch.experts,
        }
    dispatch = functools.partial(buffer.dispatch_with_permute, hidden=batch.x)
    handle, count = dispatch(**routing)[-1], len(rows.x)
    combine = functools.partial(buffer.combine_with_unpermute, hidden=rows.x, handle=handle)
    return {
        "blocking dispatch": Call(lambda: dispatch(**routing), (rows.x, rows.weights)),
        "non-blocking dispatch": Call(
            lambda: dispatch(**routing, num_permuted_tokens=count, non_blocking=True),
            (rows.x, rows.weights),
        ),
        "cached dispatch": Call(
            lambda: dispatch(handle=handle, num_permuted_tokens=count), (rows.x,)
        ),
        "combine": Call(combine, (rows.sums,)),
        "combine with weights": Call(lambda: combine(probs=rows.weights), (rows.sums, probs)),
    }


def compare(
    name: str, calls: dict[str, Call], device: torch.device, options: argparse.Namespace
) -> bool:
    checks = [call.is_exact() for call in calls.values()]  # Every rank must make every call.
    exact = torch.tensor(int(all(checks)))
    dist.all_reduce(exact, dist.ReduceOp.MIN)
    times: dict[str, list[float]] = {api: [] for api in calls}
    for _ in range(options.loops):
        for api, call in calls.items():
            times[api].append(microseconds(call.run, device, 1, options.calls))
    figures = []
    for api, samples in times.items():
        median = statistics.median(samples)
        ratio = "" if api == OWN else f" = {median / statistics.median(times[OWN]):.2f} x"
        figures.append(f"{api} {median:.0f} µs ({min(samples):.0f}-{max(samples):.0f}){ratio}")
    say(f"  {name}: {', '.join(figures)}; {'exact' if exact else 'WRONG'}")
    return bool(exact)


def parse(device: torch.device) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = "hidden", "experts", "topk", "sms", "loops", "calls"
    sizes = (7168, 256, 8, 16, 5, 10) if device.type == "cuda" else (512, 16, 4, 1, 3, 3)
    tokens = [4096, 128] if device.type == "cuda" else [64]
    parser.add_argument("--tokens", type=int, nargs="+", default=tokens, help="a run for each")
    options = parse_sizes(parser, names, sizes)
    if min(options.tokens) < 1:
        parser.error("give sizes of at least 1")
    return options


def main() -> None:
    device = start()
    options = parse(device)
    group, ranks = dist.group.WORLD, dist.get_world_size()
    sms = options.sms if device.type == "cuda" else None  # On the CPU, HybridEP takes no threads.
    sizes = options.hidden, max(options.tokens), options.experts // ranks
    buffer = deep_ep.HybridEPBuffer(
        group, *sizes, num_sms_dispatch_api=sms, num_sms_combine_api=sms
    )
    verdicts = []
    with shuttle_ep.Communicator(group, heap_bytes=0) as comm:
        for tokens in options.tokens:
            say(f"{ranks} ranks on {device.type}, {tokens} tokens each")
            batch = Batch(argparse.Namespace(**vars(options) | {"tokens": tokens}), device)
            rows = Rows(batch)
            apis = {
                OWN: through_shuttle_ep(comm, batch, rows, sms),
                "HybridEP by map": through_hybrid_ep(buffer, batch, rows, by_map=True),
                "HybridEP by ids": through_hybrid_ep(buffer, batch, rows, by_map=False),
            }
            for name in apis[OWN]:
                calls = {api: of_api[name] for api, of_api in apis.items()}
                verdicts.append(compare(name, calls, device, options))
    finish(all(verdicts))


if __name__ == "__main__":
    main()
