"""Runs the benches and draws their reports. What would spoil the picture is found before them."""

import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from shuttle_ep.cli.bench.command import Bench
from shuttle_ep.cli.common import ranks
from shuttle_ep.cli.common.errors import UsageError

_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class _Plotted:
    benches: list[Bench]
    path: str

    def __call__(self, local_ranks: ranks.LocalRanks) -> bool:
        # Only rank 0 draws, and under torchrun the others may be on hosts where they could not.
        if ranks.under_torchrun():
            obstacle = local_ranks.gather(_obstacle(self.path) if local_ranks.is_leader else None)[
                0
            ]
            if obstacle is not None:
                raise UsageError(obstacle)
        reports = [bench.run(local_ranks).as_json() for bench in self.benches]
        if not local_ranks.is_leader:
            return True
        from shuttle_ep.cli.bench.plot.chart import save

        try:
            save(reports, self.path)
        except OSError as error:
            print(f"shuttle-ep: {_unwritable(self.path, error)}", file=sys.stderr)
            return False
        return True


def plotted(benches: list[Bench], path: str) -> ranks.Job:
    check_path(path)
    return _Plotted(benches, path)


def check_path(path: str) -> None:
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--plot is {path!a}; end it in .png, .svg or .pdf")
    if not ranks.under_torchrun() and (obstacle := _obstacle(path)) is not None:
        raise UsageError(obstacle)


def _obstacle(path: str) -> str | None:
    """It leaves the file as it was, since the runs may yet fail."""
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        return f"--plot needs matplotlib ({error}); run pip install matplotlib"
    existed = os.path.exists(path)
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
        if not existed:
            os.remove(os.path.realpath(path))
    except OSError as error:
        return _unwritable(path, error)
    return None


def _unwritable(path: str, error: OSError) -> str:
    return f"cannot write {path!a}: {error.strerror}; give --plot a file that can be written"
