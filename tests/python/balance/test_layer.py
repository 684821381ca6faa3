"""`ExpertParallel(replicas=...)` beside the rest of PyTorch."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import shuttle_ep
from shuttle_ep import ExpertParallel
from tests.python.harness.apis import ShuttleEnd
from tests.python.harness.balance import (
    TRIAL_CALLS,
    Experts,
    OneProcess,
    check_layer,
    close,
    make_layer,
)
from tests.python.harness.draw import Draw
from tests.python.harness.failures import fails, raises
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same
from tests.python.harness.training import HIDDEN

EXPERTS, TOKENS = 8, (40, 0, 56, 32)


def hot_ids(rank, tokens=TOKENS, experts=EXPERTS):
    """Every token chooses expert 1, and one other."""
    ids = Draw(rank.device, 3).ids(sum(tokens), 2, experts)
    ids[:, 0] = 1
    return ids


def check(rank, run, layer, mine, tokens=TOKENS):
    check_layer(rank, run, layer.experts, mine, hot_ids(rank, tokens), tokens, EXPERTS)


def inputs(rank, hidden=HIDDEN, dtype=torch.float32):
    part = slice(sum(TOKENS[: rank.index]), sum(TOKENS[: rank.index + 1]))
    draw, tokens = Draw(rank.device, rank.index), TOKENS[rank.index]
    x = draw.reals(dtype, tokens, hidden).requires_grad_()
    return x, hot_ids(rank)[part], draw.reals(torch.float32, tokens, 2)


def watched(comm, call):
    return mock.patch.object(comm._engine, call, wraps=getattr(comm._engine, call))


@on_ranks(4)
def test_a_hot_expert_is_shared_out_with_default_settings(rank):
    with rank.communicator() as comm:
        layer, mine = make_layer(rank, comm, EXPERTS, replicas=2)
        check(rank, layer, layer, mine)
        (counts,) = layer.experts.seen[TRIAL_CALLS:]
        rows = rank.gather(int(counts.sum()))
    assert len(counts) == 4 and max(rows) == -(-sum(rows) // 4)


@on_ranks(4)
def test_an_even_batch_moves_no_weights_and_runs_on_the_module_itself(rank):
    ids = torch.arange(2 * 64, device=rank.device).view(-1, 2) % EXPERTS
    with rank.communicator() as comm, watched(comm, "fetch_weights") as fetch:
        layer, mine = make_layer(rank, comm, EXPERTS, replicas=2)
        check_layer(rank, layer, layer.experts, mine, ids, [16] * 4, EXPERTS)
    assert fetch.call_count == 0 and layer.experts.seen[-1].tolist() == [16, 16]


class Gains(nn.Module):
    """Each row's result depends on nothing but that row and its expert."""

    def __init__(self, device, numbers, hidden):
        super().__init__()
        gains = Draw("cpu", 7).reals(torch.bfloat16, EXPERTS, hidden)
        self.gain = nn.Parameter(gains[list(numbers)].to(device))

    def forward(self, rows, counts):
        x = rows if isinstance(rows, torch.Tensor) else rows.dequantize()
        return x * self.gain[torch.repeat_interleave(counts.long())]


@pytest.mark.parametrize("format", [None, "fp8"])
@on_ranks(4)
def test_without_partial_sums_the_output_has_the_same_bits(rank, format):
    x, ids, weights = inputs(rank, 256, torch.bfloat16)
    with rank.communicator() as comm:
        module = Gains(rank.device, comm.local_experts(EXPERTS), 256)
        make = functools.partial(ExpertParallel, comm, module, EXPERTS, partial_sums=False)
        wanted = make(format=format)(x, ids, weights)
        with watched(comm, "fetch_weights") as fetch:
            found = make(format=format, replicas=2)(x, ids, weights)
        assert fetch.call_count == 1
        assert_same(found, wanted, "the output")
        for a, b in zip(
            *(torch.autograd.grad(y.sum(), [x, module.gain]) for y in (found, wanted)), strict=True
        ):
            assert (a - b).float().norm() <= 0.05 * b.float().norm()


@pytest.mark.parametrize("inner", [None, False, True], ids=lambda kind: f"inner-{kind}")
@pytest.mark.parametrize("outer", [None, False, True], ids=lambda kind: f"outer-{kind}")
@on_ranks(4)
def test_it_works_with_checkpoints_around_the_layer_and_in_the_experts(rank, outer, inner):
    class Checkpointed(Experts):
        def forward(self, x, counts):
            return checkpoint(super().forward, x, counts, use_reentrant=inner)

    with rank.communicator() as comm:
        mine = list(comm.local_experts(EXPERTS))
        module = (Experts if inner is None else Checkpointed)(rank.device, mine)
        layer = ExpertParallel(comm, module, EXPERTS, replicas=2)
        run = layer if outer is None else functools.partial(checkpoint, layer, use_reentrant=outer)
        check(rank, run, layer, mine)
    assert all(len(counts) == 4 for counts in module.seen)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(4)
def test_a_checkpoint_in_the_experts_finds_the_borrowed_weights_in_parameters(rank, reentrant):
    class Listing(Experts):
        def forward(self, x, counts):
            return checkpoint(self.inner, x, counts, use_reentrant=reentrant)

        def inner(self, x, counts):
            listed = [*self.parameters(), *self.buffers()]
            named = self.up, self.down, self.gain, self.scale
            assert all(a is b for a, b in zip(listed, named, strict=True))
            return super().forward(x, counts)

    with rank.communicator() as comm:
        mine = list(comm.local_experts(EXPERTS))
        layer = ExpertParallel(comm, Listing(rank.device, mine), EXPERTS, replicas=2)
        check(rank, layer, layer, mine)


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", CheckpointImpl, ids=lambda kind: kind.name)
@on_ranks(4, seconds=280)
def test_a_checkpoint_around_compiled_experts_repeats_the_same_graph(rank, kind):
    torch.compiler.reset()
    with rank.communicator(timeout=240) as comm:
        mine = list(comm.local_experts(EXPERTS))
        compiled = torch.compile(Experts(rank.device, mine), backend="aot_eager")
        layer = ExpertParallel(comm, checkpoint_wrapper(compiled, kind), EXPERTS, replicas=2)
        check(rank, layer, layer, mine)
        with torch.compiler.set_stance("fail_on_recompile"):
            check(rank, layer, layer, mine)
    torch.compiler.reset()


@on_ranks(4)
def test_a_wrapper_around_the_experts_and_a_tied_weight_get_the_borrowed_ones(rank):
    class Tied(Experts):
        def forward(self, x, counts):
            assert self.twin is self.down
            return super().forward(x, counts)

    with rank.communicator() as comm:
        mine = list(comm.local_experts(EXPERTS))
        module = Tied(rank.device, mine)
        module.twin = module.down
        layer = ExpertParallel(comm, checkpoint_wrapper(module), EXPERTS, replicas=2)
        check(rank, layer, layer, mine)
    assert [len(counts) for counts in module.seen[TRIAL_CALLS:]] == [4, 4]


@on_ranks(4)
def test_frozen_weights_are_borrowed_and_return_no_gradient(rank):
    with rank.communicator() as comm:
        layer, mine = make_layer(rank, comm, EXPERTS, replicas=2)
        for frozen, returns in (("down", 2), ("up", 1), ("gain", 0)):
            getattr(layer.experts, frozen).requires_grad_(False)
            with watched(comm, "return_gradients") as returned:
                check(rank, layer, layer, mine)
            assert returned.call_count == returns


@on_ranks(4)
def test_a_rank_whose_module_uses_no_weight_still_returns_gradients(rank):
    class Lazy(Experts):
        def forward(self, x, counts):
            return super().forward(x, counts) if len(x) else x

    ids = torch.ones(3, 1, dtype=torch.int64, device=rank.device)  # Three rows for four ranks.
    with rank.communicator() as comm:
        mine = list(comm.local_experts(EXPERTS))
        layer = ExpertParallel(comm, Lazy(rank.device, mine), EXPERTS, replicas=1, min_rows=0)
        check_layer(rank, layer, layer.experts, mine, ids, (3, 0, 0, 0), EXPERTS)
    assert len(layer.experts.seen[TRIAL_CALLS:]) == (rank.index < 3)


@on_ranks(4)
def test_borrowed_weights_have_memory_only_while_their_layer_runs(rank):
    storages, held = [], []

    def alive():
        return sum(not storage.expired() for storage in storages)

    def note(module, _):
        held.append(alive())
        storages.extend(StorageWeakRef(one.untyped_storage()) for one in (module.up, module.down))

    x, ids, weights = inputs(rank)
    with rank.communicator() as comm:
        layers = [make_layer(rank, comm, EXPERTS, seed=i, replicas=2)[0] for i in range(3)]
        found = wanted = x
        for seed, layer in enumerate([*layers, layers[0]]):
            if seed < 3:
                layer.experts.register_forward_pre_hook(note)
            found = layer(found.tanh(), ids, weights)
            wanted = OneProcess(rank.device, EXPERTS, seed % 3)(wanted.tanh(), ids, weights)
        assert held == [0] * (4 + 3 * TRIAL_CALLS) and alive() == 0
        expected = torch.autograd.grad(wanted.sum(), x)
        for _ in range(2):
            close(torch.autograd.grad(found.sum(), x, retain_graph=True), expected, atol=2e-3)


@on_ranks(4)
def test_an_offloader_that_copies_late_finds_every_tensor_whole(rank):
    kept = []

    def pack(tensor):
        kept.append([tensor.detach()])
        return kept[-1]

    def run(*given):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box[0]):
            result = layer(*given)
        for box in kept:
            box[0] = box[0].clone()
        return result

    with rank.communicator() as comm:
        layer, mine = make_layer(rank, comm, EXPERTS, replicas=2)
        check(rank, run, layer, mine)


@on_ranks(4)
def test_backward_passes_that_cannot_be_right_are_errors(rank):
    class Odd(Experts):
        def forward(self, x, counts):
            self.loss, self.saved = self.down.square().sum(), x.exp()
            return super().forward(self.saved, counts)

    with rank.communicator() as comm:
        module = Odd(rank.device, comm.local_experts(EXPERTS))
        layer = ExpertParallel(comm, module, EXPERTS, replicas=2)
        x, ids, weights = inputs(rank)
        y = layer(x, ids, weights)
        with raises("invalid_argument", rank.index, "has not come through the layer's output"):
            module.loss.backward(retain_graph=True)
        with raises("invalid_argument", rank.index, "no second derivatives"):
            torch.autograd.grad(y.sum(), x, create_graph=True)
        module.saved.detach().zero_()
        with raises("invalid_argument", rank.index, "modified a saved tensor"):
            y.sum().backward()


@pytest.mark.parametrize("max_rows", [None, 256])
@pytest.mark.parametrize("mode", ["selective", "counting"])
@on_ranks(4)
def test_ranks_under_a_dispatch_mode_make_the_same_calls_as_the_others(rank, mode, max_rows):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    with rank.communicator() as comm:
        layer, mine = make_layer(rank, comm, EXPERTS, replicas=2, max_rows=max_rows)
        options = {"context_fn": contexts} if mode == "selective" and rank.index == 0 else {}
        run = functools.partial(checkpoint, layer, use_reentrant=False, **options)
        counts = mode == "counting" and rank.index == 0
        with FlopCounterMode(display=False) if counts else contextlib.nullcontext():
            check(rank, run, layer, mine)


@pytest.mark.parametrize("change", ["strides", "frozen", "order"])
@on_ranks(3)
def test_ranks_whose_tensors_differ_all_fail(rank, change):
    with rank.communicator() as comm:
        layer, _ = make_layer(rank, comm, EXPERTS, replicas=2)
        module = layer.experts
        if rank.index == 1 and change == "strides":
            module.down = nn.Parameter(module.down.mT.contiguous().mT)
        elif rank.index == 1 and change == "frozen":
            module.down.requires_grad_(False)
        elif rank.index == 1:
            module._parameters["up"] = module._parameters.pop("up")
        with fails(rank, ShuttleEnd(comm), "mismatch", 1, "the checksum of the experts' tensors"):
            layer(*inputs(rank))


@on_ranks(4)
def test_the_module_has_its_own_weights_again_after_a_backward_pass_that_fails(rank):
    def fail(_):
        raise ValueError("in the experts")

    with rank.communicator() as comm:
        layer, mine = make_layer(rank, comm, EXPERTS, replicas=2)
        up = layer.experts.up
        hook = layer.experts.register_forward_hook(
            lambda *call: call[2].register_hook(fail) and None
        )
        with pytest.raises(ValueError, match="in the experts"):
            layer(*inputs(rank)).sum().backward()
        hook.remove()
        assert next(layer.parameters()) is up
        check(rank, layer, layer, mine)
        assert layer.experts.up is up


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on_ranks(4)
def test_it_serves_with_a_shared_expert_and_under_offloading(rank, mode):
    x, ids, weights = inputs(rank)
    with rank.communicator() as comm:
        layer, mine = make_layer(rank, comm, EXPERTS, replicas=2)
        with mode():
            wanted = OneProcess(rank.device, EXPERTS)(x, ids, weights) + x.sin()
            close(copy.deepcopy(layer)(x, ids, weights, shared=torch.sin), wanted)
        with torch.autograd.graph.save_on_cpu():
            check(rank, layer, layer, mine)


@on_ranks(4)
def test_the_state_dict_is_that_of_a_layer_without_replicas(rank):
    with rank.communicator() as comm:
        layer, _ = make_layer(rank, comm, EXPERTS, replicas=2)
        layer(*inputs(rank)).sum().backward()
        wanted = make_layer(rank, comm, EXPERTS)[0].state_dict()
    torch.testing.assert_close(layer.state_dict(), wanted, rtol=0, atol=0)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("backend", "mode"),
    [
        ("aot_eager_decomp_partition", None),
        pytest.param("inductor", None, marks=pytest.mark.slow),
        pytest.param("inductor", "reduce-overhead", marks=[pytest.mark.slow, pytest.mark.gpu]),
    ],
)
@on_ranks(2, seconds=280)
def test_it_compiles_to_one_graph_that_keeps_no_copy_of_the_own_experts(rank, backend, mode):
    torch.compiler.reset()
    saved, shape = [], {"num_experts": EXPERTS, "replicas": 3}

    def keep(tensor):
        saved.append(tensor.untyped_storage().nbytes())
        return tensor

    with rank.communicator(timeout=240) as comm:
        most = shuttle_ep.balanced_rows(comm, max_tokens=17, topk=2, **shape)
        layer, mine = make_layer(rank, comm, EXPERTS, replicas=3, max_rows=most)
        compiled = torch.compile(layer, fullgraph=True, backend=backend, mode=mode)

        def run(*given):
            torch.compiler.cudagraph_mark_step_begin()
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                return compiled(*given)

        for tokens in [(17, 17)] * 3 if mode else [(9, 17), (12, 17)]:  # Rank 0 goes dynamic.
            check(rank, run, layer, mine, tokens)
    expert = layer.experts.down[0].nbytes
    assert 3 * expert in saved and 7 * expert not in saved, saved
    torch.compiler.reset()


@pytest.mark.lengthy
@pytest.mark.parametrize("max_rows", [None, 64])
@on_ranks(2, seconds=280)
def test_a_compiled_rank_works_with_one_that_is_not(rank, max_rows):
    torch.compiler.reset()
    with rank.communicator(timeout=240) as comm:
        layer, mine = make_layer(rank, comm, EXPERTS, replicas=2, min_rows=1, max_rows=max_rows)
        layer.experts.gain.requires_grad_(False)
        run = torch.compile(layer, backend="aot_eager") if rank.index == 0 else layer
        check(rank, run, layer, mine, (16, 16))
        even = torch.arange(64, device=rank.device).view(-1, 2) % EXPERTS
        check_layer(rank, run, layer.experts, mine, even, (16, 16), EXPERTS)
    torch.compiler.reset()


@on_ranks(2)
def test_experts_that_cannot_be_borrowed_are_refused_with_the_reason(rank):
    def with_buffer(value):
        module = Experts(rank.device, range(4))
        module.register_buffer("extra", value)
        return module

    cases = [
        ([nn.Identity()] * 4, 2, "a list of modules cannot run another rank's expert"),
        (nn.Identity(), 2, "no parameter or buffer"),
        (with_buffer(torch.zeros(5, 4)), 2, "extra has shape [5, 4]", "make it [4, ...]"),
        (with_buffer(torch.zeros(())), 2, "extra has shape []"),
        (Experts(rank.device, range(4)).double(), 2, "up is torch.float64"),
        (Experts(rank.device, range(4)), -1, "replicas is -1"),
        (Experts(rank.device, range(4)), 2045, "more than 4096 in all; ask for fewer replicas"),
    ]
    with rank.communicator() as comm:
        for module, replicas, *texts in cases:
            with raises("invalid_argument", rank.index, "ExpertParallel", *texts):
                ExpertParallel(comm, module, EXPERTS, replicas=replicas)
        with raises("invalid_argument", rank.index, "replicas is a process group here"):
            layer, _ = make_layer(rank, comm, EXPERTS)
            shuttle_ep.prepare_data_parallel(layer, group=rank.group, replicas=2)
