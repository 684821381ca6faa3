"""Times one layer's forward and backward through `ExpertParallel`, and on `all_to_all_single`.

    torchrun --nproc-per-node 8 examples/training_layer.py

Both layers have the same experts and routing, and their results and gradients are compared. What
a layer takes beyond its experts alone counts as communication, its permutations included.

NCCL refuses ranks that share a GPU. There the second layer is only the reference, and is not timed.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrun_ranks import finish, parse_sizes, say, sms_per_call, start

import shuttle_ep

TOLERANCE = 2**-5  # Of each token's norm. The layers round to BF16 at different steps.

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, out: list[int], back: list[int], group: Any) -> Tensor:
        ctx.way_back = back, out, group
        received = rows.new_empty(sum(back), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), back, out, group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return exchange(gradient, *ctx.way_back), None, None, None


exchange: Callable[[Tensor, list[int], list[int], Any], Tensor] = Exchange.apply


def run_experts(experts: Sequence[nn.Module], rows: Tensor, counts: list[int]) -> Tensor:
    parts = zip(experts, rows.split(counts), strict=True)
    return torch.cat([expert(part) for expert, part in parts])


def exchange_counts(ids: Tensor, local: int) -> tuple[Tensor, Tensor]:
    """The rows to send and to receive, as [rank, local expert] on the host."""
    sent = ids.flatten().bincount(minlength=dist.get_world_size() * local).cpu()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    return sent.view(-1, local), received.view(-1, local)


def on_all_to_all(experts: Sequence[nn.Module], group: Any) -> Layer:
    """The usual layer: a row for each token and expert, sorted on both sides of the exchange."""

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        sent, received = exchange_counts(ids, len(experts))
        out, back = sent.sum(1).tolist(), received.sum(1).tolist()
        slots = ids.flatten().argsort(stable=True)
        tokens = slots // ids.shape[1]
        rows = exchange(x[tokens], out, back, group)

        numbers = torch.arange(received.numel()).repeat_interleave(received.flatten())
        order = (numbers % len(experts)).to(x.device).argsort(stable=True)
        rows = run_experts(experts, rows[order], received.sum(0).tolist())
        rows = exchange(rows[order.argsort()], back, out, group)
        weighted = rows * weights.flatten()[slots, None].to(rows.dtype)
        return torch.zeros_like(x).index_add(0, tokens, weighted)

    return layer


def milliseconds(step: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median over the repeats of the slowest rank's time, from a common start."""
    times = torch.zeros(repeats + 1)
    for repeat in range(repeats + 1):
        dist.barrier()
        began = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times[repeat] = time.perf_counter() - began
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return 1e3 * float(statistics.median(times[1:].tolist()))


def worst_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Over all ranks' tokens, each against the typical norm of one."""
    worst = torch.zeros(1)
    for ours, theirs in zip(found, expected, strict=True):
        errors = (ours.float() - theirs.float()).norm(dim=1) / theirs.float().norm(dim=1).mean()
        worst = worst.maximum(errors.nan_to_num(torch.inf).max().cpu())
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return float(worst)


def parse(device: torch.device) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = "tokens", "hidden", "inner", "experts", "topk", "repeats"
    sizes = (4096, 7168, 2048, 256, 8, 5) if device.type == "cuda" else (256, 512, 128, 16, 4, 3)
    parser.add_argument("--sms", type=int, default=sms_per_call(device))
    return parse_sizes(parser, names, sizes)


def main() -> None:
    device = start()
    options, ranks = parse(device), dist.get_world_size()
    torch.manual_seed(dist.get_rank())
    like: dict[str, Any] = {"device": device, "dtype": torch.bfloat16}
    experts = [
        nn.Sequential(
            nn.Linear(options.hidden, options.inner, bias=False, **like),
            nn.SiLU(),
            nn.Linear(options.inner, options.hidden, bias=False, **like),
        )
        for _ in range(options.experts // ranks)
    ]
    parameters = [parameter for expert in experts for parameter in expert.parameters()]
    x, gradient = torch.randn(2, options.tokens, options.hidden, **like)
    scores, ids = torch.randn(options.tokens, options.experts, device=device).topk(options.topk)
    inputs = x.clone().requires_grad_(), scores.softmax(1).requires_grad_()

    def step(layer: Layer) -> list[Tensor]:
        result = layer(inputs[0], ids, inputs[1])
        gradients = torch.autograd.grad(result, [*inputs, *parameters], gradient)
        return [result.detach(), *gradients[:2]]

    counts = exchange_counts(ids, len(experts))[1].sum(0).tolist()
    rows = torch.randn(sum(counts), options.hidden, **like, requires_grad=True)

    def experts_alone() -> None:
        torch.autograd.grad(run_experts(experts, rows, counts), [rows, *parameters], rows.detach())

    shares_a_gpu = sms_per_call(device) is not None
    backend = "nccl" if device.type == "cuda" and not shares_a_gpu else "gloo"
    plain = on_all_to_all(experts, dist.new_group(backend=backend))
    with shuttle_ep.Communicator(heap_bytes=0) as comm:
        ours = shuttle_ep.ExpertParallel(comm, experts, options.experts, sms=options.sms)
        error = worst_error(step(ours), step(plain))
        steps: dict[str, Callable[[], object]] = {"ExpertParallel": lambda: step(ours)}
        if not shares_a_gpu:  # Gloo takes a GPU's rows through the host, which no trainer does.
            steps[f"all_to_all_single ({backend})"] = lambda: step(plain)
        alone = milliseconds(experts_alone, device, options.repeats)
        say(f"{ranks} ranks on {device.type}. The experts alone: {alone:.1f} ms")
        for name, one in steps.items():
            taken = milliseconds(one, device, options.repeats)
            say(f"{name}: {taken:.1f} ms, {1 - alone / taken:.0%} of it communicating")
    say(f"The worst token's result or gradient differs by {error:.1e} of a token's norm.")
    finish(error < TOLERANCE)


if __name__ == "__main__":
    main()
