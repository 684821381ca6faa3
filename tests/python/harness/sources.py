"""Runs a few files of an inference framework, without its kernels or its many dependencies."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import sys
import threading
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.python.harness.pool import Pool


@contextlib.contextmanager
def checks_of(config, package, release):
    """Gives `run(name, **options)` for `harness/<package>_classes.py`, on two new ranks."""
    try:
        installed = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        installed = "none"
    if not installed.startswith(f"{release}."):
        pytest.skip(f"drives internal classes of {package} {release}, and found {installed}")
    module = f"tests.python.harness.{package}_classes"
    with Pool(2, config.getoption("backend"), subgroups=[]) as pool:
        yield lambda name, **options: pool.run(2, _import_and_check, module, name, options)


def _import_and_check(rank, module, name, options):
    check = getattr(importlib.import_module(module), name)
    with contextlib.nullcontext() if rank.on_gpu else _without_cuda():
        check(rank, **options)


def load_only(package, modules, stand_ins, absent=()):
    """From now on only these `modules` of `package` are imported from their files.

    A name that they take from its other modules, or from the `absent` packages, is looked up in
    `stand_ins`. Any other name can be imported, but fails the test if it is called or tested.
    """
    files = importlib.metadata.distribution(package)
    real = {f"{package}.{name}" for name in modules}

    def find_spec(name, *_):
        if name in real:
            path = files.locate_file(name.replace(".", "/") + ".py")
            return importlib.util.spec_from_file_location(name, path)
        if name.partition(".")[0] in (package, *absent):
            return ModuleSpec(name, loader, is_package=True)
        return None

    def fill(module):
        def look_up(name):
            whole = f"{module.__name__}.{name}"
            if name.startswith("__"):
                raise AttributeError(whole)
            if whole in real:
                return importlib.import_module(whole)
            return stand_ins[name] if name in stand_ins else _Absent(whole, (), {})

        module.__getattr__ = look_up

    loader = SimpleNamespace(create_module=lambda spec: None, exec_module=fill)
    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


class _Absent(type):
    """Its instances are classes, so that annotations and base classes can name them."""

    def __new__(cls, name, bases, members, **_):
        return super().__new__(cls, name, bases, members)

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *_, **__):
        raise AssertionError(f"{cls.__name__} is used, but is neither loaded nor stood in for")

    __bool__ = __call__


class CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


@contextlib.contextmanager
def _without_cuda():
    """Streams and events that order nothing. Each thread still has a current stream."""
    default, thread = mock.Mock(), threading.local()
    with (
        CudaMeansCpu(),
        mock.patch.multiple(
            torch.cuda,
            Event=mock.Mock,
            Stream=mock.Mock,
            current_device=lambda: "cpu",
            current_stream=lambda: getattr(thread, "stream", default),
            get_device_properties=lambda device: SimpleNamespace(multi_processor_count=132),
            is_current_stream_capturing=lambda: False,
            set_stream=lambda stream: setattr(thread, "stream", stream),
            stream=contextlib.nullcontext,
        ),
        mock.patch.multiple(torch, Event=mock.Mock, get_device_module=lambda: torch.cuda),
        mock.patch("torch.accelerator.synchronize"),
        mock.patch.object(torch.Tensor, "record_stream"),
    ):
        yield
