"""Which links the ranks' rows cross, and how many bytes a call puts on one."""

import socket
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from shuttle_ep.cli.common.formats import FORMATS
from shuttle_ep.cli.common.ranks import LocalRanks

Json = dict[str, Any]


@dataclass(frozen=True)
class Link:
    """These names are keys of the JSON."""

    scope: Literal["node", "network"]
    # "peer", "fabric" and "host" are the library's; "network"; or "memory" where there is no link.
    kind: str
    sharers: int = 1  # The ranks whose rows take the same link.
    no_link: str | None = None  # Why the figures are not those of a link.


@dataclass(frozen=True)
class Links:
    ranks_per_node: int
    ranks_per_gpu: int  # On the fullest GPU; 0 on the CPU.
    node: Link | None  # None if there are several nodes, of one rank each.
    network: Link | None
    has_peer_access: bool = True


def find_links(local_ranks: LocalRanks) -> Links:
    """Collective."""
    with local_ranks.connect([0] * len(local_ranks.ranks)) as comms:
        count, size, kind = comms[0].ranks, comms[0].ranks_per_node, comms[0]._engine.link()
    sharers = 0
    if local_ranks.device.type == "cuda":
        cards = local_ranks.cards()
        sharers = max(map(cards.count, cards)) * len(local_ranks.ranks)
    machines = local_ranks.gather(_machine()) * len(local_ranks.ranks)
    nodes = [machines[first : first + size] for first in range(0, count, size)]
    return replace(classify(kind, sharers, nodes), has_peer_access=kind != "host")


def classify(kind: str, ranks_per_gpu: int, machines: list[list[str]]) -> Links:
    """`machines` has a list for each node, which tells each of its ranks' machine."""
    size = len(machines[0])
    node: Link | None
    if size == 1:
        node = Link("node", "memory", no_link="there is only one rank")
    elif ranks_per_gpu == 0:
        node = Link("node", "memory", no_link="the ranks run on CPUs and share memory")
    elif ranks_per_gpu > 1 and kind != "host":
        node = Link("node", "memory", no_link="ranks share a GPU")
    else:
        node = Link("node", kind, min(ranks_per_gpu, size))
    if len(machines) == 1:
        return Links(size, ranks_per_gpu, node, None)

    no_link = None
    if sum(len(set(one)) for one in machines) > len({name for one in machines for name in one}):
        no_link = "nodes share a machine"
    elif ranks_per_gpu > 1:
        no_link = "ranks share a GPU"
    network = Link("network", "network", no_link=no_link)
    return Links(size, ranks_per_gpu, node if size > 1 else None, network)


def _machine() -> str:
    """Containers on one machine differ in their host names, but not in this."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return socket.gethostname()


def link_bytes(link: Link, bench: Json, result: Json) -> int:
    """The rows that must cross one such link, in its busier direction. Headers do not count.

    `bench` is what `bench --json` prints, and `result` one of its results. With no link, these are
    the bytes that all ranks must read and write.
    """
    if link.kind == "memory":
        return int(result["least_bytes"])
    # The times of ranks in turn are those of one, which has the link to itself.
    sharers = 1 if bench["method"] == "in_turn" else link.sharers
    return _bytes_of_all(link, bench, result) * sharers // int(bench["ranks"])


def _bytes_of_all(link: Link, bench: Json, result: Json) -> int:
    if link.kind == "network":
        return int(result["least_bytes_between_nodes"])
    if link.kind != "host" or not bench["low_latency"]:
        # Through host memory each of these rows enters a GPU. As many leave one, or fewer in a
        # dispatch among more than two ranks, where several read the same copy.
        return int(result["least_bytes_between_ranks"])
    # The staging is on the host, so even a rank's rows for itself go out and come back.
    name, hidden = result["operation"], bench["hidden"]
    if "combine" in name:
        return int(bench["ranks"] * bench["tokens"] * bench["topk"] * 2 * hidden)
    row_bytes = FORMATS["fp8"].row_bytes(hidden) if "FP8" in name else 2 * hidden
    return int(sum(map(sum, bench["routed_tokens"])) * row_bytes)
