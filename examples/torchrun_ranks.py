"""Starts and ends the examples' ranks, which may have a GPU each, share one, or have none."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch
import torch.distributed as dist

SMS_OF_ALL_SHARERS = 16


def start() -> torch.device:
    """Joins the other ranks, and returns the device that Shuttle will use."""
    if "LOCAL_RANK" not in os.environ:
        print("Start this with torchrun --nproc-per-node N.", file=sys.stderr)
        sys.exit(2)
    device = torch.device("cpu")
    if torch.cuda.is_available() and os.environ.get("SHUTTLE_BACKEND") != "cpu":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]:
        # Gloo would look up the host's name, which takes long where no name server answers.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Tokens never pass through this group, and Gloo, unlike NCCL, lets ranks share a GPU.
    dist.init_process_group("gloo")
    return device


def parse_sizes(
    parser: argparse.ArgumentParser, names: Sequence[str], defaults: Sequence[int]
) -> argparse.Namespace:
    """Adds a flag for each name, of which two are `experts` and `topk`, and reads all flags."""
    for name, size in zip(names, defaults, strict=True):
        parser.add_argument(f"--{name}", type=int, default=size, help="default: %(default)s")
    options = parser.parse_args()
    if min(getattr(options, name) for name in names) < 1 or options.topk > options.experts:
        parser.error("give sizes of at least 1, and no more top-k than experts")
    if options.experts % dist.get_world_size() != 0:
        parser.error("the ranks must divide the experts")
    return options


def finish(passed: bool) -> NoReturn:
    dist.destroy_process_group()
    sys.exit(0 if passed else 1)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def sms_per_call(device: torch.device) -> int | None:
    """None, which is Shuttle's default, unless ranks share a GPU.

    There, ranks that wait for a slower one hold SMs while it multiplies matrices. Such a kernel can
    need a cluster of neighbouring SMs, and would never start if they left it only scattered ones.
    """
    if device.type != "cuda":
        return None
    sharers = -(-int(os.environ["LOCAL_WORLD_SIZE"]) // torch.cuda.device_count())
    return None if sharers == 1 else max(SMS_OF_ALL_SHARERS // sharers, 1)
