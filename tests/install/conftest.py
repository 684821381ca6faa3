"""Environments that have Shuttle's dependencies but not Shuttle, outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

_SHUTTLES_OWN = ("shuttle", "deep_ep", "editable")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="build as a user does, with no shortcut")


class Environment:
    def __init__(self, folder, dependencies, programs):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (self.packages / "dependencies.pth").write_text(str(dependencies))
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables = inherited | {
            "PATH": os.pathsep.join([str(folder / "bin"), programs]),
            "SHUTTLE_BACKEND": "cpu",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def run(self, *command, status=0, **variables):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=self.variables | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout if status == 0 else done.stderr

    def python(self, program, **options):
        return self.run("python", "-c", program, **options).strip()

    def pip(self, *arguments, **variables):
        return self.run(
            "python", "-m", "pip", "--disable-pip-version-check", *arguments, **variables
        )


@pytest.fixture(scope="session")
def dependencies(tmp_path_factory):
    """Links to the packages of this environment, since installing PyTorch takes minutes."""
    folder = tmp_path_factory.mktemp("dependencies")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in entry.name for word in _SHUTTLES_OWN):
            (folder / entry.name).symlink_to(entry)
    return folder


@pytest.fixture(scope="session")
def path_without_nvcc(tmp_path_factory):
    """One folder of links, since nvcc may lie beside the other compilers."""
    folder = tmp_path_factory.mktemp("programs")
    for directory in map(Path, os.get_exec_path()):
        for program in directory.iterdir() if directory.is_dir() else ():
            link = folder / program.name
            if program.name not in ("nvcc", "shuttle-ep") and not link.is_symlink():
                link.symlink_to(program)
    return str(folder)


@pytest.fixture(scope="session")
def new_environment(tmp_path_factory, dependencies, path_without_nvcc):
    def make(nvcc):
        programs = os.environ["PATH"] if nvcc else path_without_nvcc
        environment = Environment(tmp_path_factory.mktemp("environment"), dependencies, programs)
        if not nvcc:
            for name in ("CUDACXX", "CUDA_PATH"):
                environment.variables.pop(name, None)
        found = environment.python("import importlib.util as u; print(u.find_spec('shuttle_ep'))")
        assert found == "None", f"{sys.prefix} leaks into the new environment"
        return environment

    return make
