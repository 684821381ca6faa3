"""A buffer's `runtime`, which in DeepEP is its native object."""

from shuttle_ep._interop import Engine


class Runtime:
    """The queries that callers make of it."""

    def __init__(self, engine: Engine) -> None:
        self._nodes = engine.nodes
        self._node, self._local_rank = divmod(engine.rank, engine.ranks_per_node)
        self._device = engine.device
        self._available = True

    def is_available(self) -> bool:
        """False once the buffer has been destroyed."""
        return self._available

    def get_num_rdma_ranks(self) -> int:
        return self._nodes

    def get_rdma_rank(self) -> int:
        return self._node

    def get_root_rdma_rank(self, global_rank: bool) -> int:
        """The first on this rank's rail, as a rank of the group or else as a node."""
        return self._local_rank if global_rank else 0

    def get_local_device_id(self) -> int:
        """-1 on the CPU."""
        return self._device.index if self._device.type == "cuda" else -1
