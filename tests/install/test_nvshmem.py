"""Which NVSHMEM a build takes, among made-up ones."""

import importlib.util
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def make_nvshmem(folder, version, header="non_abi"):
    major, minor = version.split(".")
    (folder / "lib").mkdir()
    (folder / "lib/libnvshmem_device.a").touch()
    (folder / "include" / header).mkdir(parents=True)
    (folder / "include" / header / "nvshmem_version.h").write_text(
        f"#define NVSHMEM_VENDOR_MAJOR_VERSION {major}\n"
        f"#define NVSHMEM_VENDOR_MINOR_VERSION {minor}\n"
    )


def find(*options):
    """Whether CMake goes on, and what it says. No package is for CUDA 1."""
    script = ROOT / "src/net/nvshmem/Find.cmake"
    command = ["cmake", "-DCUDAToolkit_VERSION_MAJOR=1", *options, "-P", script]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.returncode == 0, " ".join((done.stdout + done.stderr).split())


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("NVSHMEM_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("version", "header"), [("3.4", "non_abi"), ("3.9", "c_api"), ("3.10", "c_api")]
)
def test_cmake_finds_each_layout(home, version, header):
    make_nvshmem(home, version, header)
    goes_on, said = find()
    assert goes_on
    assert f"Building with NVSHMEM {version}: {home}" in said


@pytest.mark.parametrize(
    ("made", "problem"),
    [
        (None, "no lib/libnvshmem_device.a"),
        (("3.9", "elsewhere"), "no nvshmem_version.h"),
        (("3.3", "non_abi"), "has NVSHMEM 3.3"),
    ],
)
def test_a_home_that_is_of_no_use_is_an_error_unless_nvshmem_is_off(home, made, problem):
    if made:
        make_nvshmem(home, *made)
    goes_on, said = find()
    assert not goes_on
    assert "NVSHMEM_HOME is of no use" in said
    assert problem in said
    assert find("-DSHUTTLE_NVSHMEM=OFF") == (True, "-- Building without NVSHMEM")


def test_a_build_that_finds_none_says_so(monkeypatch):
    monkeypatch.delenv("NVSHMEM_HOME", raising=False)
    goes_on, said = find()
    assert goes_on
    assert "NVSHMEM is left out, because Python has no package nvidia-nvshmem-cu1" in said
    assert not find("-DSHUTTLE_NVSHMEM=ON")[0]


@pytest.mark.parametrize(
    ("installed", "wanted"),
    [
        ({"torch": "2.14.0", "nvidia_nvshmem_cu13": "3.7.2"}, "3.7.2"),
        ({"torch": "3.0.0", "nvidia_nvshmem_cu12": "3.10.1"}, "3.10.1"),
        ({"torch": "2.9.0", "nvidia_nvshmem_cu13": "3.3.24"}, "3.4.5"),
        ({"torch": "2.8.0+cu129"}, "3.4.5"),
        ({}, "3.8.0"),
    ],
)
def test_an_isolated_build_asks_for_pytorchs(tmp_path, monkeypatch, installed, wanted):
    venv.create(tmp_path, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path}))
    for name, version in installed.items():
        about = packages / f"{name}-{version}.dist-info"
        about.mkdir()
        (about / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    # As pip isolates a build.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.path.remove({str(packages)!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13.0.88'\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDACXX", str(nvcc))
    monkeypatch.delenv("NVSHMEM_HOME", raising=False)
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)

    path = ROOT / "python/packaging/shuttle_build.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    back_end = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(back_end)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    assert back_end._nvshmem() == [f"nvidia-nvshmem-cu13=={wanted}"]


def test_the_default_build_has_machine_code_for_every_family_of_gpus():
    """The kernels for several nodes have no PTX, and code for sm_100 does not run on sm_120."""
    listed = re.search(
        r"set\(CMAKE_CUDA_ARCHITECTURES (.*)\)", (ROOT / "CMakeLists.txt").read_text()
    )
    assert set(re.findall(r"\d+", listed[1])) >= {"80", "90", "100", "120"}
