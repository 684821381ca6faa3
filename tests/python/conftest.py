"""The suite's options, and the pool of ranks that its tests share."""

import os

import pytest

from tests.python.harness.killable_pool import KillablePool
from tests.python.harness.pool import Pool

MAX_BREAKS = 3  # Each costs a deadline and a restart.


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that wait")
    parser.addoption("--backend", choices=("cpu", "cuda"), default="cpu", help="for all tests")
    parser.addoption("--huge", action="store_true", help="also run the tests marked huge")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--seeds", default="0:12", help="FIRST:END of the property tests' seeds")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: waits for minutes; run with --slow")
    backend = os.environ["SHUTTLE_BACKEND"] = config.getoption("backend")
    if backend == "cuda":
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError("--backend cuda needs a GPU, and PyTorch finds none")


def pytest_generate_tests(metafunc):
    if metafunc.module.__name__.endswith("_properties"):
        first, end = map(int, metafunc.config.getoption("seeds").split(":"))
        metafunc.parametrize("seed", range(first, end))


def is_quick(item):
    """A lengthy file still runs if the command line names it."""
    lengthy = item.get_closest_marker("lengthy") and not item.session.isinitpath(item.path)
    return not lengthy and "killable" not in item.fixturenames


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = filter(is_quick, items)
    for item in items:
        if item.get_closest_marker("gpu") and config.getoption("backend") != "cuda":
            item.add_marker(pytest.mark.skip(reason="needs a GPU and --backend cuda"))
        if item.get_closest_marker("huge") and not config.getoption("huge"):
            item.add_marker(pytest.mark.skip(reason="needs about 16 GB of memory and --huge"))
        if item.get_closest_marker("slow") and not config.getoption("slow"):
            item.add_marker(pytest.mark.skip(reason="waits for minutes, and needs --slow"))


@pytest.fixture(scope="session")
def shared_pool(pytestconfig):
    with Pool(8, pytestconfig.getoption("backend")) as pool:
        yield pool


@pytest.fixture
def pool(shared_pool, request):
    yield shared_pool
    if shared_pool.breaks >= MAX_BREAKS:
        request.session.shouldfail = f"the pool of ranks broke {shared_pool.breaks} times"


@pytest.fixture
def killable(pytestconfig):
    if pytestconfig.getoption("backend") != "cpu":
        pytest.skip("killing a process can harm the others that share its GPU")
    with KillablePool("cpu") as killable:
        yield killable
