"""Every use of PyTorch's private functions, in one place.

Nearly all stand for public ones that take several times as long. A small dispatch makes about
twenty such calls, and its kernels last seventy microseconds. PyTorch's compiler calls most too.
"""

import ctypes
import importlib
from typing import Any

import torch
import torch._higher_order_ops.effects
from torch import Tensor

_C: Any = torch._C
# `torch.empty_strided` on the current device, but never filled, even in deterministic mode.
cuda_strided = _C._dynamo.guards._empty_strided_cuda
_reinterpret = _C._dynamo.guards._reinterpret_tensor
# Every call on a GPU starts with these two, which a PyTorch built without CUDA lacks.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream_address: Any = getattr(_C, "_cuda_getCurrentRawStream", None)

StreamKey = tuple[int, int, int]


def cpu_vector(dtype: torch.dtype, size: int) -> Tensor:
    return torch.empty(size, dtype=dtype, device="cpu")


def cpu_matrix(dtype: torch.dtype, rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns, dtype=dtype, device="cpu")


def cpu_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def cuda_vector(dtype: torch.dtype, size: int) -> Tensor:
    tensor: Tensor = cuda_strided((size,), (1,), dtype)
    return tensor


def cuda_matrix(dtype: torch.dtype, rows: int, columns: int) -> Tensor:
    tensor: Tensor = cuda_strided((rows, columns), (columns, 1), dtype)
    return tensor


def square_view(vector: Tensor, offset: int, side: int) -> Tensor:
    """`as_strided`, for a matrix inside a vector."""
    view: Tensor = _reinterpret(vector, (side, side), (side, 1), offset)
    return view


def is_capturing() -> bool:
    capturing: bool = _C._cuda_isCurrentStreamCapturing()
    return capturing


def is_making_a_graph(device: int) -> bool:
    """Also in the run before `torch.compile` captures, whose results must be in its pool."""
    if is_capturing():
        return True
    if not _C._is_key_in_tls("tree_manager_containers"):
        return False
    container = _C._get_obj_in_tls("tree_manager_containers").get(device)
    manager = None if container is None else container.tree_manager
    return manager is not None and manager.stream.cuda_stream == current_stream_address(device)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that keeps its values elsewhere than at its own address."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def device_for_objects(group: Any) -> torch.device:
    """Where a process group's own `all_gather_object` would put its bytes."""
    return torch.device(torch.distributed.distributed_c10d._get_object_coll_device(group))


def stream_key(stream: torch.cuda.Stream) -> StreamKey:
    return stream.stream_id, stream.device_index, stream.device_type


def pooled_matrix(
    pool: torch.cuda.MemPool, stream: StreamKey, dtype: torch.dtype, rows: int, columns: int
) -> Tensor:
    """`cuda_matrix` under `torch.cuda.use_mem_pool` and `torch.cuda.stream`."""
    device, pool_id = stream[1], pool.id
    previous = _C._cuda_getCurrentStream(device)
    try:
        _C._cuda_beginAllocateCurrentThreadToPool(device, pool_id)
        _C._cuda_setStream(*stream)
        return cuda_matrix(dtype, rows, columns)
    finally:
        _C._cuda_endAllocateToPool(device, pool_id)
        _C._cuda_releasePool(device, pool_id)
        _C._cuda_setStream(*previous)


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


def release_pool(pool: torch.cuda.MemPool, device: int, own: bool) -> None:
    """Lets PyTorch free a pool that is this process's `own`, without ever running its destructor.

    That would abort the process if any thread were capturing a graph or using a pool just then,
    and the garbage collector does not choose its moment.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
    if own:
        _C._cuda_releasePool(device, pool.id)
