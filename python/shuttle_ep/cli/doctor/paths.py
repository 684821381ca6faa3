"""The path from a rank to each other, as a real start-up chose it."""

from dataclasses import dataclass
from typing import NamedTuple

from shuttle_ep import Error, _native
from shuttle_ep._group import Group

ITSELF, HOST_MEMORY, SAME_GPU, PEER_GPU, DIRECT, MIXED, RELAYED = ".", "M", "G", "P", "N", "X", "R"
MEANINGS = {
    HOST_MEMORY: "shared host memory",
    SAME_GPU: "the memory of the GPU that both use",
    PEER_GPU: "the other GPU's memory, by peer access",
    DIRECT: "the network, directly",
    MIXED: "throughput: the network along the rail, then the node's memory; low latency: directly",
    RELAYED: "the network along the rail, then the node's memory",
}


class Refusal(NamedTuple):
    culprit: int  # -1 if it is not known.
    reason: str


@dataclass(frozen=True)
class Paths:
    """From one rank."""

    ranks_per_node: int
    rails: bool
    port: str  # Empty on one node.
    fallback_reason: str  # Why a better port was passed over, if one was.
    letters: str  # A key of MEANINGS for each rank.

    @property
    def network_peers(self) -> int:
        """The ranks that it connects to."""
        return self.letters.count(DIRECT) + self.letters.count(MIXED)


def probe_paths(group: Group, gpu_ids: list[str | None]) -> Paths | Refusal:
    """Collective. `gpu_ids` tells the GPU of each rank, or None on the CPU."""
    mine = gpu_ids[group.rank]
    try:
        size, rails, port, fallback_reason, hops, no_peer_access = _native.probe_startup(
            group.rank, group.size, group.gather_bytes, mine is not None
        )
    except Error as error:
        return Refusal(error.culprit, str(error))

    def letter(peer: int, first_hops: tuple[int, int] | None) -> str:
        """`first_hops` are the ranks at which each mode's rows leave the network."""
        if peer == group.rank:
            return ITSELF
        if first_hops is None:
            if mine is None or no_peer_access:
                return HOST_MEMORY
            return SAME_GPU if gpu_ids[peer] == mine else PEER_GPU
        throughput, low_latency = first_hops
        return DIRECT if throughput == peer else MIXED if low_latency == peer else RELAYED

    return Paths(
        size, rails, port, fallback_reason, "".join(letter(*one) for one in enumerate(hops))
    )
