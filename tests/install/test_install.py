"""Each way of installing Shuttle, up to `shuttle-ep check`. They follow `make test-build`."""

import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/main"
HAS_NVCC = shutil.which("nvcc") is not None
needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
pytestmark = pytest.mark.timeout(1800)

ASK_FOR_PARTS = """
from shuttle_ep import _native
gpus, ports = _native.probe_host()
print(gpus)
print(ports["NVSHMEM"] if isinstance(ports["NVSHMEM"], str) else ports["NVSHMEM"][0])
"""


def build(source, folder, *options):
    command = [
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        folder,
        *options,
        source,
    ]
    subprocess.run(command, check=True)
    (product,) = folder.iterdir()
    return product


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Of the objects that the other tests ran."""
    return build(ROOT, tmp_path_factory.mktemp("wheel"), "--wheel", f"-Cbuild-dir={BUILD}")


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    return build(ROOT, tmp_path_factory.mktemp("sdist"), "--sdist")


@pytest.fixture(scope="module")
def from_wheel(new_environment, wheel):
    environment = new_environment(nvcc=False)
    environment.pip("install", "--no-index", wheel)
    return environment


@pytest.fixture(scope="module")
def shortcuts(pytestconfig, tmp_path_factory):
    """Variables that shorten a build, and have no part in finding its sources or its tools."""
    if pytestconfig.getoption("full"):
        return {}
    folder = tmp_path_factory.mktemp("builds")
    launcher = str(Path(__file__).with_name("cached-compile"))
    return {
        "SKBUILD_CMAKE_BUILD_TYPE": "None",
        "CUDAFLAGS": "--Ofast-compile=max",
        # Nothing else in CI compiles the kernels' path for sm_80.
        "CUDAARCHS": "80-real",
        "CMAKE_ARGS": "-DSHUTTLE_WERROR=ON",
        "CMAKE_CXX_COMPILER_LAUNCHER": launcher,
        "CMAKE_CUDA_COMPILER_LAUNCHER": launcher,
        "CCACHE_DIR": str(folder / "cache"),
        # pip unpacks each source somewhere else. These give its files the same relative paths.
        "TMPDIR": str(folder),
        "CCACHE_BASEDIR": str(folder),
        "SKBUILD_BUILD_DIR": "build",
    }


def assert_works(environment, cuda):
    printed = environment.run("shuttle-ep", "check", "--tokens", 12, "--hidden", 32)
    assert re.search(r"All \d+ round trips are exact", printed), printed
    assert (environment.folder / "bin/shuttle-ep").exists()
    gpus, nvshmem = environment.python(ASK_FOR_PARTS).splitlines()
    assert ("no CUDA back end" not in gpus) == cuda, gpus
    assert bool(re.fullmatch(r"[\d.]+", nvshmem)) == cuda, nvshmem


def test_the_wheel_works_without_nvcc(from_wheel):
    assert_works(from_wheel, cuda=HAS_NVCC)


def test_the_wheel_runs_two_nodes_over_tcp(from_wheel):
    program = ("-m", "shuttle_ep", "doctor", "--ranks", 2)
    network = {"SHUTTLE_RANKS_PER_NODE": "1", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    printed = from_wheel.run("python", *program, **network)
    assert re.search(r"Network +all ranks +libfabric \(tcp.* on lo\)", printed), printed


def test_a_build_that_finds_no_libfabric_warns(tmp_path):
    options = ["-DSHUTTLE_CUDA=OFF", "-DCMAKE_CUDA_COMPILER=", "--log-level=WARNING"]
    command = ["cmake", "-S", ROOT, "-B", tmp_path, f"-DSHUTTLE_LIBFABRIC_HEADERS={tmp_path}"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, check=True)
    assert "without the libfabric port" in done.stderr and "libfabric-dev" in done.stderr


def test_the_wheel_holds_the_package_and_its_types_and_nothing_else(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"shuttle_ep/py.typed", "shuttle_ep/_native.pyi"} <= names
    assert all(re.match(r"shuttle_ep(/|-.*\.dist-info/)", name) for name in names), names


def test_the_wheel_links_no_driver_network_or_pytorch(from_wheel):
    (native,) = from_wheel.packages.glob("shuttle_ep/_native*.so")
    needed = re.findall(r"NEEDED.*\[(.*?)[.]so", from_wheel.run("readelf", "--dynamic", native))
    runtime = {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"}
    assert "libc" in needed
    assert {name for name in needed if not name.startswith("ld-")} <= runtime


@needs_git
def test_the_sdist_holds_all_that_git_does(sdist):
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert "CMakeLists.txt" in packed
    assert set(filter(None, tracked)) <= packed


@pytest.mark.parametrize("nvcc", [False, True], ids=["cpu", "nvcc"])
@pytest.mark.parametrize("source", ["sdist", pytest.param("git", marks=needs_git)])
def test_pip_builds_it_from_source(request, new_environment, shortcuts, source, nvcc):
    if nvcc and not HAS_NVCC:
        pytest.skip("needs nvcc")
    environment = new_environment(nvcc)
    address = request.getfixturevalue("sdist") if source == "sdist" else f"git+{ROOT.as_uri()}"
    environment.pip("install", address, **shortcuts)
    assert_works(environment, cuda=nvcc)


def deep_ep_version(environment, **options):
    """Its distribution must say the same, even before it has been imported."""
    program = (
        "import importlib.metadata; listed = importlib.metadata.version('deep_ep');"
        " import deep_ep; assert deep_ep.__version__ == listed, listed; print(listed)"
    )
    return environment.python(program, **options)


def test_switching_from_deep_ep_and_back(from_wheel, tmp_path):
    def version(**options):
        return deep_ep_version(from_wheel, **options)

    def install(*arguments):
        from_wheel.pip("install", "--no-index", *arguments)

    def uninstall(name):
        from_wheel.pip("uninstall", "--yes", name)

    source = shutil.copytree(ROOT / "compat", tmp_path / "source")  # setuptools writes beside it.
    compat, original = build(source, tmp_path / "compat", "--wheel"), stand_in_for_deep_ep(tmp_path)
    install(original)
    install("--no-deps", "--target", tmp_path / "apart", compat)
    assert version(PYTHONPATH=str(tmp_path / "apart")) == "2.1.0+shuttle"
    assert version() == "2.1.0"

    install(compat)
    assert "files of both DeepEP and Shuttle" in version(status=1)
    uninstall("shuttle-deep-ep")
    for way in ([compat], ["--no-build-isolation", "--editable", source]):
        uninstall("deep_ep")
        install(*way)
        assert version() == "2.1.0+shuttle"

        uninstall("shuttle-deep-ep")
        assert "PackageNotFoundError" in version(status=1)
        install(original)
        assert version() == "2.1.0"


def stand_in_for_deep_ep(folder):
    """A wheel with its name, and a file where it has its native module."""
    about = "deep_ep-2.1.0.dist-info"
    files = {
        "deep_ep/__init__.py": "__version__ = '2.1.0'",
        "deep_ep/_C.so": "",
        f"{about}/METADATA": "Metadata-Version: 2.1\nName: deep_ep\nVersion: 2.1.0\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/RECORD": "",
    }
    path = folder / "deep_ep-2.1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


def test_an_outside_project_finds_the_installed_library(new_environment):
    environment = new_environment(nvcc=True)
    prefix, project = environment.folder / "prefix", environment.folder / "project"
    environment.run("cmake", "--install", BUILD, "--component", "library", "--prefix", prefix)
    moved = prefix.rename(prefix.with_name("moved"))
    shutil.copytree(ROOT / "examples", project)
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\n"
        "project(outside LANGUAGES CXX)\n"
        "find_package(shuttle 0.1 REQUIRED)\n"
        "add_executable(round_trip round_trip.cpp)\n"
        "target_link_libraries(round_trip PRIVATE shuttle::shuttle)\n"
    )
    environment.run("cmake", "-S", project, "-B", "build", f"-DCMAKE_PREFIX_PATH={moved}")
    environment.run("cmake", "--build", "build")
    assert re.search(r"(\d+) of \1 tokens are exact", environment.run("build/round_trip"))
