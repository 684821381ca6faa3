"""Any map from experts to ranks, on calls that know only equal blocks.

Each rank gets a block with as many *physical* expert ids as any rank has experts, and its experts
take the first ones. The caller's ids are turned into those before a dispatch. A physical id that is
left over gets no rows.
"""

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
        owners = _checked(ranks, experts, comm.ranks)
        block = max(Counter(owners).values())
        if block * comm.ranks > _native.MAX_EXPERTS:
            raise BadArgumentError(
                f"the placement gives a rank {block} experts; with {comm.ranks} ranks, give none"
                f" more than {_native.MAX_EXPERTS // comm.ranks}"
            )
        _expect_the_same(comm, owners)

        self.local = [expert for expert, owner in enumerate(owners) if owner == comm.rank]
        self.physical_experts = block * comm.ranks
        taken = [0] * comm.ranks
        table = []
        for owner in owners:
            table.append(owner * block + taken[owner])
            taken[owner] += 1
        # These ids are as bad as larger ones.
        table += [self.physical_experts] * (self.physical_experts - experts)
        self._table = torch.tensor(table, dtype=torch.int64, device=comm.device)

    def physical_ids(self, ids: Tensor) -> Tensor:
        """What is no expert stays none, for dispatch to skip or to report."""
        inside = ids.clamp(0, self.physical_experts - 1)
        return torch.where(inside == ids, self._table[inside], ids)


def _checked(ranks: Any, experts: int, group: int) -> list[int]:
    if isinstance(ranks, Tensor) and (ranks.is_meta or is_fake(ranks)):
        raise BadArgumentError("the placement is a tensor that has no values; pass a list")
    try:
        given = list(ranks.tolist() if isinstance(ranks, Tensor) else ranks)
    except TypeError:
        given = []
    if len(given) != experts or isinstance(ranks, dict | set):
        raise BadArgumentError(f"the placement must be a list of {experts} ranks, one per expert")
    return [
        _native.checked_number(f"the rank of expert {e}", r, 0, group - 1)
        for e, r in enumerate(given)
    ]


def _expect_the_same(comm: Communicator, owners: list[int]) -> None:
    mine = torch.tensor(owners + [0] * (-len(owners) % 4), dtype=torch.int32, device=comm.device)
    everyone = torch.arange(comm.ranks, device=comm.device)[:, None]
    maps = comm.dispatch(mine.repeat(comm.ranks, 1), everyone, num_experts=comm.ranks).x
    differences = (maps != maps[0]).nonzero()[:1].tolist()
    comm.synchronize()
    for rank, expert in differences:
        raise Error(
            f"shuttle: rank {comm.rank}: ExpertParallel: expert {expert} is on rank"
            f" {maps[rank, expert]} for rank {rank}, but on rank {maps[0, expert]} for rank 0; pass"
            " the same placement on every rank",
            "mismatch",
            rank,
        )
