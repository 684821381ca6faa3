"""Round trips that repeat with new inputs: as replays of a CUDA graph, if there is a GPU."""

from collections.abc import Callable
from typing import TypeVar

import torch

from shuttle_ep import Communicator
from shuttle_ep.cli.common.errors import WrongResultError

_Results = TypeVar("_Results")


def describe_rounds(rounds: int, device: torch.device) -> str:
    return f"{rounds} replays of a CUDA graph" if device.type == "cuda" else f"{rounds} rounds"


def replay(
    comm: Communicator,
    rounds: int,
    calls: Callable[[], _Results],
    load: Callable[[int], Callable[[_Results], int]],
) -> int:
    """Returns the number of elements compared.

    `load` puts a round's inputs where `calls` reads them, and returns the check of its results.
    """
    calls = replayable(comm.device, calls)
    count, faults = 0, []
    for index in range(rounds):
        check = load(index)
        results = calls()
        if comm.device.type == "cuda":
            torch.cuda.synchronize()
        comm.synchronize()
        try:
            count += check(results)
        except WrongResultError as error:  # The peers will wait for this rank's later rounds.
            faults.append(f"{error} in round {index}")
    if faults:
        raise WrongResultError(faults[0])
    return count


def replayable(device: torch.device, calls: Callable[[], _Results]) -> Callable[[], _Results]:
    """On a GPU, a function that queues a replay of `calls` and gives the same results each time."""
    if device.type != "cuda":
        return calls
    calls()  # Whatever a first call sets up must not be captured.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = calls()

    def run() -> _Results:
        graph.replay()
        return results

    return run
