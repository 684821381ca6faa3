"""The public class, and the size of its staging. Each method passes its arguments on to C++."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from shuttle_ep import _native
from shuttle_ep._error import BadArgumentError
from shuttle_ep._formats import Format, Fp8, ScaleLayout, named_format
from shuttle_ep._group import as_group
from shuttle_ep._native import COMBINE, DISPATCH, LOW_LATENCY_COMBINE, LOW_LATENCY_DISPATCH, Launch
from shuttle_ep._results import (
    Combined,
    Dispatched,
    Gate,
    Handle,
    Layout,
    LowLatencyCombined,
    LowLatencyDispatched,
    LowLatencyHandle,
)
from shuttle_ep._startup import Engine
from shuttle_ep._training import functions
from shuttle_ep._training.op_meta import Overflow

Topology = Literal["mesh", "rails"]


def staging_bytes(
    ranks: int,
    max_tokens: int,
    hidden: int,
    topk: int = _native.MAX_TOPK,
    dtype: torch.dtype = torch.bfloat16,
    *,
    ranks_per_node: int | None = None,
    topology: Topology | None = None,
    eager: bool | None = None,
    masks: bool = False,
    num_experts: int | None = None,
) -> int:
    """The `staging_bytes` for low-latency calls up to this shape, in any format.

    Rails and eager delivery take more. The keywords are the communicator's, and come from the same
    variables if they are not given. Rails count on nodes of 8 unless they are given a size.
    Masks take up to `ranks` times as much, or less if `num_experts` gives a rank fewer than `topk`.
    """
    network = {"ranks_per_node": ranks_per_node, "topology": topology, "eager": eager}
    return _native.staging_bytes(
        ranks, max_tokens, hidden, topk, dtype, masks, num_experts, **network
    )


class Communicator:
    """One rank's end of an expert-parallel group. Expert e lives on rank e * ranks // experts.

    The constructor and the dispatches and combines are collective: every rank makes them in the
    same order. They run on a communication stream, and take these keywords:

    - `after`: an event to start after. By default a call follows all work on the current stream.
    - `wait`: if false, the current stream does not wait; call the result's `wait()` before using
      it. Inputs may be dropped at once, but not overwritten.
    - `sms`: the most SMs to use: by default all for a large call that overlaps nothing and for a
      low-latency call, and otherwise 16. On the CPU it counts threads, 1 by default.

    Args:
        group: A `torch.distributed` group of any back end, None for the default group, or an
            mpi4py communicator. It serves only to start up.
        heap_bytes: Memory in which peers reach results in place. A batch that does not fit is
            slower, never wrong. Default: `SHUTTLE_HEAP_BYTES`, or 1 GiB.
        staging_bytes: Memory for low-latency calls, the same on every rank. The function of that
            name gives the size.
        timeout: Seconds to wait for a peer. Default: `SHUTTLE_TIMEOUT`, or 1800; with masks, 100.
        backend: Default: `SHUTTLE_BACKEND`, or CUDA on the current device if there is a GPU.
        allow_mnnvl: Let hosts that NVLink joins be one node. Default: `SHUTTLE_ALLOW_MNNVL`, or on
            unless there are masks.
        peer_access: If false on any rank, rows pass through pinned host memory and there is no
            heap, as when GPUs cannot map each other. Default: `SHUTTLE_PEER_ACCESS`, or on.
        ranks_per_node: Split each host into nodes of this size, which talk only through the
            network. Default: `SHUTTLE_RANKS_PER_NODE`, or the ranks of a host.
        topology: On rails, only ranks with the same index in their nodes connect. Default:
            `SHUTTLE_TOPOLOGY`, or a mesh.
        network: A name such as "libfabric" or "nvshmem". Default: `SHUTTLE_NETWORK`, or NVSHMEM on
            InfiniBand or RoCE, or libfabric.
        eager: Low-latency rows carry flags in place of signals. Default: `SHUTTLE_EAGER`, or off.
        nic: A name, or a comma-separated list of which the ranks of a node take one each.
            Default: `SHUTTLE_NIC`, or the NIC nearest the GPU.
        service_level: From 0 to 15. Default: `SHUTTLE_SERVICE_LEVEL`.
        host_staging: Pass rows through host memory even where there is an RDMA NIC. Default:
            `SHUTTLE_HOST_STAGING`, or off.
        masks: Low-latency calls mask a rank that is lost, and go on without it. Pass it to
            `staging_bytes` too.
        exit_on_graph_fault: A fault in a captured call ends the process, before later work on the
            stream can use its results. Default: `SHUTTLE_EXIT_ON_GRAPH_FAULT`, or on.
        async_errors: An eager call that fails on the GPU holds its stream until the error is
            pending in the thread that made it. Turn it off to poll with `synchronize` instead.
            Default: `SHUTTLE_ASYNC_ERRORS`, or on.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        heap_bytes: int | None = None,
        staging_bytes: int = 0,
        timeout: float | None = None,
        backend: Literal["cpu", "cuda"] | None = None,
        allow_mnnvl: bool | None = None,
        peer_access: bool | None = None,
        ranks_per_node: int | None = None,
        topology: Topology | None = None,
        network: str | None = None,
        eager: bool | None = None,
        nic: str | None = None,
        service_level: int | None = None,
        host_staging: bool | None = None,
        masks: bool = False,
        exit_on_graph_fault: bool | None = None,
        async_errors: bool | None = None,
    ) -> None:
        self._engine = Engine(
            as_group(group, timeout),
            heap_bytes=heap_bytes,
            staging_bytes=staging_bytes,
            timeout=timeout,
            backend=backend,
            allow_mnnvl=allow_mnnvl,
            peer_access=peer_access,
            ranks_per_node=ranks_per_node,
            topology=topology,
            network=network,
            eager=eager,
            nic=nic,
            service_level=service_level,
            host_staging=host_staging,
            masks=masks,
            exit_on_graph_fault=exit_on_graph_fault,
            async_errors=async_errors,
        )

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """After an exception, a call that still waits for peers is given up, and they are told."""
        orderly = isinstance(error, SystemExit) and not error.code
        if not (error is None or orderly or isinstance(error, GeneratorExit)):
            self._engine.abort(known=True)
        self.close()

    def __deepcopy__(self, _memo: object) -> "Communicator":
        """A copy of a model shares it."""
        return self

    @property
    def rank(self) -> int:
        return self._engine.rank

    @property
    def ranks(self) -> int:
        return self._engine.ranks

    @property
    def ranks_per_node(self) -> int:
        """Nodes are equal blocks of this many consecutive ranks."""
        return self._engine.ranks_per_node

    @property
    def device(self) -> torch.device:
        """Where every tensor that is passed in must be."""
        return self._engine.device

    @property
    def stream(self) -> torch.cuda.Stream | None:
        """The communication stream; None on the CPU."""
        return self._engine.shared_stream()

    def local_experts(self, num_experts: int) -> range:
        """The experts that this rank holds."""
        rank, ranks = self.rank, self.ranks  # In Python, so that `torch.compile` can trace it.
        return range(-(-rank * num_experts // ranks), -(-(rank + 1) * num_experts // ranks))

    def layout(
        self,
        expert_ids: Tensor,
        num_experts: int,
        *,
        after: torch.cuda.Event | None = None,
        wait: bool = True,
        sms: int | None = None,
    ) -> Layout:
        """Counts where this rank's tokens go. It is local, and `dispatch` does not need it."""
        return self._engine.layout(expert_ids, num_experts, Launch(after=after, wait=wait, sms=sms))

    def dispatch(
        self,
        x: Tensor,
        expert_ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        num_experts: int | None = None,
        scales: Tensor | None = None,
        expert_major: bool = False,
        alignment: int = 1,
        max_rows: int | None = None,
        overflow: Overflow = "error",
        format: Format | None = None,
        fp8: Fp8 | None = None,
        global_scale: Tensor | None = None,
        column_major_scales: bool = False,
        handle: Handle | None = None,
        after: torch.cuda.Event | None = None,
        wait: bool = True,
        sms: int | None = None,
    ) -> Dispatched:
        """Carries each token to the ranks of its experts.

        While autograd is recording, `x` and `weights` get gradients. If either requires them,
        `scales`, `after` and NVFP4 are refused, and spare rows are zeros.

        Args:
            x: [tokens, hidden] of any dtype. A row must be a multiple of 16 bytes.
            expert_ids: int32 or int64 [tokens, topk]; -1 means none, and an id may repeat.
            weights: float32 [tokens, topk]. They travel along and are not applied.
            num_experts: Over all ranks. Needed with `expert_ids`.
            scales: [tokens, any] with any strides.
            expert_major: Give one row per token and local expert, grouped by expert, instead of
                one row per token. Within either, rows ascend by source rank and token.
            alignment: Start each expert's rows at a multiple of this; gaps are zeros.
            max_rows: Give the output this many rows instead of waiting on the host for the count,
                which a CUDA graph cannot do.
            overflow: More rows than `max_rows` are an error, or are dropped: the last ones, as if
                their ids had been -1. `handle.overflowed` then tells whether any rank dropped one.
            format, fp8, global_scale: Quantise bfloat16 on the way, as `low_latency_dispatch` does.
                The rows' gradient then goes through the result's `placeholder` or `dequantize()`.
            column_major_scales: The scales arrive with each column on 16 bytes, as TMA needs.
            handle: Send `x` the way that an earlier dispatch went, with no host wait. It takes
                the place of all arguments about routing.
        """
        engine = self._engine
        if handle is not None:
            routed = (expert_ids, weights, num_experts, max_rows)
            shaped = expert_major or alignment != 1 or overflow != "error"
            if shaped or any(value is not None for value in routed):
                problem = "a handle fixes the routing; pass only x and scales with it"
                raise engine.refusal(DISPATCH, problem)
        if fp8 is not None:
            format = self._named_format(DISPATCH, format, fp8)
        options: dict[str, Any] = {
            "expert_major": expert_major,
            "alignment": alignment,
            "max_rows": max_rows,
            "overflow": overflow,
            "format": format,
            "column_major_scales": column_major_scales,
        }
        if functions.is_recording(x, weights, scales):
            stray_scale = None if format == "nvfp4" else global_scale  # NVFP4 has its own refusal.
            self._expect_a_backward_pass(
                DISPATCH, scales=scales, global_scale=stray_scale, after=after
            )
            if handle is not None:
                return functions.dispatch_again(
                    self, x, handle, format, column_major_scales, wait, sms
                )
            options.update(expert_ids=expert_ids, num_experts=num_experts)
            return functions.dispatch(self, x, weights=weights, wait=wait, sms=sms, **options)
        launch = Launch(after=after, wait=wait, sms=sms)
        if handle is None:
            routing = expert_ids, weights, num_experts
            got = engine.dispatch(x, scales, *routing, launch, global_scale=global_scale, **options)
        else:
            form: dict[str, Any] = {"format": format, "column_major_scales": column_major_scales}
            got = engine.dispatch_again(
                x, scales, handle, launch, global_scale=global_scale, **form
            )
        got.format = format
        return got

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        weights: Tensor | None = None,
        *,
        factors: Tensor | None = None,
        bias: Tensor | Sequence[Tensor] | None = None,
        partial_sums: bool = True,
        after: torch.cuda.Event | None = None,
        wait: bool = True,
        sms: int | None = None,
    ) -> Combined:
        """Brings the rows back to their tokens and adds them. The host does not wait.

        The sum is in FP32: the biases, then the rows by ascending rank, rounded
        once. In expert-major order each rank first adds its rows of a token, and rounds them.
        Across nodes each node's rows are first added and rounded, and then the nodes in order.

        While autograd is recording, `x`, `weights`, `factors` and `bias` get gradients. If any
        requires them, `after` is refused.

        Args:
            x: bfloat16, float16 or float32 [rows, hidden], in dispatch's order. Combine takes one
                pass if it is from `empty` or `dispatch`, and two otherwise.
            handle: From the dispatch.
            weights: float32, shaped as dispatch gave them. They come back to their slots, which is
                what the router's gradient needs.
            factors: float32 [rows], such as the weights of an expert-major dispatch. The experts'
                rank multiplies each row by its own as it sums them, and rounds once. The heap then
                saves no pass.
            bias: One or two [tokens, hidden] tensors of x's dtype.
            partial_sums: The same on every rank. If false, each row returns by itself, and the
                token's own rank weighs and adds them, and rounds once. Expert-major rows with
                distinct ids then give the bits of `low_latency_combine`, for any ranks and nodes.
        """
        biases = bias if isinstance(bias, (tuple, list)) else (bias,)
        if functions.is_recording(x, weights, factors, *biases):
            self._expect_a_backward_pass(COMBINE, after=after)
            return functions.combine_all(
                self, x, handle, factors, weights, biases, partial_sums, wait, sms
            )
        launch = Launch(after=after, wait=wait, sms=sms)
        return self._engine.combine(
            x, handle, weights, bias, launch, factors=factors, partial_sums=partial_sums
        )

    def low_latency_dispatch(
        self,
        x: Tensor,
        expert_ids: Tensor,
        *,
        num_experts: int,
        max_tokens: int,
        format: Format | None = None,
        fp8: Fp8 | None = None,
        global_scale: Tensor | None = None,
        scale_layout: ScaleLayout | None = None,
        scales: Tensor | None = None,
        token_scales: Tensor | None = None,
        hook: bool = False,
        after: torch.cuda.Event | None = None,
        wait: bool = True,
        sms: int | None = None,
    ) -> LowLatencyDispatched:
        """Carries each token to its experts, for decoding: no host wait, and no gradients.

        Args:
            x: bfloat16, float16 or float32 [tokens, hidden]; hidden is a multiple of 8.
            expert_ids: int32 or int64 [tokens, topk]; -1 means none, and an id may repeat.
            num_experts: Over all ranks.
            max_tokens: The most tokens that any rank sends. It is the same on every rank.
            format: Quantise bfloat16 to any format but "logfmt"; the same on every rank.
            fp8: A short form of "fp8", "fp8_power_of_two" and "fp8_ue8m0".
            global_scale: float32, for quantising to "nvfp4". The device reads its first element.
            scale_layout: How the scales arrive: by default column-major, or for "nvfp4" tiled.
            scales: [tokens, any], whole words. With them, `x` holds bytes already in `format`.
            token_scales: float32 [tokens], which travel with quantised rows; on all ranks or none.
            hook: Only send, which waits for no peer. The result's `receive()` does the rest, and
                no SM is held in between. Two calls can be in flight.
        """
        if fp8 is not None:
            format = self._named_format(LOW_LATENCY_DISPATCH, format, fp8)
        launch = Launch(after=after, wait=wait, sms=sms)
        call = x, expert_ids, num_experts, max_tokens, format, hook, launch, None, None
        return self._engine.low_latency_dispatch(
            *call, global_scale, scale_layout, scales, token_scales
        )

    def low_latency_combine(
        self,
        x: Tensor,
        handle: LowLatencyHandle,
        weights: Tensor,
        *,
        expert_ids: Tensor | None = None,
        out: Tensor | None = None,
        format: Format | None = None,
        logfmt: bool = False,
        gate: Gate | None = None,
        hook: bool = False,
        after: torch.cuda.Event | None = None,
        wait: bool = True,
        sms: int | None = None,
    ) -> LowLatencyCombined:
        """Brings the rows back to their tokens, and adds them with weights. The host never waits.

        Each row is multiplied and then added, in FP32 and in slot order. The sum is rounded once.

        Args:
            x: bfloat16, float16 or float32 [local experts, ranks * max_tokens, hidden], in the
                places that dispatch gave.
            handle: From the dispatch.
            weights: float32 [tokens, topk], for this rank's own tokens.
            expert_ids: Those of the dispatch, with -1 in the slots to leave out.
            out: A contiguous [tokens, hidden] tensor for the result.
            format: Send bfloat16 as "fp8", which loses up to 1/16 of a value, or as "logfmt": ten
                bits for values below 1, which loses up to 2.2%. `logfmt=True` is short for that.
            gate: Send each row of `x` once its counter says that it has been written.
            hook: As in dispatch. `weights` and `expert_ids` are read by `receive()`.
        """
        if logfmt:
            format = self._named_format(LOW_LATENCY_COMBINE, format, None, logfmt)
        engine, launch = self._engine, Launch(after=after, wait=wait, sms=sms)
        return engine.low_latency_combine(
            x, handle, weights, expert_ids, out, format, hook, launch, None, engine.masks, gate
        )

    def set_mask(self, rank: int, masked: bool = True) -> None:
        """Leaves a rank out of this rank's low-latency calls, or takes it back in.

        Like the next three, it needs `masks`, is local, and runs in order on the current stream.
        """
        self._engine.set_mask(rank, masked)

    def clear_masks(self) -> None:
        """Takes every rank back in."""
        self._engine.clear_masks()

    def rejoin(self) -> None:
        """Takes every rank back in, even one that has made fewer calls.

        Every rank calls it at the same place in the program, waits for its stream, and meets the
        others at a barrier. Their next dispatches then belong together.
        """
        self._engine.rejoin()

    def masks(self) -> Tensor:
        """int32 [ranks]: 1 for each rank that is masked."""
        return self._engine.read_masks()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A tensor for the experts' output: in the heap if it fits, and else an ordinary one."""
        return self._engine.empty(shape, dtype)

    def in_heap(self, tensor: Tensor) -> bool:
        """Whether peers can reach a contiguous tensor in place."""
        return self._engine.in_heap(tensor.data_ptr(), tensor.nbytes)

    def synchronize(self) -> None:
        """Waits for this rank's calls and their writes to other nodes, and raises any failure."""
        self._engine.synchronize()

    def dump(self) -> str:
        """This rank's last calls, waits, masks and failure, as JSON. Any thread may call it."""
        return self._engine.dump().decode(errors="replace")

    def abort(self) -> None:
        """Fails this rank, and ends its waits for peers. Any thread may call it, at any time."""
        self._engine.abort()

    def close(self) -> None:
        """Waits for this rank's calls and releases the communicator. Results stay valid."""
        self._engine.close()

    def _named_format(self, activity: _native.Activity, *names: Any) -> Format | None:
        try:
            return named_format(*names)
        except BadArgumentError as error:
            raise self._engine.refusal(activity, error) from None

    def _expect_a_backward_pass(self, activity: _native.Activity, **options: Any) -> None:
        for option, value in options.items():
            if value is not None:
                raise self._engine.refusal(
                    activity,
                    f"an input requires gradients, and a call with {option} has no backward pass;"
                    " leave that out, detach the inputs, or use torch.no_grad()",
                )
