"""How the ranks are spread over nodes."""

import os
from dataclasses import dataclass

from shuttle_ep import Communicator

_VARIABLES = ("TOPOLOGY", "NETWORK", "EAGER", "NIC", "SERVICE_LEVEL", "HOST_STAGING", "WIRE")


@dataclass(frozen=True)
class Nodes:
    count: int
    size: int
    variables: dict[str, str]  # Those of the network that are set, if it is in use.

    @classmethod
    def of(cls, comm: Communicator) -> "Nodes":
        count = comm.ranks // comm.ranks_per_node
        names = [f"SHUTTLE_{name}" for name in _VARIABLES if count > 1]
        variables = {name: os.environ[name] for name in names if os.environ.get(name)}
        return cls(count, comm.ranks_per_node, variables)

    def describe(self) -> str:
        shape = f"{_counted(self.count, 'node')} of {_counted(self.size, 'rank')}"
        shown = {name: ascii(value)[1:-1] for name, value in self.variables.items()}
        return "; ".join([shape, *(f"{name}={value}" for name, value in shown.items())])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
