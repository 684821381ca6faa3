"""Modules that would be wrong on borrowed weights are refused, and right ones are not."""

import functools

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from shuttle_ep import ExpertParallel
from tests.python.balance.test_layer import EXPERTS, inputs
from tests.python.harness.balance import Experts, close
from tests.python.harness.draw import Draw
from tests.python.harness.failures import raises
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same
from tests.python.harness.training import HIDDEN

DIFFERS = "another result when an expert's weights and rows move to a slot"


class Loop(nn.Module):
    """`start` makes the output, and `experts` says which ones to run."""

    def __init__(self, device, experts=len, start=torch.zeros_like, after=None, scale=1):
        super().__init__()
        self.w = nn.Parameter(scale * Draw(device, 1).reals(torch.float32, 2, HIDDEN, HIDDEN))
        self.experts, self.start, self.after = experts, start, after

    def weights(self):
        return self.w

    def forward(self, x, counts):
        y, first = self.start(x), 0
        for expert in range(self.experts(self.w)):
            rows = slice(first, first := first + int(counts[expert]))
            part = x[rows] @ self.weights()[expert]
            y[rows] = part if self.after is None else self.after(part)
        return y


class Caching(Loop):
    def weights(self):
        return vars(self).setdefault("copy", self.w.detach().clone())


class Normalising(Loop):
    def weights(self):
        return self.w / self.w.abs().mean()


class DroppingExperts(Loop):
    def weights(self):
        return self.w * dropout(self.w.new_ones(len(self.w), 1, 1), 0.3)


class Adapted(Loop):
    """Only its bias or its adapter, which start out too small to see, skip the slots."""

    def __init__(self, device, part, scale):
        super().__init__(device)
        draw, self.part = Draw(device, 2), part
        self.a = nn.Parameter(draw.reals(torch.float32, 2, HIDDEN, 2) / HIDDEN)
        self.b = nn.Parameter(scale * draw.reals(torch.float32, 2, 2, HIDDEN))
        self.bias = nn.Parameter(scale * draw.reals(torch.float32, 2, HIDDEN))

    def forward(self, x, counts):
        y, first = super().forward(x, counts), 0
        for e in range(2):
            rows = slice(first, first := first + int(counts[e]))
            y[rows] += self.bias[e] if self.part == "bias" else x[rows] @ self.a[e] @ self.b[e]
        return y


class Marked(Loop):
    """It reads an attribute of its parameter, with or without a default."""

    def __init__(self, device, *default):
        super().__init__(device)
        self.w.factor, self.default = 0.25, default

    def weights(self):
        return self.w * getattr(self.w, "factor", *self.default)


class Swapping(Loop):
    """It runs an inner module on one expert's part at a time."""

    def __init__(self, device):
        super().__init__(device)
        self.inner = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.inner.weight = self._parameters.pop("w")

    def forward(self, x, counts):
        pairs = zip(self.inner.weight, x.split(counts.tolist()), strict=True)
        return torch.cat([functional_call(self.inner, {"weight": w}, rows) for w, rows in pairs])


def two(_):
    return 2


@on_ranks(4)
def test_a_module_that_skips_or_misreads_the_slots_is_refused_in_its_first_batch(rank):
    device = rank.device
    wrong = [
        Loop(device, two),
        Loop(device, two, start=torch.empty_like),
        Loop(device, two, start=lambda x: 1e3 * torch.randn_like(x)),
        Loop(device, two, start=torch.clone, scale=0),
        Loop(device, two, scale=0),
        Loop(device, two, after=functools.partial(dropout, p=0.4)),
        Loop(device, lambda _: 3),
        Caching(device),
        Normalising(device),
        *(Adapted(device, part, scale) for part in ("bias", "adapter") for scale in (0, 1e-4)),
        Marked(device, 1),
    ]
    x, ids, weights = inputs(rank)
    with rank.communicator() as comm:
        for module in wrong:
            layer = ExpertParallel(comm, module, EXPERTS, replicas=2, min_rows=10**6)
            with raises("invalid_argument", rank.index, DIFFERS):
                layer(x, ids, weights)
        with raises("invalid_argument", rank.index, DIFFERS):  # And again, if it is kept.
            layer(x, ids, weights)
        layer.experts = Loop(device, lambda w: len(w.view(2, HIDDEN, HIDDEN)))
        with raises("invalid_argument", rank.index, "RuntimeError", "as 4 experts"):
            layer(x, ids, weights)
        layer.experts = Marked(device)
        with raises("invalid_argument", rank.index, "AttributeError", "no attribute that was set"):
            layer(x, ids, weights)
        layer.experts = Swapping(device)
        with raises("invalid_argument", rank.index, "RuntimeError", "registered parameters"):
            layer(x, ids, weights)
        layer.experts = Loop(device)
        wanted = ExpertParallel(comm, layer.experts, EXPERTS)(x, ids, weights)
        close(layer(x, ids, weights), wanted)


@on_ranks(4)
def test_a_module_that_is_random_or_has_unused_attributes_is_accepted(rank):
    own = torch.Generator(rank.device)

    def drop_by_own_generator(part):
        return part * (torch.rand(part.shape, generator=own, device=rank.device) > 0.2)

    def drop_rows(part):
        return part * (torch.rand(len(part), 1, device=rank.device) > 0.02)

    x, ids, weights = inputs(rank)
    with rank.communicator() as comm:
        steps = dropout, drop_rows, drop_by_own_generator
        loops = [Loop(rank.device, after=after) for after in steps]
        for module in loops + [DroppingExperts(rank.device) for _ in range(4)]:
            module.num_experts, module.w.allreduce = 2, False
            layer = ExpertParallel(comm, module, EXPERTS, replicas=2)
            layer(x, ids, weights).sum().backward()
            assert module.w.grad.isfinite().all()


@on_ranks(4)
def test_the_trial_has_the_callers_modes_and_leaves_other_errors_to_the_batch(rank):
    x, ids, weights = inputs(rank)
    with rank.communicator() as comm, torch.inference_mode():
        workspace = torch.empty(512, HIDDEN, device=rank.device)
        module = Loop(rank.device, two, start=lambda rows: workspace[: len(rows)].zero_())
        with raises("invalid_argument", rank.index, DIFFERS):
            ExpertParallel(comm, module, EXPERTS, replicas=2)(x, ids, weights)
        module.experts = lambda _: 1 // 0
        with pytest.raises(ZeroDivisionError):
            ExpertParallel(comm, module, EXPERTS, replicas=2)(x, ids, weights)


@on_ranks(4)
def test_the_first_batch_has_the_random_numbers_and_gradients_of_a_later_one(rank):
    x, ids, weights = inputs(rank)
    with rank.communicator() as comm:
        module = Loop(rank.device, after=dropout)
        layer, results = ExpertParallel(comm, module, EXPERTS, replicas=2), []
        for _ in range(2):
            torch.manual_seed(3)
            y = checkpoint(layer, x, ids, weights, use_reentrant=False)
            gradients = torch.autograd.grad(y.square().sum(), [x, module.w])
            results.append((y, *gradients, torch.rand(4, device=rank.device)))
    for first, later in zip(*results, strict=True):
        assert_same(first, later, "a result")


@pytest.mark.parametrize("format", ["fp8", "fp8_ue8m0", "mxfp8"])
@on_ranks(4)
def test_the_trial_has_the_form_of_a_real_batch(rank, format):
    forms = []

    class Noting(Experts):
        def forward(self, rows, counts):
            assert counts.sum() <= 400 and not (counts % 48).any()
            parts = [(one.dtype, one.shape) for one in (*rows, counts)]
            forms.append((type(rows), parts, rows.scales.stride()))
            return rows.dequantize()

    options = {"alignment": 48, "max_rows": 400, "format": format, "column_major_scales": True}
    with rank.communicator() as comm:
        layer = ExpertParallel(comm, Noting(rank.device, range(2)), EXPERTS, replicas=2, **options)
        layer(*inputs(rank, 1024, torch.bfloat16))
    assert forms == [forms[-1]] * 3


class Counting(Experts):
    in_place = True

    def forward(self, x, counts):
        if self.training:
            self.scale = self.scale.add_(1) if self.in_place else self.scale + 1
        return super().forward(x, counts)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("tried", [False, True])
@on_ranks(4)
def test_a_write_to_a_borrowed_buffer_is_refused_and_not_lost(rank, tried, in_place, mode):
    with rank.communicator() as comm:
        module = (Experts if tried else Counting)(rank.device, comm.local_experts(EXPERTS))
        layer, before = ExpertParallel(comm, module, EXPERTS, replicas=2), module.scale.clone()
        layer.train(tried)(*inputs(rank))
        module.__class__, module.in_place = Counting, in_place
        with mode(), raises("invalid_argument", rank.index, "wrote to their scale"):
            layer.train()(*inputs(rank))
    assert_same(module.scale, before, "the buffer")


@pytest.mark.parametrize("in_place", [True, False])
@on_ranks(4)
def test_the_trial_finds_a_write_that_autograd_does_not_see(rank, in_place):
    def write(module, _):
        module.scale.data = module.scale.data.add_(1) if in_place else module.scale.data + 1

    with rank.communicator() as comm:
        module = Experts(rank.device, comm.local_experts(EXPERTS))
        module.register_forward_pre_hook(write)
        layer, before = ExpertParallel(comm, module, EXPERTS, replicas=2), module.scale.clone()
        with raises("invalid_argument", rank.index, "wrote to their scale"):
            layer(*inputs(rank))
    assert_same(module.scale, before, "the buffer")


@pytest.mark.parametrize("name", ["w", "seen"])
@pytest.mark.parametrize("in_place", [True, False])
@on_ranks(4)
def test_a_module_that_raises_with_slots_keeps_its_tensors(rank, in_place, name):
    def write(module, _):
        tensor = getattr(module, name)
        tensor.data = tensor.data.add_(1) if in_place else tensor.data + 1

    module = Loop(rank.device, lambda w: len(w.view(2, HIDDEN, HIDDEN)))
    module.register_buffer("seen", torch.zeros(2, device=rank.device))
    module.register_forward_pre_hook(write)
    before = getattr(module, name).detach().clone()
    with rank.communicator() as comm, raises("invalid_argument", rank.index, "as 4 experts"):
        ExpertParallel(comm, module, EXPERTS, replicas=2)(*inputs(rank))
    assert_same(getattr(module, name).detach(), before, name)


@pytest.mark.lengthy
@on_ranks(4, seconds=280)
def test_a_layer_that_only_runs_compiled_is_tried_too(rank):
    class Skipping(Experts):
        def forward(self, x, counts):
            return super().forward(x, counts * (torch.arange(4, device=x.device) < 2))

    with rank.communicator(timeout=240) as comm:
        for kind, text in ((Skipping, DIFFERS), (Counting, "wrote to their scale")):
            torch.compiler.reset()
            module = kind(rank.device, comm.local_experts(EXPERTS))
            module.compile(backend="eager")
            layer = ExpertParallel(comm, module, EXPERTS, replicas=2, max_rows=256)
            with raises("invalid_argument", rank.index, text):
                torch.compile(layer, backend="eager", dynamic=True)(*inputs(rank))
    torch.compiler.reset()
