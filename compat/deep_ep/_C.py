"""The two classes that DeepEP exports from its native module."""

import torch

from shuttle_ep._interop import round_up, uses_cuda


class Config:
    """Tuning. Shuttle uses `num_sms`; the chunk sizes only enter the size hints."""

    def __init__(
        self,
        num_sms: int = 20,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ) -> None:
        nvl_send, nvl_recv = num_max_nvl_chunked_send_tokens, num_max_nvl_chunked_recv_tokens
        rdma_send, rdma_recv = num_max_rdma_chunked_send_tokens, num_max_rdma_chunked_recv_tokens
        if num_sms < 0 or min(nvl_send, nvl_recv, rdma_send, rdma_recv) <= 0:
            raise RuntimeError("shuttle: Config: a size is not positive; pass positive ones")
        rdma_recv = round_up(rdma_recv, rdma_send)
        if nvl_send >= nvl_recv or rdma_send > rdma_recv // 2:
            raise RuntimeError(
                f"shuttle: Config: the chunks to send ({nvl_send}, {rdma_send}) are too large for"
                f" those to receive ({nvl_recv}, {rdma_recv}); keep the first below its own, and"
                " the second at most half of its own"
            )
        self._num_sms = num_sms
        self._nvl_recv = nvl_recv
        self._rdma_recv = rdma_recv

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """What DeepEP would ask for. Under Shuttle it becomes the heap's size."""
        per_channel = 8 * max(num_ranks // 8, 1) + 12 + self._nvl_recv * (hidden_bytes + 2056)
        return round_up(self._num_sms // 2 * min(num_ranks, 8) * per_channel, 128)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """What DeepEP would ask for."""
        if num_ranks <= 8:
            return 0
        per_channel = 144 + 2 * self._rdma_recv * (hidden_bytes + 2072)
        return round_up(self._num_sms // 2 * (num_ranks // 8) * per_channel, 128)


class EventHandle:
    """An event, recorded on the current stream. On the CPU there is nothing to wait for."""

    def __init__(self) -> None:
        self._event: torch.cuda.Event | None = None
        if uses_cuda():
            self._event = torch.cuda.Event()
            self._event.record()

    def current_stream_wait(self) -> None:
        """Makes the current stream wait for the event. The host goes on."""
        if self._event is not None:
            self._event.wait()
