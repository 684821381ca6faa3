"""Times a layer through `ExpertParallel`, and its experts with no communication or imbalance."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from shuttle_ep import Communicator, ExpertParallel
from shuttle_ep.cli.bench.layer.experts import ExpertWeights, GroupedExperts
from shuttle_ep.cli.bench.layer.reference import LayerReference, Outputs
from shuttle_ep.cli.bench.layer.report import LayerReport, LayerTime
from shuttle_ep.cli.bench.timing import Timer
from shuttle_ep.cli.common import display
from shuttle_ep.cli.common.nodes import Nodes
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.workload import Batch, Workload

_CALLS_PER_LOOP = {"cpu": 1, "cuda": 4}  # On a GPU the host runs ahead, as it does in a model.


def _forward(module: nn.Module, inputs: tuple[Tensor, ...], _gradient: Tensor) -> Outputs:
    with torch.no_grad():
        return Outputs(module(*inputs))


def _forward_and_backward(
    module: nn.Module, inputs: tuple[Tensor, ...], gradient: Tensor
) -> Outputs:
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    with torch.enable_grad():
        output = module(*inputs)
    gradients = torch.autograd.grad(output, [*leaves, *module.parameters()], gradient)
    return Outputs(output.detach(), *gradients[: len(leaves)])


_PASSES = {"forward": _forward, "forward and backward": _forward_and_backward}


@dataclass(frozen=True)
class LayerBench:
    model: str
    workload: Workload
    intermediate: int
    sms: list[int] | None
    repeats: int
    as_json: bool

    def __call__(self, local_ranks: LocalRanks) -> bool:
        work, device, sms_per_rank = self.workload, local_ranks.device, None
        if device.type == "cuda":
            torch.cuda.empty_cache()  # Ranks that share the GPU need what an earlier run left.
            sms_per_rank = torch.cuda.get_device_properties(device).multi_processor_count
        # The routing is the same whatever the rows.
        routings = replace(work, hidden=16).batches(torch.bfloat16, device)
        owners = torch.cat([one.ids for one in routings]) * work.ranks // work.experts
        fullest = int(owners.flatten().bincount().max()) / (work.tokens * work.topk)
        with local_ranks.connect([0]) as (comm,):
            report = LayerReport(
                display.describe_hardware(local_ranks, work.ranks),
                sms_per_rank,
                Nodes.of(comm),
                self.model,
                work,
                self.intermediate,
                fullest,
                self._measure(local_ranks, comm, routings[comm.rank]),
            )
        if local_ranks.is_leader:
            (report.print_json if self.as_json else report.print_table)()
        return True

    def _measure(
        self, local_ranks: LocalRanks, comm: Communicator, routing: Batch
    ) -> list[LayerTime]:
        work, device = self.workload, comm.device
        random = torch.Generator(device).manual_seed(work.seed * 1009 + work.ranks + comm.rank)

        def normal(rows: int) -> Tensor:
            values = torch.empty(rows, work.hidden, dtype=torch.bfloat16, device=device)
            return values.normal_(generator=random)

        weights = ExpertWeights(work.hidden, self.intermediate, device)
        local = comm.local_experts(work.experts)
        experts = GroupedExperts(weights, local)
        batch, gradient = replace(routing, x=normal(work.tokens)), normal(work.tokens)
        reference = LayerReference(comm.rank, batch, weights, gradient)
        inputs = (batch.x.requires_grad_(), batch.ids, batch.weights.requires_grad_())

        # Equal counts would fill the GEMM's tiles exactly, which no router does.
        rows = normal(work.tokens * work.topk).requires_grad_()
        choices = torch.randint(len(local), (len(rows),), generator=random, device=device)
        even_load = (rows, choices.bincount(minlength=len(local)))

        limits: list[int | None] = [*self.sms] if self.sms else [None]
        layers = [ExpertParallel(comm, experts, work.experts, sms=sms) for sms in limits]
        timer = Timer(local_ranks, self.repeats, _CALLS_PER_LOOP[device.type])
        steps = len(_PASSES) * (1 + len(layers)) * timer.steps()
        results = []
        with display.progress(steps, local_ranks.is_leader) as advance:
            for name, run in _PASSES.items():
                time = functools.partial(_time, timer, functools.partial(advance, name))
                alone = time(functools.partial(run, experts, even_load, rows.detach()))[0]
                for sms, layer in zip(limits, layers, strict=True):
                    whole, outputs = time(functools.partial(run, layer, inputs, gradient))
                    comm.synchronize()
                    reference.check(outputs)
                    results.append(LayerTime(name, sms, whole, alone, round(whole / alone, 3)))
        return results


def _time(
    timer: Timer, advance: Callable[[], None], run: Callable[[], Outputs]
) -> tuple[float, Outputs]:
    """Microseconds, and what the last call gave."""
    (seconds,), (outputs,) = timer.time([run], advance)
    return round(seconds * 1e6, 2), outputs
