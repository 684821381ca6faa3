"""torchtitan's two DeepEP modules, unmodified, run forward and backward on Shuttle."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import sys
from unittest import mock

import pytest
import torch
from torch.nn.functional import silu

from tests.python.harness.draw import Draw
from tests.python.harness.pool import Pool

pytestmark = pytest.mark.lengthy

try:
    TORCHTITAN = importlib.metadata.distribution("torchtitan")
except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs torchtitan, which is not installed", allow_module_level=True)
if not TORCHTITAN.version.startswith("0.4."):
    pytest.skip("drives internal modules of torchtitan 0.4", allow_module_level=True)

TOKENS, HIDDEN, EXPERTS, TOPK = 64, 256, 40, 3
TOLERANCE = 3e-2  # Of a tensor's largest element. One misplaced row is off by about that element.


@pytest.fixture(scope="module")
def titan_pool(pytestconfig):
    """Not the shared one, since the modules register operators and keep global buffers."""
    backend = pytestconfig.getoption("backend")
    with Pool(4 if backend == "cuda" else 2, backend, subgroups=[]) as pool:
        yield pool


def opaque_results():
    """PyTorch 2.11 has another name for the handle's base class, and infers no such result type."""
    opaque = importlib.import_module("torch._library.opaque_object")
    if hasattr(opaque, "CustomClassBase"):
        return contextlib.nullcontext()
    result_types = importlib.import_module("torch._library.infer_schema").SUPPORTED_RETURN_TYPES
    register = opaque.register_opaque_type

    def register_as_result(cls, **options):
        register(cls, **options)
        result_types[cls] = opaque.get_opaque_type_name(cls)

    return mock.patch.multiple(
        opaque,
        create=True,
        CustomClassBase=opaque.OpaqueBase,
        register_opaque_type=register_as_result,
    )


@functools.cache
def load(name):
    """The file alone, since its package imports all that a trainer needs."""
    path = TORCHTITAN.locate_file(f"torchtitan/distributed/deepep/{name}.py")
    spec = importlib.util.spec_from_file_location(f"torchtitan_{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with opaque_results():
        spec.loader.exec_module(module)

    # The operators are registered for CUDA only, but their code is for any device.
    if name == "deepep":
        for operator in ("dispatch", "combine"):
            module._lib.impl(operator, getattr(module, f"_{operator}_op_impl"), "CPU")
    else:
        for operator in ("dispatch", "combine", "dispatch_bwd", "combine_bwd"):
            definition = getattr(module, f"_{operator}_impl")
            definition.register_kernel("cpu", definition._init_fn)
    return module


class Layer:
    """Each expert scales the channels before an activation. The reference is in FP64."""

    def __init__(self, rank):
        draw = Draw("cpu", 0)
        self.rank, self.local = rank, EXPERTS // rank.size
        self.all_ids = draw.reals(torch.float32, rank.size, TOKENS, EXPERTS).topk(TOPK).indices
        self.all_x, self.all_gradients = draw.reals(torch.bfloat16, 2, rank.size, TOKENS, HIDDEN)
        self.all_scores = draw.reals(torch.float32, rank.size, TOKENS, TOPK).softmax(2)
        self.all_experts = draw.reals(torch.bfloat16, rank.size, self.local, HIDDEN).float()
        self.wholes = self.all_x, self.all_scores, self.all_experts
        self.x, self.scores, self.experts = (
            whole[rank.index].to(rank.device, copy=True).requires_grad_() for whole in self.wholes
        )
        self.routing = self.all_ids[rank.index].to(rank.device), self.scores, self.local, EXPERTS

    def run_experts(self, rows, counts):
        """With no count on the host. Rows past the last expert's may hold anything."""
        numbers = torch.arange(len(rows), device=rows.device)
        owners = torch.bucketize(numbers, counts.cumsum(0), right=True)
        rows = rows.where(owners[:, None] < self.local, 0)
        scales = self.experts[owners.clamp(max=self.local - 1)]
        return silu(rows * scales).to(rows.dtype).where(owners[:, None] < self.local, 0)

    def kept(self, limit, pad):
        """[rank, token, slot]: whether its row is among the first `limit` of the expert's rank."""
        kept = torch.zeros_like(self.all_ids, dtype=torch.bool)
        for first in range(0, EXPERTS, self.local):
            start = 0
            for expert in range(first, first + self.local):
                slots = (self.all_ids == expert).nonzero()
                kept[tuple(slots[: max(limit - start, 0)].T)] = True
                start += len(slots) + -len(slots) % pad
        return kept

    def check(self, result, kept=True):
        x, scores, experts = leaves = [whole.double().requires_grad_() for whole in self.wholes]
        outputs = silu(x[:, :, None] * experts.flatten(0, 1)[self.all_ids])
        expected = (outputs * (scores * kept)[..., None]).sum(2)
        pairs = {"the result": (result, expected)}
        if torch.is_grad_enabled():
            result.backward(self.all_gradients[self.rank.index].to(self.rank.device))
            expected.backward(self.all_gradients.double())
            for name, leaf in zip(("x", "scores", "experts"), leaves, strict=True):
                pairs[f"the gradient of {name}"] = getattr(self, name).grad, leaf.grad
        for what, (actual, everyones) in pairs.items():
            wanted = everyones[self.rank.index]
            assert actual.shape == wanted.shape, what
            error = ((actual.cpu() - wanted).abs().max() / wanted.abs().max()).item()
            assert error < TOLERANCE, f"{what} is off by {error:.3g} of its largest element"


def run_hybridep(rank, share, pad):
    """`share` is the row budget over the rows of an even load, or None to block."""
    module, layer = load("hybridep"), Layer(rank)
    module.get_buffer(rank.group, HIDDEN, TOKENS, layer.local)
    module.reset_hybridep_over_budget()
    rows, counts, state = module.dispatch_tokens(
        layer.x,
        *layer.routing,
        rank.group,
        non_blocking_expert_capacity_factor=share and share / rank.size,
        pad_multiple=pad,
    )
    result = module.combine_tokens(layer.run_experts(rows, counts), state, pad)
    if share is None:
        layer.check(result)
        return
    kept = layer.kept(len(rows), pad or 1)
    assert kept.all() == (share > 1)
    layer.check(result, kept)
    assert module.check_hybridep_over_budget().item() == (share < 1)


@pytest.mark.parametrize("pad", [None, 8])
@pytest.mark.parametrize("share", [None, 2, 0.5], ids=["blocking", "within-budget", "over-budget"])
def test_the_hybridep_module_equals_one_process(titan_pool, share, pad):
    titan_pool.run(titan_pool.size, run_hybridep, share, pad)


def run_deepep(rank, training):
    module, layer = load("deepep"), Layer(rank)
    module.get_buffer(rank.group, hidden=HIDDEN, num_max_tokens_per_rank=TOKENS, num_topk=TOPK)
    with torch.set_grad_enabled(training):
        rows, counts, state = module.dispatch_tokens(
            layer.x,
            *layer.routing,
            num_tokens_per_rank=TOKENS,
            remat_region_name="dispatch",
            recompute=False,
            cuda_graph_compatible=not training,
        )
        assert state.cuda_graph_compatible != training
        outputs = layer.run_experts(rows, counts)
        result = module.combine_tokens(outputs, state, remat_region_name="combine", recompute=False)
        module.sync_combine()
        layer.check(result)


@pytest.mark.parametrize("training", [True, False], ids=["compact-training", "expanded-inference"])
def test_the_deepep_module_equals_one_process(titan_pool, training):
    titan_pool.run(titan_pool.size, run_deepep, training)
