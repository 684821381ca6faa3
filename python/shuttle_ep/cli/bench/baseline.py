"""The round trip that PyTorch alone offers, to compare with on the CPU."""

import torch
import torch.distributed as dist

from shuttle_ep import Combined
from shuttle_ep.cli.common.workload import Batch


def all_to_all_round_trip(batch: Batch, experts: int) -> Combined:
    """Gathers rows by rank, exchanges them there and back, and adds them up."""
    ranks = dist.get_world_size()
    reached = torch.zeros(ranks, len(batch.x), dtype=torch.bool)
    reached.scatter_(0, (batch.ids * ranks // experts).t(), True)
    tokens = reached.nonzero()[:, 1]
    counts_out = reached.sum(1)
    counts_in = torch.empty_like(counts_out)
    dist.all_to_all_single(counts_in, counts_out)

    outgoing = batch.x.index_select(0, tokens)
    received = batch.x.new_empty(int(counts_in.sum()), batch.x.shape[1])
    dist.all_to_all_single(received, outgoing, counts_in.tolist(), counts_out.tolist())
    dist.all_to_all_single(outgoing, received, counts_out.tolist(), counts_in.tolist())
    return Combined(torch.zeros_like(batch.x).index_add_(0, tokens, outgoing), None, None)
