"""Every use of PyTorch's private functions, in one place. The native module finds them here.

Nearly all stand for public ones that take several times as long. A small dispatch makes about
twenty such calls, and its kernels last seventy microseconds. PyTorch's compiler calls most too.
"""

import contextlib
import ctypes
import importlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch._higher_order_ops.effects
import torch._subclasses.fake_tensor
from torch import Tensor

ANY = -1  # A dimension of any size.
ID_TYPES = (torch.int32, torch.int64)
SUM_TYPES = (torch.bfloat16, torch.float16, torch.float32)
WEIGHT_TYPES = (torch.float32,)
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# In the order of the native module's DType.
DTYPES = (*SUM_TYPES, *_FP8_TYPES, *ID_TYPES, torch.bool, torch.uint8, torch.uint32)

_Function = TypeVar("_Function", bound=Callable[..., Any])

_C: Any = torch._C
# `torch.empty_strided` on the current device, but never filled, even in deterministic mode.
empty_on_cpu = _C._dynamo.guards._empty_strided_cpu
empty_on_gpu = _C._dynamo.guards._empty_strided_cuda
reinterpret = _C._dynamo.guards._reinterpret_tensor  # `as_strided`, but it gives no view.
increment_versions = _C._increment_version
has_thread_object = _C._is_key_in_tls
is_fake = torch._subclasses.fake_tensor.is_fake


def _cuda(name: str) -> Any:
    """None in a PyTorch that was built without CUDA."""
    return getattr(_C, f"_cuda_{name}", None)


current_device = _cuda("getDevice")
exchange_device = _cuda("exchangeDevice")
restore_device = _cuda("maybeExchangeDevice")
current_stream_address = _cuda("getCurrentRawStream")
current_stream_key = _cuda("getCurrentStream")  # A stream's id, device and kind of device.
set_stream = _cuda("setStream")
is_capturing = _cuda("isCurrentStreamCapturing")
begin_pool = _cuda("beginAllocateCurrentThreadToPool")
end_pool = _cuda("endAllocateToPool")
release_pool = _cuda("releasePool")


def is_traced(x: Tensor) -> bool:
    """Whether the compiler, a mode, a transform or a subclass would see an operator on `x`."""
    return bool(
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
    )


def mark_static(tensor: Tensor) -> None:
    """The compiler makes no CUDA graph that writes to an input, unless that stays in its place."""
    importlib.import_module("torch._dynamo").mark_static_address(tensor, guard=False)


def current_saved_tensors_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    hooks: tuple[Any, Any] | None = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that its imports take."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def after_this_backward_pass(callback: Callable[[], None]) -> None:
    """If the pass fails, the callback is dropped and not called."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_warming_up_a_graph(device: int) -> bool:
    """For a thread in which `torch.compile` has made CUDA graphs."""
    container = _C._get_obj_in_tls("tree_manager_containers").get(device)
    manager = None if container is None else container.tree_manager
    return manager is not None and manager.stream.cuda_stream == current_stream_address(device)


def tensor_over(block: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A CPU tensor in bytes that DLPack describes. It is no view, so autograd lets it be edited."""
    storage = torch.from_dlpack(block).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)


def device_for_objects(group: Any) -> torch.device:
    """Where a process group's own `all_gather_object` would put its bytes."""
    return torch.device(torch.distributed.distributed_c10d._get_object_coll_device(group))


def keep_in_order(operator: torch.library.CustomOpDef) -> None:
    """Keeps the compiler from dropping or reordering a collective operator.

    It would decide by each rank's own sizes, such as that it has no tokens.
    """
    effects: Any = torch._higher_order_ops.effects
    effects._register_effectful_op(operator._opoverload, effects._EffectType.ORDERED)
    fake: Any = operator._abstract_fn

    # Inductor takes seconds to import, so it waits until something is compiled.
    @operator.register_fake
    def _(*arguments: Any, **options: Any) -> Any:
        _keep_in_order_under_inductor(operator._opoverload)
        return fake(*arguments, **options)


def _keep_in_order_under_inductor(operator: Any) -> None:
    """PyTorch 2.11 files what a call must follow under its buffer's name, and looks for it under
    its operation's (pytorch/pytorch#189209). This makes the two names share one entry.
    """
    inductor: Any = importlib.import_module("torch._inductor.lowering")
    plain = inductor.fallback_handler(operator, add_to_fallback_set=False)

    def lower(*arguments: Any, **options: Any) -> Any:
        graph = inductor.V.graph
        earlier = len(graph.operations)
        result = plain(*arguments, **options)
        if (follows := getattr(graph, "additional_star_deps", None)) is not None:
            for operation in graph.operations[earlier:]:
                follows[operation.get_operation_name()] = follows[operation.get_name()]
        return result

    inductor.lowerings.setdefault(operator, lower)


@contextlib.contextmanager
def without_expandable_segments() -> Iterator[None]:
    """PyTorch 2.8 and 2.9 give a pool no new segment while the allocator has that setting."""
    memory: Any = torch.cuda.memory
    settings = memory._snapshot()["allocator_settings"]
    if not settings["expandable_segments"]:
        yield
        return
    # Each call resets the settings that it leaves out.
    given = settings["PYTORCH_CUDA_ALLOC_CONF"].split(",")
    others = [item for item in given if item.strip() and "expandable_segments" not in item]
    memory._set_allocator_settings(",".join([*others, "expandable_segments:False"]))
    try:
        yield
    finally:
        memory._set_allocator_settings(",".join([*others, "expandable_segments:True"]))


def abandon_pool(pool: torch.cuda.MemPool, device: int, own: bool) -> None:
    """Lets PyTorch free a pool that is this process's `own`, without ever running its destructor.

    That would abort the process if any thread were capturing a graph or using a pool just then,
    and the garbage collector does not choose its moment.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
    if own:
        release_pool(device, pool.id)
