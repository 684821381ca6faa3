"""Tiny seeded checkpoints of transformers' MoE models."""

import importlib.metadata
import re

import pytest
import torch

VOCABULARY, HIDDEN, EXPERTS, TOPK = 256, 32, 8, 3

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": TOPK,
    "initializer_range": 0.2,  # By default the experts would hardly move the logits.
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
MODELS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 16, "head_dim": 8},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 8, "sliding_window": 4},
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": 16,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
}


def skip_without_the_hook():
    """It goes by version numbers, because importing transformers takes seconds."""
    try:
        version = importlib.metadata.version("transformers")
        importlib.metadata.version("accelerate")
    except importlib.metadata.PackageNotFoundError as error:
        pytest.skip(f"needs {error.name}, which is not installed")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < (5, 23):
        pytest.skip(f"transformers {version} lacks the expert-parallel hook, which came in 5.23")


def save_model(model_type, folder, **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **(_COMMON | sizes))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            if name.endswith("proj_bias"):  # They start as zeros, which would hide a wrong one.
                torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)


def save_tokenizer(folder):
    """A token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
