"""DeepEP's Python API, running on Shuttle."""

import torch

from deep_ep import _installation  # noqa: F401
from deep_ep._C import Config, EventHandle
from deep_ep._domains import get_logical_domain_size, get_physical_domain_size
from deep_ep.buffers.elastic import ElasticBuffer, EPHandle
from deep_ep.buffers.legacy import Buffer
from deep_ep.hybrid_ep_buffer import HybridEPBuffer
from deep_ep.utils.event import EventOverlap

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]
__version__ = "2.1.0+shuttle"  # The DeepEP release whose behaviour this follows.

topk_idx_t = torch.int64
