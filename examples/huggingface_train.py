"""Fine-tunes an unmodified Hugging Face MoE model over the ranks, and then generates with it.

    torchrun --nproc-per-node 2 examples/huggingface_train.py
    torchrun --nproc-per-node 8 examples/huggingface_train.py --model Qwen/Qwen3-30B-A3B --tp 2

Each rank reads only its own experts from the checkpoint, and FSDP shards the other weights. Each
group of `--tp` ranks learns a text of its own, and then continues its first words.

It needs a GPU for each rank, or a machine with none. On a few CPU cores, training the default model
takes many minutes, and `--steps 0` only generates. The import of `shuttle_ep.transformers` and the
`DistributedConfig` are the parts to copy.
"""

import argparse
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from moe_inputs import GRANITE, TEXTS
from torch import Tensor
from torchrun_ranks import finish, say
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed.configuration_utils import DistributedConfig

import shuttle_ep.transformers  # noqa: F401

PROMPT_TOKENS, NEW_TOKENS = 8, 16


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=GRANITE, help="a name on huggingface.co, or a folder")
    parser.add_argument("--tp", type=int, default=1, help="ranks that share a batch")
    parser.add_argument("--steps", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="default: %(default)s")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    arguments = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks < 2:
        parser.error("start this with torchrun --nproc-per-node N, for an N of at least 2")
    if arguments.tp < 1 or ranks % arguments.tp != 0:
        parser.error(f"--tp must divide the {ranks} ranks")
    if 0 < torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        parser.error("transformers needs a GPU for each rank; CUDA_VISIBLE_DEVICES= runs on none")
    return arguments


def report_experts(model: Any) -> None:
    weights = [one for name, one in model.named_parameters() if name.endswith("experts.down_proj")]
    if not weights:
        sys.exit(f"{type(model).__name__} has no stacked experts")
    here, total = len(weights[0].to_local()), len(weights[0])
    say(f"{len(weights)} layers of {total} experts, of which each rank has {here}")


def train(model: Any, tokens: Tensor, steps: int, learning_rate: float) -> None:
    model.train()
    # One kernel cannot update both the experts and the other weights, whose meshes differ.
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, foreach=False)
    for step in range(steps):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        say(f"Step {step}: loss {total.item() / dist.get_world_size():.3f}")
    model.eval()


def main() -> None:
    arguments = parse_arguments()
    ranks, tp = int(os.environ["WORLD_SIZE"]), arguments.tp
    config = DistributedConfig(
        fsdp_size=ranks // tp, tp_size=tp, ep_size=ranks, ep_implementation="shuttle"
    )
    # This also starts torch.distributed.
    model: Any = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=arguments.dtype, distributed_config=config
    )
    report_experts(model)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = TEXTS[dist.get_rank() // tp % len(TEXTS)]
    tokens = torch.tensor([tokenizer.encode(text)], device=model.device)
    train(model, tokens, arguments.steps, arguments.learning_rate)

    prompt = tokens[:, :PROMPT_TOKENS]
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS, do_sample=False
    )
    texts: list[Any] = [None] * ranks
    dist.all_gather_object(texts, tokenizer.decode(output[0]))
    for rank in range(0, ranks, tp):
        say(f"Rank {rank}: {texts[rank]!r}")
    # A Gloo thread that frees the gather's tensors while Python exits aborts the process.
    dist.barrier()
    finish(passed=True)


if __name__ == "__main__":
    main()
