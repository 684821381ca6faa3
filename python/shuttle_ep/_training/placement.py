"""Any map from experts to ranks, on calls that know only equal blocks.

Each rank gets a block with as many *physical* expert ids as any rank has experts, and its experts
take the first ones. The caller's ids are turned into those before a dispatch. A physical id that is
left over gets no rows. An expert on several ranks has a physical id on each.
"""

import zlib
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from shuttle_ep import _native
from shuttle_ep._communicator import Communicator
from shuttle_ep._error import BadArgumentError, Error
from shuttle_ep._training.plain_tensors import plain_tensors


class Placement:
    @plain_tensors()
    def __init__(self, comm: Communicator, experts: int, ranks: Any) -> None:
        """Collective: it makes sure that all ranks have the same map."""
        holders = _checked(ranks, experts, comm.ranks)
        block = max(Counter(rank for of_expert in holders for rank in of_expert).values())
        if block * comm.ranks > _native.MAX_EXPERTS:
            raise BadArgumentError(
                f"the placement gives a rank {block} experts; with {comm.ranks} ranks, give none"
                f" more than {_native.MAX_EXPERTS // comm.ranks}"
            )
        _expect_the_same(comm, holders)

        self.local = [expert for expert, of_expert in enumerate(holders) if comm.rank in of_expert]
        self.physical_experts = block * comm.ranks
        self.has_copies = any(len(of_expert) > 1 for of_expert in holders)
        self._rank = comm.rank
        taken = [0] * comm.ranks
        table: list[int] = []
        firsts = []
        for of_expert in holders:
            firsts.append(len(table))
            for rank in of_expert:
                table.append(rank * block + taken[rank])
                taken[rank] += 1
        # The ids from `experts` on are as bad as larger ones.
        unused = self.physical_experts - experts
        firsts += [len(table)] * unused
        copies = [len(of_expert) for of_expert in holders] + [1] * unused
        table += [self.physical_experts] * unused
        self._table, self._firsts, self._copies = (
            torch.tensor(one, dtype=torch.int64, device=comm.device)
            for one in (table, firsts, copies)
        )

    def physical_ids(self, ids: Tensor) -> Tensor:
        """What is no expert stays none, for dispatch to skip or to report.

        `ids` is [tokens, topk]. Consecutive tokens, and consecutive ranks' first tokens, take
        consecutive copies of an expert.
        """
        entries = inside = ids.clamp(0, self.physical_experts - 1)
        if self.has_copies:
            turns = torch.arange(self._rank, self._rank + ids.shape[0], device=ids.device)
            entries = self._firsts[inside] + turns[:, None] % self._copies[inside]
        return torch.where(inside == ids, self._table[entries], ids)


def _checked(ranks: Any, experts: int, group: int) -> list[list[int]]:
    if isinstance(ranks, Tensor) and (ranks.is_meta or is_fake(ranks)):
        raise BadArgumentError("the placement is a tensor that has no values; pass a list")
    try:
        given = list(ranks.tolist() if hasattr(ranks, "tolist") else ranks)
    except TypeError:
        given = []
    if len(given) != experts or isinstance(ranks, dict | set):
        raise BadArgumentError(f"the placement must be a list of {experts} ranks, one per expert")
    return [_holders(expert, entry, group) for expert, entry in enumerate(given)]


def _holders(expert: int, entry: Any, group: int) -> list[int]:
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    listed = entry if isinstance(entry, list | tuple | range | set) else [entry]
    if not listed:
        raise BadArgumentError(f"the placement has no rank for expert {expert}; give it one")
    name = f"the rank of expert {expert}"
    return sorted({_native.checked_number(name, rank, 0, group - 1) for rank in listed})


def _expect_the_same(comm: Communicator, holders: list[list[int]]) -> None:
    """An expert on several ranks is compared by a checksum of them, made negative."""
    codes = [one[0] if len(one) == 1 else ~(zlib.crc32(str(one).encode()) >> 1) for one in holders]
    mine = torch.tensor(codes + [0] * (-len(codes) % 4), dtype=torch.int32, device=comm.device)
    everyone = torch.arange(comm.ranks, device=comm.device)[:, None]
    maps = comm.dispatch(mine.repeat(comm.ranks, 1), everyone, num_experts=comm.ranks).x
    differences = (maps != maps[0]).nonzero()[:1].tolist()
    comm.synchronize()
    for rank, expert in differences:
        theirs, first = int(maps[rank, expert]), int(maps[0, expert])
        there = f"rank {theirs}" if theirs >= 0 else "several ranks"
        others = f"rank {first}" if first >= 0 else "others" if theirs < 0 else "several ranks"
        raise Error(
            f"shuttle: rank {comm.rank}: ExpertParallel: expert {expert} is on {there} for rank"
            f" {rank}, but on {others} for rank 0; pass the same placement on every rank",
            "mismatch",
            rank,
        )
