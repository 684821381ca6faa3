"""transformers' own models, unmodified, train and generate with `ep_implementation="shuttle"`.

The reference is transformers' all-to-all, always on the CPU. Ranks that share a GPU have only Gloo,
on which DTensor's collectives cannot be relied on for CUDA tensors. For the same reason the dense
layers are tensor-parallel only on the CPU; on a GPU the ranks still share their batch.
"""

import functools
import gc
import importlib
import math
import re
import sys
import weakref
from unittest import mock

import pytest
import torch

import shuttle_ep
from tests.python.frameworks.test_examples import EXAMPLES, run_script
from tests.python.harness.pool import Pool
from tests.python.harness.tiny_transformers import (
    EXPERTS,
    HIDDEN,
    MODELS,
    TOPK,
    VOCABULARY,
    save_model,
    save_tokenizer,
    skip_without_the_hook,
)

pytestmark = pytest.mark.lengthy

RANKS, STEPS, NEW_TOKENS = 4, 3, 4
SMS = 4  # Ranks that wait must leave a shared GPU room for the others' GEMMs.
LAYOUTS = {
    "fsdp": {"fsdp_size": 4, "ep_size": 4},
    "fsdp-of-experts": {"fsdp_size": 4, "ep_size": 2},
    "fsdp-and-tp": {"fsdp_size": 2, "tp_size": 2, "ep_size": 4},
    "tp": {"tp_size": 4, "ep_size": 4},
    "shared-batch": {"fsdp_size": 2, "tp_size": 2, "ep_size": 2, "tp_plan": {}},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def on_all(pytestconfig, models):
    """Runs a body on a pool of its own, since transformers makes groups of all processes."""
    skip_without_the_hook()
    with Pool(RANKS, pytestconfig.getoption("backend"), subgroups=[]) as pool:
        pool.run(RANKS, prepare, models, seconds=240)
        yield lambda body, model_type, **options: pool.run(
            RANKS, body, models / model_type, seconds=120, **options
        )


def prepare(rank, folder):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    hook = importlib.import_module("shuttle_ep.transformers")
    if rank.on_gpu:
        hook.register(sms=SMS)
    # On all ranks, since transformers writes on one and has the others wait.
    with mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")):
        for model_type, sizes in MODELS.items():
            save_model(model_type, folder / model_type, **sizes)
        # For the example, whose default model is of this type.
        save_model("granitemoe", folder / "granitemoe", tie_word_embeddings=True)
    if rank.index == 0:
        save_tokenizer(folder / "granitemoe")
    gc.freeze()


@functools.cache
def group_of(ranks):
    return torch.distributed.new_group(ranks)


def reuse_group(ranks, **_):
    """Each load would leave eight more Gloo groups, whose idle threads soon take all the cores."""
    return group_of(tuple(ranks))


def load(rank, folder, implementation, layout, mixed_precision=False, **options):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    sizes = LAYOUTS[layout] | ({"tp_plan": {}} if rank.on_gpu and "tp" in layout else {})
    config = DistributedConfig(
        **sizes, ep_implementation=implementation, fsdp_mixed_precision=mixed_precision
    )
    device = torch.device("cpu") if implementation == "all_to_all" else rank.device
    with (
        mock.patch("torch._C._get_accelerator", return_value=device),
        mock.patch("torch.distributed.device_mesh.new_group", reuse_group),
    ):
        # By default transformers 5.27 downloads kernels for a GPU.
        return AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=config, use_kernels=False, **options
        )


def batch_of(rank, layout):
    """The ranks of a TP group share one. Its odd size gives them unequal slices."""
    index = rank.index // LAYOUTS[layout].get("tp_size", 1)
    generator = torch.Generator().manual_seed(index)
    return torch.randint(VOCABULARY, (3, 5 + 2 * index), generator=generator)


def local(tensor):
    return getattr(tensor, "to_local", lambda: tensor)().detach().cpu().clone()


def gradients_of(module):
    return {name: local(one.grad) for name, one in module.named_parameters() if one.requires_grad}


def experts_of(model):
    return model.model.layers[-1].mlp.experts


def assert_close(actual, expected, tolerance=2e-4):
    """Tensors by name. One misplaced row is off by about the largest element."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        scale = tensor.abs().max().item() if tensor.numel() else 0
        torch.testing.assert_close(
            actual[name], tensor, rtol=0, atol=tolerance * scale + 1e-6, msg=f"{name}: {{}}".format
        )


def spy(name):
    hook = sys.modules["shuttle_ep.transformers"]
    return mock.patch.object(hook, name, wraps=getattr(hook, name))


def train(model, tokens, checkpoints):
    """The losses, and the gradients of the first step."""
    model.train()
    if checkpoints:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    tokens, losses, gradients = tokens.to(model.device), [], None
    for _ in range(STEPS):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        gradients = gradients or gradients_of(model)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, gradients


def trains_alike(rank, folder, layout, checkpoints=False, mixed_precision=False):
    tokens = batch_of(rank, layout)
    reference = load(rank, folder, "all_to_all", layout, mixed_precision)
    expected_losses, expected_gradients = train(reference, tokens, checkpoints)
    model = load(rank, folder, "shuttle", layout, mixed_precision)
    with spy("combine") as combine:
        losses, gradients = train(model, tokens, checkpoints)

    assert combine.call_count >= 2 * STEPS
    assert losses[-1] < losses[0] - 0.1
    # In BF16, rounding can tip a router's choice, and with it whole rows of the gradients.
    assert losses == pytest.approx(expected_losses, rel=2e-2 if mixed_precision else 1e-5)
    if not mixed_precision:
        assert_close(gradients, expected_gradients)
    assert len(local(experts_of(model).down_proj)) == EXPERTS // RANKS


@pytest.mark.parametrize("layout", ["fsdp", "fsdp-and-tp"])
@pytest.mark.parametrize("model_type", MODELS)
def test_training_has_the_losses_and_gradients_of_all_to_all(on_all, model_type, layout):
    on_all(trains_alike, model_type, layout=layout)


def test_training_with_sharded_experts_and_activation_checkpoints(on_all):
    on_all(trains_alike, "qwen3_moe", layout="fsdp-of-experts", checkpoints=True)


def test_training_in_mixed_precision(on_all):
    on_all(trains_alike, "gpt_oss", layout="fsdp", mixed_precision=True)


def generate(model, prompt, new_tokens):
    prompt = prompt.to(model.device)
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=new_tokens,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return output.sequences.tolist(), {"logits": torch.stack(output.logits).cpu()}


def generates_alike(rank, folder, layout, waits, **options):
    prompt = batch_of(rank, layout)
    new_tokens = NEW_TOKENS - (rank.index if layout == "fsdp" else 0)  # Some ranks finish early.
    reference = load(rank, folder, "all_to_all", layout, **options)
    expected_tokens, expected_logits = generate(reference, prompt, new_tokens)
    model = load(rank, folder, "shuttle", layout, **options)
    with spy("dispatch") as dispatch:
        tokens, logits = generate(model, prompt, new_tokens)

    assert tokens == expected_tokens
    assert_close(logits, expected_logits)
    assert {call.kwargs["max_rows"] is None for call in dispatch.call_args_list} == {waits}


@pytest.mark.parametrize(
    ("model_type", "layout", "experts", "waits"),
    [
        ("qwen3_moe", "fsdp", "grouped_mm", True),
        ("qwen3_moe", "tp", "batched_mm", False),
        ("deepseek_v3", "tp", None, False),
        ("gpt_oss", "tp", "grouped_mm", False),
        ("gpt_oss", "tp", "eager", True),
    ],
)
def test_generation_has_the_tokens_of_all_to_all(on_all, model_type, layout, experts, waits):
    on_all(generates_alike, model_type, layout=layout, waits=waits, experts_implementation=experts)


def through_the_first_expert(model, seed):
    """One token, so that a rank of each TP pair sends nothing, and most ranks get nothing."""
    experts, generator = experts_of(model), torch.Generator().manual_seed(seed)
    x, weights = (
        torch.randn(1, width, generator=generator).to(model.device).requires_grad_()
        for width in (HIDDEN, TOPK)
    )
    out = experts(x, torch.zeros(1, TOPK, dtype=torch.int64, device=model.device), weights)
    out.square().sum().backward()
    results = {"out": local(out), "x": local(x.grad), "weights": local(weights.grad)}
    return results | gradients_of(experts)


def idle_ranks_keep_in_step(rank, folder):
    actual, expected = (
        through_the_first_expert(load(rank, folder, name, "shared-batch"), rank.index // 2)
        for name in ("shuttle", "all_to_all")
    )
    assert_close(actual, expected)
    assert actual["down_proj"].any() == (rank.index == 0)


def test_ranks_with_no_tokens_or_no_rows_take_part_in_the_backward_pass(on_all):
    on_all(idle_ranks_keep_in_step, "qwen3_moe")


def settings_reach_one_communicator(rank, folder):
    hook = sys.modules["shuttle_ep.transformers"]
    with pytest.raises(shuttle_ep.Error, match=r"timeuot is no option; pass any of sms, .*timeout"):
        hook.register("mine", timeuot=30)
    hook.register("mine", sms=2, timeout=30)
    with spy("Communicator") as communicator:
        model = load(rank, folder, "mine", "fsdp")
    assert [call.kwargs for call in communicator.call_args_list] == [
        {"heap_bytes": 0, "backend": rank.device.type, "timeout": 30}
    ]

    with spy("dispatch") as dispatch, spy("combine") as combine, torch.no_grad():
        assert math.isfinite(model(batch_of(rank, "fsdp").to(rank.device)).logits.sum())
    assert [call.kwargs["sms"] for call in dispatch.mock_calls + combine.mock_calls] == [2] * 4

    comm = weakref.ref(dispatch.call_args.args[0])
    del model, dispatch, combine
    gc.collect()
    assert comm() is None


def test_a_model_has_one_communicator_with_the_registered_settings(on_all):
    on_all(settings_reach_one_communicator, "qwen3_moe")


@pytest.mark.slow
@pytest.mark.usefixtures("on_all")
@pytest.mark.parametrize("tp", [1, 2])
def test_the_example_trains_and_generates(models, tmp_path, monkeypatch, tp):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = [f"--model={models / 'granitemoe'}", f"--tp={tp}", "--steps=2", "--learning-rate=1e-2"]
    output = run_script(tmp_path, EXAMPLES / "huggingface_train.py", *flags)

    assert "2 layers of 8 experts, of which each rank has 4" in output
    first, second = map(float, re.findall(r"loss (\S+)", output))
    assert second < first - 0.1
    assert re.findall(r"Rank \d: .(\w+)", output) == ["It", "Four"][: 2 // tp]


def test_without_the_hook_the_import_says_what_to_install():
    with mock.patch.dict(sys.modules, {"transformers.distributed.expert_parallel": None}):
        sys.modules.pop("shuttle_ep.transformers", None)
        with pytest.raises(ImportError, match=r"pip install 'transformers>=5\.23'"):
            importlib.import_module("shuttle_ep.transformers")
