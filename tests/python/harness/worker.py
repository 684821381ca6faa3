"""The main loop of a worker process. PyTorch is imported only once the environment is set."""

import contextlib
import ctypes
import datetime
import faulthandler
import gc
import importlib
import inspect
import os
import signal
import traceback
from pathlib import Path

TIMEOUT_SECONDS = 20  # Of every communicator, unless its test sets another.
# libfabric reads its variables once in a process, so no test can set them.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "FI_TCP_IFACE": "lo"}
_UNSET = (
    "FI_TCP_IFACE",
    "SHUTTLE_DUMP_DIR",
    "SHUTTLE_HEAP_BYTES",
    "SHUTTLE_NIC",
    "SHUTTLE_RANKS_PER_NODE",
)
_PR_SET_PDEATHSIG = 1


def serve(pipe, parent, index, size, backend, subgroups, store, variables=LOOPBACK):
    """With no `store`, ranks meet as `torchrun` says; with no `subgroups`, through their pipes."""
    die_with_parent()
    if os.getppid() != parent:
        return
    faulthandler.enable()
    for name in _UNSET:
        os.environ.pop(name, None)
    os.environ.update(
        variables,
        FI_PROVIDER="tcp",
        OMP_NUM_THREADS="1",
        SHUTTLE_BACKEND=backend,
        SHUTTLE_ASYNC_ERRORS="0",  # With the next, it lets tests look at what a failed call leaves.
        SHUTTLE_EXIT_ON_GRAPH_FAULT="0",
        SHUTTLE_TIMEOUT=str(TIMEOUT_SECONDS),
    )
    import torch

    from tests.python.harness.rank import Rank

    torch.set_num_threads(1)
    device = torch.device("cuda", 0) if backend == "cuda" else torch.device("cpu")
    torch.zeros(1, device=device)
    groups = None if subgroups is None else _make_groups(index, size, subgroups, store)
    gc.freeze()  # The collection after each job need not walk through all of PyTorch.
    pipe.send(("done", None))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            members, *job = pipe.recv()
            pipe.send(_run(Rank(index, members, device, groups, pipe), *job))
    os._exit(0)  # An orderly end of the interpreter takes a second.


def python_path():
    """For a worker that does not inherit `sys.path`: the repository's root, then the caller's."""
    return os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.getenv("PYTHONPATH")]))


def die_with_parent():
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _make_groups(index, size, subgroups, store):
    """Gloo groups by their members."""
    import torch.distributed as dist

    timeout = datetime.timedelta(seconds=120)
    store = store and dist.FileStore(store, size)
    dist.init_process_group("gloo", store=store, rank=index, world_size=size, timeout=timeout)
    groups = {ranks: dist.new_group(list(ranks), timeout) for ranks in subgroups}
    return groups | {tuple(range(size)): dist.group.WORLD}


def _run(rank, module, name, args, kwargs):
    try:
        function = inspect.unwrap(getattr(importlib.import_module(module), name))
        kind, value = "done", function(rank, *args, **kwargs)
    except BaseException as error:  # What pytest.raises throws is no Exception.
        kind, value = "failed", _describe(error)
    try:
        gc.collect()
        rank.synchronize()
    except RuntimeError:
        return "broken", f"{value or ''}\nThe device is lost:\n{traceback.format_exc()}"
    return kind, value


def _describe(error):
    """The traceback and the innermost plain values, since pytest rewrites no assert here."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    plain = int | float | str | list | tuple | Exception
    values = [
        f"    {name} = {value!r:.400}\n"
        for name, value in frame.f_locals.items()
        if isinstance(value, plain) and not _holds_tensors(value)
    ]
    return "".join(traceback.format_exception(error) + values)


def _holds_tensors(value):
    """Printing a tensor would wait for a device that may be lost."""
    return isinstance(value, list | tuple) and not all(isinstance(v, int | str) for v in value)
