"""Shards the experts of a Hugging Face MoE model over the ranks, and checks the result.

    torchrun --nproc-per-node 2 examples/huggingface_moe.py
    torchrun --nproc-per-node 8 examples/huggingface_moe.py \\
        --model allenai/OLMoE-1B-7B-0924 --seeded --layers 4

Each rank runs its own text through the whole model, drops the experts of the other ranks, and runs
it again. So every rank must first fit the whole model: where 8 share a GPU, cut OLMoE (14 GB) to
4 layers (4 GB). `ShardedExperts` shows a layer of your own. To load only a rank's own experts and
change no module, see huggingface_train.py.

Rounding can tip a router's near-tied choice and so move a few tokens' logits a long way. The exit
status therefore rests on two checks that this does not upset:

- Each layer's experts, given the one-process model's inputs and routing, must match on every token.
- The median token's logits must match: in BF16, within twice the one-process model's own distance
  from FP32, and in FP32 within a fixed bound.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from moe_inputs import CONFIGS, GRANITE, fetch, load_model, load_tokens
from torch import Tensor, nn
from torchrun_ranks import finish, say, sms_per_call, start

import shuttle_ep

# Relative errors. One rounding to BF16 is at most 2**-8, and a token's sum takes several.
LAYER_TOLERANCE = {torch.bfloat16: 2**-6, torch.float32: 1e-5}
FP32_LOGITS_TOLERANCE = 1e-4


class ShardedExperts(nn.Module):
    """Replaces a transformers experts module for inference, keeping only this rank's experts."""

    def __init__(self, experts: Any, comm: shuttle_ep.Communicator) -> None:
        super().__init__()
        self.comm = comm
        self.sms = sms_per_call(comm.device)
        self.num_experts = len(experts.gate_up_proj)
        self.act_fn = experts.act_fn
        mine = comm.local_experts(self.num_experts)
        # Copies, because a view would keep all the experts in memory.
        self.gate_up_proj = nn.Parameter(experts.gate_up_proj[mine.start : mine.stop].clone())
        self.down_proj = nn.Parameter(experts.down_proj[mine.start : mine.stop].clone())

    @torch.no_grad()
    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        received = self.comm.dispatch(
            x,
            expert_ids,
            weights.float(),
            num_experts=self.num_experts,
            expert_major=True,
            sms=self.sms,
        )
        counts = received.handle.host_counts
        assert counts is not None and received.weights is not None

        # Peers read a tensor from `empty` in place, which saves combine a pass.
        y = self.comm.empty(received.x.shape, x.dtype)
        for rows, out, gate_up_proj, down_proj in zip(
            received.x.split(counts),
            y.split(counts),
            self.gate_up_proj,
            self.down_proj,
            strict=True,
        ):
            gate, up = (rows @ gate_up_proj.T).chunk(2, dim=-1)
            torch.mm(self.act_fn(gate) * up, down_proj.T, out=out)
        y *= received.weights[:, None]  # Combine only adds.
        return self.comm.combine(y, received.handle, sms=self.sms).x


def expert_paths(model: nn.Module) -> list[str]:
    """The names of the experts modules, all of which must have the layout that is sharded here."""
    paths = [path for path, _ in model.named_modules() if path.endswith(".experts")]
    if not paths or not all(
        {name for name, _ in experts.named_parameters()} == {"gate_up_proj", "down_proj"}
        and not getattr(experts, "is_transposed", False)
        for experts in map(model.get_submodule, paths)
    ):
        sys.exit(f"{type(model).__name__} has no experts laid out as Granite's and OLMoE's are")
    return paths


def shard(model: nn.Module, comm: shuttle_ep.Communicator) -> None:
    """Makes the model expert-parallel. From here on, all ranks must call it together."""
    for path in expert_paths(model):
        model.set_submodule(path, ShardedExperts(model.get_submodule(path), comm))


def logits_of(
    model: nn.Module, tokens: Tensor, experts_hook: Callable[..., Tensor | None] | None = None
) -> Tensor:
    with ExitStack() as hooks:
        if experts_hook is not None:
            for path in expert_paths(model):
                hooks.enter_context(model.get_submodule(path).register_forward_hook(experts_hook))
        logits: Tensor = model(tokens, use_cache=False).logits[0]
    return logits


def fp32_logits_of(model: nn.Module, tokens: Tensor) -> Tensor:
    """Runs a BF16 model in FP32, widening one module at a time so as not to double its memory."""

    def cast_to(dtype: torch.dtype) -> Callable[..., None]:
        def cast(module: nn.Module, *_: object) -> None:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)

        return cast

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(cast_to(torch.float32)))
            hooks.enter_context(module.register_forward_hook(cast_to(torch.bfloat16)))
        return logits_of(model, tokens)


class Distance(NamedTuple):
    """How far two [tokens, any] tensors are apart, over the tokens of all ranks."""

    tokens: int
    max_abs: float
    relative: float  # In the 2-norm, as are the next two.
    median_token: float
    worst_token: float
    same_top1: float


def distance(actual: Tensor, expected: Tensor) -> Distance:
    actual, expected = actual.float(), expected.float()
    delta = actual - expected
    same = actual.argmax(1) == expected.argmax(1)
    mine = [delta.abs().amax(1), delta.norm(dim=1), expected.norm(dim=1), same.float()]
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, torch.stack(mine).cpu())
    max_abs, error, size, same = torch.cat(gathered, dim=1)
    return Distance(
        tokens=len(error),
        max_abs=max_abs.max().item(),
        relative=(error.norm() / size.norm()).item(),
        median_token=(error / size).median().item(),
        worst_token=(error / size).max().item(),
        same_top1=same.mean().item(),
    )


@torch.no_grad()
def shard_and_check(model: nn.Module, tokens: Tensor, comm: shuttle_ep.Communicator) -> bool:
    calls: list[tuple[tuple[Tensor, ...], Tensor]] = []
    expected = logits_of(model, tokens, lambda _, inputs, output: calls.append((inputs, output)))
    # Two yardsticks: what rounding alone does to the logits, and how much the experts matter.
    rounding = None
    if expected.dtype == torch.bfloat16:
        rounding = distance(fp32_logits_of(model, tokens), expected)
    no_experts = distance(logits_of(model, tokens, lambda _, __, output: output * 0), expected)

    say("The one-process model has run; now the sharded one.")
    shard(model, comm)
    sharded = distance(logits_of(model, tokens), expected)
    layers = [
        distance(model.get_submodule(path)(*inputs), output).worst_token
        for path, (inputs, output) in zip(expert_paths(model), calls, strict=True)
    ]

    say(f"\nLogits of {sharded.tokens} tokens against the one-process model's:")
    say(f"{'':24}{'max abs':>10}{'relative':>10}{'median token':>14}{'same top-1':>12}")
    for label, row in (
        ("expert-parallel", sharded),
        ("one process in FP32", rounding),
        ("experts switched off", no_experts),
    ):
        if row is not None:
            errors = f"{row.max_abs:10.2e}{row.relative:10.2e}{row.median_token:14.2e}"
            say(f"  {label:22}{errors}{row.same_top1:12.1%}")
    say("")

    logits_tolerance = FP32_LOGITS_TOLERANCE if rounding is None else 2 * rounding.median_token
    worst_layer = torch.tensor(layers).max().item()  # Python's max() can drop a NaN.
    passed = True
    for label, error, tolerance in (
        ("Logits, median token", sharded.median_token, logits_tolerance),
        ("Layers on equal inputs, worst token", worst_layer, LAYER_TOLERANCE[expected.dtype]),
    ):
        within = error <= tolerance
        say(f"{label}: {error:.2e}, tolerance {tolerance:.2e}: {'ok' if within else 'FAILED'}")
        passed &= within
    return passed


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def model_arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=GRANITE, help="a name on huggingface.co, or a folder")
    parser.add_argument("--seeded", action="store_true", help="use seeded weights; fetch nothing")
    parser.add_argument("--layers", type=count, help="keep only this many layers")
    parser.add_argument("--tokens", type=count, help="cut each rank's text to this many tokens")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    return parser


def load(arguments: argparse.Namespace, device: torch.device) -> tuple[Any, Tensor, str | None]:
    """The whole model, this rank's text, and the folder of the trained weights if there are any."""
    # One rank decides, so that a failed download cannot leave the ranks with different models.
    folders = [fetch(arguments.model) if dist.get_rank() == 0 and not arguments.seeded else None]
    dist.broadcast_object_list(folders)
    folder = folders[0]
    if folder is None and arguments.model not in CONFIGS:
        sys.exit(f"{arguments.model} cannot be seeded; these can: {', '.join(CONFIGS)}")
    source = "trained weights" if folder else "seeded weights (not trained), bytes as tokens"
    say(f"{arguments.model}: {source}")

    dtype = getattr(torch, arguments.dtype)
    model = load_model(arguments.model, folder, arguments.layers, dtype, device)
    tokens = load_tokens(folder, dist.get_rank(), device)[:, : arguments.tokens]
    paths = expert_paths(model)
    experts, hidden, inner = model.get_parameter(f"{paths[0]}.down_proj").shape
    say(
        f"{len(paths)} layers of {experts} experts, hidden {hidden}, intermediate {inner}, "
        f"{arguments.dtype}, {dist.get_world_size()} ranks on {device.type}"
    )
    return model, tokens, folder


def main() -> None:
    arguments = model_arguments(__doc__).parse_args()
    start()
    with shuttle_ep.Communicator(heap_bytes=256 << 20) as comm:
        model, tokens, _ = load(arguments, comm.device)
        passed = shard_and_check(model, tokens, comm)
    finish(passed)


if __name__ == "__main__":
    main()
