"""Times a layer through `ExpertParallel`, and its experts with no communication or imbalance."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from shuttle_ep import Balance, Communicator, ExpertParallel
from shuttle_ep.cli.bench.layer.balancing import Balancing, balancing_of
from shuttle_ep.cli.bench.layer.experts import ExpertWeights, GroupedExperts
from shuttle_ep.cli.bench.layer.reference import ExpertReference, LayerReference, Outputs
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
    of_weights = gradients[1] if len(leaves) > 1 else None  # The experts alone take none.
    return Outputs(output.detach(), gradients[0], of_weights, gradients[len(leaves) :])


_PASSES = {"forward": _forward, "forward and backward": _forward_and_backward}


@dataclass(frozen=True)
class LayerBench:
    model: str
    workload: Workload
    intermediate: int
    sms: list[int] | None
    repeats: int
    as_json: bool
    replicas: int = 0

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
            results, balancing = self._measure(local_ranks, comm, routings)
            report = LayerReport(
                display.describe_hardware(local_ranks, work.ranks),
                sms_per_rank,
                Nodes.of(comm),
                self.model,
                work,
                self.intermediate,
                fullest,
                self.replicas,
                balancing,
                results,
            )
        if local_ranks.is_leader:
            (report.print_json if self.as_json else report.print_table)()
        return True

    def _measure(
        self, local_ranks: LocalRanks, comm: Communicator, routings: list[Batch]
    ) -> tuple[list[LayerTime], Balancing | None]:
        work, device = self.workload, comm.device
        random = self._random(comm.rank, device)
        weights = ExpertWeights(work.hidden, self.intermediate, device)
        local = comm.local_experts(work.experts)
        experts = GroupedExperts(weights, local)
        batch, gradient = self._batch(routings[comm.rank], random)
        checks = [LayerReference(comm.rank, batch, weights, gradient).check]
        inputs = (batch.x.requires_grad_(), batch.ids, batch.weights.requires_grad_())

        # Equal counts would fill the GEMM's tiles exactly, which no router does.
        rows = self._normal(work.tokens * work.topk, random).requires_grad_()
        choices = torch.randint(len(local), (len(rows),), generator=random, device=device)
        even_load = (rows, choices.bincount(minlength=len(local)))

        limits: list[int | None] = [*self.sms] if self.sms else [None]
        layers = [
            ExpertParallel(comm, experts, work.experts, replicas=self.replicas, sms=sms)
            for sms in limits
        ]
        balancing = None
        if self.replicas:
            plan = layers[0]._plan(batch.x, batch.ids)[0]  # The same as in each of its passes.
            balancing = balancing_of(local_ranks, work, self.intermediate, [plan])
            checks.append(self._expert_reference(comm, plan, weights, routings).check)

        timer = Timer(local_ranks, self.repeats, _CALLS_PER_LOOP[device.type])
        steps = len(_PASSES) * (1 + len(layers)) * timer.steps()
        results = []
        with display.progress(steps, local_ranks.is_leader) as advance:
            for name, run in _PASSES.items():
                time = functools.partial(_time, comm, timer, functools.partial(advance, name))
                alone = time(functools.partial(run, experts, even_load, rows.detach()))
                for sms, layer in zip(limits, layers, strict=True):
                    whole = time(functools.partial(run, layer, inputs, gradient), checks)
                    results.append(LayerTime(name, sms, whole, alone, round(whole / alone, 3)))
        return results, balancing

    def _expert_reference(
        self, comm: Communicator, plan: Balance, weights: ExpertWeights, routings: list[Batch]
    ) -> ExpertReference:
        """For the experts that this rank lends, and one more. All might not fit in FP32."""
        local = comm.local_experts(self.workload.experts)
        lent = set(plan.slot_experts.flatten().tolist())
        chosen = [expert for expert in local if expert in lent]
        chosen += [expert for expert in local if expert not in lent][:1]
        sources = (
            self._batch(routing, self._random(rank, comm.device))
            for rank, routing in enumerate(routings)
        )
        return ExpertReference(comm.rank, local, chosen, weights, sources)

    def _random(self, rank: int, device: torch.device) -> torch.Generator:
        work = self.workload
        return torch.Generator(device).manual_seed(work.seed * 1009 + work.ranks + rank)

    def _batch(self, routing: Batch, random: torch.Generator) -> tuple[Batch, Tensor]:
        """With the gradient of its output."""
        x = self._normal(self.workload.tokens, random)
        return replace(routing, x=x), self._normal(self.workload.tokens, random)

    def _normal(self, rows: int, random: torch.Generator) -> Tensor:
        values = torch.empty(rows, self.workload.hidden, dtype=torch.bfloat16, device=random.device)
        return values.normal_(generator=random)


def _time(
    comm: Communicator,
    timer: Timer,
    advance: Callable[[], None],
    run: Callable[[], Outputs],
    checks: Sequence[Callable[[Outputs], None]] = (),
) -> float:
    """Microseconds. The checks get what the last call gave."""
    (seconds,), (outputs,) = timer.time([run], advance)
    comm.synchronize()
    for check in checks:
        check(outputs)
    return round(seconds * 1e6, 2)
