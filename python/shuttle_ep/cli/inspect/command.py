"""Finds the dumps, sorts them into groups, and prints what each group's say."""

import os
import sys
from collections import defaultdict
from collections.abc import Sequence

from shuttle_ep.cli.common.errors import UsageError
from shuttle_ep.cli.inspect.findings import describe_group
from shuttle_ep.cli.inspect.reader import Dump, read_dump

_MAX_FILES = 16384
_MAX_BAD_FILES = 20


def inspect(paths: Sequence[str]) -> int:
    """Returns the exit status. One bad file does not hide what the others say."""
    files = list(dict.fromkeys(file for path in paths for file in _files(path)))
    if len(files) > _MAX_FILES:
        raise UsageError(f"there are {len(files):,} files; pass at most {_MAX_FILES:,}")
    groups: dict[tuple[str, int], dict[int, Dump]] = defaultdict(dict)
    bad = 0
    for file in files:
        try:
            dump = read_dump(file)
        except UsageError as error:
            print(f"shuttle-ep: {error}", file=sys.stderr)
            bad += 1
            if bad == _MAX_BAD_FILES:
                raise UsageError(f"{bad} files cannot be read; pass only dumps") from None
            continue
        group = groups[dump.group, dump.ranks]
        group[dump.rank] = max(group.get(dump.rank, dump), dump, key=_progress)

    # The latest group comes last, where the terminal leaves it in view.
    for group in sorted(groups.values(), key=lambda group: max(one.time for one in group.values())):
        print(*describe_group(dict(sorted(group.items()))), sep="\n")
    return 2 if bad else 0


def _progress(dump: Dump) -> tuple[int, float]:
    """Of a rank's dumps, the latest counts. The calls say which that is, even if a clock is set."""
    return dump.last, dump.time


def _files(path: str) -> list[str]:
    """A folder stands for its shuttle-*.json or, if it has none, for all its *.json."""
    if not os.path.isdir(path):
        return [path]
    try:
        with os.scandir(path) as entries:
            names = [e.name for e in entries if e.name.lower().endswith(".json") and e.is_file()]
    except OSError as error:
        raise UsageError(f"{path!a}: {error.strerror}; pass a folder that can be read") from None
    if not names:
        raise UsageError(
            f"{path!a} has no .json files; set SHUTTLE_DUMP_DIR for the ranks and pass that folder"
        )
    dumps = [name for name in names if name.startswith("shuttle-")] or names
    return [os.path.join(path, name) for name in sorted(dumps)]
