"""The folders of src/ are layers: each includes only those that come before it."""

import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).resolve().parents[3] / "src"

# The folders under each parent, lowest first. Those that share a level do not include each other.
LEVELS = {
    ".": ["common", "protocol", "bootstrap", "memory", "net", "backend", "runtime"],
    "protocol": ["base", "format", "state", "sync", "throughput low_latency"],
    "backend": ["cpu cuda"],
}


def includes_between_folders(parent):
    """Each include from one folder under `parent` to another, as two paths from there."""
    root = SOURCES / parent
    for path in root.glob("*/**/*.[ch][pu]*"):
        for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
            included = SOURCES / name
            if included.exists() and root in included.parent.parents:
                source, target = path.relative_to(root), included.relative_to(root)
                if source.parts[0] != target.parts[0]:
                    yield source, target


@pytest.mark.parametrize("parent", LEVELS)
def test_a_folder_includes_only_lower_ones(parent):
    level = {name: at for at, names in enumerate(LEVELS[parent]) for name in names.split()}
    assert {path.name for path in (SOURCES / parent).iterdir() if path.is_dir()} == set(level)
    upward = [
        f"{source} includes {target}"
        for source, target in includes_between_folders(parent)
        if level[target.parts[0]] >= level[source.parts[0]]
    ]
    assert upward == []
