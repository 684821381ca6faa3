"""Megatron-Core's own `MoELayer`, unmodified, trains through its DeepEP back ends on Shuttle."""

import contextlib
import functools
import importlib.metadata
import math
import re
from unittest import mock

import pytest
import torch
from torch.nn.functional import pad, silu

import deep_ep
from tests.python.harness.draw import Draw
from tests.python.harness.pool import Pool
from tests.python.harness.sources import CudaMeansCpu

pytestmark = pytest.mark.lengthy

try:
    VERSION = tuple(map(int, re.findall(r"\d+", importlib.metadata.version("megatron-core"))[:2]))
except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs megatron-core, which is not installed", allow_module_level=True)
if VERSION < (0, 16):
    pytest.skip("needs megatron-core 0.16 or later", allow_module_level=True)

HIDDEN, INNER, EXPERTS, TOPK = 256, 32, 8, 3
MICRO_BATCHES = ((12, 2), (20, 2))  # Sequence and batch. The second outgrows an ElasticBuffer.
# Of a tensor's largest element. One misplaced row is off by about that element itself.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
BUFFERS = {"deepep": "_buffer", "deepepv2": "_elastic_buffer", "hybridep": "_hybrid_ep_buffer"}
NEWER = pytest.mark.skipif(VERSION < (0, 21), reason="needs megatron-core 0.21, and so Python 3.12")


@pytest.fixture(scope="module")
def megatron_pool(pytestconfig):
    """Not the shared one, since Megatron has global state and makes groups of all processes."""
    backend = pytestconfig.getoption("backend")
    with Pool(4 if backend == "cuda" else 2, backend, subgroups=[]) as pool:
        yield pool


@contextlib.contextmanager
def megatron_on(rank, shards):
    """Megatron's groups, made with Gloo. Only PyTorch is patched, and only without a GPU."""
    from megatron.core import parallel_state
    from megatron.core.transformer.moe import fused_a2a

    with contextlib.ExitStack() as stack:
        # Compiling Megatron's small fused functions is slow, and none calls Shuttle.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not rank.on_gpu:
            stack.enter_context(mock.patch("torch.cuda.current_device", lambda: "cpu"))
            stack.enter_context(CudaMeansCpu())
        parallel_state.initialize_model_parallel(
            expert_model_parallel_size=rank.size // shards,
            expert_tensor_parallel_size=shards,
            create_gloo_process_groups=False,
        )
        stack.callback(parallel_state.destroy_model_parallel)
        yield fused_a2a


def give_budget(config, spec, budget):
    """Megatron allows one only with Transformer Engine's grouped experts, which skip spare rows."""
    config.moe_use_grouped_tensor, config.moe_expert_rank_capacity_factor = True, budget
    submodules = spec.keywords["submodules"]
    build = submodules.experts

    class Experts(build.func):
        def forward(self, rows, counts, probs):
            used = int(counts.sum())
            output, bias = super().forward(rows[:used], counts, probs[:used])
            return pad(output, (0, 0, 0, len(rows) - used), value=torch.nan), bias

    submodules.experts = functools.partial(Experts, *build.args, **build.keywords)


def make_layer(rank, backend, dtype, shards, capacity, budget=None, **options):
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer.spec_utils import ModuleSpec, build_module
    from megatron.core.transformer.transformer_config import TransformerConfig

    config = TransformerConfig(
        num_layers=1,
        num_attention_heads=4,
        hidden_size=HIDDEN,
        ffn_hidden_size=INNER,
        activation_func=silu,
        add_bias_linear=False,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        use_cpu_initialization=True,
        perform_initialization=False,
        expert_model_parallel_size=rank.size // shards,
        expert_tensor_parallel_size=shards,
        num_moe_experts=EXPERTS,
        moe_router_topk=TOPK,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        moe_expert_capacity_factor=capacity,
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend=backend,
        **options,
    )
    spec = get_moe_module_spec(use_te=False, num_experts=EXPERTS, moe_grouped_gemm=False)
    if budget is not None:
        give_budget(config, spec, budget)
    if not isinstance(spec, ModuleSpec):
        return spec(config=config, layer_number=1).to(rank.device)

    class Router(spec.submodules.router):
        """In 0.16 the router's own product raises NameError without Transformer Engine."""

        def gating(self, x):
            return x.float() @ self.weight.float().T

    spec.submodules.router = Router
    return build_module(spec, config=config, layer_number=1).to(rank.device)


def plain_layer(x, router, up, down, capacity, heard):
    """Only `heard` experts count. With a `capacity`, each keeps a rank's likeliest tokens."""
    x = x.flatten(0, 1)
    logits, ids = (x @ router.T).topk(TOPK)
    shares = x.new_zeros(len(x), EXPERTS).scatter(1, ids, logits.softmax(1)) * heard
    if capacity is not None:
        kept = math.ceil(len(x) * TOPK / EXPERTS * capacity)
        shares = shares * (shares >= shares.topk(kept, 0).values[-1])
    return torch.einsum("te,tei,ehi->th", shares, silu(torch.einsum("th,eih->tei", x, up)), down)


def train(rank, backend, dtype, shards, capacity, heard=1, **options):
    def draw_rounded(*shape, scale=1):
        """The reference works in FP64 on the CPU, from the very numbers that Megatron gets."""
        return (draw.reals(torch.float32, *shape) * scale).to(dtype).double()

    def for_megatron(tensor):
        return tensor.detach().to(rank.device, dtype)

    def check(actual, expected, what):
        assert (actual.dtype, actual.shape) == (dtype, expected.shape), what
        largest = expected.abs().max().clamp(min=1e-30)
        error = ((actual.cpu() - expected).abs().max() / largest).item()
        assert error < TOLERANCES[dtype], f"{what} is off by {error:.3g} of its largest element"

    draw = Draw("cpu", 0)
    router = draw_rounded(EXPERTS, HIDDEN, scale=HIDDEN**-0.5).requires_grad_()
    up = draw_rounded(EXPERTS, INNER, HIDDEN, scale=HIDDEN**-0.5).requires_grad_()
    down = draw_rounded(EXPERTS, HIDDEN, INNER, scale=INNER**-0.5).requires_grad_()
    xs = [draw_rounded(rank.size, *shape, HIDDEN).requires_grad_() for shape in MICRO_BATCHES]
    gradients = [draw_rounded(*x.shape) for x in xs]

    # A rank's router learns from its own tokens, and its experts from everyone's.
    routers = [router if peer == rank.index else router.detach() for peer in range(rank.size)]
    results = [
        torch.stack(
            [
                plain_layer(x[peer], one, up, down, capacity, heard)
                for peer, one in enumerate(routers)
            ]
        ).view_as(x)
        for x in xs
    ]
    torch.autograd.backward(results, gradients)

    group, shard = divmod(rank.index, shards)
    local = EXPERTS * shards // rank.size
    channels = slice(shard * INNER // shards, (shard + 1) * INNER // shards)
    with megatron_on(rank, shards) as calls:
        layer = make_layer(rank, backend, dtype, shards, capacity, **options)
        parameters = {"router.weight": (router, ...)}
        for number in range(local):
            name, expert = f"experts.local_experts.{number}.linear_fc", group * local + number
            parameters[f"{name}1.weight"] = up, (expert, channels)
            parameters[f"{name}2.weight"] = down, (expert, slice(None), channels)
        assert set(parameters) == {name for name, _ in layer.named_parameters()}
        for name, (whole, part) in parameters.items():
            layer.get_parameter(name).data.copy_(whole.detach()[part])

        # Both forward passes come first, so that two handles are live.
        inputs = [for_megatron(x[rank.index]).requires_grad_() for x in xs]
        outputs = [layer(x)[0] for x in inputs]
        for output, gradient in zip(outputs, gradients, strict=True):
            output.backward(for_megatron(gradient[rank.index]))
        rank.synchronize()
        used = getattr(calls, BUFFERS[backend])
        assert type(used._engine).__module__.startswith("shuttle_ep.")

    for output, result, given, x in zip(outputs, results, inputs, xs, strict=True):
        check(output, result[rank.index], "the result")
        check(given.grad, x.grad[rank.index], "the gradient of the input")
    for name, (whole, part) in parameters.items():
        check(layer.get_parameter(name).grad, whole.grad[part], f"the gradient of {name}")
    return layer


def train_plainly(rank, *arguments):
    train(rank, *arguments)


@pytest.mark.parametrize(
    ("dtype", "shards", "capacity"),
    [
        pytest.param(torch.bfloat16, 1, None, id="bf16"),
        pytest.param(torch.float32, 1, None, id="fp32"),
        pytest.param(torch.float32, 2, 0.75, id="split-experts-and-dropped-tokens"),
    ],
)
@pytest.mark.parametrize("backend", ["deepep", pytest.param("deepepv2", marks=NEWER), "hybridep"])
def test_results_and_gradients_equal_those_of_one_process(
    megatron_pool, backend, dtype, shards, capacity
):
    megatron_pool.run(
        megatron_pool.size, train_plainly, backend, dtype, shards, capacity, seconds=180
    )


def train_on_hybridep(rank, dtype, capacity=None, **options):
    """The layer, and the keywords of its forward dispatches."""
    name = "dispatch_with_permute"
    real = getattr(deep_ep.HybridEPBuffer, name)
    with mock.patch.object(deep_ep.HybridEPBuffer, name, autospec=True, side_effect=real) as spy:
        layer = train(rank, "hybridep", dtype, 1, capacity, **options)
    return layer, [call.kwargs for call in spy.call_args_list if "handle" not in call.kwargs]


def train_without_blocking(rank, dtype):
    """Megatron knows the rows of experts padded to capacity. Of split ones it expects too few."""
    _, forward = train_on_hybridep(rank, dtype, 0.75, moe_pad_expert_input_to_capacity=True)
    assert [call["non_blocking"] for call in forward] == [True] * len(MICRO_BATCHES)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_hybridep_gives_the_same_without_blocking(megatron_pool, dtype):
    megatron_pool.run(megatron_pool.size, train_without_blocking, dtype, seconds=180)


def train_in_form(rank, form):
    """The other options add tokens that have no expert, and pass the tuning arguments."""
    _, forward = train_on_hybridep(
        rank,
        torch.bfloat16,
        moe_hybridep_routing_map_mode=form,
        moe_hybridep_pad_uneven_dispatch_inputs=True,
        moe_permute_fusion_into_hybridep=True,
        moe_flex_dispatcher_num_sms=4,
    )
    name, dtype = ("topk_idx", torch.int16) if form == "indices" else ("routing_map", torch.bool)
    assert [(call[name].dtype, len(call[name])) for call in forward] == [(dtype, 64)] * 2


@NEWER
@pytest.mark.parametrize("form", ["indices", "bool"])
def test_hybridep_takes_int16_ids_or_a_map(megatron_pool, form):
    megatron_pool.run(megatron_pool.size, train_in_form, form, seconds=180)


def train_with_budget(rank, overflows):
    """Each expert is padded to 256 rows, so the small budget holds only a rank's first."""
    heard = torch.arange(EXPERTS) % (EXPERTS // rank.size) == 0 if overflows else 1
    layer, forward = train_on_hybridep(
        rank, torch.bfloat16, heard=heard, budget=2 if overflows else 16
    )
    assert [(call["non_blocking"], call["pad_multiple"]) for call in forward] == [(True, 256)] * 2
    assert layer.token_dispatcher.check_over_budget().item() == overflows


@NEWER
@pytest.mark.parametrize("overflows", [False, True], ids=["within-budget", "over-budget"])
def test_hybridep_drops_the_rows_past_a_budget_and_says_so(megatron_pool, overflows):
    megatron_pool.run(megatron_pool.size, train_with_budget, overflows, seconds=180)
