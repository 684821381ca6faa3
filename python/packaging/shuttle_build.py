"""scikit-build-core's back end, which also asks for NVSHMEM if there is an nvcc to use it with.

An isolated build cannot see the copy that came with PyTorch, and would leave that port out. The
kernels run only with the minor release that they were built with, so it asks for PyTorch's.
"""

import os
import re
import shutil
import subprocess
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

_OLDEST_NVSHMEM = "3.4.5"
# Where there is no PyTorch yet, pip goes on to install the newest, which pins this.
_NVSHMEM_OF_NEWEST_TORCH = "3.8.0"
_CUDA_RELEASES = ("12", "13")

_LIST_PACKAGES = """
import importlib.metadata, sys
for name in sys.argv[1:]:
    for found in importlib.metadata.distributions(name=name):
        print(name, found.version)
        break
"""


def _installed(names: list[str]) -> dict[str, str]:
    """Their versions in the environment that is being installed into.

    pip hides it by variables, which -E ignores. Other front ends run a Python of their own.
    """
    pythons = [sys.executable]
    if active := os.environ.get("VIRTUAL_ENV"):
        pythons.append(os.path.join(active, "bin", "python"))
    for python in filter(shutil.which, pythons):
        command = [python, "-E", "-c", _LIST_PACKAGES, *names]
        listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        if versions := dict(re.findall(r"^(\S+) (\d\S*)$", listed, re.MULTILINE)):
            return versions
    return {}


def _nvshmem_version(cuda: str) -> str:
    packages = [f"nvidia-nvshmem-cu{release}" for release in (cuda, *_CUDA_RELEASES)]
    versions = _installed([*packages, "torch"])
    if not versions:
        return _NVSHMEM_OF_NEWEST_TORCH
    version = next((versions[name] for name in packages if name in versions), _OLDEST_NVSHMEM)
    return max(version, _OLDEST_NVSHMEM, key=lambda text: list(map(int, re.findall(r"\d+", text))))


def _nvshmem() -> list[str]:
    nvcc = shutil.which(os.environ.get("CUDACXX") or "nvcc")
    if nvcc is None or os.environ.get("NVSHMEM_HOME"):
        return []
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    release = re.search(r"release (\d+)\.", banner.stdout)
    if release is None or release[1] not in _CUDA_RELEASES:
        return []
    return [f"nvidia-nvshmem-cu{release[1]}=={_nvshmem_version(release[1])}"]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + _nvshmem()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + _nvshmem()
